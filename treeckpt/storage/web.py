"""Files on a web server, which can be read but not listed."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from urllib.parse import quote, urlsplit

from treeckpt.errors import CheckpointError, shown
from treeckpt.options import Options
from treeckpt.storage.base import (
    REQUEST_SECONDS,
    AccessDeniedError,
    FileStatus,
    MissingFileError,
    ReadInto,
    StorageError,
    too_large,
)
from treeckpt.storage.remote import RemoteStorage
from treeckpt.storage.requests import basic_authorization
from treeckpt.storage.web_file import WebFile


class WebStorage(RemoteStorage):
    """The files at and below a URL. Its credentials go with the request for each of them, and are not in `path`."""

    can_list = False
    has_kvstore = False

    def __init__(self, path: str, options: Options) -> None:
        if not _is_well_formed(path):
            raise CheckpointError(
                "The URL is not of the form https://host/path. In a user or a password, "
                "write / ? # and @ as %2F %3F %23 and %40."
            )
        url = urlsplit(path)
        self._server = f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
        super().__init__(self._server + url.path.rstrip("/"), options)
        self.deadline = min(options.timeout, REQUEST_SECONDS)
        self._given, self._query = self.path, url.query
        authorization = basic_authorization(path)
        self._headers: Mapping[str, str] = {"Authorization": authorization} if authorization else {}
        self._files: dict[str, WebFile] = {}
        """The files that have been asked for, by full path. The storages that `at` gives share them."""

    def at(self, path: str) -> WebStorage:
        if not f"{path}/".startswith(f"{self._server}/"):
            raise StorageError(f"{shown(path)} is outside {self._server}.")
        other = copy.copy(self)
        other.path = path
        return other

    def with_options(self, options: Options) -> WebStorage:
        other = self.at(self.path)
        other.options, other.deadline, other._files = options, min(options.timeout, REQUEST_SECONDS), {}
        return other

    def stat(self, key: str) -> FileStatus | None:
        return self._file(key).status()

    def exists(self, key: str) -> bool:
        try:
            return super().exists(key)
        except AccessDeniedError as error:
            if error.may_be_absent and not self.can_list:
                return False
            raise

    def absence_advice(self) -> str:
        return (
            " HTTP cannot list a folder, so only the usual names of files were tried. Pass the URL of the file "
            "itself, of the index or of one step, or a pattern such as {rank}-of-8.ckpt."
        )

    def list(self, folder: str = "", *, deep: bool = False) -> Sequence[str]:
        raise StorageError(f"Could not list {shown(self.name(folder))}: HTTP has no way to list a folder.")

    def read(self, key: str, start: int = 0, stop: int | None = None, version: Hashable = None) -> bytes | None:
        if stop is None:
            status = self.stat(key)
            if status is None or status.kind != "file" or version not in (None, status.version):
                return None
            stop, version = status.size, status.version
        out = memoryview(bytearray(max(stop - start, 0)))
        try:
            return out[: self._read_into(key, [out], start, version)].tobytes()
        except MissingFileError:
            return None

    def read_whole(self, key: str, limit: int) -> bytes | None:
        status = self.stat(key)
        if status is None or status.kind != "file":
            return None
        if status.size > limit:
            raise too_large(self.name(key), limit)
        data = self.read(key, 0, status.size, status.version)
        if data is None:
            raise StorageError(f"Could not read {shown(self.name(key))}: it changed while it was being read.")
        return data

    @contextlib.contextmanager
    def opened(self, key: str, version: Hashable = None) -> Iterator[ReadInto]:
        yield lambda out, start: self._read_into(key, [out], start, version) == len(out)

    def read_scattered(self, key: str, buffers: Sequence[memoryview], start: int, version: Hashable) -> bool:
        try:
            return self._read_into(key, buffers, start, version) == sum(map(len, buffers))
        except MissingFileError:
            return False

    def _read_into(self, key: str, buffers: Sequence[memoryview], start: int, version: Hashable) -> int:
        return self._file(key).read_into(buffers, start, version)

    def _file(self, key: str) -> WebFile:
        name = self.name(key)
        return self._files.get(name) or self._files.setdefault(
            name, WebFile(name, self._url(name), self._headers, self.deadline)
        )

    def _url(self, name: str) -> str:
        """The caller's part of a full path is a URL already. The rest comes from names of files, which need quoting."""
        given = os.path.commonprefix([self._given, name])  # noqa: RUF071
        url = given + quote(name.removeprefix(given), errors="surrogatepass")
        return f"{url}?{self._query}" if self._query else url


def _is_well_formed(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0 and url.isprintable() and "@" not in parts.fragment
    except ValueError:
        return False
