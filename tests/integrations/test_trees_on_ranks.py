"""Mapped checkpoints, lazy arithmetic and `map_whole` with sharded models and per-rank values."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import treeckpt
from tests.benchmarks import average
from tests.helpers import assert_same, counting
from tests.launch import launch
from treeckpt import pytree
from treeckpt import transforms as T


def test_five_checkpoints_are_averaged_into_a_sharded_model_in_bounded_memory(tmp_path):
    side, layers = 8192, 1  # Each rank's shard is 128 MiB, so the five that make it are 640 MiB.
    paths = average.write_sources(tmp_path, side, layers)
    for _, (_, peak) in launch(2, average.run_on_a_rank, paths, side, layers):
        assert peak < average.MOST_MIB * 2**20


def per_rank_state(value):
    model = nn.BatchNorm1d(2)
    model.running_mean.fill_(value)
    return {"model": model, "own": treeckpt.PerRank({"loss": torch.full((2,), float(value)), "seen": value})}


def per_rank_values_keep_their_meaning(folder, mesh):
    rank = dist.get_rank()
    for name, value in ("a", 10 + rank), ("b", 20 + 3 * rank):
        treeckpt.save(per_rank_state(value), folder / name)

    def mean(x, y):
        return y if getattr(x, "dtype", None) == torch.int64 else (x + y) / 2

    soup = pytree.map(mean, treeckpt.open(folder / "a"), treeckpt.open(folder / "b"))
    result = treeckpt.restore(per_rank_state(0), soup)
    assert_same(result["own"].value, {"loss": torch.full((2,), 15.0 + 2 * rank), "seen": 15.0 + 2 * rank})
    assert result["model"].running_mean.tolist() == [15 + 2 * rank] * 2
    sums = T.map_whole(soup["model"], "running_mean", lambda mean: mean.cumsum(0))
    assert treeckpt.restore(nn.BatchNorm1d(2), sums).running_mean.tolist() == [15 + 2 * rank, 30 + 4 * rank]


def live_shards_take_arithmetic(folder, mesh):
    stored, live, row = counting(5, 4), counting(5, 4, start=100), counting(4, start=1)
    treeckpt.save({"w": stored, "row": row}, folder / "c")
    checkpoint = treeckpt.open(folder / "c")
    for dim in 0, 1:
        shards = distribute_tensor(live, mesh, [Shard(dim)])
        two = distribute_tensor(torch.tensor(2.0), mesh, [Replicate()])
        result = (two * checkpoint["row"] + (shards - checkpoint["w"])).T
        restored = treeckpt.restore(None, result)
        assert restored.placements == (Shard(1 - dim),)
        assert_same(restored.full_tensor(), (2 * row + (live - stored)).T)
        treeckpt.save(result, folder / f"d{dim}")
        assert_same(treeckpt.restore(None, folder / f"d{dim}"), (2 * row + (live - stored)).T)
    # Each rank can compute only the columns for which it has the factor.
    treeckpt.save(checkpoint["w"] * distribute_tensor(row, mesh, [Shard(0)]), folder / "e")
    assert_same(treeckpt.restore(None, folder / "e"), stored * row)
    with pytest.raises(treeckpt.MismatchError, match="another rank"):
        T.map_whole({"w": shards}, "w", torch.linalg.norm)


def each_rank_computes_each_whole_array_once(folder, mesh):
    tree, calls = {str(number): counting(64, 64, start=number) for number in range(3)}, []

    def normalized(tensor):
        if not tensor.is_meta:
            calls.append(int(tensor[0, 0]))
        return tensor / tensor.norm()

    treeckpt.save(tree, folder / "f", options=treeckpt.Options(chunk_bytes=1024))
    labelled = T.reshard(treeckpt.open(folder / "f"), mesh, {("0", "1"): [Shard(1)], "*": [Shard(0)]})
    result = treeckpt.restore(None, T.map_whole(labelled, "*", normalized))
    assert sorted(calls) == [0, 1, 2]
    assert [array.placements for array in result.values()] == [(Shard(1),), (Shard(1),), (Shard(0),)]
    for path, tensor in tree.items():
        assert_same(result[path].full_tensor(), tensor / tensor.norm())


def run_scenarios(folder):
    mesh = init_device_mesh("cpu", (2,))
    per_rank_values_keep_their_meaning(folder, mesh)
    live_shards_take_arithmetic(folder, mesh)
    each_rank_computes_each_whole_array_once(folder, mesh)


def test_on_two_ranks(tmp_path):
    launch(2, run_scenarios, tmp_path)
