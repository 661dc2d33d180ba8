"""Zarr v3 arrays. TensorStore writes and reads their chunks, unless the plain bytes of a file are all it takes."""

from __future__ import annotations

import contextlib
import json
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import tensorstore as ts

from treeckpt.errors import CorruptCheckpointError
from treeckpt.layout.box import Box, Shape
from treeckpt.storage import Storage
from treeckpt.tree.bits import ITEMSIZE, Bits, carrier, zero_bits

_HUGE_BYTES = 64 << 20
_BEST_RATIO = 1 << 15  # zstd needs at least 4 bytes for each 128 KiB.
_decoding = threading.Semaphore(3)
"""A chunk from the nodes' disks is in memory several times while it is decoded, so only a few are decoded at once."""
_NAMED_IN_ZARR = frozenset(
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128 "  # noqa: SIM905
    "bfloat16 float8_e5m2 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz".split()
)


def chunk_name(box: Box, chunk: Shape) -> str:
    return ".".join(["c", *(str(start // size) for start, size in zip(box.start, chunk, strict=True))])


@dataclass(frozen=True)
class ZarrArray:
    """A zarr array on a regular grid. Its `zarr.json` serves other readers: this class never reads it."""

    storage: Storage
    folder: str
    shape: Shape
    chunk: Shape
    dtype: str
    compression: str | None

    def key(self, box: Box) -> str:
        """The file of the chunk that starts where `box` does."""
        return f"{self.folder}/{chunk_name(box, self.chunk)}"

    def is_raw(self, box: Box) -> bool:
        """Whether an uncompressed chunk's file starts with the row-major bytes of `box`, with no padding between."""
        outer = next((dim for dim, size in enumerate(box.shape) if size > 1), len(self.chunk))
        return box.shape[outer + 1 :] == self.chunk[outer + 1 :]

    def metadata(self) -> bytes:
        dtype = self.dtype if self.dtype in _NAMED_IN_ZARR else carrier(self.dtype)
        return _dump(_metadata(self.shape, _regular(self.chunk), dtype, self.compression))

    def write(self, box: Box, bits: Bits) -> None:
        if box.shape != self.chunk:  # TensorStore would read an edge chunk first, and pad it in memory that it keeps.
            padded = zero_bits(self.chunk, self.dtype)
            padded[Box.whole(box.shape).slices] = bits
            box, bits = Box.at(box.start, self.chunk), padded

        def start(store: ts.TensorStore) -> ts.Future[None]:
            return store[box.slices].write(bits, can_reference_source_data_indefinitely=True).commit

        call = partial(self.storage.call, "write", self.key(box))
        if self.storage.writes_directly and self.compression is None:  # The file is just the chunk's row-major bytes.
            self.storage.write_slices(self.key(box), [np.asarray(bits, order="C").data.cast("B")])
        elif self.storage.has_kvstore:
            call(lambda: start(self._store))
        else:
            memory = call(_new_memory)
            call(lambda: start(self._open_in(memory)))
            self.storage.write(self.key(box), memory[self.key(box)])

    def read(self, box: Box, out: Bits) -> None:
        self.refuse_short(box)
        call = partial(self.storage.call, "read", self.key(box))
        if not self.storage.has_kvstore:
            with _decoding if self.storage.is_local else contextlib.nullcontext():
                memory = call(_new_memory)
                if (data := self.storage.read(self.key(box))) is not None:
                    memory[self.key(box)] = data
                    del data  # The store has a copy.
                call(lambda: ts.array(out, copy=False, write=True).write(self._open_in(memory)[box.slices]).commit)
        elif self.storage.is_local:
            self.storage.read(self.key(box), 0, 0)  # Refuses what is not a file, on which TensorStore can block.
            call(lambda: ts.array(out, copy=False, write=True).write(self._store[box.slices]).commit)
        else:  # A reply that comes after the deadline must not land in the caller's memory.
            np.copyto(out, call(lambda: self._store[box.slices].read()))

    def refuse_short(self, box: Box) -> None:
        """Before room is made for a huge chunk, see that its file can hold one. TensorStore aborts without memory."""
        nbytes = math.prod(self.chunk) * ITEMSIZE[self.dtype]
        least, key = nbytes // (_BEST_RATIO if self.compression else 1), self.key(box)
        if nbytes > _HUGE_BYTES and not self.storage.read(key, least - 1, least):
            raise CorruptCheckpointError(f"{self.storage.name(key)} is missing or too short.")

    @cached_property
    def _store(self) -> ts.TensorStore:
        return self._open_in(self.storage.kvstore)

    def _open_in(self, files: ts.KvStore) -> ts.TensorStore:
        # Opened as bits, so that no value is checked, converted or normalised on its way, and as whole chunks.
        shape = tuple(-(-size // step) * step for size, step in zip(self.shape, self.chunk, strict=True))
        metadata = _metadata(shape, _regular(self.chunk), carrier(self.dtype), self.compression)
        spec = {
            "driver": "zarr3",
            "metadata": metadata,
            "fill_missing_data_reads": False,  # A missing chunk would otherwise read as zeros.
            "store_data_equal_to_fill_value": True,
        }
        return ts.open(spec, kvstore=files / f"{self.folder}/", open=True, assume_metadata=True).result()


@dataclass(frozen=True)
class Pack:
    """A 1-D zarr array of bytes whose chunks differ in size, so that each holds whole blocks, unpadded."""

    storage: Storage
    folder: str
    sizes: Sequence[int]
    compression: str | None

    def key(self, number: int) -> str:
        return f"{self.folder}/c.{number}"

    def metadata(self) -> bytes:
        grid = {"name": "rectilinear", "configuration": {"kind": "inline", "chunk_shapes": [self.sizes]}}
        return _dump(_metadata((sum(self.sizes),), grid, "uint8", self.compression))

    def write(self, number: int, data: Bits) -> None:
        array, box = self._as_regular(number)
        array.write(box, data)

    def read(self, number: int) -> Bits:
        array, box = self._as_regular(number)
        array.refuse_short(box)
        out = np.empty(box.shape, np.uint8)
        array.read(box, out)
        return out

    def _as_regular(self, number: int) -> tuple[ZarrArray, Box]:
        """A regular array that has the same file for this chunk. TensorStore knows no other grid."""
        size = self.sizes[number]
        box = Box.at((number * size,), (size,))
        return ZarrArray(self.storage, self.folder, box.stop, (size,), "uint8", self.compression), box


def _new_memory() -> ts.Future[ts.KvStore]:
    """An empty store in memory, in which TensorStore encodes or decodes a chunk whose file it cannot reach."""
    return ts.KvStore.open({"driver": "memory"})


def _regular(chunk: Shape) -> dict[str, Any]:
    return {"name": "regular", "configuration": {"chunk_shape": list(chunk)}}


def _metadata(shape: Shape, grid: dict[str, Any], dtype: str, compression: str | None) -> dict[str, Any]:
    codecs: list[Any] = [{"name": "bytes", "configuration": {"endian": "little"}}]
    if compression:
        codecs.append({"name": compression, "configuration": {"level": 1, "checksum": False}})
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(shape),
        "data_type": dtype,
        "chunk_grid": grid,
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": {"bool": False, "complex64": [0, 0], "complex128": [0, 0]}.get(dtype, 0),
        "codecs": codecs,
    }


def _dump(metadata: dict[str, Any]) -> bytes:
    return json.dumps(metadata).encode()
