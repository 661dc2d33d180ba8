"""The files of one commit of a model on the Hugging Face Hub.

huggingface_hub supplies the endpoint, the token, the commit and the cache. A file that is in the cache is read from
there, and any other by ranges, as from any web server. So nothing is added to the cache.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin

from treeckpt.errors import CheckpointError, CheckpointNotFoundError, shown, warn
from treeckpt.options import Options
from treeckpt.storage.base import (
    REQUEST_SECONDS,
    AccessDeniedError,
    FileStatus,
    MissingFileError,
    Storage,
    StorageError,
)
from treeckpt.storage.local import LocalStorage
from treeckpt.storage.requests import (
    PASSING_STATUSES,
    PassingError,
    RequestError,
    answered,
    basic_authorization,
    headers_for,
    request,
    retrying,
    seconds_to_wait,
)
from treeckpt.storage.urls import scrubbed, without_credentials
from treeckpt.storage.web import WebStorage
from treeckpt.storage.web_file import WebFile

Token = str | bool | None
"""As huggingface_hub takes it: `None` for the one that is logged in, if any, and `False` for none."""

_AFTER_ID = r"(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(/.*)?"
_URL = re.compile(rf"hf://([\w.-]+/[\w.-]+){_AFTER_ID}", re.ASCII | re.IGNORECASE)
_URL_WITHOUT_OWNER = re.compile(rf"hf://([\w.-]+){_AFTER_ID}", re.ASCII | re.IGNORECASE)
_LOG_IN = "If it is private or gated, get access to it, and log in with `hf auth login` or set HF_TOKEN."
_INSTALL = "Install it with: pip install 'treeckpt[hub]'"
_OLDEST_RELEASE = (2, 8)
_RELIABLE_FILES = 1000  # The Hub may cut a longer list of files short in a model's description, without saying so.


class Commit(NamedTuple):
    """A commit's hash and files. Unless `is_whole`, the commit's list is unknown, and these are the cached files."""

    hash: str
    names: frozenset[str]
    is_whole: bool


@dataclass(frozen=True)
class _HubVersion:
    """A file's version, which is equal on ranks with and without the file in their cache.

    `served` is the server's own version, unless the cache answered. It shows a mirror that changes a commit's files.
    """

    commit: str
    size: int
    served: Hashable = field(compare=False)


@dataclass
class _Repository:
    """What the storages of one opening share. The commit is looked up on first use, and then stays."""

    id: str
    revision: str | None
    commit: Commit | None = None


class HubStorage(WebStorage):
    """The files at `hf://owner/name[@revision][/subfolder]`."""

    can_list = True

    def __init__(self, path: str, options: Options, token: Token = None, *, has_owner: bool = True) -> None:
        url = (_URL if has_owner else _URL_WITHOUT_OWNER).fullmatch(path)
        parts = [part for part in (url[3] or "").split("/") if part] if url else []
        if not url or {".", ".."} & set(parts) or "?" in path or not path.isprintable():
            raise CheckpointError(
                f"{shown(without_credentials(path))} is not of the form hf://owner/name[@revision][/subfolder]."
            )
        if url[1].startswith(("datasets/", "spaces/", "buckets/")):
            raise CheckpointError(f"{path} is no model, and hf:// is for models. Pass the https:// URL of its file.")
        self._server = f"hf://{url[1]}@{url[2]}" if url[2] else f"hf://{url[1]}"
        Storage.__init__(self, "/".join([self._server, *parts]), options)
        self.deadline = min(options.timeout, REQUEST_SECONDS)
        self._repository = _Repository(url[1], url[2] and unquote(url[2]))
        self._token, self._query, self._files = token, "", {}
        self._headers = _headers(token)

    @classmethod
    def of(
        cls,
        repository: str,
        options: Options,
        *,
        revision: str | None = None,
        subfolder: str | None = None,
        token: Token = None,
    ) -> HubStorage:
        """The storage for the arguments of `from_pretrained`.

        The oldest models, such as gpt2, are also known without their owner. The Hub redirects such an id, and the cache
        keeps its files under it.
        """
        at = f"@{quote(revision, safe='')}" if revision else ""
        return cls(f"hf://{repository}{at}/{subfolder or ''}", options, token, has_owner="/" in repository)

    def pinned(self) -> Commit:
        repository = self._repository
        if repository.commit is None:
            repository.commit = _look_up(repository, self._server, self._token, self.deadline)
        return repository.commit

    def pin(self, state: Any) -> None:
        self._repository.commit = state

    def absence_advice(self) -> str:
        if self.pinned().is_whole:
            return ""
        return (
            " Only Hugging Face's cache was searched, since the Hub is out of reach or HF_HUB_OFFLINE is set. "
            f"`hf download {self._repository.id}` fills the cache."
        )

    def stat(self, key: str) -> FileStatus | None:
        commit, name = self.pinned(), self._in_repository(self.name(key))
        if name not in commit.names:
            return FileStatus("folder") if not name or self.list(key) else None
        cached = self._cached(name)
        try:
            status = cached.stat("") if cached else super().stat(key)
        except AccessDeniedError as error:
            raise StorageError(f"{error} {_LOG_IN}") from None
        if status is None:
            raise StorageError(f"Could not read {shown(self.name(key))}: the Hub lists the file, and does not send it.")
        return status._replace(version=_HubVersion(commit.hash, status.size, None if cached else status.version))

    def exists(self, key: str) -> bool:
        return self._in_repository(self.name(key)) in self.pinned().names

    def list(self, folder: str = "", *, deep: bool = False) -> Sequence[str]:
        prefix = f"{self._in_repository(self.name(folder))}/".lstrip("/")
        names = [name.removeprefix(prefix) for name in self.pinned().names if name.startswith(prefix)]
        return sorted(names if deep else {name.partition("/")[0] for name in names})

    def _read_into(self, key: str, buffers: Sequence[memoryview], start: int, version: Hashable) -> int:
        if not self.exists(key):
            raise MissingFileError(f"{shown(self.name(key))} is missing.")
        cached = self._cached(self._in_repository(self.name(key)))
        if cached is None:
            served = version.served if isinstance(version, _HubVersion) else None
            return self._file(key).read_into(buffers, start, served)
        status = cached.stat("")
        if status is None or version not in (None, _HubVersion(self.pinned().hash, status.size, None)):
            raise MissingFileError(f"{shown(self.name(key))} has changed in Hugging Face's cache.")
        position = start
        with cached.opened("", status.version) as read_into:
            for buffer in buffers:
                part = buffer[: max(status.size - position, 0)]
                if not read_into(part, position):
                    break
                position += len(part)
        return position - start

    def _file(self, key: str) -> WebFile:
        if _library().is_offline_mode():
            raise _not_cached(shown(self.name(key)), self._repository)
        return super()._file(key)

    def _url(self, name: str) -> str:
        return str(_library().hf_hub_url(self._repository.id, self._in_repository(name), revision=self.pinned().hash))

    def _in_repository(self, path: str) -> str:
        return path.removeprefix(self._server).lstrip("/")

    def _cached(self, name: str) -> LocalStorage | None:
        path = f"{_snapshot(self._repository.id, self.pinned().hash)}/{name}"
        return LocalStorage(path, self.options) if os.path.isfile(path) else None


def _library() -> Any:
    try:
        import huggingface_hub.file_download  # This also loads `constants`, `errors` and `utils`.
    except ImportError as error:
        raise CheckpointError(f"hf:// needs huggingface_hub. {_INSTALL}") from error
    installed = huggingface_hub.__version__
    if tuple(map(int, re.findall(r"\d+", installed)[:2])) < _OLDEST_RELEASE:
        oldest = ".".join(map(str, _OLDEST_RELEASE))
        raise CheckpointError(
            f"hf:// needs huggingface_hub {oldest} or newer, and {installed} is installed. {_INSTALL}"
        )
    return huggingface_hub


def _not_cached(path: str, repository: _Repository) -> StorageError:
    return StorageError(
        f"Could not read {path}: it is not in Hugging Face's cache, and HF_HUB_OFFLINE is set. "
        f"`hf download {repository.id}` fills the cache."
    )


def _headers(token: Token) -> dict[str, str]:
    hub = _library()
    try:
        headers: dict[str, str] = hub.utils.build_hf_headers(token=token, library_name="treeckpt")
    except hub.errors.LocalTokenNotFoundError as error:
        raise CheckpointError(str(error)) from error
    if not all(value.isascii() and value.isprintable() for value in headers.values()):
        raise CheckpointError("The Hugging Face token holds a line break, or another character that no token has.")
    if authorization := basic_authorization(hub.constants.ENDPOINT):
        headers["authorization"] = authorization
    return headers


def _snapshot(repository: str, commit: str) -> str:
    """The folder in which the cache keeps the files of a commit."""
    hub = _library()
    folder = hub.file_download.repo_folder_name(repo_id=repository, repo_type="model")
    return f"{os.path.expanduser(hub.constants.HF_HUB_CACHE)}/{folder}/snapshots/{commit}"


def _look_up(repository: _Repository, path: str, token: Token, seconds: float) -> Commit:
    """Ask the Hub for the commit. If it is out of reach, take the one in the cache, as huggingface_hub does.

    `resolve_revision` would move the cache's branch to a commit whose files are not there, and break offline use.
    """
    hub = _library()
    cached = _cached_commit(repository)
    if hub.is_offline_mode():
        if cached is None:
            raise _not_cached(path, repository)
        return cached

    def ask() -> Commit | CheckpointError:
        """A refusal is returned, so that it is not chained to an error that holds the request."""
        try:
            timeout = min(seconds, hub.constants.HF_HUB_ETAG_TIMEOUT)
            info = hub.HfApi().model_info(repository.id, revision=repository.revision, token=token, timeout=timeout)
        except hub.errors.GatedRepoError:
            return StorageError(f"Could not read {path}: the Hub denies access to it. {_LOG_IN}")
        except hub.errors.RevisionNotFoundError:
            return CheckpointNotFoundError(f"There is no checkpoint at {path}: the model has no such revision.")
        except (hub.errors.RepositoryNotFoundError, hub.errors.HFValidationError):
            return CheckpointNotFoundError(f"There is no checkpoint at {path}: the Hub shows no such model. {_LOG_IN}")
        except hub.errors.HfHubHTTPError as error:
            status = error.response.status_code
            if status in PASSING_STATUSES:
                raise PassingError(f"the Hub answered HTTP {status}", seconds_to_wait(error.response.headers)) from None
            kind = CheckpointNotFoundError if status == 404 else StorageError
            return kind(f"Could not read {path}: the Hub answered HTTP {status}. {_LOG_IN}")
        except Exception as error:  # Its HTTP client's errors, and those of a reply that is not the Hub's.
            # As in huggingface_hub, a model that is in the cache is not kept waiting for further tries.
            failure = RequestError if cached else PassingError
            raise failure(f"the Hub is out of reach ({type(error).__name__}: {scrubbed(str(error))})") from None
        if not re.fullmatch(r"[0-9a-f]{40}", info.sha or ""):
            raise RequestError("the Hub's answer names no commit")
        names = [file.rfilename for file in info.siblings or ()]
        if not 0 < len(names) < _RELIABLE_FILES:
            names = _files_in_tree(repository.id, info.sha, path, _headers(token), seconds)
        return Commit(info.sha, frozenset(name for name in names if ".." not in name.split("/")), True)

    try:
        found = retrying(f"read {path}", ask, seconds)
    except StorageError:
        if cached is None:
            raise
        warn(f"The Hub is out of reach, so {path} is read from Hugging Face's cache, at the commit {cached.hash}.")
        return cached
    if isinstance(found, CheckpointError):
        raise found
    return found


def _files_in_tree(repository: str, commit: str, path: str, headers: Mapping[str, str], seconds: float) -> list[str]:
    """All files of a commit, page by page. `list_repo_tree` would wait for a page without a time limit."""
    first = f"{_library().constants.ENDPOINT}/api/models/{repository}/tree/{commit}?recursive=true"

    def page(url: str) -> tuple[list[str], str | None]:
        """The files on a page, and the URL of the next one."""
        with request("GET", url, headers_for(url, first, headers), seconds) as (last_url, reply):
            if reply.status != 200:
                raise RequestError(answered(reply))
            body, link = reply.read(), re.search(r'<([^>]*)>;\s*rel="?next', reply.headers.get("Link", ""))
        try:
            files = [entry["path"] for entry in json.loads(body) if entry["type"] == "file"]
            return files, urljoin(last_url, link[1]) if link else None
        except (ValueError, TypeError, KeyError):
            raise RequestError("the Hub's answer is no list of files") from None

    names: list[str] = []
    following: str | None = first
    while following is not None:
        files, following = retrying(f"list {path}", partial(page, following), seconds)
        names += files
    return names


def _cached_commit(repository: _Repository) -> Commit | None:
    """The commit in the cache. Its full list of files keeps a partial download from opening as another checkpoint."""
    hub = _library()
    try:
        commit = hub.HfApi().resolve_revision(repository.id, revision=repository.revision, local_files_only=True)
    except (hub.errors.RevisionResolutionError, ValueError, OSError):
        return None
    names = LocalStorage(_snapshot(repository.id, commit.resolved), Options()).list(deep=True)
    if not names:
        return None
    with contextlib.suppress(hub.errors.CachedRepoTreeNotFoundError):  # A download of single files leaves no list.
        tree = hub.get_cached_repo_tree(repository.id, revision=commit.resolved)
        return Commit(commit.resolved, frozenset(file.path for file in tree), True)
    return Commit(commit.resolved, frozenset(names), False)
