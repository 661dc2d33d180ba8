"""Google Cloud Storage's resumable uploads and copies. TensorStore can only write an object that is all in memory."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from treeckpt.errors import shown
from treeckpt.storage.base import StorageError
from treeckpt.storage.gcs import GcsClient
from treeckpt.storage.requests import PassingError, RequestError, answered, request, retrying
from treeckpt.storage.uploads import Upload

_TRIES = 20
_STEP_BYTES = 256 * 1024  # Only an object's last bytes may be sent in other than multiples of this.
_INCOMPLETE, _CONDITION_FAILED = 308, 412


class _GcsAnswer(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class GcsUpload(Upload):
    """An object at a key of a bucket, which messages call `name`. With `replace`, it may take another's place.

    The request with an object's last bytes completes it, so those are held back until then.
    """

    def __init__(self, client: GcsClient, key: str, name: str, seconds: float, *, replace: bool) -> None:
        self._client, self._name, self._seconds = client, name, seconds
        self._query = {"name": key} | ({} if replace else {"ifGenerationMatch": "0"})
        self._sent, self._tail = 0, b""
        self._session: str | None = None
        self._is_refused = False
        """Whether an object is in its way."""

    def send(self, parts: list[bytearray], *, is_last: bool) -> None:
        if is_last:
            whole_steps = max(len(parts[-1]) - 1, 0) // _STEP_BYTES * _STEP_BYTES
            self._tail = bytes(parts[-1][whole_steps:])
            del parts[-1][whole_steps:]
        for part in filter(None, parts):
            if self._session is None and not self._is_refused:
                self._session = self._post("resumable", b"").headers.get("Location")
                if self._session is None and not self._is_refused:
                    raise StorageError(f"Could not write {shown(self._name)}: the server did not begin an upload.")
            self._put(memoryview(part), "*")

    def complete(self) -> bool:
        if self._session is not None:
            self._put(memoryview(self._tail), str(self._sent + len(self._tail)))
        elif not self._is_refused:  # A small object needs only this one request.
            self._post("media", self._tail)
        return not self._is_refused

    def abort(self) -> None:
        def cancel(session: str) -> None:
            with request("DELETE", session, {}, min(self._seconds, 10)):
                pass

        if self._session is not None:
            retrying(f"cancel the upload of {shown(self._name)}", partial(cancel, self._session), self._seconds, 2)

    def _post(self, kind: str, body: bytes) -> _GcsAnswer:
        url = f"{self._client.upload_url}?{urlencode({'uploadType': kind, **self._query})}"
        ask = partial(_ask, self._client, "POST", url, self._seconds, body=body)
        answer = retrying(f"write {shown(self._name)}", ask, self._seconds, _TRIES)
        self._is_refused = answer.status == _CONDITION_FAILED
        return answer

    def _put(self, data: memoryview, total: str) -> None:
        """Send the bytes that follow those sent. `total` is the object's size if they are its last, and else `*`."""
        start, stop, is_sure = self._sent, self._sent + len(data), True

        def attempt() -> None:
            nonlocal is_sure
            while self._session is not None and not self._is_refused:
                # After a failure, an empty request first asks how many bytes have arrived.
                rest = data[self._sent - start :] if is_sure else data[:0]
                span = f"{self._sent}-{stop - 1}" if rest else "*"
                was_sure, is_sure, before = is_sure, False, self._sent
                range_header = {"Content-Range": f"bytes {span}/{total}"}
                answer = _ask(self._client, "PUT", self._session, self._seconds, range_header, rest)
                self._is_refused = answer.status == _CONDITION_FAILED
                if answer.status != _INCOMPLETE:
                    return
                self._sent, is_sure = int(answer.headers.get("Range", "=0-").partition("-")[2] or -1) + 1, True
                if not start <= self._sent <= stop:
                    raise RequestError("the server has lost a part of the upload")
                if self._sent == stop and total == "*":
                    return
                if was_sure and self._sent == before:
                    raise PassingError("the server takes no more bytes")

        retrying(f"write {shown(self._name)}", attempt, self._seconds, _TRIES)


def copy(client: GcsClient, source: str, key: str, name: str, seconds: float) -> bool:
    """Copy an object within its bucket, unless there is one at `key`. A large one takes several requests."""
    url = f"{client.url}/{quote(source, safe='')}/rewriteTo/b/{quote(client.bucket, safe='')}/o/{quote(key, safe='')}"
    query = {"ifGenerationMatch": "0"}
    while True:
        step = partial(_ask, client, "POST", f"{url}?{urlencode(query)}", seconds)
        answer = retrying(f"write {shown(name)}", step, seconds, _TRIES)
        if answer.status == _CONDITION_FAILED:
            return False
        if (progress := json.loads(answer.body))["done"]:
            return True
        query["rewriteToken"] = progress["rewriteToken"]


def _ask(
    client: GcsClient, method: str, url: str, seconds: float, headers: Mapping[str, str] | None = None, body: Any = b""
) -> _GcsAnswer:
    headers = {**client.authorization(), **(headers or {}), "Content-Length": str(len(body))}
    with request(method, url, headers, seconds, body) as (_, reply):
        if reply.status in (401, 403):
            raise RequestError(f"{answered(reply)}. An export needs treeckpt[gcs], and the right to create objects")
        if reply.status not in (200, 201, _INCOMPLETE, _CONDITION_FAILED):
            raise RequestError(answered(reply))
        return _GcsAnswer(reply.status, reply.headers, reply.read())
