"""Every use of a name that transformers, peft or accelerate does not promise to keep.

`tests/integrations/test_huggingface_private.py` fails, with the name, when one of them moves.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers import (
    conversion_mapping,
    core_model_loading,
    dynamic_module_utils,
    modeling_utils,
    trainer_jit_checkpoint,
)

from treeckpt.live.wrappers import imported_class

_TUNER_LAYER = "peft.tuners.tuners_utils.BaseTunerLayer"
_LORA_LAYER = "peft.tuners.lora.layer.LoraLayer"
_TRAINING_WRAPPER = "peft.utils.other.AuxiliaryTrainingWrapper"
_COPYING_WRAPPER = "peft.utils.other.ModulesToSaveWrapper"

Conversion = Any
"""One of transformers' rules between the Hub's names and a model's: a renaming, or a converter that changes tensors."""


def loading_conversions(model: Any) -> list[Conversion]:
    """The rules that `from_pretrained` applies. They remember whether they were used, so each call makes new ones."""
    return list(conversion_mapping.get_model_conversion_mapping(model))


def used(conversions: Iterable[Conversion]) -> list[Conversion]:
    return [conversion for conversion in conversions if conversion.was_used()]


def remember_conversions(model: Any, conversions: list[Conversion] | None) -> None:
    """Tell `save_pretrained` and `saving_conversions` which rules to reverse. With `None`, it is the usual ones."""
    model._weight_conversions = conversions


def saving_conversions(model: Any) -> list[Conversion]:
    """The rules that `save_pretrained` applies."""
    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:
        usual = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
        conversions = [one for one in usual if not isinstance(one, core_model_loading.PrefixChange)]
    return [conversion.reverse_transform() for conversion in reversed(conversions)]


def in_conversion_order(names: Iterable[str]) -> list[str]:
    """Numbers sort by value, so that expert 10 follows expert 9."""
    return sorted(names, key=core_model_loading.dot_natural_key)


class ConversionRules:
    """A list of conversions, as transformers applies it to names."""

    def __init__(self, conversions: Collection[Conversion]) -> None:
        self._renamings = [one for one in conversions if isinstance(one, core_model_loading.WeightRenaming)]
        self._converters = [one for one in conversions if isinstance(one, core_model_loading.WeightConverter)]
        self._by_pattern = {pattern: one for one in self._converters for pattern in one.source_patterns}

    def name_on_load(self, name: str, prefix: str, state: dict[str, Any]) -> tuple[str, str | None]:
        """The first name in the model that a stored tensor goes into, and the pattern of its converter, if any."""
        rename = core_model_loading.rename_source_key
        found = rename(name, self._renamings, self._converters, prefix, state)
        if found[0] not in state and name in state:
            found = rename(name, [], [], prefix, state)
        return found[0], found[1]

    def converter_on_save(self, name: str) -> tuple[str, str | None]:
        """The first name that a converter makes of a model's tensor, and its pattern. Renaming comes after this."""
        converted, pattern = core_model_loading.apply_converters(name, self._converters)
        return converted, pattern

    def renamed(self, name: str) -> str:
        return str(core_model_loading.apply_renamings(name, self._renamings))

    def convert(
        self, target: str, patterns: Mapping[str, str], model: Any, tensors: Mapping[str, Any]
    ) -> dict[str, torch.Tensor]:
        """Run a converter on the tensors that go into `target`. `patterns` has the pattern that each one matched."""
        converter = copy.deepcopy(self._by_pattern[next(iter(patterns.values()))])
        for name, pattern in patterns.items():
            converter.add_tensor(target, name, pattern, tensors[name])
        results = converter.convert(target, model=model, config=model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


def not_ignored_on_load(model: Any, missing: Iterable[str], extra: Iterable[str]) -> tuple[set[str], set[str]]:
    """The missing and the extra names that `from_pretrained` would report."""
    report = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(extra))
    model._adjust_missing_and_unexpected_keys(report)
    return report.missing_keys, report.unexpected_keys


def saved_names(model: Any) -> list[str]:
    """The names in a meta model's state dict that `save_pretrained` writes. A tie is written once."""
    ignored = model._keys_to_ignore_on_save or ()
    state = {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if name not in ignored}
    patterns = "|".join(modeling_utils._get_tied_weight_keys(model))
    ties: dict[int, list[str]] = {}
    for name in sorted(state):
        ties.setdefault(id(state[name]), []).append(name)
    for names in ties.values():
        targets = [name for name in names if patterns and re.search(patterns, name)]
        for name in targets[: len(names) - 1]:
            del state[name]
    return list(state)


def declared_ties(model: Any) -> dict[str, str]:
    """For each name that is to share another's parameter, that other name. Changing the result changes the model."""
    ties: dict[str, str] = vars(model).setdefault("all_tied_weights_keys", {})
    return ties


def kept_in_float32(model: Any, dtype: torch.dtype, names: Iterable[str]) -> list[str]:
    """The names that `from_pretrained` loads as float32 although it is asked for `dtype`."""
    if not (plan := model._get_dtype_plan(dtype)):
        return []
    pattern = core_model_loading.build_glob_alternation(list(plan))[0]
    return [name for name in names if pattern.search(name)]


def initialise(model: Any, wanted: Collection[torch.Tensor]) -> None:
    """Run the model's own initialisation, which passes over every tensor but these."""
    ids = set(map(id, wanted))
    for module in model.modules():
        module._is_hf_initialized = False
    for tensor in (*model.parameters(), *model.buffers()):
        tensor._is_hf_initialized = id(tensor) not in ids
    model.initialize_weights()


def mark_initialised(model: nn.Module) -> None:
    """Keep a later `init_weights`, such as that of a model built around this one, from overwriting it."""
    for part in (*model.modules(), *model.parameters(), *model.buffers()):
        vars(part)["_is_hf_initialized"] = True


def mark_unchanged(generation_config: Any) -> None:
    """A generation config that is saved as it was read is not checked as strictly as one that was edited."""
    generation_config._original_object_hash = hash(generation_config)


def extra_weight_files(config: Any) -> tuple[str, ...]:
    """Safetensors files that a few architectures keep beside their main ones."""
    return tuple(type(config).extra_files)


def is_adapter_layer(module: Any) -> bool:
    """Whether PEFT has put this module in the place of another, which it now holds."""
    return isinstance(module, (imported_class(_TUNER_LAYER), imported_class(_TRAINING_WRAPPER)))


def without_adapters(module: Any) -> tuple[nn.Module, str]:
    """The module that any PEFT layers are wrapped around, and what they add to its names."""
    inner = module
    while is_adapter_layer(inner):
        inner = inner.get_base_layer() if isinstance(inner, imported_class(_TUNER_LAYER)) else inner.original_module
    path = next(name for name, one in module.named_modules() if one is inner)
    return inner, f"{path}." if path else ""


def trained_copies(module: Any) -> dict[str, str]:
    """For a module in `modules_to_save`, what the names of each adapter's copy of it start with."""
    if not isinstance(module, imported_class(_COPYING_WRAPPER)):
        return {}
    return {adapter: f"modules_to_save.{adapter}." for adapter in module.modules_to_save}


def merge_layer(layer: Any) -> nn.Module:
    """Merge a PEFT layer's active adapters into it, as `merge_and_unload` does, and return the plain module."""
    if hasattr(layer, "unload_and_optionally_merge_module"):
        plain: nn.Module = layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    else:
        layer.merge()
        plain = layer.get_base_layer()
    return plain


def is_plain_lora(module: Any, adapter: str) -> bool:
    """Whether a module is a LoRA layer in which an adapter has two factors and nothing else, unlike DoRA."""
    is_lora = isinstance(module, imported_class(_LORA_LAYER)) and type(module).__module__.startswith(
        "peft.tuners.lora."
    )
    return is_lora and adapter in module.r and adapter not in module.lora_variant


def model_from_config(kind: Any, config: Any) -> Any:
    """Build a model or auto class in the config's dtype, which its constructor would ignore."""
    return kind.from_config(config) if hasattr(kind, "from_config") else kind._from_config(config)


def save_custom_code(model: Any, folder: str) -> None:
    """Copy the source files of a model that came with its own code."""
    if model.is_remote_code():
        dynamic_module_utils.custom_object_save(model, folder, config=model.config)


def accelerator_objects(accelerator: Any) -> dict[str, list[Any]]:
    """What an `Accelerator` has prepared or registered, by kind."""
    return {
        "model": list(accelerator._models),
        "optimizer": list(accelerator._optimizers),
        "scheduler": list(accelerator._schedulers),
        "dataloader": list(accelerator._dataloaders),
        "custom": list(accelerator._custom_objects),
    }


def has_save_hooks(accelerator: Any) -> bool:
    return bool(accelerator._save_model_state_pre_hook)


def is_finished(position: Mapping[str, Any]) -> bool:
    """Whether the state dict of a prepared, stateful loader is from the end of an epoch."""
    return bool(position.get("_iterator_finished"))


def is_midway(position: Mapping[str, Any]) -> bool:
    """Whether it is from within an epoch. Before the first batch, it has no such key."""
    return position.get("_iterator_finished") is False


def uploads_checkpoints(callback: Any) -> bool:
    """Whether one of transformers' callbacks for an experiment tracker is set to read each checkpoint in `on_save`."""
    settings = "_log_artifacts", "_should_upload_checkpoint", "sync_checkpoints"
    log_model = getattr(callback, "_log_model", None)
    return log_model in (True, "checkpoint", "all") or any(getattr(callback, name, False) for name in settings)


def pop_signal_callback(trainer: Any) -> Any:
    """Remove and return the callback of `enable_jit_checkpoint`, if there is one. Its signal handler stays."""
    return trainer.pop_callback(trainer_jit_checkpoint.JITCheckpointCallback)


def take_signal(callback: Any) -> bool:
    """Whether that handler has asked for a checkpoint since the last call."""
    if not callback.jit_manager.is_checkpoint_requested:
        return False
    callback.jit_manager.is_checkpoint_requested = False
    return True


def output_folder(trainer: Any, trial: Any) -> str:
    """The folder of the run, which is another for each trial of a hyperparameter search."""
    return str(trainer._get_output_dir(trial=trial))


def push_checkpoint(trainer: Any, folder: str) -> None:
    trainer._push_from_checkpoint(folder)


_TrainerBase: Any = object
"""The mixin gets its real base from the class that it is mixed into."""
SAVING_METHODS = (
    "_save_checkpoint",
    "_save_optimizer_and_scheduler",
    "_save_scaler",
    "_save_rng_state",
    "_save",
    "save_model",
)
"""The methods of `Trainer` that write the files of its own checkpoints."""


class TrainerHooks(_TrainerBase):  # type: ignore[misc]
    """Overrides the private methods through which `Trainer` saves and resumes. The mixin does the work."""

    _tree_saves: Any
    _tree_restores: Any
    _tree_signal: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.is_distributed_loading_by_transformers = self._is_sharded_by_transformers

    def create_accelerator_and_postprocess(self) -> None:
        """Trainer refuses `save_only_model` with some settings of FSDP, because of its own files."""
        wanted, self.args.save_only_model = self.args.save_only_model, False
        try:
            super().create_accelerator_and_postprocess()
        finally:
            self.args.save_only_model = wanted

    def _validate_args(self) -> None:
        super()._validate_args()
        self._tree_saves.check_settings()
        # The rest of `Trainer.__init__` would refuse to save the optimizer of such a model.
        self._is_sharded_by_transformers: bool = self.is_distributed_loading_by_transformers
        self.is_distributed_loading_by_transformers = False

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        if self.is_deepspeed_enabled and resume_from_checkpoint is not None:  # Trainer would leave it to DeepSpeed.
            prepared = super()._prepare_for_training(max_steps, train_dataloader, None)
            self._load_from_checkpoint(resume_from_checkpoint)
            self._load_optimizer_and_scheduler(resume_from_checkpoint)
        else:
            prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        self._tree_saves.begin(self._trial, resume_from_checkpoint, prepared[1])
        return prepared

    def _run_epoch(
        self,
        model: Any,
        epoch: int,
        train_dataloader: Any,
        steps_in_epoch: int,
        num_update_steps_per_epoch: int,
        trial: Any,
        ignore_keys_for_eval: Any,
        start_time: float,
        resume_from_checkpoint: str | None,
        epochs_trained: int,
        steps_trained_in_current_epoch: int,
    ) -> None:
        folder = resume_from_checkpoint if epoch == epochs_trained else None
        sampler, skipped = self._tree_saves.sampler, steps_trained_in_current_epoch
        if folder is not None:
            if self.state.global_step >= self.state.max_steps:  # Trainer would take one more step.
                self.control.should_training_stop = True
                return
            position = epoch + skipped / steps_in_epoch
            self._tree_restores.check_position(folder, train_dataloader, position, num_update_steps_per_epoch)
            self._tree_restores.restore_sampler(folder, sampler, is_midway=skipped > 0)
            if not skipped:  # Trainer would do so only after the sampler has noted the generators.
                self._load_rng_state(folder)
                folder = None
        if sampler is not None:
            sampler.begin_epoch()
        super()._run_epoch(
            model=model,
            epoch=epoch,
            train_dataloader=train_dataloader,
            steps_in_epoch=steps_in_epoch,
            num_update_steps_per_epoch=num_update_steps_per_epoch,
            resume_from_checkpoint=folder,
            epochs_trained=epochs_trained,
            steps_trained_in_current_epoch=skipped,
            trial=trial,
            ignore_keys_for_eval=ignore_keys_for_eval,
            start_time=start_time,
        )

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._tree_saves.after_step()
        self._tree_signal.after_step()
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self._tree_saves.save(trial)

    def _finalize_training(self, trial: Any, num_train_samples: int, start_time: float) -> Any:
        self._tree_saves.wait_on_all_ranks()
        return super()._finalize_training(trial, num_train_samples, start_time)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self._tree_restores.restore_model(resume_from_checkpoint, self.model if model is None else model)

    def _load_best_model(self) -> None:
        self._tree_restores.restore_model(self.state.best_model_checkpoint, self.model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self._tree_restores.restore_optimizer(checkpoint)

    def _load_scaler(self, checkpoint: str | None) -> None:
        """The scaler comes back together with the optimizer."""

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self._tree_restores.restore_generators(checkpoint)
