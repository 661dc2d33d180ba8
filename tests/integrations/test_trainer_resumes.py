"""Resumes that the stock Trainer gets wrong without a word. `TreeTrainer` gets each right, or says why it cannot."""

import shutil
import signal

import peft
import pytest
import torch
from accelerate.state import AcceleratorState
from transformers import Trainer

import treeckpt
from tests.helpers import assert_same
from tests.integrations import golden_trainer
from tests.integrations.trainers import ROWS, On, arguments, llama, names_in, send_sigterm, train, weights
from treeckpt.integrations.huggingface import TreeTrainer

GROUPED = {"train_sampling_strategy": "group_by_length"}
FINAL = [-11.98486328125, -3.62451171875]


@pytest.fixture(autouse=True)
def fresh_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("sampler", [GROUPED, {"accelerator_config": {"use_seedable_sampler": False}}])
def test_a_sampler_without_a_seed_draws_the_same_order_again(tmp_path, sampler):
    """An epoch has six steps. Each life resumes from the one before: between epochs, and twice within one."""
    settings = sampler | {"max_steps": 14, "save_steps": 2}
    whole = weights(train(Trainer, llama(0), tmp_path / "stock", **settings, save_strategy="no").model)
    train(TreeTrainer, llama(0), tmp_path / "0", **settings)
    for before, step in [(0, 6), (6, 8), (8, 10)]:
        folder = tmp_path / f"{before}/checkpoint-{step}"
        assert_same(weights(train(TreeTrainer, llama(1), tmp_path / str(step), folder, **settings).model), whole)


def test_the_golden_checkpoint_resumes_from_its_native_part_alone(tmp_path):
    """If this fails, mend the code and leave the files. The last two steps take the rows 8 and 2, in that order."""
    beside = shutil.ignore_patterns("trainer_state.json", "model.safetensors")
    folder = shutil.copytree(golden_trainer.CHECKPOINT, tmp_path / "checkpoint-6", ignore=beside)
    resumed = golden_trainer.trainer(TreeTrainer, tmp_path)
    resumed.train(folder)
    assert resumed.model.weight.tolist() == FINAL
    assert [log["step"] for log in resumed.state.log_history] == [3, 6, 8]
    stock = golden_trainer.trainer(Trainer, tmp_path / "stock")
    assert stock.train().global_step == 8 and stock.model.weight.tolist() == FINAL


def test_a_finished_run_takes_no_further_step(tmp_path):
    whole = weights(train(TreeTrainer, llama(0), tmp_path, lr_scheduler_type="constant").model)
    resumed = train(TreeTrainer, llama(1), tmp_path, True, lr_scheduler_type="constant")
    assert_same(weights(resumed.model), whole)
    assert names_in(tmp_path) == ["checkpoint-4", "checkpoint-8"]


@pytest.mark.parametrize("event", ["step_begin", "substep_end", "optimizer_step"])
@pytest.mark.parametrize("strategy", ["no", "epoch"])
def test_a_signal_in_the_middle_of_a_step_saves_at_its_end(tmp_path, event, strategy):
    settings, handler = {"gradient_accumulation_steps": 2, "save_strategy": strategy}, signal.getsignal(signal.SIGTERM)
    whole = weights(train(Trainer, llama(0), tmp_path / "stock", **settings).model)
    extra = {"callbacks": [On(**{event: lambda step: step == 1 and send_sigterm()})]}
    train(TreeTrainer, llama(0), tmp_path / "run", enable_jit_checkpoint=True, extra=extra, **settings)
    assert names_in(tmp_path / "run") == ["checkpoint-2"]
    assert "model.safetensors" in names_in(tmp_path / "run/checkpoint-2")
    assert signal.getsignal(signal.SIGTERM) == handler
    assert_same(weights(train(TreeTrainer, llama(1), tmp_path / "run", True, **settings).model), whole)


def with_trained_norm(seed):
    base = llama(0)
    torch.manual_seed(seed)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    base.model.norm.requires_grad_(True)
    return model


def test_a_part_of_the_base_that_was_trained_stays_saved_once_it_is_frozen(tmp_path):
    def run(cls, seed, name, resume=None):
        model = with_trained_norm(seed)
        freeze = On(step_begin=lambda step: model.base_model.model.model.norm.requires_grad_(step < 1))
        return weights(train(cls, model, tmp_path / name, resume, save_steps=2, extra={"callbacks": [freeze]}).model)

    whole = run(Trainer, 0, "stock")
    run(TreeTrainer, 0, "a")
    assert_same(run(TreeTrainer, 1, "b", tmp_path / "a/checkpoint-2"), whole)
    assert_same(run(TreeTrainer, 2, "c", tmp_path / "b/checkpoint-4"), whole)


def with_prompt_encoder(seed):
    base = llama(0)
    torch.manual_seed(seed)
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=8)
    return peft.get_peft_model(base, config)


@pytest.mark.parametrize(("model", "name"), [(with_trained_norm, "norm.weight"), (with_prompt_encoder, "mlp_head")])
def test_training_that_a_stock_folder_lacks_is_named_and_a_native_one_has_it(tmp_path, model, name):
    whole = weights(train(Trainer, model(0), tmp_path / "stock").model)
    with pytest.warns(treeckpt.CheckpointWarning, match=f"lacks the training of .*{name}"):
        train(TreeTrainer, model(1), tmp_path / "again", tmp_path / "stock/checkpoint-4")
    train(TreeTrainer, model(0), tmp_path / "tree")
    assert_same(weights(train(TreeTrainer, model(1), tmp_path / "again", tmp_path / "tree/checkpoint-4").model), whole)


def test_a_stock_folder_of_a_compiled_model_resumes(tmp_path):
    compiled = torch.compile(llama(0), backend="eager")
    with torch.compiler.set_stance("force_eager"):  # Only the wrapper's names matter.
        train(Trainer, compiled, tmp_path, remove_unused_columns=False)
    resumed = train(TreeTrainer, llama(1), tmp_path / "again", tmp_path / "checkpoint-4")
    assert_same(weights(resumed.model), weights(compiled._orig_mod))


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize(
    ("cls", "saved", "resumed", "words"),
    [
        (Trainer, {}, {"gradient_accumulation_steps": 2}, "at epoch 0.6667, and goes on at 1.333"),
        (TreeTrainer, {}, {"rows": ROWS[:12]}, "the dataset's size has changed"),
        (TreeTrainer, {"rows": Stream(ROWS[:12])}, {}, "in pass 2 over a dataset that has no length"),
        (TreeTrainer, {"rows": ROWS[:16], "eval_strategy": "epoch"}, {}, "before the evaluation"),
        (Trainer, GROUPED, {}, "does not hold the sampler's state"),
    ],
)
def test_a_resume_at_another_place_in_the_data_says_why(tmp_path, cls, saved, resumed, words):
    def run(cls, resume, rows=ROWS, **settings):
        cls(llama(0), arguments(tmp_path, **settings), train_dataset=rows, eval_dataset=ROWS[:4]).train(resume)

    run(cls, None, **saved)
    with pytest.warns(treeckpt.CheckpointWarning, match=words):
        run(TreeTrainer, tmp_path / "checkpoint-4", **saved | resumed)


def test_a_stream_resumes_within_its_first_pass_also_for_more_steps(tmp_path):
    def run(cls, seed, steps, resume=None):
        args = arguments(tmp_path / cls.__name__, max_steps=steps, lr_scheduler_type="constant")
        trainer = cls(llama(seed), args, train_dataset=Stream(ROWS))
        trainer.train(resume)
        return weights(trainer.model)

    run(TreeTrainer, 0, 3)
    assert_same(run(TreeTrainer, 1, 6, True), run(Trainer, 0, 6))
