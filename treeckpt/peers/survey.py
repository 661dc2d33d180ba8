"""Finds out what the nodes hold at a path, and which of the saves there is the one to use.

A node may come back with an earlier save of the same path, or with the files of another run. Every save has a folder
with a name of its own, so their files cannot mix. What is left to decide is which save counts.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import time
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from treeckpt.errors import CheckpointError, CorruptCheckpointError, listed, shown
from treeckpt.ranks.exchange import Exchange
from treeckpt.storage import Storage, StorageError
from treeckpt.store.cache import ChunkCache
from treeckpt.store.commit import attempts_in
from treeckpt.store.manifest import MANIFEST, MAX_BYTES, Manifest, Origin, index_key
from treeckpt.store.parts import numbers_in, read_file_list
from treeckpt.tree.bits import digest

_summaries = ChunkCache(256)
"""What the latest manifests say, by their digests. A manager looks at all of its steps before every save."""


class SaveSummary(NamedTuple):
    """What a manifest says about its save. `metadata` is still encoded."""

    attempt: str
    origin: Origin
    world_size: int
    metadata: Any


class NodeInventory(NamedTuple):
    """What one node has at one path.

    Attributes:
        saved: The save that its manifest names.
        is_at_home: Whether that was saved to this very folder of this machine, and not moved here.
        fault: Why its manifest or its folder cannot be read, if so.
        shares: For each attempt, and each rank whose files the node holds, those of them that are missing or cut short.
        in_use: The attempts that have committed or still may, as far as this node can tell.
    """

    saved: SaveSummary | None
    is_at_home: bool
    fault: str | None
    shares: dict[str, dict[int, frozenset[str]]]
    in_use: frozenset[str]


Inventories = Mapping[int, NodeInventory]
"""What each node has at one path, by the node's first rank."""


def find_nodes(exchange: Exchange, storage: Storage) -> dict[int, list[int]]:
    """The ranks that have the same folder of the same machine, by the first of them. This writes nothing."""
    return exchange.agree(_folder_identity(storage.path), ranks_by_first)


def ranks_by_first(identities: list[Hashable]) -> dict[int, list[int]]:
    alike: dict[Hashable, list[int]] = {}
    for rank, identity in enumerate(identities):
        alike.setdefault(identity, []).append(rank)
    return {ranks[0]: ranks for ranks in alike.values()}


def place_of(storage: Storage) -> str:
    """What the manifest and messages call a node's folder."""
    return f"{socket.gethostname()}:{storage.path}"


def _folder_identity(path: str) -> str:
    """The path alone does not tell, since each process may have another disk mounted there."""
    machine = socket.gethostname()
    with contextlib.suppress(OSError):
        machine += Path("/proc/sys/kernel/random/boot_id").read_text()
    existing = next(folder for folder in [Path(path), *Path(path).parents] if os.path.exists(folder))
    status = existing.stat()
    return digest(os.fsencode(f"{machine} {status.st_dev} {status.st_ino} {Path(path).relative_to(existing)}"))


def inventory_at(storage: Storage) -> NodeInventory:
    """Look at this node's folder. A disk that fails makes the node hold less, and does not stop the others."""
    saved, places, fault = None, None, None
    shares: dict[str, dict[int, frozenset[str]]] = {}
    in_use: set[str] = set()
    try:
        for attempt in attempts_in(storage.list()):
            # A writer marks its attempt before its commit and releases its claim after, so the claim comes first.
            is_claimed = storage.is_claimed(index_key(attempt, 0))
            names = storage.list(attempt)
            shares[attempt] = _shares_in(storage, attempt, numbers_in(names, "files"))
            if is_claimed or numbers_in(names, "node"):
                in_use.add(attempt)
        saved, places = summary_at(storage)
    except (StorageError, CorruptCheckpointError) as error:
        fault = str(error)
    if saved is not None:
        in_use.add(saved.attempt)
        if places is None and saved.attempt in shares:  # An ordinary checkpoint has all of its files in one folder.
            shares[saved.attempt] = dict.fromkeys(range(saved.world_size), frozenset())
    return NodeInventory(saved, place_of(storage) in (places or ()), fault, shares, frozenset(in_use))


def summary_at(storage: Storage) -> tuple[SaveSummary | None, list[str] | None]:
    """The save that this node's manifest names, and the folders that it was saved to if it has local copies."""
    data = storage.read_whole(MANIFEST, MAX_BYTES)
    if data is None:
        return None, None
    saved, places = _summaries.get(digest(data), 1, _summary_of, data, storage.name(MANIFEST))
    return saved, places


def _summary_of(data: bytes, name: str) -> tuple[SaveSummary, list[str] | None]:
    manifest = Manifest.parse(data, name)
    local = manifest.local
    origin = Origin("", int(manifest.time.timestamp() * 1e6), None) if local is None else local.origin
    summary = SaveSummary(manifest.attempt, origin, len(manifest.indexes), manifest.metadata)
    return summary, None if local is None else local.nodes


def _shares_in(storage: Storage, attempt: str, ranks: list[int]) -> dict[int, frozenset[str]]:
    def is_there(name: str, size: int) -> bool:
        status = storage.stat(f"{attempt}/{name}")
        return status is not None and status.kind == "file" and status.size == size

    shares = {}
    for rank in ranks:
        with contextlib.suppress(StorageError, CorruptCheckpointError):
            files = read_file_list(storage, attempt, rank)
            shares[rank] = frozenset(name for name, file in files.items() if not is_there(name, file.size))
    return shares


def choose_run(path: str, by_node: Iterable[Iterable[NodeInventory]], backing: str | None = None) -> str | None:
    """The run that most nodes saved last, or `None` if they have none. `by_node` has each node's inventories.

    A manager with a `backing` passes over each run in which any save had another.
    """
    committed = [[inventory for inventory in inventories if inventory.saved is not None] for inventories in by_node]
    origins = [_origin(inventory) for inventories in committed for inventory in inventories]
    others = {origin.run for origin in origins if backing is not None and origin.backing not in (None, backing)}
    latest: list[NodeInventory] = []
    for inventories in committed:
        if eligible := [inventory for inventory in inventories if _origin(inventory).run not in others]:
            latest.append(max(eligible, key=lambda inventory: _origin(inventory).order))
    votes = Counter(_origin(inventory).run for inventory in latest)
    at_home = Counter(_origin(inventory).run for inventory in latest if inventory.is_at_home)
    best = max(((count, at_home[run]) for run, count in votes.items()), default=None)
    tied = [origin for origin in map(_origin, latest) if (votes[origin.run], at_home[origin.run]) == best]
    runs = {origin.run for origin in tied}
    if len(runs) > 1 and (backing is None or any(origin.backing is None for origin in tied)):
        times = sorted(time.ctime(max(one.order for one in tied if one.run == run) / 1e6) for run in runs)
        raise CheckpointError(
            f"The nodes hold {len(runs)} different runs at {shown(path)}, each on as many nodes as the other, so it is "
            f"not known which is this job's. They last saved on {listed(times)}. Nothing was changed. Delete the "
            "folder on the nodes that have the wrong one."
        )
    return max(tied, key=lambda origin: origin.order).run if tied else None


def _origin(inventory: NodeInventory) -> Origin:
    assert inventory.saved is not None
    return inventory.saved.origin


def next_origin(run: str | None, inventories: Iterable[NodeInventory], backing: str | None) -> Origin:
    """For a new save of a run, or of a new one. It comes after all that the nodes hold, whatever the clocks say."""
    after = max((inventory.saved.origin.order for inventory in inventories if inventory.saved is not None), default=0)
    return Origin(secrets.token_hex(8) if run is None else run, max(after + 1, time.time_ns() // 1000), backing)


class FoundSave(NamedTuple):
    """A save, and where its files are now.

    Attributes:
        sender: A rank whose node has its manifest.
        locations: For each rank that wrote it, the nodes that hold that rank's files, by their first ranks.
        missing: The ranks of which some file is on no node, with those files, or with none if all are gone.
    """

    saved: SaveSummary
    sender: int
    locations: list[list[int]]
    missing: dict[int, frozenset[str]]


def newest_save(inventories: Inventories, run: str | None) -> FoundSave | None:
    """The last save of a run that any node has committed. Nodes that missed its commit still have its files."""
    named = [
        (saved, rank) for rank, (saved, *_) in inventories.items() if saved is not None and saved.origin.run == run
    ]
    if not named:
        return None
    saved, sender = max(named, key=lambda pair: pair[0].origin.order)
    locations: list[list[int]] = [[] for _ in range(saved.world_size)]
    lacking: dict[int, frozenset[str]] = {}
    for node, inventory in inventories.items():
        for rank, absent in inventory.shares.get(saved.attempt, {}).items():
            if rank < saved.world_size:
                locations[rank].append(node)
                lacking[rank] = lacking.get(rank, absent) & absent
    missing = {rank: lacking.get(rank, frozenset()) for rank, at in enumerate(locations) if not at or lacking[rank]}
    return FoundSave(saved, sender, locations, missing)


def dead_attempts(inventories: Inventories) -> list[str]:
    """The attempts that no live process is writing, and that never got as far as a commit on any node."""
    if any(inventory.fault is not None for inventory in inventories.values()):
        return []
    in_use = {attempt for inventory in inventories.values() for attempt in inventory.in_use}
    return sorted({attempt for inventory in inventories.values() for attempt in inventory.shares} - in_use)
