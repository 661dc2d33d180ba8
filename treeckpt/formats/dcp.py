"""Reads a folder of `torch.distributed.checkpoint`: a pickled index, and files of `torch.save` items end to end."""

from __future__ import annotations

import io
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from treeckpt.errors import CheckpointNotFoundError, shown
from treeckpt.formats import torch_file
from treeckpt.formats.arrays import Piece, PiecewiseArray, checked_shape, naturals
from treeckpt.formats.files import Extent, OpenedFile, Reading, damaged, parsing, unsupported
from treeckpt.formats.per_rank import NOTE, regrouped
from treeckpt.formats.pickle_records import RecordingUnpickler
from treeckpt.formats.pickles import plain
from treeckpt.formats.rank_files import same
from treeckpt.formats.subclass_shards import joined
from treeckpt.layout.box import Box, Shape, cover_fault
from treeckpt.tree.bits import ITEMSIZE, Bits
from treeckpt.tree.checkpoint import Checkpoint
from treeckpt.tree.leaf import LazyArray, described
from treeckpt.tree.notes import merged
from treeckpt.tree.parts import saved_label
from treeckpt.tree.paths import Entry, build

_INDEX = ".metadata"
_LIGHTNING = "meta.pt"  # Lightning's distributed strategies put all but the weights and optimizers here.
_DATA = re.compile(r"__(\d+)_\d+\.distcp")
_HEAD_BYTES = 256
_FLAT = re.compile(r"(state|param_groups)\.(.+)\.([^.]+)")
_CONVERT = "Convert it with torch.distributed.checkpoint.format_utils, or load it and save it with treeckpt."


def read(reading: Reading, path: str, forced: bool) -> Checkpoint | None:
    # The last item of a data file would pass for all of the checkpoint.
    if path.endswith((".distcp", f"/{_INDEX}")) and reading.kind(path) == "file":
        raise CheckpointNotFoundError(f"{shown(path)} is only a part of a DCP checkpoint. Open its folder.")
    names = reading.names_in(path, [_INDEX, f"__0{_INDEX}", "__0_0.distcp"])
    if not any(name.endswith(".distcp") for name in names) and reading.kind(f"{path}/{_INDEX}") != "file":
        return None
    if _INDEX not in names and f"__0{_INDEX}" in names:
        raise unsupported(path, "a DCP checkpoint with an index for each rank (use_collectives=False)", _CONVERT)
    if _INDEX not in names:
        raise damaged(f"{path}/{_INDEX}", "is missing: the save did not finish, or a copy left out hidden files.")
    index = reading.file(f"{path}/{_INDEX}")
    with parsing(index.path, "the index of a DCP checkpoint"):
        record = RecordingUnpickler(io.BytesIO(index.read(0, index.size))).load()
        content, _ = plain(record, index.size, dict[str, Extent]().__getitem__)
        items = _items(reading, index, content["storage_data"])

        def entry(name: str) -> Entry:
            keys = (content.get("planner_data") or {}).get(name, (name,))
            route = tuple((list if isinstance(key, int) else dict, key) for key in keys)
            about = content["state_dict_metadata"][name]
            if "chunks" in about:
                return Entry(route, _array(reading, index, items, name, about))
            return Entry(route, torch_file.load(reading, *items[name, None]))

        tree = regrouped(_unflattened(build(reading.each(entry, content["state_dict_metadata"]))), content.get(NOTE))
    if reading.kind(f"{path}/{_LIGHTNING}"):
        tree = torch_file.load(reading, reading.file(f"{path}/{_LIGHTNING}")) | tree
    world_size = _world_size(reading, path, names, {item.file.path for item in items.values()})
    return Checkpoint(path, "dcp", tree, world_size=world_size, _notes=merged(reading.notes))


def _world_size(reading: Reading, folder: str, names: Sequence[str], used: set[str]) -> int:
    """A rank with nothing to write leaves an empty file, and an earlier save to this folder may have left others."""

    def is_empty(name: str) -> bool:
        return reading.status(f"{folder}/{name}")[:2] == ("file", 0)

    size = 1 + max(map(_rank, used), default=0)
    while not reading.storage.can_list and is_empty(f"__{size}_0.distcp"):
        size += 1
    return max([size, *(_rank(name) + 1 for name in names if _rank(name) >= size and is_empty(name))])


def _unflattened(node: Any) -> Any:
    """The tree with `flatten_optimizer_state_dict` undone. Parameters with equal settings form a group."""
    if not isinstance(node, dict):
        return list(map(_unflattened, node)) if isinstance(node, list) else node
    keys = [key for key in (_FLAT.fullmatch(str(key)) for key in node) if key]
    # An ordinary optimizer whose keys were joined has numbered groups, which list their members.
    listed = [key[0] for key in keys if key[1] == "param_groups"]
    if len(keys) < len(node) or not listed or any(re.match(r"param_groups\.\d+\.params\b", key) for key in listed):
        return {key: _unflattened(value) for key, value in node.items()}
    parts: dict[str, dict[str, Any]] = {"state": {}, "param_groups": {}}
    for key in keys:
        parts[key[1]].setdefault(key[2], {})[key[3]] = node[key[0]]
    groups: list[tuple[Any, dict[str, bool]]] = []
    for name, own in parts["param_groups"].items():
        for settings, members in groups:
            if same(settings, own):
                members[name] = True
                break
        else:
            groups.append((own, {name: True}))
    return parts | {"param_groups": [settings | {"params": members} for settings, members in groups]}


def _rank(path: str) -> int:
    found = _DATA.fullmatch(path.rpartition("/")[2])
    return int(found[1]) if found else 0


class _DcpItem(NamedTuple):
    """Where one `torch.save` archive lies."""

    file: OpenedFile
    start: int
    size: int


def _items(reading: Reading, index: OpenedFile, places: dict[Any, Any]) -> dict[Any, _DcpItem]:
    """The items by name and offset, once each file is shown to end with its last."""
    ends: dict[str, int] = {}
    for place in places.values():
        if extensions := place.get("transform_descriptors"):
            raise unsupported(index.path, f"from a DCP save with the stream extensions {extensions!r}", _CONVERT)
        name, end = place["relative_path"], sum(naturals([place["offset"], place["length"]]))
        ends[name] = max(ends.get(name, 0), end)

    def checked(name: str) -> OpenedFile:
        file = reading.member(index.path, name)
        if file.size != ends[name] and file.head[8:9] == b"{":
            raise unsupported(file.path, "DCP data in the safetensors serialization", _CONVERT)
        if file.size != ends[name]:
            cause = "is truncated, or from another save" if file.size < ends[name] else "is from another save"
            raise damaged(file.path, f"{cause}: it has {file.size} bytes, and {_INDEX} accounts for {ends[name]}.")
        return file

    files = dict(zip(ends, reading.each(checked, ends), strict=True))
    return {key: _DcpItem(files[at["relative_path"]], at["offset"], at["length"]) for key, at in places.items()}


def _array(reading: Reading, index: OpenedFile, items: dict[Any, _DcpItem], name: str, about: Any) -> Any:
    properties, shape = about["properties"], checked_shape(about["size"])
    dtype = str(properties["dtype"] if "dtype" in properties else properties["__state__"][0]).removeprefix("torch.")
    if dtype not in ITEMSIZE:
        raise ValueError(f"{name} has the dtype {dtype}")
    chunks = (Box.at(naturals(chunk["offsets"]), naturals(chunk["sizes"])) for chunk in about["chunks"])
    boxes = [box for box in dict.fromkeys(chunks) if box.size]
    if not all(box.fits(shape) for box in boxes) or cover_fault(shape, boxes):
        raise damaged(index.path, f"lists shards of {shown(name)} that do not cover its shape {shape} exactly once.")
    # The index describes a subclass as a plain tensor. Only its items show what it is.
    if any(_may_be_subclass(items[name, box.start]) for box in boxes[:1]):
        loaded = {box: torch_file.load(reading, *items[name, box.start]) for box in boxes}
        if any(map(saved_label, loaded.values())):
            return joined(loaded, shape, [_rank(items[name, box.start].file.path) for box in boxes])
    shards = {box: _DcpShard(reading, items[name, box.start], name, box.shape, dtype) for box in boxes}
    reading.checks += [shard.open for shard in shards.values()]
    pieces = [Piece(box, shard, _rank(shard.item.file.path)) for box, shard in shards.items()]
    return PiecewiseArray(shape, dtype, pieces.__iter__)


def _may_be_subclass(item: _DcpItem) -> bool:
    """An archive begins with its pickle, and that with the function which rebuilds the tensor."""
    return b"_rebuild_from_type" in item.file.read(item.start, min(item.size, _HEAD_BYTES))


class _DcpShard(LazyArray):
    """An item that is parsed when it is first read, so that a rank pays only for the shards that it wants."""

    def __init__(self, reading: Reading, item: _DcpItem, name: str, shape: Shape, dtype: str) -> None:
        self._reading, self.item, self._name, self.shape, self.dtype_name = reading, item, name, shape, dtype
        self._array: LazyArray | None = None
        self.is_remote = item.file.is_remote
        if self.nbytes > item.size:  # Look now, before anything allocates what the index claims.
            self.open()

    def open(self) -> LazyArray:
        if self._array is None:
            found = torch_file.load(self._reading, *self.item)
            if not (isinstance(found, LazyArray) and described(found) == described(self)):
                wanted = f"the {described(self)} of {shown(self._name)} that {_INDEX} lists"
                raise damaged(self.item.file.path, f"does not hold {wanted}. Is it from another save?")
            self._array = found
        return self._array

    def fill(self, box: Box, out: Bits) -> None:
        self.open().fill(box, out)
