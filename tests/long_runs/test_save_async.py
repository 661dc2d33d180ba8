import gc
import logging
import os
import re
import threading
from concurrent.futures import Future

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import treeckpt
from tests.helpers import assert_same, counting
from tests.launch import launch
from tests.long_runs.scenes import outcome, python, stalled, stalled_until_awaited
from treeckpt import transforms
from treeckpt.store.zarr import ZarrArray

MiB = 1 << 20


def varied():
    tied = counting(3, 4)
    return {
        "tied": [tied, tied],
        "strided": counting(6, 8)[1::2].T,
        "large": counting(5, 1 << 20, dtype=torch.int32),
        "half": counting(7, dtype=torch.bfloat16),
        "conjugate": torch.tensor([1 + 2j, 3 - 4j]).conj(),
        "flags": torch.tensor([True, False, True]),
        "scalar": torch.tensor(7),
        "empty": torch.ones(0, 3),
        "sparse": torch.eye(3).to_sparse(),
        "numpy": np.arange(6.0).reshape(2, 3).T,
        "seen": {1, 2},
        "history": [0.5],
        "nothing": {},
    }


def test_changes_after_the_call_do_not_reach_the_checkpoint(tmp_path, monkeypatch):
    tree, metadata = varied(), {"tags": ["a"], "set": {1}}
    own = {"offsets": counting(3), "shards": {4}}
    monkeypatch.chdir(tmp_path)
    with stalled():
        future = treeckpt.save_async(tree | {"own": treeckpt.PerRank(own)}, "saved", metadata=metadata)
        for name in ("strided", "large", "half", "conjugate", "flags", "scalar"):
            tree[name].zero_()
        for array in (tree["tied"][0], tree["sparse"].values(), tree["numpy"], own["offsets"]):
            array += 1
        for container in (tree["seen"], tree["history"], own["shards"], metadata["tags"], metadata["set"]):
            container.clear()
        tree["nothing"]["new"] = 1
        monkeypatch.chdir("/")
        assert not future.done() and not future.cancel()
    assert future.result() is None
    assert_same(
        treeckpt.restore(None, tmp_path / "saved"), varied() | {"own": {0: {"offsets": counting(3), "shards": {4}}}}
    )
    checkpoint = treeckpt.open(tmp_path / "saved")
    assert checkpoint.metadata == {"tags": ["a"], "set": {1}}
    assert checkpoint["tied.0"] is checkpoint["tied.1"]


def test_lazy_leaves_are_read_before_the_call_returns(tmp_path):
    treeckpt.save({"old": counting(4)}, tmp_path / "source")
    live = {"q": counting(2, 3), "k": counting(2, 3, start=6)}
    lazy = transforms.cast(transforms.concat({"a": live}, ["{}.q", "{}.k"], "{}.qk"), torch.float64)
    with stalled():
        future = treeckpt.save_async({"lazy": lazy, "stored": treeckpt.open(tmp_path / "source")}, tmp_path / "saved")
        live["q"].zero_()
        (tmp_path / "source").rename(tmp_path / "moved")
    future.result()
    assert_same(
        treeckpt.flatten(treeckpt.restore(None, tmp_path / "saved")),
        {"lazy.a.qk": counting(4, 3, dtype=torch.float64), "stored.old": counting(4)},
    )


def test_snapshots_of_changing_sizes_and_modes_share_the_memory(tmp_path):
    sizes = [10, 0, 100_000, 3, 100_500]
    for number, size in enumerate(sizes):
        with torch.inference_mode(number % 2 == 0):
            future = treeckpt.save_async([counting(size, start=number), counting(2)], tmp_path / str(number))
    future.result()
    for number, size in enumerate(sizes):
        assert_same(treeckpt.restore(None, tmp_path / str(number)), [counting(size, start=number), counting(2)])


@pytest.mark.parametrize("verb", [treeckpt.save, treeckpt.save_async])
def test_a_further_save_waits_for_the_one_in_flight(tmp_path, verb):
    with stalled_until_awaited():
        first = treeckpt.save_async(counting(9), tmp_path / "first")
        verb(counting(9, start=100), tmp_path / "second")
        assert first.done()
    treeckpt.release_staging()
    assert_same(treeckpt.restore(None, tmp_path / "first"), counting(9))
    assert_same(treeckpt.restore(None, tmp_path / "second"), counting(9, start=100))


def test_a_restore_waits_for_the_save_that_replaces_its_source(tmp_path):
    treeckpt.save(counting(9), tmp_path)
    with stalled_until_awaited():
        treeckpt.save_async(counting(9, start=100), tmp_path, overwrite=True)
        assert_same(treeckpt.restore(None, tmp_path), counting(9, start=100))


def test_a_tree_that_cannot_be_saved_is_refused_at_once(tmp_path):
    with pytest.raises(treeckpt.UnsupportedLeafError, match="odd"):
        treeckpt.save_async({"odd": object()}, tmp_path / "a")
    treeckpt.save_async(1, tmp_path / "b").result()
    assert os.listdir(tmp_path) == ["b"]


@pytest.mark.parametrize("verb", [treeckpt.save, treeckpt.save_async])
def test_a_failure_that_nobody_saw_is_raised_once_by_the_next_call(tmp_path, verb, caplog):
    treeckpt.save(0, tmp_path / "taken")
    treeckpt.save_async(1, tmp_path / "taken")
    with pytest.raises(treeckpt.CheckpointExistsError) as caught:
        verb(2, tmp_path / "next")
    assert "background save" in caught.value.__notes__[0] and "CheckpointExistsError" in caplog.text
    verb(3, tmp_path / "next")
    treeckpt.release_staging()
    assert treeckpt.restore(None, tmp_path / "next") == 3


def test_a_failure_that_was_seen_is_not_raised_again(tmp_path):
    treeckpt.save(0, tmp_path / "taken")
    with pytest.raises(treeckpt.CheckpointExistsError):
        treeckpt.save_async(1, tmp_path / "taken").result()
    assert isinstance(treeckpt.save_async(1, tmp_path / "taken").exception(), treeckpt.CheckpointExistsError)
    treeckpt.save_async(2, tmp_path / "next").result()


def test_a_done_callback_may_save(tmp_path):
    finished = threading.Event()

    def again(_):
        treeckpt.save_async(2, tmp_path / "second").add_done_callback(lambda _: finished.set())

    with stalled():
        treeckpt.save_async(1, tmp_path / "first").add_done_callback(again)
    assert finished.wait(60) and treeckpt.restore(None, tmp_path / "second") == 2


EXITING = """
import atexit, optree, sys, threading, time, torch, treeckpt
atexit.register(lambda: treeckpt.save_async("late", sys.argv[1] + "/b"))
from treeckpt.saving import pipeline as saving
def compare_after_the_end(*arguments, values_of=saving.values_of):
    while threading.main_thread().is_alive():
        time.sleep(0.01)
    return values_of(*arguments)
saving.values_of = compare_after_the_end
treeckpt.save_async([torch.arange(3_000_000), torch.arange(5)], sys.argv[1] + "/a")
"""


def test_exit_waits_for_the_write_and_reports_a_failure(tmp_path):
    assert python(EXITING, tmp_path).stderr == ""
    assert_same(treeckpt.restore(None, tmp_path / "a"), [torch.arange(3_000_000), torch.arange(5)])
    assert treeckpt.restore(None, tmp_path / "b") == "late"
    report = python(EXITING, tmp_path).stderr.partition("nothing looked at its result")[2]
    for name in "ab":
        assert f"CheckpointExistsError: {tmp_path / name} holds a checkpoint" in report


def _memory_over_saves(path):
    process, tree = psutil.Process(), {"large": torch.ones(MiB // 2), "small": [torch.ones(9) for _ in range(30)]}
    marks = []
    for number in range(1, 231):
        treeckpt.save_async(tree, path, overwrite=True).result()
        if number in (30, 230):
            gc.collect()
            marks.append((process.memory_info().rss, process.num_fds(), len(gc.get_objects())))
    return marks


def test_200_saves_leave_memory_flat(tmp_path):
    [(before, after)] = launch(0, _memory_over_saves, tmp_path)
    assert after[0] - before[0] < 40 * MiB  # The snapshots come to 400 MiB.
    assert after[1] - before[1] < 20 and after[2] - before[2] < 200


def _staging_memory(path):
    def shared():
        with open("/proc/self/status") as status:
            return int(re.search(r"RssShmem:\s*(\d+)", status.read())[1]) / 1024

    tied = torch.ones(8 * MiB)
    marks, mappings = [shared()], []
    for _ in range(2):
        treeckpt.save_async([tied, tied], path, overwrite=True).result()
        marks.append(shared())
        with open("/proc/self/maps") as maps:
            mappings.append([line for line in maps if "/dev/zero" in line])
    assert mappings[0] and mappings[0] == mappings[1], "the second save takes over the memory of the first"
    treeckpt.release_staging()
    return [round(mark - marks[0]) for mark in (*marks[1:], shared())]


def test_staging_holds_one_copy_until_it_is_released(tmp_path):
    assert launch(0, _staging_memory, tmp_path) == [[32, 32, 0]]


@pytest.mark.parametrize("verb", [treeckpt.save, treeckpt.save_async])
def test_each_save_logs_one_line(tmp_path, caplog, verb):
    with caplog.at_level(logging.INFO, "treeckpt"):
        verb({"a": torch.ones(3 * MiB // 4)}, tmp_path / "100%s\n")
        treeckpt.release_staging()
    [line] = caplog.messages
    found = re.fullmatch(r"Saved '.*100%s\\n': wrote 3\.0 MiB in (\S+) s \(\d+ MiB/s\), blocked for (\S+) s", line)
    assert float(found[2]) <= float(found[1])


@pytest.mark.parametrize("verb", [treeckpt.save, treeckpt.save_async])
def test_base_shares_files_and_must_exist(tmp_path, verb):
    def save(name, base):
        (future := verb({"frozen": counting(MiB)}, tmp_path / name, base=base)) and future.result()

    save("a", None)
    save("b", tmp_path / "a")
    save("c", treeckpt.open(tmp_path / "b"))
    assert max(file.stat().st_nlink for file in (tmp_path / "c").rglob("c.*")) == 3
    with pytest.raises(treeckpt.CheckpointNotFoundError, match="typo"):
        save("d", tmp_path / "typo")
    assert not (tmp_path / "d").exists()


def _train_beside_saves(directory):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 2))  # One of three ranks has none of the last layer.
    fully_shard(model, mesh=init_device_mesh("cpu", (3,)))
    optimizer, expected = torch.optim.AdamW(model.parameters()), {}
    own = torch.zeros(2)
    for step in range(30):
        model(counting(3, 5, start=dist.get_rank())).sum().backward()
        optimizer.step()
        own += dist.get_rank()
        if step % 10 == 0:
            tree = {"model": model, "optimizer": optimizer, "own": treeckpt.PerRank(own)}
            future = treeckpt.save_async(tree, directory / str(step))
            expected[step] = {name: value.full_tensor() for name, value in model.state_dict().items()}
    future.result()
    return expected


def test_sharded_saves_run_beside_training_collectives(tmp_path):
    for step, weights in launch(3, _train_beside_saves, tmp_path)[0].items():
        saved = treeckpt.restore(None, tmp_path / str(step))
        assert_same(saved["model"], weights)
        assert_same(saved["own"], {rank: torch.full((2,), rank * (step + 1.0)) for rank in range(3)})
        assert saved["optimizer"]["state"]["0.weight"]["step"] == step + 1


def _one_rank_cannot_snapshot(directory, culprit, look):
    tree = {"leaf": object() if dist.get_rank() == culprit else 1}
    first = outcome(treeckpt.save_async, tree, directory / "0")
    if look and dist.get_rank() != culprit:
        first = first.exception()
    later = [outcome(treeckpt.save_async, step, directory / str(step)) for step in (1, 2, 3)]
    treeckpt.release_staging()
    return [f"{type(one).__name__}: {one}" if isinstance(one, Exception) else None for one in (first, *later)]


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_failed_snapshot_fails_the_other_ranks(tmp_path, culprit):
    results = launch(2, _one_rank_cannot_snapshot, tmp_path, culprit, True)
    assert results[culprit][0].startswith("UnsupportedLeafError")
    assert re.match(f"RankError: Rank {culprit} failed.*leaf.*cannot save", results[1 - culprit][0])
    assert sorted(os.listdir(tmp_path)) == ["1", "2", "3"]


def test_ranks_that_never_look_raise_in_one_call_and_then_recover(tmp_path):
    for _, second, *rest in launch(2, _one_rank_cannot_snapshot, tmp_path, 1, False):
        assert second.startswith("RankError") and rest == [None, None]
    assert sorted(os.listdir(tmp_path)) == ["2", "3"]


def _group_destroyed(path):
    rank = dist.get_rank()
    future = treeckpt.save_async(treeckpt.Sharded(counting(2, start=2 * rank), (4,), (2 * rank,)), path)
    dist.destroy_process_group()
    future.result()


def test_a_save_outlives_the_process_group(tmp_path):
    launch(2, _group_destroyed, tmp_path)
    assert_same(treeckpt.restore(None, tmp_path), counting(4))


def test_a_background_write_leaves_half_of_the_cores_until_it_is_awaited(tmp_path, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 4)
    writers, halfway, go_on, write = [], threading.Event(), threading.Event(), ZarrArray.write

    def watched(array, box, bits):
        writers.append(threading.current_thread())
        if len(writers) >= 8:
            halfway.set()
            go_on.wait()
        write(array, box, bits)

    def wait_and_release(future, timeout=None):
        go_on.set()
        return exception(future, timeout)

    exception = Future.exception
    monkeypatch.setattr(ZarrArray, "write", watched)
    tree = {"large": counting(24, 1 << 20, dtype=torch.int32)}
    future = treeckpt.save_async(tree, tmp_path / "saved", options=treeckpt.Options(chunk_bytes=4 * MiB))
    assert halfway.wait(60)
    before = set(writers)
    monkeypatch.setattr(Future, "exception", wait_and_release)
    future.result()
    assert len(before) <= 2 < len(set(writers))
    assert_same(treeckpt.restore(None, tmp_path / "saved"), tree)
