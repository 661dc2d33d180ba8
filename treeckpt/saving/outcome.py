"""The last round of a save, in which every rank learns whether it committed, and what each removes if it did not.

Rank 0 seals the call just before it replaces the manifest. A rank that gives up before the seal calls the save off
for all. One that gives up after it cannot, so it looks at the manifest, and may have to say that it does not know.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from treeckpt.errors import CheckpointError, CommitUnknownError
from treeckpt.ranks.exchange import Exchange, Message
from treeckpt.storage import Storage, StorageError
from treeckpt.store.commit import commit_unknown, is_committed
from treeckpt.store.manifest import index_key, pack_folder
from treeckpt.store.writer import Share, WriteReport, write_share
from treeckpt.store.zarr import ZarrArray


class Participant:
    """One rank's part in one attempt."""

    def __init__(self, exchange: Exchange, storage: Storage, attempt: str, share: Share) -> None:
        self._exchange, self._storage, self._attempt, self._share = exchange, storage, attempt, share
        self._may_commit = False
        self.acts_for_folder = exchange.rank == 0
        """Whether it is this rank that removes the folder's older files."""

    def write(self, base: Storage | None, is_awaited: Callable[[], bool]) -> WriteReport:
        try:
            return write_share(self._storage, self._attempt, self._share, self._exchange.check, base, is_awaited)
        except StorageError:
            with contextlib.suppress(StorageError):
                if not self._storage.exists(index_key(self._attempt, self._share.rank)):
                    self._exchange.check(at_once=True)  # If the others gave up and removed it, that is the cause.
            raise

    def agree_on_outcome(self, report: Message, publish: Callable[[list[Message]], CheckpointError | None]) -> None:
        """Return if the save committed. `publish` runs on rank 0, and returns any failure that follows its seal."""
        self._exchange.check(at_once=True)  # Until this rank has reported, it knows that nothing can commit.
        self._may_commit = True
        try:
            failure = self._exchange.agree(report, publish)
        except BaseException as error:
            if self._exchange.rank == 0 or self._exchange.call_off(error):
                self._may_commit = False
                raise
            if not isinstance(error, CheckpointError):
                error.add_note(f"This came during the commit to {self._storage.path}, which may still take place.")
                raise
            with contextlib.suppress(CheckpointError):
                if is_committed(self._storage, self._attempt):
                    return
            raise commit_unknown(self._storage, error) from error
        if failure is not None:
            self._may_commit = isinstance(failure, CommitUnknownError)
            raise failure

    def remove_own_files(self) -> None:
        """After a failure. Rank 0 removes the whole attempt, but it cannot wait for a rank that is still writing."""
        if self._exchange.rank and not self._may_commit:
            with contextlib.suppress(StorageError):  # The save's own error says more.
                self._storage.delete(list(self._own_files()))

    def _own_files(self) -> Iterator[str]:
        storage, rank = self._storage, self._share.rank
        yield index_key(self._attempt, rank)
        pack = pack_folder(self._attempt, rank)
        yield from (f"{pack}/{name}" for name in storage.list(pack))
        for dtype, _, layout, folder in [*self._share.shared, *self._share.own]:
            if layout.chunk is not None:
                array = ZarrArray(storage, f"{self._attempt}/{folder}", layout.shape, layout.chunk, dtype, None)
                if chunks := [array.key(box) for _, box, _ in layout.written_by(rank)]:
                    yield from [f"{array.folder}/zarr.json", *chunks]
