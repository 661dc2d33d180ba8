"""Resumable uploads and copies, against a stand-in for those calls of Google Cloud Storage's JSON API."""

import json
import random
import re
import threading

import pytest
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

from treeckpt.storage import StorageError, gcs_uploads, requests, uploads
from treeckpt.storage.gcs import GcsClient

STEP = 256 * 1024


class Bucket:
    """`fault(request)` may give a status. The server then keeps one step of a part, and answers with that status."""

    def __init__(self):
        self.objects, self.sessions, self.fault = {}, {}, lambda request: None

    def __call__(self, environ, start_response):
        request = Request(environ)
        return self.answer(request, request.get_data())(environ, start_response)

    def answer(self, request, data):
        if copy := re.fullmatch(r"/storage/v1/b/bucket/o/(.+)/rewriteTo/b/bucket/o/(.+)", request.path):
            if copy[2] in self.objects:
                return Response(status=412)
            if is_done := "rewriteToken" in request.args:
                self.objects[copy[2]] = self.objects[copy[1]]
            return Response(json.dumps({"done": is_done, "rewriteToken": "more"}))
        if request.method == "GET":
            return Response(json.dumps({"size": str(len(self.objects[request.path.partition("/o/")[2]]))}))
        if request.args.get("uploadType") == "media":
            return self.create(request.args, data)
        if request.method == "POST":
            session = f"/session/{random.random()}"
            self.sessions[session] = request.args, bytearray()
            return Response(headers={"Location": request.host_url + session[1:]})
        if request.method == "DELETE":
            del self.sessions[request.path]
            return Response(status=499)
        settings, received = self.sessions[request.path]
        start, total = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)", request.headers["Content-Range"]).groups()
        if (start and int(start) != len(received)) or (total == "*" and len(data) % STEP):
            return Response(status=400)
        status = self.fault(request)
        received += data[: STEP * (len(data) >= STEP)] if status else data
        if status not in (None, 308):
            return Response(status=status)
        if total != str(len(received)):
            return Response(status=308, headers={"Range": f"bytes=0-{len(received) - 1}"} if received else {})
        return self.create(settings, received)

    def create(self, settings, data):
        if "ifGenerationMatch" in settings and settings["name"] in self.objects:
            return Response(status=412)
        self.objects[settings["name"]] = bytes(data)
        return Response("{}")


@pytest.fixture
def bucket(monkeypatch):
    server = make_server("127.0.0.1", 0, bucket := Bucket())
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("TENSORSTORE_GCS_HTTP_URL", f"http://127.0.0.1:{server.port}")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(GcsClient, "_credentials", None)  # A search for them would ask a metadata server.
    monkeypatch.setattr(uploads, "PART_BYTES", 2 * STEP)
    monkeypatch.setattr(uploads, "_PARTS_OF_ONE_SIZE", 2)
    monkeypatch.setattr(requests, "FIRST_PAUSE_SECONDS", 0)
    yield bucket
    server.shutdown()


def sent(data, replace=False):
    upload = gcs_uploads.GcsUpload(GcsClient("bucket"), "a/b c", "the object", 60, replace=replace)
    stream = uploads.UploadStream(upload, 4 * STEP)
    stream.writelines([data[:5], data[5:]])
    stream.finish()
    return upload


@pytest.mark.parametrize("size", [0, 1, STEP, 2 * STEP, 4 * STEP + 1, 17 * STEP + 5])
@pytest.mark.parametrize("status", [None, 308, 503])
def test_an_object_shows_whole_once_it_is_completed(bucket, size, status):
    data, statuses = random.Random(size).randbytes(size), iter([status, None, None] * 50)
    bucket.fault = lambda request: next(statuses)
    upload = sent(data)
    assert not bucket.objects
    assert upload.complete() and bucket.objects == {"a/b c": data}
    assert GcsClient("bucket").size("a/b c", 60) == size


@pytest.mark.parametrize("size", [1, 3 * STEP])
def test_only_one_of_two_uploads_wins_unless_it_may_replace(bucket, size):
    first, second = sent(b"1" * size), sent(b"2" * size)
    assert (first.complete(), second.complete(), bucket.objects) == (True, False, {"a/b c": b"1" * size})
    assert sent(b"3" * size, replace=True).complete() and bucket.objects == {"a/b c": b"3" * size}


def test_an_aborted_upload_leaves_nothing_and_a_refusal_is_explained(bucket):
    sent(bytes(3 * STEP)).abort()
    assert not bucket.sessions and not bucket.objects
    bucket.fault = lambda request: 403
    with pytest.raises(StorageError, match=r"the object.*HTTP 403.*treeckpt\[gcs\]"):
        sent(bytes(3 * STEP))


def test_a_copy_never_replaces_an_object(bucket):
    bucket.objects = {"a/1": b"1", "a/2": b"2"}
    assert [gcs_uploads.copy(GcsClient("bucket"), key, "a/3", "it", 60) for key in ("a/1", "a/2")] == [True, False]
    assert bucket.objects["a/3"] == b"1"
