"""Sends HTTP requests: through a shared pool of connections, along redirects, and again after a passing fault."""

from __future__ import annotations

import base64
import contextlib
import email.utils
import functools
import http.client
import os
import re
import ssl
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import unquote_to_bytes, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3

from treeckpt.errors import shown
from treeckpt.storage.base import StorageError
from treeckpt.storage.urls import unlogged

T = TypeVar("T")
Reply = Any
"""urllib3's response, whose body has not been read."""

PASSING_STATUSES = (408, 429, *range(500, 600))
TRIES = 6
FIRST_PAUSE_SECONDS = 0.1
_CONNECT_SECONDS = 10.0
_CONNECTIONS = 64
_MOST_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_DRAINED_BYTES = 64 * 1024


class RequestError(Exception):
    """Why a request failed, in words that hold no URL."""


class PassingError(RequestError):
    """A failure that another try may not meet. The server may have said how many seconds to `wait`."""

    def __init__(self, cause: str, wait: float = 0.0) -> None:
        super().__init__(cause)
        self.wait = wait


def retrying(action: str, attempt: Callable[[], T], seconds: float, tries: int = TRIES) -> T:
    """Call `attempt` until it succeeds, or else raise `Could not <action>`. The pauses add up to at most `seconds`.

    The error is raised outside the handlers, so that it is not chained to one that holds a signed URL.
    """
    paused = 0.0
    for tried in range(tries):
        pause = min(FIRST_PAUSE_SECONDS * 2**tried, 8)
        try:
            return attempt()
        except PassingError as error:
            cause, pause = str(error), max(pause, error.wait)
        except RequestError as error:
            cause = str(error)
            break
        except (urllib3.exceptions.NewConnectionError, urllib3.exceptions.ProxyError) as error:
            cause = f"there is no connection to the server or its proxy ({_system_cause(error)})"
            if tried >= tries // 2:  # The name is probably wrong.
                break
        except (urllib3.exceptions.TimeoutError, TimeoutError) as error:
            is_connecting = isinstance(error, urllib3.exceptions.ConnectTimeoutError)
            cause = f"there was no answer in {min(seconds, _CONNECT_SECONDS) if is_connecting else seconds:g} s"
            break
        except urllib3.exceptions.SSLError as error:
            cause = f"the secure connection failed ({_system_cause(error)})"
            if tried:
                break
        except (urllib3.exceptions.HTTPError, http.client.HTTPException, ConnectionError):
            cause = "the server cut its reply short, time after time"
        paused += pause
        if paused > seconds or tried == tries - 1:
            break
        time.sleep(pause)
    raise StorageError(f"Could not {action}: {cause}.")


@contextlib.contextmanager
def request(
    method: str, url: str, headers: Mapping[str, str], seconds: float, body: Any = None
) -> Iterator[tuple[str, Reply]]:
    """The reply, and the URL that gave it. A GET follows redirects. Call this in `retrying`."""
    for _ in range(_MOST_REDIRECTS + 1):
        with _sent(method, url, headers, seconds, body) as reply:
            if reply.status in PASSING_STATUSES:
                raise PassingError(answered(reply), seconds_to_wait(reply.headers))
            if method != "GET" or reply.status not in _REDIRECTS or "Location" not in reply.headers:
                yield url, reply
                return
        try:
            target = urljoin(url, reply.headers["Location"])
            headers = headers_for(target, url, headers)
        except ValueError:
            raise RequestError("the server redirects to a malformed URL") from None
        if urlsplit(target).scheme not in ("http", "https"):
            raise RequestError("the server redirects to a URL that is not HTTP")
        url = target
    raise RequestError(f"the server redirects more than {_MOST_REDIRECTS} times")


def receive(reply: Reply, buffers: Iterable[memoryview]) -> int:
    """Fill buffers from a reply's body, and return how many bytes arrived before it ended or broke off.

    This reads from the standard library's response, since urllib3's own `readinto` copies every byte once more.
    """
    done = 0
    with contextlib.suppress(http.client.HTTPException, ConnectionError, ssl.SSLError):
        for buffer in buffers:
            while buffer:
                if not (count := reply._fp.readinto(buffer)):
                    return done
                done, buffer = done + count, buffer[count:]
        if reply.isclosed():  # All of the body has been read, so the connection can serve another request.
            reply.release_conn()
    return done


def headers_for(target: str, source: str, headers: Mapping[str, str]) -> Mapping[str, str]:
    """The headers for the URL that another one redirects to. Credentials go only to the server that they are for."""
    old, new = urlsplit(source), urlsplit(target)
    is_same = (old.scheme, old.port) == (new.scheme, new.port)
    is_upgrade = (old.scheme, old.port, new.scheme, new.port) == ("http", None, "https", None)
    if old.hostname == new.hostname and (is_same or is_upgrade):
        return headers
    return {name: value for name, value in headers.items() if name.lower() != "authorization"}


def answered(reply: Reply) -> str:
    """A refusal, for a message. Its body and its own words are left out, since servers echo the request in them."""
    return f"the server answered HTTP {reply.status} {shown(http.client.responses.get(reply.status, 'Error'))}"


def seconds_to_wait(headers: Mapping[str, str]) -> float:
    """How long a server that refuses a request asks to be left alone.

    `Retry-After` is a number of seconds or a date. The Hugging Face Hub sends `RateLimit` instead, which says how many
    requests remain, and in how many seconds there are new ones.

    >>> seconds_to_wait({"Retry-After": "3"}), seconds_to_wait({"RateLimit": '"api";r=0;t=55'})
    (3.0, 55.0)
    """
    if used_up := re.search(r";\s*r=0\s*;\s*t=([0-9]+)", headers.get("RateLimit", "")):
        return float(used_up[1])
    retry_after = headers.get("Retry-After", "")
    if retry_after.isdecimal():
        return float(retry_after)
    try:
        return max(email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time(), 0)
    except (ValueError, OverflowError):
        return 0


def basic_authorization(url: str) -> str | None:
    """The header that stands for the user and password of a URL."""
    user, at, _ = urlsplit(url).netloc.rpartition("@")
    pair = user if ":" in user else f"{user}:"
    return f"Basic {base64.b64encode(unquote_to_bytes(pair)).decode()}" if at else None


@contextlib.contextmanager
def _sent(method: str, url: str, headers: Mapping[str, str], seconds: float, body: Any) -> Iterator[Reply]:
    parts = urlsplit(url)
    server = parts.netloc.rpartition("@")[2]
    limits = urllib3.Timeout(connect=min(seconds, _CONNECT_SECONDS), read=seconds)
    settings = {"timeout": limits, "retries": False, "redirect": False, "preload_content": False}
    with unlogged():
        reply = _pool(_proxy(parts.scheme, server), os.getpid()).urlopen(
            method, parts._replace(netloc=server).geturl(), body=body, headers=headers, decode_content=False, **settings
        )
    try:
        yield reply
        if not reply.isclosed() and reply.length_remaining is not None and reply.length_remaining <= _DRAINED_BYTES:
            reply.drain_conn()  # The connection can then serve another request.
    finally:
        reply.close()
        reply.release_conn()


def _proxy(scheme: str, server: str) -> str | None:
    proxy = getproxies().get(scheme)
    return None if not proxy or proxy_bypass(server) else proxy if "://" in proxy else f"http://{proxy}"


@functools.lru_cache(maxsize=8)
def _pool(proxy: str | None, process: int) -> Any:
    """`process` keeps a forked child from using its parent's connections."""
    if proxy is None:
        return urllib3.PoolManager(maxsize=_CONNECTIONS)
    try:
        authorization = basic_authorization(proxy)
        headers = {"Proxy-Authorization": authorization} if authorization else None
        return urllib3.ProxyManager(proxy, proxy_headers=headers, maxsize=_CONNECTIONS)
    except ValueError:
        raise RequestError("the proxy in https_proxy or http_proxy is not of the form http://host:port") from None


def _system_cause(error: BaseException) -> str:
    """What the operating system or OpenSSL said. urllib3's own words may hold the URL."""
    cause: BaseException | None = error
    while cause is not None and not (isinstance(cause, OSError) and cause.strerror):
        cause = cause.__cause__ or cause.__context__
    return type(error).__name__ if cause is None else str(cause.strerror)
