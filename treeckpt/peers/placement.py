"""Decides which nodes hold each rank's files, and which rank fetches each copy. These functions only compute."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple

_MOST_PASSES = 16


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
    _Disks(holders, sizes, len(nodes)).even_out()

    fetches: list[list[int]] = [[] for _ in sizes]
    fetched = [0] * len(sizes)
    for writer in _largest_first(sizes):
        for node in holders[writer][1:]:
            rank = min(nodes[node], key=fetched.__getitem__)
            fetches[rank].append(writer)
            fetched[rank] += sizes[writer]
    return CopyPlan(nodes, holders, fetches)


class _Disks:
    """How full each node is, while copies move between them. It changes `holders` in place."""

    def __init__(self, holders: list[list[int]], sizes: Sequence[int], node_count: int) -> None:
        self._holders, self._sizes = holders, sizes
        self._loads = [0] * node_count
        self._copies_on: list[set[int]] = [set() for _ in range(node_count)]
        for rank, nodes in enumerate(holders):
            for node in nodes:
                self._loads[node] += sizes[rank]
            for node in nodes[1:]:
                self._copies_on[node].add(rank)
        self._by_load = sorted((load, node) for node, load in enumerate(self._loads))

    def even_out(self) -> None:
        for _ in range(_MOST_PASSES):
            ranks = [rank for rank in _largest_first(self._sizes) if self._sizes[rank]]
            moved = [self._relieve(node, rank) for rank in ranks for node in self._holders[rank][1:]]
            if not any(moved):
                return

    def _relieve(self, source: int, rank: int) -> bool:
        """Move a copy to the emptiest node that lacks it, if no node then ends up as full as `source` was."""
        loads, size, limit = self._loads, self._sizes[rank], self._loads[source]
        target = next((node for _, node in self._by_load if node not in self._holders[rank]), None)
        if target is None:
            return False
        if loads[target] + size >= limit:
            # An emptier node has this copy already. It may be able to take another off the target, which makes room.
            emptiest = self._by_load[0][1]
            for other in sorted(self._copies_on[target]):
                after = loads[emptiest] + self._sizes[other], loads[target] - self._sizes[other] + size
                if emptiest not in self._holders[other] and max(after) < limit:
                    self._move(other, target, emptiest)
                    break
            else:
                return False
        self._move(rank, source, target)
        return True

    def _move(self, rank: int, source: int, target: int) -> None:
        self._holders[rank][self._holders[rank].index(source)] = target
        self._copies_on[source].remove(rank)
        self._copies_on[target].add(rank)
        for node, change in ((source, -self._sizes[rank]), (target, self._sizes[rank])):
            del self._by_load[bisect.bisect_left(self._by_load, (self._loads[node], node))]
            self._loads[node] += change
            bisect.insort(self._by_load, (self._loads[node], node))


def _largest_first(sizes: Sequence[int]) -> list[int]:
    return sorted(range(len(sizes)), key=lambda rank: -sizes[rank])
