"""The protocol that keeps a checkpoint whole or absent: write an attempt, then swap the manifest."""

from __future__ import annotations

import contextlib
import re
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from treeckpt.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CommitUnknownError,
    CorruptCheckpointError,
    RankError,
)
from treeckpt.options import MiB
from treeckpt.storage import Storage, StorageError
from treeckpt.store.manifest import ATTEMPT, ATTEMPT_FILE, ATTEMPT_FOLDER, MANIFEST, MAX_BYTES, Manifest, index_key
from treeckpt.tree.bits import digest
from treeckpt.workers import Task, polls, run_tasks

_OUR_MANIFEST = re.compile(rf"{re.escape(MANIFEST)}((_[0-9a-f]+)?\.__lock)?")  # TensorStore writes it as a lock file.
_LAG_SECONDS = 65.0  # By default, an NFS client believes for up to a minute that a name is absent.


@dataclass
class Attempt:
    """A save under way: the folder for its files, and the generation of the manifest that it replaces."""

    name: str
    generation: bytes
    replaces: str | None
    """The attempt that this manifest names."""
    was_sent: bool = False
    """Whether its manifest has arrived or may yet, as after an interrupt or a request with no answer."""


def read_manifest(storage: Storage) -> bytes:
    """The bytes of the manifest, or an error that says what is at the path instead."""
    data = _manifest_if_any(storage)
    if data is not None:
        return data
    if not storage.can_list:
        raise CheckpointNotFoundError(f"There is no checkpoint at {storage.path}: it has no {MANIFEST}.")
    children, path = storage.list(), storage.path
    if attempts_in(children):
        raise CheckpointNotFoundError(
            f"{path} holds an unfinished save: there is data, but no {MANIFEST}. The save is still running, "
            "or it stopped before its commit. Use an earlier checkpoint."
        )
    most_lookups = 1000 if storage.is_local else 10
    for child in reversed(children[-most_lookups:]):
        with contextlib.suppress(StorageError):  # Someone else's folder, say. This is only for a hint.
            if storage.exists(f"{child}/{MANIFEST}"):
                raise CheckpointNotFoundError(
                    f"{path} is not a checkpoint, but holds some, such as {storage.name(child)}."
                )
    if children or (storage.is_local and storage.stat("")):
        raise CheckpointNotFoundError(f"{path} is not a checkpoint: it is not a folder with a {MANIFEST}.")
    raise CheckpointNotFoundError(f"There is no checkpoint at {path}: the path does not exist.")


def _manifest_if_any(storage: Storage) -> bytes | None:
    # Some web servers send a file for any path below its own, and deny a request for a file that is absent.
    may_be_there = storage.can_list or (not storage.exists("") and storage.exists(MANIFEST))
    return storage.read_whole(MANIFEST, MAX_BYTES) if may_be_there else None


class UnexplainedAbsenceError(CheckpointNotFoundError):
    """A remote path has no manifest. Asking what is there takes requests, so it waits until no format fits."""


def lists_manifest(storage: Storage, children: Iterable[str]) -> bool:
    """Whether a listing shows a manifest, which a lookup may deny. A folder or a broken link of that name is none."""
    if MANIFEST not in children:
        return False
    status = storage.stat(MANIFEST)
    return not storage.child(MANIFEST).is_link if status is None else status.kind == "file"


def new_attempt(storage: Storage, *, overwrite: bool, above: Iterable[str] = ()) -> Attempt:
    """Name an attempt, one above the manifest that is there, or else above the data that is. This writes nothing.

    It is also `above` these attempts, which other nodes have at their paths.
    """
    if storage.is_local and storage.exists(""):
        raise CheckpointExistsError(f"{storage.path} is a file, and a checkpoint is a folder. Choose another path.")
    data, generation = storage.read_current(MANIFEST, MAX_BYTES)
    # The listing also fails on a mistyped bucket, which a read does not, and which a write may create.
    children = storage.list() if data is None else None
    if not overwrite and (children is None or lists_manifest(storage, children)):
        raise CheckpointExistsError(f"{storage.path} holds a checkpoint. Pass overwrite=True to replace it.")
    try:
        replaces = Manifest.parse(data or b"", storage.name(MANIFEST)).attempt
        last = _sequence(replaces)
    except CorruptCheckpointError:
        attempts = attempts_in(storage.list() if children is None else children)
        last, replaces = max(map(_sequence, attempts), default=0), None
    last = max([last, *map(_sequence, above)])
    return Attempt(f"{last + 1}-{_scope_tag(storage)}{secrets.token_hex(4)}", generation, replaces)


def begin(storage: Storage, attempt: Attempt) -> None:
    """Check that the storage can commit, and claim the attempt. Nothing reclaims it for as long as it can commit."""
    storage.reserve(index_key(attempt.name, 0))  # A manager may be deleting leftovers on another thread.
    storage.check_replace(MANIFEST, index_key(attempt.name, 0))
    storage.claim(index_key(attempt.name, 0))


def cannot_commit(storage: Storage, own: Attempt, other: str) -> bool:
    """Whether another attempt is proven unable to commit from now on. It may have committed already.

    Either the manifest that it would replace is gone, or its claim is, although that would show here. A claim
    shows only on the machine that made the attempt, and no cache hides a machine's own commit from it.
    """
    if own.replaces is not None and _sequence(other) <= _sequence(own.replaces):
        return other != own.replaces  # That one has committed, whatever a later read of the manifest says.
    if not other.partition("-")[2].startswith(_scope_tag(storage)):
        return False
    # A writer makes its folder before its claim, but writes data only after it.
    has_data = any(re.fullmatch(ATTEMPT_FOLDER, name) for name in storage.list(other))
    return has_data and not storage.is_claimed(index_key(other, 0))


def may_have_replaced(storage: Storage, current: str, other: str) -> bool:
    """Whether `other` may have committed after `current`, which a cached manifest would hide.

    It has not if its number is no higher, or if a rank's index is still the blank one from before its data.
    """
    if _sequence(other) <= _sequence(current):
        return False
    indexes = (name for name in storage.list(other) if re.fullmatch(r"index-\d+\.json", name))
    return not any(storage.read(f"{other}/{name}", 0, 3) == b"{}" for name in indexes)


def prepare_commit(storage: Storage, attempt: Attempt, manifest: Manifest, check: Callable[[], None]) -> bytes:
    """Do all that comes before the commit and can be undone, and return the manifest's bytes."""
    data = manifest.dump()
    _await_indexes(storage, attempt, manifest, check)
    storage.sync(attempt.name)
    return data


def commit(storage: Storage, attempt: Attempt, data: bytes) -> None:
    """Replace the manifest. After any `CheckpointError` but `CommitUnknownError`, the attempt never commits."""
    _send_manifest(storage, attempt, data)
    storage.release(index_key(attempt.name, 0))


def _send_manifest(storage: Storage, attempt: Attempt, data: bytes) -> None:
    attempt.was_sent, failure = True, None
    try:
        if storage.replace(MANIFEST, data, attempt.generation):
            return
    except CheckpointError as error:
        failure = error
    try:
        # The write may have taken place although its reply was lost. If it is retried, it finds itself in the way.
        if is_committed(storage, attempt.name):
            return
        has_lost = _has_lost(storage, attempt)
    except CheckpointError as error:
        raise commit_unknown(storage, failure or error) from error
    # A request may still be on its way, or have been followed by another writer's.
    if failure is not None and (has_lost or not storage.is_local):
        raise commit_unknown(storage, failure) from failure
    attempt.was_sent = False
    if failure is not None:
        raise failure
    if has_lost or storage.is_local:
        raise _lost(storage)
    raise StorageError(
        f"The server of {storage.path} refused a conditional write although its condition held. If only one "
        'job writes there, pass Options(storage={"use_conditional_write": False}).'
    )


def is_committed(storage: Storage, attempt: str) -> bool:
    """Whether the manifest names this attempt, durably. One read may be out of date, so it takes two to say no."""
    for _ in range(2):
        if attempt.encode() in (storage.read_whole(MANIFEST, MAX_BYTES) or b""):
            storage.sync("")
            return True
    return False


def commit_unknown(storage: Storage, cause: BaseException) -> CommitUnknownError:
    return CommitUnknownError(
        f"It is not known whether the save to {storage.path} has committed, or still will. The path holds what it "
        f"held before or the new checkpoint, whole, and nothing was deleted. Open it to see which. {cause}"
    )


def superseded_by(storage: Storage, attempt: str) -> list[str]:
    """After an attempt's commit, the others that can no longer commit."""
    others = (name for name in attempts_in(storage.list()) if name != attempt)
    return [name for name in others if _sequence(name) <= _sequence(attempt)]


def remove_attempts(storage: Storage, names: Iterable[str]) -> None:
    """One that cannot be removed does not keep the others. The first failure is raised at the end."""
    failures = []
    for name in names:
        try:
            remove_attempt(storage, name)
        except StorageError as error:
            failures.append(error)
    if failures:
        raise failures[0]


def abandon(storage: Storage, attempt: Attempt, error: BaseException) -> None:
    """Remove the files of an attempt that failed, and raise if the cause is that another writer won."""
    if attempt.was_sent:
        return  # The manifest must find its files. If it never arrives, the next commit here removes them.
    storage.release(index_key(attempt.name, 0))
    with contextlib.suppress(StorageError, CorruptCheckpointError):
        remove_attempt(storage, attempt.name)
    # The winner removes this attempt's folder, which can make a write into it fail.
    lost = False
    with contextlib.suppress(StorageError, CorruptCheckpointError):
        lost = isinstance(error, StorageError | RankError) and _has_lost(storage, attempt)
    if lost:
        raise _lost(storage) from error


def remove(storage: Storage) -> None:
    """Delete a checkpoint or an unfinished save: the manifest first, and no file that treeckpt did not write.

    A symbolic link is left alone, and so is the checkpoint that it points to, which belongs elsewhere.
    """
    if storage.is_link:
        return
    children = storage.list()
    # A stale listing may leave the manifest out, and it must not outlast its data.
    storage.delete(sorted({MANIFEST, *filter(_OUR_MANIFEST.fullmatch, children)}))
    storage.sync("")  # After a power cut, the manifest must not come back without its data.
    for name in attempts_in(children):
        remove_attempt(storage, name)
    storage.remove_if_empty()


def remove_attempt(storage: Storage, name: str) -> None:
    ours = [f"{name}/{key}" for key in storage.list(name, deep=True) if ATTEMPT_FILE.fullmatch(key)]
    storage.delete(sorted(ours, key=lambda key: key.count("/")))  # The indexes first, which a writer notices.
    attempt = storage.child(name)
    if storage.is_local and not attempt.is_link:
        for folder in attempt.list():  # A process that was killed leaves some without a file.
            if re.fullmatch(ATTEMPT_FOLDER, folder):
                attempt.child(folder).remove_if_empty()
        attempt.remove_if_empty()


def _await_indexes(storage: Storage, attempt: Attempt, manifest: Manifest, check: Callable[[], None]) -> None:
    """Wait until rank 0 sees what the other ranks wrote, which a network filesystem may show late."""
    unseen = set(range(1, len(manifest.indexes)))

    def look(rank: int) -> None:
        if digest(storage.read(index_key(attempt.name, rank)) or b"") == manifest.indexes[rank]:
            unseen.remove(rank)

    # Half of the timeout is left for the other ranks to hear why the save failed.
    seconds = min(_LAG_SECONDS, storage.options.timeout / 2)
    for _ in polls(seconds):
        run_tasks([Task(4 * MiB, partial(look, rank)) for rank in unseen], storage.options)
        if not unseen:
            return
        check()
        if _has_lost(storage, attempt):  # The winner has removed the files.
            raise _lost(storage)
        if storage.is_local:
            storage.list(attempt.name)  # This makes an NFS client forget the names that it found absent.
    rank = min(unseen)
    raise RankError(
        f"Rank 0 cannot see {storage.name(index_key(attempt.name, rank))}, which rank {rank} wrote, after "
        f"{seconds:g} s. The ranks do not share storage at this path: save to a shared filesystem or an object store."
    )


def _has_lost(storage: Storage, attempt: Attempt) -> bool:
    return storage.read_current(MANIFEST, MAX_BYTES)[1] != attempt.generation


def attempts_in(names: Iterable[str]) -> list[str]:
    return [name for name in names if re.fullmatch(ATTEMPT, name)]


def _scope_tag(storage: Storage) -> str:
    """The start of the random part of an attempt's name, which says who can see its writer's claim."""
    return digest(storage.claim_scope().encode())[:8]


def _sequence(attempt: str) -> int:
    return int(attempt.partition("-")[0])


def _lost(storage: Storage) -> CheckpointExistsError:
    return CheckpointExistsError(f"Another writer committed to {storage.path} during this save, which is dropped.")


def manifest_at(storage: Storage, format: str | None = None) -> bytes | CheckpointNotFoundError | None:
    """The native manifest, or why there is none. `None` means that another format was asked for."""
    if format not in (None, "treeckpt"):
        return None
    try:
        if format is None and not storage.is_local:
            data = _manifest_if_any(storage)
            return UnexplainedAbsenceError(f"There is no checkpoint at {storage.path}.") if data is None else data
        return read_manifest(storage)
    except CheckpointNotFoundError as error:
        return error
