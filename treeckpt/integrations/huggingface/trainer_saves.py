"""The saves of a `TreeTrainer`.

Training waits only for the snapshot of `save_async`. Once that save has committed, a thread on rank 0 writes
`trainer_state.json` and the Hub's files from it, and then deletes old checkpoints.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import json
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.utils.import_utils import is_sagemaker_mp_enabled, is_torch_xla_available

from treeckpt.api.open import open
from treeckpt.api.save import save_async
from treeckpt.errors import SettingError, listed, warn
from treeckpt.formats.trainer_folders import LOG_HISTORY
from treeckpt.integrations.huggingface import private, run_folder
from treeckpt.integrations.huggingface.trainer_data import UnseededSampler
from treeckpt.integrations.huggingface.trainer_hub_files import HubFiles
from treeckpt.integrations.huggingface.trainer_tree import (
    adapter_names,
    logged_metrics,
    optimizer_parts,
    saved_from_base,
    saved_part,
    state_parts,
    trained_now,
)
from treeckpt.live.markers import RNG, PerRank
from treeckpt.options import Options
from treeckpt.ranks.exchange import open_exchange, rank_in, same_everywhere
from treeckpt.saving import background
from treeckpt.saving.pipeline import logger, request_for
from treeckpt.storage import accessing


@dataclasses.dataclass
class _SaveInFlight:
    """A save, and the work on rank 0 that follows its commit.

    Attributes:
        trainer_state: The plain `TrainerState` that it holds. Only rank 0 has that.
        failures: What went wrong after the commit. The checkpoint is sound all the same, so these become warnings.
    """

    folder: Path
    future: Future[None]
    trainer_state: dict[str, Any]
    thread: threading.Thread | None = None
    failures: list[str] = dataclasses.field(default_factory=list)

    def has_succeeded(self) -> bool:
        is_running = not self.future.done() or (self.thread is not None and self.thread.is_alive())
        return not is_running and self.future.exception() is None

    def join(self) -> None:
        self.future.exception()
        if self.thread is not None:
            self.thread.join()

    @contextlib.contextmanager
    def noting_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures.append(f"{self.folder} is saved and can be resumed from, but {what}. {error!r}")


class TrainerSaves:
    """Every rank calls each method at the same point of training."""

    def __init__(self, trainer: Any, hub_weights: bool, options: Options) -> None:
        self._trainer, self._hub_weights, self._options = trainer, hub_weights, options
        self._solo = dataclasses.replace(options, solo=True, group=None, progress=False)
        self._hub_files: HubFiles | None = None
        self._in_flight: _SaveInFlight | None = None
        self._from_base: set[str] = set()
        """The parameters of a PEFT model's base that are saved. One that was trained stays here when it is frozen."""
        self._has_stepped = False
        self.sampler: UnseededSampler | None = None

    def check_settings(self) -> None:
        """Refuse, as the Trainer is built, what would otherwise fail at its first save."""
        trainer, args, options = self._trainer, self._trainer.args, self._options
        pushes = args.push_to_hub and args.hub_strategy != "end"
        refusals = {
            "XLA devices": is_torch_xla_available(),
            "SageMaker's model parallelism": is_sagemaker_mp_enabled(),
            "save_on_each_node: all ranks write one checkpoint, so they must share output_dir": args.save_on_each_node,
            "checkpoint_options with local_copies, since all ranks must share output_dir": options.local_copies,
            "a URL as output_dir, since Trainer needs a folder": "://" in str(args.output_dir),
            "pushing checkpoints to the Hub with hub_weights=False": pushes and not self._hub_weights,
            "checkpoint_options with solo or group on several ranks, since all of them save together": (
                args.world_size > 1 and (options.solo or options.group is not None)
            ),
        }
        for what, is_asked_for in refusals.items():
            if is_asked_for:
                raise SettingError(f"{type(trainer).__name__} does not support {what}.")
        if skipped := _skipped_overrides(type(trainer)):
            warn(
                f"{type(trainer).__name__} does not call {listed(skipped)} for its checkpoints, so they lack whatever "
                "else is written there. Write that in a callback's on_save."
            )

    def begin(self, trial: Any, resumed: str | None, loader: Any) -> None:
        """Before the first step, find out whether a save would fail, and tidy up after a run that was killed."""
        trainer = self._trainer
        self.wait()  # With auto_find_batch_size, training begins again after an error.
        self._has_stepped, self.sampler = False, UnseededSampler.of(loader)
        if not self._will_save():
            return
        run = private.output_folder(trainer, trial)
        with open_exchange(self._options, "trainer") as exchange:
            path = request_for(self._tree(), run, self._options).storage.path
            exchange.agree(path, lambda paths: same_everywhere(paths, "output_dir"))
            if self._is_rank_0():
                self._hub_files = HubFiles(trainer) if self._hub_weights else None
                run_folder.remove_unfinished(run, self._solo)
            self._from_base.update(exchange.agree(None, lambda _: self._frozen_but_saved(resumed)))
        if self._is_rank_0() and (readers := self._reading_callbacks()):
            logger.warning(
                "Training waits for the whole of each save, because %s may read the checkpoint in on_save.",
                listed(readers),
            )
        if resumed is not None and self._hub_files is not None:
            self._finish_killed_export(Path(resumed), Path(run))

    def after_step(self) -> None:
        """A failed save is left for the next one to raise, because the ranks learn of it at different steps."""
        if not self._has_stepped and self._will_save():  # The optimizer has state only now.
            request_for(self._tree(), self._trainer.args.output_dir, self._options)
        self._has_stepped = True
        if self._in_flight is not None and self._in_flight.has_succeeded():
            self.wait()

    def save(self, trial: Any) -> None:
        trainer, args, state = self._trainer, self._trainer.args, self._trainer.state
        self.wait()
        if trainer.hp_search_backend is None and trial is None:
            trainer.store_flos()
        run = private.output_folder(trainer, trial)
        folder = run_folder.folder_of(run, state.global_step)
        with accessing("create", folder):
            folder.mkdir(parents=True, exist_ok=True)  # Callbacks write into it in `on_save`, which comes next.
        if state.best_global_step and (best := run_folder.folder_of(run, state.best_global_step)).is_dir():
            state.best_model_checkpoint = str(best)
        outdated = run_folder.files_of_earlier_save(folder) if self._is_rank_0() else {}
        if outdated and run_folder.is_native(folder):  # A stock checkpoint needs its files until the new commit.
            run_folder.remove_unchanged(outdated)
        if self._is_rank_0() and self._hub_weights and self._hub_files is None:
            self._hub_files = HubFiles(trainer)

        tree = self._tree()
        metadata = {"step": state.global_step, "global_batch_size": trainer.get_total_train_batch_size(args)}
        metadata["metrics"] = logged_metrics(state)
        future = save_async(tree, folder, overwrite=True, metadata=metadata, options=self._options)
        self._in_flight = _SaveInFlight(folder, future, tree.get("trainer_state", {}))
        if self._is_rank_0():
            self._start(partial(self._after_commit, self._in_flight, tree[LOG_HISTORY], outdated))
        is_last = trainer.control.should_training_stop or not trainer.is_in_train
        if is_last or self._reading_callbacks():
            self.wait()

    def wait(self) -> None:
        """Wait for the save in flight and all that follows it, raise its failure, and start its push to the Hub."""
        if self._in_flight is None:
            return
        self._in_flight.join()
        save, self._in_flight = self._in_flight, None
        save.future.result()
        for failure in save.failures:
            warn(failure)
        trainer = self._trainer
        if trainer.args.push_to_hub and save.trainer_state and not save.failures:
            # The message of the commit and the callbacks must see the step that was saved.
            now, trainer.state = trainer.state, copy.copy(trainer.state)
            vars(trainer.state).update(save.trainer_state)
            try:
                private.push_checkpoint(trainer, str(save.folder))
            finally:
                trainer.state = now

    def wait_on_all_ranks(self) -> None:
        """Return once rank 0 has written all files, so that any rank may read them."""
        with open_exchange(self._options, "trainer") as exchange:
            self.wait()
            exchange.agree(None, len)

    def close(self) -> None:
        """At the end of `train`. A save is in flight only if that is raising, and its own failure has been logged."""
        if self._in_flight is not None:
            self._in_flight.join()
        self._in_flight = self._hub_files = None
        background.release()

    def _is_rank_0(self) -> bool:
        return rank_in(self._options) == 0

    def _will_save(self) -> bool:
        return bool(self._trainer.args.save_strategy != "no" or self._trainer.args.enable_jit_checkpoint)

    def _reading_callbacks(self) -> list[str]:
        """The callbacks that must find a whole folder in `on_save`. Only of transformers' own is it known which do."""
        return [
            type(callback).__name__
            for callback in self._trainer.callback_handler.callbacks
            if private.uploads_checkpoints(callback) or not callback.on_save.__module__.startswith("transformers.")
        ]

    def _frozen_but_saved(self, resumed: str | None) -> list[str]:
        """What PEFT would save of the base, and what the run has trained of it before it was resumed."""
        model = self._trainer.model
        names = saved_from_base(model)
        if adapter_names(model) and resumed is not None and run_folder.is_native(Path(resumed)):
            names += open(resumed, options=self._solo)._stored["model"]
        return names

    def _tree(self) -> dict[str, Any]:
        """Only rank 0 has the Trainer's state in its tree, as the others' logs have other timings."""
        trainer = self._trainer
        if adapter_names(trainer.model):
            self._from_base |= trained_now(trainer.model)
        tree = {"model": saved_part(trainer.model, self._from_base)}
        if not trainer.args.save_only_model:
            tree |= optimizer_parts(trainer) | {"rng": RNG()}
            if self.sampler is not None:
                tree["sampler"] = PerRank(self.sampler)
        return tree | state_parts(trainer) if self._is_rank_0() else tree

    def _start(self, work: Callable[[], None]) -> None:
        assert self._in_flight is not None
        self._in_flight.thread = threading.Thread(target=work, name="treeckpt-trainer")
        self._in_flight.thread.start()

    def _after_commit(self, save: _SaveInFlight, log_history: str, outdated: dict[Path, int]) -> None:
        if save.future.exception() is not None:
            return
        with save.noting_failure("its trainer_state.json could not be written"):
            run_folder.remove_unchanged(outdated)
            run_folder.write_state(save.folder, save.trainer_state | {LOG_HISTORY: json.loads(log_history)}, self._solo)
        self._export(save)
        with save.noting_failure("older checkpoints could not all be deleted"):
            best = save.trainer_state["best_model_checkpoint"]
            run_folder.rotate(save.folder, self._trainer.args.save_total_limit, best, self._solo)

    def _export(self, save: _SaveInFlight) -> None:
        if self._hub_files is not None:
            with save.noting_failure("the files for from_pretrained could not be written"):
                self._hub_files.write(open(save.folder, options=self._solo), save.folder, self._solo)

    def _finish_killed_export(self, folder: Path, run: Path) -> None:
        if folder.parent.resolve() == run.resolve() and run_folder.is_native(folder) and not HubFiles.are_in(folder):
            self._in_flight = _SaveInFlight(folder, background.PendingSave.finished(), {})
            self._start(partial(self._export, self._in_flight))


def _skipped_overrides(cls: type) -> list[str]:
    """The methods that a subclass has overridden to write more into its checkpoints, and that are never reached."""
    order = cls.__mro__
    hooks_at = order.index(private.TrainerHooks)
    return [
        f"{one.__name__}.{name}"
        for position, one in enumerate(order[: order.index(Trainer)])
        for name in private.SAVING_METHODS
        if name in vars(one) and (position > hooks_at or name not in vars(private.TrainerHooks))
    ]
