"""DTensors whose spec orders the cuts in a way that their placements do not show."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.distributed.tensor._dtensor_spec import ShardOrderEntry

import treeckpt
from tests.launch import launch


def refused_everywhere(folder):
    mesh = init_device_mesh("cpu", (2, 1))
    usual = DTensor.from_local(torch.ones(2), mesh, [Shard(0), Shard(0)])
    spec = dataclasses.replace(usual._spec, shard_order=(ShardOrderEntry(0, (1, 0)),))
    reordered = {"weight": DTensor(torch.ones(2), spec, requires_grad=False)}
    treeckpt.save({"weight": usual}, folder / "usual")
    torch.save(reordered, folder / "actor" / f"model_world_size_2_rank_{dist.get_rank()}.pt")
    dist.barrier()
    for call in (
        lambda: treeckpt.save(reordered, folder / "reordered"),
        lambda: treeckpt.restore(reordered, folder / "usual", inplace=True),
        lambda: treeckpt.open(folder / "actor"),
    ):
        with pytest.raises(treeckpt.CheckpointError, match=r"shard_order cuts dimension 0 along .* \(1, 0\)"):
            call()


def test_an_order_of_its_own_is_refused_when_saved_restored_into_or_read_from_rank_files(tmp_path):
    (tmp_path / "actor").mkdir()
    launch(2, refused_everywhere, tmp_path)
    assert not (tmp_path / "reordered").exists()
