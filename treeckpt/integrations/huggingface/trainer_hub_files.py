"""The files that let `from_pretrained` load a `TreeTrainer`'s checkpoint. They are made from the native one."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from treeckpt.api.export import export
from treeckpt.errors import UnsupportedLeafError
from treeckpt.integrations.huggingface.exporting import HubExport, files_written
from treeckpt.integrations.huggingface.trainer_tree import is_hub_model
from treeckpt.options import Options
from treeckpt.tree.checkpoint import Checkpoint


class HubFiles:
    """Takes what it needs from a Trainer when it is made, so that `write` can run on another thread."""

    def __init__(self, trainer: Any) -> None:
        model = trainer.model
        # DeepSpeed's checkpoints hold the float32 master weights, and the Hub's files hold those that it computes with.
        dtype = next(model.parameters()).dtype if trainer.is_deepspeed_enabled else None
        try:
            self._export = HubExport(model, dtype=dtype) if is_hub_model(model) else None
        except UnsupportedLeafError as error:
            advice = "To train it with checkpoints that lack the files for from_pretrained, pass hub_weights=False."
            raise UnsupportedLeafError(f"{error} {advice}") from error
        processor = trainer.processing_class
        if processor is None:
            processor = getattr(trainer.data_collator, "tokenizer", None)
        # A fast tokenizer cannot be saved later, while the collator is using it.
        self._processor_files = {} if processor is None else files_written(processor.save_pretrained)

    @staticmethod
    def are_in(folder: Path) -> bool:
        return any(folder.glob("*model.safetensors*")) or any(folder.glob("*/adapter_model.safetensors"))

    def write(self, checkpoint: Checkpoint, folder: Path, options: Options) -> None:
        """The weights come last, so a folder that has them has all."""
        for name, content in self._processor_files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        if self._export is not None:
            self._export.write(checkpoint, folder, at="model", overwrite=True, beside_checkpoint=True, options=options)
        else:  # Trainer saves the state dict of any other model.
            file = folder / "model.safetensors"
            export(checkpoint, file, format="safetensors", at="model", overwrite=True, options=options)
