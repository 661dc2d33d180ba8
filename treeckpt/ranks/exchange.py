"""The ranks of one call: they meet, agree in rounds, and fail together.

Everything goes through the process group's Store and never through its collectives, so it works alike on every
backend, and beside training on another thread.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import secrets
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

import torch.distributed as dist

from treeckpt.errors import CheckpointError, RankError, listed
from treeckpt.options import MiB, Options
from treeckpt.ranks.connection import Connection
from treeckpt.tree.bits import digest
from treeckpt.workers import polls

Message = TypeVar("Message")
Decision = TypeVar("Decision")


class Exchange:
    """Carries the messages of one call between its ranks. This base class is that of a single process."""

    rank = 0
    size = 1

    def agree(self, message: Message, decide: Callable[[list[Message]], Decision]) -> Decision:
        """Give rank 0 every rank's message, and every rank what it decides.

        A `CheckpointError` from `decide` is raised on every rank as it is.
        """
        return decide([message])

    def check(self, *, at_once: bool = False) -> None:
        """Raise if another rank has failed. Without `at_once`, it is cheap enough to call between any two tasks."""

    def seal(self) -> None:
        """In the last round's `decide`, before a step that cannot be undone: raise if a rank has called the call off.

        Once this has returned, no rank can.
        """

    def call_off(self, error: BaseException) -> bool:
        """Tell the other ranks of a failure, and return whether the call is certain never to be sealed."""
        return True

    def afterwards(self, work: Callable[[], None]) -> None:
        """Once the call is sealed and decided, run `work` on rank 0.

        The others hear of its failure. If it outlasts the timeout, they return without an error.
        """
        work()

    def mailbox(self) -> tuple[Connection, str]:
        """For messages from one rank to another: the store, and a prefix for keys that only this call uses."""
        raise RankError("A process that acts alone has no other rank to ask.")

    @cached_property
    def resources(self) -> contextlib.ExitStack:
        """Holds what must stay open for the other ranks until this rank's part in the call has ended."""
        return contextlib.ExitStack()


def _has_default_group() -> bool:
    return dist.is_available() and dist.is_initialized()


_inherited: weakref.WeakSet[Any] = weakref.WeakSet()
os.register_at_fork(after_in_child=lambda: _inherited.update([dist.group.WORLD] if _has_default_group() else []))


def group_of(options: Options) -> dist.ProcessGroup | None:
    """The group that acts together, or `None` where this process acts alone."""
    if options.solo or (options.group is None and not _has_default_group()):
        return None
    group = dist.group.WORLD if options.group is None else options.group
    if _has_default_group() and dist.group.WORLD in _inherited:
        raise RankError("A forked child is no rank of its parent's process group. Pass Options(solo=True).")
    if not isinstance(group, dist.ProcessGroup):
        raise RankError(f"Rank {dist.get_rank()} is not in Options.group, so it must not make this call.")
    return group


def rank_in(options: Options) -> int:
    group = None if _has_default_group() and dist.group.WORLD in _inherited else group_of(options)
    return 0 if group is None else group.rank()


class CommonMessage(NamedTuple):
    """The digest of a part that many ranks have in common, that part if this rank sends it, and the rank's own part."""

    version: str
    common: bytes | None
    own: Any


def agree_on_common(
    exchange: Exchange,
    common: bytes,
    own: Message,
    decide: Callable[[list[tuple[bytes, Message]]], Decision],
    *,
    is_sender: bool = False,
) -> Decision:
    """Like `Exchange.agree`, with a large part that many ranks have in common. One rank sends each version of it.

    Rank 0 and each rank that `is_sender` send theirs at once. Any further version takes a second round.
    """
    heard: list[CommonMessage] = []
    versions: dict[str, bytes] = {}

    def settle(sent: list[bytes | None]) -> Decision:
        versions.update((heard[rank].version, data) for rank, data in enumerate(sent) if data is not None)
        return decide([(versions[message.version], message.own) for message in heard])

    def settle_or_ask(messages: list[CommonMessage]) -> tuple[set[int], Any]:
        heard.extend(messages)
        versions.update((version, data) for version, data, _ in messages if data is not None)
        lacking = {version: rank for rank, (version, _, _) in enumerate(messages) if version not in versions}
        return (set(lacking.values()), None) if lacking else (set(), settle([]))

    unasked = common if is_sender or exchange.rank == 0 else None
    asked, decision = exchange.agree(CommonMessage(digest(common), unasked, own), settle_or_ask)
    if asked:
        return exchange.agree(common if exchange.rank in asked else None, settle)
    return cast(Decision, decision)


def same_everywhere(values: list[Message], what: str) -> Message:
    """The value that all ranks gave."""
    for rank, value in enumerate(values):
        if value != values[0]:
            raise RankError(f"The ranks disagree on {what}: rank 0 has {values[0]!r}, and rank {rank} has {value!r}.")
    return values[0]


_Ticket = tuple[str, list[str | None]]
_PART_BYTES = 4 * MiB  # A TCPStore drops the connection on a value over 8 MiB.
_GRACE_SECONDS = 3.0
_CHECK_SECONDS = 0.25
_SEALED = b"sealed"


@contextlib.contextmanager
def open_exchange(options: Options, channel: str, subject: str | None = None) -> Iterator[Exchange]:
    """Meet the other ranks. An exception in the block on any rank becomes an exception on all.

    Calls on different channels may overlap. On one channel, every rank makes one call at a time.
    Calls that must never meet another rank's earlier call, such as two saves to one path, give a `subject`.
    """
    group = group_of(options)
    if group is None or group.size() == 1:
        with (alone := Exchange()).resources:
            yield alone
        return
    exchange = _StoreExchange(group, channel, options.timeout)
    exchange.join(subject)
    try:
        with exchange.resources:
            yield exchange
    except BaseException as error:
        exchange.call_off(error)
        with contextlib.suppress(RankError):
            exchange.leave(failed=True)
        raise
    with contextlib.suppress(RankError):  # The work is done, whatever becomes of the farewell.
        exchange.leave(failed=False)


@dataclass
class _Channel:
    """What a rank keeps from one call on a channel to the next."""

    store: Connection
    last_call: bytes = b""
    missed: list[str | None] = field(default_factory=list)
    """The subjects of this rank's calls since the last one that all ranks came to."""


_channels: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, _Channel]] = weakref.WeakKeyDictionary()


class _StoreExchange(Exchange):
    """Rank 0 names each call afresh, so keys left by a failed call or a restarted job are never taken as new.

    One key of the call holds its verdict: the first error that a rank posts, or else rank 0's seal. Both are written
    only if the key is empty, so every rank reads the same. Rank 0 alone may add an error to its seal.
    """

    def __init__(self, group: dist.ProcessGroup, channel: str, timeout: float) -> None:
        self.rank, self.size = group.rank(), group.size()
        channels = _channels.setdefault(group, {})
        if channel not in channels:
            channels[channel] = _Channel(Connection(group.get_group_store(), f"treeckpt/{channel}"))
        self._connection, self._store = channels[channel], channels[channel].store
        self._channel, self._timeout = channel, timeout
        self._call, self._round, self._checked = "", 0, time.monotonic()
        self._replies: list[str] = []
        self._is_sealed = self._is_called_off = False
        self._store.begin_call(timeout)

    def join(self, subject: str | None) -> None:
        self._connection.missed.append(subject)
        ticket = secrets.token_hex(8), self._connection.missed
        (self._follow if self.rank else self._lead)(ticket)
        self._connection.missed = []

    def _lead(self, ticket: _Ticket) -> None:
        """Answer with the tickets of the ranks that came, so that a stale answer is told from a new one."""
        while True:
            self._call, self._replies = secrets.token_hex(8), []
            self._store.set("call", self._call)
            failure = None
            try:
                self._wait(self._inbox())
            except RankError as error:
                failure = error
            came = [key for key in self._inbox() if failure is None or self._store.check([key])]
            tickets = dict([ticket, *self._get(came)])
            late = [] if failure else _late(tickets)
            if late:  # They are turned away, and the others wait on for their next call.
                failure = RankError(f"This rank came to a {self._channel} after the others had given up on it.")
            self._reply((list(tickets), late, failure))
            if failure is None:
                return
            self.leave(failed=True, ranks=len(came))
            if not late or ticket[0] in late:
                raise failure

    def _follow(self, ticket: _Ticket) -> None:
        for _ in polls(self._timeout):
            # In this order, a rank that was let into one call never enters the next one with the same ticket.
            call = self._store.get("call") if self._store.check(["call"]) else b""
            if self._call and self._store.check([self._key("reply")]):
                ((tickets, late, failure),) = self._get([self._key("reply")])
                if ticket[0] in tickets:
                    if failure is None:
                        self._store.delete_key(self._key(self.rank))
                        return
                    self.leave(failed=True)
                    if not late or ticket[0] in late:
                        raise failure
                self._call = ""
            if call != self._connection.last_call:
                self._connection.last_call, self._call = call, call.decode()
                self._set(self._key(self.rank), ticket)
        failure = self._timed_out()
        if self._call:
            self.post(failure)
            self.leave(failed=True)
        raise failure

    def agree(self, message: Message, decide: Callable[[list[Message]], Decision]) -> Decision:
        self._round += 1
        decision: Decision
        if self.rank:
            sent = self._set(self._key(self.rank), message)
            self._wait([self._key("reply")])
            (decision,) = self._get([self._key("reply")])
            with contextlib.suppress(RankError):  # The decision stands, whatever becomes of the store.
                for key in sent:  # Rank 0 would have to delete every rank's, one request after the other.
                    self._store.delete_key(key)
            return decision
        self._wait(self._inbox())
        messages = [message, *self._get(self._inbox())]
        try:
            decision = decide(messages)
        except CheckpointError as error:
            with contextlib.suppress(RankError):
                self.post(error)
            raise
        try:
            self._reply(decision)
        except RankError:
            if not self._is_sealed:  # What was done after the seal stands, whatever becomes of the store.
                raise
        return decision

    def check(self, *, at_once: bool = False) -> None:
        if at_once or time.monotonic() - self._checked > _CHECK_SECONDS:
            self._checked = time.monotonic()
            if (posted := self._posted()) is not None:
                raise posted

    def seal(self) -> None:
        verdict = self._store.compare_set(self._verdict_key(), b"", _SEALED)
        if (posted := self._error_in(verdict)) is not None:
            raise posted

    def call_off(self, error: BaseException) -> bool:
        with contextlib.suppress(RankError):
            self.post(RankError(f"Rank {self.rank} failed: {type(error).__name__}: {error}"))
        return self._is_called_off

    def afterwards(self, work: Callable[[], None]) -> None:
        self._round += 1
        if self.rank == 0:
            work()
            with contextlib.suppress(RankError):
                self._reply(None)
            return
        posted = None
        with contextlib.suppress(RankError):
            for _ in polls(self._timeout):
                if self._store.check([self._key("reply")]) or (posted := self._posted()) is not None:
                    break
        if posted is not None:
            raise posted

    def mailbox(self) -> tuple[Connection, str]:
        return self._store, f"{self._call}/mail"

    def post(self, error: CheckpointError) -> None:
        """Make an error the one that the other ranks raise, unless the call has its verdict already."""
        brief = pickle.dumps(type(error)(str(error)[:MiB]))
        self._error_in(self._store.compare_set(self._verdict_key(), b"", brief))
        if self._is_sealed and self.rank == 0:
            self._store.compare_set(self._verdict_key(), _SEALED, _SEALED + brief)

    def leave(self, *, failed: bool, ranks: int | None = None) -> None:
        """Rank 0 leaves last, because the store may live in its process."""
        left = f"{self._call}/left"
        if self.rank:
            self._store.add(left, 1)
            return
        for _ in polls(min(self._timeout, _GRACE_SECONDS) if failed else self._timeout):
            if self._store.add(left, 0) >= (self.size - 1 if ranks is None else ranks):
                if not failed:
                    for key in [left, *self._replies, *([self._verdict_key()] if self._is_sealed else [])]:
                        self._store.delete_key(key)
                return

    def _wait(self, keys: list[str]) -> None:
        was_sealed = self._is_sealed
        for _ in polls(self._timeout):
            # In this order, a round that ended before an error was posted ends on every rank.
            posted = self._posted()
            if self._store.check(keys):
                return
            if posted is not None:
                raise posted
            if self._is_sealed != was_sealed:
                break
        else:
            self.post(failure := self._timed_out())
            if self._is_sealed == was_sealed:
                raise failure
        self._wait(keys)  # What rank 0 does after its seal gets a timeout of its own.

    def _posted(self) -> CheckpointError | None:
        key = self._verdict_key()
        return self._error_in(self._store.get(key)) if self._store.check([key]) else None

    def _error_in(self, verdict: bytes) -> CheckpointError | None:
        """Take note of the call's verdict, and return the error that it holds."""
        self._is_sealed = verdict.startswith(_SEALED)
        self._is_called_off = not self._is_sealed
        return None if verdict == _SEALED else pickle.loads(verdict.removeprefix(_SEALED))

    def _verdict_key(self) -> str:
        return f"{self._call}/verdict"

    def _timed_out(self) -> RankError:
        absent = [str(rank) for rank, key in enumerate(self._inbox(), 1) if not self._store.check([key])]
        if not self._call or not absent:
            absent = ["0"]
        who = f"{'rank' if len(absent) == 1 else 'ranks'} {listed(absent, 32)}"
        if self._round:
            advice = "It has died or is stuck, or needs more time than Options.timeout allows."
        else:
            advice = "Every rank must make this call; Options(solo=True) lets one act alone."
        return RankError(f"{self._channel} waited {self._timeout:g} s for {who}. {advice}")

    def _key(self, name: object) -> str:
        return f"{self._call}/{self._round}/{name}"

    def _inbox(self) -> list[str]:
        return [self._key(rank) for rank in range(1, self.size)]

    def _reply(self, value: Any) -> None:
        self._replies += self._set(self._key("reply"), value)

    def _set(self, key: str, value: Any) -> list[str]:
        """Store a value of any size. Its own key comes last, and holds the count of parts and the first one."""
        data = zlib.compress(pickle.dumps(value), 1)
        parts = [data[start : start + _PART_BYTES] for start in range(0, len(data), _PART_BYTES)]
        keyed = {f"{key}/{number}": part for number, part in enumerate(parts) if number}
        keyed[key] = len(parts).to_bytes(4) + parts[0]
        for name, part in keyed.items():
            self._store.set(name, part)
        return list(keyed)

    def _get(self, keys: list[str]) -> Iterator[Any]:
        for key, head in zip(keys, self._store.multi_get(keys) if keys else [], strict=True):
            rest = (self._store.get(f"{key}/{number}") for number in range(1, int.from_bytes(head[:4])))
            yield pickle.loads(zlib.decompress(b"".join([head[4:], *rest])))


def _late(tickets: dict[str, list[str | None]]) -> list[str]:
    """The tickets for a call that another rank has made before. A rank that skipped a call has another subject."""
    longest = max(tickets.values(), key=len)
    return [name for name, calls in tickets.items() if calls[-1] and calls[-1] in longest[len(calls) - 1 : -1]]
