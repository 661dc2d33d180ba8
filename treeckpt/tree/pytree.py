"""Makes `treeckpt.pytree`, which is optree's own re-export of its functions in treeckpt's namespace.

A `Checkpoint` is a node in that namespace only, so it stays a leaf for other libraries. `map` and `map_with_path` are
wrapped, because optree would drop what a tree holds besides its leaves.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import optree

from treeckpt.errors import MismatchError, listed, warn
from treeckpt.tree.attached import attach
from treeckpt.tree.checkpoint import Checkpoint
from treeckpt.tree.notes import Notes, merged, own_notes, with_notes
from treeckpt.tree.optimizer_state import optimizers_in
from treeckpt.tree.paths import LABEL, NAMESPACE

Keys = tuple[Any, ...]
_PLAIN_CONTAINERS = (dict, collections.OrderedDict, list, tuple)


@dataclass(frozen=True)
class _TopLevel:
    """The outermost container of a checkpoint's tree. Checkpoints that differ only in notes have one structure."""

    spec: optree.PyTreeSpec
    notes: Notes = field(compare=False, repr=False)


def _flatten(checkpoint: Checkpoint) -> tuple[list[Any], _TopLevel, list[Any]]:
    root = checkpoint._plain
    is_container = isinstance(root, dict | list | tuple)
    children, spec = optree.tree_flatten(root, lambda node: not is_container or node is not root, namespace=NAMESPACE)
    return children, _TopLevel(spec, checkpoint._notes), spec.entries() if is_container else [""]


def _unflatten(top: _TopLevel, children: Sequence[Any]) -> Any:
    return with_notes(top.spec.unflatten(children), top.notes)


optree.register_pytree_node(Checkpoint, _flatten, _unflatten, path_entry_type=optree.MappingEntry, namespace=NAMESPACE)  # type: ignore[arg-type]


def map_trees(func: Callable[..., Any], tree: Any, /, *rests: Any, **options: Any) -> Any:
    """Call `func` on the leaves that the trees have at each place, and return a tree of the results.

    It takes the options of `optree.tree_map`. A `Checkpoint` counts as its `tree`. The result keeps the versions of
    modules, and if it holds arrays, each optimizer in it keeps the members of its groups.

    >>> import torch, treeckpt
    >>> treeckpt.pytree.map(lambda a, b: (a + b) / 2, {"w": torch.zeros(2), "step": 1}, {"w": torch.ones(2), "step": 2})
    {'w': tensor([0.5000, 0.5000]), 'step': 1.5}
    """
    return map_trees_with_path(lambda _, *leaves: func(*leaves), tree, *rests, **options)


def map_trees_with_path(
    func: Callable[..., Any],
    tree: Any,
    /,
    *rests: Any,
    is_leaf: Callable[[Any], bool] | None = None,
    none_is_leaf: bool = False,
    namespace: str = NAMESPACE,
) -> Any:
    """The same as `map`, but `func` first gets the tuple of keys that leads to the leaves.

    >>> import treeckpt
    >>> treeckpt.pytree.map_with_path(lambda keys, leaf: ".".join(keys), {"model": {"fc.weight": 0}})
    {'model': {'fc.weight': 'model.fc.weight'}}
    """
    trees = [_without_checkpoints(one, is_leaf, namespace) for one in (tree, *rests)]
    keys, leaves, spec = optree.tree_flatten_with_path(
        trees[0], is_leaf, none_is_leaf=none_is_leaf, namespace=namespace
    )
    others = []
    for number, other in enumerate(trees[1:], 2):
        try:
            others.append(spec.flatten_up_to(other))
        except ValueError as error:
            theirs = optree.tree_paths(other, is_leaf, none_is_leaf=none_is_leaf, namespace=namespace)
            raise MismatchError(_difference(keys, theirs, number) or str(error)) from None
    results = [func(*arguments) for arguments in zip(keys, leaves, *others, strict=True)]
    if any(map(_is_array, results)):  # Otherwise it is a tree of facts, such as sizes, and no longer a state.
        for position in _group_members(keys, leaves):
            results[position] = leaves[position]
        if mixed := _tensors_with_changed_parts(keys, [leaves, *others], results):
            warn(
                f"The function changed or mixed the stored parts of {listed(mixed)}, one part at a time. For a sparse "
                "or quantized tensor, that is not the function of its values. Drop it, or pass its parts on unchanged."
            )
    return _with_notes_of(trees, spec.unflatten(results), spec)


def _without_checkpoints(tree: Any, is_leaf: Callable[[Any], bool] | None, namespace: str) -> Any:
    """The tree with each `Checkpoint` replaced by its own tree, since optree matches a node only with its own type."""

    def stays_whole(node: Any) -> bool:
        return isinstance(node, Checkpoint) or bool(own_notes(node)) or (is_leaf is not None and is_leaf(node))

    def is_opened(node: Any) -> bool:
        return isinstance(node, Checkpoint) and not (is_leaf is not None and is_leaf(node))

    nodes, spec = optree.tree_flatten(tree, stays_whole, namespace=namespace)
    if not any(map(is_opened, nodes)):
        return tree
    return spec.unflatten(node.tree if is_opened(node) else node for node in nodes)


def _path(route: Keys) -> str:
    return ".".join(map(str, route))


def _difference(first: Sequence[Keys], other: Sequence[Keys], number: int) -> str | None:
    """How the leaves of tree `number` differ from the first tree's. Optree's error has whole dicts, and no path."""
    if set(first) == set(other):
        return None
    ours, theirs = dict.fromkeys(map(_path, first)), dict.fromkeys(map(_path, other))
    sentences = []
    if lacking := [path for path in ours if path not in theirs]:
        sentences.append(f"Only tree 1 has {listed(lacking)}.")
    if added := [path for path in theirs if path not in ours]:
        sentences.append(f"Only tree {number} has {listed(added)}.")
    cause = " ".join(sentences) or "They have the same paths, but are nested differently. Use treeckpt.flatten on both."
    return f"Trees 1 and {number} do not match. {cause}"


def _tensors_with_changed_parts(
    keys: Sequence[Keys], trees: Sequence[Sequence[Any]], results: Sequence[Any]
) -> list[str]:
    """The paths of the tensors that are stored as several arrays, unless the results have those of one of the trees."""
    sources = {route[:-1]: set(range(len(trees))) for route in keys if route[-1:] == (LABEL,)}
    for position, route in enumerate(keys):
        if route[:-1] in sources and _is_array(results[position]):
            sources[route[:-1]] &= {number for number, tree in enumerate(trees) if tree[position] is results[position]}
    return [_path(route) for route, numbers in sources.items() if not numbers]


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, np.generic)


def _group_members(keys: Sequence[Keys], leaves: Sequence[Any]) -> list[int]:
    """The positions of the leaves that list a parameter in an optimizer's group. An average of those lists nothing."""
    paths = list(map(_path, keys))
    optimizers = optimizers_in(dict(zip(paths, leaves, strict=True)))
    listings = {path for optimizer in optimizers for member in optimizer.members.values() for path in member.listings}
    return [position for position, path in enumerate(paths) if path in listings]


def _with_notes_of(trees: Sequence[Any], result: Any, spec: optree.PyTreeSpec) -> Any:
    """The result, in which each dict has the notes on which those of the trees agree."""
    if spec.type not in _PLAIN_CONTAINERS:
        return result
    children = {}
    for key, child in zip(spec.entries(), spec.children(), strict=True):
        children[key] = _with_notes_of([tree[key] for tree in trees], result[key], child)
    if not isinstance(result, dict):
        return type(result)(children.values())
    state = type(result)(children)
    if notes := merged(map(own_notes, trees)):
        if type(state) is dict:
            attach(state, notes)
        else:
            vars(state)["_metadata"] = notes  # A state dict stays one, so torch finds the versions too.
    return state


pytree = optree.pytree.reexport(namespace=NAMESPACE, module="treeckpt.pytree")
vars(pytree).update(map=map_trees, map_with_path=map_trees_with_path)
