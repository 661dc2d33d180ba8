"""Lists an OCDBT store, which is a B-tree from keys to small values, or to ranges of the files in its folder."""

from __future__ import annotations

from typing import Any, NamedTuple
from urllib.parse import unquote

from treeckpt.formats.files import Extent, OpenedFile, Reading, damaged, parsing, unsupported
from treeckpt.options import MiB
from treeckpt.store.decoding import ocdbt_manifest, ocdbt_node
from treeckpt.tree.paths import MAX_DEPTH

MANIFEST = "manifest.ocdbt"
_MOST_NODE_BYTES = 256 * MiB  # Orbax allows a node 100 MB.
_MOST_KEYS = 10_000_000
_HEADER_BYTES = 14  # A magic number, the length, the version, and whether zstd follows.
_ZSTD_BLOCK_BYTES = 128 * 1024


class _Location(NamedTuple):
    """A range of a file. The files that a node names are relative to the node's own `base`."""

    base: str
    name: str
    start: int
    size: int


def values(reading: Reading, folder: str) -> dict[str, Extent | bytes]:
    """The latest version of the store, once every file that it names is shown to be long enough."""
    manifest = reading.file(f"{folder}/{MANIFEST}")
    with parsing(manifest.path, "an OCDBT manifest"):
        latest = ocdbt_manifest(_encoded(manifest, 0, manifest.size))["versions"][-1]
        if latest["root_height"] > MAX_DEPTH:
            raise ValueError(f"its tree is over {MAX_DEPTH} deep")
        root = latest["root"].get("location")
        level = [(b"", _location(root, ""))] if root else []
        found: dict[str, _Location | bytes] = {}
        seen: set[_Location] = set()
        for height in range(latest["root_height"], -1, -1):
            nodes = reading.each(lambda item: _node(reading, manifest, item[1]), level)
            parents, level = level, []
            for (prefix, place), node in zip(parents, nodes, strict=True):
                if node["height"] != height or place in seen:
                    raise damaged(f"{folder}/{place.name}", f"does not hold the node that {MANIFEST} leads to.")
                seen.add(place)
                for entry in node["entries"]:
                    if height:
                        level.append(
                            (prefix + entry["subtree_common_prefix"], _location(entry["location"], place.base))
                        )
                    else:
                        found[(prefix + entry["key"]).decode()] = _value(entry, place.base)
                if len(found) + len(level) > _MOST_KEYS:
                    raise unsupported(folder, f"an OCDBT store of over {_MOST_KEYS} keys", "Save fewer, larger chunks.")
    return _as_extents(reading, manifest, found)


def _value(entry: Any, base: str) -> _Location | bytes:
    return bytes(entry["inline_value"]) if "inline_value" in entry else _location(entry["indirect_value"], base)


def _location(text: str, above: str) -> _Location:
    _, base, name, start, size = map(unquote, text.split(":"))
    return _Location(above + base, above + base + name, int(start), int(size))


def _node(reading: Reading, manifest: OpenedFile, place: _Location) -> Any:
    file = reading.member(manifest.path, place.name)
    with parsing(file.path, "a file of an OCDBT store"):
        return ocdbt_node(_encoded(file, place.start, place.size))


def _as_extents(reading: Reading, manifest: OpenedFile, found: dict[str, _Location | bytes]) -> dict[str, Any]:
    ends: dict[str, int] = {}
    for place in found.values():
        if isinstance(place, _Location):
            ends[place.name] = max(ends.get(place.name, 0), place.start + place.size)

    def checked(name: str) -> OpenedFile:
        file = reading.member(manifest.path, name)
        file.require_range(0, ends[name])
        return file

    files = dict(zip(ends, reading.each(checked, ends), strict=True))
    return {
        key: Extent(files[place.name], key, place.start, place.size) if isinstance(place, _Location) else place
        for key, place in found.items()
    }


def _encoded(file: OpenedFile, start: int, size: int) -> bytes:
    """The bytes of a manifest or a node, unless TensorStore would inflate them to very many."""
    file.require_range(start, size)
    if size <= _MOST_NODE_BYTES:
        data = file.read(start, size)
        if data[_HEADER_BYTES - 1] != 1 or _most_inflated(memoryview(data)[_HEADER_BYTES:]) <= _MOST_NODE_BYTES:
            return data
    layout = f"a file of an OCDBT store with a node of over {_MOST_NODE_BYTES // MiB} MiB"
    raise unsupported(file.path, layout, "Orbax writes no such node.")


def _most_inflated(frame: memoryview) -> int:
    """The most bytes that a zstd frame can hold, from the headers of its blocks. RFC 8878 gives the layout."""
    flags = frame[4]
    is_single_segment = flags >> 5 & 1
    position = 6 - is_single_segment + (0, 1, 2, 4)[flags & 3] + (is_single_segment, 2, 4, 8)[flags >> 6]
    total, is_last = 0, False
    while position < len(frame) and not is_last and total <= _MOST_NODE_BYTES:
        header = int.from_bytes(frame[position : position + 3], "little")
        is_last, kind, size = bool(header & 1), header >> 1 & 3, header >> 3
        position += 3 + (1 if kind == 1 else size)  # A block of kind 1 repeats one byte.
        total += _ZSTD_BLOCK_BYTES
    return total
