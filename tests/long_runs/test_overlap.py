"""`Options(overlap=True)`: the call returns before the copy, a step waits for it, and other writes fail the save."""

import contextlib
import copy
import os
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import treeckpt
from tests.helpers import assert_same, counting
from tests.launch import launch
from tests.long_runs.scenes import outcome, stalled
from tests.ranks import layouts
from treeckpt.saving import overlap

OVERLAP = treeckpt.Options(overlap=True)


@contextlib.contextmanager
def copy_held_until_awaited():
    """Hold back the overlapped copy until this thread waits for it, or the block ends. It gives the event."""
    go, caller = threading.Event(), threading.current_thread()
    run, finish = overlap.OverlappedCopy._run, overlap.OverlappedCopy.finish

    def held(self):
        assert go.wait(120)
        run(self)

    def awaited(self):
        if threading.current_thread() is caller and not self._is_queued.is_set():
            go.set()
        finish(self)

    with mock.patch.multiple(overlap.OverlappedCopy, _run=held, finish=awaited):
        try:
            yield go
        finally:
            go.set()


def trained(**settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.1, **settings)}
    backward(state)
    state["optimizer"].step()
    return state


def backward(state):
    state["model"](counting(5, 4).sin()).square().sum().backward()


def torchs_own(state):
    return copy.deepcopy({name: value.state_dict() for name, value in state.items()})


def assert_holds(path, expected, **settings):
    assert_same(torchs_own(treeckpt.restore(trained(**settings), path)), expected)


@pytest.mark.parametrize("settings", [{}, {"foreach": True}, {"fused": True}])
def test_training_goes_on_until_the_step_and_the_checkpoint_has_the_values_at_the_call(settings, tmp_path):
    state = trained(**settings)
    expected = torchs_own(state)
    with copy_held_until_awaited() as go:
        future = treeckpt.save_async(state, tmp_path, options=OVERLAP)
        backward(state)  # This changes BatchNorm's buffers.
        trained()  # Another model's step need not wait.
        assert not go.is_set()
        state["optimizer"].step()
        assert go.is_set()
    with torch.no_grad():
        state["model"][0].weight.zero_()  # After the step, anything may.
    future.result()
    assert_holds(tmp_path, expected, **settings)


def test_a_manager_overlaps_each_of_its_saves(tmp_path):
    state, expected = trained(), {}
    with treeckpt.CheckpointManager(tmp_path, options=OVERLAP) as manager:
        for step in (1, 2, 3):
            expected[step] = torchs_own(state)
            with copy_held_until_awaited() as go:
                manager.save(step, state)
                backward(state)
                assert not go.is_set()
                state["optimizer"].step()
    for step, values in expected.items():
        assert_holds(tmp_path / str(step), values)


@pytest.mark.parametrize("then_step", [False, True])
@pytest.mark.parametrize("path", ["model.0.weight", "optimizer.state.0.weight.exp_avg"])
def test_another_write_fails_the_save_and_not_the_step(path, then_step, tmp_path):
    state = trained()
    weight = state["model"][0].weight
    with stalled():
        future = treeckpt.save_async(state, tmp_path, options=OVERLAP)
        (weight.detach() if path.startswith("model") else state["optimizer"].state[weight]["exp_avg"])[0].mul_(2)
        if then_step:
            state["optimizer"].step()
    with pytest.raises(treeckpt.CheckpointError, match=rf"has written to {path} since"):
        future.result()
    assert not tmp_path.exists() or os.listdir(tmp_path) == []
    treeckpt.save_async(state, tmp_path, options=OVERLAP).result()
    assert_holds(tmp_path, torchs_own(state))


def restore_into(state):
    treeckpt.restore(state["model"], {name: value + 1 for name, value in state["model"].state_dict().items()})


CHANGES = {
    "an optimizer outside the tree": lambda state: torch.optim.SGD(state["model"].parameters(), fused=True).step(),
    "a compiled step": lambda state: torch.compile(lambda: state["optimizer"].step(), backend="eager")(),
    "a restore": restore_into,
    "new data for the parameters": lambda state: state["model"].double(),
}


def _change_in_each_way(folder):
    for name, change in CHANGES.items():
        state = trained()
        expected = torchs_own(state)
        with copy_held_until_awaited():
            future = treeckpt.save_async(state, folder / name, options=OVERLAP)
            change(state)
        future.result()
        assert_holds(folder / name, expected)


def test_other_expected_changes_leave_the_snapshot_right(tmp_path):
    launch(0, _change_in_each_way, tmp_path)


def test_what_no_step_guards_is_copied_before_the_call_returns(tmp_path):
    class Unhooked:
        def __init__(self, value):
            self.value = value

        def state_dict(self):
            return {"value": self.value}

        def load_state_dict(self, state):
            raise AssertionError

    arena, module = counting(4), nn.Module()
    module.weight, module.total = nn.Parameter(arena[:2]), nn.Buffer(arena[2:])
    module.frozen = nn.Parameter(counting(3))
    tree = {"module": module, "optimizer": torch.optim.SGD([module.weight]), "other": Unhooked(counting(2))}
    with stalled():
        future = treeckpt.save_async(tree, tmp_path, options=OVERLAP)
        for tensor in (module.total, module.frozen.detach(), tree["other"].value):
            tensor.zero_()
    future.result()
    saved = treeckpt.restore(None, tmp_path)
    assert_same(saved["module"], {"weight": counting(2), "frozen": counting(3), "total": counting(2, start=2)})
    assert_same(saved["other"], {"value": counting(2)})


def test_a_save_that_fails_early_does_not_leave_its_copy_to_spoil_the_next(tmp_path):
    state = trained()
    treeckpt.save(0, tmp_path / "taken")
    with copy_held_until_awaited() as go:
        with pytest.raises(treeckpt.CheckpointExistsError):
            treeckpt.save_async(state, tmp_path / "taken", options=OVERLAP).result()
        with stalled():
            future = treeckpt.save_async(counting(40), tmp_path / "next")
            assert go.is_set()
    future.result()
    assert_same(treeckpt.restore(None, tmp_path / "next"), counting(40))


def _overlap_in_each_layout(folder):
    for layout in ("ddp", "zero", "fsdp1", "fsdp1_orig", "fsdp2", "tp"):
        state = layouts.state_of(layout, 0)
        layouts.train(state, range(2))
        with copy_held_until_awaited() as go:
            future = treeckpt.save_async(state, folder / layout, options=OVERLAP)
            assert not go.is_set()
            expected = layouts.train(state, range(2, 5))
            assert go.is_set()
        future.result()
        assert layouts.train(treeckpt.restore(layouts.state_of(layout, 1), folder / layout), range(2, 5)) == expected

    state = layouts.state_of("fsdp2", 0)
    with stalled(), torch.no_grad():
        future = treeckpt.save_async(state, folder / "changed", options=OVERLAP)
        if dist.get_rank() == 1:
            state["model"].blocks[0].up.weight.mul_(2)
    return str(outcome(future.result))


def test_wrapped_models_resume_from_an_overlapped_save_and_one_ranks_write_fails_all(tmp_path):
    for message in launch(2, _overlap_in_each_layout, tmp_path):
        assert "has written to model.blocks.0.up.weight" in message
    assert not (tmp_path / "changed" / "treeckpt.json").exists()
