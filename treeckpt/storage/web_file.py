"""Reads ranges of one file over HTTP, from servers that may ignore ranges, cut replies short or change the file."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from treeckpt.errors import shown
from treeckpt.options import MiB
from treeckpt.storage.base import AccessDeniedError, FileStatus, MissingFileError
from treeckpt.storage.local import accessing
from treeckpt.storage.remote import scatter
from treeckpt.storage.requests import (
    TRIES,
    PassingError,
    Reply,
    RequestError,
    answered,
    headers_for,
    receive,
    request,
    retrying,
)

T = TypeVar("T")

_HEAD_BYTES = 4096
_STEP_BYTES = MiB // 4
_SKIPPED_BYTES = 64 * 1024
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+)")


class WebVersion(NamedTuple):
    """All that a server says by which one version of a file differs from another."""

    size: int
    tag: str | None
    """The ETag, or else the time of the last change."""


class _Body(NamedTuple):
    """What a reply holds: the bytes from `start` up to `stop` of one version of a file."""

    version: WebVersion
    start: int
    stop: int


class _RangeIgnoredError(Exception):
    """The server sends the whole file, and the bytes that are wanted lie far into it or its size is unknown."""


class WebFile:
    """The file at a URL. Messages call it `name`, since the URL and the headers may hold credentials.

    Where a server ignores ranges, the file is downloaded once to a temporary file, which lasts as long as this object.
    """

    def __init__(self, name: str, url: str, headers: Mapping[str, str], seconds: float, tries: int = TRIES) -> None:
        self._name, self._url, self._headers, self._seconds, self._tries = name, url, headers, seconds, tries
        self._redirected: str | None = None
        self._head: tuple[WebVersion, bytes] | None = None
        """The first bytes, which come with the answer to `status`. The next read usually wants them."""
        self._copy: tuple[WebVersion, str] | None = None
        self._copying = threading.Lock()

    def status(self) -> FileStatus | None:
        """What is at the URL. A web page counts as a folder, since that is how servers show one.

        This asks with a GET, because a signed URL holds for one method only.
        """
        try:
            try:
                version = self._retrying(self._probe)
            except _RangeIgnoredError:
                version, _ = self._downloaded()
        except MissingFileError:
            return None
        return FileStatus("file", version.size, version) if version else FileStatus("folder")

    def read_into(self, buffers: Sequence[memoryview], start: int, version: Hashable = None) -> int:
        """Fill the buffers in turn, as far as the file reaches, and return the count of bytes.

        If the file is absent or in another `version`, this raises `MissingFileError`.
        """
        head, self._head, wanted = self._head, None, sum(map(len, buffers))
        if head and head[0] == version and start + wanted <= len(head[1]):
            scatter(head[1][start : start + wanted], buffers)
            return wanted
        done = 0
        with contextlib.suppress(_RangeIgnoredError):
            while self._copy is None:
                rest = _between(buffers, done, wanted)
                count, found = self._retrying(partial(self._read_some, rest, start + done, version))
                done, version = done + count, found
                if done == wanted or not count or start + done >= found.size:
                    return done
        found, path = self._downloaded()
        self._require(found, version)
        with accessing("read the temporary copy of", self._name), open(path, "rb") as file:
            file.seek(start)
            return sum(map(file.readinto, buffers))

    def _probe(self) -> WebVersion | None:
        """The version of the file, or `None` for a web page."""
        self._redirected = None
        with self._get(0, _HEAD_BYTES) as reply:
            is_html = reply.headers.get("Content-Type", "").startswith("text/html")
            if is_html and reply.status == 200 and reply.length_remaining is None:
                return None
            body = self._body(reply, 0)
            head = bytearray(min(body.stop, _HEAD_BYTES))
            del head[receive(reply, [memoryview(head)]) :]
        if is_html and re.match(rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]", head):
            return None
        self._head = body.version, bytes(head)
        return body.version

    def _read_some(self, buffers: list[memoryview], start: int, version: Hashable) -> tuple[int, WebVersion]:
        """Read what one reply gives, which is nothing only at the end of the file."""
        stop = start + sum(map(len, buffers))
        with self._get(start, max(stop, start + 1)) as reply:
            body = self._body(reply, start)
            if reply.status != 416:
                self._require(body.version, version)
            elif isinstance(version, WebVersion) and start < version.size:
                raise self._missing()
            if start >= body.version.size:
                return 0, body.version
            if start - body.start > _SKIPPED_BYTES:
                raise _RangeIgnoredError
            skipped, wanted = memoryview(bytearray(start - body.start)), min(stop, body.stop) - start
            count = max(receive(reply, [skipped, *_between(buffers, 0, wanted)]) - len(skipped), 0)
            if count < wanted and reply.status == 200:  # Another try would be cut at the same place.
                raise _RangeIgnoredError
            if wanted and not count:
                raise PassingError("the server cut its reply short, time after time")
            return count, body.version

    def _body(self, reply: Reply, start: int) -> _Body:
        """Which bytes a reply holds, once they are shown to include `start`, unless the file ends before that."""
        content_range = reply.headers.get("Content-Range", "")
        if reply.status == 416:
            size = re.fullmatch(r"bytes \*/(\d+)", content_range)
            return _Body(_version(reply, min(int(size[1]), start) if size else start), start, start)
        if reply.status == 200 and not content_range:
            if reply.length_remaining is None:
                raise _RangeIgnoredError
            return _Body(_version(reply, reply.length_remaining), 0, reply.length_remaining)
        numbers = _CONTENT_RANGE.fullmatch(content_range)
        if numbers is None:
            raise RequestError("the server sent a part of the file, and did not say which part of how many bytes")
        first, last, total = map(int, numbers.groups())
        if not first <= start <= last < total or reply.length_remaining not in (None, last + 1 - first):
            raise RequestError(f"the server sent other bytes than those from {start} on, which were asked for")
        return _Body(_version(reply, total), first, last + 1)

    @contextlib.contextmanager
    def _get(self, start: int | None = None, stop: int = 0) -> Iterator[Reply]:
        """A reply with bytes of the file, or one that says that the range lies past its end."""
        headers = {**self._headers, "Accept-Encoding": "identity"}
        if start is not None:
            headers["Range"] = f"bytes={start}-{stop - 1}"
        url = self._redirected or self._url
        with request("GET", url, headers_for(url, self._url, headers), self._seconds) as (last_url, reply):
            if reply.status not in (200, 206, 416):
                if url != self._url:  # A redirect often leads to a URL that is signed for a short time.
                    self._redirected = None
                    raise PassingError(answered(reply))
                raise self._refusal(reply)
            if (encoding := reply.headers.get("Content-Encoding", "identity")) != "identity":
                raise RequestError(f"the server sends it in the encoding {shown(encoding)}, which has no ranges")
            self._redirected = last_url
            yield reply

    def _downloaded(self) -> tuple[WebVersion, str]:
        with self._copying:
            if self._copy is None:
                with accessing("make a temporary copy of", self._name):
                    descriptor, path = tempfile.mkstemp(prefix="treeckpt-")
                    os.close(descriptor)
                    weakref.finalize(self, _remove, path, os.getpid())
                    self._copy = self._retrying(partial(self._download, path)), path
            return self._copy

    def _download(self, path: str) -> WebVersion:
        with self._get() as reply, open(path, "wb") as file:
            expected = reply.length_remaining
            if reply.status != 200:
                raise RequestError(answered(reply))
            shutil.copyfileobj(reply, file, _STEP_BYTES)
            if expected not in (None, file.tell()):
                raise PassingError("the server cut its reply short, time after time")
            return _version(reply, file.tell())

    def _retrying(self, attempt: Callable[[], T]) -> T:
        return retrying(f"read {shown(self._name)}", attempt, self._seconds, self._tries)

    def _require(self, found: WebVersion, version: Hashable) -> None:
        if version not in (None, found):
            raise self._missing()

    def _missing(self) -> MissingFileError:
        return MissingFileError(f"{shown(self._name)} is missing, or has changed.")

    def _refusal(self, reply: Reply) -> Exception:
        if reply.status in (404, 410):
            return self._missing()
        if reply.status in (401, 403):
            message = f"Could not read {shown(self._name)}: {answered(reply)}. Check the credentials, which may expire."
            denial = AccessDeniedError(message)
            denial.may_be_absent = reply.status == 403
            return denial
        return RequestError(answered(reply))


def _version(reply: Reply, size: int) -> WebVersion:
    return WebVersion(size, reply.headers.get("ETag") or reply.headers.get("Last-Modified"))


def _between(buffers: Sequence[memoryview], start: int, stop: int) -> list[memoryview]:
    """The parts of consecutive buffers from one of their bytes up to another."""
    offsets = itertools.accumulate(map(len, buffers), initial=0)
    parts = (buffer[max(start - at, 0) : max(stop - at, 0)] for buffer, at in zip(buffers, offsets, strict=False))
    return list(filter(None, parts))


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child leaves the file to its parent.
        with contextlib.suppress(OSError):
            os.unlink(path)
