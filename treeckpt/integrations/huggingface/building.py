"""Builds the model that a checkpoint is of, on the meta device, for an export that has no live one."""

from __future__ import annotations

import json
import os
import re
import tempfile
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from treeckpt.errors import SettingError, UnsupportedLeafError, shown
from treeckpt.integrations.huggingface import private
from treeckpt.integrations.huggingface.packages import required_package
from treeckpt.integrations.huggingface.sources import ADAPTER_CONFIG, CONFIG, StoredModel, configs_at, location_of_base
from treeckpt.live.wrappers import imported_class
from treeckpt.options import Options

_HEAD = re.compile(r"\.(score|classifier)(\.modules_to_save\.[^.]+)?(\.out_proj)?\.weight$")
_CLASS_BY_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


def meta_model(config: Any, stored: StoredModel, options: Options) -> Any:
    """`config` is the argument of `export`."""
    if isinstance(config, nn.Module):
        return config
    if isinstance(config, transformers.PreTrainedConfig):
        return _built(config, None)
    if isinstance(config, imported_class("peft.PeftConfig")):
        return _with_adapter(config, stored, options)
    if not isinstance(config, str | os.PathLike | None):
        raise SettingError(f"config is a config, a model, a folder or a repository id, not a {type(config).__name__}.")
    files = stored if config is None else configs_at(config, options)
    if (settings := files.read_json(ADAPTER_CONFIG)) is not None and _has_adapter(stored):
        return _with_adapter(required_package("peft").PeftConfig.from_peft_type(**settings), stored, options)
    return _from_files(files, None)


def _has_adapter(stored: StoredModel) -> bool:
    return any(name.startswith(("base_model.", "prompt_")) or ".lora_" in name for name in stored.values)


def _with_adapter(config: Any, stored: StoredModel, options: Options) -> Any:
    if not config.base_model_name_or_path:
        raise SettingError("The PEFT config has no base_model_name_or_path. Pass a PEFT model on the meta device.")
    task = getattr(config.task_type, "value", config.task_type)
    name = (config.auto_mapping or {}).get("base_model_class") or _CLASS_BY_TASK.get(task)
    files = configs_at(config.base_model_name_or_path, options, location_of_base(config))
    base = _from_files(files, name, _head_settings(stored))
    _resize_vocabulary(base, stored)
    base.name_or_path = config.base_model_name_or_path
    plain = deepcopy(config)
    if isinstance(getattr(config, "init_lora_weights", None), str):  # Some ways need the base's values.
        plain.init_lora_weights = True
    # Prompt learning makes a tensor of indices that is in no state dict, and that the export needs.
    with torch.random.fork_rng(devices=[]), torch.device("cpu" if config.is_prompt_learning else "meta"):
        try:
            model: Any = required_package("peft").get_peft_model(base, plain)
        except RuntimeError as error:
            raise UnsupportedLeafError(
                f"PEFT cannot make an adapter of a {type(config).__name__} without the base's values, so export the "
                f"live model. The cause is {error!r:.200}"
            ) from error
    if hasattr(config, "init_lora_weights"):
        model.active_peft_config.init_lora_weights = config.init_lora_weights
    return model


def _head_settings(stored: StoredModel) -> dict[str, Any]:
    """A classifier that was trained with an adapter has a number of labels that the base's config does not know."""
    heads = [array for name, array in stored.values.items() if _HEAD.search(name)]
    return {"num_labels": heads[-1].shape[0]} if heads else {}


def _resize_vocabulary(base: Any, stored: StoredModel) -> None:
    """An adapter that was trained with added tokens comes with more embeddings than the base's config has."""
    try:
        embeddings = base.get_input_embeddings()
    except NotImplementedError:
        return
    if not isinstance(embeddings, nn.Embedding):
        return
    paths = [re.escape(path) for path, module in base.named_modules() if module is embeddings]
    names = re.compile(rf"(base_model\.(model\.)?)?({'|'.join(paths)})\.(base_layer\.|modules_to_save\.[^.]+\.)?weight")
    rows = next((array.shape[0] for name, array in stored.values.items() if names.fullmatch(name)), None)
    if rows not in (None, embeddings.num_embeddings):
        base.resize_token_embeddings(rows, mean_resizing=False)
        base.config.get_text_config().vocab_size = rows


def _from_files(files: StoredModel, class_name: str | None, changes: dict[str, Any] | None = None) -> Any:
    if (settings := files.read_json(CONFIG)) is None:
        raise SettingError(f"{shown(files.name)} has no {CONFIG}. Pass config=, such as the model's repository id.")
    if (kind := str(settings.get("model_type"))) not in transformers.CONFIG_MAPPING:
        raise SettingError(
            f"The config in {shown(files.name)} has the model_type {kind!r}, which transformers does not know. If the "
            "model has its own code, build it on the meta device, and pass that as config=."
        )
    with tempfile.TemporaryDirectory() as folder:  # Only the reader of files knows how infinity is written.
        Path(folder, CONFIG).write_text(json.dumps(settings))
        config = transformers.CONFIG_MAPPING[kind].from_pretrained(folder, **(changes or {}))
    model = _built(config, class_name)
    if (generation_config := files.generation_config(model)) is not None:
        model.generation_config = generation_config
    return model


def _built(config: Any, class_name: str | None) -> Any:
    name = class_name or next(iter(config.architectures or ()), None)
    kind: Any = getattr(transformers, name, None) if isinstance(name, str) else None
    if not (isinstance(kind, type) and hasattr(kind, "from_pretrained")):
        raise SettingError(
            f"The config's architectures is {config.architectures!r}, which names no class of transformers. Set it, as "
            'in ["LlamaForCausalLM"], or pass a model on the meta device as config=.'
        )
    with torch.device("meta"):
        model = private.model_from_config(kind, deepcopy(config))
    model.config = config  # Building fills in settings, which the export would otherwise add.
    return model
