"""Decides which nodes hold each rank's files, and which rank fetches each copy. These functions only compute."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import NamedTuple

_MOST_PASSES = 8


class CopyPlan(NamedTuple):
    """Where the files of a save go.

    Attributes:
        nodes: The ranks of each node.
        holders: For each rank, the nodes that hold its files. The first is its own.
        fetches: For each rank, the ranks whose files it copies to its node.
    """

    nodes: list[list[int]]
    holders: list[list[int]]
    fetches: list[list[int]]


def plan_copies(nodes: list[list[int]], sizes: Sequence[int], copies: int) -> CopyPlan:
    """Give the files of each rank, which take `sizes[rank]` bytes, to `copies` nodes, so that the disks fill evenly.

    Each node's copies first go to the nodes that follow it in a ring. That is even if the nodes are alike, and stays
    the same from one save to the next. Where they are not alike, copies then move from fuller nodes to emptier ones.

    >>> plan_copies([[0, 1], [2], [3]], [10, 10, 10, 10], 2).holders
    [[0, 1], [0, 1], [1, 2], [2, 0]]
    """
    holders: list[list[int]] = [[] for _ in sizes]
    for node, ranks in enumerate(nodes):
        for rank in ranks:
            holders[rank] = [(node + step) % len(nodes) for step in range(min(copies, len(nodes)))]
    _even_out(holders, sizes, len(nodes))

    fetches: list[list[int]] = [[] for _ in sizes]
    fetched = [0] * len(sizes)
    for writer in _largest_first(sizes):
        for node in holders[writer][1:]:
            rank = min(nodes[node], key=fetched.__getitem__)
            fetches[rank].append(writer)
            fetched[rank] += sizes[writer]
    return CopyPlan(nodes, holders, fetches)


def _even_out(holders: list[list[int]], sizes: Sequence[int], node_count: int) -> None:
    """Move each copy to the emptiest node that lacks it, for as long as such a move narrows the gap between the two."""
    loads = [0] * node_count
    for size, nodes in zip(sizes, holders, strict=True):
        for node in nodes:
            loads[node] += size
    emptiest = sorted((load, node) for node, load in enumerate(loads))  # A heap, in which some entries go out of date.

    def emptiest_besides(taken: list[int]) -> int | None:
        found, skipped = None, []
        while emptiest and found is None:
            load, node = heapq.heappop(emptiest)
            if load == loads[node]:
                skipped.append((load, node))
                found = None if node in taken else node
        for entry in set(skipped):
            heapq.heappush(emptiest, entry)
        return found

    for _ in range(_MOST_PASSES):
        has_moved = False
        for rank in _largest_first(sizes):
            nodes, size = holders[rank], sizes[rank]
            for position in range(1, len(nodes)):
                source, target = nodes[position], emptiest_besides(nodes)
                if size and target is not None and loads[target] + size < loads[source]:
                    nodes[position], has_moved = target, True
                    loads[source] -= size
                    loads[target] += size
                    heapq.heappush(emptiest, (loads[source], source))
                    heapq.heappush(emptiest, (loads[target], target))
        if not has_moved:
            return


def _largest_first(sizes: Sequence[int]) -> list[int]:
    return sorted(range(len(sizes)), key=lambda rank: -sizes[rank])
