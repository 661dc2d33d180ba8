"""Plans the parts of a state that a new object does not have yet, such as an optimizer's slots.

The planner follows the saved structure. At each path that has been added here, it asks what is to stand there. The
answer comes from the parameter that the part goes with, and from the notes that `live/state_notes.py` saved.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from treeckpt.errors import shown
from treeckpt.live.arrays import home, is_composite
from treeckpt.live.dtensor import empty_dtensor, is_dtensor
from treeckpt.live.nodes import Node, live_value
from treeckpt.live.nodes.composite import names_builtin
from treeckpt.live.nodes.containers import container_node
from treeckpt.live.owners import array_shape
from treeckpt.live.shards import ParameterShard
from treeckpt.live.state_notes import AS_PARAMETER, CLASS_NAME, DIM_ORDER, PLAIN, SHARED, STATE_PLACEMENT, dim_order
from treeckpt.restoring.arrays import ArrayPlanner
from treeckpt.restoring.matching import Matching
from treeckpt.restoring.plan import Destination
from treeckpt.tree.leaf import ArraySpec, LazyArray, MeshSharding
from treeckpt.tree.notes import Note
from treeckpt.tree.optimizer_state import DEQUE
from treeckpt.tree.parts import saved_label
from treeckpt.tree.scalars import is_scalar

_META = torch.device("meta")


@dataclass(eq=False)
class Sharing:
    """Which arrays of one object's state are to be the same tensor.

    Attributes:
        follows_ties: Whether all that are tied in the source are. Otherwise it takes a note, since a tie may be a
            flat parameter's one `step`, which each of its parts must then get a copy of.
        made: The destination of each tie, and the source's paths that it has served.
        refilled: The ids of the live tensors that are filled again.
    """

    follows_ties: bool
    made: dict[Hashable, tuple[Destination, set[str]]] = field(default_factory=dict)
    refilled: set[int] = field(default_factory=set)


class StatePart(NamedTuple):
    """A part of a saved state, and where it belongs.

    Attributes:
        source_path: Its path in the source, which has an index in it if the source has no names.
        parameter: The tensor that it goes with, if any.
        pieces: If it has an element for each of that tensor's, what is saved for each parameter in there.
        dtype: The dtype to convert it to, if any.
        weight: What is saved for the parameter itself, if that is known.
        is_slot: Whether an optimizer needs it to be of the type that was saved.
        keeps_strides: Whether it may be laid out otherwise than its parameter.
    """

    source_path: str
    sharing: Sharing
    device: torch.device
    parameter: Any = None
    pieces: tuple[tuple[ParameterShard, LazyArray], ...] = ()
    dtype: torch.dtype | None = None
    weight: Any = None
    is_slot: bool = True
    keeps_strides: bool = True


class StatePlanner:
    """Gives the parts of a state their types, and its arrays their destinations.

    Attributes:
        parts: By the template's path, the parts that have been added and are yet to be planned.
    """

    def __init__(self, matching: Matching, arrays: ArrayPlanner) -> None:
        self.matching, self._arrays = matching, arrays
        self.parts: dict[str | None, StatePart] = {}

    def note(self, source_path: str | None) -> Note:
        return self.matching.source.notes.get(source_path or "", {})

    def device_of(self, parameter: Any) -> torch.device:
        spec = ArraySpec((), torch.uint8, parameter.device, _sharding_of(parameter))
        return home(spec, self.matching.rules.device)

    def hint(self, path: str | None, part: StatePart, saved: Any, hint: Any) -> Any:
        """What gives a saved container its type. An object that nothing can be rebuilt from is reported."""
        note, label = self.note(part.source_path), saved_label(saved)
        if names_builtin(label):
            return ArraySpec((), torch.uint8, part.device)
        if DEQUE in note and isinstance(saved, list):
            return container_node(collections.deque(maxlen=note[DEQUE]))
        pickled = saved.get("__class__") if isinstance(saved, dict) else None
        has_type = isinstance(hint, Node) and type(live_value(hint)) not in (dict, list, tuple)
        if (name := pickled or note.get(CLASS_NAME)) and part.is_slot and not has_type:
            if is_scalar(saved):
                self.matching.warnings.append(
                    f"{shown(path or '')} was saved from a {name}, and comes back as the plain value {saved!r}, "
                    "because the template has none to rebuild it from."
                )
            else:
                detail = f"saved a {name}, and the template has none to rebuild it from"
                advice = "Take one step before the restore, and pass its class to treeckpt.register. keep= skips it"
                self.matching.report("kind", path, f"{detail}. {advice}")
        return hint

    def array(self, path: str | None, part: StatePart, saved: LazyArray, live: Any) -> Destination:
        """Where a saved array goes. `live` is what the template has in its place."""
        sharing, tie = part.sharing, None
        if sharing.follows_ties or self.note(part.source_path).get(SHARED):
            tie = saved.identity()
            # Parameters that were tied and are no longer read the same paths, and each needs its own copy.
            if tie in sharing.made and part.source_path not in sharing.made[tie][1]:
                sharing.made[tie][1].add(part.source_path)
                return sharing.made[tie][0]
        if any(piece.dtype != saved.dtype for _, piece in part.pieces):
            self.matching.report("dtype", path, "shares a flat parameter with others, whose slots have another dtype")
        like, dtype = self._like(part, saved, live), part.dtype or saved.dtype
        if _is_refillable(live, like, dtype, part.device) and id(live) not in sharing.refilled:
            sharing.refilled.add(id(live))
            destination = Destination(live, dtype, part.device, holders=(live,))
        else:
            padded = any(shard.local is not shard.holder for shard, _ in part.pieces)
            destination = Destination(like, dtype, part.device, padded=padded)
        for cut, piece in [(shard.cut, piece) for shard, piece in part.pieces] or [(None, saved)]:
            self._arrays.read(path, destination, piece, cut)
        if tie is not None:
            sharing.made.setdefault(tie, (destination, {part.source_path}))
        return destination

    def _like(self, part: StatePart, saved: LazyArray, live: Any) -> Any:
        """A template with the shape, sharding and strides that a saved array is to get."""
        parameter = part.parameter
        if saved.numpy and not part.pieces:
            return ArraySpec.of(saved)
        shape = tuple(parameter.shape) if part.pieces else saved.shape
        sharding, order = self._sharding(part, saved, live), self._dim_order(part, saved, len(shape))
        if part.pieces and order is None and not is_composite(parameter) and sharding == _sharding_of(parameter):
            return parameter.detach()
        if order is None:
            return ArraySpec(shape, saved.dtype, sharding=sharding)
        if sharding is None:
            return torch.empty_permuted(shape, order, device=_META)
        like = empty_dtensor(shape, saved.dtype, _META, sharding)
        local = torch.empty_permuted(like._local_tensor.shape, order, device=_META)
        strides = torch.empty_permuted(shape, order, device=_META).stride()
        return type(like).from_local(local, *sharding, run_check=False, shape=like.shape, stride=strides)

    def _sharding(self, part: StatePart, saved: LazyArray, live: Any) -> MeshSharding | None:
        if (own := _sharding_of(part.parameter)) is None:
            return None
        from torch.distributed.tensor import Replicate, Shard

        noted = self.note(part.source_path).get(STATE_PLACEMENT)
        if array_shape(live) == saved.shape and not any(one.is_partial() for one in getattr(live, "placements", ())):
            return _sharding_of(live)
        if noted == PLAIN:
            return None
        if isinstance(noted, list) and len(noted) == len(own.placements):
            pairs = zip(noted, own.placements, strict=True)
            placements = [
                theirs if one == AS_PARAMETER else Replicate() if one is None else Shard(one) for one, theirs in pairs
            ]
            if all(getattr(placement, "dim", -1) < saved.ndim for placement in placements):
                return MeshSharding(own.mesh, tuple(placements))
        if part.pieces:
            return own
        # Without a note, only a value that was kept for each rank can be told to be that rank's shard.
        is_own = any(part.source_path.startswith(f"{above}.") for above in self.matching.source.picked)
        if not saved.shape or (is_own and saved.shape == part.parameter._local_tensor.shape):
            return None
        return MeshSharding(own.mesh, (Replicate(),) * len(own.placements))

    def _dim_order(self, part: StatePart, saved: LazyArray, ndim: int) -> list[int] | None:
        """The order of the dimensions in memory, or `None` for the parameter's order or else the usual one."""
        if ndim < 2 or not part.keeps_strides:
            return None
        usual = list(range(ndim))
        order = self.note(part.source_path).get(DIM_ORDER)
        if order is None and len(part.pieces) < 2:
            order = dim_order(saved)
            weight = dim_order(part.weight) if part.pieces and isinstance(part.weight, LazyArray) else None
            if order == (weight or usual):
                return None
        return order if isinstance(order, list) and sorted(order) == usual else None


def _sharding_of(tensor: Any) -> MeshSharding | None:
    return MeshSharding(tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else None


def _is_refillable(live: Any, like: Any, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a live slot is all that a new one would be. Filling it again saves the memory of a second."""
    if type(live) is not type(like) or is_composite(live) or not isinstance(live, torch.Tensor):
        return False
    ours = live.shape, live.stride(), live.dtype, live.device, _sharding_of(live)
    return ours == (like.shape, like.stride(), dtype, device, _sharding_of(like))
