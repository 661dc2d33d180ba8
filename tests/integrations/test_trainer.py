"""`TreeTrainer` and `format="trainer"` on one process, against what the stock Trainer does."""

import json
import shutil
import threading
import types

import peft
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint

import treeckpt
from tests.docs import run_page
from tests.helpers import assert_same
from tests.integrations.trainers import (
    IDS,
    Causal,
    On,
    build,
    llama,
    lora,
    mixtral,
    names_in,
    stored_weights,
    train,
    weights,
)
from treeckpt.integrations.huggingface import TreeTrainer, TreeTrainerMixin, trainer_hub_files, trainer_saves
from treeckpt.saving import pipeline


class Plain(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = torch.nn.Sequential(torch.nn.Embedding(64, 4), torch.nn.BatchNorm1d(8), torch.nn.Dropout())

    def forward(self, input_ids, labels):
        return {"loss": (self.layers(input_ids).sum(-1) - labels).square().mean()}


@pytest.fixture(autouse=True)
def fresh_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)


def state_in(folder):
    state = json.loads((folder / "trainer_state.json").read_text())
    timeless = [
        {key: log[key] for key in log if "time" not in key and "second" not in key} for log in state["log_history"]
    ]
    best = state["best_model_checkpoint"]
    return state | {"log_history": timeless, "best_model_checkpoint": best and best.rpartition("/")[2]}


@pytest.mark.parametrize("model", [mixtral, llama, lora, Plain])
def test_it_trains_and_resumes_as_an_uninterrupted_stock_trainer(tmp_path, model):
    """An epoch has three steps, so the checkpoints are from within one and from its end."""
    settings = {"save_steps": 2, "gradient_accumulation_steps": 2, "weight_decay": 0.1, "logging_steps": 2}
    whole = weights(train(Trainer, model(0), tmp_path / "stock", **settings).model)
    assert_same(weights(train(TreeTrainer, model(0), tmp_path / "tree", **settings).model), whole)
    for step in (4, 6):
        stock, tree = (tmp_path / name / f"checkpoint-{step}" for name in ("stock", "tree"))
        assert_same(stored_weights(tree), stored_weights(stock))
        assert state_in(tree) == state_in(stock)
        for folder in (stock, tree):
            resumed = train(TreeTrainer, model(1), tmp_path / "again", folder, **settings, extra={"hub_weights": False})
            assert_same(weights(resumed.model), whole, f"{folder}")
            assert state_in(tmp_path / "again/checkpoint-8") == state_in(tmp_path / "stock/checkpoint-8")
    assert not stored_weights(tmp_path / "again")


def test_the_folder_loads_with_from_pretrained_and_has_the_tokenizer(tmp_path):
    tokenizer = transformers.BertTokenizer(vocab={"[UNK]": 0, "[PAD]": 1, "tree": 2})
    extra = {"processing_class": tokenizer, "data_collator": transformers.default_data_collator}
    trainer = train(TreeTrainer, mixtral(0), tmp_path, extra=extra)
    assert_same(weights(Causal.from_pretrained(tmp_path / "checkpoint-8")), weights(trainer.model))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "checkpoint-8").get_vocab()["tree"] == 2
    assert treeckpt.verify(tmp_path / "checkpoint-8").ok


def test_a_peft_checkpoint_has_no_base_and_loads_with_peft(tmp_path):
    model = train(TreeTrainer, lora(0), tmp_path).model.eval()
    names = treeckpt.open(tmp_path / "checkpoint-8")["model"]
    assert len(names) == 9 and all(".default." in name or ".other." in name for name in names)
    loaded = peft.PeftModel.from_pretrained(llama(0), tmp_path / "checkpoint-8")
    assert_same(loaded(input_ids=IDS).logits, model(input_ids=IDS).logits)


def test_a_peft_checkpoint_has_the_embeddings_that_were_resized(tmp_path):
    def resized(seed):
        base = Causal.from_pretrained(tmp_path / "base")
        torch.manual_seed(seed)
        base.resize_token_embeddings(70, mean_resizing=False)
        return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"]))

    llama(0).save_pretrained(tmp_path / "base")
    whole = weights(train(Trainer, resized(0), tmp_path / "stock").model)
    train(TreeTrainer, resized(0), tmp_path / "tree")
    assert_same(stored_weights(tmp_path / "tree"), stored_weights(tmp_path / "stock"))
    for name in ("stock", "tree"):
        assert_same(
            weights(train(TreeTrainer, resized(1), tmp_path / "again", tmp_path / name / "checkpoint-4").model), whole
        )


def test_both_kinds_of_folder_open_as_the_same_tree(tmp_path):
    trainer = train(Trainer, llama(0), tmp_path / "stock")
    train(TreeTrainer, llama(0), tmp_path / "tree")
    plain = treeckpt.open(tmp_path / "stock/checkpoint-8")
    assert "model.norm.weight" in plain and 'format="trainer"' in repr(plain)
    for name in ("stock", "tree"):
        checkpoint = treeckpt.open(tmp_path / name / "checkpoint-8", format="trainer")
        assert set(checkpoint.tree) == {"model", "optimizer", "scheduler", "trainer_state", "rng"}
        assert checkpoint["trainer_state"] == json.loads(
            (tmp_path / name / "checkpoint-8/trainer_state.json").read_text()
        )
        fresh = build(Trainer, llama(1), tmp_path / "fresh")
        fresh.create_optimizer_and_scheduler(8)
        template = {"model": fresh.model, "optimizer": fresh.optimizer, "scheduler": fresh.lr_scheduler}
        treeckpt.restore(template, checkpoint, allow_extra=["rng", "trainer_state"])
        assert_same(weights(fresh.model), weights(trainer.model))
        assert_same(fresh.optimizer.state_dict(), trainer.optimizer.state_dict())
        assert fresh.lr_scheduler.last_epoch == 8
    assert treeckpt.verify(tmp_path / "tree/checkpoint-8", format="trainer").ok
    next(tmp_path.glob("tree/checkpoint-8/*/pack-0/c.0")).unlink()
    assert not treeckpt.verify(tmp_path / "tree/checkpoint-8", format="trainer").ok


@pytest.mark.parametrize("model", [mixtral, lora])
def test_verify_checks_all_of_a_stock_folder(tmp_path, model):
    train(Trainer, model(0), tmp_path, max_steps=1)
    folder = tmp_path / "checkpoint-1"
    assert treeckpt.verify(folder).problems == ()
    moments = torch.load(folder / "optimizer.pt")["state"][0]["exp_avg"].numpy().tobytes()
    content = bytearray((folder / "optimizer.pt").read_bytes())
    content[content.index(moments)] ^= 1
    (folder / "optimizer.pt").write_bytes(content)
    (problem,) = treeckpt.verify(folder).problems
    assert "optimizer.pt" in problem


@pytest.mark.parametrize("name", ["optimizer.pt", "trainer_state.json", "rng_state.pth"])
def test_damage_beside_the_weights_is_named_and_leaves_them_readable(tmp_path, name):
    train(Trainer, Plain(0), tmp_path, max_steps=1)
    file = tmp_path / "checkpoint-1" / name
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(treeckpt.CorruptCheckpointError, match=name):
        treeckpt.open(file.parent, format="trainer")
    assert name in treeckpt.verify(file.parent).problems[0]
    assert "layers.0.weight" in treeckpt.open(file.parent)


def test_training_goes_on_while_a_save_is_written(tmp_path, monkeypatch):
    may_commit, seen, commit = threading.Event(), {}, pipeline.commit
    monkeypatch.setattr(pipeline, "commit", lambda *arguments: (may_commit.wait(60), commit(*arguments)))

    def after_step(step):
        if step == 4:
            (tmp_path / "tree/checkpoint-4").mkdir()
            (tmp_path / "tree/checkpoint-4/mine.pt").touch()
        if step == 7:
            seen.update(dict.fromkeys(names_in(tmp_path / "tree/checkpoint-4")))
            may_commit.set()

    callback = On(step_end=after_step)
    train(TreeTrainer, llama(0), tmp_path / "tree", extra={"callbacks": [callback]})
    assert "mine.pt" in seen and not seen.keys() & {"treeckpt.json", "trainer_state.json", "model.safetensors"}
    assert (tmp_path / "tree/checkpoint-4/mine.pt").exists()
    train(Trainer, llama(0), tmp_path / "stock")
    assert_same(stored_weights(tmp_path / "tree"), stored_weights(tmp_path / "stock"))


def test_an_overlapped_snapshot_has_the_state_of_its_step(tmp_path):
    extra = {"checkpoint_options": treeckpt.Options(overlap=True)}
    whole = weights(train(TreeTrainer, llama(0), tmp_path / "a", extra=extra).model)
    assert_same(weights(train(TreeTrainer, llama(1), tmp_path / "b", tmp_path / "a/checkpoint-4").model), whole)


@pytest.mark.parametrize("cls", [Trainer, TreeTrainer])
def test_the_statistics_of_a_run_name_the_step_and_the_layer_that_went_to_nan(tmp_path, cls):
    model = llama(0)
    poison = On(step_end=lambda step: step == 4 and model.model.layers[1].mlp.up_proj.weight.data[0].fill_(torch.nan))
    trainer = train(cls, model, tmp_path, save_steps=2, logging_steps=2, extra={"callbacks": [poison]})
    manager = treeckpt.CheckpointManager(tmp_path)
    stats = manager.stats("model")
    assert list(stats) == [2, 4, 6, 8] and not stats[2].nonfinite
    assert stats[4].nonfinite == ["model.model.layers.1.mlp.up_proj.weight"]
    assert "4 steps" in str(treeckpt.show(tmp_path))
    if cls is TreeTrainer:
        assert manager.open(2).metadata["metrics"]["loss"] == trainer.state.log_history[0]["loss"]


def test_a_callback_finds_a_whole_folder_in_on_save(tmp_path, caplog):
    run, copies = tmp_path / "run", tmp_path / "copies"
    callback = On(save=lambda step: shutil.copytree(run / f"checkpoint-{step}", copies / f"checkpoint-{step}"))
    whole = weights(train(TreeTrainer, llama(0), run, extra={"callbacks": [callback]}).model)
    assert "because On may read the checkpoint" in caplog.text
    assert_same(stored_weights(copies), stored_weights(run))
    assert_same(weights(train(TreeTrainer, llama(1), tmp_path / "again", copies / "checkpoint-4").model), whole)


def test_a_trackers_callback_that_uploads_gets_a_whole_folder(tmp_path):
    seen = []
    callback = On(step_begin=lambda step: step == 4 and seen.extend(names_in(tmp_path / "checkpoint-4")))
    callback._log_artifacts = True
    train(TreeTrainer, Plain(0), tmp_path, extra={"callbacks": [callback]})
    assert "model.safetensors" in seen


@pytest.mark.parametrize("limit", [1, 2])
@pytest.mark.parametrize("only_model", [False, True])
def test_the_best_model_rotation_and_early_stopping_are_the_stock_ones(tmp_path, limit, only_model):
    def run(cls, name):
        scores, at_best = iter([3, 1, 2, 4, 5, 6]), {}
        settings = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "save_total_limit": limit}
        settings |= {"load_best_model_at_end": True, "metric_for_best_model": "score", "greater_is_better": False}
        model = mixtral(0)
        note = On(step_end=lambda step: step == 2 and at_best.update(weights(model)))
        callbacks = [transformers.EarlyStoppingCallback(3), note]
        extra = {"compute_metrics": lambda _: {"score": next(scores)}, "callbacks": callbacks}
        return train(cls, model, tmp_path / name, extra=extra, save_only_model=only_model, **settings), at_best

    (_, best), (trainer, _) = run(Trainer, "stock"), run(TreeTrainer, "tree")
    assert_same(weights(trainer.model), best)
    assert names_in(tmp_path / "tree") == names_in(tmp_path / "stock") == ["checkpoint-2", "checkpoint-5"][:limit]
    for name in names_in(tmp_path / "tree"):
        assert state_in(tmp_path / "tree" / name) == state_in(tmp_path / "stock" / name)
    assert ("optimizer" in treeckpt.open(tmp_path / "tree/checkpoint-2")) is not only_model


def test_callbacks_get_their_state_back(tmp_path):
    def run(name, resume):
        settings = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "metric_for_best_model": "score"}
        extra = {"compute_metrics": lambda _: {"score": 1}, "callbacks": [transformers.EarlyStoppingCallback(4)]}
        settings["restore_callback_states_from_checkpoint"] = True
        return train(TreeTrainer, llama(0), tmp_path / name, resume, extra=extra, **settings).state.global_step

    assert run("a", None) == run("b", tmp_path / "a/checkpoint-3") == 5


def test_an_unfinished_save_is_passed_over_and_removed(tmp_path):
    whole = weights(train(TreeTrainer, llama(0), tmp_path / "a").model)
    for number, find in enumerate([lambda run: True, get_last_checkpoint]):
        run = shutil.copytree(tmp_path / "a", tmp_path / str(number))
        unfinished = (run / "checkpoint-8").rename(run / "checkpoint-9")
        for file in [*unfinished.glob("*.*"), *(run / "checkpoint-4").glob("*.*")]:
            if file != run / "checkpoint-4/treeckpt.json":
                file.unlink()  # The earlier save was killed just after its commit, and the later one before.
        if number:
            with pytest.warns(treeckpt.CheckpointWarning, match="checkpoint-9 did not finish"):
                trainer = train(TreeTrainer, llama(1), run, find(run))
        else:
            trainer = train(TreeTrainer, llama(1), run, find(run))
        assert_same(weights(trainer.model), whole)
        assert names_in(run) == ["checkpoint-4", "checkpoint-8"]
        assert_same(stored_weights(run), stored_weights(tmp_path / "a"))


def test_a_folder_that_cannot_be_resumed_from_is_named(tmp_path):
    with pytest.raises(ValueError, match="No valid checkpoint"):
        train(TreeTrainer, Plain(0), tmp_path, True)
    train(TreeTrainer, Plain(0), tmp_path)
    (tmp_path / "checkpoint-2").mkdir()
    (tmp_path / "checkpoint-8/treeckpt.json").unlink()
    for resume, words in [
        ("checkpoint-2", "did not finish"),
        ("typo", "not a folder"),
        ("checkpoint-8", "json is missing"),
    ]:
        with pytest.raises(treeckpt.CheckpointError, match=words):
            train(TreeTrainer, Plain(0), tmp_path, tmp_path / resume)
    with pytest.raises(treeckpt.MismatchError, match=r"layers\.0\.weight"):
        train(TreeTrainer, llama(0), tmp_path, tmp_path / "checkpoint-4")


@pytest.mark.parametrize("first", [Trainer, TreeTrainer])
def test_saving_a_step_again_leaves_nothing_of_the_old_one(tmp_path, first):
    train(first, llama(0), tmp_path)
    trainer = train(TreeTrainer, llama(1), tmp_path, max_steps=4, save_total_limit=1, extra={"hub_weights": False})
    assert names_in(tmp_path) == ["checkpoint-4"]
    assert not [name for name in names_in(tmp_path / "checkpoint-4") if name.endswith((".pt", ".pth", ".safetensors"))]
    assert_same(treeckpt.restore(None, tmp_path / "checkpoint-4", at="model"), weights(trainer.model))


@pytest.mark.parametrize(
    ("saved", "resumed", "dtype", "words"),
    [
        ({"save_only_model": True}, {}, torch.float32, "holds no optimizer"),
        ({}, {"per_device_train_batch_size": 2}, torch.float32, "global batch of 4, which is now 2"),
        ({}, {}, torch.float64, "another dtype"),
    ],
)
def test_a_resume_that_cannot_be_exact_says_why(tmp_path, saved, resumed, dtype, words):
    train(TreeTrainer, Plain(0), tmp_path, max_steps=4, **saved)
    with pytest.warns(treeckpt.CheckpointWarning, match=words):
        assert train(TreeTrainer, Plain(0).to(dtype), tmp_path, True, **resumed).state.global_step == 8


def test_the_scaler_comes_back(tmp_path):
    def run(cls, name, resume=None):
        trainer = build(cls, llama(0), tmp_path / name)
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=3)
        trainer.train(resume and tmp_path / resume / "checkpoint-4")
        return trainer.accelerator.scaler.state_dict()

    assert (
        run(Trainer, "stock")
        == run(TreeTrainer, "tree")
        == run(TreeTrainer, "a", "tree")
        == run(TreeTrainer, "b", "stock")
    )


def test_a_failed_save_is_raised_and_deletes_nothing(tmp_path, monkeypatch):
    def fail_at_8(storage, *arguments, prepare_commit=pipeline.prepare_commit):
        if storage.path.endswith("checkpoint-8"):
            raise OSError("the disk is full")
        return prepare_commit(storage, *arguments)

    monkeypatch.setattr(pipeline, "prepare_commit", fail_at_8)
    with pytest.raises(OSError, match="the disk is full"):
        train(TreeTrainer, Plain(0), tmp_path, max_steps=16, save_total_limit=1)
    assert treeckpt.verify(tmp_path / "checkpoint-4").ok
    assert [path.parent.name for path in tmp_path.glob("*/trainer_state.json")] == ["checkpoint-4"]


def test_a_failed_export_is_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer_hub_files, "export", lambda *_, **__: 1 / 0)
    with pytest.warns(treeckpt.CheckpointWarning, match="from_pretrained could not be written"):
        train(TreeTrainer, Plain(0), tmp_path)
    assert treeckpt.verify(tmp_path / "checkpoint-8").ok


def test_each_push_has_the_weights_of_its_step(tmp_path, monkeypatch):
    pushes = []

    def upload_folder(folder_path, commit_message, **_):
        pushes.append((commit_message, (tmp_path / "model.safetensors").read_bytes()))
        return types.SimpleNamespace(done=lambda: True)

    hub = types.SimpleNamespace(
        upload_folder=upload_folder, create_repo=lambda *_, **__: types.SimpleNamespace(repo_id="a/b")
    )
    monkeypatch.setattr(transformers.trainer, "hf_api", lambda: hub)
    train(TreeTrainer, llama(0), tmp_path, push_to_hub=True)
    saved = {step: (tmp_path / f"checkpoint-{step}/model.safetensors").read_bytes() for step in (4, 8)}
    assert_same(pushes, [(f"Training in progress, step {step}", saved[step]) for step in saved])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"save_on_each_node": True}, "save_on_each_node"),
        ({"extra": {"checkpoint_options": treeckpt.Options(local_copies=1)}}, "local_copies"),
        ({"push_to_hub": True, "extra": {"hub_weights": False}}, "hub_weights=False"),
        ({"extra": {"checkpoint_options": {"compression": "zstd"}}}, r"is a treeckpt\.Options"),
    ],
)
def test_what_it_cannot_do_is_refused_when_it_is_built(tmp_path, monkeypatch, settings, words):
    monkeypatch.setattr(Trainer, "init_hf_repo", lambda *_: pytest.fail("It must not reach the Hub."))
    with pytest.raises(treeckpt.CheckpointError, match=words):
        build(TreeTrainer, Plain(0), tmp_path, **settings)


@pytest.mark.parametrize(
    ("question", "words"), [("is_torch_xla_available", "XLA"), ("is_sagemaker_mp_enabled", "SageMaker")]
)
def test_a_platform_that_it_lacks_is_refused_when_it_is_built(tmp_path, monkeypatch, question, words):
    """Neither package is installed, so only the answer that transformers would give is put in."""
    monkeypatch.setattr(trainer_saves, question, lambda: True)
    with pytest.raises(treeckpt.CheckpointError, match=f"TreeTrainer does not support {words}"):
        build(TreeTrainer, Plain(0), tmp_path)


def test_a_url_is_refused_before_trainer_makes_a_folder_of_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(treeckpt.CheckpointError, match="a URL as output_dir"):
        build(TreeTrainer, Plain(0), f"file://{tmp_path}/run")
    assert names_in(tmp_path) == []


def test_a_model_that_cannot_be_exported_is_refused_before_the_first_step_with_the_way_out(tmp_path):
    model = llama(0)
    model.config.quantization_config = {"quant_method": "own"}
    trainer = build(TreeTrainer, model, tmp_path)
    with pytest.raises(treeckpt.UnsupportedLeafError, match="pass hub_weights=False"):
        trainer.train()
    assert trainer.state.global_step == 0
    assert train(TreeTrainer, model, tmp_path, extra={"hub_weights": False}).state.global_step == 8


@pytest.mark.parametrize(("event", "steps"), [("init_end", 0), ("optimizer_step", 1)])
def test_state_that_cannot_be_saved_ends_the_run_at_its_start(tmp_path, event, steps):
    model = Plain(0)
    optimizer = torch.optim.SGD(model.parameters())
    callback = On(**{event: lambda _: optimizer.state[model.layers[0].weight].update(projector=threading.Lock())})
    trainer = build(TreeTrainer, model, tmp_path, extra={"optimizers": (optimizer, None), "callbacks": [callback]})
    with pytest.raises(treeckpt.UnsupportedLeafError, match="projector"):
        trainer.train()
    assert trainer.state.global_step == steps


def test_the_mixin_serves_other_trainers_and_names_the_overrides_that_it_skips(tmp_path):
    class Mine(TreeTrainerMixin, transformers.Seq2SeqTrainer):
        pass

    args = transformers.Seq2SeqTrainingArguments(tmp_path, max_steps=1, use_cpu=True)
    options = treeckpt.Options(compression="zstd")
    Mine(llama(0), args, None, [{"input_ids": IDS[0], "labels": IDS[0]}], checkpoint_options=options).train()
    assert b"zstd" in next(tmp_path.glob("checkpoint-1/*/*/zarr.json")).read_bytes()

    class WithAverage(TreeTrainer):
        def _save_optimizer_and_scheduler(self, output_dir):
            torch.save(self.average, f"{output_dir}/average.pt")

    with pytest.warns(treeckpt.CheckpointWarning, match=r"WithAverage\._save_optimizer_and_scheduler"):
        build(WithAverage, Plain(0), tmp_path)
    with pytest.raises(treeckpt.CheckpointError, match="must come before"):
        type("Backwards", (Trainer, TreeTrainerMixin), {})


def test_the_examples_of_the_manual_run(tmp_path):
    run_page("docs/trainer.md", tmp_path)
