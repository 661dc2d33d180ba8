"""A folder of `torch.distributed.checkpoint`, as one rank would write it."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint import metadata as dcp

from treeckpt.errors import UnsupportedLeafError
from treeckpt.formats.exports.files import ExportFiles, ExportTarget, SlabReader
from treeckpt.formats.exports.optimizers import optimizers_listing
from treeckpt.formats.exports.subclasses import ExportedSubclass
from treeckpt.formats.exports.torch_zip import TorchArchive, loadable
from treeckpt.formats.per_rank import noted
from treeckpt.layout.box import Box
from treeckpt.tree.bits import from_bits
from treeckpt.tree.leaf import LazyArray

_DATA, _METADATA = "__0_0.distcp", ".metadata"
_Keys = tuple[str | int, ...]


def target(path: Path) -> ExportTarget:
    return ExportTarget(path, True, r"\.metadata|__\d+_\d+(\.[0-9a-f]{8})?\.distcp", (_METADATA,))


def files(tree: Any) -> ExportFiles:
    if not isinstance(tree, dict):
        raise UnsupportedLeafError("The top of a DCP checkpoint is a dict. Export {'name': tree}.")
    folder = _DcpWriter(loadable(optimizers_listing("names", tree)))
    return ExportFiles({_DATA: folder.write}, folder.nbytes, (_METADATA, folder.metadata))


class _DcpWriter:
    """Each chunk of an array, and each other value, is a `torch.save` archive within the one data file."""

    def __init__(self, tree: dict[Any, Any]) -> None:
        items = [item for key, child in tree.items() for item in _flattened(child, (str(key),))]
        self._keys = {".".join(map(str, keys)): keys for keys, _ in items}
        self._values = {name: value for name, (_, value) in zip(self._keys, items, strict=True)}
        self._arrays = {value.identity(): value for _, value in items if isinstance(value, LazyArray)}
        self._others = {name: TorchArchive(v) for name, v in self._values.items() if not isinstance(v, LazyArray)}
        self._notes = noted(tree)
        self._chunks: dict[Hashable, dict[Box, Any]] = {}
        self._places: dict[str, Any] = {}
        self.nbytes = sum(a.nbytes for a in self._arrays.values()) + sum(a.nbytes for a in self._others.values())

    def write(self, file: BinaryIO, reader: SlabReader) -> None:
        def append(save: Callable[[BinaryIO], None]) -> Any:
            buffer = io.BytesIO()
            save(buffer)
            return filesystem._StorageInfo(_DATA, file.tell(), file.write(buffer.getbuffer()))

        for (key, array), slabs in zip(self._arrays.items(), reader.read(list(self._arrays.values())), strict=True):
            chunks: Iterable[Any] = ((box, from_bits(bits, array.dtype_name)) for box, bits in slabs)
            if not array.nbytes:
                chunks = [(Box.whole(array.shape), torch.empty(array.shape, dtype=array.dtype))]
            self._chunks[key] = {box: append(partial(torch.save, chunk)) for box, chunk in chunks}
        self._places = {name: append(partial(other.write, reader=reader)) for name, other in self._others.items()}

    def metadata(self, names: dict[str, str]) -> bytes:
        """Tied arrays point to the same chunks."""
        described: dict[str, Any] = {}
        places = {dcp.MetadataIndex(name): place for name, place in self._places.items()}
        for name, value in self._values.items():
            if isinstance(value, LazyArray):
                chunks = self._chunks[value.identity()]
            elif isinstance(value, ExportedSubclass):
                chunks = {Box.whole(value.shape): places.pop(dcp.MetadataIndex(name))}
            else:
                described[name] = dcp.BytesStorageMetadata()
                continue
            described[name] = dcp.TensorStorageMetadata(
                dcp.TensorProperties(value.dtype),
                torch.Size(value.shape),
                [dcp.ChunkStorageMetadata(torch.Size(box.start), torch.Size(box.shape)) for box in chunks],
            )
            places |= {dcp.MetadataIndex(name, box.start, n): place for n, (box, place) in enumerate(chunks.items())}
        places = {index: replace(place, relative_path=names[_DATA]) for index, place in places.items()}
        metadata = dcp.Metadata(described, self._keys, places, dcp.StorageMeta(), "1.0.0")
        vars(metadata).update(self._notes)
        return pickle.dumps(metadata)


def _flattened(node: Any, keys: _Keys) -> Iterator[tuple[_Keys, Any]]:
    """The items that DCP's loader asks for, given a template like this node.

    An empty dict has none. An item for it would make the loader take the folder for one of torch 2.3's.
    """
    if isinstance(node, dict):
        for key, child in node.items():
            yield from _flattened(child, (*keys, str(key)))
    elif _is_opened(node):
        for index, child in enumerate(node):
            yield from _flattened(child, (*keys, index))
    else:
        yield keys, node


def _is_opened(node: Any) -> bool:
    return isinstance(node, list) and any(
        isinstance(item, dict | LazyArray | ExportedSubclass) or _is_opened(item) for item in node
    )
