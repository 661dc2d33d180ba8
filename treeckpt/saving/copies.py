"""What a save adds with `local_copies`, where each node has a folder of its own.

Every rank writes its share to its own node, and ranks on other nodes then copy it. Once every copy is durable, rank 0
commits on its node as in any save, and the other nodes follow. A manifest on any one node therefore proves that the
save is whole. Older files go only once every node has the manifest, so that no loss of a node can take the last one.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from treeckpt.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CommitUnknownError,
    CorruptCheckpointError,
    RankError,
    SettingError,
    shown,
)
from treeckpt.peers.links import PeerLinks
from treeckpt.peers.placement import CopyPlan, plan_copies
from treeckpt.peers.storage import PeerStorage
from treeckpt.peers.survey import (
    NodeInventory,
    choose_run,
    dead_attempts,
    find_nodes,
    inventory_at,
    next_origin,
    place_of,
    ranks_by_first,
    summary_at,
)
from treeckpt.ranks.exchange import Exchange
from treeckpt.saving.cleanup import Cleanup
from treeckpt.saving.outcome import Participant
from treeckpt.storage import Storage, StorageError
from treeckpt.store.commit import remove_attempt, remove_attempts
from treeckpt.store.manifest import MANIFEST, MAX_BYTES, LocalCopies, Manifest, Origin
from treeckpt.store.parts import marker_key, numbers_in, staged_manifest_key
from treeckpt.store.shares import copy_share, write_file_list
from treeckpt.store.writer import Share, WriteReport
from treeckpt.tree.bits import digest
from treeckpt.workers import polls


def require_own_disk(storage: Storage) -> None:
    if storage.options.local_copies is not None and not storage.is_local:
        raise SettingError(
            f"local_copies is for a folder on each node's own disk, and {shown(storage.path)} is a URL. Save there "
            "without local_copies, such as through CheckpointManager(backing=...)."
        )


class NodesBeforeSave(NamedTuple):
    """The origin of the new save, the attempts that the nodes have at its path, and those of them that are dead."""

    origin: Origin
    attempts: list[str]
    dead: list[str]


def prepare_nodes(
    exchange: Exchange, storage: Storage, overwrite: bool, needed_base: Storage | None, origin: Origin | None
) -> NodesBeforeSave:
    """See what the nodes have at the path, and make room. Without an `origin`, the save follows the one there."""

    def judge(reports: list[tuple[NodeInventory, bool] | None]) -> NodesBeforeSave:
        inventories = {rank: report[0] for rank, report in enumerate(reports) if report is not None}
        for rank, inventory in inventories.items():
            if inventory.saved is not None and not overwrite:
                raise CheckpointExistsError(
                    f"{storage.path} holds a checkpoint, on the node of rank {rank}. Pass overwrite=True to replace it."
                )
        if needed_base is not None and not any(report[1] for report in reports if report is not None):
            raise CheckpointNotFoundError(f"No node has a checkpoint at {needed_base.path}, which is to be the base.")
        run = None
        with contextlib.suppress(CheckpointError):  # Whichever run was there, this save replaces it on every node.
            run = choose_run(storage.path, ([inventory] for inventory in inventories.values()))
        own = origin or next_origin(run, inventories.values(), None)
        attempts = sorted({attempt for inventory in inventories.values() for attempt in inventory.shares})
        return NodesBeforeSave(own, attempts, dead_attempts(inventories))

    is_first = exchange.rank in find_nodes(exchange, storage)
    report = (inventory_at(storage), needed_base is None or needed_base.exists(MANIFEST)) if is_first else None
    before = exchange.agree(report, judge)
    if is_first and before.dead:
        with contextlib.suppress(StorageError):  # The commit tries again, and warns of what it cannot remove.
            description = f"Deleting what earlier saves left in {shown(storage.path)}"
            Cleanup().run(partial(remove_attempts, storage, before.dead), description, storage.options)
    return before


class WrittenShare(NamedTuple):
    """What a rank has written, and which ranks' files it sees beside its own.

    Attributes:
        size: The bytes of its files, whether they were written or linked.
        file_list: The digest of their list.
        first_seen: The lowest rank whose index is in this rank's folder.
        seen: How many indexes are there.
        place: The machine and the folder.
    """

    written: WriteReport
    size: int
    file_list: str
    first_seen: int
    seen: int
    place: str


class CopyOrders(NamedTuple):
    """Who fetches what. It has the digests of the file lists and of the manifest, to check them by on arrival."""

    nodes: list[list[int]]
    fetches: list[list[int]]
    file_lists: list[str]
    manifest: str


class NodeParticipant(Participant):
    """One rank's part in one attempt on the nodes' own disks.

    Attributes:
        node: The number of this rank's node if it is the first rank there, which acts for the node.
        manifest: The manifest's bytes, on such a rank.
    """

    def __init__(
        self, exchange: Exchange, storage: Storage, attempt: str, share: Share, before: NodesBeforeSave
    ) -> None:
        super().__init__(exchange, storage, attempt, share)
        self._origin = before.origin
        self.node: int | None = None
        self.manifest = b""
        self.warnings: list[str] = []

    def write_with_copies(
        self, base: Storage | None, is_awaited: Callable[[], bool], manifest_of: Callable[[list[WriteReport]], Manifest]
    ) -> None:
        """Do all that comes before the commit. `manifest_of` runs on rank 0."""
        exchange, storage = self._exchange, self._storage
        written = self.write(base, is_awaited)
        with self._blaming_the_first_failure():
            size, file_list = write_file_list(storage, self._attempt, self._share, exchange.check)
        exchange.agree(None, len)  # From here on, a rank sees the index of every rank that has the same folder.
        seen = numbers_in(storage.list(self._attempt), "index")
        own = WrittenShare(written, size, file_list, min(seen, default=-1), len(seen), place_of(storage))
        orders = exchange.agree(own, partial(self.plan, manifest_of))
        with PeerLinks(exchange, storage) as links, self._blaming_the_first_failure():
            self._fetch(orders, links, base)
            exchange.agree(None, len)
        copies = storage.options.local_copies or 1
        if len(orders.nodes) < copies:
            self.warnings.append(
                f"local_copies is {copies}, but the ranks see only {len(orders.nodes)} different "
                f"{'folder' if len(orders.nodes) == 1 else 'folders'}, so each node holds the whole checkpoint and it "
                f"survives the loss of {len(orders.nodes) - 1} of them."
            )

    def plan(self, manifest_of: Callable[[list[WriteReport]], Manifest], ranks: list[WrittenShare]) -> CopyOrders:
        """On rank 0: place the copies, and stage the manifest that records them."""
        placed = _place(ranks, self._storage)
        file_lists = [rank.file_list for rank in ranks]
        local = LocalCopies(self._origin, [ranks[node[0]].place for node in placed.nodes], placed.holders, file_lists)
        self.manifest = dataclasses.replace(manifest_of([rank.written for rank in ranks]), local=local).dump()
        self._storage.write(staged_manifest_key(self._attempt), self.manifest)
        return CopyOrders(placed.nodes, placed.fetches, file_lists, digest(self.manifest))

    def unstage_manifest(self) -> None:
        """Give up the room that was kept for the manifest, just before it is written."""
        with contextlib.suppress(StorageError):  # It does no harm where it is.
            self._storage.delete([staged_manifest_key(self._attempt)])

    def commit_on_other_nodes(self) -> None:
        """After rank 0's commit. Return once every node has the manifest."""
        try:
            failure = None
            if self.node:
                try:
                    self._commit_here()
                except CheckpointError as error:
                    failure = f"On the node of rank {self._exchange.rank}: {error}"
            failure = self._exchange.agree(failure, lambda failures: next(filter(None, failures), None))
        except CheckpointError as error:
            failure = str(error)
        if failure is not None:
            raise CommitUnknownError(
                f"The save to {self._storage.path} has committed on the node of rank 0, but perhaps not on all the "
                f"others, so it may be lost with that node. Nothing was deleted. {failure}"
            )

    def remove_own_files(self) -> None:
        """Every rank removes all of the attempt from its node, so the last one to stop writing leaves nothing."""
        if self._exchange.rank and not self._may_commit:
            with contextlib.suppress(StorageError):  # The save's own error says more.
                remove_attempt(self._storage, self._attempt)

    def _fetch(self, orders: CopyOrders, links: PeerLinks, base: Storage | None) -> None:
        storage, rank, attempt = self._storage, self._exchange.rank, self._attempt
        self.node = next((node for node, ranks in enumerate(orders.nodes) if ranks[0] == rank), None)
        self.acts_for_folder = self.node is not None
        if self.node:
            self._fetch_manifest(PeerStorage(storage, links, manifest_source(orders.nodes, self.node)), orders.manifest)
        for writer in orders.fetches[rank]:
            source = PeerStorage(storage, links, writer)
            copy_share(source, storage, attempt, writer, orders.file_lists[writer], base, self._exchange.check)
        if self.node is not None:
            storage.write(marker_key(attempt, self.node), b"{}")
        storage.sync(attempt)

    def _fetch_manifest(self, source: Storage, expected: str) -> None:
        key, seconds = staged_manifest_key(self._attempt), self._storage.options.timeout
        for _ in polls(seconds):
            self.manifest = source.read(key) or b""
            if digest(self.manifest) == expected:
                return self._storage.write(key, self.manifest)
            self._exchange.check()
        raise RankError(f"save waited {seconds:g} s for {source.name(key)}. That rank is stuck, or its disk is bad.")

    def _commit_here(self) -> None:
        storage = self._storage
        generation = storage.read_current(MANIFEST, MAX_BYTES)[1]
        with contextlib.suppress(CorruptCheckpointError):
            saved = summary_at(storage)[0]
            if saved is not None and saved.origin.order > self._origin.order:
                raise CheckpointExistsError(f"Another writer has committed a later save to {storage.path}.")
        self.unstage_manifest()
        if not storage.replace(MANIFEST, self.manifest, generation):
            raise CheckpointExistsError(f"Another writer committed to {storage.path} during this save.")

    @contextlib.contextmanager
    def _blaming_the_first_failure(self) -> Iterator[None]:
        """A rank that fails removes files that others are about to read. Its reason then says more than theirs."""
        try:
            yield
        except (StorageError, CorruptCheckpointError):
            self._exchange.check(at_once=True)
            raise


def manifest_source(nodes: list[list[int]], node: int) -> int:
    """The rank that a node gets the manifest from. It passes down a binary tree, so that no rank sends it often."""
    return nodes[(node - 1) // 2][0]


def _place(ranks: list[WrittenShare], storage: Storage) -> CopyPlan:
    counts = Counter(rank.first_seen for rank in ranks)
    for number, rank in enumerate(ranks):
        if rank.seen != counts[rank.first_seen]:
            raise RankError(
                f"Rank {number} sees the files of {rank.seen} ranks at {rank.place}, and {counts[rank.first_seen]} "
                "ranks have that folder. It was deleted during the save, or it is on a network filesystem that shows "
                "files late. local_copies is for a disk of each node's own."
            )
    nodes = list(ranks_by_first([rank.first_seen for rank in ranks]).values())
    return plan_copies(nodes, [rank.size for rank in ranks], storage.options.local_copies or 1)
