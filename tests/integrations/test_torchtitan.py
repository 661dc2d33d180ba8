"""The example backend, driven with torchtitan's own containers through the calls that its engine makes."""

import os
import shutil
import types

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.optim import ema, lr_scheduler, optimizer

import treeckpt
from examples.torchtitan_backend import TreeCheckpointManager
from tests.launch import launch
from tests.ranks.layouts import mesh

Config = TreeCheckpointManager.Config
RENAMING = types.SimpleNamespace(
    to_hf=lambda weights: {f"hub.{name}": value for name, value in weights.items()},
    from_hf=lambda weights: {name.removeprefix("hub."): value for name, value in weights.items()},
)


class Loader:
    """Its state has the form of torchtitan's own loader's."""

    def __init__(self):
        self.key, self.position = f"dp_rank_{dist.get_rank()}", dist.get_rank()

    def state_dict(self):
        return {"version": 1, self.key: {"position": self.position}}

    def load_state_dict(self, state):
        self.position = state[self.key]["position"]


class Engine:
    """Two pipeline stages under FSDP2. Every rank gets the same batch, so the world size does not change the losses."""

    def __init__(self, config, folder, seed=0, enable_cuda_graph=False):
        torch.manual_seed(seed)
        layers = [nn.ModuleDict({f"layer{n}": nn.Linear(6, 6, dtype=torch.float64)}) for n in range(2)]
        self.layers = [fully_shard(part[f"layer{n}"], mesh=mesh("dp")) for n, part in enumerate(layers)]
        kinds = [optimizer.Adam.Config(pattern="bias", lr=0.1), optimizer.AdamW.Config(pattern=".*", lr=0.05)]
        self.optimizers = optimizer.OptimizersContainer.Config(optimizers=kinds).build(
            model_parts=layers, enable_cuda_graph=enable_cuda_graph
        )
        schedule = lr_scheduler.LRSchedulersContainer.Config(warmup_steps=3)
        self.schedulers = schedule.build(optimizers=self.optimizers, training_steps=9)
        self.ema = ema.EMA.Config(decays=[0.5]).build(model_parts=layers)
        self.config, self.step, self.loader = config, 0, Loader()
        self.checkpointer = config.build(
            model_parts=layers,
            optimizers=self.optimizers,
            lr_schedulers=self.schedulers,
            ema=self.ema,
            extra_states={"train_state": self, "dataloader": self.loader},
            sd_adapter=RENAMING,
            base_folder=str(folder),
        )

    def state_dict(self):
        return {"step": self.step, "ntokens_seen": self.step * (1 + dist.get_rank())}

    def load_state_dict(self, state):
        self.step = state["step"]

    def train(self, until, is_last=False):
        self.checkpointer.load(step=self.config.load_step)
        while self.step < until:
            self.step += 1
            self.loader.position += 10
            batch = torch.arange(12, dtype=torch.float64).view(2, 6).add(self.step).sin()
            self.optimizers.zero_grad()
            self.layers[1](self.layers[0](batch).tanh()).square().sum().backward()
            self.checkpointer.maybe_wait_for_staging()
            self.optimizers.step()
            self.schedulers.step()
            self.ema.step(self.step)
            self.checkpointer.save(self.step, last_step=is_last and self.step == until)
        self.checkpointer.close()
        return self

    def weights(self):
        pairs = [(n, pair) for n, layer in enumerate(self.layers) for pair in layer.named_parameters()]
        return {f"layer{n}.{name}": value.full_tensor().detach() for n, (name, value) in pairs}

    def values(self):
        averages = {name: one.full_tensor() for name, one in self.ema.state_dict().items() if torch.is_tensor(one)}
        assert len(averages) == 4
        return self.weights() | averages


def on_two_ranks(folder):
    expected = Engine(Config(load_only=True), folder / "none").train(8).values()
    config = Config(interval=1, keep_latest_k=2, overlap=True)
    Engine(config, folder / "same").train(4)
    if dist.get_rank() == 0:
        assert sorted(os.listdir(folder / "same/checkpoint")) == ["step-3", "step-4"]
        shutil.copytree(folder / "same", folder / "other")
        (folder / "same/checkpoint/step-5").mkdir()  # As a killed save leaves it.
    dist.barrier()
    resumed = Engine(config, folder / "same", seed=1).train(8, is_last=True)
    torch.testing.assert_close(resumed.values(), expected, rtol=0, atol=0)
    assert resumed.loader.position == 80 + dist.get_rank()
    dist.barrier()
    assert Engine(config, folder / "same").train(0).step == 7  # The last step holds only the model.

    with pytest.raises(ValueError, match="CUDA graph"):
        Engine(config, folder / "same", enable_cuda_graph=True)
    graphed = Engine(Config(), folder / "graphed", enable_cuda_graph=True)
    rate = graphed.optimizers.optimizers[0].param_groups[0]["lr"].fill_(0.25)
    graphed.checkpointer.save(500)
    graphed.checkpointer.maybe_wait_for_saving()
    rate.zero_()
    graphed.train(0)
    assert graphed.optimizers.optimizers[0].param_groups[0]["lr"] is rate and rate == 0.25

    exported = Engine(Config(last_save_in_hf=True, export_dtype="bfloat16"), folder / "hub").train(2, is_last=True)
    stock = Engine(CheckpointManager.Config(interval=2), folder / "stock").train(2)
    return expected, exported.weights(), stock.weights()


def on_three_ranks(folder):
    with pytest.raises(treeckpt.MismatchError, match="dataloader"):
        Engine(Config(), folder / "other").train(8)
    with pytest.raises(treeckpt.MismatchError):
        Engine(Config(), folder / "stock").train(8)
    results = {"resumed": Engine(Config(exclude_from_loading=["dataloader"]), folder / "other", 1).train(8).values()}
    for name, step in {"same": 8, "hub": 2, "stock": 2}.items():
        path = str(folder / name / f"checkpoint/step-{step}")
        config = Config(initial_load_path=path, initial_load_in_hf=name == "hub")
        results[name] = Engine(config, folder / "none", seed=1).train(0).weights()
    return results


def test_a_run_resumes_and_starts_from_each_kind_of_weights(tmp_path):
    expected, exported, stock = launch(2, on_two_ranks, tmp_path)[0]
    results = launch(3, on_three_ranks, tmp_path)[0]
    torch.testing.assert_close(results["resumed"], expected, rtol=1e-9, atol=1e-9)

    def assert_equal(found, wanted, dtype):
        wanted = {name: wanted[name].to(dtype).double() for name in stock}
        torch.testing.assert_close(found, wanted, rtol=0, atol=0, check_dtype=False)

    assert_equal(results["same"], expected, torch.float32)
    assert_equal(results["stock"], stock, torch.float64)
    assert_equal(results["hub"], exported, torch.bfloat16)
    assert_equal(
        RENAMING.from_hf(load_file(tmp_path / "hub/checkpoint/step-2/model.safetensors")), exported, torch.bfloat16
    )


def test_weights_load_as_the_rl_generator_asks_for_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved, model = nn.Linear(2, 2), nn.Linear(2, 2)
    treeckpt.save({"model": saved}, tmp_path / "weights")
    checkpointer = Config(initial_load_path=str(tmp_path / "weights"), overlap=True).build(
        model_parts=[model], optimizers=None, lr_schedulers=None, ema=None, extra_states={}, sd_adapter=None
    )
    assert checkpointer.load()
    checkpointer.close()
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
