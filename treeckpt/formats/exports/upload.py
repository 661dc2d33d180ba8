"""Writes an export to a bucket, so that a reader finds all of it or none of it.

A bucket cannot rename. Instead, every file is first sent as an upload that does not show. The uploads are then
completed, with the file from which a reader starts last. No data file is written over another, and an index is replaced
only if it is unchanged, so two exports at once cannot leave a mix of their files.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import BinaryIO, cast

from treeckpt.errors import CheckpointError, CheckpointExistsError, listed, warn
from treeckpt.formats.exports.files import ExportFiles, ExportTarget, FileWriter, SlabReader
from treeckpt.storage import StorageError
from treeckpt.storage.object_store import ObjectStorage
from treeckpt.storage.uploads import Upload, UploadStream
from treeckpt.store.manifest import MANIFEST, MAX_BYTES
from treeckpt.tree.bits import digest


class BucketExport:
    """One export to an object store. Making it refuses a target that is taken."""

    def __init__(self, target: ExportTarget, bucket: ObjectStorage, *, overwrite: bool) -> None:
        self._target, self._overwrite = target, overwrite
        self._folder = cast(ObjectStorage, bucket.child(str(target.folder).strip("/")))
        self._scratch_prefix = f".treeckpt-export-{digest(os.fsencode(target.path.name))[:16]}-"
        self._token = secrets.token_hex(4)
        self._old_files()

    @contextlib.contextmanager
    def scratch(self) -> Iterator[str]:
        """A folder that only this export uses, for the copy of a sharded tree."""
        name = self._scratch_prefix + self._token
        try:
            yield self._folder.name(name)
        finally:
            with contextlib.suppress(StorageError):  # The next export to this path removes what is left.
                self._remove_folder(name)

    def publish(self, files: ExportFiles, reader: SlabReader) -> None:
        folder, names = self._folder, list(files.writers)
        changed = {name: data for name, data in files.companions.items() if folder.read(name) != data}
        generation = folder.read_current(files.index[0], MAX_BYTES)[1] if files.index else b""
        old = self._old_files()
        is_one_file = len(names) == 1 and not files.index
        # Old weights must never be read with a new config, and rank files have no index to switch from set to set.
        is_switched = files.index or (is_one_file and (self._target.entries or old == names))
        must_go_first = changed or not is_switched
        keys = {name: name for name in names}
        if files.index and not must_go_first and set(old) & set(names):
            keys = {name: self._alias(name) for name in names}

        writers = {keys[name]: write for name, write in files.writers.items()}
        with self._uploads(writers, reader, replace=self._overwrite and is_one_file) as uploads:
            if must_go_first:
                self._delete(old)
                if files.index and files.index[0] in old:
                    generation = folder.read_current(files.index[0], MAX_BYTES)[1]
                old = []
            for name, data in changed.items():
                folder.write(name, data)
            self._complete(uploads)
        if files.index:
            self._commit_index(files.index[0], files.index[1](keys), generation, list(keys.values()), old)
        # An entry of the other kind, such as model.safetensors beside a new index, would hide the new export.
        kept = [*keys.values(), *([files.index[0]] if files.index else [])]
        self._delete([name for name in old if name not in kept])
        if files.index and list(keys.values()) != names:
            self._restore_names(keys, files.index[0], files.index[1](keys), files.index[1]({n: n for n in names}))
        self._remove_leftovers()

    def _old_files(self) -> list[str]:
        """The files of an earlier export, entries first, once it is shown that this one may be written."""
        target, folder = self._target, self._folder
        names = folder.list()
        if target.is_folder and target.folder.name and not names and folder.exists(""):
            raise CheckpointExistsError(f"{folder.path} is a file, and this export is a folder. Choose another path.")
        if not target.is_folder and target.path.name in names and not folder.exists(target.path.name):
            raise CheckpointExistsError(f"{target.name} is a folder, and this export is a file. Choose another path.")
        if target.is_folder and not target.beside_checkpoint and MANIFEST in names:
            raise CheckpointExistsError(f"{folder.path} holds a treeckpt checkpoint, which would hide the export.")
        old = target.replaced_among(names)
        if old and not self._overwrite:
            raise CheckpointExistsError(f"{folder.path} holds {listed(old, 3)}. Pass overwrite=True to replace it.")
        return old

    @contextlib.contextmanager
    def _uploads(
        self, writers: Mapping[str, FileWriter], reader: SlabReader, *, replace: bool
    ) -> Iterator[dict[str, Upload]]:
        """Send each file. Those that are still in the dict at the end have not been completed, and are freed."""
        uploads: dict[str, Upload] = {}
        try:
            for name, write in writers.items():
                uploads[name] = self._folder.upload(name, replace=replace)
                stream = UploadStream(uploads[name], self._folder.options.max_inflight_bytes // 2)
                write(cast(BinaryIO, stream), reader)
                stream.finish()
            yield uploads
        finally:
            with contextlib.suppress(CheckpointError):  # After one failure, each of the others would wait as long.
                for upload in uploads.values():
                    upload.abort()

    def _complete(self, uploads: dict[str, Upload]) -> None:
        """Rank 0's file comes last, since a set of rank files is refused without it. A failure takes the rest back."""
        done: list[str] = []
        try:
            for name in reversed(list(uploads)):
                if not uploads[name].complete():
                    raise self._lost()
                del uploads[name]
                done.insert(0, name)
        except BaseException:
            with contextlib.suppress(StorageError):
                self._delete(done if uploads else [])
            raise

    def _commit_index(self, index: str, data: bytes, generation: bytes, new: list[str], old: list[str]) -> None:
        try:
            has_won = self._replace(index, data, generation)
        except StorageError:
            # The write may yet arrive. If it then replaces an older index, the new files must still be there.
            with contextlib.suppress(StorageError):
                if not old and self._folder.read(index) is None:
                    self._delete(new)
            raise
        if not has_won:
            with contextlib.suppress(StorageError):
                self._delete(new)
            raise self._lost()

    def _replace(self, index: str, data: bytes, generation: bytes) -> bool:
        """A write whose reply was lost is tried again, and then fails because of its own success."""
        return self._folder.replace(index, data, generation) or self._folder.read(index) == data

    def _restore_names(self, aliases: dict[str, str], index: str, with_aliases: bytes, with_names: bytes) -> None:
        """Have the server copy the files to their usual names. The export is whole before, during and after this."""
        folder = self._folder
        try:
            if all(folder.copy(alias, name) for name, alias in aliases.items()):
                current, generation = folder.read_current(index, MAX_BYTES)
                if current == with_aliases and self._replace(index, with_names, generation):
                    self._delete(list(aliases.values()))
        except StorageError as error:
            warn(f"{folder.path} is exported, but its files may have temporary names, which {index} gives. {error}")

    def _remove_leftovers(self) -> None:
        """Remove what killed exports have left. The credentials need not allow that."""
        with contextlib.suppress(CheckpointError):
            for name in self._folder.list():
                if name.startswith(self._scratch_prefix):
                    self._remove_folder(name)
            self._folder.abort_uploads(re.compile(self._target.weights).fullmatch)

    def _remove_folder(self, name: str) -> None:
        self._folder.delete([f"{name}/{key}" for key in self._folder.list(name, deep=True)])

    def _delete(self, names: list[str]) -> None:
        """Delete files so that the first one goes before the others."""
        for batch in filter(None, (names[:1], names[1:])):
            self._folder.delete(batch)

    def _alias(self, name: str) -> str:
        return f"{PurePosixPath(name).stem}.{self._token}{PurePosixPath(name).suffix}"

    def _lost(self) -> CheckpointExistsError:
        return CheckpointExistsError(f"Another export has written {self._target.name} while this one ran.")
