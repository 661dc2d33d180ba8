"""Runs many reads or writes at once, under a bound on their bytes."""

import contextlib
import gc
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from treeckpt.options import MiB, Options
from treeckpt.progress import progress

_IMPORTING_PROCESS = os.getpid()
_MOST_THREADS = 32
_SATURATED = 0.7
_BATCH_BYTES = 4 * MiB
REQUEST_BYTES = 8 * MiB
"""The most that one request reads of a remote file. By default, 16 of them are then in flight."""


class RemoteRange(NamedTuple):
    """Bytes of a remote file, and the buffer that they go to.

    `read(buffers, start)` fills buffers with consecutive bytes in one request. It is equal for ranges of one file.
    """

    read: Callable[[Sequence[memoryview], int], None]
    start: int
    out: memoryview


class Task(NamedTuple):
    """One read or write, and the bytes that it moves.

    Attributes:
        waits: Whether it waits for a server. It then never shares its turn on a thread with other small tasks.
        range: All that it does, if that is to read one range of a remote file. Neighbours then share a request.
    """

    nbytes: int
    run: Callable[[], object]
    waits: bool = False
    range: RemoteRange | None = None


def run_tasks(
    tasks: Iterable[Task],
    options: Options,
    check: Callable[[], None] | None = None,
    *,
    label: str | None = None,
    busy: bool = False,
    cores: int | None = None,
    is_awaited: Callable[[], bool] = lambda: True,
) -> None:
    """Run the tasks, roughly in order, and raise the first failure once no task is running.

    `check` is called between tasks and may raise to stop the rest. The threads are plain ones, because
    an executor takes no work once the main thread has ended, and a background save outlives it.
    With a `label`, such as `"Saving"`, long work in the foreground shows a progress bar.
    `busy` tasks may never wait, as reads from the page cache do not, and more threads than cores then slow them
    down. They get more only while cores are idle. `cores` is how many they can keep busy, if not all: that is 1 for
    tasks that mostly run Python, since threads would only take the interpreter's lock from one another.
    Background work passes `is_awaited`. Until that is true, it leaves half of the cores to training.
    """
    if not (batches := _batched(_joined(tasks))):
        return
    machine = os.cpu_count() or 1
    usable = cores or machine
    queue = iter(batches)
    failures: list[BaseException] = []
    room, hiring = threading.Condition(), threading.Lock()
    inflight = done = 0

    def work() -> None:
        nonlocal inflight, done
        for nbytes, batch in queue:
            with room:
                while inflight and inflight + nbytes > options.max_inflight_bytes:
                    room.wait()
                inflight += nbytes
            try:
                if check is not None and not failures:
                    check()
                for task in batch:
                    if failures:
                        return
                    task.run()
            except BaseException as error:
                failures.append(error)
            finally:
                with room:
                    inflight -= nbytes
                    done += nbytes
                    room.notify_all()
            if busy and time.process_time() - spent < _SATURATED * usable * (time.monotonic() - began):
                hire(len(threads) + 2)
            else:
                hire(at_first)  # Someone may have begun to wait.

    def hire(wanted: int) -> None:
        if not is_awaited():
            wanted = min(wanted, machine // 2)
        with hiring, contextlib.suppress(RuntimeError):  # No more threads are to be had; those there are do the work.
            while len(threads) + 1 < min(wanted, count):
                (thread := threading.Thread(target=work, name="treeckpt-io")).start()
                threads.append(thread)

    total = sum(nbytes for nbytes, _ in batches)
    average = total // len(batches)
    most = min(_MOST_THREADS, 4 * max(machine, 2)) if busy else _MOST_THREADS
    count = min(len(batches), most, options.max_inflight_bytes // max(average, 1))
    at_first = usable if busy else count
    threads: list[threading.Thread] = []
    began, spent = time.monotonic(), time.process_time()

    def lead() -> None:
        hire(at_first)
        work()
        for thread in threads:
            thread.join()

    with progress(label, total, lambda: done, options):
        # An interrupt must not leave threads writing to the caller's tensors. In a forked child, torch hangs on the
        # thread that forked if it waits for the OpenMP threads that were the parent's. A new thread gets new ones.
        if count > 1 or os.getpid() != _IMPORTING_PROCESS:
            uninterrupted(lead, failures.append)
        else:
            work()
    if failures:
        raise failures[0]


def uninterrupted(function: Callable[[], None], notify: Callable[[BaseException], None] = lambda _: None) -> None:
    """Call a function out of the reach of signals. An interrupt is raised once it has ended, or if it has not begun."""
    if threading.current_thread() is not threading.main_thread():
        return function()
    running, errors = threading.Lock(), list[BaseException]()

    def run() -> None:
        with running:
            try:
                if not errors:
                    function()
            except BaseException as error:
                errors.append(error)

    try:
        try:
            (thread := threading.Thread(target=run, name="treeckpt-io")).start()
        except RuntimeError:  # No more threads are to be had.
            run()
        else:
            thread.join()
    except BaseException as error:
        errors.append(error)
        notify(error)
        with running:  # Not `join`, which no longer waits once it has been interrupted.
            raise
    if errors:
        raise errors[0]


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Hold the cycle collector back while many small objects are made. With torch loaded, a pass takes 0.2 s."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def polls(seconds: float) -> Iterator[None]:
    """Yield until the time is up, ever less often. A blocking wait could not watch for errors too."""
    start = time.monotonic()
    yield
    while (waited := time.monotonic() - start) < seconds:
        time.sleep(min(0.0002 + waited / 20, 0.1))
        yield


def _joined(tasks: Iterable[Task]) -> Iterator[Task]:
    """The tasks, with one request for the ranges that follow one another in a file. No byte between them is read."""
    by_file: dict[Callable[[Sequence[memoryview], int], None], list[RemoteRange]] = {}
    for task in tasks:
        if task.range is None:
            yield task
        else:
            by_file.setdefault(task.range.read, []).append(task.range)
    for read, ranges in by_file.items():
        buffers: list[memoryview] = []
        start = stop = 0
        for _, position, out in sorted(ranges, key=lambda one: one.start):
            while out:
                if position != stop or stop - start == REQUEST_BYTES:
                    if buffers:
                        yield Task(stop - start, partial(read, buffers, start), waits=True)
                    buffers, start = [], position
                buffers.append(out[: start + REQUEST_BYTES - position])
                out = out[len(buffers[-1]) :]
                position = stop = position + len(buffers[-1])
        if buffers:
            yield Task(stop - start, partial(read, buffers, start), waits=True)


def _batched(tasks: Iterable[Task]) -> list[tuple[int, list[Task]]]:
    """Group small neighbours, whose hand-over between threads would cost more than their work."""
    batches: list[tuple[int, list[Task]]] = []
    nbytes, batch = 0, list[Task]()
    for task in tasks:
        if batch and (nbytes + task.nbytes > _BATCH_BYTES or task.waits):
            batches.append((nbytes, batch))
            nbytes, batch = 0, []
        nbytes += task.nbytes
        batch.append(task)
    return [*batches, (nbytes, batch)] if batch else batches
