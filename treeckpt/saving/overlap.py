"""The part of a snapshot that `Options(overlap=True)` copies beside training: optimizers' parameters and slots.

Only an optimizer's `step()` is expected to write to those, so it waits for the copy. Any other write would leave a
checkpoint with values from two moments. It shows in the tensors' version counters, and fails the save.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from treeckpt.errors import CheckpointError, listed
from treeckpt.live.arrays import PLAIN_TYPES
from treeckpt.live.dtensor import is_dtensor
from treeckpt.saving.cleanup import start_thread
from treeckpt.saving.description import TreeToSave
from treeckpt.tree.memory import TensorArray


class WatchedTensor(NamedTuple):
    """A tensor that is yet to be copied, and its version counter when the save was called."""

    path: str
    tensor: torch.Tensor
    version: int


def overlappable(tree: TreeToSave) -> tuple[dict[int, TensorArray], list[WatchedTensor]]:
    """The arrays that may be copied later, by `id`, and the tensors whose version counters show a write to them.

    Each array comes as a view of its present memory, which stays the same if a parameter's `.data` is replaced.
    """
    owners: dict[Hashable, list[torch.Tensor]] = {}
    for tensor in tree.stepped:
        local = tensor._local_tensor if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]
        if type(local) in PLAIN_TYPES and local.layout is torch.strided and not local.is_inference():
            owners.setdefault(local.untyped_storage(), []).append(tensor)
    for path in tree.buffers:  # The forward pass may change a buffer that lies in the same memory as a parameter.
        if path in tree.leaves and isinstance(buffer := tree.leaves[path].value, TensorArray):
            owners.pop(buffer.memory(), None)

    arrays: dict[int, TensorArray] = {}
    tensors: dict[int, WatchedTensor] = {}
    for path, (_, array) in tree.leaves.items():
        if not isinstance(array, TensorArray) or not array.pieces:
            continue
        memories = [view.untyped_storage() for _, view in array.pieces]
        if all(memory in owners for memory in memories):
            arrays[id(array)] = detached = array.detached()
            # A DTensor counts its writes apart from its local tensor.
            for tensor in [view for _, view in detached.pieces] + [one for at in memories for one in owners[at]]:
                tensors.setdefault(id(tensor), WatchedTensor(path, tensor, tensor._version))
            for memory in memories:
                owners[memory] = []
    return arrays, list(tensors.values())


class OverlappedCopy:
    """Runs `start` on a thread. `finish` waits for what that has queued on devices.

    `start` is given a function that says whether training has begun to wait for the copy.
    """

    def __init__(
        self, watched: list[WatchedTensor], start: Callable[[Callable[[], bool]], None], finish: Callable[[], None]
    ) -> None:
        self._watched, self._start, self._finish = watched, start, finish
        self._ids = {id(tensor) for _, tensor, _ in watched}
        self._is_queued, self._lock = threading.Event(), threading.Lock()
        self._is_awaited = threading.Event()
        self._failure: BaseException | None = None

    def begin(self) -> None:
        _register_step_hook()
        if not start_thread(self._run, "treeckpt-copy"):
            self._run()
        _latest[:] = [self]

    def is_changed_by(self, optimizer: Optimizer) -> bool:
        if not self._ids:  # It is finished, and every step until the next save comes here.
            return False
        tensors = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        tensors += [slot for slots in optimizer.state.values() if isinstance(slots, dict) for slot in slots.values()]
        return not self._ids.isdisjoint(map(id, tensors))

    def wait_until_queued(self) -> None:
        self._is_queued.wait()
        if self._failure is not None:
            raise self._failure

    def finish(self) -> None:
        """Wait for the copy, and see whether anything has written to the tensors. After this, anything may."""
        self._is_awaited.set()
        self._is_queued.wait()
        with self._lock:
            self._finish()
            changed = dict.fromkeys(path for path, tensor, version in self._watched if tensor._version != version)
            if changed and self._failure is None:
                self._failure = CheckpointError(
                    f"Something other than an optimizer's step() has written to {listed(changed)} since the save was "
                    "called, so the snapshot may be wrong, and nothing was saved. With Options(overlap=True), leave "
                    "parameters and optimizer state alone until the next step(), or else save without overlap."
                )
            self._watched, self._ids = [], set()

    def require_unchanged(self) -> None:
        self.finish()
        self.wait_until_queued()

    def _run(self) -> None:
        try:
            self._start(self._is_awaited.is_set)
        except BaseException as error:
            self._failure = error
        finally:
            self._is_queued.set()


_latest: list[OverlappedCopy] = []
"""The copy of the latest snapshot, if that has one. There is one snapshot at a time."""
os.register_at_fork(after_in_child=_latest.clear)


def finish_overlapped_copy() -> None:
    """Call this before writing to tensors, or to the staging memory, that the latest snapshot may still be copying."""
    for copy in _latest:
        copy.finish()


@functools.cache
def _register_step_hook() -> None:
    """One hook serves all optimizers, also one outside the tree that shares its parameters.

    It stays for good, since torch fails if a hook is removed while another thread is in a step.
    """

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if any(copy.is_changed_by(optimizer) for copy in _latest):
            finish_overlapped_copy()

    register_optimizer_step_pre_hook(before_step)
