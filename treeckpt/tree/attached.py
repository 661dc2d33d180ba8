"""Attaches a value to a plain dict, which takes neither attributes nor weak references.

No other type can stand in for the dict. optree and JAX flatten a plain dict in the sorted order of its keys, but an
`OrderedDict` in the order of insertion, and they do not match a subclass with a plain dict. So leaves from an opened
checkpoint would be paired with the wrong ones from a caller's own dict.

A table therefore holds each dict beside its value, which keeps the dict's `id` from being used again. Once nothing else
refers to a dict, `release_unused` drops it. Python's garbage collector calls that too.

>>> state = {"w": 1}
>>> attach(state, "a note")
>>> attached_to(state), attached_to(dict(state))
('a note', None)
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Mapping
from typing import Any

_table: dict[int, tuple[dict[Any, Any], Any]] = {}


def attach(container: dict[Any, Any], value: Any) -> None:
    """Keep a value for as long as this very dict is in use. The value must not refer to the dict."""
    _table[id(container)] = container, value
    if _on_collection not in gc.callbacks:
        gc.callbacks.append(_on_collection)


def attached_to(container: object) -> Any:
    """The value that was attached to a dict, or `None`."""
    entry = _table.get(id(container))
    return None if entry is None else entry[1]


def release_unused() -> None:
    """Drop the dicts that only the table refers to. Later ones go first, since they may hold earlier ones."""
    for key in reversed(list(_table)):
        entry = _table.get(key)
        if entry is not None and _references(entry) == _REFERENCES_WHEN_UNUSED:
            _table.pop(key, None)


def _on_collection(phase: str, about: Mapping[str, int]) -> None:
    if about["generation"]:  # The youngest generation is collected too often for a pass over the table.
        release_unused()


def _references(entry: tuple[dict[Any, Any], Any]) -> int:
    return sys.getrefcount(entry[0])


_REFERENCES_WHEN_UNUSED = _references(({}, None))
