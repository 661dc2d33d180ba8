"""The buffers in which derived arrays read their inputs, under one bound for the whole process."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence

from treeckpt.options import MiB
from treeckpt.tree.bits import Bits, empty_bits

_MOST_BYTES = 64 * MiB


class _BufferPool:
    """Lends the buffers in which derived arrays read their inputs.

    `Options.max_inflight_bytes` counts the bytes of results. An average of five arrays reads five times as much,
    and buffers that many threads allocate and free stay with each of those threads.
    """

    def __init__(self) -> None:
        self._room = threading.Condition()
        self._lent: dict[int, int] = {}
        """The bytes that each thread has."""
        self._waiting = 0
        self._spare: list[Bits] = []

    @contextlib.contextmanager
    def lend(self, sizes: Sequence[int]) -> Iterator[list[Bits]]:
        """Wait until the bytes fit or nothing is lent. A thread that has some already must not wait for itself."""
        thread, total = threading.get_ident(), sum(sizes)
        with self._room:
            self._waiting += 1
            try:
                self._room.wait_for(
                    lambda: thread in self._lent or not self._lent or sum(self._lent.values()) + total <= _MOST_BYTES
                )
            finally:
                self._waiting -= 1
            buffers = [self._take(size) for size in sizes]
            before = self._lent.get(thread)
            self._lent[thread] = (before or 0) + total
        try:
            yield buffers
        finally:
            with self._room:
                self._spare += buffers
                if before is None:
                    del self._lent[thread]
                else:
                    self._lent[thread] = before
                if not self._lent and not self._waiting:
                    self._spare.clear()
                self._room.notify_all()

    @contextlib.contextmanager
    def not_counting(self) -> Iterator[None]:
        """Leave out what this thread has been lent, while it waits for other threads that may need to borrow."""
        thread = threading.get_ident()
        with self._room:
            lent = self._lent.pop(thread, None)
            self._room.notify_all()
        try:
            yield
        finally:
            if lent is not None:
                with self._room:
                    self._lent[thread] = lent

    def _take(self, size: int) -> Bits:
        spare = self._spare.pop() if self._spare else None
        return spare if spare is not None and len(spare) >= size else empty_bits((size,), "uint8")


_pool = _BufferPool()
lend_buffers, buffers_not_counted = _pool.lend, _pool.not_counting
if hasattr(os, "register_at_fork"):  # The child has none of the threads that would give their buffers back.
    os.register_at_fork(after_in_child=lambda: _BufferPool.__init__(_pool))
