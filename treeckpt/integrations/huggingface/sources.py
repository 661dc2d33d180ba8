"""Opens what `load` and `export` read: a repository of the Hub, a folder, a checkpoint or any tree."""

from __future__ import annotations

import json
import os
import posixpath
import re
from dataclasses import dataclass
from typing import Any

from transformers import GenerationConfig

from treeckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    SettingError,
    listed,
    shown,
)
from treeckpt.formats.files import leads_outside
from treeckpt.integrations.huggingface import private
from treeckpt.options import MiB, Options
from treeckpt.ranks.exchange import Exchange
from treeckpt.restoring.opening import open_on_all_ranks
from treeckpt.restoring.source import source_of
from treeckpt.saving import background
from treeckpt.storage import AccessDeniedError, PathLike, Storage, storage_at
from treeckpt.storage.hub import HubStorage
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

    def generation_config(self, model: Any) -> Any:
        """A model's generation config, if one is beside the weights. Older models have its settings in their config."""
        if not model.can_generate():
            return None
        if (settings := self.read_json(GENERATION_CONFIG)) is not None:
            config = model.generation_config_class.from_dict(settings)
            private.mark_unchanged(config)
            return config
        settings = self.read_json(CONFIG) if model.generation_config_class is GenerationConfig else None
        return None if settings is None else GenerationConfig.from_model_config(settings)


def read_json(folder: Storage, name: str) -> dict[str, Any] | None:
    if not _has_file(folder, name):
        return None
    try:
        content = json.loads(folder.read_whole(name, _MOST_CONFIG_BYTES) or b"")
    except (ValueError, RecursionError) as error:
        raise CorruptCheckpointError(f"{shown(folder.name(name))} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise CorruptCheckpointError(f"{shown(folder.name(name))} holds no JSON object, so it is not a config.")
    return content


def _is_file(storage: Storage) -> bool:
    """A web server may answer for a folder too, so there the name must be that of a file."""
    return bool(storage.is_local or _WEIGHT_FILE.fullmatch(storage.path)) and storage.exists("")


def _has_file(folder: Storage, name: str) -> bool:
    try:
        return folder.exists(name)
    except AccessDeniedError:  # A signed URL is for one file, and a bucket may not say what is absent.
        return False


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
        storage.pin(exchange.agree(None, lambda _: _pinned(storage, source)))
        if _is_file(storage):
            if where.variant is not None:
                raise SettingError(f"variant picks a file in a folder, and {shown(storage.path)} is a file.")
            # In Hugging Face's cache, a file is a link to a folder that has no config.
            folder = storage.at(posixpath.dirname(storage.absolute(source)))
            weights: PathLike = source if storage.is_local else storage
        else:
            folder, weights = storage, _weights_in(storage, where.variant)
        source = open_on_all_ranks(weights, exchange, options)
    elif where != HubLocation(token=where.token):
        raise SettingError("revision, subfolder and variant pick files, so they are for a repository id or a path.")
    elif isinstance(source, Checkpoint):
        storage = storage_at(source.path, options)
        folder = storage.at(posixpath.dirname(source.path)) if _is_file(storage) else storage

    opened = source_of(source, exchange.rank, at)
    if at is None and None not in opened.modules and (len(opened.modules) == 1 or "model" in opened.modules):
        opened = source_of(source, exchange.rank, "model" if "model" in opened.modules else opened.modules[0])
    values = {path: value for path, (_, value) in opened.entries.items() if not is_empty(value)}
    for name in extra_files:
        if folder is not None and folder.exists(name):
            values |= dict(open_on_all_ranks(folder.child(name), exchange, options))
    is_hub_format = isinstance(source, Checkpoint) and source.format in ("safetensors", "torch")
    return StoredModel(opened.name, values, None in opened.modules, is_hub_format, folder)


def configs_at(path: str | os.PathLike[str], options: Options, where: HubLocation | None = None) -> StoredModel:
    """A folder or repository of which only the config files are wanted. The path may be that of a config itself."""
    folder = _storage_of(path, where or HubLocation(), options)
    if posixpath.basename(folder.absolute(path)) in (CONFIG, ADAPTER_CONFIG):
        folder = folder.at(posixpath.dirname(folder.absolute(path)))
    return StoredModel(folder.path, {}, False, False, folder)


def location_of_base(adapter_config: Any) -> HubLocation:
    """As for PEFT's auto classes, the revision in an adapter's config counts only if the base is a repository."""
    return HubLocation(adapter_config.revision if _is_repository(adapter_config.base_model_name_or_path) else None)


def _is_repository(source: PathLike) -> bool:
    """As for `from_pretrained`, a local path comes before a repository of the same name."""
    return isinstance(source, str) and bool(_REPOSITORY_ID.fullmatch(source)) and not os.path.lexists(source)


def _storage_of(source: PathLike, where: HubLocation, options: Options) -> Storage:
    if isinstance(source, str) and source.startswith("hf://") and where.revision is None:
        storage: Storage = HubStorage(source, options, where.token)
    elif isinstance(source, str) and _is_repository(source):
        storage = HubStorage.of(source, options, revision=where.revision, token=where.token)
    elif where.revision is None:
        storage = storage_at(source, options)
    else:
        raise SettingError("revision is for a repository id, and the source is a path or a URL.")
    return storage.child(where.subfolder.strip("/")) if where.subfolder else storage


def _pinned(storage: Storage, source: PathLike) -> Any:
    """The commit that all ranks will read. A mistyped path such as runs/100 first shows here."""
    try:
        return storage.pinned()
    except CheckpointError as error:
        if "://" in os.fspath(source):
            raise
        raise type(error)(
            f"There is no folder {shown(os.fspath(source))}, so it is a repository id. {error}"
        ) from error


def _weights_in(folder: Storage, variant: str | None) -> Storage:
    """The path to open for a folder's weights."""
    if named := (read_json(folder, CONFIG) or {}).get("transformers_weights"):
        if not isinstance(named, str) or leads_outside(named):
            raise CorruptCheckpointError(f"{shown(folder.name(CONFIG))} names {named!r}, which is outside its folder.")
        return folder.child(named)
    if variant is None:
        return folder
    names = [name.format(variant) for name in _VARIANT_FILES]
    if found := next(filter(folder.exists, names), None):
        return folder.child(found)
    raise CheckpointNotFoundError(f"{shown(folder.path)} has no variant {variant!r}: none of {listed(names)} is there.")
