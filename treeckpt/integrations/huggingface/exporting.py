"""`export`: a live model or a checkpoint as the folder that `save_pretrained` writes."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from treeckpt.api.export import FilesOf, export_target, run_export
from treeckpt.errors import CheckpointExistsError, MismatchError, SettingError, UnsupportedLeafError, listed, shown
from treeckpt.formats.exports import safetensors
from treeckpt.formats.exports.files import ExportFiles, ExportTarget, IndexWriter
from treeckpt.integrations.huggingface import private
from treeckpt.integrations.huggingface.adapter_settings import require_original_base
from treeckpt.integrations.huggingface.adapters import adapter_file, merged, require_unmerged
from treeckpt.integrations.huggingface.building import meta_model
from treeckpt.integrations.huggingface.conversions import to_hub
from treeckpt.integrations.huggingface.lazy_tensor import Arrays, cast_array
from treeckpt.integrations.huggingface.model_copy import ModelCopy, copy_modules, put_tensor, tensors_of
from treeckpt.integrations.huggingface.sources import (
    ADAPTER_CONFIG,
    GENERATION_CONFIG,
    HubLocation,
    StoredModel,
    configs_at,
    location_of_base,
    open_model,
)
from treeckpt.integrations.huggingface.weights import ModelWeights, fill_ties, refuse_quantized, weights_for
from treeckpt.live.trainable import TrainablePart
from treeckpt.options import Options
from treeckpt.ranks.exchange import Exchange, open_exchange, same_everywhere
from treeckpt.restoring.source import source_of
from treeckpt.storage import PathLike, storage_at
from treeckpt.tree.checkpoint import Checkpoint
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.paths import entries

ADAPTER_WEIGHTS = "adapter_model.safetensors"
MAX_SHARD_BYTES = 50_000_000_000


def export(
    source: Any,
    path: PathLike,
    *,
    at: str | None = None,
    config: Any = None,
    tokenizer: Any = None,
    dtype: torch.dtype | None = None,
    merge_adapters: bool = False,
    max_shard_bytes: int | None = None,
    overwrite: bool = False,
    options: Options | None = None,
) -> None:
    """Write the folder that `save_pretrained` would, in bounded memory, and whole or not at all.

    With a process group, every rank calls this, and rank 0 writes. A live model is not changed.

    Args:
        source: A transformers or PEFT model, which may be sharded and wrapped. Or a checkpoint of one: a path, a
            repository id, a `Checkpoint` or any tree.
        at: The path of the model within the source. By default it is the one module there, or the one at `"model"`.
        config: For a checkpoint, what it is of: a transformers config, a PEFT config, a model on the meta device, or a
            folder or repository that has a config. By default it is the config beside the checkpoint.
        tokenizer: A tokenizer or a processor, whose files are written too.
        dtype: Convert the floating weights to this.
        merge_adapters: Write the base with its active adapters merged in, and not the adapters' own files.
        max_shard_bytes: The most bytes of tensors in one file: 50 GB by default, as in transformers.
        overwrite: Replace the weights that are in the folder.

    >>> import os, tempfile, transformers
    >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     export(model, folder)
    ...     sorted(os.listdir(folder))
    ['config.json', 'generation_config.json', 'model.safetensors']
    """
    options = options or Options()
    with open_exchange(options, "prepare an export") as exchange:
        _require_settings(at, dtype, max_shard_bytes, merge_adapters)
        if (model := _live_model(source, at)) is not None:
            if config is not None:
                raise SettingError("config is for a checkpoint. A live model is exported with its own.")
            job, tree = HubExport(model, tokenizer, dtype, merge_adapters, max_shard_bytes), model
        else:
            stored = open_model(source, HubLocation(), at, exchange, options)
            model = meta_model(config, stored, options)
            job = HubExport(model, tokenizer, dtype, merge_adapters, max_shard_bytes)
            tree = job.weights_in(stored, config, exchange, options)
        exchange.agree(None, len)
    given = source.path if isinstance(source, Checkpoint) else source
    is_in_place = (
        isinstance(given, str | os.PathLike) and storage_at(given, options).path == storage_at(path, options).path
    )
    job.write(tree, path, overwrite=overwrite, beside_checkpoint=is_in_place, options=options)


def _require_settings(at: Any, dtype: Any, max_shard_bytes: Any, merge_adapters: Any) -> None:
    if not isinstance(at, str | None):
        raise SettingError(f'at is a dotted path, such as "model", not {at!r}.')
    if dtype not in (None, torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise SettingError(f"dtype is torch.bfloat16, torch.float16, torch.float32 or torch.float64, not {dtype!r}.")
    if max_shard_bytes is not None and (type(max_shard_bytes) is not int or max_shard_bytes < 1):
        raise SettingError(f"max_shard_bytes is a whole number of at least 1, not {max_shard_bytes!r}.")
    if not isinstance(merge_adapters, bool):
        raise SettingError(f"merge_adapters is True or False, not {merge_adapters!r}. set_adapter picks the adapters.")


def _live_model(source: Any, at: str | None) -> nn.Module | None:
    """The module at a path of a live tree, if there is one."""
    if at is None and isinstance(source, dict) and isinstance(source.get("model"), nn.Module | TrainablePart):
        at = "model"
    for key in at.split(".") if at else ():
        children = source._modules if isinstance(source, nn.Module) else source
        source = children.get(key) if isinstance(children, dict) else None
    if isinstance(source, TrainablePart):
        return source.module
    return source if isinstance(source, nn.Module) else None


class HubExport:
    """All that an export needs of a model but its weights. Once it is made, the model may change, or be gone."""

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any = None,
        dtype: torch.dtype | None = None,
        merge_adapters: bool = False,
        max_shard_bytes: int | None = None,
    ) -> None:
        self._copy = copy = ModelCopy(model)
        self._dtype, self._merges, self._max_shard_bytes = dtype, merge_adapters, max_shard_bytes or MAX_SHARD_BYTES
        self._writes_base = merge_adapters or not copy.adapters
        if merge_adapters and not copy.adapters:
            raise SettingError("merge_adapters is set, and the model has no PEFT adapter.")
        if merge_adapters:
            require_unmerged(copy)
        if self._writes_base:
            refuse_quantized(copy.base.config.to_dict(), "The model")
        copy.base.config = deepcopy(copy.base.config)
        if copy.base.can_generate():
            copy.base.generation_config = deepcopy(copy.base.generation_config)
        self._adapter_configs = {name: _adapter_config(copy, config) for name, config in copy.adapters.items()}
        if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
            raise SettingError(f"tokenizer is a tokenizer or a processor, not a {type(tokenizer).__name__}.")
        self._tokenizer = {} if tokenizer is None else files_written(tokenizer.save_pretrained)

    def weights_in(self, stored: StoredModel, config: Any, exchange: Exchange, options: Options) -> Any:
        """The model's weights by live name, from a source in any layout. An adapter's base is fetched to merge it."""
        copy = self._copy
        weights = weights_for(copy, stored, next(iter(copy.adapters), "default"), lambda _: False)
        self._require_fit(weights, stored.name)
        if self._merges and not weights.has_base:
            require_original_base(copy.adapters)
            adapter = next(iter(copy.adapters.values()))
            if not adapter.base_model_name_or_path:
                raise MismatchError(
                    f"{shown(stored.name)} has only an adapter, whose config names no base to merge into."
                )
            stored = open_model(adapter.base_model_name_or_path, location_of_base(adapter), None, exchange, options)
            base = weights_for(copy, stored, "default", lambda _: False)
            fill_ties(copy, base.values)
            weights = dataclasses.replace(base, values=base.values | weights.values)
        if weights.conversions is not None:
            private.remember_conversions(copy.base, weights.conversions)
        if self._writes_base:
            self._follow_ties(weights.values, copy.base)
        if copy.base.can_generate() and not _has_generation_config(config, options):
            copy.base.generation_config = stored.generation_config(copy.base) or copy.base.generation_config
        if any(value.storages() for value in weights.values.values() if isinstance(value, LazyArray)):
            return weights.values
        # Rank 0 reads a checkpoint by itself, whereas all ranks would first save a tree.
        return Checkpoint(stored.name, "huggingface", weights.values)

    def _require_fit(self, weights: ModelWeights, source: str) -> None:
        """What has no place would be dropped, and factors of another rank would be scaled wrongly."""
        tensors, kind = tensors_of(self._copy.whole), type(self._copy.base).__name__
        if extra := [*weights.extra, *(name for name in weights.values if name not in self._copy.live.children)]:
            raise MismatchError(
                f"{shown(source)} has tensors that a {kind} of this config lacks: {listed(extra)}. Pass at= or another "
                "config, or drop them with treeckpt.transforms.drop."
            )
        if weights.has_adapter and (faults := _shape_faults(weights.values, tensors)):
            raise MismatchError(f"{shown(source)} does not fit the adapter of this config: {listed(faults)}.")

    def write(
        self,
        tree: Any,
        path: PathLike,
        *,
        at: str | None = None,
        overwrite: bool = False,
        beside_checkpoint: bool = False,
        options: Options,
    ) -> None:
        """Write the folder, given the model or any tree with its live names."""

        def run(source: Any, at: str | None, subfolder: str, files_of: Callable[[Arrays], ExportFiles]) -> None:
            def prepare() -> tuple[ExportTarget, FilesOf]:
                target = export_target(path, options, lambda top: self._target(top / subfolder, beside_checkpoint))
                if self._writes_base and storage_at(target.name, options).exists(ADAPTER_CONFIG):
                    raise CheckpointExistsError(
                        f"{target.name} holds an adapter, which from_pretrained would apply to the export. Choose "
                        "another path."
                    )
                return target, lambda tree, _, __: files_of(_arrays_in(tree))

            settings = self._dtype, self._merges, self._max_shard_bytes
            run_export(source, at, prepare, "safetensors", settings, overwrite, options)

        if self._writes_base:
            run(tree, at, "", self._base_files)
            return
        # The folder's own adapter comes first, since the others' folders lie within it.
        for adapter in sorted(self._adapter_configs, key=lambda name: name != "default"):
            with open_exchange(options, "prepare an export") as exchange:
                exchange.agree(adapter, lambda ranks: same_everywhere(ranks, "the adapters"))
                found = source_of(tree, exchange.rank, at).entries
                arrays = {name: value for name, (_, value) in found.items() if isinstance(value, LazyArray)}
                saved = adapter_file(self._copy, arrays, adapter, options)
                exchange.agree(None, len)
            run(saved, None, "" if adapter == "default" else adapter, self._adapter_files(adapter))

    def _target(self, folder: Path, beside_checkpoint: bool) -> ExportTarget:
        if folder.suffix == ".safetensors":
            raise SettingError(f"{folder} is the name of a file, and this export is a folder with a config.")
        if not self._writes_base:
            return ExportTarget(folder, True, re.escape(ADAPTER_WEIGHTS), (ADAPTER_WEIGHTS,), beside_checkpoint)
        return dataclasses.replace(safetensors.target(folder), beside_checkpoint=beside_checkpoint)

    def _adapter_files(self, adapter: str) -> Callable[[Arrays], ExportFiles]:
        def files_of(arrays: Arrays) -> ExportFiles:
            cast = {name: self._cast(array) for name, array in arrays.items()}
            files = safetensors.files(cast, ExportTarget.file(Path(ADAPTER_WEIGHTS)), None, None)
            return dataclasses.replace(files, companions=self._tokenizer | self._adapter_configs[adapter])

        return files_of

    def _base_files(self, arrays: Arrays) -> ExportFiles:
        copy, model = self._copy, copy_modules(self._copy.base)
        model.config = deepcopy(model.config)
        if others := [name for name in arrays if name not in copy.live.children and name not in copy.live.derived]:
            raise MismatchError(
                f"Rank 0's model lacks {listed(others)}, as a stage of a pipeline does, so it cannot describe the "
                "whole. Save the model with treeckpt.save, and export that checkpoint with config=."
            )
        tensors = tensors_of(copy.whole)
        tied = {id(tensors[name]): array for name, array in arrays.items() if name in tensors}
        arrays = {name: tied[id(tensor)] for name, tensor in tensors.items() if id(tensor) in tied} | arrays
        if self._merges:
            arrays = merged(copy, arrays)
            if not self._follow_ties(arrays, model):
                model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        own = self._base_arrays(model, arrays)
        dtypes = (own[name].dtype for name, _ in model.named_parameters() if name in own)
        dtype = self._dtype or next((dtype for dtype in dtypes if dtype.is_floating_point), model.dtype)
        in_float32 = private.kept_in_float32(model, dtype, own)
        own = {name: array if name in in_float32 else self._cast(array) for name, array in own.items()}
        files = safetensors.files(to_hub(own, model), safetensors.target(Path()), None, self._max_shard_bytes)
        if files.index is not None:
            files = dataclasses.replace(files, index=(files.index[0], partial(_index, files.index[1], model)))
        return dataclasses.replace(files, companions=self._tokenizer | _config_files(model, dtype))

    def _base_arrays(self, model: Any, arrays: Mapping[str, LazyArray]) -> Arrays:
        """The arrays to write, by base name. They are checked against the config, which is all that describes them."""
        state, live_names = model.state_dict(), self._copy.live_names
        names = private.saved_names(model)
        own = {name: arrays[live_names.get(name, name)] for name in names if live_names.get(name, name) in arrays}
        missing = private.not_ignored_on_load(model, (name for name in names if name not in own), ())[0]
        if faults := [*(f"{shown(name)} is missing" for name in sorted(missing)), *_shape_faults(own, state)]:
            raise MismatchError(f"The source does not fit a {type(model).__name__} of this config: {listed(faults)}.")
        return own

    def _follow_ties(self, values: dict[str, Any], model: Any) -> bool:
        """Tie a copy's parameters where the values are tied, and nowhere else. Return whether all its ties hold."""
        declared, tied = private.declared_ties(self._copy.base), fill_ties(self._copy, values)
        for target, source in declared.items():
            tensor = model.get_parameter_or_buffer(source)
            put_tensor(model, target, tensor if target in tied else torch.empty_like(tensor))
        return len(tied) == len(declared)

    def _cast(self, array: LazyArray) -> LazyArray:
        return cast_array(array, self._dtype) if self._dtype and array.dtype.is_floating_point else array


def _has_generation_config(config: Any, options: Options) -> bool:
    """Whether the `config` argument brings one, which then comes before the source's."""
    if isinstance(config, str | os.PathLike):
        return configs_at(config, options).read_json(GENERATION_CONFIG) is not None
    return isinstance(config, nn.Module)


def _shape_faults(values: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> list[str]:
    return [
        f"{shown(name)} has the shape {array.shape} and not {tuple(tensors[name].shape)}"
        for name, array in values.items()
        if isinstance(array, LazyArray) and name in tensors and array.shape != tensors[name].shape
    ]


def _arrays_in(tree: Any) -> Arrays:
    leaves = {path: value for path, (_, value) in entries(tree).items()}
    if others := [path for path, value in leaves.items() if not isinstance(value, LazyArray)]:
        raise UnsupportedLeafError(f"The Hub's files hold only plain tensors, and not {listed(others)}.")
    return leaves


def _index(plain: IndexWriter, model: Any, names: dict[str, str]) -> bytes:
    """The index of the shards, with the number of parameters that transformers adds."""
    index = json.loads(plain(names))
    index["metadata"]["total_parameters"] = model.num_parameters()
    return json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"


def _config_files(model: Any, dtype: torch.dtype) -> dict[str, bytes]:
    config = model.config
    if config.dtype != dtype:  # Each part of a composite model would otherwise be built in its old dtype.
        for part in (getattr(config, name, None) for name in config.sub_configs):
            if part is not None and part.dtype is not None:
                part.dtype = dtype
    config.dtype, config.architectures = dtype, [type(model).__name__]

    def save(folder: str) -> None:
        private.save_custom_code(model, folder)
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)

    return files_written(save)


def _adapter_config(copy: ModelCopy, config: Any) -> dict[str, bytes]:
    config, kind = deepcopy(config), type(copy.base)
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or copy.base.name_or_path or None
    # Without a task, PEFT's auto classes find the base's class through this.
    mapping = None if config.task_type else {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    return files_written(lambda folder: config.save_pretrained(folder, auto_mapping_dict=mapping))


def files_written(save: Callable[[str], object]) -> dict[str, bytes]:
    """The files that a `save_pretrained` method writes, by their paths in its folder."""
    with tempfile.TemporaryDirectory() as folder:
        save(folder)
        files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
