"""Copies between host memory and an accelerator. This is the only code that handles streams or pinned memory.

The copies run on a stream of treeckpt's own, so that they do not queue up among the kernels of training. A device
without streams, such as Apple's `mps`, gets plain blocking copies.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from treeckpt.errors import warn
from treeckpt.layout.box import Shape
from treeckpt.options import MiB
from treeckpt.tree.bits import Bits, carrier, device_type, empty_bits, torch_dtype

if TYPE_CHECKING:
    import torch

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device.


def has_streams(device: torch.device | None) -> bool:
    return device_type(device) in ("cuda", "xpu")


@contextlib.contextmanager
def side_stream(device: torch.device) -> Iterator[torch.Stream]:
    """Queue the block's work on the device's side stream, after all that this thread's own stream has so far."""
    import torch

    # Unlike `set_stream`, this does not initialise the device that it goes back to, which is the first on a new thread.
    with torch.accelerator.device_index(device.index):
        current, side = torch.accelerator.current_stream(device), _side_stream_of(device)
        side.wait_stream(current)
        torch.accelerator.set_stream(side)
        try:
            yield side
        finally:
            torch.accelerator.set_stream(current)


def start_copy(target: torch.Tensor, source: torch.Tensor, stream: torch.Stream) -> torch.Event:
    """Queue a copy, within `side_stream`. Both tensors must stay as they are until the event has been waited for."""
    # Torch would conjugate or negate the host's side at once, before the bytes have arrived there.
    target.copy_(source.resolve_conj().resolve_neg(), non_blocking=True)
    return stream.record_event()


def copy_and_wait(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy between any two devices. Other threads go on reading, hashing and writing while this one waits."""
    device = source.device if target.is_cpu else target.device
    if has_streams(device):
        with side_stream(device) as stream:
            start_copy(target, source, stream).synchronize()
    else:
        target.copy_(source)


def host_buffer(shape: Shape, dtype: str, device: torch.device | None) -> Bits:
    """A buffer for copies to and from a device. A pinned one goes back to torch's pool once it is dropped."""
    import torch

    if device is None or not has_streams(device):
        return empty_bits(shape, dtype)
    with torch.accelerator.device_index(device.index):
        return torch.empty(shape, dtype=torch_dtype(carrier(dtype)), device="cpu", pin_memory=True).numpy()


def pin(memory: Bits, device: torch.device) -> bool:
    """Pin memory where it is, and return whether that could be done. Only CUDA offers it.

    This is for large blocks, since torch's own pool rounds up to a power of two and never gives memory back.
    """
    import torch

    if device_type(device) != "cuda":
        return False
    with torch.accelerator.device_index(device.index):
        try:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, memory.nbytes, _PORTABLE))
        except torch.cuda.CudaError as error:
            # CUDA reports the error once more, at this thread's next kernel. That must not be one of the training's.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=device)
            warn(f"CUDA would not pin {memory.nbytes / MiB:.0f} MiB for the snapshot, so its copy is slower: {error}")
            return False
    return True


def unpin(memory: Bits) -> None:
    import torch

    torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(memory.ctypes.data))


@functools.cache
def _side_stream_of(device: torch.device) -> torch.Stream:
    import torch

    return torch.Stream(device)
