"""`accelerator_state` and `format="accelerate"`, against uninterrupted runs and Accelerate's own files."""

import os
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

import treeckpt
from tests.helpers import assert_same
from tests.integrations.trainers import as_under_torchrun
from tests.launch import launch
from treeckpt.integrations.huggingface import accelerator_state

DATA = torch.arange(24 * 4).view(24, 4) / 96
SEEDABLE = {"use_seedable_sampler": True}
STATEFUL = SEEDABLE | {"use_stateful_dataloader": True}


class Counter:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Run:
    """Two models with dropout, each with an optimizer, and a scheduler, a loader, a scaler and a registered object."""

    def __init__(self, seed, config=SEEDABLE, generator=False, batch=4, accumulation=1, weights=None, **settings):
        GradientState._reset_state()
        torch.manual_seed(seed)
        config = DataLoaderConfiguration(**config)
        self.accelerator = accelerator = Accelerator(
            cpu=True, dataloader_config=config, gradient_accumulation_steps=accumulation, **settings
        )
        accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        models = [nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3)) for _ in range(2)]
        optimizers = [torch.optim.AdamW(model.parameters(), 0.01) for model in models]
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.95)
        order = {"sampler": WeightedRandomSampler(weights, len(DATA))} if weights else {"shuffle": True}
        loader = DataLoader(DATA, batch, **order, generator=torch.Generator().manual_seed(seed) if generator else None)
        *prepared, self.scheduler, self.loader = accelerator.prepare(*models, *optimizers, scheduler, loader)
        self.models, self.optimizers, self.counter = prepared[:2], prepared[2:], Counter()
        accelerator.register_for_checkpointing(self.counter)

    def train(self, until, save_at=None, path=None):
        """Return each batch, and then all that training has changed."""
        batches = []
        while self.counter.count < until:
            for batch in self.loader:
                with self.accelerator.accumulate(*self.models):
                    self.accelerator.backward(self.models[1](self.models[0](batch)).square().mean())
                    for optimizer in self.optimizers:
                        optimizer.step()
                        optimizer.zero_grad()
                    self.scheduler.step()
                self.counter.count += 1
                batches.append(batch)
                if self.counter.count == save_at:
                    treeckpt.save(accelerator_state(self.accelerator), path)
        weights = [parameter.detach() for model in self.models for parameter in model.parameters()]
        return batches, [weights, self.scheduler.get_last_lr(), self.accelerator.scaler.get_scale()]

    def restore(self, source, **arguments):
        treeckpt.restore(accelerator_state(self.accelerator), source, **arguments)
        return self


@pytest.fixture(autouse=True)
def fresh_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)


def check_resume(path, save_at, **settings):
    epoch = len(Run(0, **settings).loader)
    save_at = round(save_at * epoch)
    batches, outcome = Run(0, **settings).train(3 * epoch, save_at, path)
    assert_same(Run(1, **settings).restore(path).train(3 * epoch), (batches[save_at:], outcome))


CASES = {
    "seedable, at the last batch": (1, {}),
    "global generator": (2, {"config": {}}),
    "own generator": (1, {"config": {}, "generator": True}),
    "stateful, within the first epoch": (1 / 3, {"config": STATEFUL}),
    "stateful, within a later epoch": (5 / 3, {"config": STATEFUL}),
    "stateful, at the last batch": (1, {"config": STATEFUL}),
    "accumulating": (4 / 3, {"config": STATEFUL, "accumulation": 2, "batch": 2}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path, case):
    check_resume(tmp_path, CASES[case][0], **CASES[case][1])


@pytest.mark.parametrize("config", [SEEDABLE, STATEFUL, {}])
@pytest.mark.parametrize("epochs", [0, 1])
def test_a_run_resumes_from_between_epochs_also_through_a_second_save(tmp_path, config, epochs):
    first = Run(0, config)
    first.train(6 * epochs)
    treeckpt.save(accelerator_state(first.accelerator), tmp_path / "a")
    expected = first.train(18)
    treeckpt.save(accelerator_state(Run(1, config).restore(tmp_path / "a").accelerator), tmp_path / "b")
    assert_same(Run(2, config).restore(tmp_path / "b").train(18), expected)


def on_two_ranks(folder):
    as_under_torchrun()
    for number, (save_at, settings) in enumerate(CASES.values()):
        check_resume(folder / str(number), save_at, **settings)
    dispatched = {"config": STATEFUL | {"dispatch_batches": True}}
    check_resume(folder / "dispatched", 1, **dispatched)
    check_resume(folder / "dispatched within an epoch", 5 / 3, **dispatched)
    run = Run(0, batch=2)
    batches, _ = run.train(12, 6, folder / "resized")
    run.accelerator.save_state(folder / "stock")
    return batches[6:], torch.get_rng_state(), dist.get_rank()


def test_ranks_resume_and_another_world_size_gets_the_next_epoch(tmp_path):
    (first, *_), (second, state, _) = launch(2, on_two_ranks, tmp_path)
    with pytest.warns(treeckpt.CheckpointWarning) as caught:
        batches, _ = Run(1).restore(tmp_path / "resized").train(12)
    assert_same(batches, list(map(torch.cat, zip(first, second, strict=True))))
    assert [words for words in ("from 2 to 1", "generators") if words not in str([*map(str, caught)])] == []
    with pytest.raises(treeckpt.MismatchError, match="within an epoch on 2 ranks"):
        Run(1, STATEFUL).restore(tmp_path / "3")

    stock = treeckpt.open(tmp_path / "stock", format="accelerate")
    assert stock.world_size == 2
    assert_same(stock["rng.1.torch"].read(), state)
    os.rename(tmp_path / "stock/random_states_1.pkl", tmp_path / "stock/random_states_2.pkl")
    with pytest.raises(treeckpt.CorruptCheckpointError, match=r"random_states_1\.pkl is missing"):
        treeckpt.open(tmp_path / "stock", format="accelerate")


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_a_folder_of_save_state_fills_an_accelerator(tmp_path, safe_serialization):
    first = Run(0, {})
    first.train(6)
    first.accelerator.save_state(tmp_path, safe_serialization=safe_serialization)
    drawn, expected = (random.random(), np.random.rand()), first.train(12)

    assert set(treeckpt.open(tmp_path)) == {"0.weight", "0.bias"}
    assert 'format="accelerate"' in repr(treeckpt.open(tmp_path))
    stock = treeckpt.open(tmp_path, format="accelerate")
    assert set(stock.tree) == set(accelerator_state(first.accelerator)) - {"dataloader"}
    resumed = Run(1, {}).restore(stock, allow_missing="dataloader")
    assert (random.random(), np.random.rand()) == drawn
    assert_same(resumed.train(12), expected)


def test_the_position_in_a_folder_of_save_state_comes_back(tmp_path):
    first = Run(0, STATEFUL)
    batches = iter(first.loader)
    next(batches)
    first.accelerator.save_state(tmp_path)
    expected = list(batches)
    with pytest.warns(treeckpt.CheckpointWarning, match="which epoch"):
        resumed = Run(0, STATEFUL).restore(treeckpt.open(tmp_path, format="accelerate"))
    assert_same(list(resumed.loader), expected)


@pytest.mark.parametrize(
    ("saved", "restored", "words"),
    [
        ({"config": STATEFUL, "accumulation": 2}, {}, "1 batches into a gradient accumulation"),
        ({"config": {}}, {}, "cannot be drawn again"),
        ({"config": STATEFUL, "weights": [1.0] * 24}, {}, "cannot be drawn again"),
        ({"config": SEEDABLE}, {}, "starts that epoch again"),
        ({"config": STATEFUL}, {"config": SEEDABLE}, "not stateful now"),
    ],
)
def test_what_cannot_be_resumed_exactly_is_named(tmp_path, saved, restored, words):
    Run(0, **saved).train(6, 3, tmp_path)
    with pytest.warns(treeckpt.CheckpointWarning, match=words):
        Run(1, **saved | restored).restore(tmp_path)


def test_skipping_batches_as_the_warning_advises_gives_the_same_data(tmp_path):
    batches, _ = Run(0).train(18, 8, tmp_path)
    with pytest.warns(treeckpt.CheckpointWarning, match="set_epoch before every epoch"):
        run = Run(1).restore(tmp_path)
    rest = list(run.accelerator.skip_first_batches(run.loader, 2))
    run.loader.set_epoch(2)
    assert_same([*rest, *run.loader], batches[8:])


def test_hooks_of_save_state_and_an_empty_accelerator_are_named():
    with pytest.raises(treeckpt.CheckpointError, match="prepared and registered nothing"):
        accelerator_state(Accelerator(cpu=True))
    accelerator = Run(0).accelerator
    accelerator.register_save_state_pre_hook(print)
    with pytest.warns(treeckpt.CheckpointWarning, match="hooks for save_state"):
        accelerator_state(accelerator)
