"""Loads and exports the models of transformers and peft, and saves the training runs of Trainer and Accelerate."""

import importlib
from typing import TYPE_CHECKING, Any

from treeckpt.integrations.huggingface.packages import required_package as _required_package

_required_package("transformers")

from treeckpt.integrations.huggingface.accelerator import accelerator_state  # noqa: E402
from treeckpt.integrations.huggingface.exporting import export  # noqa: E402
from treeckpt.integrations.huggingface.loading import load  # noqa: E402

__all__ = ["TreeTrainer", "TreeTrainerMixin", "accelerator_state", "export", "load"]

if TYPE_CHECKING:
    from treeckpt.integrations.huggingface.trainer import TreeTrainer, TreeTrainerMixin
else:

    def __getattr__(name: str) -> Any:
        """Trainer is slow to import and needs accelerate, and loading a model needs neither."""
        if name not in ("TreeTrainer", "TreeTrainerMixin"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _required_package("accelerate")
        return getattr(importlib.import_module(f"{__name__}.trainer"), name)
