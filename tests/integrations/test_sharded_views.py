"""`treeckpt.show` of a tree that is sharded over real ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import treeckpt
from tests.inspection.conftest import Parsed, facts, rows
from tests.launch import launch


def show_on_the_last_rank():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = fully_shard(nn.Linear(6, 8), mesh=mesh["dp"])
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(6)).sum().backward()
    optimizer.step()
    tree = {
        "quarters": distribute_tensor(torch.ones(8, 6), mesh, [Shard(1), Shard(0)]),
        "halves": distribute_tensor(torch.ones(4), mesh, [Replicate(), Shard(0)]),
    }
    flat = FullyShardedDataParallel(nn.Linear(4, 4, bias=False), device_id=torch.device("cpu"))
    sources = [{"model": model, "optimizer": optimizer}, tree, flat]
    # The other ranks are in a barrier, which a collective here would hang on or be mistaken for.
    views = [treeckpt.show(source) for source in sources] if dist.get_rank() == 3 else None
    dist.barrier()
    return views


def test_one_rank_alone_shows_its_shardings():
    state, tree, flat = launch(4, show_on_the_last_rank)[3]
    assert {"weight 192 B float32[8, 6], Shard(0) on dp=2", "exp_avg 32 B float32[8], Shard(0) on dp=2"} <= set(
        rows(state)
    )
    assert rows(tree)[0] == "quarters 192 B float32[8, 6], Shard(1) on dp=2, Shard(0) on tp=2"
    assert (facts(tree)["size"], facts(tree)["on this rank"]) == ("208 B", "cpu 56 B")
    assert [text for text in Parsed(tree).texts if text.startswith("rank ")] == [
        *("rank 0: [0:4, 0:3]", "rank 1: [4:8, 0:3]", "rank 2: [0:4, 3:6]", "rank 3: [4:8, 3:6]"),
        *("rank 0: [0:2]", "rank 1: [2:4]"),
    ]
    assert rows(flat) == ["weight 64 B float32[4, 4], this rank holds [3:4, 0:4]"]
