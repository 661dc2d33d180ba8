"""A stand-in for a CUDA device, on which queued work is done as late as the rules allow.

Its tensors are CPU tensors that say that they are on `cuda:0`. Copies to and from them, and the kernels that a test
launches, go into the queue of the thread's current stream. They run only when something waits for them, so code that
leaves out a wait sees old values every time. The stand-in replaces parts of torch, and nothing of treeckpt's.
"""

import contextlib
import threading
import traceback
import types
from unittest import mock

import torch

DEVICE = torch.device("cuda", 0)
_OUT_OF_MEMORY = 2
_real_copy, _real_empty, _real_ones = torch.Tensor.copy_, torch.empty, torch.ones
_real_device, _real_is_cpu = torch._C.TensorBase.device, torch._C.TensorBase.is_cpu


class Stream:
    def __init__(self, device):
        self.device, self.queue, self.done = device, [], 0

    def record_event(self):
        count = len(self.queue)
        return types.SimpleNamespace(synchronize=lambda: self.device.is_waiting() and self.run(count))

    def wait_stream(self, other):
        count = len(other.queue)
        if self.device.is_waiting():
            self.queue.append(lambda: other.run(count))

    def run(self, count=None):
        with self.device.lock, torch.inference_mode():
            while self.done < (len(self.queue) if count is None else count):
                self.done += 1
                self.queue[self.done - 1]()


class LateDevice:
    """`without` names a function. The waits that are made directly in it are taken out."""

    def __init__(self, without=None):
        self.lock, self._thread, self._without = threading.RLock(), threading.local(), without
        self.streams, self._storages, self._pinned = [], set(), {}
        self.default_stream = self.new_stream()
        self.refuses_to_pin, self.has_unreported_error = False, False
        self.copies = []
        """For each copy between the device and the host, its stream and whether the host's memory was pinned."""

    def new_stream(self, *_):
        self.streams.append(Stream(self))
        return self.streams[-1]

    def put(self, *tensors):
        """Move tensors to the device, where they are."""
        self._storages.update(tensor.untyped_storage() for tensor in tensors)

    def holds(self, tensor):
        return tensor.untyped_storage() in self._storages

    def current_stream(self, *_):
        return getattr(self._thread, "stream", self.default_stream)

    def set_stream(self, stream):
        self._thread.stream = stream

    def is_waiting(self):
        callers = [frame.name for frame in traceback.extract_stack(limit=6) if frame.filename != __file__]
        return self._without not in callers[-1:]

    def synchronize(self, *_):
        if self.is_waiting():
            self.finish()

    def finish(self):
        """Do all the work, with that of the streams which the test made first."""
        for stream in self.streams:
            stream.run()

    def _copy(self, target, source, non_blocking=False):
        if self.holds(target) == self.holds(source):
            return _real_copy(target, source)
        stream, host = self.current_stream(), source if self.holds(target) else target
        is_pinned = any(start <= host.data_ptr() < start + size for start, size in self._pinned.items())
        self.copies.append((stream, is_pinned))
        stream.queue.append(lambda: _real_copy(target, source))
        if not non_blocking:
            stream.run()
        return target

    def _empty(self, *arguments, pin_memory=False, **keywords):
        tensor = _real_empty(*arguments, **keywords)
        if pin_memory:
            self._pin(tensor.zero_().data_ptr(), tensor.nbytes)
        return tensor

    def _pin(self, start, size):
        self._pinned[start] = size

    def _register(self, start, size, flags):
        """It gives CUDA's error code. A failure is reported once more by the next kernel."""
        if self.refuses_to_pin:
            self.has_unreported_error = True
            return _OUT_OF_MEMORY
        self._pin(start, size)
        return 0

    def _ones(self, *arguments, device=None, **keywords):
        if device != DEVICE:
            return _real_ones(*arguments, device=device, **keywords)
        if self.has_unreported_error:
            self.has_unreported_error = False
            raise RuntimeError("CUDA error: out of memory")
        self.put(tensor := _real_ones(*arguments, **keywords))
        return tensor

    def _unregister(self, start):
        del self._pinned[start]
        return 0

    @contextlib.contextmanager
    def installed(self):
        from treeckpt.tree import devices

        runtime = types.SimpleNamespace(
            cudaHostRegister=self._register,
            cudaHostUnregister=self._unregister,
            cudaError=mock.Mock(success=0),
            cudaGetErrorString=lambda _: "out of memory",
        )
        replacements = [
            (torch.Tensor, "device", property(lambda t: DEVICE if self.holds(t) else _real_device.__get__(t))),
            (torch.Tensor, "is_cpu", property(lambda t: not self.holds(t) and _real_is_cpu.__get__(t))),
            (torch.Tensor, "copy_", lambda *arguments, **keywords: self._copy(*arguments, **keywords)),
            (torch, "empty", self._empty),
            (torch, "ones", self._ones),
            (torch, "Stream", self.new_stream),
            (torch.accelerator, "current_stream", self.current_stream),
            (torch.accelerator, "set_stream", self.set_stream),
            (torch.accelerator, "synchronize", self.synchronize),
            (torch.accelerator, "device_index", contextlib.nullcontext),
            (torch.cuda, "cudart", lambda: runtime),
            (torch.cuda, "_cudart", runtime),
        ]
        with contextlib.ExitStack() as stack:
            devices._side_stream_of.cache_clear()
            stack.callback(devices._side_stream_of.cache_clear)
            for owner, name, value in replacements:
                stack.enter_context(mock.patch.object(owner, name, value))
            yield self
