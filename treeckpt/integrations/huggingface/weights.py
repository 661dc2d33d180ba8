"""What a source has for a model, under the model's live names. `load` restores that, and `export` writes it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from treeckpt.errors import MismatchError, UnsupportedLeafError, shown
from treeckpt.integrations.huggingface import private
from treeckpt.integrations.huggingface.adapters import adapter_tensor_names, adapter_values
from treeckpt.integrations.huggingface.conversions import from_hub
from treeckpt.integrations.huggingface.lazy_tensor import cast_array
from treeckpt.integrations.huggingface.model_copy import ModelCopy, tensors_of
from treeckpt.integrations.huggingface.sources import ADAPTER_CONFIG, CONFIG, StoredModel
from treeckpt.tree.equality import fingerprint, known_equal
from treeckpt.tree.leaf import LazyArray

_PEFT_STARTS = ("base_model.", "prompt_", "prefix_task_")


@dataclass
class ModelWeights:
    """What a source has for a model.

    Attributes:
        values: By live name.
        extra: For each stored name that has no place in the model, what transformers would call it.
        has_base: Whether the source has the transformers model, and not just an adapter for it.
        has_adapter: Whether it has an adapter's own tensors.
        conversions: The rules that were used, if the source is in the Hub's layout.
    """

    values: dict[str, Any]
    extra: dict[str, str] = field(default_factory=dict)
    has_base: bool = True
    has_adapter: bool = False
    conversions: list[private.Conversion] | None = None


def weights_for(copy: ModelCopy, stored: StoredModel, adapter: str, cast: Callable[[str], bool]) -> ModelWeights:
    """`cast` says which of the model's tensors may be given values of another dtype."""
    is_adapter = all(name.startswith(_PEFT_STARTS) for name in stored.values) and bool(stored.values)
    if is_adapter and not copy.adapters and not stored.values.keys() & copy.live.children.keys():
        raise MismatchError(
            f"{shown(stored.name)} holds a PEFT adapter, and the model has none. Wrap the model with "
            "peft.get_peft_model(model, peft.PeftConfig.from_pretrained(...)), and load the base and the adapter."
        )
    own = {name for one in copy.adapters for name in adapter_tensor_names(copy, one)}
    if own & stored.values.keys():
        return _live_peft_weights(copy, stored)
    if copy.adapters and is_adapter:
        values = adapter_values(copy, stored.values, stored.read_json(ADAPTER_CONFIG), adapter)
        return ModelWeights(values, has_base=False, has_adapter=True)

    refuse_quantized(stored.read_json(CONFIG) or {}, stored.name)
    state = copy.base.state_dict()
    is_live = stored.is_from_module or (not stored.is_hub_format and stored.values.keys() == state.keys())
    conversions = [] if is_live else private.loading_conversions(copy.base)

    def prepare(name: str, array: LazyArray) -> LazyArray:
        dtype = state[name].dtype
        if array.itemsize == 1 and array.dtype not in (dtype, torch.bool) and dtype.is_floating_point:
            raise UnsupportedLeafError(
                f"{shown(stored.name)} has {array.dtype_name} values for {shown(name)}, so it is quantized, and a cast "
                "would give nonsense. Use from_pretrained, which runs the quantizer."
            )
        return cast_array(array, dtype) if cast(name) else array

    values, extra = from_hub(stored.values, copy.base, conversions, prepare)
    stored_names = {renamed: name for name, renamed in extra.items()}
    for target, source in private.declared_ties(copy.base).items():
        if target in state and target not in values and source in stored_names:  # It is another pipeline stage's.
            values[target] = prepare(target, stored.values[stored_names[source]])
    reported = private.not_ignored_on_load(copy.base, (), extra.values())[1]
    return ModelWeights(
        {copy.live_names.get(name, name): value for name, value in values.items()},
        {name: renamed for name, renamed in extra.items() if renamed in reported},
        conversions=None if is_live else private.used(conversions),
    )


def _live_peft_weights(copy: ModelCopy, stored: StoredModel) -> ModelWeights:
    """A checkpoint of a PEFT model, or of its trainable part."""
    tensors = tensors_of(copy.whole)
    held = {id(tensors[name]) for name in stored.values if name in tensors}
    values = {name: value for name, value in stored.values.items() if name in copy.live.children}
    extra = {name: name for name in stored.values if name not in values}
    has_base = all(id(parameter) in held for parameter in copy.base.parameters())
    return ModelWeights(values, extra, has_base=has_base, has_adapter=True)


def refuse_quantized(config: Mapping[str, Any], name: str) -> None:
    text_config = config.get("text_config")
    for one in (config, text_config if isinstance(text_config, dict) else {}):
        if settings := one.get("quantization_config"):
            method = settings.get("quant_method", "bitsandbytes") if isinstance(settings, dict) else settings
            raise UnsupportedLeafError(
                f"{shown(name)} is quantized with {getattr(method, 'value', method)!r}, as its quantization_config "
                "says. Use from_pretrained and save_pretrained, which run the quantizer."
            )


def fill_ties(copy: ModelCopy, values: dict[str, Any], kept: Collection[str] = ()) -> dict[str, str]:
    """Give all the names of a declared tie the value that any one has. Return the targets that stay tied.

    As in `from_pretrained`, a target that has a value of its own, unlike its source's, is not tied.
    """
    declared = private.declared_ties(copy.base)
    state, live_names = copy.base.state_dict(), copy.live_names
    tied = {target: source for target, source in declared.items() if target in state and source in state}
    for target, source in tied.items():
        if live_names[target] in values:
            values.setdefault(live_names[source], values[live_names[target]])
    for target, source in list(tied.items()):
        if live_names[source] in values and live_names[target] not in kept:
            shared = values[live_names[source]]
            if _are_equal(values.get(live_names[target], shared), shared):
                values[live_names[target]] = shared
            else:
                del tied[target]
    return tied


def _are_equal(first: Any, second: Any) -> bool:
    known = known_equal(first, second) if isinstance(first, LazyArray) and isinstance(second, LazyArray) else None
    return fingerprint(first) == fingerprint(second) if known is None else known
