"""Copies to and from a device happen in the right order. Each scene also runs with a wait taken out, and must fail."""

import contextlib
import threading
from unittest import mock

import pytest
import torch

import treeckpt
from tests.helpers import counting
from tests.late_device import LateDevice, Stream
from tests.long_runs.scenes import stalled
from treeckpt.saving import overlap
from treeckpt.store.zarr import ZarrArray

OVERLAP = treeckpt.Options(overlap=True, chunk_bytes=1 << 12, pack_below=1 << 10)


@contextlib.contextmanager
def late_device(without=None):
    treeckpt.release_staging()
    with LateDevice(without).installed() as device:
        try:
            yield device
        finally:
            treeckpt.release_staging()


def weights(device, stream):
    """Tensors that a kernel, which has not run yet, changes from zeros to the counting numbers."""
    tree = {"small": torch.zeros(4, 3), "large": torch.zeros(64, 64), "turned": torch.zeros(64, 64).T}
    device.put(*tree.values())
    stream.queue.append(lambda: [tensor.add_(counting(*tensor.shape, start=1)) for tensor in tree.values()])
    return tree


def are_counting(tree):
    return all(torch.equal(tensor, counting(*tensor.shape, start=1)) for tensor in tree.values())


def optimizer_of(tree):
    for tensor in tree.values():
        tensor.grad = torch.ones_like(tensor)
    return torch.optim.SGD(tree.values(), lr=1.0, foreach=False)


def save_after_a_kernel(device, path):
    treeckpt.save(weights(device, device.new_stream()), path, options=OVERLAP)
    return treeckpt.restore(None, path)


def read_after_a_kernel(device, path):
    tree = treeckpt.transforms.cast(weights(device, device.default_stream), torch.float64)
    return {name: array.read().float() for name, array in tree.items()}


def snapshot_between_kernels(device, path):
    tree = weights(device, device.new_stream())
    with stalled():
        future = treeckpt.save_async(tree, path)
        device.default_stream.queue.append(lambda: [tensor.zero_() for tensor in tree.values()])
        device.default_stream.run()
    future.result()
    return treeckpt.restore(None, path)


def overlapped_snapshot_without_a_step(device, path):
    tree = weights(device, device.new_stream())
    treeckpt.save_async({"weights": tree, "optimizer": optimizer_of(tree)}, path, options=OVERLAP).result()
    return treeckpt.restore(None, path, at="weights")


def overlapped_snapshot_and_a_step(device, path):
    tree = weights(device, device.new_stream())
    optimizer = optimizer_of(tree)
    with stalled():
        future = treeckpt.save_async({"weights": tree, "optimizer": optimizer}, path, options=OVERLAP)
        optimizer.step()
    future.result()
    return treeckpt.restore(None, path, at="weights")


def restore_after_a_kernel(device, path):
    tree = weights(device, device.new_stream())
    treeckpt.save({name: counting(*tensor.shape, start=1) for name, tensor in tree.items()}, path, options=OVERLAP)
    treeckpt.restore(tree, path, inplace=True)
    device.finish()
    return tree


WAITS = [
    (save_after_a_kernel, "synchronize"),
    (save_after_a_kernel, "copy_and_wait"),
    (read_after_a_kernel, "side_stream"),
    (snapshot_between_kernels, "synchronize"),
    (snapshot_between_kernels, "_finish"),
    (overlapped_snapshot_without_a_step, "wait"),
    (overlapped_snapshot_and_a_step, "_finish"),
    (restore_after_a_kernel, "synchronize"),
]


@pytest.mark.parametrize("scene", dict(WAITS))
def test_the_values_are_right_and_pass_through_pinned_memory_on_a_side_stream(scene, tmp_path):
    with late_device() as device:
        assert are_counting(scene(device, tmp_path))
    assert set(device.copies) == {(device.streams[-1], True)}
    assert device.streams[-1] is not device.default_stream


@pytest.mark.parametrize(("scene", "without"), WAITS)
def test_the_values_are_wrong_without_a_wait(scene, without, tmp_path):
    with late_device(without) as device:
        assert not are_counting(scene(device, tmp_path))


def test_a_refusal_to_pin_gives_one_warning_and_fails_neither_the_save_nor_the_next_kernel(tmp_path):
    with late_device() as device, pytest.warns(treeckpt.CheckpointWarning, match="would not pin.*out of") as warned:
        device.refuses_to_pin = True
        for name in "ab":
            treeckpt.save_async(weights(device, device.default_stream), tmp_path / name).result()
            assert not device.has_unreported_error
            assert are_counting(treeckpt.restore(None, tmp_path / name))
    assert len(warned) == 1


def test_a_step_that_does_not_wait_fails_the_save(tmp_path):
    with (
        late_device() as device,
        mock.patch.object(overlap.OverlappedCopy, "is_changed_by", return_value=False),
        pytest.raises(treeckpt.CheckpointError, match="has written to"),
    ):
        overlapped_snapshot_and_a_step(device, tmp_path)


def test_an_array_is_written_while_later_ones_are_still_on_the_device(tmp_path):
    write, left = ZarrArray.write, []

    def noting_write(*arguments):
        left.append(len(device.streams[-1].queue) - device.streams[-1].done)
        write(*arguments)

    with late_device() as device, mock.patch.object(ZarrArray, "write", noting_write):
        tree = {name: counting(64, 64) for name in "abc"}
        device.put(*tree.values())
        options = treeckpt.Options(overlap=True, pack_below=0, max_inflight_bytes=1)
        treeckpt.save_async({"weights": tree, "optimizer": optimizer_of(tree)}, tmp_path, options=options).result()
    assert left == [2, 1, 0]


def test_a_restore_reads_one_block_while_another_is_on_its_way_to_the_device(tmp_path):
    treeckpt.save({name: counting(1024, 1024, start=1) for name in "ab"}, tmp_path)
    record_event, both_are_queued = Stream.record_event, threading.Barrier(2, timeout=60)

    def once_both_are_queued(stream):
        both_are_queued.wait()
        return record_event(stream)

    with late_device() as device, mock.patch.object(Stream, "record_event", once_both_are_queued):
        target = {name: torch.zeros(1024, 1024) for name in "ab"}
        device.put(*target.values())
        treeckpt.restore(target, tmp_path, inplace=True)
    assert are_counting(target)
