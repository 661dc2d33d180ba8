"""`huggingface.export` in one process, against `save_pretrained`."""

import json
import os

import pytest
import torch
import transformers
from transformers import LlamaForCausalLM, MixtralForCausalLM

import treeckpt
from tests.integrations.hub_models import assert_same_folder, assert_same_tensors, llama, mixtral, stored, tensors
from treeckpt.formats.exports import publish
from treeckpt.integrations.huggingface import export


def test_shards_and_their_index_load_in_transformers(tmp_path):
    model = mixtral()
    export({"model": torch.nn.DataParallel(model), "loader": object()}, tmp_path, at="model", max_shard_bytes=100_000)
    assert model.config.architectures is None and model.training
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 3
    assert index["metadata"] == {"total_parameters": model.num_parameters(), "total_size": 4 * model.num_parameters()}
    assert_same_tensors(tensors(MixtralForCausalLM.from_pretrained(tmp_path)), tensors(model))


def test_a_dtype_converts_the_weights_and_the_config(tmp_path):
    model = mixtral()
    export({"model": model, "step": 1}, tmp_path / "ours", dtype=torch.bfloat16)
    assert model.dtype == torch.float32
    model.to(torch.bfloat16).save_pretrained(tmp_path / "theirs")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")


def test_a_checkpoint_needs_only_a_config(tmp_path):
    model = llama(tie_word_embeddings=True).to(torch.bfloat16)
    model.save_pretrained(tmp_path / "theirs")
    treeckpt.save({"net": model, "ema": llama(1), "step": 1}, tmp_path / "run")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "theirs", dtype=torch.float32)
    for number, given in enumerate([config, tmp_path / "theirs", tmp_path / "theirs/config.json", model]):
        export(tmp_path / "run", tmp_path / str(number), at="net", config=given)
        assert_same_folder(tmp_path / str(number), tmp_path / "theirs")
    export(model.state_dict(), tmp_path / "state", config=config)
    assert_same_folder(tmp_path / "state", tmp_path / "theirs")
    assert config.dtype == torch.float32


def test_the_generation_config_of_the_given_folder_comes_before_that_of_the_source(tmp_path):
    model = llama()
    for name, tokens in (("source", 5), ("given", 7)):
        model.generation_config.max_new_tokens = tokens
        model.save_pretrained(tmp_path / name)
    model.config.save_pretrained(tmp_path / "bare")
    for name, tokens in (("given", 7), ("bare", 5)):
        export(tmp_path / "source", tmp_path / "out", config=tmp_path / name, overwrite=True)
        assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").max_new_tokens == tokens


def test_a_checkpoint_can_get_the_files_beside_it(tmp_path):
    model = mixtral()
    treeckpt.save({"model": model}, tmp_path)
    with pytest.raises(treeckpt.CheckpointExistsError, match="holds a treeckpt checkpoint"):
        export(model, tmp_path)
    export(tmp_path, tmp_path, config=model)
    assert treeckpt.verify(tmp_path).ok
    assert_same_tensors(tensors(MixtralForCausalLM.from_pretrained(tmp_path)), tensors(model))


def test_a_checkpoint_that_does_not_fit_its_config_is_refused(tmp_path):
    treeckpt.save({"model": llama()}, tmp_path / "run")
    for config, message in [
        (None, "has no config.json. Pass config="),
        (llama().config, "architectures is None"),
        (llama(num_hidden_layers=1), "has tensors that a LlamaForCausalLM of this config lacks: model.layers.1"),
        (llama(num_hidden_layers=3), "model.layers.2.input_layernorm.weight is missing"),
        (llama(vocab_size=70), r"embed_tokens.weight has the shape \(64, 32\) and not \(70, 32\)"),
        (3, "not a int"),
    ]:
        with pytest.raises(ValueError, match=message):
            export(tmp_path / "run", tmp_path / "out", config=config)
    assert os.listdir(tmp_path) == ["run"]


def test_a_tokenizer_is_written_with_all_its_files(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.chat_template = {"default": "a", "tools": "b"}  # Further templates get a folder.
    (tmp_path / "out").mkdir()
    export(llama(), tmp_path / "out", tokenizer=tokenizer)
    again = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert again("Hello there") == tokenizer("Hello there") and again.chat_template == tokenizer.chat_template


@pytest.mark.parametrize("can_exchange", [True, False])
def test_weights_are_never_seen_with_the_config_of_another_export(tmp_path, monkeypatch, can_exchange):
    models = {64: llama(0), 70: llama(1, vocab_size=70)}
    folder, seen = tmp_path / "out", []
    export(models[64], folder, max_shard_bytes=40_000)
    (folder / "notes.txt").write_text("mine")
    if not can_exchange:
        (folder / "logs").mkdir()
    with pytest.raises(treeckpt.CheckpointExistsError, match="overwrite=True"):
        export(models[70], folder)

    def look(path):
        if list(folder.glob("model.safetensors*")):
            model = LlamaForCausalLM.from_pretrained(folder)
            assert_same_tensors(tensors(model), tensors(models[model.config.vocab_size]))
            seen.append(model.config.vocab_size)

    monkeypatch.setattr(publish, "fsync", look)
    export(models[70], folder, overwrite=True)
    assert (seen[0], seen[-1]) == (64, 70)
    assert [path.name for path in folder.glob("model*")] == ["model.safetensors"]
    assert (folder / "notes.txt").read_text() == "mine"


def test_a_failed_export_leaves_the_old_one(tmp_path):
    export(llama(), tmp_path)

    def fail(index):
        raise OSError("the disk is gone")

    state = llama(1, vocab_size=70).state_dict() | {"model.norm.weight": treeckpt.lazy((32,), torch.float32, fail)}
    with pytest.raises(OSError, match="the disk is gone"):
        export(state, tmp_path, config=llama(vocab_size=70), overwrite=True)
    assert_same_tensors(tensors(LlamaForCausalLM.from_pretrained(tmp_path)), tensors(llama()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": torch.int8}, "dtype is torch.bfloat16"),
        ({"max_shard_bytes": "5GB"}, "a whole number"),
        ({"merge_adapters": True}, "has no PEFT adapter"),
        ({"tokenizer": "gpt2"}, "not a str"),
        ({"config": "folder"}, "config is for a checkpoint"),
    ],
)
def test_wrong_arguments_are_named(tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        export(llama(), tmp_path, **arguments)
    assert not stored(tmp_path)


def test_a_meta_model_has_nothing_to_export(tmp_path):
    with pytest.raises(treeckpt.UnsupportedLeafError, match="no values to export"):
        export(llama().to("meta"), tmp_path)
