"""Where arrays lie: which rank wrote each box of a saved one, and how a live one is sharded."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from treeckpt.inspection.formatting import counted, printable
from treeckpt.layout.box import Box
from treeckpt.tree.leaf import LazyArray, MeshSharding

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

RankedBoxes = tuple[tuple[Box, int], ...]
"""The boxes of an array, each with its rank."""


def written(array: LazyArray) -> RankedBoxes:
    """The boxes of an array with the rank that wrote each, if that is known. One rank's chunks are joined."""
    layout = getattr(array, "layout", None)
    pairs = zip(layout.boxes, layout.writers, strict=True) if layout else getattr(array, "origins", None) or ()
    joined: list[tuple[Box, int]] = []
    for box, rank in sorted(pairs, key=lambda pair: (pair[1], pair[0])):
        while joined and joined[-1][1] == rank:
            last = joined[-1][0]
            hull = Box(tuple(map(min, last.start, box.start)), tuple(map(max, last.stop, box.stop)))
            if hull.size != last.size + box.size:
                break
            box = hull
            joined.pop()
        joined.append((box, rank))
    return tuple(pair for pair in joined if pair[0].size)


def sharding_text(array: LazyArray) -> str:
    """A DTensor's placements, as in `Shard(0) on dp=2`, or else the part of a sharded array that this rank holds."""
    sharding = array.sharding
    if sharding is None:
        return ""
    if isinstance(sharding, MeshSharding):
        pairs = zip(sharding.placements, _mesh_dimensions(sharding.mesh), strict=True)
        return ", ".join(f"{_placement_name(placement)} on {dimension}" for placement, dimension in pairs)
    if len(sharding) == 1:
        return f"this rank holds {sharding[0]}"
    elements = sum(box.size for box in sharding)
    return f"this rank holds {counted(elements, 'element')}"


def _mesh_dimensions(mesh: DeviceMesh) -> list[str]:
    if not mesh.mesh_dim_names:
        return [counted(size, "rank") for size in mesh.shape]
    return [f"{printable(name, 40)}={size}" for name, size in zip(mesh.mesh_dim_names, mesh.shape, strict=True)]


def _placement_name(placement: Any) -> str:
    name = type(placement).__name__.lstrip("_")
    return f"{name}({placement.dim})" if hasattr(placement, "dim") else name
