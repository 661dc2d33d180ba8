"""Turns the calls with which torch pickles tensors into lazy arrays, or into dicts of parts."""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable
from typing import Any

import optree
import torch

from treeckpt.formats.arrays import FileArray, checked_shape
from treeckpt.formats.files import Extent
from treeckpt.tree.bits import ITEMSIZE, dtype_name
from treeckpt.tree.leaf import ArraySpec, LazyArray
from treeckpt.tree.memory import TensorArray
from treeckpt.tree.parts import jagged_label, saved_label
from treeckpt.tree.paths import LABEL

ONE_SHARD = "one rank's shard"
"""What the label of a tensor says if the file has only a part of it."""
_STORAGE_DTYPES = {
    "Untyped": "uint8",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Bool": "bool",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "qint8",
    "QUInt8": "quint8",
    "QInt32": "qint32",
}


def _storage_dtype(kind: Any) -> str:
    return _STORAGE_DTYPES[kind.name.rpartition(".")[2].removesuffix("Storage")]


def storage_itemsize(kind: Any) -> int:
    return ITEMSIZE[_storage_dtype(kind).removeprefix("q")]


class _TorchStorageArray(FileArray):
    quantized = ""
    """The dtype of the tensors over it, if its integers stand for other numbers."""


class TensorRebuilder:
    """The calls with which torch pickles tensors, as lazy arrays. Identical views are one object, and so a tie.

    Sparse, quantized and subclass tensors become the same dicts of parts as live ones do.
    """

    def __init__(self, extent_of: Callable[[str], Extent]) -> None:
        self._extent_of = extent_of
        self._views: dict[Hashable, FileArray] = {}

    def storage(self, _: str, kind: Any, key: str, device: str, count: int, view: Any = None) -> FileArray:
        dtype = _storage_dtype(kind)
        offset, count = view[1:] if view else (0, count)
        storage = _TorchStorageArray(self._extent_of(key), dtype.removeprefix("q"), (count,), offset=offset)
        storage.quantized = dtype
        return storage

    def rebuild(self, function: str, args: tuple[Any, ...]) -> Any:
        """What one of torch's functions would return, or `None` if this is no such function."""
        module, _, name = function.rpartition(".")
        if module not in ("torch._utils", "torch._tensor", "torch.tensor", "torch.nn.parameter"):
            return None
        match name, args:
            case "_rebuild_tensor" | "_rebuild_tensor_v2", (storage, offset, shape, strides, *rest):
                return self._view(storage, storage.dtype_name, offset, shape, strides, *rest[2:])
            case "_rebuild_tensor_v3", (storage, offset, shape, strides, _, _, torch.dtype() as dtype, *rest):
                return self._view(storage, dtype_name(dtype), offset, shape, strides, *rest)
            case "_rebuild_parameter" | "_rebuild_parameter_with_state" | "Parameter", (data, *_):
                return data
            case "_rebuild_device_tensor_from_cpu_tensor", (data, *_):
                return data
            case "_rebuild_device_tensor_from_numpy", (data, dtype, *_):  # From XLA. NumPy has no bfloat16.
                return TensorArray.of(data.read().to(dtype))
            case "_rebuild_meta_tensor_no_storage", (torch.dtype() as dtype, shape, *_):
                return ArraySpec(checked_shape(shape), dtype, "meta")
            case "_rebuild_sparse_tensor", ("torch.sparse_coo", (indices, values, shape, *rest)):
                return _parts(["sparse_coo", shape], indices=indices, values=values, coalesced=any(rest))
            case "_rebuild_sparse_tensor", (layout, (compressed, indices, values, shape)):
                label = [layout.removeprefix("torch."), shape]
                return _parts(label, compressed=compressed, indices=indices, values=values)
            case "_rebuild_qtensor", (storage, offset, shape, strides, (_, *settings), *_):
                names = ("scale", "zero_point") if len(settings) == 2 else ("scales", "zero_points", "axis")
                data = self._view(storage, storage.dtype_name, offset, shape, strides)
                return _parts([storage.quantized, shape], int_repr=data, **dict(zip(names, settings, strict=True)))
            case "_rebuild_from_type" | "_rebuild_from_type_v2", (inner, cls, inner_args, state):
                if inner["__class__"] == "torch._utils._rebuild_wrapper_subclass":
                    return _subclass(cls["__class__"], inner_args[1], inner_args[2], state)
                if inner["__class__"] == "torch.nested._internal.nested_tensor._rebuild_njt":
                    return _jagged(*inner_args)
                return self.rebuild(inner["__class__"], inner_args)
        return None

    def _view(
        self, storage: FileArray, dtype: str, offset: int, shape: Any, strides: Any, signs: Any = None
    ) -> FileArray:
        pending = frozenset(name for name, is_set in (signs or {}).items() if is_set)
        array = FileArray(storage.extent, dtype, shape, strides, storage.offset + offset, pending)
        key = array.extent, dtype, array.offset, array.shape, array.strides, pending
        return self._views.setdefault(key, array) if array.nbytes else array


def _parts(label: list[Any], /, **parts: Any) -> dict[str, Any]:
    return {LABEL: json.dumps(label), **parts}


def _jagged(arguments: dict[str, Any]) -> dict[str, Any]:
    parts = {name: arguments[name] for name in ("values", "offsets", "lengths")}
    return {LABEL: jagged_label(parts["offsets"].shape, parts["values"].shape, arguments["_ragged_idx"]), **parts}


def _subclass(cls: str, dtype: torch.dtype, shape: tuple[int, ...], state: Any) -> Any:
    """A wrapper's inner tensors, under a label of its other attributes."""
    name = cls.rpartition(".")[2]
    if name == "ShardedTensor":
        return _parts([name, shape, dtype_name(dtype), ONE_SHARD], shards=state[0])
    tables = state if isinstance(state, tuple) else (state,)  # A class with slots has two.
    attributes = {key: value for table in tables for key, value in (table or {}).items() if key != "_is_param"}
    inner = {
        key: value
        for key, value in attributes.items()
        if isinstance(value, LazyArray) or (isinstance(value, dict) and LABEL in value)
    }
    others: Any = {key: value for key, value in attributes.items() if key not in inner}
    leaves = (item for item in optree.tree_leaves(others) if item is not dtype)
    settings = [str(item) for item in leaves if isinstance(item, int | float | str | torch.dtype)]
    if name == "DTensor":  # A file has one rank's shard, which is the tensor only if it is all of it.
        local: Any = inner["_local_tensor"]
        held = tuple(json.loads(label)[1]) if (label := saved_label(local)) else local.shape
        if held == shape and not any(item.endswith("Partial") for item in settings):
            return local
        settings = [ONE_SHARD]
    return _parts([name, shape, dtype_name(dtype), *settings], **inner)
