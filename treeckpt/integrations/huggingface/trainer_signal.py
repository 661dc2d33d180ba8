"""The save that `enable_jit_checkpoint` makes after SIGTERM.

Trainer's own callback saves at the next event on each rank. That may be another event on another rank, and is most
often in the middle of a step, when the generators and the buffers have moved on and the weights have not.
"""

from __future__ import annotations

from typing import Any

import torch

from treeckpt.integrations.huggingface import private


class StopSignal:
    """Takes the place of that callback, whose signal handler it keeps. The ranks save together, after a whole step."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._callback = private.pop_signal_callback(trainer)
        self._has_come = False

    def after_step(self) -> None:
        """On every rank, before Trainer evaluates and saves. It comes here once more as it leaves the epoch."""
        if self._callback is None:
            return
        trainer, control = self._trainer, self._trainer.control
        if self._has_come:
            control.should_evaluate = control.should_save = False
            return
        seen_here = torch.tensor(int(private.take_signal(self._callback)), device=trainer.args.device)
        if trainer.accelerator.reduce(seen_here, "sum"):
            self._has_come = control.should_training_stop = control.should_save = True
            control.should_evaluate = False  # The process may not live that long.

    def close(self) -> None:
        """Give SIGTERM its earlier handler back."""
        self._has_come = False
        if self._callback is not None:
            self._callback.on_train_end(self._trainer.args, self._trainer.state, self._trainer.control)
