"""Opens a checkpoint that lies on the nodes' own disks, on all ranks together."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from treeckpt.errors import CheckpointChangedError, CorruptCheckpointError, listed, shown
from treeckpt.folding import numbered
from treeckpt.peers.links import PeerLinks
from treeckpt.peers.storage import PooledStorage
from treeckpt.peers.survey import FoundSave, NodeInventory, choose_run, find_nodes, inventory_at, newest_save
from treeckpt.ranks.exchange import Exchange
from treeckpt.storage import Storage
from treeckpt.store.commit import read_manifest
from treeckpt.store.manifest import MANIFEST, Manifest, decode_tree

logger = logging.getLogger("treeckpt")


@dataclass(frozen=True)
class PathInRun:
    """The path of a step, with the run that its manager has chosen from all of the nodes' steps."""

    path: str
    run: str

    def __fspath__(self) -> str:
        return self.path


class Recovery(NamedTuple):
    """The manifest to restore, for each rank that wrote it the nodes that hold its files, and what to warn of."""

    manifest: bytes
    locations: list[list[int]]
    warnings: list[str]


def open_on_nodes(storage: Storage, exchange: Exchange, run: str | None) -> tuple[PooledStorage, Recovery] | None:
    """The checkpoint at each rank's `storage`, which can be read until the call ends. `None` if no node has one.

    Without a `run`, it is that of most nodes. If files are missing, every rank raises the same error.
    """
    nodes = find_nodes(exchange, storage)
    recovery = agree_on_recovery(storage, exchange, inventory_at(storage) if exchange.rank in nodes else None, run)
    if recovery is None:
        return None
    links = exchange.resources.enter_context(PeerLinks(exchange, storage))
    return PooledStorage(storage, links, exchange.rank, recovery.manifest, recovery.locations, nodes), recovery


def agree_on_recovery(
    storage: Storage, exchange: Exchange, own: NodeInventory | None, run: str | None
) -> Recovery | None:
    """Each node's first rank reports what it holds, and one of them then sends the manifest."""
    chosen: list[FoundSave] = []
    warnings: list[str] = []

    def choose(reports: list[NodeInventory | None]) -> int | None:
        inventories = {rank: inventory for rank, inventory in enumerate(reports) if inventory is not None}
        ours = choose_run(storage.path, ([inventory] for inventory in inventories.values())) if run is None else run
        found = newest_save(inventories, ours)
        if found is None:
            for rank, inventory in inventories.items():
                if inventory.fault is not None:
                    raise CorruptCheckpointError(f"No node has a sound {MANIFEST}. On rank {rank}: {inventory.fault}")
            return None
        strangers = [
            rank for rank, (saved, *_) in inventories.items() if saved is not None and saved.origin.run != ours
        ]
        if strangers and run is None:
            warnings.append(
                f"The folders of {numbered('rank', strangers)} hold another run's checkpoint than most nodes have at "
                f"{shown(storage.path)}. It was not used."
            )
        chosen.append(found)
        return found.sender

    sender = exchange.agree(own, choose)
    if sender is None:
        return None
    data = read_manifest(storage) if exchange.rank == sender else None
    return exchange.agree(data, partial(_require_whole, storage, chosen, warnings))


def _require_whole(
    storage: Storage, chosen: list[FoundSave], warnings: list[str], sent: list[bytes | None]
) -> Recovery:
    (found,) = chosen
    data = sent[found.sender] or b""
    if found.saved.attempt.encode() not in data:
        raise CheckpointChangedError(f"{shown(storage.path)} was replaced while it was being opened. Open it again.")
    if found.missing:
        raise CorruptCheckpointError(_too_few_copies(storage.path, found, Manifest.parse(data, storage.name(MANIFEST))))
    fewest = min(map(len, found.locations))
    logger.info("Restoring %s from the nodes, which have %d or more copies of each file.", shown(storage.path), fewest)
    return Recovery(data, found.locations, warnings)


def what_is_missing(found: FoundSave) -> str:
    gone = [rank for rank, files in found.missing.items() if not files]
    files = sorted(name for names in found.missing.values() for name in names)
    parts = [f"the files that {numbered('rank', gone)} wrote"] if gone else []
    if files:
        parts.append(f"a whole copy of {listed(files, 4)}")
    return f"no node has {', nor '.join(parts)}"


def _too_few_copies(path: str, found: FoundSave, manifest: Manifest) -> str:
    leaves: list[str] = []
    lacks = {layout: not found.missing.keys().isdisjoint(layout.writers) for _, _, layout, _ in manifest.arrays}

    def note(tag: str, content: Any, leaf: str) -> None:
        if tag == "ranks":
            is_hit = not found.missing.keys().isdisjoint(manifest.keys[content[1]].values())
        else:
            is_hit = lacks[manifest.arrays[content if tag == "array" else content[0]].layout]
        if is_hit:
            leaves.append(leaf)

    decode_tree(manifest.tree, note)
    message = f"{shown(path)} has too few copies left: {what_is_missing(found)}."
    if leaves:
        message += f" Those ranks wrote parts of {listed(leaves)}."
    if manifest.local is not None:
        nodes = sorted({node for rank in found.missing for node in manifest.local.holders[rank]})
        places = listed(manifest.local.nodes[node] for node in nodes)
        message += f" Their files were saved on {numbered('node', nodes)}: {places}."
    return f"{message} Nothing was changed. Run the job on nodes that have them, or restore an earlier checkpoint."
