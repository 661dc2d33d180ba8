"""Lightning's dict as a tree that can be saved without pickle, and back.

Lightning offers no template when it loads, so the types of common containers are noted by path.
A note can only choose from the table here.
"""

from __future__ import annotations

import argparse
import collections
import datetime
import enum
import os
import pathlib
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.fabric.utilities.data import AttributeDict

from treeckpt.errors import MismatchError, UnsupportedLeafError, shown
from treeckpt.live.adapters import adapters_in_use
from treeckpt.live.capture import capture, node_for
from treeckpt.live.nodes import Node
from treeckpt.live.nodes.containers import ContainerNode
from treeckpt.live.nodes.module import ModuleNode
from treeckpt.live.nodes.objects import ObjectNode
from treeckpt.live.nodes.optimizer import OptimizerNode
from treeckpt.saving.description import TreeToSave
from treeckpt.tree.notes import own_notes, with_notes
from treeckpt.tree.paths import MAX_DEPTH, join

Notes = dict[str, Any]
_RECORDS = ("hyper_parameters", "datamodule_hyper_parameters", "hparams_type", "datamodule_hparams_type")
"""Entries that a `Trainer` writes and never reads."""
_FACTORIES = {cls.__name__: cls for cls in (int, float, list, set, dict)}


def _with_default(items: dict[Any, Any], factory: str = "") -> dict[Any, Any]:
    return collections.defaultdict(_FACTORIES[factory], items) if factory in _FACTORIES else items


_TYPES: dict[str, tuple[type, Callable[..., Any]]] = {
    "Counter": (collections.Counter, collections.Counter),
    "OrderedDict": (collections.OrderedDict, collections.OrderedDict),
    "defaultdict": (collections.defaultdict, _with_default),
    "Size": (torch.Size, torch.Size),
    "deque": (collections.deque, collections.deque),
    "AttributeDict": (AttributeDict, AttributeDict),
    "Namespace": (argparse.Namespace, lambda items: argparse.Namespace(**items)),
    "SimpleNamespace": (types.SimpleNamespace, lambda items: types.SimpleNamespace(**items)),
    "Path": (type(pathlib.Path()), pathlib.Path),
    "timedelta": (datetime.timedelta, lambda parts: datetime.timedelta(*parts)),
}
_NAMES = {cls: name for name, (cls, _) in _TYPES.items()}


def packed(checkpoint: Mapping[str, Any]) -> tuple[dict[str, Any], Notes, list[str]]:
    """The tree to save, the notes for `unpacked`, and the paths of the hyperparameters that became text."""
    noted: dict[str, list[Any]] = {}
    texts: list[str] = []
    adapters = adapters_in_use()

    def pack(value: Any, path: str, top: str, depth: int = 0) -> Any:
        if name := _NAMES.get(type(value)):
            noted[path] = [name, *_arguments(value)]
        if isinstance(value, pathlib.Path):
            return os.fspath(value)
        if isinstance(value, datetime.timedelta):
            return value.days, value.seconds, value.microseconds
        node = node_for(value, adapters)
        is_record, is_object = top in _RECORDS, _needs_template(value, node)
        if (name or is_record or type(value) in (dict, list, tuple)) and isinstance(node, ContainerNode):
            if depth > MAX_DEPTH:
                return value  # `save` says what is wrong with it.
            items = {
                key: pack(child, join(path, key), top, depth + 1)
                for key, child in node.children.items()
                # A scheduler keeps the attributes that its state lacks, and it was built with its functions.
                if not (top == "lr_schedulers" and node.kind is dict and callable(child) and not _can_save(child))
            }
            value = items if node.kind is dict else node.kind(items.values())
        if is_record and (is_object or not _can_save(value)):
            noted.pop(path, None)
            texts.append(path)
            return _text(value)
        if is_object and path != "state_dict":
            raise UnsupportedLeafError(
                f"At {shown(path)}: a {type(value).__qualname__} would come back as plain data, because Lightning "
                "gives nothing to fill when it loads. Put its state or value in the checkpoint, and not the object."
            )
        return value

    tree = {key: pack(value, key, key) for key, value in checkpoint.items()}
    versions = getattr(checkpoint.get("state_dict"), "_metadata", {})
    return tree, {"types": noted, "module_versions": dict(versions)}, [p for p in texts if p not in _RECORDS[2:]]


def unpacked(tree: dict[str, Any], notes: Notes) -> dict[str, Any]:
    """Lightning's dict, from a restored tree."""
    noted = notes.get("types", {})

    def unpack(value: Any, path: str | None) -> Any:
        if type(value) is dict:
            items = {key: unpack(child, join(path, key)) for key, child in value.items()}
            value = with_notes(items, own) if (own := own_notes(value)) else items  # A lazy part keeps its versions.
        elif type(value) in (list, tuple):
            value = type(value)(unpack(child, join(path, key)) for key, child in enumerate(value))
        name, *arguments = noted.get(path, [None])
        return _TYPES[name][1](value, *arguments) if name in _TYPES else value

    checkpoint: dict[str, Any] = unpack(tree, None)
    if notes.get("module_versions") and isinstance(checkpoint.get("state_dict"), collections.OrderedDict):
        checkpoint["state_dict"]._metadata = notes["module_versions"]
    return checkpoint


def _arguments(value: Any) -> list[Any]:
    """What a container is made with, beside its items."""
    if isinstance(value, collections.defaultdict):
        return [name for name, factory in _FACTORIES.items() if factory is value.default_factory]
    return [value.maxlen] if isinstance(value, collections.deque) else []


def _needs_template(value: Any, node: Node | None) -> bool:
    """Whether it is saved as something that cannot stand in for it. A `StrEnum` equals its value, so that can."""
    if isinstance(value, enum.Enum):
        return bool(value != value.value)
    return isinstance(node, ModuleNode | OptimizerNode | ObjectNode)


def _can_save(value: Any) -> bool:
    try:
        TreeToSave.of(capture(value, 0))
    except (UnsupportedLeafError, MismatchError):
        return False
    return True


def _text(value: Any) -> str:
    return f"{value.__module__}.{value.__qualname__}" if isinstance(value, type | types.FunctionType) else repr(value)
