"""Lists the files that one rank wrote, and copies them to another folder."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

from treeckpt.errors import CheckpointError, CorruptCheckpointError
from treeckpt.storage import Storage, StorageError
from treeckpt.store.commit import attempts_in
from treeckpt.store.manifest import index_key, pack_folder
from treeckpt.store.parts import FileList, ListedFile, dump_file_list, file_list_key, read_file_list
from treeckpt.store.writer import Share
from treeckpt.store.zarr import chunk_name
from treeckpt.tree.bits import digest
from treeckpt.workers import Task, run_tasks


def write_file_list(storage: Storage, attempt: str, share: Share, check: Callable[[], None]) -> tuple[int, str]:
    """After `write_share`. Return the bytes of the share's files, and the digest of their list."""
    files: FileList = {}

    def add(key: str) -> None:
        data = storage.read(key)
        if data is None:
            raise StorageError(f"{storage.name(key)} was deleted during the save, which is dropped.")
        files[key.removeprefix(f"{attempt}/")] = ListedFile(len(data), digest(data))

    sizes = {key: status.size if (status := storage.stat(key)) else 0 for key in _keys_of(storage, attempt, share)}
    run_tasks((Task(2 * size, partial(add, key)) for key, size in sizes.items()), storage.options, check, busy=True)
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

    def copy(key: str, file: ListedFile) -> None:
        if base is not None and file in earlier:
            with contextlib.suppress(StorageError):  # Whatever is wrong with the base only makes it offer less.
                if digest(base.read(earlier[file]) or b"") == file.digest and target.link(
                    base.name(earlier[file]), key
                ):
                    return
        data = source.read(key, 0, file.size)
        if data is None or digest(data) != file.digest:
            raise CorruptCheckpointError(
                f"{source.name(key)} is missing, or was damaged on its way. The save is dropped."
            )
        target.write(key, data)

    # A file is in memory twice while it is handed to TensorStore.
    tasks = (Task(2 * file.size, partial(copy, f"{attempt}/{name}", file)) for name, file in files.items())
    run_tasks(tasks, target.options, check, label="Copying from peers")
    target.write(file_list_key(attempt, rank), dump_file_list(files))


def _keys_by_content(base: Storage, rank: int) -> dict[ListedFile, str]:
    keys = {}
    with contextlib.suppress(StorageError):
        for attempt in attempts_in(base.list()):
            with contextlib.suppress(CheckpointError):
                keys |= {file: f"{attempt}/{name}" for name, file in read_file_list(base, attempt, rank).items()}
    return keys
