"""Another tool's zarr arrays, of version 2 or 3, as lazy leaves."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import posixpath
import threading
from collections.abc import Iterator
from functools import cached_property, lru_cache, partial
from operator import floordiv, mod, mul
from typing import Any, NamedTuple

import numpy as np

from treeckpt.errors import CorruptCheckpointError, listed, shown, warn
from treeckpt.formats.arrays import FileArray, checked_shape
from treeckpt.formats.files import Extent, damaged, parsing, unsupported
from treeckpt.formats.zarr_stores import Value, ZarrStore, bytes_of, part_of, size_of
from treeckpt.layout.box import Box, Shape
from treeckpt.layout.chunks import fit
from treeckpt.options import MiB
from treeckpt.store.cache import ChunkCache
from treeckpt.store.decoding import ChunkCodec
from treeckpt.tree.bits import ITEMSIZE, Bits, carrier, numpy_dtype
from treeckpt.tree.leaf import BLOCK_BYTES, LazyArray

_MOST_METADATA_BYTES = MiB
_MOST_CHUNKS = 2**20
_MOST_DECODED_BYTES = 4096 * MiB
_FEWEST_KEPT_BYTES = 64 * MiB
_KEPT_INDEX_BYTES = 16 * MiB
_LARGE_CHUNKS_AT_ONCE = 4
_BEST_RATIO = 1 << 15  # zstd needs at least 4 bytes for each 128 KiB.
_ABSENT = 2**64 - 1  # The position that the index of a value gives for a chunk that it lacks.
_WIDENED = {"int2": "int8", "int4": "int8"}  # torch cannot compute with these.
_SHARDING = "sharding_indexed"


class _Index(NamedTuple):
    """The table of positions and sizes in a value that holds several chunks. Zarr calls such a value a shard."""

    codec: ChunkCodec
    nbytes: int
    is_first: bool


class _ZarrLayout(NamedTuple):
    """What the metadata of an array says, for either version.

    Attributes:
        stored: The shape of what lies under one key.
        chunk: The shape of what is decoded at once. Without a `shard_index`, that is the same.
        prefix: What the key of a chunk has before its numbers.
        is_raw: Whether a chunk is just its elements, in row-major order and little-endian.
    """

    shape: Shape
    stored: Shape
    chunk: Shape
    prefix: tuple[str, ...]
    separator: str
    codec: ChunkCodec
    is_raw: bool
    shard_index: _Index | None = None


class ZarrArrays:
    """The arrays of one store, and the decoded chunks that they keep.

    `has_every_chunk` says that the writer stored even those chunks that hold only the fill value.
    """

    def __init__(self, store: ZarrStore, version: int, has_every_chunk: bool) -> None:
        self.store, self._version, self.has_every_chunk = store, version, has_every_chunk
        self.indexes = ChunkCache(_KEPT_INDEX_BYTES)
        self.large_decodings = threading.Semaphore(_LARGE_CHUNKS_AT_ONCE)
        self._row_bytes = [0]
        self._filled: dict[str, bool] = {}
        """The arrays that lack chunks, and whether the user has been told."""

    def open(self, name: str) -> LazyArray:
        key = posixpath.join(name, ".zarray" if self._version == 2 else "zarr.json")  # The name may be empty.
        value, place = self.store.find(key), self.store.place_of(key)
        if value is None:
            raise damaged(place, "is missing.")
        with parsing(place, "the metadata of a zarr array"):
            if size_of(value) > _MOST_METADATA_BYTES:
                raise ValueError(f"it is over the limit of {_MOST_METADATA_BYTES} bytes")
            array = _ForeignZarrArray(self, name, _layout(self._version, bytes_of(value)), place)
        array.survey()
        self.store.reading.checks.append(array.check)
        self._row_bytes.append(array.row_bytes)
        return array

    @cached_property
    def decoded(self) -> ChunkCache:
        """An export reads an array row by row, and would decode chunks over and over if a row of them did not fit."""
        return ChunkCache(_FEWEST_KEPT_BYTES + min(2 * max(self._row_bytes), _MOST_DECODED_BYTES))

    def note_missing(self, name: str, key: str) -> None:
        if self.has_every_chunk:
            raise damaged(self.store.place_of(key), f"is missing, and every chunk of {shown(name)} was stored.")
        self._filled.setdefault(name, False)

    def warn_of_missing(self) -> None:
        if names := sorted(name for name, is_told in list(self._filled.items()) if not is_told):
            self._filled |= dict.fromkeys(names, True)
            warn(
                f"{shown(self.store.folder)} lacks chunks of {listed(names)}, which are read as the fill value, "
                "usually zero. Its writer left out chunks that held nothing else, so a lost one looks like those."
            )


@lru_cache(maxsize=256)  # The layers of a model have equal metadata, and TensorStore takes a while to check it.
def _layout(version: int, text: bytes) -> _ZarrLayout:
    metadata = json.loads(text)
    if metadata["zarr_format"] != version:
        raise ValueError(f"its zarr_format is not {version}")
    layout = (_layout_2 if version == 2 else _layout_3)(metadata, checked_shape(metadata["shape"]))
    if layout.separator not in (".", "/"):
        raise ValueError(f"{layout.separator!r} is no separator")
    return layout


def _layout_2(metadata: dict[str, Any], shape: Shape) -> _ZarrLayout:
    chunk = _chunk_shape(metadata["chunks"], shape)
    encoding = {field: metadata[field] for field in ("dtype", "compressor", "filters", "order", "fill_value")}
    codec = ChunkCodec(2, chunk, encoding)
    is_raw = metadata["compressor"] is None and metadata["order"] == "C" and not metadata["dtype"].startswith(">")
    return _ZarrLayout(shape, chunk, chunk, (), metadata.get("dimension_separator", "."), codec, is_raw)


def _layout_3(metadata: dict[str, Any], shape: Shape) -> _ZarrLayout:
    grid, keys, codecs = metadata["chunk_grid"], metadata["chunk_key_encoding"], metadata["codecs"]
    if grid["name"] != "regular" or metadata.get("storage_transformers"):
        raise ValueError("it has an irregular grid, or storage transformers")
    stored = chunk = _chunk_shape(grid["configuration"]["chunk_shape"], shape)
    prefix, separator = {"default": (("c",), "/"), "v2": ((), ".")}[keys["name"]]
    index = None
    if [codec["name"] for codec in codecs] == [_SHARDING]:
        sharding = codecs[0]["configuration"]
        chunk, codecs = _chunk_shape(sharding["chunk_shape"], shape), sharding["codecs"]
        index = _index(sharding, stored, chunk)
    if _SHARDING in (codec["name"] for codec in codecs):
        raise ValueError("its shards are nested, or have further codecs")
    encoding = {"data_type": metadata["data_type"], "fill_value": metadata["fill_value"], "codecs": codecs}
    is_raw = codecs in ([{"name": "bytes"}], [{"name": "bytes", "configuration": {"endian": "little"}}])
    separator = keys.get("configuration", {}).get("separator", separator)
    return _ZarrLayout(shape, stored, chunk, prefix, separator, ChunkCodec(3, chunk, encoding), is_raw, index)


def _index(sharding: dict[str, Any], stored: Shape, chunk: Shape) -> _Index:
    counts, codecs = tuple(map(floordiv, stored, chunk)), sharding["index_codecs"]
    names = [codec["name"] for codec in codecs]
    if any(map(mod, stored, chunk)) or math.prod(counts) > _MOST_CHUNKS or not {"bytes", "crc32c"}.issuperset(names):
        raise ValueError(f"its shards of {stored} cannot have an index of chunks of {chunk}, with the codecs {names}")
    codec = ChunkCodec(3, (*counts, 2), {"data_type": "uint64", "fill_value": 0, "codecs": codecs})
    is_first = {"start": True, "end": False}[sharding.get("index_location", "end")]
    return _Index(codec, 16 * math.prod(counts) + 4 * names.count("crc32c"), is_first)


def _chunk_shape(sizes: Any, shape: Shape) -> Shape:
    chunk = checked_shape(sizes)
    if len(chunk) != len(shape) or 0 in chunk:
        raise ValueError(f"{chunk} is no chunk of the shape {shape}")
    return chunk


def _cells(box: Box, cell: Shape) -> Iterator[tuple[Shape, Box]]:
    """The numbers and the box of each cell of a regular grid that a box reaches into."""
    ranges = (range(start // size, -(-stop // size)) for start, stop, size in zip(*box, cell, strict=True))
    for numbers in itertools.product(*ranges) if box.size else ():
        yield numbers, Box.at(tuple(map(mul, numbers, cell)), cell)


class _ForeignZarrArray(LazyArray):
    def __init__(self, arrays: ZarrArrays, name: str, layout: _ZarrLayout, place: str) -> None:
        self._arrays, self._store, self._name, self._layout = arrays, arrays.store, name, layout
        self.shape, self.dtype_name = layout.shape, _WIDENED.get(layout.codec.dtype, layout.codec.dtype)
        self._seen: set[str] = set()
        self.is_remote = not arrays.store.reading.storage.is_local
        if self.dtype_name not in ITEMSIZE:
            raise unsupported(place, f"an array of {self.dtype_name}", "torch has no such dtype.")
        self._is_raw = layout.is_raw and layout.codec.dtype not in _WIDENED
        self._chunk_bytes = math.prod(layout.chunk) * self.itemsize
        counts = [-(-size // step) for size, step in zip(self.shape, layout.chunk, strict=True)]
        if math.prod(counts) > _MOST_CHUNKS:
            raise unsupported(place, f"an array of over {_MOST_CHUNKS} chunks", "Save it with larger chunks.")
        if self._chunk_bytes > _MOST_DECODED_BYTES and not self._is_raw:
            advice = "Save it with a chunk_byte_size."
            raise unsupported(
                place, f"an array with compressed chunks of over {_MOST_DECODED_BYTES // MiB} MiB", advice
            )
        self.row_bytes = 0 if self._is_raw else math.prod(counts[1:]) * self._chunk_bytes
        """The decoded size of the chunks that share a first index."""

    def survey(self) -> None:
        """Look for missing and short chunks, as far as that takes no request for each."""
        look = self._store.survey(self._name)
        holds_a_chunk = self._layout.shard_index is None or self._arrays.has_every_chunk  # An index may list none.
        for numbers, _ in _cells(Box.whole(self.shape), self._layout.stored):
            found = look(key := self._key(numbers))
            if found is None:
                self._arrays.note_missing(self._name, key)
            elif not isinstance(found, bool) and holds_a_chunk:
                with self._blaming(key):
                    self._require_room(found, is_exact=self._layout.shard_index is None)

    def check(self) -> None:
        """Read every chunk, and tell of all that are damaged."""

        def check_chunk(cell: tuple[Shape, Box]) -> None:
            for block in self.blocks(cell[1].intersect(whole) or whole):
                self.bits(block)

        whole = Box.whole(self.shape)
        with contextlib.suppress(CorruptCheckpointError):  # `each` has recorded them one by one.
            self._store.reading.each(check_chunk, _cells(whole, self._layout.chunk))

    def blocks(self, box: Box) -> Iterator[Box]:
        for _, cell in _cells(box, self._layout.chunk):
            if part := cell.intersect(box):
                yield from part.tiles(fit(part.shape, self.itemsize, BLOCK_BYTES))

    def fill(self, box: Box, out: Bits) -> None:
        for _, cell in _cells(box, self._layout.chunk):
            if part := cell.intersect(box):
                key = self._key(tuple(map(floordiv, cell.start, self._layout.stored)))
                with self._blaming(key):
                    self._fill_from(key, cell, part, out[part.within(box).slices])

    def _fill_from(self, key: str, cell: Box, part: Box, out: Bits) -> None:
        """Fill a buffer with a part of the chunk at `cell`."""
        value = self._chunk(key, cell)
        if value is None:
            self._arrays.note_missing(self._name, key)
            self._arrays.warn_of_missing()
            fill_value = self._layout.codec.fill_value
            out[...] = 0 if fill_value is None else self._as_bits(fill_value)
        elif self._is_raw and isinstance(value, Extent):
            FileArray(value, self.dtype_name, cell.shape).fill(part.within(cell), out)
        else:
            decode = partial(self._decoded, value)
            is_all = part == cell.intersect(Box.whole(self.shape))  # Then nobody will ask for the rest.
            bits = decode() if is_all else self._arrays.decoded.get((self._name, cell), self._chunk_bytes, decode)
            out[...] = bits[part.within(cell).slices]

    def _chunk(self, key: str, cell: Box) -> Value | None:
        layout, value = self._layout, self._store.find(key)
        if key not in self._seen:
            self._store.require_unchanged()
            self._seen.add(key)
        if value is not None and (index := layout.shard_index):
            stored = part_of(value, 0 if index.is_first else size_of(value) - index.nbytes, index.nbytes)
            table = self._arrays.indexes.get(key, index.nbytes, lambda: index.codec.decode(bytes_of(stored)))
            start, size = map(int, table[tuple(map(floordiv, map(mod, cell.start, layout.stored), layout.chunk))])
            value = None if start == size == _ABSENT else part_of(value, start, size)
        if value is not None:
            self._require_room(value, is_exact=True)
        return value

    def _require_room(self, value: Value, *, is_exact: bool) -> None:
        """See that a value can hold a chunk, before room is made for that. TensorStore aborts without memory."""
        size, least = size_of(value), self._chunk_bytes // (1 if self._is_raw else _BEST_RATIO)
        if size < least or (self._is_raw and is_exact and size != least):
            raise ValueError(f"it has {size} bytes for a chunk of {self._chunk_bytes}")

    def _decoded(self, value: Value) -> Bits:
        is_large = self._chunk_bytes > BLOCK_BYTES
        with self._arrays.large_decodings if is_large else contextlib.nullcontext():
            return self._as_bits(self._layout.codec.decode(bytes_of(value)))

    def _as_bits(self, values: Any) -> Bits:
        return np.asarray(values, numpy_dtype(self.dtype_name)).view(carrier(self.dtype_name))

    def _key(self, numbers: Shape) -> str:
        chunk = self._layout.separator.join([*self._layout.prefix, *map(str, numbers)])
        return posixpath.join(self._name, chunk or "0")

    def _blaming(self, key: str) -> contextlib.AbstractContextManager[None]:
        return parsing(self._store.place_of(key), f"a chunk of {shown(self._name)}")
