"""Reads a pickle as a plain tree, without running any of it.

`pickle_records.py` loads the pickle as records, and this module gives them their meaning. Containers, scalars, arrays
and tensors become themselves. A module, an optimizer or a scheduler becomes its state dict. Any other object becomes a
dict of its attributes, with its class's name under `__class__`.
"""

from __future__ import annotations

import io
import math
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from treeckpt.formats import pickled_modules
from treeckpt.formats.arrays import naturals
from treeckpt.formats.files import Extent
from treeckpt.formats.pickle_records import PersistentId, PickledCall, RecordingUnpickler
from treeckpt.formats.pickled_tensors import TensorRebuilder
from treeckpt.tree.bits import ITEMSIZE
from treeckpt.tree.memory import NumpyArray
from treeckpt.tree.notes import Notes, notes_in
from treeckpt.tree.optimizer_state import DEQUE
from treeckpt.tree.parts import CLASS, SCRIPT_OBJECT, buffer_state, saved_label
from treeckpt.tree.paths import MAX_DEPTH
from treeckpt.tree.scalars import is_key

CYCLE = "<cycle>"
_SPARE_VALUES = 1_000_000
_UNINITIALIZED = ("torch.nn.parameter.UninitializedParameter", "torch.nn.parameter.UninitializedBuffer")

Special = Callable[[PickledCall, Callable[[Any], Any]], Any]
"""Gets a call and the function that converts other records. It returns the call's value, or `None` to pass."""


def plain(
    record: Any, nbytes: int, storage: Callable[[str], Extent], special: Special | None = None
) -> tuple[Any, Notes]:
    """The tree of a pickle of `nbytes`, and the `_metadata` of its state dicts.

    `storage` finds a tensor's bytes. With `special`, a format gives some calls a meaning of its own.
    """
    converter = _RecordConverter(nbytes, TensorRebuilder(storage), special)
    tree = converter.convert(record)
    return (_without_metadata(tree), notes_in(tree)) if converter.has_metadata else (tree, {})


def label_in(data: bytes) -> str | None:
    """The label of a tensor subclass that was pickled with meta tensors for its parts."""
    tree, _ = plain(RecordingUnpickler(io.BytesIO(data)).load(), len(data), dict[str, Extent]().__getitem__)
    return saved_label(tree)


def _without_metadata(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: _without_metadata(child) for key, child in node.items()}
    return type(node)(map(_without_metadata, node)) if isinstance(node, list | tuple) else node


class _RecordConverter:
    def __init__(self, nbytes: int, tensors: TensorRebuilder, special: Special | None) -> None:
        self._tensors, self._special = tensors, special
        self.has_metadata = False
        self._done: dict[int, tuple[Any, Any, int]] = {}
        self._open: set[int] = set()
        # References let a few bytes stand for a tree too large to walk.
        self._count, self._most = 0, _SPARE_VALUES + 4 * nbytes

    def convert(self, record: Any) -> Any:
        self._count += 1
        if type(record) in (str, int, float, bool, bytes) or record is None:
            return record
        key = id(record)
        if key in self._open:
            return CYCLE
        if key in self._done:
            self._count += self._done[key][2]
        elif len(self._open) >= MAX_DEPTH:
            raise ValueError(f"it is nested over {MAX_DEPTH} deep")
        else:
            self._open.add(key)
            before = self._count
            value = self._fresh(record)
            self._done[key] = record, value, self._count - before  # The record stays alive, and so its id unique.
            self._open.remove(key)
        if self._count > self._most:
            raise ValueError(f"its references expand to over {self._most} values")
        return self._done[key][1]

    def _fresh(self, record: Any) -> Any:
        if isinstance(record, dict):
            return self._dict(record.items())
        if isinstance(record, list | tuple):
            return type(record)(map(self.convert, record))
        if isinstance(record, set | frozenset):
            return _set(type(record), list(map(self.convert, record)))
        if isinstance(record, PersistentId):
            return self._tensors.storage(*record.args)
        if isinstance(record, PickledCall):
            value = self._special(record, self.convert) if self._special else None
            return self._call(record) if value is None else value
        if isinstance(record, type) and issubclass(record, PickledCall):
            module, _, name = record.name.rpartition(".")
            known = vars(torch).get(name) if module == "torch" else None
            return known if isinstance(known, torch.dtype) else {CLASS: record.name}
        return bytes(record)

    def _dict(self, pairs: Iterable[Any]) -> dict[Any, Any]:
        result, notes = {}, {}
        for position, (record, value) in enumerate(pairs):
            if isinstance(value, PickledCall) and value.name in _UNINITIALIZED:
                continue  # A lazy layer that has never run has no values.
            key = self.convert(record)
            result[key if is_key(key) else f"<key {position}>"] = self.convert(value)
            if isinstance(value, PickledCall) and value.name == "collections.deque" and isinstance(key, str):
                maxlen = value.args[1] if len(value.args) > 1 else None
                notes[key] = {DEQUE: naturals([maxlen])[0] if maxlen is not None else None}
        return self._noting(result, notes) if notes else result

    def _call(self, call: PickledCall) -> Any:
        # The other arguments of these calls are the compiler's settings and generated source text.
        match call.name, call.args:
            case "torch._dynamo.eval_frame.OptimizedModule", (module, *_):
                return self.convert(module)
            case "torch.fx.graph_module.reduce_graph_module", (dict(attributes), *_):
                return self._state_dict(call.name, attributes)
        name, args = call.name, self.convert(call.args)
        tensor = self._tensors.rebuild(name, args)
        if tensor is not None:
            return tensor
        match name.replace("numpy.core.", "numpy._core."), args:
            case "collections.OrderedDict" | "collections.Counter" | "builtins.dict", _:
                return self._with_metadata(dict(*args) | self._dict(call.pairs), call)
            case known, _ if known in _UNINITIALIZED:  # It keeps its position in a list, and is no leaf.
                return {}
            case "collections.defaultdict", _:
                return self._dict(call.pairs)
            case "collections.deque" | "builtins.list", _:
                return [*(args[0] if args else ()), *self.convert(call.members)]
            case "builtins.set" | "builtins.frozenset", _:
                return _set(set if name == "builtins.set" else frozenset, args[0] if args else [])
            case "builtins.bytes" | "builtins.bytearray", () | (bytes(),):
                return b"".join(args)
            case "_codecs.encode" | "builtins.bytearray", (str(text), "latin1" | "latin-1"):
                return text.encode("latin1")
            case "builtins.complex", _:
                return complex(*args)
            case "_io.BytesIO", () if call.state:
                return buffer_state(*self.convert(call.state)[:2])
            case "torch.Size", (sizes,):
                return tuple(sizes)
            case "torch.device", _:
                return torch.device(*args)
            case "torch.serialization._get_layout", (str(layout),):
                return layout
            case "torch.distributed.checkpoint.metadata.MetadataIndex", _:
                index = self.convert(call.state)
                return index["fqn"], index.get("offset")
            case "numpy._core.multiarray.scalar", (dtype, data) if _numeric(dtype):
                return _numpy(data, dtype, (), "C")[()]
            case "numpy._core.multiarray.scalar", ({"__args__": (str(code), *_)} as dtype, data) if code[0] == "U":
                letters = _numpy(data, dtype, (1,), "C") if data else np.array([""])
                if letters.view(f"{letters.dtype.byteorder}u4").max() > sys.maxunicode:
                    raise ValueError("a NumPy string holds no text")
                return str(letters[0])
            case "numpy._core.multiarray._reconstruct", _ if _numeric(self.convert(call.state[2])):
                _, shape, dtype, by_column, data = self.convert(call.state)
                return NumpyArray(_numpy(data, dtype, shape, "F" if by_column else "C"))
            case "numpy._core.numeric._frombuffer", (data, dtype, shape, order) if _numeric(dtype):
                return NumpyArray(_numpy(data, dtype, shape, order))
            case "copyreg._reconstructor", (cls, _, base):
                name, args = cls[CLASS], () if base is None else (base,)
        return self._object(name, args, call)

    def _with_metadata(self, items: dict[Any, Any], call: PickledCall) -> dict[Any, Any]:
        """The items of a pickled dict, with its `_metadata` attribute if it is a module's state dict."""
        if not (isinstance(call.state, dict) and "_metadata" in call.state):
            return items
        return self._noting(items, self.convert(call.state["_metadata"]))

    def _noting(self, items: dict[Any, Any], notes: Any) -> dict[Any, Any]:
        noted = OrderedDict(items)
        vars(noted)["_metadata"] = notes
        self.has_metadata = True
        return noted

    def _state_dict(self, cls: str, attributes: dict[str, Any]) -> dict[str, Any]:
        names = pickled_modules.TABLES + (
            pickled_modules.QUANTIZED_SETTINGS if pickled_modules.is_quantized(cls) else ()
        )
        known = {name: self.convert(attributes[name]) for name in names if name in attributes}
        packed = (
            item for item in attributes.items() if isinstance(item[1], PickledCall) and item[1].name == SCRIPT_OBJECT
        )
        return pickled_modules.state_dict(cls, known, self._dict(packed))

    def _object(self, name: str, args: tuple[Any, ...], call: PickledCall) -> Any:
        # Only what a state dict has is converted: the other attributes can lead anywhere, and back to this object.
        match call.state:
            case {"_parameters": _, "_buffers": _, "_modules": _}:
                return self._state_dict(name, call.state)
            case tuple(fields) if pickled_modules.is_quantized(name) and "Conv" in name and len(fields) == 15:
                return pickled_modules.convolution_state_dict(self.convert(fields))
            case {"_content": content} | {"_val": content} if name.startswith("omegaconf."):
                return self.convert(content)
            case {"defaults": _, "state": slots, "param_groups": list(groups)}:
                return self.convert(_by_index(slots.pairs if isinstance(slots, PickledCall) else slots.items(), groups))
            case {"optimizer": PickledCall(), **rest} if rest.keys() & {"last_epoch", "_schedulers"}:
                return self.convert(rest)
        items, members = self._dict(call.pairs), self.convert(call.members)
        if (items or members) and not args:  # A subclass of dict or list, whose paths are those of its content.
            return self._with_metadata(items, call) if items else members
        state = self.convert(call.state)
        match state:
            case (None | dict() as own, dict(slots)) if type(state) is tuple:  # A class with `__slots__`.
                state = (own or {}) | slots
        attributes = state if isinstance(state, dict) and CLASS not in state else {}
        parts = {"__args__": args, "__kwargs__": self.convert(call.kwargs), "__items__": items or members}
        opaque = {} if state is None or state is attributes else {"__state__": state}
        return {CLASS: name, **{key: part for key, part in parts.items() if part}, **attributes, **opaque}


def _set(kind: type, members: list[Any]) -> Any:
    return kind(members) if all(map(is_key, members)) else members


def _by_index(slots: Iterable[Any], groups: list[Any]) -> dict[str, Any]:
    """The records of an optimizer, with each parameter's index in its place."""
    indices = {id(member): index for index, member in enumerate(m for group in groups for m in group["params"])}
    return {
        "state": {indices.get(id(key), key): value for key, value in slots},
        "param_groups": [group | {"params": [indices[id(member)] for member in group["params"]]} for group in groups],
    }


def _numeric(dtype: Any) -> bool:
    """Whether the placeholder of a NumPy dtype is one that a leaf can have."""
    code = dtype["__args__"][0]
    return isinstance(code, str) and code[0] in "biufc" and code[1:].isdigit() and np.dtype(code).name in ITEMSIZE


def _numpy(data: bytes | str, dtype: Any, shape: tuple[int, ...], order: Any) -> Any:
    raw = data.encode("utf-8", "surrogateescape") if isinstance(data, str) else data
    kind = np.dtype(dtype["__args__"][0]).newbyteorder(dtype["__state__"][1])
    return np.frombuffer(raw, kind, math.prod(shape)).reshape(shape, order=order)
