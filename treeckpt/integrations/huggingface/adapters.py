"""Between PEFT's adapter files and a model's live names, and adapters merged into their base.

PEFT's own code does each of these, on a copy of the model, so that every kind of adapter follows its own rules.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from treeckpt.errors import CheckpointError, MismatchError, SettingError, UnsupportedLeafError, listed
from treeckpt.integrations.huggingface import private
from treeckpt.integrations.huggingface.adapter_settings import require_same_settings
from treeckpt.integrations.huggingface.lazy_tensor import (
    Arrays,
    NeedsValuesError,
    Tensors,
    meta_like,
    on_whole_tensors,
    traced,
)
from treeckpt.integrations.huggingface.model_copy import ModelCopy, copy_modules, put_tensor, tensors_of
from treeckpt.integrations.huggingface.packages import required_package
from treeckpt.live.arrays import lazy_array
from treeckpt.options import Options
from treeckpt.transforms import gather
from treeckpt.transforms.whole import WholeResults
from treeckpt.tree.leaf import LazyArray

ADAPTER_PREFIX = "base_model.model."


def adapter_tensor_names(copy: ModelCopy, adapter: str) -> list[str]:
    """The live names of an adapter's own tensors."""
    tensors, in_base = tensors_of(copy.whole), set(map(id, tensors_of(copy.base).values()))
    return [name for name in copy.live.children if adapter in name.split(".") and id(tensors.get(name)) not in in_base]


def require_unmerged(copy: ModelCopy) -> None:
    if any(getattr(module, "merged_adapters", None) for module in copy.whole.modules()):
        raise MismatchError("The model's adapters are merged into its base. Call unmerge_adapter() first.")


def adapter_values(
    copy: ModelCopy, stored: Mapping[str, Any], settings: Mapping[str, Any] | None, adapter: str
) -> dict[str, Any]:
    """What an adapter's file holds, by live name."""
    if adapter not in copy.adapters:
        raise SettingError(f"The model has no adapter {adapter!r}. Pass adapter_name: it has {listed(copy.adapters)}.")
    require_same_settings(settings or {}, copy.adapters[adapter], adapter)

    def loaded(tensors: Tensors) -> Tensors:
        """Let PEFT load the tensors into a copy of the model, which only notes what it is given."""
        model, given = copy_modules(copy.whole), {}

        def note(start: str, state: Tensors, **_: Any) -> Any:
            given.update({start + name: tensor for name, tensor in state.items()})
            return SimpleNamespace(missing_keys=[], unexpected_keys=[])

        for name, module in model.named_modules():
            module.load_state_dict = partial(note, f"{name}." if name else "")
        try:
            required_package("peft").set_peft_model_state_dict(model, tensors, adapter)
        except KeyError as error:
            raise MismatchError(f"The source lacks {error}, which the adapter {adapter!r} has.") from error
        return {name: tensor for name, tensor in given.items() if not is_repeat(name, given)}

    def is_repeat(name: str, given: Tensors) -> bool:
        """PEFT offers a prompt under its stored name too, and stores a trained copy of resized embeddings twice."""
        of_adapter = name.replace(".modules_to_save.", f".modules_to_save.{adapter}.")
        is_prompt = name.startswith("prefix_task") or name.endswith("prompt_embeddings")
        return is_prompt or (of_adapter != name and of_adapter in given)

    try:
        return traced(loaded, stored)
    except NeedsValuesError:
        tensors = loaded({name: array.read() for name, array in stored.items()})
        return {name: lazy_array(tensor, name) for name, tensor in tensors.items()}


def adapter_file(copy: ModelCopy, arrays: Mapping[str, LazyArray], adapter: str, options: Options) -> dict[str, Any]:
    """What `save_pretrained` writes for an adapter, given arrays by live name. Every rank that has a part calls this.

    An adapter is read here only if its file holds something that is computed from it, as that of prefix tuning does.
    """
    own = adapter_tensor_names(copy, adapter)

    def saved(model: nn.Module, tensors: Tensors) -> Tensors:
        state = required_package("peft").get_peft_model_state_dict(model, model.state_dict() | tensors, adapter)
        start = ADAPTER_PREFIX if isinstance(copy.whole, PreTrainedModel) else ""
        # A trainable part has no frozen weights, such as the embeddings that PEFT would add.
        known = {
            name: tensor for name, tensor in state.items() if type(tensor) is not torch.Tensor or not tensor.is_meta
        }
        return {start + name: tensor for name, tensor in known.items()}

    tensors = tensors_of(copy.whole)
    held = {id(tensors[name]): arrays[name] for name in own if name in arrays}
    if lacking := [name for name in own if id(tensors[name]) not in held]:
        raise MismatchError(f"The source lacks {listed(lacking)}, which the adapter {adapter!r} has.")
    arrays = {name: held[id(tensors[name])] for name in own} | dict(arrays)
    if not copy.adapters[adapter].is_prompt_learning:
        with contextlib.suppress(NeedsValuesError):
            return traced(partial(saved, copy.whole), arrays)
    model, whole = copy_modules(copy.whole), {}
    for name, value in gather({name: arrays[name] for name in own}, options=options).items():
        whole[name] = value.read() if isinstance(value, LazyArray) else value
        put_tensor(model, name, whole[name])
    with torch.no_grad():
        return saved(model.eval(), whole)


def merged(copy: ModelCopy, arrays: Mapping[str, LazyArray]) -> Arrays:
    """The arrays by live name, where those of the base have the active adapters merged in. Nothing is read yet."""
    if prompts := [name for name, one in copy.adapters.items() if one.is_prompt_learning or one.is_adaption_prompt]:
        raise UnsupportedLeafError(f"The adapter {listed(prompts)} learns a prompt, so it has no weights to merge.")
    results, whole = dict(arrays), WholeResults()
    for start, layer in _adapter_layers(copy.whole, ""):
        inside = {name[len(start) :]: array for name, array in arrays.items() if name.startswith(start)}
        inner, added = private.without_adapters(layer)
        places = {name: added + name for name in inner.state_dict()}
        copies = private.trained_copies(layer)
        chosen = next((copies[adapter] for adapter in layer.active_adapters if adapter in copies), added)
        needed = [chosen + name for name in places] if copies else layer.state_dict()
        if lacking := [start + name for name in needed if name not in inside]:
            raise MismatchError(f"The source lacks {listed(lacking)}, which merging needs.")
        if copies:
            results |= {start + place: inside[chosen + name] for name, place in places.items()}
        else:
            like = {name: meta_like(inside[place]) for name, place in places.items()}
            computed = on_whole_tensors(partial(_merge_layer, layer, start), inside, whole, like)
            results |= {start + places[name]: array for name, array in computed.items()}
    return results


def _adapter_layers(module: nn.Module, start: str) -> Iterator[tuple[str, Any]]:
    """The outermost layers that PEFT has added, each with what its names start with."""
    for name, child in module._modules.items():
        if private.is_adapter_layer(child):
            yield f"{start}{name}.", child
        elif child is not None:
            yield from _adapter_layers(child, f"{start}{name}.")


class _RefuseMetaTensors(TorchFunctionMode):
    """Torch ignores an assignment whose indices are on the meta device, as those of OFT are without a live model."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len({leaf.is_meta for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}) > 1:
            raise ValueError("it needs tensors that no file holds, so export a live model that has them")
        return function(*args, **kwargs or {})


def _merge_layer(layer: nn.Module, start: str, tensors: Tensors) -> Tensors:
    layer = copy_modules(layer)
    for name, buffer in layer.named_buffers():
        if not buffer.is_meta:
            put_tensor(layer, name, buffer.cpu())
    for name, tensor in tensors.items():
        put_tensor(layer, name, tensor)
    try:
        with _RefuseMetaTensors():
            return dict(private.merge_layer(layer).state_dict())
    except CheckpointError:
        raise
    except Exception as error:
        raise UnsupportedLeafError(f"PEFT cannot merge the adapter at {start[:-1]}: {error!r:.300}") from error
