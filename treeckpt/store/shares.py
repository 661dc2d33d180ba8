"""Lists the files that one rank wrote, and copies them to another folder."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from xxhash import xxh3_128

from treeckpt.errors import CheckpointError, CorruptCheckpointError
from treeckpt.options import MiB
from treeckpt.storage import Storage, StorageError
from treeckpt.store.commit import attempts_in
from treeckpt.store.manifest import index_key, pack_folder
from treeckpt.store.parts import FileList, ListedFile, dump_file_list, file_list_key, read_file_list
from treeckpt.store.writer import Share
from treeckpt.store.zarr import chunk_name
from treeckpt.tree.bits import digest
from treeckpt.workers import Task, run_tasks

_SLICE_BYTES = 2 * MiB


def write_file_list(storage: Storage, attempt: str, share: Share, check: Callable[[], None]) -> tuple[int, str]:
    """After `write_share`. Return the bytes of the share's files, and the digest of their list."""
    files: FileList = {}

    def add(key: str, size: int) -> None:
        files[key.removeprefix(f"{attempt}/")] = ListedFile(size, _digest_of(storage, key, size))

    sizes = {key: status.size if (status := storage.stat(key)) else 0 for key in _keys_of(storage, attempt, share)}
    run_tasks((Task(size, partial(add, key, size)) for key, size in sizes.items()), storage.options, check, busy=True)
    data = dump_file_list(files)
    storage.write(file_list_key(attempt, share.rank), data)
    return sum(file.size for file in files.values()), digest(data)


def _keys_of(storage: Storage, attempt: str, share: Share) -> Iterator[str]:
    yield index_key(attempt, share.rank)
    pack = pack_folder(attempt, share.rank)
    yield from (f"{pack}/{name}" for name in storage.list(pack))
    for _, _, layout, folder in share.shared:
        if layout.chunk is not None:
            if layout.first_writer == share.rank:
                yield f"{attempt}/{folder}/zarr.json"
            for _, box, _ in layout.written_by(share.rank):
                yield f"{attempt}/{folder}/{chunk_name(box, layout.chunk)}"


def copy_share(
    source: Storage,
    target: Storage,
    attempt: str,
    rank: int,
    expected: str,
    base: Storage | None,
    check: Callable[[], None],
) -> None:
    """Copy a rank's files durably, checking each on arrival. `expected` is the digest of their list.

    Those that `base` has a sound copy of are hard-linked instead. The list comes last, so it shows that all are there.
    """
    files = read_file_list(source, attempt, rank, expected)
    earlier = _keys_by_content(base, rank) if base is not None and target.can_link(base) else {}

    def link(key: str, file: ListedFile) -> bool:
        with contextlib.suppress(StorageError):  # Whatever is wrong with the base only makes it offer less.
            if base is not None and file in earlier and (status := base.stat(earlier[file])) is not None:
                is_sound = _digest_of(base, earlier[file], status.size) == file.digest
                return is_sound and target.link(base.name(earlier[file]), key)
        return False

    def copy(key: str, file: ListedFile) -> None:
        if not link(key, file):
            arrived = xxh3_128()
            target.write_slices(key, _slices(source, key, file.size, arrived))
            if arrived.hexdigest() != file.digest:
                raise CorruptCheckpointError(f"{source.name(key)} was damaged on its way, so the save is dropped.")

    tasks = (Task(file.size, partial(copy, f"{attempt}/{name}", file)) for name, file in files.items())
    run_tasks(tasks, target.options, check, label="Copying from peers")
    target.write(file_list_key(attempt, rank), dump_file_list(files))


def _keys_by_content(base: Storage, rank: int) -> dict[ListedFile, str]:
    keys: dict[ListedFile, str] = {}
    with contextlib.suppress(StorageError):
        for attempt in attempts_in(base.list()):
            with contextlib.suppress(CheckpointError):
                keys |= {file: f"{attempt}/{name}" for name, file in read_file_list(base, attempt, rank).items()}
    return keys


def _digest_of(storage: Storage, key: str, size: int) -> str:
    found = xxh3_128()
    for _ in _slices(storage, key, size, found):
        pass
    return found.hexdigest()


def _slices(storage: Storage, key: str, size: int, hashed: xxh3_128) -> Iterator[memoryview]:
    """Read a file through one small buffer, and add each slice to a hash."""
    buffer = np.empty(min(size, _SLICE_BYTES), np.uint8).data
    with storage.opened(key) as read_into:
        for start in range(0, size, _SLICE_BYTES):
            data = buffer[: size - start]
            if not read_into(data, start):
                raise StorageError(f"{storage.name(key)} has shrunk during the save, which is dropped.")
            hashed.update(data)
            yield data
