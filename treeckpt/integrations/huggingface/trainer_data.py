"""Where a resumed `TreeTrainer` goes on in its data.

Trainer starts the saved epoch again, and skips as many batches as it has trained on. That is right only if the epoch
comes in the same order, and if the number of steps tells how far training had come.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.utils.data import SequentialSampler
from transformers.trainer_utils import has_length

from treeckpt.errors import warn
from treeckpt.integrations.huggingface.accelerator import sampler_of
from treeckpt.live.markers import GlobalGenerators
from treeckpt.live.nodes.objects import STATE, ObjectNode, object_node
from treeckpt.tree.checkpoint import Checkpoint


class UnseededSampler:
    """The generators from which a sampler such as that of `group_by_length` draws the order of each epoch."""

    def __init__(self, sampler: Any) -> None:
        generator = getattr(sampler, "generator", None)
        self._generator = generator if isinstance(generator, torch.Generator) else None
        self.begin_epoch()

    @staticmethod
    def of(loader: Any) -> UnseededSampler | None:
        """A sampler that is told the epoch's number derives its order from that, and needs no state."""
        sampler = sampler_of(loader)
        if sampler is None or isinstance(sampler, SequentialSampler) or hasattr(sampler, "set_epoch"):
            return None
        return UnseededSampler(sampler)

    def begin_epoch(self) -> None:
        self._epoch_start = {"rng": _global_generators().children[STATE], "generator": self._generator_state()}

    def rewind(self) -> None:
        """Make the sampler draw the order of the current epoch again."""
        _global_generators().load(self._epoch_start["rng"])
        self._set_generator(self._epoch_start["generator"])

    def state_dict(self) -> dict[str, Any]:
        return {"epoch_start": self._epoch_start, "generator": self._generator_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch_start = state["epoch_start"]
        self._set_generator(state["generator"])

    def is_random_between_epochs(self) -> bool:
        """Whether the next epoch's order depends on more than the global generators, which every checkpoint has."""
        return self._generator is not None

    def _generator_state(self) -> torch.Tensor | None:
        return None if self._generator is None else self._generator.get_state()

    def _set_generator(self, state: torch.Tensor | None) -> None:
        if self._generator is not None and state is not None:
            self._generator.set_state(state)


def _global_generators() -> ObjectNode:
    node = object_node(GlobalGenerators())
    assert node is not None
    return node


def warn_of_other_position(trainer: Any, checkpoint: Checkpoint, loader: Any, epoch: float, steps: int) -> None:
    """`epoch` is where Trainer is about to go on, with its fraction, and `steps` is the length of an epoch."""
    saved = trainer.state.epoch
    before, now = checkpoint.metadata.get("global_batch_size"), trainer.get_total_train_batch_size(trainer.args)
    if before not in (None, now):
        cause = (
            f"with a global batch of {before}, which is now {now}. To keep the global batch, change "
            "per_device_train_batch_size or gradient_accumulation_steps"
        )
    elif has_length(loader) and abs(saved - epoch) * steps > 0.999:
        cause = f"at epoch {saved:.4g}, and goes on at {epoch:.4g}. The global batch or the dataset's size has changed"
    elif not has_length(loader) and saved > math.floor(epoch) + 1:
        cause = f"in pass {math.ceil(saved)} over a dataset that has no length, and Trainer takes it for the first"
    else:
        return
    warn(
        f"{checkpoint.path} was saved {cause}. Trainer skips data by the number of steps, so some samples will repeat "
        "or be left out."
    )


def warn_of_missed_evaluation(trainer: Any, checkpoint: Checkpoint) -> None:
    """A save comes before the evaluation of its step after a signal, and where only the evaluation goes by epochs."""
    args, state = trainer.args, trainer.state
    if args.eval_strategy == "steps":
        is_due = state.global_step % state.eval_steps == 0 and args.eval_delay <= state.global_step
    else:
        is_due = args.eval_strategy == "epoch" and state.epoch % 1 == 0 and args.eval_delay <= state.epoch
    logged = (key for log in state.log_history if log.get("step") == state.global_step for key in log)
    if is_due and not any(key.startswith("eval_") for key in logged):
        warn(
            f"{checkpoint.path} was saved before the evaluation that is due at its step, and Trainer does not make up "
            "for that. Whatever depends on it, such as the best model, may differ from an uninterrupted run."
        )
