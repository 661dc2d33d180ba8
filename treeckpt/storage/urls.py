"""Keeps the credentials of a URL, which are its user, password and query, out of everything that is shown."""

import contextlib
import contextvars
import logging
import os
import re
from collections.abc import Iterator

_URL_IN_TEXT = re.compile(r"https?://[^\s'\"]+", re.IGNORECASE)
_SERVER = re.compile(r"([^:@]*|\[[^@]*\])(:\d+)?")
_is_requesting = contextvars.ContextVar("is_requesting", default=False)


def without_credentials(url: str) -> str:
    """A URL as messages show it, even if its password holds a character that should have been escaped.

    >>> without_credentials("https://ada:se/cret@example.org/model.pt?signature=1")
    'https://example.org/model.pt'
    >>> without_credentials("hf://owner/name@main")
    'hf://owner/name@main'
    """
    scheme, rest = re.split(r"(?<=:/)(?!/)|(?<=://)", url, maxsplit=1)
    server = re.split(r"[/?#]", rest)[0]
    if "@" in rest and not _SERVER.fullmatch(server):
        # An `@` after a `?` may be in the query, or the `?` may be in the password.
        before, _, after = rest.rpartition("@")
        rest = "..." if "?" in before else after
    return scheme + re.split(r"[?#]", rest)[0]


def path_to_show(path: str | os.PathLike[str]) -> str:
    """A local path as it is, or a URL without its credentials."""
    text = os.fspath(path)
    return without_credentials(text) if re.match(r"(?i)\s*([a-z][a-z0-9+]*://|(https?|hf|s3|gs):/)", text) else text


def scrubbed(text: str) -> str:
    """Another library's message, without the credentials of the URLs in it."""
    return _URL_IN_TEXT.sub(lambda url: without_credentials(url[0]), text)


@contextlib.contextmanager
def unlogged() -> Iterator[None]:
    """Drop what urllib3 logs on this thread, since it gives the query of each request."""
    for name in ("urllib3.connectionpool", "urllib3.connection"):
        logging.getLogger(name).addFilter(_is_someone_elses)
    token = _is_requesting.set(True)
    try:
        yield
    finally:
        _is_requesting.reset(token)


def _is_someone_elses(record: logging.LogRecord) -> bool:
    return not _is_requesting.get()
