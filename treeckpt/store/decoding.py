"""Has TensorStore decode other tools' zarr chunks and OCDBT nodes.

It works on bytes in memory. So the files themselves are read through a `Storage`, like those of any other format.
Whatever TensorStore refuses is a `ValueError`.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorstore as ts

from treeckpt.layout.box import Shape
from treeckpt.storage.base import claim_tensorstore


class ChunkCodec:
    """Decodes the chunks of an array. `encoding` has the fields of the array's metadata that say how.

    Attributes:
        dtype: The name of the elements' type.
        fill_value: What an element is where no chunk was stored.
    """

    def __init__(self, version: int, shape: Shape, encoding: dict[str, Any]) -> None:
        if version == 2:
            metadata: dict[str, Any] = {"chunks": list(shape), "dimension_separator": "."}
        else:
            grid = {"name": "regular", "configuration": {"chunk_shape": list(shape)}}
            metadata = {"chunk_grid": grid, "chunk_key_encoding": {"name": "v2"}}
        self._key = ".".join("0" * len(shape)) or "0"
        driver = "zarr" if version == 2 else "zarr3"
        self._spec = {"driver": driver, "metadata": encoding | metadata | {"shape": list(shape)}}
        with _memory() as memory:
            array = self._open(memory)
        if array.shape != shape:
            raise ValueError("its elements are arrays themselves")
        self.dtype: str = array.dtype.name
        self.fill_value = array.fill_value

    def decode(self, data: bytes) -> np.ndarray[Any, Any]:
        with _memory() as memory:
            memory[self._key] = data
            del data  # TensorStore has made a copy, and a chunk can be gigabytes.
            return np.asarray(self._open(memory).read().result())

    def _open(self, memory: ts.KvStore) -> ts.TensorStore:
        return ts.open(self._spec, kvstore=memory, open=True, assume_metadata=True).result()


def ocdbt_manifest(data: bytes) -> Any:
    """The versions that a manifest lists, each with the location of its root node."""
    with _memory() as memory:
        memory["manifest.ocdbt"] = data
        return ts.ocdbt.dump(memory).result()


def ocdbt_node(data: bytes) -> Any:
    """The height of a node of the B-tree, and its entries."""
    with _memory() as memory:
        memory["node"] = data
        return ts.ocdbt.dump(memory, f"btreenode::node:0:{len(data)}").result()


@contextlib.contextmanager
def _memory() -> Iterator[ts.KvStore]:
    claim_tensorstore("a checkpoint of zarr arrays")
    try:
        yield ts.KvStore.open({"driver": "memory"}).result()
    except ValueError as error:  # TensorStore appends source locations and its spec to the cause.
        raise ValueError(re.sub(r" \[(source locations|tensorstore_spec).*", "", str(error), flags=re.DOTALL)) from None
