"""Transforms on real ranks, and the bytes that they read."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import treeckpt
from tests.helpers import assert_same, bytes_read, counting
from tests.launch import launch
from tests.transforms.common import stored, train, values
from treeckpt import MismatchError
from treeckpt import transforms as T
from treeckpt.errors import SettingError

KiB = 1024


def experts():
    return {"experts": [{"w": counting(256, 256, start=n * 256 * 256)} for n in range(6)]}


def restore_stacked(path):
    mesh, checkpoint = init_device_mesh("cpu", (3,)), treeckpt.open(path)
    treeckpt.restore(
        None, T.reshard(T.stack({"w": [counting(2)] * 3}, "w.{}", "w"), mesh, {"w": [Shard(0)]})
    )  # Imports.
    counts = []
    for dim in (0, 1):
        start = bytes_read()
        tree = T.reshard(T.stack(checkpoint, "experts.{}.w", "experts.w"), mesh, {"experts": [Shard(dim)]})
        built = bytes_read()
        result = treeckpt.restore(None, tree)["experts"]["w"]
        counts.append((built - start, bytes_read() - built))
        assert result.placements == (Shard(dim),)
        assert_same(result.to_local(), counting(6, 256, 256).chunk(3, dim)[dist.get_rank()])
    return counts


def test_each_rank_reads_only_the_chunks_of_its_shard(tmp_path):
    stored(experts(), tmp_path, chunk_bytes=64 * KiB)
    # An expert has four chunks of 64 rows. A third of its rows lies in two of them.
    for counts in launch(3, restore_stacked, tmp_path):
        for (building, restoring), chunks in zip(counts, (2 * 4, 6 * 2), strict=True):
            assert building < 0.5 * 64 * KiB  # The count is the whole process's, and rank 0 serves the store.
            assert chunks * 64 * KiB <= restoring < (chunks + 0.5) * 64 * KiB


@pytest.mark.parametrize(
    "change",
    [
        lambda t: T.permute(t, "x", (1, 0)),
        lambda t: T.cast(T.resize(T.permute(t, "x", (1, 0)), "x", (1100, 1030)), torch.bfloat16),
        lambda t: T.permute(T.reshape(t, "x", (8, 128, 1024)), "x", (2, 0, 1)),
        lambda t: T.take(T.permute(t, "x", (1, 0)), "x", range(0, 1024, 2), dim=1),
        lambda t: T.split(t, "x", {"x": 1000, "rest": 24}),
    ],
)
def test_a_leaf_larger_than_the_cache_is_read_about_once(change, tmp_path):
    options = treeckpt.Options(chunk_bytes=64 * KiB, max_inflight_bytes=512 * KiB)
    x = counting(1024, 1024)
    treeckpt.save({"x": x}, tmp_path / "a", options=options)
    expected = values(change({"x": x}))
    start = bytes_read()
    treeckpt.save(change(treeckpt.open(tmp_path / "a", options=options)), tmp_path / "b", options=options)
    middle = bytes_read()
    result = treeckpt.restore(None, change(treeckpt.open(tmp_path / "a", options=options)), options=options)
    assert max(middle - start, bytes_read() - middle) < 1.5 * x.nbytes
    assert_same(result, expected)
    assert_same(treeckpt.restore(None, tmp_path / "b"), expected)


def surgery(tree):
    tree = T.concat(T.cast(tree, torch.float64), ["q", "k"], "qk")
    tree = T.take(T.resize(T.permute(tree, "qk", (1, 0)), "qk", (7, 9), fill=-1), "qk", [6, 0, 5, 1, 1])
    return T.unstack(T.reshape(tree, "e", (3, 2, 4)), "e", "e.{}")


def save_and_gather_shards(path):
    mesh = init_device_mesh("cpu", (2, 2))
    given = {"q": (counting(5, 6), [Shard(0), Shard(1)]), "k": (counting(2, 6), [Replicate(), Shard(0)])}
    given["e"] = counting(3, 8), [Shard(0), Replicate()]
    tree = {name: distribute_tensor(x, mesh, placements) for name, (x, placements) in given.items()}
    treeckpt.save(surgery(tree), path)
    with pytest.raises(MismatchError, match="gather"):
        surgery(tree)["qk"].read()
    template = T.permute(treeckpt.abstract(tree), "q", (1, 0))
    turned = treeckpt.restore(template, T.permute(tree, "q", (1, 0)))["q"]
    assert turned.placements == (Shard(1), Shard(0))
    assert_same(turned.full_tensor(), counting(5, 6).T)
    return T.gather(surgery(tree)), values(surgery(T.gather(tree)))


def test_transforms_of_live_shards_are_saved_and_gathered(tmp_path):
    padded = torch.full((7, 9), -1.0)
    padded[:6, :7] = torch.cat([counting(5, 6), counting(2, 6)]).T
    expected = {"qk": padded[[6, 0, 5, 1, 1]].double()}
    expected |= {f"e.{n}": part for n, part in enumerate(counting(3, 2, 4).double())}
    for results in launch(4, save_and_gather_shards, tmp_path):
        for result in results:
            assert_same(result, expected)
    assert_same(treeckpt.restore(None, tmp_path), expected)


def small_state(sharded=False):
    torch.manual_seed(0)
    model = nn.Linear(4, 5)
    model = fully_shard(model) if sharded else model
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=0.1)}


def gather_and_reshard():
    rank, state, mesh = dist.get_rank(), small_state(sharded=True), init_device_mesh("cpu", (2,))
    train(*state.values(), range(2))
    weight = state["model"].weight
    extras = {"tied": weight, "own": treeckpt.PerRank(rank), f"stage{rank}": [counting(2, dtype=torch.bfloat16), rank]}
    whole = T.gather(state | {"extras": extras})
    assert whole["extras"].pop("tied") is whole["model"]["weight"]
    stages = {f"stage{n}": [counting(2, dtype=torch.bfloat16), n] for n in range(2)}
    assert_same(whole.pop("extras"), {"own": {rank: rank}, **stages})

    again = treeckpt.restore(None, T.reshard(whole, mesh, {"*.bias": [Replicate()], "model": [Shard(-1)]}))
    slots = again["optimizer"]["state"]
    assert slots["weight"]["exp_avg"].placements == again["model"]["weight"].placements == (Shard(1),)
    assert slots["bias"]["exp_avg"].placements == (Replicate(),)
    assert not isinstance(slots["bias"]["step"], DTensor)
    assert_same(again["model"]["weight"].full_tensor(), weight.detach().full_tensor())

    for placements in ([Partial()], [Shard(0), Shard(1)], Shard(0)):
        with pytest.raises(SettingError, match=r"model\.bias"):
            T.reshard(whole, mesh, {"model.bias": placements})
    with pytest.raises(MismatchError, match=r"model\.bias: .* lacks a dimension"):
        T.reshard(whole, mesh, {"model.bias": [Shard(1)]})
    with pytest.raises(MismatchError, match=r"x: 0 shards hold index \[1\]"):
        T.gather({"x": treeckpt.Sharded(torch.ones(1), (3,), (2 * rank,))})
    with pytest.raises(treeckpt.CheckpointError, match="cannot save a builtins"):
        T.gather({"x": weight, "bad": object() if rank else 0})
    return whole


def test_gather_gives_what_one_process_has_and_reshard_spreads_it_again():
    alone = small_state()
    train(*alone.values(), range(2))
    for whole in launch(2, gather_and_reshard):
        torch.testing.assert_close(whole["model"], alone["model"].state_dict())
        torch.testing.assert_close(
            whole["optimizer"]["state"]["weight"], alone["optimizer"].state[alone["model"].weight]
        )


def restore_own_buffers(path):
    rank, norm, wider = dist.get_rank(), nn.BatchNorm1d(2), nn.BatchNorm1d(3)
    norm.running_mean.fill_(rank + 1)
    treeckpt.save({"a": norm}, path)
    tree = treeckpt.open(path)
    for glob in ("a.weight", "a.bias", "a.running_*"):
        tree = T.resize(tree, glob, (3,))
    treeckpt.restore({"b": wider.double()}, T.cast(T.rename(tree, {"^a": "b"}), torch.float64))
    return wider.running_mean.tolist()


def test_each_ranks_buffer_is_transformed(tmp_path):
    assert launch(2, restore_own_buffers, tmp_path) == [[1, 1, 0], [2, 2, 0]]
