"""Opens a path on all ranks together. Rank 0 reads the manifest, or another tool's headers, and passes them on."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from treeckpt.errors import CheckpointError, CheckpointNotFoundError, RankError, shown
from treeckpt.formats.findings import MAX_SHARED_BYTES, Findings
from treeckpt.options import Options
from treeckpt.peers.recovery import PathInRun, open_on_nodes
from treeckpt.ranks.exchange import Exchange, same_everywhere
from treeckpt.storage import PathLike, Storage, storage_at
from treeckpt.store.commit import manifest_at
from treeckpt.store.reader import Reader
from treeckpt.tree.checkpoint import Checkpoint

if TYPE_CHECKING:
    from treeckpt.formats.files import Reading


class FoundByRank0(NamedTuple):
    """What rank 0 has found at a path.

    Attributes:
        pinned: Which state of the storage it has read, such as a commit on the Hub.
        manifest: A native checkpoint's, or else why there is none, or `None` if another format was asked for.
        findings: What it has read of another tool's files.
    """

    pinned: Any
    manifest: bytes | CheckpointNotFoundError | None
    findings: Findings | None = None


class CollectiveOpener:
    """Rank 0 calls `look` in a round of the exchange, and every rank then calls `checkpoint` with the answer.

    Attributes:
        name: What must be the same on all ranks. With local copies, each node may have a path of its own.
        warnings: What to tell the caller.
    """

    def __init__(self, path: PathLike, storage: Storage, exchange: Exchange, format: str | None = None) -> None:
        self._path, self._storage, self._exchange, self._format = path, storage, exchange, format
        self._opened: tuple[Checkpoint, Reading] | None = None
        self._is_on_nodes = storage.options.local_copies is not None and storage.is_local
        self.name = "a folder with local_copies" if self._is_on_nodes else storage.path
        self.warnings: list[str] = []

    def look(self) -> FoundByRank0 | None:
        """`None` means that rank 0 alone cannot tell, since each node has a folder of its own."""
        return None if self._is_on_nodes else self._look_here()

    def _look_here(self) -> FoundByRank0:
        pinned, manifest = self._storage.pinned(), manifest_at(self._storage, self._format)
        if isinstance(manifest, bytes):
            return FoundByRank0(pinned, manifest)
        findings = Findings(room=MAX_SHARED_BYTES if self._exchange.size > 1 else 0)
        self._opened = self._read(manifest, findings)
        return FoundByRank0(pinned, manifest, findings.finish())

    def checkpoint(self, found: FoundByRank0 | None) -> Checkpoint:
        """For another tool's files, this takes a round. A local path may be a copy on each node, which could differ."""
        if found is None:
            run = self._path.run if isinstance(self._path, PathInRun) else None
            if (recovered := open_on_nodes(self._storage, self._exchange, run)) is not None:
                pooled, recovery = recovered
                self.warnings = recovery.warnings
                return Reader(pooled, recovery.manifest).checkpoint()
            found = self._exchange.agree(None, lambda _: self._look_here())
        self._storage.pin(found.pinned)
        if isinstance(found.manifest, bytes):
            return Reader(self._storage, found.manifest).checkpoint()
        assert found.findings is not None
        outcome: str | CheckpointError
        try:
            checkpoint, reading = self._opened or self._read(found.manifest, found.findings)
            outcome = reading.summary()
        except CheckpointError as error:
            outcome = error
        self._exchange.agree(outcome, self._require_same)
        found.findings.finish()
        if self._exchange.size > 1 and self._storage.is_local:
            # If a file was replaced between two ranks' visits, the earlier one sees that now.
            for file in reading.files.values():
                file.require_unchanged()
        return checkpoint

    def _read(self, absent: CheckpointNotFoundError | None, findings: Findings) -> tuple[Checkpoint, Reading]:
        from treeckpt.formats import detect

        reading = detect.Reading(findings=findings)
        return detect.read(reading, self._path, self._storage, self._format, absent), reading

    def _require_same(self, outcomes: list[str | CheckpointError]) -> None:
        for rank, outcome in enumerate(outcomes):
            if isinstance(outcome, CheckpointError):
                raise type(outcome)(f"On rank {rank}: {outcome}")
            if outcome != outcomes[0]:
                raise RankError(f"Ranks 0 and {rank} see different files at {shown(self._storage.path)}.")


def open_on_all_ranks(path: PathLike, exchange: Exchange, options: Options, format: str | None = None) -> Checkpoint:
    """What `treeckpt.open` gives, for a caller that is in an exchange with the other ranks."""
    storage = storage_at(path, options)
    opener = CollectiveOpener(path, storage, exchange, format)

    def look(paths: list[str]) -> FoundByRank0 | None:
        same_everywhere(paths, "the path")
        return opener.look()

    return opener.checkpoint(exchange.agree(opener.name, look))
