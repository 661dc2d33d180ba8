"""S3's multipart uploads and copies, through botocore. TensorStore can only write an object that is all in memory."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from treeckpt.errors import CheckpointExistsError, shown
from treeckpt.options import MiB, Options
from treeckpt.storage.aws import S3Configuration
from treeckpt.storage.base import REQUEST_SECONDS, StorageError
from treeckpt.storage.uploads import Upload
from treeckpt.storage.urls import scrubbed
from treeckpt.workers import Task, run_tasks

_TRIES = 20
_COPIED_PART_BYTES = 1024 * MiB
_TOKEN = "treeckpt-upload"


class S3Upload(Upload):
    """An object at a key of a bucket, which messages call `name`. With `replace`, it may take another's place."""

    def __init__(self, s3: S3Configuration, key: str, name: str, options: Options, *, replace: bool) -> None:
        self._s3, self._key, self._name, self._options, self._replace = s3, key, name, options, replace
        self._seconds = min(options.timeout, REQUEST_SECONDS)
        self._tags: dict[int, str] = {}
        self._token = secrets.token_hex(16)
        """In the object's metadata, this tells it from one that another upload has put at the same key."""
        with _naming(name):
            begun = s3.call("create_multipart_upload", self._seconds, _TRIES, Key=key, Metadata={_TOKEN: self._token})
        self._id = begun["UploadId"]

    def send(self, parts: list[bytearray], *, is_last: bool) -> None:
        def send_part(part: bytearray, number: int) -> None:
            self._tags[number] = self._call("upload_part", PartNumber=number, Body=part)["ETag"]

        self._add_parts([partial(send_part, part) for part in parts])

    def copy(self, source: str, size: int) -> None:
        """Take the bytes of another object of the bucket, without moving them through this process."""

        def copy_part(start: int, number: int) -> None:
            settings: dict[str, Any] = {"CopySource": {"Bucket": self._s3.bucket, "Key": source}}
            if size > _COPIED_PART_BYTES:  # S3 takes no range of a small object.
                settings["CopySourceRange"] = f"bytes={start}-{min(start + _COPIED_PART_BYTES, size) - 1}"
            self._tags[number] = self._call("upload_part_copy", PartNumber=number, **settings)["CopyPartResult"]["ETag"]

        self._add_parts([partial(copy_part, start) for start in range(0, max(size, 1), _COPIED_PART_BYTES)])

    def complete(self) -> bool:
        from botocore.exceptions import ClientError

        parts = [{"PartNumber": number, "ETag": tag} for number, tag in sorted(self._tags.items())]
        condition = {"IfNoneMatch": "*"} if self._s3.has_conditions and not self._replace else {}
        with _naming(self._name):
            try:
                self._call("complete_multipart_upload", MultipartUpload={"Parts": parts}, **condition)
            except ClientError as error:
                status = error.response["ResponseMetadata"]["HTTPStatusCode"]
                # A request whose reply was lost is sent again, and may then be refused because of its own success.
                if status in (404, 409, 412) and self._is_completed():
                    return True
                if status in (409, 412):
                    return False
                raise
        return True

    def abort(self) -> None:
        with _naming(self._name):
            _abort(self._s3, self._key, self._id, min(self._seconds, 10))

    def _is_completed(self) -> bool:
        from botocore.exceptions import ClientError

        try:
            found = self._s3.call("head_object", self._seconds, _TRIES, Key=self._key)
        except ClientError:
            return False
        return self._token in found["Metadata"].values()

    def _add_parts(self, senders: list[Callable[[int], None]]) -> None:
        numbered = enumerate(senders, len(self._tags) + 1)
        with _naming(self._name):
            run_tasks([Task(0, partial(send, number), waits=True) for number, send in numbered], self._options)

    def _call(self, operation: str, **arguments: Any) -> Any:
        return self._s3.call(operation, self._seconds, _TRIES, Key=self._key, UploadId=self._id, **arguments)


def abort_uploads(s3: S3Configuration, prefix: str, is_ours: Callable[[str], object], seconds: float) -> None:
    """Free the parts that killed uploads have left, which S3 would keep and charge for. `is_ours` gets each name."""
    request = {"Prefix": prefix}
    uploads: list[dict[str, str]] = []
    with _naming(prefix):
        while True:  # A page has at most 1,000 uploads.
            page = s3.call("list_multipart_uploads", seconds, 2, **request)
            uploads += page.get("Uploads", [])
            if not (page.get("IsTruncated") and page.get("NextKeyMarker")):
                break
            request |= {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page.get("NextUploadIdMarker", "")}
        for upload in uploads:
            if is_ours(upload["Key"].removeprefix(prefix)):
                _abort(s3, upload["Key"], upload["UploadId"], seconds)


def _abort(s3: S3Configuration, key: str, upload_id: str, seconds: float) -> None:
    """An upload that is gone already, as one is after a conflict, must not keep the others from being freed."""
    from botocore.exceptions import ClientError

    try:
        s3.call("abort_multipart_upload", seconds, 2, Key=key, UploadId=upload_id)
    except ClientError as error:
        if error.response["Error"].get("Code") != "NoSuchUpload":
            raise


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (BotoCoreError, ClientError) as error:
        if isinstance(error, ClientError) and error.response["Error"].get("Code") == "NoSuchUpload":
            raise CheckpointExistsError(f"The upload of {shown(name)} was cancelled, as by another export.") from error
        raise StorageError(f"Could not write {shown(name)}: {shown(scrubbed(str(error)))}") from error
