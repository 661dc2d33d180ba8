"""The restores of a `TreeTrainer`, from its own folders and from those of a stock Trainer.

Trainer asks for the model, the optimizer and the generators at different moments, so each is a restore of its own.
"""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

from torch import nn

from treeckpt.api.open import open
from treeckpt.api.restore import restore
from treeckpt.errors import MismatchError, listed, warn
from treeckpt.integrations.huggingface import run_folder
from treeckpt.integrations.huggingface.loading import load
from treeckpt.integrations.huggingface.trainer_data import (
    UnseededSampler,
    warn_of_missed_evaluation,
    warn_of_other_position,
)
from treeckpt.integrations.huggingface.trainer_tree import (
    adapter_names,
    is_hub_model,
    left_out_by_peft,
    optimizer_parts,
    saved_part,
)
from treeckpt.live.adapters.deepspeed import engine_parts
from treeckpt.live.markers import RNG, PerRank
from treeckpt.options import Options
from treeckpt.ranks.exchange import open_exchange
from treeckpt.saving import background
from treeckpt.tree.checkpoint import Checkpoint


class TrainerRestores:
    """Every rank calls each method at the same point of training."""

    def __init__(self, trainer: Any, options: Options) -> None:
        self._trainer, self._options = trainer, options

    def folder_to_resume(self, wanted: str | os.PathLike[str] | bool) -> str:
        """Rank 0 picks a whole checkpoint for all, and makes sure that Trainer finds its `trainer_state.json`."""

        def choose(_: object) -> tuple[Path, Path | None]:
            name = wanted if isinstance(wanted, bool) else os.fspath(wanted)
            folder, unfinished = run_folder.folder_to_resume(name, self._trainer.args.output_dir)
            if run_folder.is_native(folder):
                run_folder.write_state_if_missing(folder, dataclasses.replace(self._options, solo=True, group=None))
            return folder, unfinished

        background.finish()
        with open_exchange(self._options, "trainer") as exchange:
            folder, unfinished = exchange.agree(None, choose)
        if unfinished is not None:
            warn(f"The save to {unfinished} did not finish, so training resumes from {folder}.")
        return str(folder)

    def restore_model(self, folder: str, model: nn.Module) -> None:
        checkpoint, adapters = self._open(folder), adapter_names(model)
        names = list(checkpoint._stored.get("model", ()))
        # PEFT's own files leave the adapter's name out, and FSDP's keep it. DeepSpeed's folder has a file `latest`.
        names_an_adapter = any(adapter in name.split(".") for name in names for adapter in adapters)
        has_live_names = checkpoint.format == "treeckpt" or names_an_adapter or Path(folder, "latest").is_file()
        was_compiled = any(name.startswith("_orig_mod.") for name in names)
        if has_live_names or was_compiled or not is_hub_model(model):
            self._restore_model(saved_part(model, names), checkpoint)
        elif not adapters:
            load(model, checkpoint["model"], options=self._options)
        else:
            lost = left_out_by_peft(model)
            encoder = [name for name in lost if name.startswith("prompt_encoder.")]  # `load` would call these missing.
            for name in adapters:
                key = f"adapter_{name}" if f"adapter_{name}" in checkpoint._stored else "model"
                load(model, checkpoint[key], adapter_name=name, keep=encoder, options=self._options)
            if lost:
                warn(f"A stock Trainer saves only PEFT's files, so {folder} lacks the training of {listed(lost)}.")

    def restore_optimizer(self, folder: str) -> None:
        """The model is in the template only to give the optimizer's parameters their names."""
        trainer, checkpoint = self._trainer, self._open(folder)
        if "optimizer" not in checkpoint._stored:
            warn(f"{folder} holds no optimizer, as with save_only_model, so it and the schedule start anew.")
            return
        parts = optimizer_parts(trainer)
        for key in {"scaler", "counters"} - checkpoint._stored.keys():  # The run may have taken up fp16 or DeepSpeed.
            parts.pop(key, None)
        self._restore({"model": saved_part(trainer.model)} | parts, checkpoint, keep="model", cast=True)

    def restore_generators(self, folder: str) -> None:
        checkpoint = self._open(folder)
        if "rng" in checkpoint._stored:
            self._restore({"rng": RNG()}, checkpoint)

    def check_position(self, folder: str, loader: Any, epoch: float, steps_per_epoch: int) -> None:
        """Warn if Trainer does not go on where the checkpoint left off. `epoch` is where it does."""
        checkpoint = self._open(folder)
        if not self._trainer.args.ignore_data_skip:
            warn_of_other_position(self._trainer, checkpoint, loader, epoch, steps_per_epoch)
        warn_of_missed_evaluation(self._trainer, checkpoint)

    def restore_sampler(self, folder: str, sampler: UnseededSampler | None, *, is_midway: bool) -> None:
        """Within an epoch, this sets the global generators back to its start. Trainer restores them after the skip."""
        if sampler is None:
            return
        args, checkpoint = self._trainer.args, self._open(folder)
        cause = None
        if "sampler" not in checkpoint._stored:
            cause = "the checkpoint does not hold the sampler's state"
        elif checkpoint.world_size != args.world_size:
            cause = "the number of ranks has changed"
        else:
            self._restore({"sampler": PerRank(sampler)}, checkpoint)
            if is_midway:
                sampler.rewind()
        if cause is None and args.dataloader_persistent_workers:
            cause = "persistent workers draw a seed that an uninterrupted run drew earlier"
        if cause is not None and (is_midway or sampler.is_random_between_epochs()):
            warn(
                f"The sampler has no seed, and {cause}. So the data comes in another order than in the run that saved "
                f"{folder}, and some samples may repeat or be left out."
            )

    def _open(self, folder: str) -> Checkpoint:
        """If one rank cannot open it, all raise."""
        with open_exchange(self._options, "trainer") as exchange:
            is_native = exchange.agree(None, lambda _: run_folder.is_native(Path(folder)))
            checkpoint = open(folder, format="treeckpt" if is_native else "trainer", options=self._options)
            exchange.agree(None, len)
        return checkpoint

    def _restore_model(self, part: Any, checkpoint: Checkpoint) -> None:
        """Trainer converts dtypes as it resumes, so this does too, but says so."""
        template = {"model": part}
        if engine := engine_parts(self._trainer.model_wrapped):  # Its optimizer holds the master weights.
            template["optimizer"] = engine["optimizer"]
        keep = template.keys() - {"model"}
        try:
            self._restore(template, checkpoint, keep=keep)
        except MismatchError:
            self._restore(template, checkpoint, keep=keep, cast=True)
            warn(f"Some weights in {checkpoint.path} have another dtype than the model has now, and were converted.")

    def _restore(self, template: dict[str, Any], checkpoint: Checkpoint, **arguments: Any) -> None:
        """Fill some of a checkpoint's parts. Ranks can share the reads of a native one only if it is given by path."""
        source = checkpoint.path if checkpoint.format == "treeckpt" else checkpoint
        others = [key for key in checkpoint._stored if key not in template]
        restore(template, source, allow_extra=others, options=self._options, **arguments)
