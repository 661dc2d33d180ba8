"""Objects on S3 and Google Cloud Storage, through TensorStore, with a deadline on every request."""

from __future__ import annotations

import bisect
import contextlib
import functools
import json
import re
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import tensorstore as ts

from treeckpt.errors import CheckpointError, shown
from treeckpt.options import Options
from treeckpt.storage.aws import S3Configuration, configuration_state, files_written
from treeckpt.storage.base import (
    REQUEST_SECONDS,
    FileStatus,
    MissingFileError,
    ReadInto,
    StorageError,
    claim_tensorstore,
    wait,
)
from treeckpt.storage.gcs import GcsClient
from treeckpt.storage.remote import RemoteStorage
from treeckpt.storage.uploads import Upload
from treeckpt.storage.urls import path_to_show, scrubbed, without_credentials

if TYPE_CHECKING:
    from treeckpt.storage.web_file import WebFile

_SIZE_LIMIT = 1 << 46  # No object store takes an object of this size.
FIRST_CONTACT_SECONDS = 10.0
_UNSIGNED_SECONDS = 10.0
_SIGNED_QUERY = re.compile(r"[?&](X-Amz-|X-Goog-)?(Signature|Credential|Security-Token)=", re.IGNORECASE)
# The parts of a refusal in which a server repeats the request's token or signature. TensorStore may cut them short.
_ECHOED = re.compile(r"<(Token-\d+|CanonicalRequest\w*|StringToSign\w*|SignatureProvided)>.*?(</\1>|'\]|$)", re.DOTALL)
# TensorStore's own default retries for a quarter of an hour, which looks like a hang. Two minutes outlast the
# 503s with which S3 answers a burst on a new prefix.
_PATIENT = {"max_retries": 20, "initial_delay": "250ms", "max_delay": "8s"}
_IMPATIENT = {"max_retries": 4, "initial_delay": "100ms", "max_delay": "1s"}


class ObjectStorage(RemoteStorage):
    """The objects below a prefix. A folder is a prefix that some object has."""

    def __init__(self, path: str, options: Options) -> None:
        scheme, _, rest = path.partition("://")
        bucket, *parts = rest.split("/")
        scheme, parts = scheme.lower(), [part for part in parts if part]
        if "@" in bucket or (":" in bucket and "@" in rest) or _SIGNED_QUERY.search(rest):
            raise CheckpointError(
                f"{shown(without_credentials(path))} was given with credentials, which {scheme}:// does not take in "
                "the URL. Put them in the environment or in the cloud's configuration files."
            )
        if not bucket or {".", ".."} & set(parts):
            form = f"{scheme}://bucket/folder"
            raise CheckpointError(f"{path} is not of the form {form}, without '.' or '..' as a folder.")
        if re.search("[\ud800-\udfff]", path):
            raise CheckpointError(f"{shown(path)} has bytes that are not UTF-8, which an object's name cannot hold.")
        super().__init__("/".join([f"{scheme}://{bucket}", *parts]), options)
        self.deadline = min(options.timeout, REQUEST_SECONDS)
        self._prefix = "/".join([*parts, ""])
        settings = json.dumps({**options.storage}, sort_keys=True)
        try:
            self._bucket = _bucket(scheme, bucket, settings, configuration_state())
        except ValueError as error:
            raise StorageError(f"Could not use the AWS configuration for {self.path}: {scrubbed(str(error))}") from None

    def stat(self, key: str) -> FileStatus | None:
        status = self._file_status(key) if key or self._prefix else None
        return status or (FileStatus("folder") if self.list(key) else None)

    def _file_status(self, key: str) -> FileStatus | None:
        with self._directly(key) as file:
            if file is not None and ((status := file.status()) is None or _tag_of(status.version)):
                return status
        head = self._get(key, 0, 0)
        if head.state != "value":
            return None
        if self._bucket.gcs is not None:
            with self.naming("read", key):
                if (size := self._bucket.gcs.size(self._object(key), self.deadline)) is not None:
                    return FileStatus("file", size, head.stamp.generation)
        # TensorStore reports no sizes. S3 names the size when it refuses a range, and elsewhere a search finds it.
        try:
            self._get(key, _SIZE_LIMIT, _SIZE_LIMIT + 1)
        except StorageError as error:
            if stated := re.search(r"<ActualObjectSize>(\d+)<", str(error.__cause__)):
                return FileStatus("file", int(stated[1]), head.stamp.generation)
        size = bisect.bisect_left(range(_SIZE_LIMIT), True, key=lambda at: not self.read(key, at, at + 1))
        return FileStatus("file", size, head.stamp.generation)

    def list(self, folder: str = "", *, deep: bool = False) -> Sequence[str]:
        prefix = f"{self._prefix}{folder}/" if folder else self._prefix
        claim_tensorstore(self.path)
        with self.naming("list", folder):
            root = self._root()
            keys = self._bucket.list(prefix, self.deadline, deep=deep)
            if keys is None:  # TensorStore can only list every object below a prefix.
                keys = [prefix + key.decode(errors="replace") for key in wait((root / prefix).list(), self.deadline)]
        names = [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]
        return sorted(names if deep else {name.partition("/")[0] for name in names} - {""})

    def read(self, key: str, start: int = 0, stop: int | None = None, version: Hashable = None) -> bytes | None:
        if _tag_of(version) and stop is not None:
            out = memoryview(bytearray(stop - start))
            try:
                if (count := self._read_directly(key, [out], start, version)) is not None:
                    return out[:count].tobytes()
            except MissingFileError:
                return None
        return self._read_by_tensorstore(key, start, stop, version)

    @contextlib.contextmanager
    def opened(self, key: str, version: Hashable = None) -> Iterator[ReadInto]:
        def read_into(out: memoryview, start: int) -> bool:
            count = self._read_directly(key, [out], start, version)
            return by_copying(out, start) if count is None else count == len(out)

        with super().opened(key, version) as by_copying:
            yield read_into

    def read_scattered(self, key: str, buffers: Sequence[memoryview], start: int, version: Hashable) -> bool:
        try:
            count = self._read_directly(key, buffers, start, version)
        except MissingFileError:
            return False
        if count is None:
            return super().read_scattered(key, buffers, start, version)
        return count == sum(map(len, buffers))

    def upload(self, key: str, *, replace: bool) -> Upload:
        """Begin an object that may be larger than memory. Only with `replace` can it take the place of another."""
        from treeckpt.storage.aws_uploads import S3Upload
        from treeckpt.storage.gcs_uploads import GcsUpload

        if self._bucket.gcs is not None:
            return GcsUpload(self._bucket.gcs, self._object(key), self.name(key), self.deadline, replace=replace)
        return S3Upload(self._s3_for_uploads(), self._object(key), self.name(key), self.options, replace=replace)

    def copy(self, source: str, key: str) -> bool:
        """Have the server copy an object, unless there is one at `key`."""
        from treeckpt.storage import aws_uploads, gcs_uploads

        names = self._object(key), self.name(key)
        if self._bucket.gcs is not None:
            return gcs_uploads.copy(self._bucket.gcs, self._object(source), *names, self.deadline)
        if (status := self._file_status(source)) is None:
            raise MissingFileError(f"{self.name(source)} is missing.")
        upload = aws_uploads.S3Upload(self._s3_for_uploads(), *names, self.options, replace=False)
        upload.copy(self._object(source), status.size)
        if not (is_copied := upload.complete()):
            upload.abort()
        return is_copied

    def abort_uploads(self, is_ours: Callable[[str], object]) -> None:
        """Free the unfinished uploads whose keys are ours. Google Cloud Storage does that itself, after a week."""
        from treeckpt.storage.aws_uploads import abort_uploads

        if self._bucket.gcs is None:
            abort_uploads(self._s3_for_uploads(), self._prefix, is_ours, self.deadline)

    def _read_directly(self, key: str, buffers: Sequence[memoryview], start: int, version: Hashable) -> int | None:
        """The count of bytes that were read at a signed URL, or `None` if TensorStore must read them."""
        if version is None or _tag_of(version):
            with self._directly(key) as file:
                if file is not None:
                    return file.read_into(buffers, start, version)
        return None

    def _read_by_tensorstore(self, key: str, start: int, stop: int | None, version: Hashable) -> bytes | None:
        try:
            result = self._get(key, start, stop)
        except StorageError as error:
            if str(error.__cause__).startswith("OUT_OF_RANGE"):
                return b""
            raise
        generation, tag = result.stamp.generation, _tag_of(version)
        is_wanted = tag.encode() in generation if tag else version in (None, generation)
        return result.value if result.state == "value" and is_wanted else None

    def exists(self, key: str) -> bool:
        return self.read(key, 0, 0) is not None

    def read_whole(self, key: str, limit: int) -> bytes | None:
        return self.read_current(key, limit)[0]

    @property
    def kvstore(self) -> ts.KvStore:
        return self._root() / self._prefix

    def read_current(self, key: str, limit: int) -> tuple[bytes | None, bytes]:
        def start() -> ts.Future[ts.KvStore.ReadResult]:
            early = self.kvstore.read(key)  # It shares its round trip with the check.
            self._refuse_over(key, limit)
            return early

        result = self.call("read", key, start)
        return result.value if result.state == "value" else None, result.stamp.generation

    def replace(self, key: str, data: bytes, generation: bytes) -> bool:
        # On a server that ignores the condition, this leaves a race of one request instead of a whole save.
        if self._generation(key) != generation:
            return False
        return bool(self.call("write", key, lambda: self.kvstore.write(key, data, if_equal=generation)).generation)

    def delete(self, keys: Iterable[str]) -> None:
        claim_tensorstore(self.path)
        refusals = []
        with self.naming("delete from", ""):
            for deletion in [self.kvstore.write(key, None) for key in keys]:
                try:
                    wait(deletion, self.deadline)
                except ValueError as error:  # A timeout ends the wait for all, since each would take as long.
                    refusals.append(error)
            if refusals:
                raise refusals[0]

    def _root(self) -> ts.KvStore:
        return self._bucket.store(f"{self._prefix}treeckpt.probe", self.deadline)

    def _get(self, key: str, start: int = 0, stop: int | None = None) -> ts.KvStore.ReadResult:
        return self.call("read", key, lambda: self._root().read(self._object(key), byte_range=slice(start, stop)))

    def _object(self, key: str) -> str:
        return (self._prefix + key).rstrip("/")

    @contextlib.contextmanager
    def _directly(self, key: str) -> Iterator[WebFile | None]:
        """An object of S3 at a signed URL, whose replies give its size and go straight into the caller's memory.

        It gets one try. A failure ends the block quietly, and the caller goes on with TensorStore, which has the
        retries, more ways to reach a bucket, and the server's reasons.
        """
        claim_tensorstore(self.path)
        with self.naming("read", key):
            self._root()
        began = time.monotonic()
        try:
            yield self._bucket.signed_file(self._object(key), self.name(key), self.deadline)
        except MissingFileError:
            raise
        except StorageError:
            if time.monotonic() - began >= self.deadline:
                raise
            self._bucket.pause_signing()

    def _s3_for_uploads(self) -> S3Configuration:
        if self._bucket.s3 is None or not self._bucket.s3.suits_botocore:
            raise StorageError(f"An export to {self.path} needs botocore, which cannot use these storage settings.")
        return self._bucket.s3

    def _generation(self, key: str) -> bytes:
        return self._get(key).stamp.generation

    def _failure(self, verb: str, place: str, error: Exception) -> StorageError:
        if isinstance(error, TimeoutError) or str(error).startswith("ABORTED"):
            self._bucket.doubt()
        if _ECHOED.search(str(error)):  # A traceback shows this error too, as the cause.
            error.args = (_ECHOED.sub(r"<\1>...\2", str(error)),)
        endpoint = self._bucket.endpoint and path_to_show(self._bucket.endpoint)
        return super()._failure(verb, f"{place} at {endpoint}" if endpoint else place, error)


class Bucket:
    """A bucket of an object store, shared by all paths in it.

    One that has not answered yet is probably misnamed, and gets a few seconds. One that has is
    probably having a bad moment, and gets more.
    """

    def __init__(self, scheme: str, name: str, settings: dict[str, Any]) -> None:
        self.s3 = S3Configuration(name, settings) if scheme == "s3" else None
        self.gcs = None if self.s3 else GcsClient(name)
        self.endpoint = self.s3.endpoint if self.s3 else None
        self._spec = self.s3.spec if self.s3 else {**settings, "driver": "gcs", "bucket": name, "path": ""}
        self._context: ts.Context | None = None
        self._lock = threading.Lock()
        self._store: ts.KvStore | None = None
        self._failure: Exception | None = None
        self._keys_written: Hashable = None
        self._unsigned_until = 0.0

    def store(self, probe: str, seconds: float) -> ts.KvStore:
        """The bucket's store, once it has answered a read of the key `probe`, which need not exist."""
        earlier = self._failure
        with self._lock:
            # Temporary keys are renewed in their file during a long run, and a context keeps what it has read.
            if self.s3 and (written := files_written()) != self._keys_written:
                self._context, self._store, self._keys_written = None, None, written
                self.s3.forget_credentials()
            if self._store is None:
                if self._failure is not None and self._failure is not earlier:
                    raise self._failure  # Threads that queued behind a failed try do not each try in turn.
                try:
                    wait(self._open(_IMPATIENT).read(probe), min(seconds, FIRST_CONTACT_SECONDS))
                except (OSError, ValueError) as error:
                    self._failure = error
                    raise
                self._store = self._open(_PATIENT)
            return self._store

    def list(self, prefix: str, seconds: float, *, deep: bool) -> list[str] | None:
        """The keys with a prefix, and unless `deep` one name for each folder, if the store's own client can tell."""
        client = self.s3 or self.gcs
        assert client is not None
        return client.list(prefix, seconds, deep=deep)

    def signed_file(self, key: str, name: str, seconds: float) -> WebFile | None:
        """An object at a signed URL, if there can be one. It is signed again each minute, since keys expire."""
        now = time.monotonic()
        if self.s3 is None or now < self._unsigned_until:
            return None
        return _signed_file(self.s3, key, name, seconds, int(now // 60))

    def pause_signing(self) -> None:
        """After a failure, which the next requests would probably meet too."""
        self._unsigned_until = time.monotonic() + _UNSIGNED_SECONDS

    def doubt(self) -> None:
        """After a failure, so that cleaning up does not wait as long again."""
        self._store = None

    def _open(self, retries: dict[str, Any]) -> ts.KvStore:
        spec = {f"{self._spec['driver']}_request_retries": retries, **self._spec}
        self._context = self._context or ts.Context()  # So that credentials are looked up once.
        return wait(ts.KvStore.open(spec, context=self._context), FIRST_CONTACT_SECONDS)


@functools.lru_cache(maxsize=256)
def _signed_file(s3: S3Configuration, key: str, name: str, seconds: float, minute: int) -> WebFile | None:
    from treeckpt.storage.web_file import WebFile  # The HTTP client would add to the start of every command.

    url = s3.signed_url(key, seconds)
    return None if url is None else WebFile(name, url, {}, seconds, tries=1)


def _tag_of(version: Hashable) -> str | None:
    """The ETag in a version that came from a signed URL. TensorStore's generation holds it too."""
    tag: str | None = getattr(version, "tag", None)
    return tag if tag and tag.startswith('"') else None


@functools.lru_cache(maxsize=64)
def _bucket(scheme: str, name: str, settings: str, configuration: Hashable) -> Bucket:
    """`configuration` only keeps a bucket from being reused once that has changed."""
    return Bucket(scheme, name, json.loads(settings))
