"""Every rank learns the true outcome of a save, on real processes with a real store. tests/simulation has many more."""

import logging.handlers
import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import treeckpt
from tests.helpers import assert_same
from tests.launch import launch
from tests.long_runs.scenes import outcome
from tests.store.trees import files
from treeckpt.storage import StorageError
from treeckpt.storage.local import LocalStorage
from treeckpt.store.zarr import ZarrArray

BRIEF = treeckpt.Options(timeout=3, pack_below=0)


def rows(value):
    return treeckpt.Sharded(torch.full((1, 3), value), (2, 3), (dist.get_rank(), 0))


def join_cleanup_threads():
    for thread in threading.enumerate():
        if thread.name == "treeckpt-cleanup":
            thread.join()


def with_one_rank_held(slow, owner, method, call):
    """Make a call in which one rank's first use of a method lasts until the other rank's call has ended."""
    real, pending = getattr(owner, method), [dist.barrier]

    def held(*arguments):
        while pending:
            pending.pop()()
        return real(*arguments)

    dist.barrier()
    with mock.patch.object(owner, method, held if dist.get_rank() == slow else real):
        result = outcome(call)
        join_cleanup_threads()  # Slow deleting outlasts the call.
    if dist.get_rank() != slow:
        dist.barrier()
    dist.barrier()
    return result


def _slow_ranks(folder):
    def overwrite(name, slow, owner, method):
        treeckpt.save(rows(0), folder / name)
        save = lambda: treeckpt.save(rows(1), folder / name, overwrite=True, options=BRIEF)  # noqa: E731
        return with_one_rank_held(slow, owner, method, save)

    manager = treeckpt.CheckpointManager(folder / "run", keep_last=1, options=BRIEF)
    manager.save(1, rows(0))
    manager.wait()
    return {
        "writing": overwrite("writing", 1, ZarrArray, "write"),
        "before": overwrite("before", 0, LocalStorage, "sync"),
        "commit": overwrite("commit", 0, LocalStorage, "replace"),
        "cleaning": overwrite("cleaning", 0, LocalStorage, "delete"),
        "pruning": with_one_rank_held(0, LocalStorage, "delete", lambda: manager.save(2, rows(1)) and manager.wait()),
    }


def test_a_slow_rank_never_makes_another_believe_the_wrong_outcome(tmp_path):
    first, second = launch(2, _slow_ranks, tmp_path)
    for name, value in {"writing": 0, "before": 0, "commit": 1, "cleaning": 1, "run/2": 1}.items():
        assert_same(treeckpt.restore(None, tmp_path / name), torch.full((2, 3), value))
        assert len(os.listdir(tmp_path / name)) == 2, name
    assert [type(error) for error in (first["writing"], first["before"], second["before"])] == [treeckpt.RankError] * 3
    assert "waited 3 s for rank 1" in str(second["writing"])
    assert first["commit"] is None and isinstance(second["commit"], treeckpt.CommitUnknownError)
    assert [rank[name] for rank in (first, second) for name in ("cleaning", "pruning")] == [None] * 4
    assert os.listdir(tmp_path / "run") == ["2"]


def _slow_managers(folder):
    options, results = treeckpt.Options(timeout=1.5), {}
    may_return, seen = threading.Event(), []

    def upload(step, path):
        may_return.wait(60)
        seen.append((step, treeckpt.open(path).metadata["step"]))
        if step == 3:
            raise OSError("the upload failed")

    manager = treeckpt.CheckpointManager(folder / "uploads", keep_last=1, on_saved=upload, options=options)
    for step in (1, 2, 3):
        manager.save(step, rows(step))
    manager.wait()
    dist.barrier()
    results["while uploading"] = manager.steps
    dist.barrier()
    may_return.set()
    results["close"], results["seen"] = outcome(manager.close), seen

    # Every rank writes for longer than the timeout, and none is late for another.
    write, pauses = ZarrArray.write, [2]

    def slow_write(*arguments):
        time.sleep(pauses.pop() if pauses else 0)
        write(*arguments)

    dist.barrier()
    manager = treeckpt.CheckpointManager(folder / "writes", options=options)
    with mock.patch.object(ZarrArray, "write", slow_write), manager:
        for step in (1, 2):
            manager.save(step, rows(step))
        manager.wait()
        pauses.append(2)
        manager.save(3, rows(3))
        results["another manager"] = treeckpt.CheckpointManager(folder / "writes", options=options).restore(None)
    return results


def test_a_slow_callback_or_a_long_write_does_not_fail_the_next_save(tmp_path):
    first, second = launch(2, _slow_managers, tmp_path)
    assert first["while uploading"] == second["while uploading"] == [1, 2, 3]
    assert first["seen"] == [(1, 1), (2, 2), (3, 3)]
    assert (str(first["close"]), second["close"]) == ("the upload failed", None)
    assert (os.listdir(tmp_path / "uploads"), sorted(os.listdir(tmp_path / "writes"))) == (["3"], ["1", "2", "3"])
    assert first["another manager"].tolist() == second["another manager"].tolist() == [[3, 3, 3]] * 2


def _save_a_step_that_is_being_deleted(folder):
    may_delete, delete = threading.Event(), LocalStorage.delete
    manager = treeckpt.CheckpointManager(folder, keep_last=1, options=treeckpt.Options(timeout=1.5))
    manager.save(1, rows(1))
    manager.wait()
    with mock.patch.object(LocalStorage, "delete", lambda *arguments: may_delete.wait(60) and delete(*arguments)):
        manager.save(2, rows(2))
        refusal = outcome(manager.save, 1, rows(3), force=True)
        may_delete.set()
        manager.close()
    return str(refusal)


def test_a_step_is_not_saved_into_a_folder_that_is_being_deleted(tmp_path):
    for message in launch(2, _save_a_step_that_is_being_deleted, tmp_path):
        assert "Step 1" in message and "is still being deleted" in message
    assert os.listdir(tmp_path) == ["2"]


def _failed_saves_beside_a_slow_callback(folder):
    options, results = treeckpt.Options(timeout=1.5), {}
    may_return, check_replace = threading.Event(), LocalStorage.check_replace
    full_disk = mock.patch.object(ZarrArray, "write", side_effect=StorageError("the disk is full"))

    def let_the_deleting_run(*arguments):
        """The deleting of leftovers has waited behind the callback, and comes just as the save has made its folder."""
        check_replace(*arguments)
        may_return.set()
        join_cleanup_threads()

    manager = treeckpt.CheckpointManager(folder / "a", on_saved=lambda *_: may_return.wait(60), options=options)
    manager.save(1, rows(1))
    manager.wait()
    with full_disk:
        manager.save(2, rows(2))
        outcome(manager.wait)
    with mock.patch.object(LocalStorage, "check_replace", let_the_deleting_run):
        manager.save(3, rows(3))
        results["next save"] = outcome(manager.close)

    def upload(step, path):
        may_return.wait(60)
        time.sleep(0.3)
        raise OSError("the upload failed")

    may_return.clear()
    manager = treeckpt.CheckpointManager(folder / "b", on_saved=upload, options=options)
    manager.save(1, rows(1))
    manager.wait()
    logging.getLogger("treeckpt").addHandler(log := logging.handlers.BufferingHandler(100))
    with full_disk:
        manager.save(2, rows(2))
        may_return.set()
        results["close"] = outcome(manager.close)
    results["log"] = [record.getMessage() for record in log.buffer]
    return results


def test_late_deleting_spares_a_save_that_is_starting_and_a_late_failure_is_not_lost(tmp_path):
    first, second = launch(2, _failed_saves_beside_a_slow_callback, tmp_path)
    assert first["next save"] is second["next save"] is None
    assert treeckpt.restore(None, tmp_path / "a/3").tolist() == [[3, 3, 3]] * 2
    assert "the disk is full" in str(first["close"])
    assert any("after step 1" in line and "the upload failed" in line for line in first["log"])


def _troubled_store_and_storage(folder):
    rank, pids, results = dist.get_rank(), [None, None], {}
    read, misses = LocalStorage.read, [None] * 5

    def lagging(storage, key, *span):
        return misses.pop() if misses and key.endswith("index-1.json") else read(storage, key, *span)

    with mock.patch.object(LocalStorage, "read", lagging):
        treeckpt.save(rows(1), folder / "late")

    dist.all_gather_object(pids, os.getpid())
    if rank == 1:
        os.kill(pids[0], signal.SIGSTOP)
        try:  # The first has a connection already, and the second has to make one.
            results["save"] = outcome(treeckpt.save, rows(1), folder / "frozen", options=treeckpt.Options(timeout=0.3))
            results["restore"] = outcome(treeckpt.restore, None, folder / "late", options=treeckpt.Options(timeout=0.3))
        finally:
            os.kill(pids[0], signal.SIGCONT)
    dist.barrier()
    treeckpt.save(rows(2), folder / "thawed")

    # torch gives a group of the MPI backend this placeholder, which implements nothing.
    storeless = dist.ProcessGroup(dist.PrefixStore("0/", dist.Store()), rank, 2)
    results["mpi"] = outcome(treeckpt.save, rows(3), folder / "mpi", options=treeckpt.Options(group=storeless))
    group = dist.ProcessGroup(dist.PrefixStore("own", dist.group.WORLD.get_group_store()), rank, 2)
    treeckpt.save(rows(3), folder / "mpi", options=treeckpt.Options(group=group))
    return results


def test_a_late_file_a_frozen_store_and_a_group_without_one(tmp_path):
    first, second = launch(2, _troubled_store_and_storage, tmp_path)
    for error in (second["save"], second["restore"]):
        assert type(error) is treeckpt.RankError and "did not answer in 0.3 s: rank 0" in str(error)
    for error in (first["mpi"], second["mpi"]):
        assert isinstance(error, treeckpt.CheckpointError) and "MPI" in str(error)
    for value, name in enumerate(["late", "thawed", "mpi"], 1):
        assert_same(treeckpt.restore(None, tmp_path / name), torch.full((2, 3), value))
    assert not (tmp_path / "frozen").exists()


def _die_after_one_chunk(path):
    write = ZarrArray.write
    ZarrArray.write = lambda *arguments: (write(*arguments), os.kill(os.getpid(), signal.SIGKILL))
    treeckpt.save(torch.ones(3), path, overwrite=True)


def chunks(path):
    return [file for file in files(path) if file.name.startswith("c.")]


def test_killed_saves_to_one_path_do_not_pile_up(tmp_path):
    for committed in (0, 1):
        for _ in range(2):
            launch(0, _die_after_one_chunk, tmp_path, may_die=True)
            assert len(chunks(tmp_path)) == committed + 1
        treeckpt.save(torch.zeros(3), tmp_path, overwrite=True)


def test_a_failing_save_takes_the_files_of_no_live_writer_and_of_none_on_another_machine(tmp_path):
    elsewhere = tmp_path / f"7-{'0' * 16}/pack-0/c.0"
    elsewhere.parent.mkdir(parents=True)
    elsewhere.touch()
    write, seen = ZarrArray.write, []

    def then_another_fails(*arguments):
        write(*arguments)
        before = chunks(tmp_path)
        launch(0, _die_after_one_chunk, tmp_path, may_die=True)
        seen.append(len(before) == 2 and set(before) < set(chunks(tmp_path)))

    with mock.patch.object(ZarrArray, "write", then_another_fails):
        treeckpt.save(torch.zeros(3), tmp_path)
    assert seen == [True]
    assert_same(treeckpt.restore(None, tmp_path), torch.zeros(3))


def test_a_failure_is_raised_by_its_owner_alone(tmp_path):
    for name in ("full/1", "plain"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("in the way")
    full, other = (treeckpt.CheckpointManager(tmp_path / name) for name in ("full", "other"))
    assert full.save(1, 1)
    treeckpt.save(1, tmp_path / "sound")
    treeckpt.save_async(1, tmp_path / "plain")
    assert other.save(1, 1)
    other.close()
    assert other.steps == [1]
    with pytest.raises(treeckpt.CheckpointExistsError, match="plain is a file"):
        treeckpt.release_staging()
    with pytest.raises(treeckpt.CheckpointExistsError, match="full/1 is a file"):
        full.wait()
