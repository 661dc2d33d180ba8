"""The tree that a `TreeTrainer` saves. It has the names that `format="trainer"` gives a stock Trainer's folder."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Collection
from typing import Any

from torch import nn
from transformers import PreTrainedModel, TrainerState
from transformers.trainer_callback import ExportableState

from treeckpt.formats.trainer_folders import LOG_HISTORY
from treeckpt.integrations.huggingface.model_copy import ModelCopy
from treeckpt.integrations.huggingface.packages import required_package
from treeckpt.live.adapters.deepspeed import engine_parts
from treeckpt.live.trainable import TrainablePart
from treeckpt.live.wrappers import imported_class, unwrapped


def is_hub_model(model: nn.Module) -> bool:
    with unwrapped(model) as bare:
        return isinstance(bare, (PreTrainedModel, imported_class("peft.PeftModel")))


def adapter_names(model: nn.Module) -> list[str]:
    with unwrapped(model) as bare:
        return list(getattr(bare, "peft_config", None) or ())


def saved_part(model: nn.Module, from_base: Collection[str] = ()) -> Any:
    """The model, or a PEFT model with only the named parameters of its base. An adapter counts even if it is frozen."""
    adapters = set(adapter_names(model))
    if not adapters:
        return model
    with unwrapped(model) as bare:
        parameters = bare.named_parameters(remove_duplicate=False)
        names = frozenset(name for name, _ in parameters if not adapters.isdisjoint(name.split(".")))
    return TrainablePart(model, names.union(from_base))


def trained_now(model: nn.Module) -> set[str]:
    with unwrapped(model) as bare:
        return {name for name, one in bare.named_parameters(remove_duplicate=False) if one.requires_grad}


def saved_from_base(model: nn.Module) -> list[str]:
    """The frozen parameters that PEFT saves with its adapters, such as embeddings that were resized.

    PEFT may ask the Hub for the base's config to tell, so only rank 0 calls this, and only once.
    """
    if not adapter_names(model) or not is_hub_model(model):
        return []
    copy = ModelCopy(model)
    state = copy.whole.state_dict(keep_vars=True)
    saved: set[int] = set()
    for name, config in copy.adapters.items():
        if not config.is_prompt_learning:
            saved.update(
                map(id, required_package("peft").get_peft_model_state_dict(copy.whole, dict(state), name).values())
            )
    return [name for name in copy.live_names.values() if name in state and id(state[name]) in saved]


def left_out_by_peft(model: nn.Module) -> list[str]:
    """The trained parameters that PEFT's own files lack. Of a prompt encoder, those have only the output."""
    adapters, trained = set(adapter_names(model)), sorted(trained_now(model))
    in_base = [name for name in trained if adapters.isdisjoint(name.split("."))]
    saved = saved_from_base(model) if in_base else []
    in_encoder = [name for name in trained if name.startswith("prompt_encoder.") and name.split(".")[2] != "embedding"]
    return [name for name in in_base if name not in saved] + in_encoder


def optimizer_parts(trainer: Any) -> dict[str, Any]:
    parts = {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
    if engine := engine_parts(trainer.model_wrapped):
        parts |= {"optimizer": engine["optimizer"], "counters": engine["counters"]}
    return {name: part for name, part in parts.items() if part is not None}


def logged_metrics(state: TrainerState) -> dict[str, float]:
    """The losses and the gradient's norm, as far as they were logged at this step. The view of a run plots them."""
    logs = itertools.takewhile(lambda log: log.get("step") == state.global_step, reversed(state.log_history))
    wanted = "loss", "eval_loss", "grad_norm"
    return {name: float(log[name]) for log in logs for name in wanted if isinstance(log.get(name), float)}


def state_parts(trainer: Any) -> dict[str, Any]:
    """A copy of the `TrainerState` as plain data, with the callbacks' state as it is now."""
    state = trainer.state
    callbacks = [*trainer.callback_handler.callbacks, trainer.control]
    exportable: list[Any] = [callback for callback in callbacks if isinstance(callback, ExportableState)]
    state.stateful_callbacks |= TrainerState(stateful_callbacks=exportable).stateful_callbacks
    fields = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
    history = fields.pop(LOG_HISTORY)
    return {"trainer_state": json.loads(json.dumps(fields)), LOG_HISTORY: json.dumps(history)}
