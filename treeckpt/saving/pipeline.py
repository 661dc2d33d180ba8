"""The stages of a save after the capture: compare, assign, write and commit.

They are the same in the foreground and in the background. Each stage but the write is one round between the ranks.
A structure that the ranks have not saved before adds a round, and so do values that differ between them.
"""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import secrets
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from treeckpt.errors import CheckpointError, MismatchError, UnsupportedLeafError, listed, shown, warn
from treeckpt.layout.box import Box
from treeckpt.live.arrays import synchronize
from treeckpt.live.capture import capture, plain_tree
from treeckpt.live.naming import GroupIdentity, number_groups
from treeckpt.options import MiB, Options
from treeckpt.ranks.exchange import Exchange, agree_on_common, open_exchange, rank_in, same_everywhere
from treeckpt.saving.cleanup import Cleanup
from treeckpt.saving.copies import NodeParticipant, NodesBeforeSave, prepare_nodes, require_own_disk
from treeckpt.saving.description import (
    Checksums,
    Compared,
    Renumbering,
    TreeToSave,
    UndeclaredByRank,
    aligned,
    describe,
    renumbering_of,
    values_of,
)
from treeckpt.saving.outcome import Participant
from treeckpt.saving.plan import Cohort, ManifestContents, MergedTree, SavePlan, plan_save
from treeckpt.saving.share import share_of, warnings_for
from treeckpt.storage import PathLike, Storage, StorageError, storage_at
from treeckpt.store.commit import (
    Attempt,
    abandon,
    begin,
    cannot_commit,
    commit,
    new_attempt,
    prepare_commit,
    read_manifest,
    remove_attempts,
    superseded_by,
)
from treeckpt.store.leftovers import remove_leftovers
from treeckpt.store.manifest import Manifest, Origin, encode_tree
from treeckpt.store.writer import WriteReport
from treeckpt.tree.bits import digest
from treeckpt.tree.checkpoint import Checkpoint
from treeckpt.tree.paths import Entry, build, by_path, entries, is_empty
from treeckpt.tree.scalars import is_scalar
from treeckpt.workers import uncollected

logger = logging.getLogger("treeckpt")
_MOST_REMEMBERED = 4


@dataclass(frozen=True)
class SaveRequest:
    """What one rank was asked to save, and where. `needs_base` makes it an error if `base` holds no checkpoint.

    A manager with local copies gives the `origin`, which it takes from all of the run's steps.
    `is_awaited` is false while the save runs in the background and nothing waits for it.
    """

    tree: TreeToSave
    storage: Storage
    overwrite: bool
    metadata: Any
    base: Storage | None
    needs_base: bool = True
    origin: Origin | None = None
    is_awaited: Callable[[], bool] = lambda: True


@uncollected()
def request_for(
    tree: Any,
    path: PathLike,
    options: Options,
    *,
    overwrite: bool = False,
    metadata: Any = None,
    base: PathLike | Checkpoint | None = None,
    at: str | None = None,
) -> SaveRequest:
    """Check the arguments of a save, and capture its tree unless that is a `TreeToSave` already."""
    storage = storage_at(path, options)
    require_own_disk(storage)
    plain = plain_tree({"metadata": {} if metadata is None else metadata}, 0)
    if arrays := [name for name, (_, leaf) in entries(plain).items() if not (is_scalar(leaf) or is_empty(leaf))]:
        raise UnsupportedLeafError(f"Metadata holds no arrays, and {listed(arrays)} is one. Use .item() or .tolist().")
    earlier = None if base is None else storage_at(base.path if isinstance(base, Checkpoint) else base, options)
    captured = (
        tree if isinstance(tree, TreeToSave) else TreeToSave.of(capture(tree, rank_in(options), keep_lists=not at), at)
    )
    return SaveRequest(captured, storage, overwrite, encode_tree(plain["metadata"]), earlier)


@contextlib.contextmanager
def open_save(options: Options, path: object, channel: str = "save") -> Iterator[SaveRun]:
    """Meet the other ranks for a save. If the block fails on any, it fails on all, and leaves no files."""
    run = None
    try:
        with open_exchange(options, channel, _subject(path, options)) as exchange:
            run = SaveRun(exchange, options, channel)
            yield run
    except BaseException as error:
        if run is not None:
            Cleanup().run(partial(run.undo, error), "Removing the files of a failed save", options)
        raise
    for message in run.warnings:
        warn(message)


def _subject(path: object, options: Options) -> str:
    """What tells this save from a rank's earlier ones. A path does not, where each node may have its own."""
    return "local" if options.local_copies is not None and isinstance(path, str | os.PathLike) else str(path)


class StructureDigest(NamedTuple):
    """A rank's first message. `structure` is a digest of its description, and `agreement` the one it has for that."""

    path: str | None
    compression: str | None
    local_copies: int | None
    structure: str
    agreement: str | None
    groups: dict[GroupIdentity, str]
    zero_shares: set[tuple[str, int, int]]


class StructureAnswer(NamedTuple):
    """Unless every rank has the same agreement, this names a new one, and the ranks that are to describe it."""

    group_numbers: dict[GroupIdentity, int]
    new_agreement: str | None = None
    senders: frozenset[int] = frozenset()


class RankStructure(NamedTuple):
    """The boxes that a rank holds, and its pickled description if it is the sender for its cohort."""

    description: bytes | None
    boxes: list[tuple[Box, ...]]


@dataclass
class _AgreedStructure:
    """What the ranks have settled for one structure, which later saves of it reuse. It holds no values."""

    name: str
    is_sender: bool
    uneven: set[str]
    compared: Compared
    plan: SavePlan | None = None
    merged: MergedTree | None = None
    """Only rank 0 has this."""


_agreements: dict[str, _AgreedStructure] = {}


class SaveRun:
    """One save on one rank. The methods that are passed to `agree` run on rank 0 alone."""

    request: SaveRequest

    def __init__(self, exchange: Exchange, options: Options, channel: str = "save") -> None:
        self.exchange, self._options, self._channel = exchange, options, channel
        self._nodes: NodesBeforeSave | None = None
        self.warnings: list[str] = []
        self.participant: Participant | None = None
        # Only rank 0 sets the rest.
        self.attempt: Attempt | None = None
        self._cohorts: list[tuple[list[int], Renumbering]] = []
        self._merged: MergedTree | None = None
        self._contents: ManifestContents | None = None
        self._nbytes = 0

    def save(self, request: SaveRequest, accepted: Callable[[], None] = lambda: None) -> None:
        """`accepted` is called once every rank has come with a request, before the storage is touched."""
        self.request = request
        key, agreement, leaves = self.compare(accepted)
        if self._options.local_copies is not None:
            base = request.base if request.needs_base else None
            self._nodes = prepare_nodes(self.exchange, request.storage, request.overwrite, base, request.origin)
        plan, attempt = self.assign(key, agreement, leaves)
        share = share_of(self.exchange.rank, leaves, plan, self._options)
        if self._nodes is None:
            self.participant = Participant(self.exchange, request.storage, attempt, share)
            written = self.participant.write(request.base, request.is_awaited)
            request.tree.require_unchanged()
            self.participant.agree_on_outcome(written, partial(self._commit, plan))
        else:
            self.participant = on_node = NodeParticipant(self.exchange, request.storage, attempt, share, self._nodes)
            on_node.write_with_copies(request.base, request.is_awaited, partial(self.manifest, plan))
            request.tree.require_unchanged()
            on_node.agree_on_outcome(None, partial(self._commit_on_first_node, on_node))
            on_node.commit_on_other_nodes()
            self.warnings += on_node.warnings
        self.warnings += warnings_for(plan, leaves, request.tree)
        if self.participant.acts_for_folder:  # The other ranks have their answer, and do not wait for this.
            self._remove_superseded(request.storage, attempt)

    def afterwards(self, work: Callable[[], None]) -> None:
        """After the commit, run `work` on rank 0, and with local copies on every other rank too."""
        if self._nodes is not None and self.exchange.rank:
            work()
        self.exchange.afterwards(work)

    def compare(self, accepted: Callable[[], None]) -> tuple[str, _AgreedStructure, dict[str, Entry]]:
        """Agree on the tree's structure. This gives the agreement, its key, and the leaves under their final paths."""
        exchange, options, tree = self.exchange, self._options, self.request.tree
        description, boxes = describe(tree, exchange.size, options.chunk_bytes)
        pickled = pickle.dumps(description)
        structure = digest(pickled)
        settings = self._channel, options.chunk_bytes, options.pack_below, options.local_copies
        key = digest(pickle.dumps((structure, boxes, exchange.rank, exchange.size, settings)))
        # It is put back only once the plan is agreed, so a rank that fails before makes all start afresh next time.
        agreement = _agreements.pop(key, None)
        name = None if agreement is None else agreement.name
        copies = options.local_copies
        path = self.request.storage.path if copies is None else None  # Each node may have a path of its own.
        message = StructureDigest(path, options.compression, copies, structure, name, tree.groups, tree.zero_shares)
        answer = exchange.agree(message, partial(self._accept, agreement))
        accepted()
        if answer.new_agreement is not None:
            is_sender = exchange.rank in answer.senders
            uneven, compared = exchange.agree(RankStructure(pickled if is_sender else None, boxes), self._merge)
            agreement = _AgreedStructure(answer.new_agreement, is_sender, uneven, compared, merged=self._merged)
        assert agreement is not None

        def set_apart(unit: list[Entry]) -> UndeclaredByRank:
            return UndeclaredByRank({exchange.rank: build(unit)})

        own, renumbering = list(tree.leaves.values()), renumbering_of(tree.groups, answer.group_numbers)
        final = aligned(own, description, renumbering, agreement.uneven, set_apart)
        return key, agreement, tree.leaves if final is own else by_path(final)

    def assign(self, key: str, agreement: _AgreedStructure, leaves: dict[str, Entry]) -> tuple[SavePlan, str]:
        """Compare the values that several ranks hold, and learn who writes what, and into which attempt."""
        synchronize((), self.request.tree.arrays())
        tokens, checksums = values_of(leaves, agreement.compared, self.request.tree.notes)
        decide = partial(self._plan_and_begin, agreement)
        changed, attempt = agree_on_common(self.exchange, tokens, checksums, decide, is_sender=agreement.is_sender)
        agreement.plan = changed or agreement.plan
        assert agreement.plan is not None
        _agreements[key] = agreement
        for stale in list(_agreements)[:-_MOST_REMEMBERED]:
            _agreements.pop(stale, None)
        return agreement.plan, attempt

    def undo(self, error: BaseException) -> None:
        """Remove what a failed save has written."""
        if self.participant is not None:
            self.participant.remove_own_files()
        if self.attempt is not None:
            abandon(self.request.storage, self.attempt, error)

    def log(self, called: float, blocked: float | None = None) -> None:
        """`called` is when the caller began to wait, by `time.perf_counter`, and `blocked` is for how long."""
        if self.exchange.rank == 0:
            seconds, size = time.perf_counter() - called, self._nbytes / MiB
            logger.info(
                "Saved %s: wrote %.1f MiB in %.2f s (%.0f MiB/s), blocked for %.2f s",
                *(shown(self.request.storage.path), size, seconds, size / seconds),
                seconds if blocked is None else blocked,
            )

    def _remove_superseded(self, storage: Storage, attempt: str) -> None:
        try:
            if names := superseded_by(storage, attempt):
                description = f"Removing the older files in {shown(storage.path)}"
                Cleanup().run(partial(remove_attempts, storage, names), description, self._options)
        except StorageError as error:
            summary = f"{storage.path} is saved, but the files that it replaces could not all be removed."
            self.warnings.append(f"{summary} {error}")

    def _accept(self, agreement: _AgreedStructure | None, ranks: list[StructureDigest]) -> StructureAnswer:
        same_everywhere([rank.local_copies for rank in ranks], "local_copies")
        same_everywhere([rank.path for rank in ranks], "the path")
        same_everywhere([rank.compression for rank in ranks], "the compression")
        _require_all_zero_shares(ranks)
        alike: dict[Hashable, list[int]] = {}
        for number, rank in enumerate(ranks):
            alike.setdefault((rank.structure, *rank.groups.items()), []).append(number)
        numbers = number_groups(ranks[members[0]].groups for members in alike.values())
        self._cohorts = [(members, renumbering_of(ranks[members[0]].groups, numbers)) for members in alike.values()]
        if agreement is not None and agreement.merged is not None and len({rank.agreement for rank in ranks}) == 1:
            earlier = [(list(cohort.ranks), cohort.renumbering) for cohort in agreement.merged.cohorts]
            # A scheduler may have made the settings of two stages' groups equal, or different, since then.
            if earlier == self._cohorts:
                return StructureAnswer(numbers)
        return StructureAnswer(numbers, secrets.token_hex(8), frozenset(members[0] for members in alike.values()))

    def _merge(self, ranks: list[RankStructure]) -> tuple[set[str], Compared]:
        cohorts = [
            Cohort(tuple(members), pickle.loads(ranks[members[0]].description or b""), renumbering)
            for members, renumbering in self._cohorts
        ]
        self._merged = MergedTree(cohorts, [rank.boxes for rank in ranks])
        return self._merged.uneven, self._merged.compared

    def _plan_and_begin(
        self, agreement: _AgreedStructure, ranks: list[tuple[bytes, Checksums]]
    ) -> tuple[SavePlan | None, str]:
        """The plan is sent only if it has changed."""
        assert agreement.merged is not None
        plan, self._contents = plan_save(agreement.merged, ranks, self._options, agreement.plan)
        request = self.request
        if self._nodes is None:
            self.attempt = self._new_attempt_after_reclaiming()
        else:  # `prepare_nodes` has looked for the base, and has made room.
            self.attempt = new_attempt(request.storage, overwrite=request.overwrite, above=self._nodes.attempts)
        begin(request.storage, self.attempt)
        return None if plan is agreement.plan else plan, self.attempt.name

    def _new_attempt_after_reclaiming(self) -> Attempt:
        request = self.request
        if request.base is not None and request.needs_base:
            read_manifest(request.base)  # A mistyped base would otherwise cost a full save each time, in silence.
        attempt = new_attempt(request.storage, overwrite=request.overwrite)
        with contextlib.suppress(StorageError):  # The commit tries again, and warns of what it cannot remove.
            folder = request.storage.at(request.storage.path)  # A save through a symbolic link owns what it leads to.
            reclaim = partial(remove_leftovers, folder, is_dead=partial(cannot_commit, folder, attempt))
            Cleanup().run(reclaim, f"Deleting what earlier saves left in {shown(folder.path)}", self._options)
        return attempt

    def manifest(self, plan: SavePlan, ranks: list[WriteReport]) -> Manifest:
        assert self.attempt is not None
        assert self._contents is not None
        self._nbytes = sum(rank.nbytes for rank in ranks)
        indexes = [rank.index for rank in ranks]
        return self._contents.manifest(plan, self.attempt.name, self._options, self.request.metadata, indexes)

    def _commit(self, plan: SavePlan, ranks: list[WriteReport]) -> CheckpointError | None:
        assert self.attempt is not None
        data = prepare_commit(self.request.storage, self.attempt, self.manifest(plan, ranks), self.exchange.check)
        return self._seal_and_commit(data)

    def _commit_on_first_node(self, on_node: NodeParticipant, ranks: list[None]) -> CheckpointError | None:
        on_node.unstage_manifest()
        return self._seal_and_commit(on_node.manifest)

    def _seal_and_commit(self, data: bytes) -> CheckpointError | None:
        assert self.attempt is not None
        self.exchange.seal()
        try:
            commit(self.request.storage, self.attempt, data)
        except CheckpointError as error:
            return error
        return None


def _require_all_zero_shares(ranks: list[StructureDigest]) -> None:
    shares = set().union(*(rank.zero_shares for rank in ranks))
    for (path, size), count in Counter((path, size) for path, _, size in shares).items():
        if count != size:
            raise MismatchError(
                f"{shown(path)} is a ZeroRedundancyOptimizer over {size} ranks, and this save has the state of "
                f"{count}. Pass it on every rank, without solo=True."
            )
