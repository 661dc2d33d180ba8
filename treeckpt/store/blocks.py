"""Reads the blocks of a native checkpoint from its files, and checks them against their digests."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from treeckpt.errors import CorruptCheckpointError
from treeckpt.layout.box import Box
from treeckpt.options import MiB
from treeckpt.storage import MissingFileError, Storage, StorageError
from treeckpt.storage.remote import RemoteStorage
from treeckpt.store.cache import ChunkCache
from treeckpt.store.manifest import (
    STRIPE,
    BlockRecord,
    block_digest,
)
from treeckpt.store.zarr import Pack, ZarrArray
from treeckpt.tree.bits import Bits

_LOCAL_WINDOW, _REMOTE_WINDOW = MiB // 16, MiB


class BlockReader:
    """Reads blocks as plain bytes where `raw` allows it, and all others as TensorStore decodes them.

    Each `out` is contiguous. It takes the whole block, or, if that is raw, its bytes from `start` on.
    """

    def __init__(self, storage: Storage, *, raw: bool) -> None:
        self._storage = storage
        self._raw = raw
        self._verify = storage.options.verify
        self._window = _LOCAL_WINDOW if storage.is_local else _REMOTE_WINDOW
        self._windows = ChunkCache(64 * self._window)
        self.cache = ChunkCache(storage.options.max_inflight_bytes // 2)

    def is_raw(self, array: ZarrArray | None, box: Box) -> bool:
        """Whether a part of a block of an array, or else of a pack, can be read without the rest."""
        return self._raw and (array is None or array.is_raw(box))

    def read_chunk(self, array: ZarrArray, box: Box, expected: str, out: Bits, start: int = 0) -> None:
        key, buffer = array.key(box), out.data.cast("B")
        if self.is_raw(array, box):
            self._read_raw(key, expected, 0, box.size * out.itemsize, start, buffer)
        else:
            with self._explained(key):
                array.read(box, out)
            self._check(key, expected, 0, buffer)

    def read_packed(self, pack: Pack, size: int, record: BlockRecord, out: Bits, start: int = 0) -> None:
        expected, number, offset = record
        if number is None or number >= len(pack.sizes) or offset + size > pack.sizes[number]:
            raise CorruptCheckpointError(f"The index of {self._storage.name(pack.folder)} points outside it.")
        key, buffer, window = pack.key(number), out.data.cast("B"), self._window
        if not self._raw:
            with self._explained(key):
                _copy(self.cache.get(key, pack.sizes[number], pack.read, number).data, 0, buffer, offset)
        elif size == out.nbytes <= window // 2:
            # Small neighbours share a read, and none of them costs the whole chunk.
            for at in range(offset - offset % window, offset + size, window):
                data = self._windows.get((key, at), window, self._read_window, key, at, pack.sizes[number])
                if at <= offset <= at + window - size:
                    buffer[:] = data[offset - at : offset - at + size]
                else:
                    _copy(data, at, buffer, offset)
        else:
            return self._read_raw(key, expected, offset, size, start, buffer)
        self._check(key, expected, 0, buffer)

    def _read_raw(self, key: str, expected: str, offset: int, size: int, start: int, out: memoryview) -> None:
        """Read the stripes that `out` touches, of a block of `size` bytes at `offset` in its file."""
        stripes = range(start - start % STRIPE, start + len(out), STRIPE)
        is_to_a_stripes_end = start + len(out) == size or (start + len(out)) % STRIPE == 0

        def checked(first: int, last: int) -> memoryview:
            data = self._read_range(key, offset + first, offset + min(last + STRIPE, size))
            self._check(key, expected, first, data)
            return data

        if len(out) < min(size, STRIPE):  # Small parts tend to be followed by their neighbours.
            for at in stripes:
                data = self.cache.get((key, offset, at), min(size - at, STRIPE), checked, at, at)
                _copy(data, at, out, start)
        elif isinstance(self._storage, RemoteStorage) and start % STRIPE == 0 and is_to_a_stripes_end:
            with self._explained(key), self._storage.opened(key) as read_into:  # One request, and no copy.
                if not read_into(out, offset + start):
                    raise self._damaged(key, "it is too short")
            self._check(key, expected, start, out)
        elif not self._storage.is_local:  # One request costs less than one for each stripe.
            _copy(checked(stripes[0], stripes[-1]), stripes[0], out, start)
        else:  # Each stripe is checked as it arrives, while it is still in the processor's cache.
            with self._explained(key), self._storage.opened(key) as read_into:
                for at in stripes:
                    length = min(size - at, STRIPE)
                    inside = start <= at and at + length <= start + len(out)
                    stripe = out[at - start : at - start + length] if inside else np.empty(length, np.uint8).data
                    if not read_into(stripe, offset + at):
                        raise self._damaged(key, "it is too short")
                    self._check(key, expected, at, stripe)
                    if not inside:
                        _copy(stripe, at, out, start)

    def _read_window(self, key: str, start: int, file_size: int) -> memoryview:
        return self._read_range(key, start, min(start + self._window, file_size))

    def _read_range(self, key: str, start: int, stop: int) -> memoryview:
        data = self._storage.read(key, start, stop)
        if data is None:
            raise CorruptCheckpointError(f"{self._storage.name(key)} is missing.")
        if len(data) != stop - start:
            raise self._damaged(key, "it is too short")
        return memoryview(data)

    def _check(self, key: str, expected: str, at: int, stripes: memoryview) -> None:
        """Compare the stripes from byte `at` of a block on with their part of its digest."""
        if self._verify and not expected.startswith(block_digest(stripes), at // STRIPE * 32):
            raise self._damaged(key, "its bytes do not match their digest")

    def _damaged(self, key: str, how: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(f"{self._storage.name(key)} is damaged: {how}.")

    @contextlib.contextmanager
    def _explained(self, key: str) -> Iterator[None]:
        """Tell damage to a file from trouble with the storage."""
        try:
            yield
        except StorageError as error:
            cause = str(error.__cause__)
            if re.search(r"curl_code=|http_response_code='(?!416)", cause):
                raise  # An expired token, say, has the same status as a chunk that does not decode.
            if isinstance(error, MissingFileError) or cause.startswith("NOT_FOUND"):
                raise CorruptCheckpointError(f"{self._storage.name(key)} is missing.") from error
            if cause.startswith(("DATA_LOSS", "INVALID_ARGUMENT", "FAILED_PRECONDITION", "OUT_OF_RANGE")):
                raise self._damaged(key, "it does not decode to a chunk") from error
            raise


def _copy(data: memoryview, at: int, out: memoryview, start: int) -> None:
    """Copy what two runs of bytes have in common. One begins `at` a position, and the other at `start`."""
    first, last = max(at, start), min(at + len(data), start + len(out))
    # NumPy lets other threads run while it copies, which takes longer than a short copy does.
    target: Any = out if last - first < _LOCAL_WINDOW else np.asarray(out)
    target[first - start : last - start] = data[first - at : last - at]
