"""One rank's part of a pickled `DTensor` or `ShardedTensor`, and the whole tensor that all ranks' parts make."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from operator import mul
from typing import Any

from treeckpt.errors import CheckpointError, shown
from treeckpt.formats.arrays import FileArray, Piece, PiecewiseArray, checked_shape, naturals
from treeckpt.formats.files import damaged, mixed
from treeckpt.formats.pickle_records import PickledCall
from treeckpt.formats.rank_files import same
from treeckpt.formats.subclass_shards import joined
from treeckpt.layout.box import Box, Shape, cover_fault
from treeckpt.layout.placements import Cut, require_default_order, shard_at
from treeckpt.tree.bits import dtype_name
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.parts import saved_label

MAX_RANKS = 2**20
_MOST_SPLITS = 4096
Convert = Callable[[Any], Any]


class PartialTensorError(CheckpointError):
    """A pickled DTensor holds a summand, and not a part of its value."""


@dataclass(frozen=True, eq=False)
class RankShard:
    """What one file has of a sharded tensor.

    Attributes:
        layout: The tensor's dtype and shape and how it is cut, which are the same in every rank's file.
        ranks: How many ranks hold the tensor between them.
        job_ranks: How many ranks the mesh has that the tensor's own mesh is a slice of, if the pickle tells.
        places: How many different parts there are. It is less than `ranks` if the parts are replicated.
        place: Which of the parts this is.
        rank: The rank that wrote it, if the pickle tells.
        pieces: The non-empty boxes that it has. A value is a lazy array, or the parts of a tensor subclass.
    """

    shape: Shape
    dtype: str
    layout: Hashable
    ranks: int
    job_ranks: int
    places: int
    place: Hashable
    rank: int | None
    pieces: dict[Box, Any]


def as_shard(call: PickledCall, convert: Convert) -> RankShard | None:
    """The shard that a call would rebuild, if it is such a call. This is a `special` for `pickles.plain`."""
    if not call.name.endswith(("._rebuild_from_type", "._rebuild_from_type_v2")):
        return None
    _, cls, arguments, state = call.args
    kind = cls.name.rpartition(".")[2]
    if kind not in ("DTensor", "ShardedTensor"):
        return None
    dtype, shape = dtype_name(convert(arguments[1])), checked_shape(convert(arguments[2]))
    shard = (_of_dtensor if kind == "DTensor" else _of_sharded_tensor)(shape, dtype, state, convert)
    for box, value in shard.pieces.items():
        is_array = isinstance(value, LazyArray) and (value.shape, value.dtype_name) == (box.shape, dtype)
        if not (box.fits(shape) and (is_array or saved_label(value))):
            raise ValueError(f"a {kind} of {dtype}{list(shape)} does not hold its part {box}")
    return shard


def _attributes(state: Any) -> dict[str, Any]:
    """Those of a pickled object. A class with slots has two tables."""
    tables = state if isinstance(state, tuple) else (state,)
    return {name: value for table in tables for name, value in (table or {}).items()}


def _of_dtensor(shape: Shape, dtype: str, state: Any, convert: Convert) -> RankShard:
    attributes = _attributes(state)
    spec = _attributes(attributes["_spec"].state)
    mesh = _attributes(spec["mesh"].state)
    sizes, cuts = _mesh_shape(mesh, convert), tuple(map(_cut, spec["placements"]))
    ranks, factors = math.prod(sizes), math.prod(cut[1] for cut in cuts if cut)
    if len(cuts) != len(sizes) or not 0 < ranks <= MAX_RANKS or not 0 < factors <= _MOST_SPLITS:
        raise ValueError(f"a DTensor has the mesh {sizes} and the cuts {cuts}")
    layout = dtype, shape, sizes, cuts
    job_ranks = math.prod(convert(mesh["_rank_map"]).shape) if "_rank_map" in mesh else ranks
    places = math.prod(size for size, cut in zip(sizes, cuts, strict=True) if cut)
    if mesh["_coordinate_on_dim"] is None:  # This rank is outside the mesh.
        return RankShard(shape, dtype, layout, ranks, job_ranks, places, None, None, {})
    coordinate = naturals(mesh["_coordinate_on_dim"])
    if not Box.at(coordinate, (1,) * len(sizes)).fits(sizes) or any(cut and cut[0] >= len(shape) for cut in cuts):
        raise ValueError(f"a DTensor of the shape {shape} has the cuts {cuts}, at {coordinate} of the mesh {sizes}")
    require_default_order(entry.args for entry in spec.get("shard_order") or ())
    as_order = spec.get("use_strided_shard_as_shard_order") is not False
    local_shape, boxes = shard_at(coordinate, sizes, cuts, shape, as_order)
    local = convert(attributes["_local_tensor"])
    if isinstance(local, LazyArray) and local.shape != local_shape and (local.nbytes or boxes):
        raise ValueError(f"a DTensor of the shape {shape} has a shard of {local.shape} in place of {local_shape}")
    pieces = {box: local if len(boxes) == 1 else _part(local, inside) for box, inside in boxes}
    place = tuple(index for index, cut in zip(coordinate, cuts, strict=True) if cut)
    rank = naturals([mesh["_rank"]])[0] if "_rank" in mesh else None
    return RankShard(shape, dtype, layout, ranks, job_ranks, places, place, rank, pieces)


def _mesh_shape(mesh: Mapping[str, Any], convert: Convert) -> Shape:
    """Up to torch 2.8, a mesh has a tensor of its ranks. Later ones have a layout, in one of two forms."""
    if "_layout" not in mesh:
        return naturals(convert(mesh["mesh"]).shape)
    layout = convert(mesh["_layout"])
    axes = [axis["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
    return naturals(map(_size, [axes] if isinstance(axes, int) else axes))


def _size(axis: Any) -> int:
    """A dimension of a mesh may have been flattened from several."""
    return math.prod(map(_size, axis)) if isinstance(axis, tuple | list) else naturals([axis])[0]


def _cut(placement: PickledCall) -> Cut | None:
    kind = placement.name.rpartition(".")[2]
    if kind == "Replicate":
        return None
    if kind not in ("Shard", "_StridedShard"):
        raise PartialTensorError(kind)
    settings = _attributes(placement.state)
    dim, factor = naturals([settings["dim"], settings["split_factor"] if kind == "_StridedShard" else 1])
    return dim, factor


def _part(local: FileArray, box: Box) -> FileArray:
    return local.view(box.shape, local.strides, sum(map(mul, box.start, local.strides)))


def _of_sharded_tensor(shape: Shape, dtype: str, state: Any, convert: Convert) -> RankShard:
    shards, _, group, *_ = state
    numbers = _attributes(group.state)
    place, rank, ranks = naturals(numbers[name] for name in ("local_rank", "global_rank", "local_world_size"))
    pieces = {}
    for shard in convert(shards):
        box = Box.at(naturals(shard["metadata"]["shard_offsets"]), naturals(shard["metadata"]["shard_sizes"]))
        if box.size:
            pieces[box] = shard["tensor"]
    return RankShard(shape, dtype, (dtype, shape, ranks), ranks, ranks, ranks, place, rank, pieces)


class ShardJoiner:
    """Joins the shards that the files of one save have under one name.

    `file_of` names the file of a rank, also of one that is missing, and there are `count` files.
    """

    def __init__(self, file_of: Callable[[int], str], count: int) -> None:
        self._file_of, self._count = file_of, count
        self._joined: dict[Hashable, Any] = {}  # Tensors that are tied in every file stay tied.

    def whole(self, path: str, shards: Mapping[int, RankShard]) -> Any:
        first_rank, first = next(iter(shards.items()))
        for rank, shard in shards.items():
            if shard.layout != first.layout:
                raise mixed(self._file_of(first_rank), self._file_of(rank), f"the shape or the mesh of {shown(path)}")
        owners = self._owners(path, {rank: shard for rank, shard in shards.items() if shard.place is not None}, first)
        pieces = [Piece(box, value, rank) for rank in owners for box, value in shards[rank].pieces.items()]
        if fault := cover_fault(first.shape, (piece.box for piece in pieces)):
            reason = f"and the files beside it cover the index {fault[0]} of {shown(path)} {fault[1]} times."
            raise damaged(self._file_of(first_rank), reason)
        key = first.layout, tuple((piece.box, id(piece.array)) for piece in pieces) or path
        if key not in self._joined:
            if all(isinstance(piece.array, LazyArray) for piece in pieces):
                self._joined[key] = PiecewiseArray(first.shape, first.dtype, pieces.__iter__)
            else:
                parts = {piece.box: piece.array for piece in pieces}
                self._joined[key] = joined(parts, first.shape, [piece.rank for piece in pieces])
        return self._joined[key]

    def _owners(self, path: str, shards: Mapping[int, RankShard], first: RankShard) -> list[int]:
        """The first rank that has each part, once every part is shown to be there equally often, with equal values."""
        counts = Counter(shard.place for shard in shards.values())
        if len(counts) != first.places or len(set(counts.values())) > 1:
            raise self._uneven(path, shards, first)
        owners: dict[Hashable, int] = {}
        for rank, shard in shards.items():
            owner = owners.setdefault(shard.place, rank)
            if not same(shards[owner].pieces, shard.pieces):
                raise mixed(self._file_of(owner), self._file_of(rank), f"their copies of {shown(path)}")
        return list(owners.values())

    def _uneven(self, path: str, shards: Mapping[int, RankShard], first: RankShard) -> CheckpointError:
        """The error that names the file which is to blame for a part that is missing or repeated."""
        if len(shards) % first.ranks:
            holder = self._file_of(next(iter(shards), 0))
            lacking = next((rank for rank in range(self._count) if rank not in shards), None)
            if lacking is not None and self._count % first.ranks == 0:
                return mixed(holder, self._file_of(lacking), f"whether they have {shown(path)}")
            reason = f"is missing: {shown(holder)} has {shown(path)} on a mesh of {first.ranks} ranks."
            return damaged(self._file_of(self._count), reason)
        counts = Counter(shard.place for shard in shards.values())
        alike = [rank for rank, shard in shards.items() if counts[shard.place] == max(counts.values())]
        if len(alike) < 2:
            return damaged(self._file_of(0), f"and the files beside it hold no part of {shown(path)}.")
        reason = (
            f"holds the same part of {shown(path)} as {shown(self._file_of(alike[0]))}, and another part is missing."
        )
        return damaged(self._file_of(alike[-1]), reason)
