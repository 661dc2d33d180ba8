"""No transform reads an array, and none but `gather` needs another rank."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from tests.helpers import assert_same, counting
from tests.launch import launch
from tests.transforms.common import Untouchable
from treeckpt import transforms as T


def state(array):
    """A model and its optimizer, whose slots and counters the transforms carry along."""
    names = ["0.w", "1.w"]
    return {
        "model": {name: array(4, 6) for name in names},
        "optimizer": {
            "state": {name: {"step": array(), "exp_avg": array(4, 6)} for name in names},
            "param_groups": [{"lr": 0.1, "params": dict.fromkeys(names, True)}],
        },
    }


def call_every_transform(tree, mesh):
    results = {
        "select": T.select(tree, "*.0.w*"),
        "drop": T.drop(tree, "model.0.w"),
        "rename": T.rename(tree, {r"\.w\b": ".v"}),
        "merge": T.merge(T.select(tree, "model"), T.select(tree, "optimizer")),
        "cast": T.cast(tree, torch.bfloat16),
        "map_leaves": T.map_leaves(torch.add, tree, tree),
        "map_whole": T.map_whole(tree, "*.step", torch.neg),
        "stack": T.stack(tree, "model.{}.w", "model.w"),
        "unstack": T.unstack(tree, "model.0.w", "model.0.w.{}"),
        "concat": T.concat(tree, ["{}.0.w", "{}.1.w"], "{}.w"),
        "split": T.split(tree, "{}.0.w", {"{}.a": 1, "{}.b": 3}),
        "permute": T.permute(tree, "model.*", (1, 0)),
        "reshape": T.reshape(tree, "model.*", (2, 2, 6)),
        "resize": T.resize(tree, "model.*", (5, 5)),
        "take": T.take(tree, "model.*", [3, 0]),
        "reshard": T.reshard(tree, mesh, {"model.*": [Shard(1)]}),
    }
    assert results.keys() == set(T.__all__) - {"gather"}


def transform_on_one_rank():
    mesh = init_device_mesh("cpu", (2,))
    shards = state(lambda *shape: distribute_tensor(torch.ones(shape), mesh, placements(shape)))
    if dist.get_rank() == 1:
        call_every_transform(state(Untouchable), mesh)
        call_every_transform(shards, mesh)
    return True


def placements(shape):
    return [Shard(0) if shape else Replicate()]


def test_one_rank_alone_transforms_arrays_that_cannot_be_read_and_shards():
    assert launch(2, transform_on_one_rank) == [True, True]


def test_splitting_and_joining_many_times_does_not_multiply_the_work():
    """There are 4**15 routes from the result to its source."""
    tree = {"w": counting(4, 2)}
    for _ in range(15):
        tree = T.stack(T.unstack(tree, "w", "w.{}"), "w.{}", "w")
    assert_same(tree["w"][1:2], counting(4, 2)[1:2])
    assert tree["w"].storages() and not tree["w"].is_abstract() and not tree["w"].waits_for_server()
