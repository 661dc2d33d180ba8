"""`TreeTrainer` and its mixin: transformers' `Trainer`, with native checkpoints that are saved in the background."""

from __future__ import annotations

import os
from typing import Any

from transformers import Trainer

from treeckpt.errors import SettingError
from treeckpt.integrations.huggingface.private import TrainerHooks
from treeckpt.integrations.huggingface.trainer_restores import TrainerRestores
from treeckpt.integrations.huggingface.trainer_saves import TrainerSaves
from treeckpt.integrations.huggingface.trainer_signal import StopSignal
from treeckpt.options import Options


class TreeTrainerMixin(TrainerHooks):
    """Gives any subclass of `Trainer` the checkpoints of a `TreeTrainer`. List it first among the base classes.

    >>> import transformers
    >>> class TreeSeq2SeqTrainer(TreeTrainerMixin, transformers.Seq2SeqTrainer):
    ...     pass
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if Trainer in order and order.index(Trainer) < order.index(TreeTrainerMixin):
            raise SettingError(f"TreeTrainerMixin must come before the Trainer among the bases of {cls.__name__}.")

    def __init__(
        self, *args: Any, hub_weights: bool = True, checkpoint_options: Options | None = None, **kwargs: Any
    ) -> None:
        if not isinstance(checkpoint_options, Options | None):
            raise SettingError(f"checkpoint_options is a treeckpt.Options, not {checkpoint_options!r}.")
        if not isinstance(hub_weights, bool):
            raise SettingError(f"hub_weights is True or False, not {hub_weights!r}.")
        options = checkpoint_options or Options()
        self._tree_saves = TrainerSaves(self, hub_weights, options)
        self._tree_restores = TrainerRestores(self, options)
        super().__init__(*args, **kwargs)
        self._tree_signal = StopSignal(self)

    def train(
        self, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Train as `Trainer` does. When this returns or raises, no save is in flight."""
        folder = self._tree_restores.folder_to_resume(resume_from_checkpoint) if resume_from_checkpoint else None
        try:
            return super().train(folder, *args, **kwargs)
        finally:
            self._tree_saves.close()
            self._tree_signal.close()


class TreeTrainer(TreeTrainerMixin, Trainer):
    """A `Trainer` whose checkpoints are native ones, which are saved in the background and are whole or absent.

    It resumes from its own folders and from those of a stock `Trainer`, on any world size. It takes the arguments of
    `Trainer`, and two more.

    Args:
        hub_weights: After each save, also write the files that `from_pretrained` and `push_to_hub` need.
        checkpoint_options: The `treeckpt.Options` of its saves and restores.

    >>> trainer = TreeTrainer(model=model, args=args, train_dataset=dataset)  # doctest: +SKIP
    >>> trainer.train(resume_from_checkpoint=True)  # doctest: +SKIP
    """
