"""`TreeTrainer` on real ranks: DDP, FSDP1, both ways to FSDP2, another world size, and kills."""

import os
import signal

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState
from transformers import Trainer
from transformers.distributed import DistributedConfig

import treeckpt
from tests.helpers import assert_same
from tests.integrations.trainers import (
    Causal,
    On,
    as_under_torchrun,
    build,
    llama,
    lora,
    mixtral,
    names_in,
    send_sigterm,
    stored_weights,
    train,
    weights,
    with_accelerates_fsdp,
)
from tests.launch import launch
from treeckpt.integrations.huggingface import TreeTrainer, run_folder, trainer_hub_files
from treeckpt.saving import pipeline

HALF = {"per_device_train_batch_size": 2}


def under_ddp(folder):
    whole = weights(train(Trainer, mixtral(0), folder / "stock", **HALF).model)
    assert_same(weights(train(TreeTrainer, mixtral(0), folder / "tree", **HALF).model), whole)
    assert_same(stored_weights(folder / "tree"), stored_weights(folder / "stock"))
    for name in ("stock", "tree"):
        resumed = train(TreeTrainer, mixtral(1), folder / "again", folder / name / "checkpoint-4", **HALF)
        assert_same(weights(resumed.model), whole)
    with pytest.raises(treeckpt.CheckpointError, match="solo or group"):
        build(TreeTrainer, llama(0), folder, extra={"checkpoint_options": treeckpt.Options(solo=True)})


def with_a_signal_and_an_unseeded_sampler(folder):
    """Only one rank gets the signal, in the middle of a step. Accelerate gives this sampler a generator of its own."""
    settings = HALF | {"max_steps": 14, "save_steps": 6, "accelerator_config": {"use_seedable_sampler": False}}
    whole = weights(train(Trainer, llama(0), folder / "stock", **settings, save_strategy="no").model)
    callback = On(step_begin=lambda step: step == 7 and dist.get_rank() == 1 and send_sigterm())
    train(TreeTrainer, llama(0), folder, **settings, enable_jit_checkpoint=True, extra={"callbacks": [callback]})
    for step in (6, 8):
        resumed = train(TreeTrainer, llama(1), folder / "again", folder / f"checkpoint-{step}", **settings)
        assert_same(weights(resumed.model), whole)


def sharded_by_transformers(folder):
    """The stock Trainer refuses to save the optimizer of such a model."""

    def model(seed):
        llama(seed, dropout=0).save_pretrained(folder / f"base{seed}")
        dist.barrier()
        return Causal.from_pretrained(folder / f"base{seed}", distributed_config=DistributedConfig(fsdp_size=2))

    whole = weights(train(Trainer, model(0), folder / "stock", save_strategy="no", **HALF).model)
    assert_same(weights(train(TreeTrainer, model(0), folder / "tree", **HALF).model), whole)
    assert_same(
        weights(train(TreeTrainer, model(1), folder / "again", folder / "tree/checkpoint-4", **HALF).model), whole
    )
    best = {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True, "greater_is_better": True}
    trainer = train(TreeTrainer, model(0), folder / "best", metric_for_best_model="loss", **best, **HALF)
    assert_same(weights(trainer.model), weights(Causal.from_pretrained(folder / "tree/checkpoint-4")))
    return whole


class OnlyFsdpFiles(Trainer):
    def save_model(self, *_, **__):
        """On the CPU, the stock Trainer crashes as it gathers the copy for `from_pretrained`."""


def sharded_by_accelerate(folder):
    def run(cls, model, name, resume=None, kind="SHARDED_STATE_DICT"):
        AcceleratorState._reset_state()
        trainer = with_accelerates_fsdp(build(cls, model, folder / name, **HALF), state_dict_type=kind)
        trainer.train(resume and str(folder / resume / "checkpoint-4"))
        return weights(trainer.model)

    def one_adapter(seed):
        model = lora(seed)
        model.delete_adapter("other")
        return model.requires_grad_(False).set_requires_grad("default") or model

    readers = {
        mixtral: Causal.from_pretrained,
        one_adapter: lambda path: peft.PeftModel.from_pretrained(llama(0), path),
    }
    for model, load_exported in readers.items():
        name = model.__name__
        whole = run(TreeTrainer, model(0), f"{name}/tree")
        assert_same(run(TreeTrainer, model(1), f"{name}/again", f"{name}/tree"), whole)
        for kind in ("SHARDED_STATE_DICT", "FULL_STATE_DICT"):
            assert_same(run(OnlyFsdpFiles, model(0), f"{name}/{kind}", kind=kind), whole)
            assert_same(run(TreeTrainer, model(1), f"{name}/again", f"{name}/{kind}"), whole, f"{name}/{kind}")
        exported = load_exported(folder / name / "tree/checkpoint-8")
        assert_same(weights(exported), whole)


def on_two_ranks(folder):
    as_under_torchrun()
    under_ddp(folder / "ddp")
    with_a_signal_and_an_unseeded_sampler(folder / "signal")
    whole = sharded_by_transformers(folder / "fsdp")
    sharded_by_accelerate(folder / "accelerate")
    return whole


def test_ranks_resume_under_every_wrapper_and_on_another_world_size(tmp_path):
    whole, _ = launch(2, on_two_ranks, tmp_path)
    AcceleratorState._reset_state(reset_partial_state=True)
    with pytest.warns(treeckpt.CheckpointWarning, match="generators"):
        alone = train(TreeTrainer, llama(1, dropout=0), tmp_path / "alone", tmp_path / "fsdp/tree/checkpoint-4")
    torch.testing.assert_close(weights(alone.model), whole, atol=1e-4, rtol=0)
    assert_same(weights(Causal.from_pretrained(tmp_path / "fsdp/tree/checkpoint-8")), whole)
    unseeded = {"max_steps": 9, "accelerator_config": {"use_seedable_sampler": False}}
    with pytest.warns(treeckpt.CheckpointWarning) as caught:
        train(TreeTrainer, llama(1), tmp_path / "alone", tmp_path / "signal/checkpoint-8", **unseeded)
    assert "the number of ranks has changed" in str([*map(str, caught)])


def under_fsdp1(folder):
    def run(cls, seed, name, resume=None, **settings):
        AcceleratorState._reset_state()
        trainer = with_accelerates_fsdp(build(cls, llama(seed), folder / name, **HALF, **settings), fsdp_version=1)
        trainer.train(resume)
        return trainer.model

    as_under_torchrun()
    stock = run(Trainer, 0, "stock", save_strategy="no")
    run(TreeTrainer, 0, "a")
    run(TreeTrainer, 1, "b", folder / "a/checkpoint-4")
    return weights(stock)


def test_fsdp1_saves_and_resumes(tmp_path):
    whole, _ = launch(2, under_fsdp1, tmp_path)
    for name in "ab":
        assert_same(weights(Causal.from_pretrained(tmp_path / name / "checkpoint-8")), whole)


MOMENTS = {
    "before the commit": (pipeline, "commit"),
    "before the state is written": (run_folder, "write_state"),
    "before the export": (trainer_hub_files.HubFiles, "write"),
    "within the rotation": (run_folder, "remove"),
}
ROTATING = {"max_steps": 12, "save_steps": 2, "save_total_limit": 1}


def killed_at_each_moment(folder):
    """Each life is a fork that dies in its second save. The last one is left to finish."""
    transformers.logging.set_verbosity_error()
    for seed, (owner, name) in enumerate(MOMENTS.values()):
        if not (child := os.fork()):
            try:

                def die_at_second_call(*arguments, calls=iter([getattr(owner, name)])):  # noqa: B008
                    return next(calls, lambda *_: os.kill(os.getpid(), signal.SIGKILL))(*arguments)

                setattr(owner, name, die_at_second_call)
                train(TreeTrainer, mixtral(seed), folder, bool(seed), **ROTATING)
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL, name
    return weights(train(TreeTrainer, mixtral(9), folder, True, **ROTATING).model)


def test_a_run_that_is_killed_at_any_stage_of_a_save_ends_as_an_uninterrupted_one(tmp_path):
    (resumed,) = launch(0, killed_at_each_moment, tmp_path / "tree")
    AcceleratorState._reset_state(reset_partial_state=True)
    assert_same(resumed, weights(train(Trainer, mixtral(0), tmp_path / "stock", **ROTATING).model))
    assert names_in(tmp_path / "tree") == ["checkpoint-12"]
