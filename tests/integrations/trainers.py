"""Tiny models and runs for the tests of `TreeTrainer`."""

import os
import signal
import threading
from functools import partial

import peft
import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

IDS = torch.randint(3, 60, (24, 8), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in IDS]
TINY = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
Causal = transformers.AutoModelForCausalLM


def mixtral(seed):
    """Its experts are fused in the model, and apart in the Hub's files."""
    torch.manual_seed(seed)
    return Causal.from_config(transformers.MixtralConfig(**TINY, num_local_experts=3, attention_dropout=0.1))


def llama(seed, dropout=0.1):
    torch.manual_seed(seed)
    return Causal.from_config(transformers.LlamaConfig(**TINY, attention_dropout=dropout, tie_word_embeddings=True))


def lora(seed):
    """The same base for every seed, with a trained norm, a frozen random matrix, and an adapter that is not active."""
    base = llama(0)
    torch.manual_seed(seed)
    config = {"r": 2, "target_modules": ["q_proj"], "lora_dropout": 0.1, "init_lora_weights": False}
    model = peft.get_peft_model(base, peft.LoraConfig(**config, modules_to_save=["model.norm"]))
    model.add_adapter("other", peft.LoraConfig(**config))
    model.base_model.model.model.layers[0].self_attn.q_proj.lora_A.requires_grad_(False)
    return model


class On(transformers.TrainerCallback):
    """Calls functions of the step at some events."""

    def __init__(self, **functions):
        for event, function in functions.items():
            setattr(self, f"on_{event}", partial(self.call, function))

    def call(self, function, args, state, control, **_):
        function(state.global_step)


def send_sigterm():
    """Return once Trainer's handler has asked for a checkpoint. It does so from a timer."""
    signal.getsignal(signal.SIGTERM).__self__.kill_wait = 0
    signal.raise_signal(signal.SIGTERM)
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer) and thread.interval == 0:
            thread.join()


def arguments(folder, **settings):
    usual = {"max_steps": 8, "save_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 0.01}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    return transformers.TrainingArguments(str(folder), **usual | quiet | settings)


def build(cls, model, folder, *, extra=None, **settings):
    args = arguments(folder, **settings)
    return cls(model=model, args=args, train_dataset=ROWS, eval_dataset=ROWS[:4], **extra or {})


def train(cls, model, folder, resume=None, **settings):
    trainer = build(cls, model, folder, **settings)
    trainer.train(resume_from_checkpoint=resume if isinstance(resume, bool | None) else str(resume))
    return trainer


def weights(model):
    state = model.state_dict()
    return {name: (one.full_tensor() if isinstance(one, DTensor) else one).clone() for name, one in state.items()}


def stored_weights(folder):
    return {str(file.relative_to(folder)): load_file(file) for file in folder.rglob("*.safetensors")}


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def as_under_torchrun():
    """Tell Accelerate of the ranks that `launch` has started."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, MASTER_ADDR="127.0.0.1")


def with_accelerates_fsdp(trainer, fsdp_version=2, **settings):
    """Accelerate turns its FSDP on only where it finds accelerators. This does so on the CPU."""
    from accelerate.utils import FullyShardedDataParallelPlugin

    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=fsdp_version, auto_wrap_policy="transformer_based_wrap", **settings
    )
    AcceleratorState._shared_state.update(distributed_type=DistributedType.FSDP, fsdp_plugin=plugin)
    for state in (AcceleratorState, PartialState):  # FSDP1 takes cpu:0 for another device than that of the weights.
        state._shared_state["device"] = torch.device("cpu")
    trainer.is_fsdp_enabled = True
    return trainer
