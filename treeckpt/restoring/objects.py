"""Fits the saved state of an object, such as a weight average or an optimizer's wrapper, to the live parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from treeckpt.errors import listed, shown
from treeckpt.live.arrays import ARRAY_TYPES
from treeckpt.live.dtensor import is_dtensor
from treeckpt.live.owners import (
    Evidence,
    OwnerFinder,
    Owners,
    array_shape,
    items_of,
    listed_indices,
    parts_of,
    path_below,
)
from treeckpt.live.shards import ParameterShard
from treeckpt.live.state_notes import (
    AS_PARAMETER,
    DIM_ORDER,
    PARAMETER_KEYS,
    PARAMETER_ORDER,
    PLAIN,
    SHARED,
    STATE_PLACEMENT,
)
from treeckpt.restoring.state import Sharing, StatePart, StatePlanner
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.parts import saved_label
from treeckpt.tree.paths import bare, by_bare_name, join
from treeckpt.tree.scalars import is_scalar

_CPU = torch.device("cpu")


def add_state(
    path: str | None,
    saved: Any,
    live: Any,
    finder: OwnerFinder,
    planner: StatePlanner,
    sharing: Sharing,
    *,
    is_optimizer: bool,
) -> None:
    """Tell the planner which parameter each saved array goes with, wherever the live state does not say."""
    present = {path_below(path, keys): value for keys, value in parts_of(live) if not is_scalar(value)}
    filled = tuple(f"{below}." for below, value in present.items() if _is_filled_by_itself(value))
    is_wrapper = is_optimizer or any(listed_indices(value) for _, value in parts_of(saved))
    unplaced = []
    for keys, value, owners in finder.owners_in(saved):
        is_slot = is_optimizer or (owners is not None and owners.evidence is Evidence.INDEX)
        if (owners is None and not is_slot) or (below := path_below(path, keys)).startswith(filled):
            continue
        own, note, shape = present.get(below), planner.note(below), array_shape(value)
        part = StatePart(below, sharing if is_slot else Sharing(follows_ties=False), _CPU, is_slot=is_slot)
        if isinstance(own, ARRAY_TYPES):
            # The live array says where the saved one goes, but not what a slot's strides are or who shares it.
            if not (is_slot and shape is not None and array_shape(own) == shape and note.keys() & {DIM_ORDER, SHARED}):
                continue
            part = _beside(part, own, value, planner.device_of(own))
        elif owners is not None and shape is not None:
            placement, parameter = note.get(STATE_PLACEMENT), _only_placement(owners, shape)
            is_sure = owners.evidence is not Evidence.SHAPE or placement is not None or is_wrapper
            if parameter is not None and is_sure:
                # An average may be kept on the CPU, and torch moves the slots of a wrapped optimizer as it loads.
                is_sharded = is_dtensor(parameter) and placement != PLAIN and bool(shape)
                device = planner.device_of(parameter) if is_sharded or placement == AS_PARAMETER else _CPU
                part = _beside(part, parameter, value, device)
            elif shape and placement != PLAIN and any(map(is_dtensor, owners.parameters)):
                unplaced.append(below)
        if is_slot or part.parameter is not None:
            planner.parts[below] = part
    unplaced = [below for below in unplaced if not planner.matching.keeps(below)]
    if unplaced:
        planner.matching.warnings.append(
            f"These arrays come back whole and plain, though they have the shapes of sharded parameters: "
            f"{listed(unplaced)}. Nothing says which parameters they go with. To have them sharded, give the "
            "template's object such arrays before the restore."
        )


def _beside(part: StatePart, tensor: Any, saved: LazyArray, device: torch.device) -> StatePart:
    """A part that goes with a live tensor, and is sharded as that is if it has its shape."""
    is_elementwise = bool(saved.shape) and saved.shape == array_shape(tensor) and not saved.numpy
    pieces = ((ParameterShard([], tensor, saved.shape, tensor), saved),) if is_elementwise else ()
    return part._replace(parameter=tensor, device=device, pieces=pieces)


def _is_filled_by_itself(live: Any) -> bool:
    """Whether a part of a live state is a module's state dict, or an object that the planner knows how to fill."""
    if isinstance(live, dict):
        return hasattr(live, "_metadata")
    return not is_scalar(live) and items_of(live) is None


def _only_placement(owners: Owners, shape: tuple[int, ...]) -> torch.Tensor | None:
    """One of the parameters, if it makes no difference which."""
    parameters = [one for one in owners.parameters if array_shape(one) == shape] or owners.parameters
    places = {(one.device, getattr(one, "device_mesh", None), getattr(one, "placements", None)) for one in parameters}
    return parameters[0] if len(places) == 1 else None


def check_order(path: str | None, saved: Any, finder: OwnerFinder, planner: StatePlanner) -> None:
    """Report an object that keeps an optimizer's state by index, if its parameters have changed places."""
    orders = planner.note(path).get(PARAMETER_ORDER)
    if orders and any(listed_indices(value) and value["state"] for _, value in parts_of(saved)):
        for theirs, ours in zip(orders, finder.parameter_order(), strict=False):
            if detail := changed_order(theirs, ours):
                planner.matching.report("groups", path, detail)


def changed_order(saved: Sequence[str], live: Sequence[str]) -> str | None:
    """What to say if the same parameters are in another order."""
    if sorted(saved) != sorted(live) or list(saved) == list(live):
        return None
    theirs, ours = next(pair for pair in zip(saved, live, strict=True) if pair[0] != pair[1])
    return (
        f"keeps state by position, and has {shown(ours)} where {shown(theirs)} was saved. "
        "Give it its parameters in the saved order"
    )


def with_live_names(path: str | None, saved: Any, live: Any, finder: OwnerFinder, planner: StatePlanner) -> Any:
    """The saved state, in which keys that name parameters have the wrappers' names that they have now."""
    if _is_filled_by_itself(live):
        return saved
    if type(saved) is list:
        likes = dict(enumerate(live)) if isinstance(live, list) else {}
        return [
            with_live_names(join(path, n), item, likes.get(n), finder, planner) if type(item) is dict else item
            for n, item in enumerate(saved)
        ]
    if type(saved) is not dict or saved_label(saved):
        return saved
    live = items_of(live) or {}
    absent = [key for key, item in saved.items() if isinstance(key, str) and key not in live and _has_arrays(item)]
    names = _new_names(path, absent, [key for key in live if key not in saved], finder, planner) if absent else {}
    names = {old: new for old, new in names.items() if new not in saved}
    return {
        names.get(key, key): with_live_names(join(path, key), item, live.get(names.get(key, key)), finder, planner)
        for key, item in saved.items()
    }


def _new_names(
    path: str | None, absent: list[str], unfilled: list[Any], finder: OwnerFinder, planner: StatePlanner
) -> dict[str, str]:
    """The new names for saved keys that the live dict lacks. `unfilled` are its keys that the saved one lacks."""
    own = by_bare_name(key for key in unfilled if isinstance(key, str))
    spellings: dict[str, set[str]] = {}
    for name, _ in finder.named_tensors:
        spellings.setdefault(bare(name), set()).add(name)
    names, doubtful = {}, []
    for plain, key in by_bare_name(absent).items():
        if plain in own:
            names[key] = own[plain]
        elif plain in spellings and key not in spellings[plain]:
            # The object may take its names from a state dict or from an inner module, which have fewer wrappers'.
            if spellings[plain] == {plain}:
                names[key] = plain
            elif planner.note(path).get(PARAMETER_KEYS) or not any(_is_part_of(key, name) for name in spellings[plain]):
                doubtful.append(key)
    if doubtful:
        planner.matching.warnings.append(
            f"The keys in {shown(path or '')} name parameters under other wrappers than they have now: "
            f"{listed(doubtful)}. They come back as they were saved. To have them renamed, give the template's "
            "object its keys before the restore."
        )
    return names


def _is_part_of(key: str, name: str) -> bool:
    """Whether leaving some segments out of a name gives the key."""
    segments = iter(name.split("."))
    return all(segment in segments for segment in key.split("."))


def _has_arrays(value: Any) -> bool:
    return any(isinstance(part, LazyArray) for _, part in parts_of(value))
