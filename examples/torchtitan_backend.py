"""A checkpoint backend for torchtitan 0.4, on its `BaseCheckpointManager`.

torchtitan's interface changes quickly, so this is an example to copy and not a part of treeckpt. To use it, give your
training config a `TreeCheckpointManager.Config(interval=500)` as its `checkpointer`. Saves are asynchronous, and a run
resumes on any world size and mesh. torchtitan's data loader cannot follow a new data-parallel degree, so add
`exclude_from_loading=["dataloader"]` for such a resume.
"""

import dataclasses
import queue
import threading

import fsspec
import torch
from torchtitan.components.checkpointer import EMA, LR_SCHEDULER, MODEL, OPTIMIZER, BaseCheckpointManager
from torchtitan.components.checkpointer.base import ModelWrapper, purge_thread
from torchtitan.tools import filesystem

import treeckpt

MANIFEST, DCP_METADATA = "treeckpt.json", ".metadata"


class Folders:
    """The questions that torchtitan asks about paths."""

    isdir = staticmethod(filesystem.isdir)
    isfile = staticmethod(filesystem.isfile)
    listdir = staticmethod(filesystem.listdir)

    def remove(self, path):
        """The manifest goes first, so that a kill cannot leave a checkpoint that seems whole and is not."""
        if self.isfile(manifest := filesystem.join(path, MANIFEST)):
            files, name = fsspec.url_to_fs(manifest)
            files.rm_file(name)
        filesystem.rmtree(path)


class TreeCheckpointManager(BaseCheckpointManager):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseCheckpointManager.Config):
        overlap: bool = False
        """Whether the parameters and the optimizers' state are copied beside the next forward and backward pass."""

    def __init__(
        self, config, *, model_parts, optimizers, lr_schedulers, ema, extra_states, sd_adapter, base_folder=""
    ):
        self._validate_extra_state_keys(extra_states)
        if config.initial_load_in_hf_quantized:
            raise ValueError("This backend does not load quantized Hugging Face weights.")
        if (config.initial_load_in_hf or config.last_save_in_hf) and sd_adapter is None:
            raise ValueError("Hugging Face weights need the model's state dict adapter.")
        if config.overlap and any(group.get("capturable") for one in optimizers or () for group in one.param_groups):
            raise ValueError(
                "A step that a CUDA graph replays cannot wait for an overlapped copy. Turn one of them off."
            )

        for field in dataclasses.fields(config):  # The base class reads its policies from attributes.
            setattr(self, field.name, getattr(config, field.name))
        self.folder = filesystem.join(base_folder, config.folder)
        self.purge_exempt = None if config.purge_exempt is None else config.purge_exempt.build()
        self.sd_adapter, self.save_future, self._storage = sd_adapter, None, Folders()
        self.states = {MODEL: model_parts, OPTIMIZER: optimizers, LR_SCHEDULER: lr_schedulers, **extra_states}
        if ema is not None:
            self.states[EMA] = ema
        self.purge_queue = queue.Queue()
        self.purge_thread = threading.Thread(target=purge_thread, args=(self.purge_queue, self._storage.remove))
        self.purge_thread.daemon = True
        self.purge_thread.start()

    def _save(self, curr_step, last_step=False):
        if not self._should_save(curr_step, last_step):
            return False
        self.maybe_wait_for_saving()
        self._purge_stale_checkpoints(saving_step=curr_step)
        path = self._create_checkpoint_id(curr_step)
        if last_step and self.last_save_model_only:
            self._save_weights(path)
            return True
        options = treeckpt.Options(overlap=self.overlap)
        self.save_future = treeckpt.save_async(tree_of(self.states), path, overwrite=True, options=options)
        if last_step:
            self.maybe_wait_for_saving()
        return True

    def _save_weights(self, path):
        weights = ModelWrapper(self.states[MODEL]).state_dict()
        if self.last_save_in_hf:
            weights = self.sd_adapter.to_hf(weights)
        weights = treeckpt.transforms.cast(weights, getattr(torch, self.export_dtype))
        if self.last_save_in_hf:
            treeckpt.export(weights, path, format="safetensors", overwrite=True)
        else:
            treeckpt.save({MODEL: weights}, path, overwrite=True)

    def _load_checkpoint(self, states, checkpoint_id, *, from_hf, from_quantized):
        if from_hf:
            model = ModelWrapper(states[MODEL])
            template = self.sd_adapter.to_hf(model.state_dict())
            weights = treeckpt.restore(template, checkpoint_id, cast=True, allow_extra=True)
            model.load_state_dict(self.sd_adapter.from_hf(weights))
        elif list(states) == [MODEL]:
            # torchtitan's own backend keeps the model's tensors at the top of the tree, beside the other states.
            is_dcp = self._storage.isfile(filesystem.join(checkpoint_id, DCP_METADATA))
            model = treeckpt.Stages(states[MODEL])
            treeckpt.restore(model, checkpoint_id, at=None if is_dcp else MODEL, cast=True, allow_extra=is_dcp)
        else:
            self._resume(states, checkpoint_id)

    def _resume(self, states, path):
        # With CUDA graphs, each learning rate is a tensor that is saved as a number, and must stay that tensor.
        rates = [(group, group["lr"]) for optimizer in self.states[OPTIMIZER] for group in optimizer.param_groups]
        tree = treeckpt.restore(tree_of(states), path, inplace=True, allow_extra=[*self.exclude_from_loading, EMA])
        for group, rate in rates:
            if isinstance(rate, torch.Tensor):
                group["lr"] = rate.fill_(group["lr"])
        if EMA in states:
            states[EMA].load_state_dict(tree[EMA])

    def _wait_for_saving(self):
        future, self.save_future = self.save_future, None
        future.result()

    def _maybe_wait_for_staging(self):
        """There is nothing to do. A save returns with its copy made, or else the optimizers' step waits for it."""

    def _close(self):
        self.purge_queue.put(None)
        self.purge_thread.join()
        treeckpt.release_staging()

    def _is_valid_checkpoint(self, checkpoint_dir):
        """torchtitan deletes any step that is not valid, so those of its own backend and exported weights count too."""
        names = (MANIFEST, DCP_METADATA, "model.safetensors", "model.safetensors.index.json")
        return any(self._storage.isfile(filesystem.join(checkpoint_dir, name)) for name in names)

    def _is_resumable_checkpoint(self, checkpoint_dir):
        """A step of torchtitan's own backend counts, so that resuming it fails and the run does not start anew."""
        if self._storage.isfile(filesystem.join(checkpoint_dir, MANIFEST)):
            return checkpoint_dir.endswith("step-0") or OPTIMIZER in treeckpt.open(checkpoint_dir)
        return self._storage.isfile(filesystem.join(checkpoint_dir, DCP_METADATA))


def tree_of(states):
    """torchtitan's containers as treeckpt's tree. A rank's pipeline stages share one path."""
    tree = {}
    for name, state in states.items():
        if name in (MODEL, OPTIMIZER):
            tree[name] = treeckpt.Stages(state)
        elif name == EMA:
            tree[name] = state.state_dict()
        elif name == LR_SCHEDULER:
            tree[name] = state
        elif key := next((key for key in state.state_dict() if key.startswith("dp_rank_")), None):
            tree[name] = treeckpt.PerRank(state, key=key)
        else:  # The engine's count of tokens differs between ranks.
            tree[name] = treeckpt.PerRank(state, on_resize="first")
    return tree
