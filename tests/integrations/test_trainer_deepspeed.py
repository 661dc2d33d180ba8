"""`TreeTrainer` and `accelerator_state` with real DeepSpeed engines on the CPU."""

import os

import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, PartialState
from accelerate.state import AcceleratorState
from transformers import Trainer, training_args

import treeckpt
from tests.helpers import assert_same
from tests.integrations.trainers import IDS, as_under_torchrun, build, llama, stored_weights
from tests.launch import launch
from treeckpt.integrations.huggingface import TreeTrainer, accelerator_state


def config(stage):
    sizes = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"), 1000)
    zero = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True, **sizes}
    return {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero, "bf16": {"enabled": True}}


def trainers(folder, stage):
    def run(cls, seed, name, resume=None):
        AcceleratorState._reset_state()
        settings = {
            "use_cpu": False,
            "bf16": True,
            "per_device_train_batch_size": 2,
            "optim": "adamw_torch",
            "max_steps": 4,
        }
        trainer = build(cls, llama(seed), folder / name, deepspeed=config(stage), save_steps=2, **settings)
        trainer.train(resume and folder / resume / "checkpoint-2")
        dist.barrier()
        weights = stored_weights(folder / name / "checkpoint-4")["model.safetensors"]
        weights.pop("lm_head.weight", None)  # With DeepSpeed, the stock Trainer writes a tie twice.
        return weights

    whole = run(Trainer, 0, "stock")
    assert_same(run(TreeTrainer, 0, "tree"), whole)
    assert_same(run(TreeTrainer, 1, "a", "tree"), whole)
    assert_same(run(TreeTrainer, 1, "b", "stock"), whole)


def accelerators(folder):
    def prepared(seed):
        AcceleratorState._reset_state()
        accelerator, model = Accelerator(deepspeed_plugin=DeepSpeedPlugin(config(2))), llama(seed)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        return accelerator, accelerator.prepare(
            model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        )

    def losses(accelerator, objects):
        found = []
        for _ in range(3):
            found.append(objects[0](input_ids=IDS, labels=IDS).loss)
            accelerator.backward(found[-1])
            objects[1].step()
            objects[2].step()
        return found

    first = prepared(0)
    losses(*first)
    treeckpt.save(accelerator_state(first[0]), folder / "tree")
    first[0].save_state(folder / "stock")
    dist.barrier()
    expected = losses(*first)
    for source in (folder / "tree", treeckpt.open(folder / "stock", format="accelerate")):
        second = prepared(1)
        treeckpt.restore(accelerator_state(second[0]), source, allow_missing="counters")
        assert_same(losses(*second), expected)


def on_two_ranks(folder):
    as_under_torchrun()
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE="2")
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # Without accelerators, Accelerate would take each rank for a job of its own, and Trainer would refuse bf16.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    training_args.is_torch_bf16_gpu_available = lambda: True
    accelerators(folder / "accelerate")
    for stage in (2, 3):
        trainers(folder / f"stage{stage}", stage)


def test_engines_resume_from_their_own_folders_and_stock_ones(tmp_path):
    launch(2, on_two_ranks, tmp_path)
