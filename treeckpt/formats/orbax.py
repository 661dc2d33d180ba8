"""Reads the checkpoints of Orbax, without JAX.

A manager's folder holds a folder for each step, and that one for each item. An item is a tree of zarr arrays, which
the file `_METADATA` describes, or one JSON file. A checkpointer without a manager writes a step or an item by itself.
"""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import itertools
import posixpath
import re
from typing import Any

from treeckpt.errors import CheckpointError, CheckpointNotFoundError, MismatchError, listed, shown, warn
from treeckpt.formats import ocdbt
from treeckpt.formats.files import OpenedFile, Reading, damaged, leads_outside, parsing, unsupported
from treeckpt.formats.safetensors_file import read_json
from treeckpt.formats.sound_trees import require_sound_tree
from treeckpt.formats.zarr_arrays import ZarrArrays
from treeckpt.formats.zarr_stores import FolderStore, OcdbtStore
from treeckpt.tree.checkpoint import Checkpoint
from treeckpt.tree.leaf import described
from treeckpt.tree.paths import MAX_DEPTH, Entry, Route, build, by_path, path_of

_TREE = "_METADATA"
_STEP = "_CHECKPOINT_METADATA"
_STRINGS = "_strings.json"
_COMMITTED = "commit_success.txt"
_TEMPORARY = ".orbax-checkpoint-tmp"
_JSON_FILES = ("metadata", "metrics", "data.json")
_STEP_NAME = re.compile(r"(?:(.*)_)?([0-9]{1,30})")
_NEWEST_STEPS = 3  # A folder is no manager's if none of its newest numbered folders is a step.
_MOST_TRIED = 16  # Of the names in a folder that may be anything, since each try can cost a request.
_EMPTY: dict[str, Any] = {"Dict": dict, "List": list, "Tuple": tuple}
_ABSENT = ("None", "NamedTuple", "placeholder")
_AGAIN = "Restore it with Orbax, and save it again with a current release."


def read(reading: Reading, path: str, forced: bool) -> Checkpoint | None:
    if reading.kind(path) == "file":
        return None
    folder = path if _is_step(reading, path) else _latest_step(reading, path)
    if folder is None and forced and not reading.storage.can_list:
        raise CheckpointNotFoundError(
            f"{shown(path)} has no {_TREE} or {_STEP}. If it is a manager's folder, give that of one step: HTTP cannot "
            "list them."
        )
    if folder is None:
        _refuse_first_format(reading, path)
        return None
    about = _step_metadata(reading, folder)
    if any(_TEMPORARY in name for name in folder.split("/")[-2:]) or _lacks_commit(reading, folder):
        advice = f"If you know that it is whole, give it its final name and an empty {_COMMITTED}."
        raise damaged(folder, f"is a save that Orbax has not finished. {advice}")
    with parsing(f"{folder}/{_STEP}", "the metadata of an Orbax checkpoint"):
        handlers, nanoseconds = about.get("item_handlers"), about.get("commit_timestamp_nsecs") or 0
        time = datetime.datetime.fromtimestamp(nanoseconds / 1e9, datetime.UTC) if 0 < nanoseconds < 2**63 else None
        metadata = dict(about.get("custom_metadata") or {})
        if reading.kind(f"{folder}/{_TREE}") or isinstance(handlers, str):
            tree = _item(reading, folder, handlers if isinstance(handlers, str) else "")
            if isinstance(tree, _UnknownItem):
                raise unsupported(folder, f"an Orbax checkpoint of the handler {shown(tree.handler)}", _AGAIN)
            if reading.kind(f"{folder}/{_TREE}"):
                metadata |= _json(reading, f"{folder}/{_TREE}").get("custom_metadata") or {}
        else:
            tree = _items(reading, folder, handlers)
    require_sound_tree(folder, tree)
    require_sound_tree(folder, metadata)
    return Checkpoint(folder, "orbax", tree, metadata, time=time)


def left_out(reading: Reading, path: str, opened_as: str) -> str | None:
    """What a folder holds beside a file of weights that was put in it. Other tools may use the names of its files."""
    names = reading.names_in(path)
    is_orbax = _STEP in names or (_TREE in names and "tree_metadata" in _json(reading, f"{path}/{_TREE}"))
    return "an Orbax checkpoint" if is_orbax else None


def _json(reading: Reading, path: str, named_by: str = "") -> Any:
    file = reading.file(path, named_by)
    with parsing(path, "JSON"):
        return read_json(file, 0, file.size)


def _step_metadata(reading: Reading, folder: str) -> dict[str, Any]:
    path = f"{folder}/{_STEP}"
    about = _json(reading, path) if reading.kind(path) else {}
    if not isinstance(about, dict):
        raise damaged(path, "does not hold the metadata of an Orbax checkpoint.")
    return about


def _is_step(reading: Reading, folder: str) -> bool:
    """Whether a folder is one step or one item. The steps of older releases have no file of their own."""
    if any(reading.kind(f"{folder}/{name}") for name in (_TREE, _STEP)):
        return True
    is_numbered = _STEP_NAME.fullmatch(posixpath.basename(folder)) is not None
    items = (name for name in reading.names_in(folder) if not _STEP_NAME.fullmatch(name)) if is_numbered else ()
    return any(reading.kind(f"{folder}/{name}/{_TREE}") for name in itertools.islice(items, _MOST_TRIED))


def _lacks_commit(reading: Reading, folder: str) -> bool:
    """Whether a step says that it has begun, and not that it has ended. Older releases write neither of the two."""
    if reading.kind(f"{folder}/{_COMMITTED}"):
        return False
    return _step_metadata(reading, folder).get("commit_timestamp_nsecs", 0) is None


def _latest_step(reading: Reading, run: str) -> str | None:
    """The folder of the finished step with the highest number, if this is a manager's folder."""
    names = reading.names_in(run)
    numbered = sorted(filter(None, map(_STEP_NAME.fullmatch, names)), key=lambda name: int(name[2]), reverse=True)
    series: dict[str | None, list[str]] = {}
    for name in numbered:
        series.setdefault(name[1], []).append(f"{run}/{name[0]}")
    longest = sorted(series.values(), key=len, reverse=True)[:_MOST_TRIED]
    found = [steps for steps in longest if any(_is_step(reading, step) for step in steps[:_NEWEST_STEPS])]
    if len(found) > 1:
        latest = listed(posixpath.basename(steps[0]) for steps in found)
        raise CheckpointNotFoundError(f"{shown(run)} holds the steps of several runs. Name one: {latest}.")
    steps = [step for step in found[0] if reading.kind(step) == "folder"] if found else []
    unfinished = [name for name in names if _TEMPORARY in name]
    for position, step in enumerate(steps):
        if _is_finished(reading, step, steps[position + 1 : position + _NEWEST_STEPS]):
            if position:
                warn(f"{shown(step)} is opened, because Orbax has not finished {listed(steps[:position])}.")
            return step
        unfinished.append(posixpath.basename(step))
    if unfinished:
        raise CheckpointNotFoundError(
            f"{shown(run)} holds only saves that Orbax has not finished: {listed(unfinished)}."
        )
    return None


def _is_finished(reading: Reading, step: str, earlier: list[str]) -> bool:
    """Orbax renames a finished step where it can. On Google Cloud Storage it writes a last file instead."""
    if reading.kind(f"{step}/{_COMMITTED}"):
        return True
    if step.startswith("gs://") or _lacks_commit(reading, step):
        return False
    return bool(reading.kind(f"{step}/{_STEP}")) or not any(reading.kind(f"{one}/{_COMMITTED}") for one in earlier)


def _refuse_first_format(reading: Reading, folder: str) -> None:
    if reading.kind(f"{folder}/checkpoint") == "file" and reading.kind(f"{folder}/{ocdbt.MANIFEST}"):
        raise unsupported(folder, f"an Orbax checkpoint with its tree in a msgpack file, and no {_TREE}", _AGAIN)
    if reading.kind(f"{folder}/_sharding") or reading.kind(f"{folder}/ocdbt.process_0"):
        raise damaged(f"{folder}/{_TREE}", "is missing, and the arrays of an Orbax checkpoint are beside it.")


@dataclasses.dataclass
class _UnknownItem:
    """An item that some other handler wrote, such as that of a data loader."""

    handler: str


def _items(reading: Reading, folder: str, handlers: dict[str, Any] | None) -> dict[str, Any]:
    """Each item under its name. Without a record of their handlers, they are the folders that are there."""
    if not handlers:
        names = (name for name in reading.names_in(folder) if reading.kind(f"{folder}/{name}") == "folder")
        handlers = {name: "" for name in names if not name.startswith(".")}
        _refuse_first_format(reading, folder)
    if not handlers:
        raise damaged(f"{folder}/{_TREE}", "is missing, and no folders of items were found either.")
    for name in handlers:
        if not name or "/" in name or name == "." or leads_outside(name):
            raise ValueError(f"{name!r} is no name of an item")
    items = {name: _item(reading, f"{folder}/{name}", handler or "") for name, handler in handlers.items()}
    if unknown := [name for name, item in items.items() if isinstance(item, _UnknownItem)]:
        warn(f"{shown(folder)} has items that are neither trees nor JSON, and they are left out: {listed(unknown)}.")
    return {name: item for name, item in items.items() if name not in unknown}


def _item(reading: Reading, folder: str, handler: str) -> Any:
    kind = handler.rpartition(".")[2]
    if reading.kind(f"{folder}/{_TREE}"):
        return _tree(reading, folder)
    _refuse_first_format(reading, folder)
    if kind.endswith("RandomKeyCheckpointHandler"):
        name = "jax_random_key" if kind.startswith("Jax") else "np_random_key"
        return _items(reading, folder, {name: "PyTreeHandler", f"{name}_metadata": "JsonHandler"})
    if re.fullmatch(r"(Base)?(PyTree|Standard|Array)(Checkpoint)?Handler", kind):
        raise damaged(f"{folder}/{_TREE}", "is missing.")
    is_json = kind in ("JsonCheckpointHandler", "JsonHandler")
    names = [name for name in _JSON_FILES if reading.kind(f"{folder}/{name}") == "file"]
    if is_json and not names:  # The handler can be given another name for its file.
        names = [name for name in reading.names_in(folder) if name not in (_COMMITTED, _STEP)]
    if is_json or (names and not handler):
        return _json(reading, f"{folder}/{names[0] if len(names) == 1 else _JSON_FILES[0]}", _STEP)
    return _UnknownItem(handler)


def _tree(reading: Reading, folder: str) -> Any:
    path = f"{folder}/{_TREE}"
    with parsing(path, "the metadata of an Orbax tree"):
        about = _json(reading, path)
        listed_leaves = about["tree_metadata"].values()
        leaves = [Entry(_route(leaf["key_metadata"]), leaf["value_metadata"]) for leaf in listed_leaves]
        has_arrays = any(not leaf["skip_deserialize"] and leaf["value_type"] != "string" for _, leaf in leaves)
        arrays = _arrays(reading, folder, about) if has_arrays else None
        strings = any(leaf["value_type"] == "string" and not leaf["skip_deserialize"] for _, leaf in leaves)
        texts = _json(reading, f"{folder}/{_STRINGS}", _TREE) if strings else {}

        def loaded(entry: Entry) -> Entry:
            name, kind = path_of(entry.route), entry.value["value_type"]
            if kind in _EMPTY or kind in _ABSENT:
                return Entry(entry.route, _EMPTY[kind]() if kind in _EMPTY else None)
            if entry.value["skip_deserialize"]:
                raise unsupported(folder, f"an Orbax checkpoint with {shown(name)} in a msgpack file", _AGAIN)
            if kind == "string":
                return Entry(entry.route, _string(f"{folder}/{_STRINGS}", texts, name))
            assert arrays is not None
            return Entry(entry.route, _array(arrays, name, kind))

        try:
            tree = build(reading.each(loaded, by_path(leaves).values()))
        except MismatchError as error:
            raise damaged(path, f"holds names that cannot be told apart. {error}") from None
    if arrays:
        arrays.warn_of_missing()
    return tree


def _route(keys: list[dict[str, Any]]) -> Route:
    """Orbax records a tuple as a list, a named tuple as a dict, and every key of a dict as text."""
    if len(keys) > MAX_DEPTH:
        raise ValueError(f"its tree is nested over {MAX_DEPTH} deep")
    kinds = [{1: list, 2: dict}[key["key_type"]] for key in keys]
    return tuple((kind, (int if kind is list else str)(key["key"])) for kind, key in zip(kinds, keys, strict=True))


def _arrays(reading: Reading, folder: str, about: dict[str, Any]) -> ZarrArrays:
    use_ocdbt = about.get("use_ocdbt")
    if use_ocdbt is None:  # Older releases do not record it.
        use_ocdbt = any(reading.kind(f"{folder}/{name}") for name in (ocdbt.MANIFEST, "ocdbt.process_0"))
    store = OcdbtStore(reading, folder) if use_ocdbt else FolderStore(reading, folder, _witness(reading, folder))
    has_every_chunk = bool(about.get("store_array_data_equal_to_fill_value"))
    return ZarrArrays(store, 3 if about.get("use_zarr3") else 2, has_every_chunk)


def _witness(reading: Reading, folder: str) -> OpenedFile:
    """A file that a later save would change. A step's metadata has its time, and a tree's is the same in every save."""
    for step in (folder, posixpath.dirname(folder)):
        with contextlib.suppress(CheckpointError):  # The credentials may be for one item's folder alone.
            if reading.kind(f"{step}/{_STEP}") == "file":
                return reading.aside().file(f"{step}/{_STEP}")
    return reading.file(f"{folder}/{_TREE}")


def _array(arrays: ZarrArrays, name: str, kind: str) -> Any:
    if kind not in ("jax.Array", "np.ndarray", "scalar"):
        layout = f"an Orbax checkpoint with a leaf of the custom type {kind!r}"
        raise unsupported(arrays.store.folder, layout, f"See {shown(name)}.")
    array = arrays.open(name)
    array.numpy = kind == "np.ndarray"
    if kind == "scalar" and array.shape not in ((), (1,)):
        raise ValueError(f"the scalar {name} is a {described(array)}")
    return array.read().item() if kind == "scalar" else array


def _string(path: str, texts: Any, name: str) -> str:
    """Orbax takes a leaf's name for a JSON pointer, in which `/` and `~` have meanings."""
    for key in name.split("/"):
        texts = texts.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(texts, dict) else None
    if not isinstance(texts, str):
        raise damaged(path, f"lacks {shown(name)}, which {_TREE} lists.")
    return texts
