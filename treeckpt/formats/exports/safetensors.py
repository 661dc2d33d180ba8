"""One safetensors file, or a Hugging Face folder of shards with their index."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from treeckpt.errors import UnsupportedLeafError, listed
from treeckpt.formats.exports.files import ExportFiles, ExportTarget, FileWriter, SlabReader, batches, raw
from treeckpt.formats.per_rank import noted
from treeckpt.formats.safetensors_file import DTYPES, MAX_JSON_BYTES, VALUES
from treeckpt.tree.checkpoint import Checkpoint
from treeckpt.tree.leaf import LazyArray, described
from treeckpt.tree.paths import entries, is_empty
from treeckpt.tree.scalars import encode

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
MAX_SHARD_BYTES = 5_000_000_000
_CODES = {dtype: code for code, dtype in DTYPES.items()}


def target(path: Path) -> ExportTarget:
    if path.suffix == ".safetensors":
        return ExportTarget.file(path)
    shard = r"model(\.safetensors)?-\d+-of-\d+(\.[0-9a-f]{8})?\.safetensors"
    return ExportTarget(path, True, rf"model\.safetensors(\.index\.json)?|{shard}", (SINGLE, INDEX))


def files(tree: Any, target: ExportTarget, source: Checkpoint | None, max_shard_bytes: int | None) -> ExportFiles:
    """Every name of a tie gets its own copy, since the format has no way to share bytes."""
    leaves = {path: value for path, (_, value) in entries(tree).items()}
    arrays = {path: value for path, value in leaves.items() if isinstance(value, LazyArray)}
    _require_storable(arrays)
    kept = source.metadata if source is not None and isinstance(source.metadata, Mapping) else {}
    notes = {key: value for key, value in kept.items() if type(key) is type(value) is str and _is_text(key + value)}
    notes["format"] = "pt"
    values = {
        path: {"empty": type(value).__name__} if is_empty(value) else encode(value)
        for path, value in leaves.items()
        if path not in arrays and (path or not is_empty(value))
    }
    first = notes | ({VALUES: json.dumps(values)} if values else {}) | noted(tree)
    sizes = [array.nbytes for array in arrays.values()]
    shards = [dict(batch) for batch in batches(arrays.items(), sizes, max_shard_bytes or MAX_SHARD_BYTES)]
    if len(shards) == 1 or not target.is_folder:
        return ExportFiles({SINGLE if target.is_folder else target.path.name: _writer(arrays, first)}, sum(sizes))
    named = {f"model-{n:05}-of-{len(shards):05}.safetensors": shard for n, shard in enumerate(shards, 1)}

    def index(names: dict[str, str]) -> bytes:
        homes = {path: names[name] for name, shard in named.items() for path in shard}
        return json.dumps({"metadata": {"total_size": sum(sizes)}, "weight_map": homes}, indent=2).encode() + b"\n"

    writers = {name: _writer(shard, first if shard is shards[0] else notes) for name, shard in named.items()}
    return ExportFiles(writers, sum(sizes), (INDEX, index))


def _require_storable(arrays: dict[str, LazyArray]) -> None:
    if names := [path for path in arrays if path in ("", "__metadata__") or not _is_text(path)]:
        raise UnsupportedLeafError(
            f"safetensors has no name for the array at {listed(names)}. Put it in a dict under another key."
        )
    if odd := [
        f"{path} ({described(array)})"
        for path, array in arrays.items()
        if array.dtype_name not in _CODES or (_CODES[array.dtype_name] == "F4" and not array.shape)
    ]:
        raise UnsupportedLeafError(
            f"safetensors has no dtype for {listed(odd)}. Drop them with treeckpt.transforms, or use format='torch'."
        )


def _is_text(name: str) -> bool:
    return name.encode(errors="replace").decode() == name


def _writer(arrays: dict[str, LazyArray], notes: dict[str, str]) -> FileWriter:
    # The format allows no gaps, so only this order aligns every array.
    ordered = dict(sorted(arrays.items(), key=lambda item: -item[1].itemsize))
    header: dict[str, Any] = {"__metadata__": notes} | dict.fromkeys(arrays)  # It lists them in the tree's order.
    offset = 0
    for path, array in ordered.items():
        code, shape = _CODES[array.dtype_name], list(array.shape)
        if code == "F4":  # Torch counts pairs.
            shape[-1] *= 2
        header[path] = {"dtype": code, "shape": shape, "data_offsets": [offset, offset + array.nbytes]}
        offset += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_JSON_BYTES:
        raise UnsupportedLeafError(
            f"The names and plain values take {len(text)} bytes, and a safetensors header holds {MAX_JSON_BYTES}. "
            "Export only the weights, with at=, or use format='torch'."
        )

    def write(file: BinaryIO, reader: SlabReader) -> None:
        file.write(len(text).to_bytes(8, "little") + text)
        for slabs in reader.read(list(ordered.values())):
            file.writelines(raw(bits) for _, bits in slabs)

    return write
