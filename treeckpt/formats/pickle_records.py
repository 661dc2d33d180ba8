"""Loads a pickle as a record of what it would do, without running any of it.

Every name in the pickle resolves to a fresh class that only records what is done to it. Nothing is imported, and
the pickle never holds a real function or object. `pickles.py` gives the records their meaning.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable
from typing import IO, Any, ClassVar

_RENAMED = {"__builtin__": "builtins", "copy_reg": "copyreg"}


class PickledCall:
    """The record of a call, and of the state and items that were then given to its result."""

    name = "a result"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    state: Any
    pairs: list[tuple[Any, Any]]
    members: list[Any]

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        match cls.name, args:
            # Before protocol 4 this is how a nested class is named, and only a class can have instances.
            case "builtins.getattr", (type() as outer, str(inner)) if issubclass(outer, PickledCall):
                return _named(f"{outer.name}.{inner}")
        call = super().__new__(cls)
        call.args, call.kwargs, call.state, call.pairs, call.members = args, kwargs, None, [], []
        return call

    def __call__(self, /, *args: Any) -> Any:
        return PickledCall(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def extend(self, members: Iterable[Any]) -> None:
        self.members.extend(members)

    def append(self, member: Any) -> None:
        self.members.append(member)

    add = append


def _named(name: str) -> type[PickledCall]:
    return type("PickledCall", (PickledCall,), {"name": name})


class PersistentId(PickledCall):
    """A persistent id: something that lies outside the pickle."""


class RecordingUnpickler(pickle._Unpickler):
    """Loads one pickle as builtin values, `PickledCall` classes for its names, and their instances.

    This is the unpickler written in Python. The one in C allocates whatever a damaged index or length asks for.
    """

    read: Callable[[int], bytes]
    append: Callable[[Any], None]

    def __init__(self, stream: IO[bytes]) -> None:
        # Python 2 used one type for text and for NumPy's bytes, and this decoding can be undone.
        super().__init__(stream, encoding="utf-8", errors="surrogateescape")
        self.stored: list[PersistentId] = []
        self.classes: dict[str, type[PickledCall]] = {}

    def find_class(self, module: str, name: str, /) -> type[PickledCall]:
        name = f"{_RENAMED.get(module, module)}.{name}"
        if name not in self.classes:
            self.classes[name] = _named(name)
        return self.classes[name]

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":  # The older format keeps a module's source text beside its class.
            return pid[1]
        self.stored.append(PersistentId(*pid))
        return self.stored[-1]

    def _load_bytearray(self) -> None:
        self.append(self.read(int.from_bytes(self.read(8), "little")))

    dispatch: ClassVar[Any] = pickle._Unpickler.dispatch | {pickle.BYTEARRAY8[0]: _load_bytearray}
