"""One rank's part in a `SavePlan`: what it writes, and what it warns of."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from typing import Any

from treeckpt.errors import UnsupportedLeafError, listed, shown
from treeckpt.layout.box import Box
from treeckpt.layout.chunks import LayoutPlanner, Shards
from treeckpt.live.markers import with_lost_marks
from treeckpt.options import Options
from treeckpt.saving.description import (
    TreeToSave,
)
from treeckpt.saving.plan import SavePlan
from treeckpt.store.manifest import ArrayRecord, Ref, encode_tree
from treeckpt.store.replicas import BoxArray
from treeckpt.store.writer import Share
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.paths import ByRank, Entry, map_tree


def share_of(rank: int, leaves: dict[str, Entry], plan: SavePlan, options: Options) -> Share:
    """What one rank writes: its blocks of the plan's arrays, and the per-rank values that it is the writer of."""
    sources = {number: leaves[path].value for path, number in plan.numbers.items() if path in leaves}
    own: list[ArrayRecord] = []
    numbers: dict[Hashable, int] = {}
    planner = LayoutPlanner(options, 1, packed=True)

    def refer(path: str, leaf: Any) -> Any:
        if not isinstance(leaf, LazyArray):
            return leaf
        whole = Box.whole(leaf.shape)
        if leaf.held is not None and sum(box.size for box in leaf.held) != whole.size:
            raise UnsupportedLeafError(f"{shown(path)} is kept per rank, so it cannot hold a sharded array.")
        number = numbers.setdefault(leaf.identity(), len(plan.arrays) + len(own))
        if number not in sources:
            layout = planner.place(Shards(leaf.shape, {whole: (rank,)} if whole.size else {}), leaf.itemsize)
            own.append(ArrayRecord(leaf.dtype_name, leaf.numpy, layout, None))
            sources[number] = leaf
        return Ref("array", number)

    values = {}
    for node, (path, table) in enumerate(plan.per_rank.items()):
        if path in leaves:
            value = leaves[path].value
            if path in plan.numbers:  # A replica that differs from the first.
                value = [(box.start, BoxArray(value, box)) for box in value.local_boxes()]
            by_key = value if isinstance(value, ByRank) else {rank: value}
            for key, tree in by_key.items():
                if plan.keys[table].get(key) == rank:
                    values[node, key] = encode_tree(map_tree(partial(refer, path), tree))
    return Share(rank, plan.world_size, plan.arrays, own, sources, values)


def warnings_for(plan: SavePlan, leaves: dict[str, Entry], tree: TreeToSave) -> list[str]:
    warnings = []
    if plan.differing:
        warnings.append(
            f"These values differ between ranks, so each rank's was kept: {listed(plan.differing)}. They restore "
            "only on the same ranks. Wrap them in treeckpt.PerRank if that is intended, or declare shards with "
            "treeckpt.mark_sharded or treeckpt.Sharded."
        )
    if plan.drifted:
        warnings.append(
            f"The replicas of these DTensors differ, so each rank's was kept: {listed(plan.drifted)}. The same mesh "
            "gets its own values back, and any other gets the first replica's."
        )
    lost = with_lost_marks({path: leaves[path].value for path in tree.buffers if path in leaves})
    if unmarked := [path for path in lost if path in plan.per_rank]:
        warnings.append(
            f"These buffers differ between ranks, and may have lost their mark_sharded: {listed(unmarked)}. "
            "They were not saved as shards, so on another number of ranks all would get the first rank's values. "
            "Moving or casting a module replaces its buffers: mark them after that."
        )
    return warnings
