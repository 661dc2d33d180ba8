"""Reads Megatron-Core's `torch_dist` format: a DCP folder of the sharded arrays, and the state that is not sharded.

Megatron calls the latter the common state. It is the file `common.pt`, or in later versions one object of the DCP.
"""

from __future__ import annotations

import dataclasses
import hashlib
import re
from functools import partial
from typing import Any

from treeckpt.errors import MismatchError, listed, shown, warn
from treeckpt.formats import dcp, torch_file
from treeckpt.formats.files import OpenedFile, Reading, damaged, parsing, unsupported
from treeckpt.formats.safetensors_file import read_json
from treeckpt.options import MiB
from treeckpt.tree.checkpoint import Checkpoint, leaves_by_path
from treeckpt.tree.leaf import LazyArray

TRACKER = "latest_checkpointed_iteration.txt"
_CONFIG = "metadata.json"
_COMMON_FILE = "common.pt"
_COMMON_OBJECT = "common_state/shard_0_1"
_INTEGRITY = "integrity.json"
_BUCKET = re.compile(r"optimizer\.distributed\.dp_group_idx_\d+\.(gbuf_idx_|param_state)")
_SLOT = re.compile(r"optimizer\.state\.(?:exp_avg|exp_avg_sq|param|fp32_param)\.(.+)")
_HASHED_BYTES = 4 * MiB


def read(reading: Reading, path: str, forced: bool) -> Checkpoint | None:
    """The checkpoint in an iteration's folder, or the latest one of a run."""
    if reading.kind(path) == "file":
        return None
    folder = _latest_folder(reading, path) or (path if forced or _has_config(reading, path) else None)
    if folder is None:
        return None
    _refuse_other_backends(reading, folder)
    sharded = dcp.read(reading, folder, forced)
    if sharded is None:
        if folder != path or _has_config(reading, folder):
            raise damaged(f"{folder}/.metadata", "is missing, and so are the data files that it would list.")
        return None
    if not reading.kind(f"{folder}/{_CONFIG}"):
        other = "Megatron's other formats, torch_dcp and fsdp_dtensor, open with the format 'dcp'."
        raise damaged(f"{folder}/{_CONFIG}", f"is missing, so the save did not finish. {other}")
    tree = _with_common_state(reading, folder, dict(sharded._stored))
    _warn_of_flat_moments(folder, tree)
    if reading.kind(f"{folder}/{_INTEGRITY}"):
        reading.checks.append(partial(_list_digest_checks, reading, folder))
    return dataclasses.replace(sharded, path=folder, format="megatron", _stored=tree)


def left_out(reading: Reading, path: str, opened_as: str) -> str | None:
    """What an iteration's folder holds beyond its tree as a DCP checkpoint."""
    has_more = opened_as == "dcp" and reading.kind(f"{path}/{_COMMON_FILE}") and _has_config(reading, path)
    return f"Megatron's common state, in {_COMMON_FILE}" if has_more else None


def latest_iteration(reading: Reading, run: str) -> str | None:
    """What the tracker file in a run's folder says, which is a number or `release`. verl writes such a file too."""
    if reading.kind(f"{run}/{TRACKER}") != "file":
        return None
    file = reading.file(f"{run}/{TRACKER}")
    text = file.read(0, min(file.size, 64)).decode("utf-8-sig", "replace").strip()
    if not re.fullmatch(r"[0-9]{1,18}|release", text):
        raise damaged(file.path, f"should hold the number of an iteration, and holds {text!r}.")
    return text if text == "release" else str(int(text))


def _latest_folder(reading: Reading, run: str) -> str | None:
    iteration = latest_iteration(reading, run)
    if iteration is None:
        return None
    folder = f"{run}/release" if iteration == "release" else f"{run}/iter_{int(iteration):07d}"
    if not (reading.kind(f"{folder}/{_CONFIG}") or reading.kind(folder)):
        raise damaged(f"{run}/{TRACKER}", f"names the iteration {iteration}, and there is no checkpoint of it.")
    return folder


def _has_config(reading: Reading, folder: str) -> bool:
    """Whether a folder has Megatron's `metadata.json`. Many other tools write a file of that name."""
    status = reading.status(f"{folder}/{_CONFIG}")
    if status.kind != "file" or not 0 < status.size <= 4096:
        return False
    file = reading.aside().file(f"{folder}/{_CONFIG}")
    return b'"sharded_backend"' in file.read(0, file.size)


def _refuse_other_backends(reading: Reading, folder: str) -> None:
    advice = "Load it in Megatron, and save it with --ckpt-format torch_dist."
    if reading.kind(f"{folder}/{_CONFIG}"):
        file = reading.file(f"{folder}/{_CONFIG}")
        with parsing(file.path, "the metadata of a Megatron checkpoint"):
            config = read_json(file, 0, file.size)
            backend, version = config["sharded_backend"], config.get("sharded_backend_version", 1)
        if (backend, version) != ("torch_dist", 1):
            raise unsupported(folder, f"a Megatron checkpoint of the backend {backend!r}, version {version!r}", advice)
    elif any(name.startswith("mp_rank_") for name in reading.names_in(folder)):
        raise unsupported(folder, "a Megatron checkpoint with a torch.save file for each model-parallel rank", advice)


def _with_common_state(reading: Reading, folder: str, arrays: dict[Any, Any]) -> dict[Any, Any]:
    """One tree for both forms of the common state. Megatron too prefers the file where a folder has both."""
    stored, home = arrays.pop(_COMMON_OBJECT, None), f"{folder}/{_COMMON_FILE}"
    if stored is None or reading.kind(home):
        common = torch_file.load(reading, reading.file(home))
    else:
        (common,), home = stored, f"{folder}/.metadata"
    if not isinstance(common, dict):
        raise damaged(home, "does not hold Megatron's common state, which is a dict.")
    try:
        if both := common.keys() & arrays.keys():
            raise MismatchError(f"Both have {listed(sorted(map(str, both)))}.")
        leaves_by_path(arrays | common)
    except MismatchError as error:
        raise damaged(home, f"holds a common state that does not belong with the arrays. {error}") from None
    return arrays | common


def _warn_of_flat_moments(folder: str, tree: dict[Any, Any]) -> None:
    def is_flat(name: str, value: Any) -> bool:
        slot = _SLOT.search(name)
        weight = tree.get(slot[1]) if slot else None
        if isinstance(value, LazyArray) and isinstance(weight, LazyArray):
            return value.shape != weight.shape
        return _BUCKET.search(name) is not None

    if flat := [name for name, value in tree.items() if is_flat(str(name), value)]:
        warn(
            f"{shown(folder)} holds the optimizer's moments in flat buffers that cannot be matched with the weights. "
            f"They are shown as stored, and their padding may hold any values: {listed(flat, 3)}. Megatron saves them "
            "by name and in the weights' shapes with --dist-ckpt-optim-fully-reshardable."
        )


def _list_digest_checks(reading: Reading, folder: str) -> None:
    """Have `verify` compare each file with the SHA-256 digest that Megatron recorded for it."""
    listing = reading.file(f"{folder}/{_INTEGRITY}")
    with parsing(listing.path, "a list of SHA-256 digests"):
        content = read_json(listing, 0, listing.size)
        if content.get("algorithm", "sha256") != "sha256":
            raise ValueError(f"its algorithm is {content['algorithm']!r}")

        def check(name: str) -> None:
            file = reading.file(f"{folder}/{name}", _INTEGRITY, may_be_empty=True)
            if _sha256(file) != content["files"][name]:
                raise damaged(file.path, f"does not match its digest in {_INTEGRITY}.")

        if any("/" in name for name in content["files"]):
            raise ValueError("it names a file in another folder")
        reading.checks += [partial(check, name) for name in content["files"]]


def _sha256(file: OpenedFile) -> str:
    hasher = hashlib.sha256()
    for start in range(0, file.size, _HASHED_BYTES):
        hasher.update(file.read(start, min(_HASHED_BYTES, file.size - start)))
    return hasher.hexdigest()
