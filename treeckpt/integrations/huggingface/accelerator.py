"""`accelerator_state`: all that an `Accelerator` knows of, as a tree."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from treeckpt.errors import MismatchError, SettingError, warn
from treeckpt.formats.trainer_folders import numbered
from treeckpt.integrations.huggingface import private
from treeckpt.live.adapters.deepspeed import engine_parts
from treeckpt.live.adapters.libraries import set_loader_state
from treeckpt.live.markers import RNG, PerRank
from treeckpt.live.nodes.objects import generators_put_back
from treeckpt.live.wrappers import imported_class


def accelerator_state(accelerator: Any) -> dict[str, Any]:
    """A tree of all that an `Accelerator` has prepared or registered, for any verb or a manager. Restores fill it.

    Its keys are `model`, `optimizer`, `scheduler`, `dataloader` and `custom`, with `_1`, `_2` and so on for further
    ones, and `scaler`, `rng` and `accelerator`. Call this after the last `prepare`.

    >>> import accelerate, torch
    >>> accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(2, 2)
    >>> _ = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    >>> list(accelerator_state(accelerator))
    ['model', 'optimizer', 'rng', 'accelerator']
    """
    if not isinstance(accelerator, imported_class("accelerate.Accelerator")):
        raise SettingError(f"accelerator_state takes an Accelerator, not a {type(accelerator).__name__}.")
    if accelerator.distributed_type in ("MEGATRON_LM", "XLA"):
        raise SettingError(f"accelerator_state does not support Accelerate's {accelerator.distributed_type.value}.")
    objects = private.accelerator_objects(accelerator)
    if not any(objects.values()):
        raise SettingError("This Accelerator has prepared and registered nothing. Call accelerator_state after that.")
    if private.has_save_hooks(accelerator):
        warn(
            "This Accelerator has hooks for save_state, which treeckpt does not run. If they save further objects, "
            "pass those to register_for_checkpointing, or put them in the tree."
        )
    objects["dataloader"] = [_per_rank_loader(loader) for loader in objects["dataloader"]]
    if accelerator.distributed_type == "DEEPSPEED":
        objects |= _deepspeed_objects(objects)
    tree = {numbered(kind, position): one for kind, found in objects.items() for position, one in enumerate(found)}
    if accelerator.scaler is not None:
        tree["scaler"] = accelerator.scaler
    return tree | {"rng": RNG(), "accelerator": _AcceleratorCounters(accelerator)}


def _deepspeed_objects(objects: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """The parts of each engine, in the place of Accelerate's wrappers around them."""
    engines = [engine_parts(model) or {"model": model} for model in objects["model"]]
    found = {kind: [parts[kind] for parts in engines if kind in parts] for kind in ("model", "optimizer", "counters")}
    return found | {"scheduler": [wrapper.scheduler for wrapper in objects["scheduler"]]}


class _AcceleratorCounters:
    """The count of batches that gradient accumulation goes by, and the world size that schedulers go by."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._accelerator.step, "num_processes": self._accelerator.num_processes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        accelerator = self._accelerator
        accelerator.step = state["step"]
        if accumulated := accelerator.step % accelerator.gradient_accumulation_steps:
            warn(
                f"The checkpoint was saved {accumulated} batches into a gradient accumulation, and holds no gradients, "
                "so the next step lacks those batches. Save only where accelerator.sync_gradients is true."
            )
        schedulers = private.accelerator_objects(accelerator)["scheduler"]
        before, now = state["num_processes"], accelerator.num_processes
        if before != now and any(map(_steps_once_per_process, schedulers)):
            warn(
                f"Accelerate steps a scheduler once for each process, and their number has changed from {before} to "
                f"{now}. The schedule goes on from its saved count, at another pace. It is independent of the world "
                "size with Accelerator(step_scheduler_with_optimizer=False)."
            )


def _steps_once_per_process(scheduler: Any) -> bool:
    return bool(getattr(scheduler, "step_with_optimizer", False) and not scheduler.split_batches)


def _per_rank_loader(loader: Any) -> PerRank:
    return PerRank(_PreparedLoader(loader), on_resize=_state_for_other_ranks)


def _state_for_other_ranks(states: dict[int, dict[str, Any]]) -> dict[str, Any]:
    """Between epochs, the first rank's state decides the order of the next one, as it does in Accelerate."""
    if any(private.is_midway(state.get("position", {})) for state in states.values()):
        raise MismatchError(
            f"A stateful data loader was saved within an epoch on {len(states)} ranks, and its position means nothing "
            "on another number of ranks. Leave the loaders out of the template, and pass allow_extra='dataloader*'."
        )
    return states[min(states)]


def sampler_of(loader: Any) -> Any:
    """The sampler of single examples, which lies within a batch sampler and within Accelerate's share of that."""
    sampler = getattr(loader, "sampler", None)  # A Trainer's subclass may train on any iterable.
    batches: Any = sampler if isinstance(sampler, BatchSampler) else getattr(loader, "batch_sampler", None)
    while hasattr(batches, "batch_sampler"):
        batches = batches.batch_sampler
    return getattr(batches, "sampler", None)


class _PreparedLoader:
    """What decides a prepared loader's next batches: its epoch, seed and generators, and a stateful one's position."""

    def __init__(self, loader: Any) -> None:
        self._loader, self._sampler = loader, sampler_of(loader)
        self._has_seed = isinstance(self._sampler, imported_class("accelerate.data_loader.SeedableRandomSampler"))
        """Whether each epoch's order follows from a seed and the epoch's number."""

    def state_dict(self) -> dict[str, Any]:
        loader, sampler = self._loader, self._sampler
        is_running = any(active is loader for active in loader.gradient_state.dataloader_references)
        state = {
            # The loader counts an epoch only when it is asked for a batch after the last one.
            "epoch": loader.iteration + int(is_running and loader.end_of_dataloader),
            "is_midway": is_running and not loader.end_of_dataloader,
            "generators": {name: generator.get_state() for name, generator in self._generators().items()},
        }
        if self._has_seed:
            state["seed"] = sampler.initial_seed
        if loader.use_stateful_dataloader:
            state["position"] = loader.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A folder of `save_state` has nothing but the position."""
        loader, sampler = self._loader, self._sampler
        if self._has_seed:
            sampler.initial_seed = state.get("seed", sampler.initial_seed)
        if "epoch" in state:
            loader.set_epoch(state["epoch"])
        elif self._has_seed:
            warn("The checkpoint does not say which epoch a data loader was in. Call its set_epoch to tell it.")
        if state.get("is_midway"):
            self._warn_of_lost_position(has_position="position" in state)
        self._load_position(state.get("position"), is_midway=state.get("is_midway", False))
        for name, generator in self._generators().items():
            if name in state.get("generators", {}):
                generator.set_state(state["generators"][name])

    def _warn_of_lost_position(self, *, has_position: bool) -> None:
        is_random = isinstance(self._sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
        if is_random and not self._has_seed:
            warn(
                "A data loader was saved within an epoch whose order cannot be drawn again, so some of its samples "
                "will repeat and others be left out. Use DataLoaderConfiguration(use_seedable_sampler=True), which "
                "seeds shuffle=True and a RandomSampler, but no other sampler."
            )
        elif not has_position:
            warn(
                "A data loader was saved within an epoch, and starts that epoch again. Use "
                "DataLoaderConfiguration(use_stateful_dataloader=True). If you call skip_first_batches instead, also "
                "call the loader's set_epoch before every epoch."
            )

    def _load_position(self, position: dict[str, Any] | None, *, is_midway: bool) -> None:
        loader = self._loader
        if position is not None and loader.use_stateful_dataloader:
            is_finished = private.is_finished(position)
            set_loader_state(loader.base_dataloader, {} if is_finished else copy.deepcopy(position))
            if is_finished and is_midway:
                # A rank that is sent its batches keeps the position of the epoch before. Its loader has started all
                # the same, and starting it now keeps that from drawing a seed after the generators are restored.
                with generators_put_back():
                    loader.base_dataloader.state_dict()
            loader.dl_state_dict = position
        elif private.is_midway(position or {}):
            warn("A data loader was saved with its position, and starts its epoch anew since it is not stateful now.")

    def _generators(self) -> dict[str, torch.Generator]:
        loader = self._loader
        found = {
            "loader": loader.generator,
            "sampler": None if self._has_seed else getattr(self._sampler, "generator", None),
            "synchronized": getattr(loader, "synchronized_generator", None),
        }
        return {name: generator for name, generator in found.items() if isinstance(generator, torch.Generator)}
