"""A web server on loopback that serves a folder, records its requests and can misbehave. It can also act as the Hub."""

import http.server
import json
import re
import threading
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qsl, unquote


@dataclass
class Reply:
    """With `cut`, the connection is closed after that many bytes of the body."""

    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    cut: int | None = None


@dataclass
class Request:
    path: str
    query: str
    headers: dict
    """With their names in lower case."""
    sent: int = 0

    @property
    def range(self):
        found = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", ""))
        return found and range(int(found[1]), int(found[2]) + 1)


def file_reply(file, wanted=None):
    """What a sound server answers."""
    if not file.is_file():
        return Reply(404, b"<html>No such file.</html>", {"Content-Type": "text/html"})
    size, headers = file.stat().st_size, {"ETag": f'"{file.stat().st_ino}-{file.stat().st_mtime_ns}"'}
    if wanted is None:
        return Reply(200, file.read_bytes(), headers)
    if wanted.start >= size:
        return Reply(416, b"", {"Content-Range": f"bytes */{size}"})
    with file.open("rb") as stream:
        stream.seek(wanted.start)
        body = stream.read(len(wanted))
    headers["Content-Range"] = f"bytes {wanted.start}-{wanted.start + len(body) - 1}/{size}"
    return Reply(206, body, headers)


class WebServer:
    """`fault(request, reply)` may change the reply that a sound server would give, or return another."""

    def __init__(self, folder):
        self.folder, self.seen, self.fault = Path(folder), [], None
        self._server = _Listener(("127.0.0.1", 0), _Handler)
        self._server.owner = self
        self.host = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http://{self.host}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    @property
    def sent(self):
        return sum(request.sent for request in self.seen)

    def file_of(self, request):
        return self.folder / request.path.lstrip("/")

    def answer(self, request):
        return file_reply(self.file_of(request), request.range)


class HubServer(WebServer):
    """The model `owner/model`. `commits` gives the folder of each commit, and `branches` the commit of each name.

    A model's description lists only its first `described` files, and its tree comes in pages of two.
    """

    def __init__(self, folder):
        super().__init__(folder)
        self.commits, self.branches, self.token, self.described = {}, {}, None, None

    def commit(self, folder, branch="main"):
        self.branches[branch] = commit = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = Path(folder)
        return commit

    def answer(self, request):
        asked = re.fullmatch(r"/api/models/owner/model(?:/(?:revision|tree)/(.+))?", request.path)
        wanted = re.fullmatch(r"/owner/model/resolve/([^/]+)/(.+)", request.path)
        if not (asked or wanted) or (self.token and request.headers.get("authorization") != f"Bearer {self.token}"):
            return Reply(401, headers={"X-Error-Code": "RepoNotFound"})
        revision = (asked or wanted)[1] or "main"
        commit = self.branches.get(revision, revision)
        if commit not in self.commits:
            return Reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        folder = self.commits[commit]
        if asked:
            if "/tree/" in request.path:
                return self._tree_page(request, folder)
            files = sorted(filter(Path.is_file, folder.rglob("*")))[: self.described]
            names = [{"rfilename": str(file.relative_to(folder))} for file in files]
            return Reply(200, json.dumps({"id": "owner/model", "sha": commit, "siblings": names}).encode())
        reply = file_reply(folder / wanted[2], request.range)
        reply.headers["X-Repo-Commit"] = commit
        return reply

    def _tree_page(self, request, folder):
        def entry(path):
            kind = "file" if path.is_file() else "directory"
            return {"type": kind, "path": str(path.relative_to(folder)), "size": path.stat().st_size, "oid": "0"}

        query = dict(parse_qsl(request.query.lower()))
        paths, first = sorted(folder.glob("**/*" if query.get("recursive") == "true" else "*")), int(query.get("at", 0))
        following = {"Link": f'<{self.url}{request.path}?recursive=true&at={first + 2}>; rel="next"'}
        body = json.dumps(list(map(entry, paths[first : first + 2]))).encode()
        return Reply(200, body, following if paths[first + 2 :] else {})


class _Listener(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """A client may hang up once it has the bytes that it wants."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_GET(self):
        owner = self.server.owner
        path, _, query = self.path.partition("?")
        request = Request(unquote(path), query, {name.lower(): value for name, value in self.headers.items()})
        reply = owner.answer(request)
        reply = (owner.fault and owner.fault(request, reply)) or reply
        body = b"" if self.command == "HEAD" else reply.body[: reply.cut]
        request.sent = len(body)
        owner.seen.append(request)
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
            if value is not None:
                self.send_header(name, value)
        self.close_connection = reply.cut is not None or None in reply.headers.values()
        if None in reply.headers.values():
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    do_HEAD = do_GET
