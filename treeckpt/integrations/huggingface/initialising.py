"""Computes the tensors that no source holds: non-persistent buffers, new heads and new adapters."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from treeckpt.integrations.huggingface import private
from treeckpt.integrations.huggingface.lazy_tensor import Tensors
from treeckpt.integrations.huggingface.model_copy import ModelCopy, copy_modules, put_tensor, tensors_of


def initial_tensors(copy: ModelCopy, missing: Collection[str]) -> Tensors:
    """Whole CPU tensors for the `missing` base names and for the non-persistent buffers, by live name.

    The model's own initialisation makes them, in a copy whose other tensors are meta, so it can harm no weight. What it
    passes over is left out of the result.
    """
    model = copy_modules(copy.base)
    tensors, saved = tensors_of(model), model.state_dict().keys()
    blanks: dict[int, torch.Tensor] = {}
    wanted = [name for name in tensors if name in missing or name not in saved]
    for name in wanted:
        like = tensors[name]
        if id(like) not in blanks:
            blank = torch.full(like.shape, torch.nan if like.is_floating_point() else 0, dtype=like.dtype, device="cpu")
            blanks[id(like)] = nn.Parameter(blank, requires_grad=False) if isinstance(like, nn.Parameter) else blank
        put_tensor(model, name, blanks[id(like)])
    for module in model.modules():  # Tensors that are plain attributes are still the live model's own.
        own = vars(module)
        own.update({name: value.detach().clone() for name, value in own.items() if isinstance(value, torch.Tensor)})
    versions = {id(blank): blank._version for blank in blanks.values()}
    private.initialise(model, blanks.values())

    def is_blank(tensor: torch.Tensor) -> bool:
        if tensor.is_floating_point() and tensor.numel():
            return bool(tensor.is_meta or tensor.isnan().all())
        return bool(tensor.numel()) and versions.get(id(tensor)) == tensor._version and not tensor.any()

    made = tensors_of(model)
    return {copy.live_names[name]: made[name].detach() for name in wanted if not is_blank(made[name])}


def unsound_buffers(module: nn.Module, at: str) -> list[str]:
    """The non-persistent buffers of the transformers model at a name that are not as its initialisation makes them."""
    copy = ModelCopy(module, at)

    def made_with(seed: int) -> Tensors:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.inference_mode(False):
            torch.default_generator.manual_seed(seed)
            return initial_tensors(copy, ())

    made, unsound = made_with(0), []
    for name, expected in made.items():
        table, key = copy.live_place(name)
        if table[key].is_meta or table[key].shape != expected.shape or _changes_with_length(copy.live_owner(name), key):
            continue
        if not _is_close(table[key].cpu(), expected):
            unsound.append(name)
    again = made_with(1) if unsound else {}  # A buffer that starts out random has no right value.
    return [name for name in unsound if torch.equal(made[name], again[name])]


def _changes_with_length(module: Any, buffer: str) -> bool:
    """Whether a rotary embedding computes this buffer again for long inputs, and so has no one right value for it."""
    kinds = str(getattr(module, "rope_type", ""))
    return buffer.endswith("inv_freq") and "original" not in buffer and ("dynamic" in kinds or "longrope" in kinds)


def _is_close(live: torch.Tensor, expected: torch.Tensor) -> bool:
    if not live.is_floating_point():
        return torch.equal(live, expected.to(live.dtype))
    # The model may have been through bfloat16 or float16, and the buffer may have been computed on another device.
    return torch.allclose(live.float(), expected.float(), rtol=1e-2, atol=1e-7)


def originals_of_copies(copy: ModelCopy) -> dict[str, str]:
    """For the live name of each tensor in `modules_to_save`, that of the base's tensor which it started as."""
    originals: dict[str, str] = {}
    for path, module in copy.whole.named_modules():
        for start in private.trained_copies(module).values():
            inner, added = private.without_adapters(module)
            originals |= {f"{path}.{start}{name}": f"{path}.{added}{name}" for name in inner.state_dict()}
    return originals


def initial_adapter_values(copy: ModelCopy, base: dict[str, Any], wanted: Collection[str]) -> dict[str, Any]:
    """What `get_peft_model` gives some tensors of LoRA layers and of `modules_to_save`, given the base's values."""
    values = {name: base[original] for name, original in originals_of_copies(copy).items() if original in base}
    for path, module in copy.whole.named_modules():
        for adapter, config in copy.adapters.items():
            if private.is_plain_lora(module, adapter) and config.init_lora_weights in (True, False, "gaussian"):
                names = [
                    name for name in module.state_dict() if name.startswith("lora_") and adapter in name.split(".")
                ]
                if any(f"{path}.{name}" in wanted for name in names):
                    made = _initial_lora(module, names, adapter, config.init_lora_weights)
                    values |= {f"{path}.{name}": tensor for name, tensor in made.items()}
    return {name: value for name, value in values.items() if name in wanted}


def _initial_lora(module: nn.Module, names: list[str], adapter: str, method: bool | str) -> Tensors:
    layer = copy_modules(module)
    for name in names:
        like = layer.get_parameter(name)
        put_tensor(layer, name, torch.randn(like.shape, dtype=like.dtype, device="cpu"))
    for factors in (layer.lora_A, layer.lora_B):
        if adapter in factors:
            factors[adapter].reset_parameters()
    layer.reset_lora_parameters(adapter, method)
    return {name: layer.get_parameter(name).detach() for name in names}
