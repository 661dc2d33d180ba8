"""Opens what `load` and `export` read: a repository of the Hub, a folder, a checkpoint or any tree."""

from __future__ import annotations

import json
import os
import posixpath
import re
from dataclasses import dataclass
from typing import Any

from transformers import GenerationConfig

from treeckpt.api.open import open
from treeckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, RankError, SettingError, listed, shown
from treeckpt.integrations.huggingface import private
from treeckpt.options import MiB, Options
from treeckpt.ranks.exchange import Exchange
from treeckpt.restoring.source import source_of
from treeckpt.saving import background
from treeckpt.storage import Storage, storage_at
from treeckpt.tree.bits import digest
from treeckpt.tree.checkpoint import Checkpoint
from treeckpt.tree.paths import is_empty

CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG = "config.json", "generation_config.json", "adapter_config.json"
_REPOSITORY_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_WEIGHT_FILE = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|json)")
_VARIANT_FILES = (
    "model.{}.safetensors",
    "model.safetensors.index.{}.json",
    "pytorch_model.{}.bin",
    "pytorch_model.bin.index.{}.json",
)
_MOST_CONFIG_BYTES = 64 * MiB


@dataclass(frozen=True)
class HubLocation:
    """The arguments of `from_pretrained` that pick files."""

    revision: str | None = None
    subfolder: str | None = None
    variant: str | None = None
    token: str | bool | None = None


@dataclass(frozen=True)
class StoredModel:
    """A model's weights as a source has them.

    Attributes:
        name: What messages call it.
        values: Its leaves by path.
        is_from_module: Whether treeckpt took it from a live module, so that it is not in the Hub's layout.
        is_hub_format: Whether it is in safetensors files or those of `torch.save`.
        folder: Where its config files would be.
    """

    name: str
    values: dict[str, Any]
    is_from_module: bool
    is_hub_format: bool
    folder: Storage | None

    def read_json(self, name: str) -> dict[str, Any] | None:
        """A config file that lies beside the weights, if there is one."""
        return None if self.folder is None else read_json(self.folder, name)

    def generation_config(self) -> Any:
        """The generation config beside the weights. Older models have its settings in their config."""
        if (settings := self.read_json(GENERATION_CONFIG)) is not None:
            config = GenerationConfig.from_dict(settings)
            private.mark_unchanged(config)
            return config
        settings = self.read_json(CONFIG)
        return None if settings is None else GenerationConfig.from_model_config(settings)


def read_json(folder: Storage, name: str) -> dict[str, Any] | None:
    if not folder.exists(name):
        return None
    try:
        content = json.loads(folder.read_whole(name, _MOST_CONFIG_BYTES) or b"")
    except (ValueError, RecursionError) as error:
        raise CorruptCheckpointError(f"{shown(folder.name(name))} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise CorruptCheckpointError(f"{shown(folder.name(name))} holds no JSON object, so it is not a config.")
    return content


def open_model(
    source: Any,
    where: HubLocation,
    at: str | None,
    exchange: Exchange,
    options: Options,
    extra_files: tuple[str, ...] = (),
) -> StoredModel:
    """Open a source without reading its arrays, and make sure that all ranks see the same one."""
    folder = None
    if isinstance(source, str | os.PathLike):
        background.finish()  # It may be replacing this very checkpoint.
        storage = _storage_of(source, where, options)
        is_file = _WEIGHT_FILE.fullmatch(storage.path) and storage.exists("")
        folder = storage.at(posixpath.dirname(storage.absolute(_path_of(source, where)))) if is_file else storage
        source = open(storage.path if is_file else _weights_in(folder, where.variant), options=options)
    elif where != HubLocation(token=where.token):
        raise SettingError("revision, subfolder and variant pick files, so they are for a repository id or a path.")
    elif isinstance(source, Checkpoint):
        storage = storage_at(source.path, options)
        folder = storage.at(posixpath.dirname(source.path)) if _WEIGHT_FILE.fullmatch(source.path) else storage

    opened = source_of(source, exchange.rank, at)
    if at is None and None not in opened.modules and (len(opened.modules) == 1 or "model" in opened.modules):
        opened = source_of(source, exchange.rank, "model" if "model" in opened.modules else opened.modules[0])
    values = {path: value for path, (_, value) in opened.entries.items() if not is_empty(value)}
    for name in extra_files:
        if folder is not None and folder.exists(name):
            values |= dict(open(folder.name(name), options=options))
    is_stored = isinstance(source, Checkpoint)
    if is_stored:
        exchange.agree((source.time, digest(ascii(list(values)).encode())), lambda ranks: _require_same(ranks, source))
    is_hub_format = is_stored and source.format in ("safetensors", "torch")
    return StoredModel(opened.name, values, None in opened.modules, is_hub_format, folder)


def configs_at(path: str | os.PathLike[str], options: Options) -> StoredModel:
    """A folder or repository of which only the config files are wanted. The path may be that of a config itself."""
    folder = _storage_of(path, HubLocation(), options)
    if posixpath.basename(os.fspath(path)) in (CONFIG, ADAPTER_CONFIG):
        folder = folder.at(posixpath.dirname(folder.absolute(path)))
    return StoredModel(folder.path, {}, False, False, folder)


def is_repository_id(source: Any) -> bool:
    """As for `from_pretrained`, a local path of the same name comes first."""
    return isinstance(source, str) and bool(_REPOSITORY_ID.fullmatch(source)) and not os.path.lexists(source)


def _path_of(source: str | os.PathLike[str], where: HubLocation) -> str:
    path = os.fspath(source)
    if is_repository_id(source):
        from huggingface_hub import snapshot_download

        wanted = ["*.json", "*.safetensors"]
        path = snapshot_download(path, revision=where.revision, token=where.token, allow_patterns=wanted)
    elif where.revision is not None:
        raise SettingError(f"revision is for a repository id, and {shown(path)} is a path.")
    return f"{path.rstrip('/')}/{where.subfolder}" if where.subfolder else path


def _storage_of(source: str | os.PathLike[str], where: HubLocation, options: Options) -> Storage:
    return storage_at(_path_of(source, where), options)


def _weights_in(folder: Storage, variant: str | None) -> str:
    """The path to open for a folder's weights."""
    if variant is None:
        return folder.path
    names = [name.format(variant) for name in _VARIANT_FILES]
    if found := next(filter(folder.exists, names), None):
        return folder.name(found)
    raise CheckpointNotFoundError(f"{shown(folder.path)} has no variant {variant!r}: none of {listed(names)} is there.")


def _require_same(ranks: list[Any], checkpoint: Checkpoint) -> None:
    for rank, seen in enumerate(ranks):
        if seen != ranks[0]:
            raise RankError(f"Ranks 0 and {rank} see different files at {shown(checkpoint.path)}.")
