"""In a forked child, treeckpt works or raises. A hang fails these tests through `launch`'s timeout."""

import os
import signal
import subprocess

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import treeckpt
from tests.helpers import assert_same, counting
from tests.launch import FORK, in_forked_child, launch
from tests.long_runs.scenes import stalled


def _loaders_beside_saves(directory):
    totals = []
    for step in range(6):
        future = treeckpt.save_async(counting(1 << 21, start=step), directory / str(step))
        loader = torch.utils.data.DataLoader(range(8), num_workers=2, multiprocessing_context="fork", timeout=60)
        totals.append(sum(map(int, loader)))
    future.result()
    return totals


def test_loaders_fork_while_a_save_is_in_flight(tmp_path):
    assert launch(0, _loaders_beside_saves, tmp_path) == [[28] * 6]
    for step in range(6):
        assert_same(treeckpt.restore(None, tmp_path / str(step)), counting(1 << 21, start=step))


def _child_of_a_saving_parent(directory):
    with stalled():
        future = treeckpt.save_async(counting(1000), directory / "parent")
        results = [
            in_forked_child(future.result),
            in_forked_child(
                lambda: treeckpt.save_async(torch.zeros(1000), directory / "missing", base="nowhere").result()
            ),
            in_forked_child(treeckpt.release_staging),
        ]
    future.result()
    return [*results, in_forked_child(lambda: treeckpt.save(1, directory / "child"))]


def test_a_child_neither_waits_for_its_parents_save_nor_touches_its_snapshot(tmp_path):
    [(waited, snapshot, released, saved)] = launch(0, _child_of_a_saving_parent, tmp_path)
    assert "belongs to the parent" in str(waited) and released is None
    assert isinstance(snapshot, treeckpt.CheckpointError)
    assert saved is None and treeckpt.restore(None, tmp_path / "child") == 1
    assert_same(treeckpt.restore(None, tmp_path / "parent"), counting(1000))


def _child_of_a_fresh_parent(path):
    return in_forked_child(lambda: treeckpt.save_async(counting(5), path).result())


def test_a_child_saves_if_its_parent_has_not(tmp_path):
    assert launch(0, _child_of_a_fresh_parent, tmp_path) == [None]
    assert_same(treeckpt.restore(None, tmp_path), counting(5))


def _child_of_a_rank(path):
    return in_forked_child(lambda: treeckpt.save_async(1, path).result()) if dist.get_rank() == 0 else None


def test_a_child_of_a_rank_does_not_wait_for_the_other_ranks(tmp_path):
    error, _ = launch(2, _child_of_a_rank, tmp_path)
    assert isinstance(error, treeckpt.CheckpointError) and "fork" in str(error)


def _terminate_worker(directory):
    with treeckpt.CheckpointManager(directory, on_signal=signal.SIGTERM):
        worker = FORK.Process(target=signal.raise_signal, args=(signal.SIGTERM,))
        worker.start()
        worker.join()
    return worker.exitcode


def test_a_forked_worker_still_dies_of_the_managers_signal(tmp_path):
    assert launch(0, _terminate_worker, tmp_path) == [-signal.SIGTERM]


def _signal_the_whole_group(directory, number):
    os.setpgrp()
    leave = (lambda _: os.setpgrp()) if number == signal.SIGTERM else None
    loader = DataLoader(range(20), num_workers=1, multiprocessing_context=FORK, worker_init_fn=leave)
    arrivals, wakeup = os.pipe2(os.O_NONBLOCK)
    os.set_blocking(arrivals, True)
    signal.set_wakeup_fd(wakeup)
    with treeckpt.CheckpointManager(directory, every_steps=100, on_signal=number) as manager:
        for step, _ in enumerate(loader, 1):
            if step == 3:  # From another process, as a launcher does. A worker takes its parent's SIGTERM calmly.
                subprocess.run(["sh", "-c", f"kill -{number:d} -{os.getpid()}"])
                while os.read(arrivals, 1)[0] != number:  # Any thread may get it, and so at any time.
                    pass
            manager.save(step, step)
    return manager.steps, step


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_a_loaders_workers_outlive_a_signal_to_the_whole_job(tmp_path, number):
    assert launch(0, _signal_the_whole_group, tmp_path, number) == [([3], 20)]
