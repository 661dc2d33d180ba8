"""What keeps wide jobs cheap: plans that are reused, and reads that are shared."""

import dataclasses
import os
import pickle
import signal
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import treeckpt
from tests.benchmarks.wide import simulate
from tests.helpers import assert_same, bytes_read, counting
from tests.launch import launch
from tests.ranks.layouts import mesh
from treeckpt.layout.box import Box
from treeckpt.layout.chunks import Layout
from treeckpt.saving.plan import SavePlan
from treeckpt.store import writer
from treeckpt.store.manifest import ArrayRecord


def changing_trees(folder):
    rank = dist.get_rank()

    def tree(step, cut=4, differs=False):
        start, stop = (cut, 8) if rank else (0, cut)
        shard = treeckpt.Sharded(counting(stop - start, start=step + start), (8,), (start,))
        return {"step": step, "shard": shard, "copy": counting(3, start=step + rank * differs)}

    for step, cut in enumerate([4, 4, 2, 4]):
        treeckpt.save(tree(step, cut), folder / str(step))
    with pytest.warns(treeckpt.CheckpointWarning, match="copy"):
        treeckpt.save(tree(4, differs=True), folder / "4")
    treeckpt.save(tree(5), folder / "5")
    with pytest.raises(treeckpt.MismatchError, match="gap"):  # Only rank 1's tree has another form.
        treeckpt.save(tree(6, 4 + rank), folder / "6")
    treeckpt.save(tree(6), folder / "6")


def test_a_reused_plan_follows_every_change_of_values_and_form(tmp_path):
    launch(2, changing_trees, tmp_path)
    for step in range(7):
        copy = {rank: counting(3, start=4 + rank) for rank in (0, 1)} if step == 4 else counting(3, start=step)
        expected = {"step": step, "shard": counting(8, start=step), "copy": copy}
        assert_same(treeckpt.restore(None, tmp_path / str(step)), expected)


def test_the_manifest_does_not_grow_as_leaves_times_ranks_nor_does_a_reused_plans_traffic():
    small, deep, wide = (simulate(ranks, layers=layers) for ranks, layers in [(64, 4), (64, 16), (256, 4)])
    both = simulate(256, layers=16)
    assert both["manifest"] - wide["manifest"] < 1.2 * (deep["manifest"] - small["manifest"])
    # The messages hold random names, so their compressed sizes vary by about 1% from run to run.
    assert both["reused bytes"] < 0.73 * both["first bytes"]  # This is 0.7 with a reused plan, and 1.0 without.
    assert both["reused bytes"] < 1.05 * wide["reused bytes"]


def sharing(folder):
    rank, values = dist.get_rank(), counting(1024, 1024)
    options = treeckpt.Options(share_reads=True, chunk_bytes=1 << 18)
    placements = [Replicate(), Shard(0)]

    def tree(values):
        norm = torch.nn.BatchNorm1d(2)
        norm.running_mean += values[0, 1] * rank
        half = distribute_tensor(values + 1, mesh("a", "b"), placements)
        return {"whole": values, "half": half, "norm": norm, "own": treeckpt.PerRank(values[0, :2] * rank)}

    treeckpt.save(tree(values), folder, options=options)
    template = tree(torch.zeros(1024, 1024))
    treeckpt.restore(template, folder, options=options)
    start = bytes_read()
    restored = treeckpt.restore(template | {"whole": values.T.double()}, folder, cast=True, options=options)
    read = bytes_read() - start
    assert_same(restored["whole"], values.double())
    assert_same(restored["half"].to_local(), (values + 1).chunk(2)[rank % 2])
    assert (restored["norm"].running_mean[0], restored["own"].value[1]) == (rank, rank)

    with pytest.raises(treeckpt.RankError, match=r"disagree on the call.*share_reads"):
        treeckpt.restore(template, folder, options=treeckpt.Options(share_reads=rank > 0))
    if rank == 0:
        next(folder.glob("*/*-whole/c.3.0")).unlink()
    dist.barrier()
    with pytest.raises(treeckpt.CheckpointError, match=r"c\.3\.0 is missing"):
        treeckpt.restore(template, folder, options=options)
    return read


def test_four_ranks_that_share_their_reads_read_one_copy(tmp_path):
    assert launch(4, sharing, tmp_path) == pytest.approx([2 << 20] * 4, rel=0.2)


def sharing_parts(folder):
    values, reads = counting(256, 32, 128), {}
    treeckpt.save({"x": values}, folder, options=treeckpt.Options(chunk_bytes=1 << 18))
    options = treeckpt.Options(share_reads=True, max_inflight_bytes=1 << 19)
    cases = {
        "columns": (mesh("a"), [Shard(1)], torch.float32),
        "last dimension, cast": (mesh("a"), [Shard(2)], torch.float64),
        "rows and columns": (mesh("a", "b"), [Shard(0), Shard(1)], torch.float32),
        "replicas of columns": (mesh("a", "b"), [Replicate(), Shard(2)], torch.float32),
    }
    for name, (over, placements, dtype) in cases.items():
        expected = distribute_tensor(values.to(dtype), over, placements)
        template, start = {"x": torch.zeros_like(expected)}, bytes_read()
        restored = treeckpt.restore(template, folder, cast=True, options=options)
        reads[name] = (bytes_read() - start) / values.nbytes
        assert_same(restored["x"].to_local(), expected.to_local())
    return reads


def test_ranks_that_need_different_columns_of_stored_rows_read_one_copy(tmp_path):
    for reads in launch(4, sharing_parts, tmp_path):
        assert list(reads.values())[1:] == pytest.approx([0.25] * 3, rel=0.1)  # The first also reads code to import.


def sockets_to_the_store(folder):
    def count():
        return len(psutil.Process().net_connections("tcp"))

    dist.barrier()
    before = count()
    with treeckpt.CheckpointManager(folder) as manager:
        manager.save(1, {"x": 1})
        manager.restore({"x": 0})
    return count() - before


def test_a_rank_opens_one_socket_to_the_store_for_all_its_calls(tmp_path):
    assert launch(2, sockets_to_the_store, tmp_path)[1] == 1


def sharing_own_values(folder):
    rank = dist.get_rank()

    def tree(scale):
        norm = torch.nn.BatchNorm1d(2)
        norm.running_mean += scale * (rank + 1)
        return {"norm": norm, "own": treeckpt.PerRank({"x": counting(3, start=rank) * scale})}

    treeckpt.save(tree(1), folder)
    restored = treeckpt.restore(tree(0), folder, options=treeckpt.Options(share_reads=True))
    return restored["norm"].running_mean.tolist(), restored["own"].value["x"].tolist()


def test_shared_reads_give_each_rank_its_own_per_rank_values(tmp_path):
    assert launch(2, sharing_own_values, tmp_path) == [([1, 1], [0, 1, 2]), ([2, 2], [1, 2, 3])]


def trouble_while_sharing(folder):
    options, rank, tree = (
        treeckpt.Options(share_reads=True),
        dist.get_rank(),
        {n: counting(1, start=n) for n in range(9)},
    )
    treeckpt.save(tree, folder)

    def restore(make):
        return treeckpt.restore({n: make() for n in tree}, folder, inplace=True, options=options)

    assert_same(restore(lambda: torch.zeros(1, 4)[:, 0]), tree)
    assert_same(restore(lambda: torch.zeros(1, dtype=torch.cfloat).conj().imag), tree)
    broadcast, outcomes = dist.broadcast, []

    def fail(*args, **settings):
        raise OSError("no copy")

    for trouble in (lambda: os.kill(os.getpid(), signal.SIGINT), lambda: setattr(torch.Tensor, "copy_", fail)):
        pending = [trouble] * rank

        def troubled_broadcast(*args, pending=pending, **settings):
            while pending:
                pending.pop()()
            broadcast(*args, **settings)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        dist.broadcast = troubled_broadcast
        with pytest.raises(BaseException) as raised:
            restore(lambda: torch.zeros(1, dtype=torch.cfloat).conj().imag)
        outcomes.append(raised.type.__name__)
    return outcomes


def test_a_rank_that_fails_while_reads_are_passed_on_leaves_none_waiting(tmp_path):
    assert launch(2, trouble_while_sharing, tmp_path) == [["RankError"] * 2, ["KeyboardInterrupt", "OSError"]]


def test_a_70b_model_on_1024_ranks_has_few_files_and_a_small_plan():
    found = simulate(1024)
    assert found["files"] < 10_000
    assert found["first served"] < 1024 * 11_000
    assert found["opened"] < 20


def test_the_plan_that_the_other_ranks_get_is_rank_0s():
    def records(plan):
        return [(one.dtype, one.numpy, vars(one.layout), one.folder) for one in plan.arrays]

    paths = ["layers.007.w", "layers.10.w", "", "1.2", "a b.\u0663.9", f"x{10**30}"]
    rows = Layout((5, 2), (3, 2), (Box((0, 0), (3, 2)), Box((3, 0), (5, 2))), (4, 1))
    scalar, empty = Layout((), None, (Box((), ()),), (2,)), Layout((0, 3), None, (), ())
    folders = ["0000-layers.007.w", None, "0002-1.2", None]
    arrays = [
        ArrayRecord("int8", n == 1, *row)
        for n, row in enumerate(zip([rows, scalar, rows, empty], folders, strict=True))
    ]
    keys = [{5: 0, -3: 1}, {True: 2, "a": 0, (1, 2): 1}, {}]
    plan = SavePlan(5, arrays, dict(zip(paths, [0, 1, 0, 2, 3, 1], strict=True)), {"rng": 1}, keys, ["rng"], ["w"])
    sent = pickle.loads(pickle.dumps(plan))
    assert records(sent) == records(plan)
    assert repr(dataclasses.replace(sent, arrays=[])) == repr(dataclasses.replace(plan, arrays=[]))


def test_a_wide_job_writes_larger_packs_that_read_like_any(tmp_path):
    tree, options = {str(n): counting(64, start=n) for n in range(64)}, treeckpt.Options(chunk_bytes=1024)
    with mock.patch.object(writer, "_RANKS_PER_GROWTH", 0.25):  # One process then counts as 512 ranks.
        treeckpt.save(tree, tmp_path, options=options)
    assert [path.stat().st_size for path in tmp_path.glob("*/pack-0/c.*")] == [4096] * 4
    assert_same(treeckpt.restore(None, tmp_path), tree)
