"""The manager on several ranks."""

import shutil
import signal

import pytest
import torch.distributed as dist

import treeckpt
from tests.helpers import assert_same, counting
from tests.launch import launch
from tests.long_runs.scenes import outcome
from treeckpt import CheckpointManager
from treeckpt.storage.local import LocalStorage
from treeckpt.store.blocks import BlockReader


def shard_at(step):
    rank, size = dist.get_rank(), dist.get_world_size()
    return treeckpt.Sharded(counting(6 // size, start=step + rank * 6 // size), (6,), (rank * 6 // size,))


def _until_preempted(directory):
    rank, saved, called = dist.get_rank(), [], []
    with CheckpointManager(
        directory, every_steps=4, keep_last=2, on_signal=signal.SIGTERM, on_saved=lambda step, _: called.append(step)
    ) as manager:
        for step in range(1, 20):
            if (rank, step) == (2, 10):
                signal.raise_signal(signal.SIGTERM)
            if manager.save(step, shard_at(step), metrics={"loss": rank}):
                saved.append(step)
            if manager.preempted:
                return saved, called, manager.steps


def _resume(directory):
    manager = CheckpointManager(directory)
    shard, step = manager.restore_or_init(shard_at(0))
    return shard.boxes[0][0], step, list(manager.watch(timeout=0))


def test_a_signal_on_one_rank_stops_all_at_one_step_and_fewer_ranks_resume(tmp_path):
    saved = [4, 8, 10]
    assert launch(3, _until_preempted, tmp_path) == [(saved, saved, [8, 10]), *[(saved, [], [8, 10])] * 2]
    assert treeckpt.open(tmp_path / "10").metadata["metrics"] == {"loss": 0}
    assert_same(launch(2, _resume, tmp_path), [(counting(3, start=start), 10, [8, 10]) for start in (10, 13)])


def _clocks_that_disagree(directory):
    now, pace = 0, 10 if dist.get_rank() == 0 else 1000
    with CheckpointManager(directory, every_seconds=30, clock=lambda: now) as manager:
        return [step for step in range(1, 8) if (now := now + pace) and manager.save(step, shard_at(step))]


def test_the_first_ranks_clock_counts(tmp_path):
    assert launch(2, _clocks_that_disagree, tmp_path) == [[3, 6]] * 2


def _one_rank_at_a_time(directory):
    with CheckpointManager(directory, every_steps=100, options=treeckpt.Options(timeout=30)) as manager:
        manager.save(0, 0)
        manager.wait()
        for turn in range(2):
            if dist.get_rank() == turn:
                result = [manager.save(step, 0) for step in range(1, 100)], manager.steps, manager.best_step
            dist.barrier()
    return result


def test_idle_steps_of_a_step_schedule_and_properties_need_no_other_rank(tmp_path):
    assert launch(2, _one_rank_at_a_time, tmp_path) == [([False] * 99, [0], None)] * 2


def _disagree(directory):
    rank = dist.get_rank()
    return [
        outcome(CheckpointManager(directory).save, rank, 0),
        outcome(CheckpointManager(directory).save, 0, 0, force=rank == 0),
        outcome(CheckpointManager(directory, every_steps=rank + 1).save, 0, 0),
        outcome(CheckpointManager(directory / str(rank)).restore_or_init, None),
    ]


def test_ranks_that_disagree_all_raise(tmp_path):
    for errors in launch(2, _disagree, tmp_path):
        for error, what in zip(errors, ["the step", "force", "schedule", "directory"], strict=True):
            assert isinstance(error, treeckpt.RankError) and what in str(error)
    assert not list(tmp_path.iterdir())


def _fail_at_step_two(directory, fault):
    def on_saved(step, _):
        if (step, fault) == (2, "callback"):
            raise OSError("the upload failed")

    with CheckpointManager(directory, on_saved=on_saved) as manager:
        trees = {step: object() if (step, fault) == (2, dist.get_rank()) else step for step in range(1, 6)}
        results = [outcome(manager.save, step, tree) for step, tree in trees.items()]
    return results, manager.steps


@pytest.mark.parametrize("fault", [0, 1, "storage", "callback"])
def test_a_failure_reaches_all_ranks_in_one_call_and_the_run_goes_on(tmp_path, fault):
    if fault == "storage":
        (tmp_path / "2").write_text("in the way")
    cause = {"storage": "is a file", "callback": "the upload failed"}.get(fault, "cannot save")
    for rank, (results, steps) in enumerate(launch(2, _fail_at_step_two, tmp_path, fault)):
        assert isinstance(results[1], treeckpt.UnsupportedLeafError) if rank == fault else results[1] is True
        assert cause in str(results[2]) and results[3:] == [True, True]
        assert steps == ([1, 2, 4, 5] if fault == "callback" else [1, 4, 5])


def _save_two(directory):
    with CheckpointManager(directory) as manager:
        manager.save(1, shard_at(1))
        manager.save(2, shard_at(2))


def _try_to_resume(directory):
    return outcome(_resume, directory)


def test_damage_that_one_rank_finds_names_the_step_before_on_all(tmp_path):
    launch(2, _save_two, tmp_path)
    next((tmp_path / "2").glob("*/pack-1/c.0")).write_bytes(bytes(12))
    for error in launch(2, _try_to_resume, tmp_path):
        assert isinstance(error, treeckpt.CorruptCheckpointError) and "The one before it is step 1" in str(error)


def _resume_with_a_stale_view(directory):
    if dist.get_rank() == 1:  # As on NFS, whose clients remember for a while that a name was absent.
        read = LocalStorage.read
        LocalStorage.list = lambda *_, **__: []
        LocalStorage.read = lambda storage, key, *span: None if key == "treeckpt.json" else read(storage, key, *span)
    return _resume(directory)


def test_the_first_rank_picks_the_step_and_the_manifest_for_all(tmp_path):
    launch(2, _save_two, tmp_path)
    assert_same(launch(2, _resume_with_a_stale_view, tmp_path), [(counting(3, start=n), 2, [1, 2]) for n in (2, 5)])


def _pruned_under_one_rank(directory):
    if dist.get_rank() == 1:
        read = BlockReader.read_packed
        BlockReader.read_packed = lambda *arguments: (shutil.rmtree(directory / "2"), read(*arguments))
    template = shard_at(0) if dist.get_rank() else treeckpt.Sharded(counting(0), (6,), (0,))
    return outcome(CheckpointManager(directory).restore, template, 2, allow_extra=True)


def test_a_step_that_is_pruned_under_one_rank_is_the_same_error_on_all(tmp_path):
    launch(2, _save_two, tmp_path)
    for error in launch(2, _pruned_under_one_rank, tmp_path):
        assert isinstance(error, treeckpt.CheckpointChangedError), error


def _use_treeckpt_in_on_saved(directory):
    found = []

    def on_saved(step, path):
        found.append(outcome(manager.restore, None))
        found.append(outcome(treeckpt.save, 0, directory / "copy"))
        treeckpt.save(treeckpt.open(path), directory / "copy", options=treeckpt.Options(solo=True))

    with CheckpointManager(directory, on_saved=on_saved) as manager:
        manager.save(1, shard_at(1))
    return ["solo=True" in str(error) for error in found]


def test_on_saved_may_act_alone_but_not_wait_for_the_other_ranks(tmp_path):
    assert launch(2, _use_treeckpt_in_on_saved, tmp_path) == [[True, True], []]
    assert_same(treeckpt.restore(None, tmp_path / "copy"), counting(6, start=1))
