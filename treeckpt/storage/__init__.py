"""Reads and writes the bytes at a path, whatever format they are in."""

import os
import re
from collections.abc import Callable

from treeckpt.errors import CheckpointError, SettingError, shown
from treeckpt.options import Options
from treeckpt.storage.base import AccessDeniedError, FileStatus, MissingFileError, PathLike, Storage, StorageError
from treeckpt.storage.local import LocalStorage, accessing, fsync
from treeckpt.storage.object_store import ObjectStorage
from treeckpt.storage.urls import path_to_show

__all__ = [
    "AccessDeniedError",
    "FileStatus",
    "MissingFileError",
    "PathLike",
    "Storage",
    "StorageError",
    "accessing",
    "fsync",
    "path_to_show",
    "storage_at",
]


def _web(url: str, options: Options) -> Storage:
    from treeckpt.storage.web import WebStorage  # The HTTP client would add to the start of every command.

    return WebStorage(url, options)


def _hub(url: str, options: Options) -> Storage:
    from treeckpt.storage.hub import HubStorage

    return HubStorage(url, options)


_BY_SCHEME: dict[str, Callable[[str, Options], Storage]] = {
    "s3": ObjectStorage,
    "gs": ObjectStorage,
    "http": _web,
    "https": _web,
    "hf": _hub,
}


def storage_at(path: PathLike, options: Options) -> Storage:
    """The storage that serves a local path or a URL. A `Storage` is a path too, which keeps its credentials."""
    if isinstance(path, Storage):
        return path.with_options(options)
    if not isinstance(path, str | bytes | os.PathLike):
        raise SettingError(f"A path is a str or a PathLike, not a {type(path).__name__}. Check the arguments' order.")
    text = os.fsdecode(path)
    url = re.match(r"\s*([A-Za-z][A-Za-z0-9+]*):(//?)", text)
    is_ours = url is not None and url[1].lower() in _BY_SCHEME
    name = path_to_show(text)
    if not text or "\0" in text:
        raise CheckpointError("The path is empty." if not text else f"The path {name!r} holds a null character.")
    if url and is_ours and url[2] == "/":
        raise CheckpointError(f"{shown(name)} has lost a slash, as a URL does in pathlib.Path. Pass the URL as a str.")
    if url is None or url[2] == "/":
        return LocalStorage(text, options)
    if not is_ours:
        raise CheckpointError(f"{shown(name)} is a URL, and treeckpt reads only http(s)://, hf://, s3:// and gs://.")
    return _BY_SCHEME[url[1].lower()](text.lstrip(), options)
