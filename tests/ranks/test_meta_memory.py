"""The memory that a restore into a sharded model on the meta device takes."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import treeckpt
from tests.benchmarks.measure import measured
from tests.launch import launch
from tests.ranks.layouts import mesh

LAYERS, ROWS, COLUMNS = 6, 2049, 8200  # Shards of over 32 MiB go back to the system as soon as they are freed.


def restore_uneven_shards():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(COLUMNS, ROWS, bias=False) for _ in range(LAYERS)))
    for module in (*model, model):
        fully_shard(module, mesh=mesh("dp"))
    rows = torch.arange(float(ROWS))[:, None].expand(ROWS, COLUMNS)
    _, peak = measured(treeckpt.restore, model, {f"{number}.weight": rows for number in range(LAYERS)})
    held = sum(parameter.to_local().nbytes for parameter in model.parameters())
    assert torch.equal(model[-1](torch.eye(1, COLUMNS))[0], torch.arange(float(ROWS)))
    return peak / held


def test_the_rank_whose_shards_fsdp2_pads_does_not_hold_them_twice():
    assert max(launch(2, restore_uneven_shards)) < 1.6
