"""The archive of `torch.save`, written from lazy arrays. `torch.save` itself needs them all in memory."""

from __future__ import annotations

import codecs
import io
import pickle
import struct
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from functools import cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch import _weights_only_unpickler

from treeckpt.errors import UnsupportedLeafError, listed
from treeckpt.formats.exports.files import ExportFiles, ExportTarget, SlabReader, raw
from treeckpt.formats.exports.optimizers import optimizers_listing
from treeckpt.formats.exports.subclasses import ExportedSubclass
from treeckpt.formats.per_rank import noted
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.memory import TensorArray
from treeckpt.tree.notes import Notes, module_metadata, own_notes, with_notes
from treeckpt.tree.paths import entries

_ALIGNMENT = 64
_LOCAL_HEADER_BYTES = 30 + 20  # With the zip64 sizes, and without the name.


def files(tree: Any, target: ExportTarget, notes: Notes) -> ExportFiles:
    archive = TorchArchive(loadable(optimizers_listing("indices and names", tree)), notes)
    return ExportFiles({target.path.name: archive.write}, archive.nbytes)


def loadable(tree: Any) -> Any:
    """The tree, once it is shown to hold nothing that `torch.load(weights_only=True)` refuses."""

    @cache
    def is_readable(data: bytes) -> bool:
        try:
            _weights_only_unpickler.load(io.BytesIO(data))
        except pickle.UnpicklingError:
            return False
        return True

    def loads(value: Any) -> bool:
        is_torchs = isinstance(value, LazyArray | torch.Tensor | ExportedSubclass | torch.ScriptObject)
        return is_torchs or isinstance(value, str | float) or is_readable(_ArchivePickler.dumps(value)[0])

    found = entries(tree).items()
    if refused := [path for path, (route, value) in found if not all(map(loads, [value, *(k for _, k in route)]))]:
        raise UnsupportedLeafError(
            f"torch.load(weights_only=True) could not read {listed(refused)}: it takes no frozenset, and no integer "
            "of over 255 bytes. Convert them, or drop them with treeckpt.transforms.drop."
        )
    return tree


class TorchArchive:
    """A pickled tree, and the arrays that it refers to. Tied arrays share one record.

    Each module's state dict gets its `_metadata` from `notes`, by which torch knows the module's version.
    """

    def __init__(self, tree: Any, notes: Notes | None = None) -> None:
        self._pickle, self._arrays = _ArchivePickler.dumps(with_notes(tree, module_metadata(notes or {})))
        self._notes = noted(tree)
        self.nbytes = sum(array.nbytes for array in self._arrays)

    def write(self, file: BinaryIO, reader: SlabReader) -> None:
        with zipfile.ZipFile(file, "w") as archive:

            def record(name: str, parts: Iterable[bytes | memoryview]) -> None:
                info = zipfile.ZipInfo(f"archive/{name}")
                # An extra field pads the header, so that `torch.load(mmap=True)` gives aligned tensors.
                padding = -(file.tell() + _LOCAL_HEADER_BYTES + len(info.filename) + 4) % _ALIGNMENT
                info.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
                with archive.open(info, "w", force_zip64=True) as member:
                    member.writelines(parts)

            record("data.pkl", [self._pickle])
            record("byteorder", [sys.byteorder.encode()])
            for number, slabs in enumerate(reader.read(self._arrays)):
                record(f"data/{number}", (raw(bits) for _, bits in slabs))
            for name, note in self._notes.items():
                record(name, [note.encode()])
            record("version", [b"3\n"])


class _EmptyBytes:
    """Protocol 2 writes `b""` as a call of `bytes`, which the restricted loader refuses."""

    def __reduce__(self) -> tuple[Any, ...]:
        return codecs.encode, ("", "latin1")


def _plain(node: Any) -> Any:
    """A plain tree in the types that the restricted loader takes."""
    if isinstance(node, dict):
        items = {_plain(key): _plain(child) for key, child in node.items()}
        if not (notes := own_notes(node)):
            return items
        state_dict = OrderedDict(items)
        vars(state_dict)["_metadata"] = OrderedDict(_plain(notes))
        return state_dict
    if isinstance(node, list | tuple | set):
        return type(node)(map(_plain, node))
    if isinstance(node, np.generic):
        return node.item()
    return _EmptyBytes() if isinstance(node, bytes) and not node else node


class _StorageReference(NamedTuple):
    array: LazyArray
    kind: type
    size: int


class _ArchivePickler(pickle.Pickler):
    arrays: dict[Hashable, tuple[str, LazyArray]]

    @classmethod
    def dumps(cls, tree: Any) -> tuple[bytes, list[LazyArray]]:
        buffer = io.BytesIO()
        pickler = cls(buffer, protocol=2)
        pickler.arrays = {}
        pickler.dump(_plain(tree))
        return buffer.getvalue(), [array for _, array in pickler.arrays.values()]

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, LazyArray):
            return NotImplemented
        layout: Any = 0, value.shape, torch.empty(value.shape, device="meta").stride(), False, OrderedDict()
        if typed := torch.storage._dtype_to_storage_type_map().get(value.dtype):
            storage = _StorageReference(value, getattr(torch, typed), value.nbytes // value.itemsize)
            return torch._utils._rebuild_tensor_v2, (storage, *layout)
        storage = _StorageReference(value, torch.UntypedStorage, value.nbytes)
        return torch._utils._rebuild_tensor_v3, (storage, *layout, value.dtype)

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.storage.TypedStorage):  # A part of a sparse or quantized tensor.
            data = torch.empty(0, dtype=torch.uint8).set_(value._untyped_storage)
            value = _StorageReference(TensorArray.of(data), getattr(torch, value._pickle_storage_type()), value._size())
        if not isinstance(value, _StorageReference):
            return None
        key, _ = self.arrays.setdefault((value.array.identity(), value.kind), (str(len(self.arrays)), value.array))
        return "storage", value.kind, key, "cpu", value.size
