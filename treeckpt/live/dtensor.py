"""Which boxes of a DTensor this rank holds. Torch's own offsets are wrong for FSDP2 over tensor parallelism."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any

import torch

from treeckpt.errors import MismatchError, UnsupportedLeafError
from treeckpt.layout.box import Box, Shape
from treeckpt.layout.placements import LocalShard, require_default_order, shard_at
from treeckpt.live.wrappers import imported_class
from treeckpt.tree.leaf import MeshSharding

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor


def is_dtensor(value: Any) -> bool:
    return isinstance(value, imported_class("torch.distributed.tensor.DTensor"))


def local_pieces(tensor: DTensor) -> list[tuple[Box, torch.Tensor]]:
    """Each box that this rank holds, with the view of the local tensor that has it."""
    local, mesh = tensor._local_tensor, tensor.device_mesh
    require_default_order(getattr(tensor._spec, "shard_order", None) or ())
    as_order = getattr(tensor._spec, "use_strided_shard_as_shard_order", True) is not False
    if (shard := _shard(tuple(tensor.shape), mesh, tensor.placements, as_order)) is None:
        return []
    shape, boxes = shard
    local = local.detach() if local.requires_grad else local
    if local.shape != shape and (local.numel() or math.prod(shape)):
        raise MismatchError(
            f"a DTensor of shape {tuple(tensor.shape)} placed as {tensor.placements} should have a shard of shape "
            f"{shape} here, and has one of {tuple(local.shape)}. Give DTensor.from_local the global shape and "
            "stride. If distribute_tensor made it with a _StridedShard, take the layout from FSDP2 instead"
        )
    return [(box, local if len(boxes) == 1 else local[inside.slices]) for box, inside in boxes]


def empty_dtensor(shape: Shape, dtype: torch.dtype, device: torch.device, sharding: MeshSharding) -> DTensor:
    from torch.distributed.tensor import DTensor

    shard = _shard(shape, *sharding, True)
    local = torch.empty((0,) if shard is None else shard[0], dtype=dtype, device=device)
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, *sharding, run_check=False, shape=torch.Size(shape), stride=stride)


def boxes_on_mesh(shape: Shape, sharding: MeshSharding) -> dict[Box, int]:
    """Every box of an array that is sharded like this, with the first rank of the mesh that holds it."""
    mesh, cuts, holders = sharding.mesh, _cuts(sharding.placements), dict[Box, int]()
    coordinates = itertools.product(*map(range, mesh.shape))
    for coordinate, rank in zip(coordinates, mesh.mesh.flatten().tolist(), strict=True):
        for box, _ in shard_at(coordinate, tuple(mesh.shape), cuts, shape, True)[1]:
            holders.setdefault(box, rank)
    return holders


def _cuts(placements: tuple[Any, ...]) -> tuple[tuple[int, int] | None, ...]:
    return tuple((p.dim, getattr(p, "split_factor", 1)) if hasattr(p, "dim") else None for p in placements)


def _shard(shape: Shape, mesh: DeviceMesh, placements: tuple[Any, ...], as_order: bool) -> LocalShard | None:
    """This rank's shard, or `None` outside the mesh."""
    for placement in placements:
        if not placement.is_replicate() and not hasattr(placement, "dim"):
            raise UnsupportedLeafError(
                f"a DTensor placed as {placement} holds no part of its value. Reduce it with full_tensor()"
            )
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return None
    return shard_at(tuple(coordinate), tuple(mesh.shape), _cuts(placements), shape, as_order)
