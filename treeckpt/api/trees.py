"""`to_tree`, `flatten` and `abstract`: live objects as plain trees."""

from __future__ import annotations

from typing import Any

from treeckpt.live.arrays import lazy_leaves
from treeckpt.live.capture import plain_tree
from treeckpt.options import Options
from treeckpt.ranks.exchange import rank_in
from treeckpt.tree.equality import ties_among
from treeckpt.tree.leaf import ArraySpec, LazyArray
from treeckpt.tree.paths import Entry, build, entries, is_empty


def to_tree(tree: Any) -> Any:
    """Replace live objects by their state, in plain containers of detached tensors. No array is copied.

    >>> import torch
    >>> list(to_tree(torch.nn.DataParallel(torch.nn.Linear(2, 2))))
    ['weight', 'bias']
    """
    return plain_tree(tree, rank_in(Options()))


def flatten(tree: Any) -> dict[str, Any]:
    """The leaves of any tree, by canonical path.

    >>> flatten({"run": {"betas": (0.9, 0.99), "best": None}})
    {'run.betas.0': 0.9, 'run.betas.1': 0.99, 'run.best': None}
    """
    return {path: value for path, (_, value) in entries(to_tree(tree)).items() if not is_empty(value)}


def abstract(tree: Any) -> Any:
    """Any tree with an `ArraySpec` for each array: a template that holds no memory. It remembers ties.

    >>> import torch
    >>> abstract({"weight": torch.ones(2), "step": 3})
    {'weight': ArraySpec(shape=(2,), dtype=torch.float32, device=cpu, sharding=None), 'step': 3}
    """
    leaves = entries(lazy_leaves(to_tree(tree)))
    arrays = {path: value for path, (_, value) in leaves.items() if isinstance(value, LazyArray)}
    specs = {path: ArraySpec.of(array) for path, array in arrays.items()}
    for path, first in ties_among(arrays).items():
        specs[path].tie = specs[first].tie = specs[first].tie or object()
    return build(Entry(route, specs.get(path, value)) for path, (route, value) in leaves.items())
