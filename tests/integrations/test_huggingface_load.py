"""`huggingface.load` in one process, against `from_pretrained`."""

import json
import subprocess
import sys

import accelerate
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import LlamaForCausalLM, LlamaForSequenceClassification, MixtralForCausalLM
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightConverter

import treeckpt
from tests.helpers import bytes_read
from tests.integrations import architectures
from tests.integrations.hub_models import (
    TINY,
    assert_same_folder,
    assert_same_model,
    assert_same_tensors,
    llama,
    logits,
    mixtral,
    on_meta,
    randomised,
    stored,
    tensors,
    ties,
)
from treeckpt.integrations.huggingface import export, load
from treeckpt.integrations.huggingface.lazy_tensor import NeedsValuesError, traced

SAMPLE = [
    "GPT2LMHeadModel",
    "GPTNeoXForCausalLM",
    "DeepseekV3ForCausalLM",
    "Gemma3ForConditionalGeneration",
    "MambaForCausalLM",
    "Qwen3MoeForCausalLM",
    "BertForPreTraining",
    "NomicBertModel",
    "T5ForConditionalGeneration",
    "MarianMTModel",
    "Wav2Vec2ForCTC",
    "WhisperForConditionalGeneration",
    "ViTForImageClassification",
    "LlavaForConditionalGeneration",
    "Qwen3VLMoeForConditionalGeneration",
]


@pytest.mark.parametrize("name", SAMPLE)
def test_an_architecture_loads_and_exports_as_in_transformers(tmp_path, name):
    architectures.check(name, tmp_path)


@pytest.mark.parametrize(
    ("kind", "name", "arguments"),
    [
        ("GPT2LMHeadModel", "distilbert/distilgpt2", {}),  # A tie, and old attention masks to ignore.
        ("BertModel", "google-bert/bert-base-uncased", {"allow_extra": ["cls.*"]}),  # A prefix, gamma and beta.
        ("WhisperForConditionalGeneration", "openai/whisper-tiny", {}),  # Languages in the generation config.
    ],
)
def test_a_model_of_the_hub_loads_and_exports_as_in_transformers(tmp_path, kind, name, arguments):
    kind = getattr(transformers, kind)
    model, expected = load(on_meta(kind, name), name, **arguments), kind.from_pretrained(name)
    assert_same_model(model, expected)
    assert model.name_or_path == name
    export(model, tmp_path / "ours")
    expected.save_pretrained(tmp_path / "theirs")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")


def edit_weights(folder, edit):
    weights = load_file(folder / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def test_a_model_that_has_values_keeps_its_parameters(tmp_path):
    mixtral().save_pretrained(tmp_path, max_shard_size=40_000)
    model = mixtral(1).train()
    parameters = list(model.parameters())
    parameters[0].requires_grad_(False)
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert load(model, tmp_path) is model
    assert torch.equal(torch.get_rng_state(), state)
    assert_same_model(model, MixtralForCausalLM.from_pretrained(tmp_path))
    assert all(ours is theirs for ours, theirs in zip(model.parameters(), parameters, strict=True))
    assert [parameter.requires_grad for parameter in parameters[:2]] == [False, True]
    model(input_ids=torch.ones(1, 4, dtype=torch.long)).logits.sum().backward()
    model.init_weights()
    assert_same_model(model, MixtralForCausalLM.from_pretrained(tmp_path))


def test_values_are_cast_to_the_dtype_of_the_model(tmp_path):
    mixtral().save_pretrained(tmp_path)
    model = load(on_meta(MixtralForCausalLM, tmp_path, dtype=torch.bfloat16), tmp_path)
    assert_same_model(model, MixtralForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16))
    with pytest.raises(treeckpt.MismatchError, match="saved float32, template bfloat16"):
        load(model, tmp_path, cast=False)


def test_modules_that_transformers_keeps_in_float32_stay_so(tmp_path):
    architectures.tiny_model("T5ForConditionalGeneration").save_pretrained(tmp_path / "t5")
    kind = transformers.T5ForConditionalGeneration
    model = load(on_meta(kind, tmp_path / "t5", dtype=torch.float16), tmp_path / "t5")
    expected = kind.from_pretrained(tmp_path / "t5", dtype=torch.float16)
    assert {parameter.dtype for parameter in expected.parameters()} == {torch.float16, torch.float32}
    assert_same_model(model, expected)
    export(tmp_path / "t5", tmp_path / "half", dtype=torch.float16)
    expected.save_pretrained(tmp_path / "theirs")
    assert_same_tensors(stored(tmp_path / "half"), stored(tmp_path / "theirs"))


def test_a_new_head_is_initialised_only_if_it_is_allowed(tmp_path):
    llama().save_pretrained(tmp_path)
    model = on_meta(LlamaForSequenceClassification, tmp_path)
    with pytest.raises(treeckpt.MismatchError, match=r"(?s)missing +score.*extra +lm_head.*allow_missing= initialises"):
        load(model, tmp_path)
    assert all(tensor.is_meta for tensor in tensors(model).values())
    torch.manual_seed(5)
    load(model, tmp_path, allow_missing="score", allow_extra="lm_head")
    torch.manual_seed(5)
    assert_same_model(model, LlamaForSequenceClassification.from_pretrained(tmp_path))


def test_a_parameter_that_the_model_does_not_initialise_is_named(tmp_path):
    llama().save_pretrained(tmp_path)
    for device, value in (("meta", 0), ("cpu", 1)):
        model = on_meta(LlamaForCausalLM, tmp_path)
        model.gate = torch.nn.Parameter(torch.ones(2, device=device))
        with pytest.warns(treeckpt.CheckpointWarning, match="lacks gate, and the model's own initialisation passes"):
            assert load(model, tmp_path, allow_missing="gate").gate.tolist() == [value, value]


def test_kept_tensors_stay_as_they_are(tmp_path):
    llama().save_pretrained(tmp_path)
    model = load(llama(1, vocab_size=70), tmp_path, keep=["lm_head", "*.embed_tokens"])
    kept = {name: tensor for name, tensor in tensors(llama(1, vocab_size=70)).items() if 70 in tensor.shape}
    assert_same_tensors(tensors(model), tensors(llama()) | kept)
    with pytest.warns(treeckpt.CheckpointWarning, match="match no path.*nowhere"):
        load(llama(1), tmp_path, keep="nowhere")


@pytest.mark.parametrize("names", [["lm_head.weight"], ["lm_head.weight", "model.embed_tokens.weight"]])
def test_any_name_fills_a_tie(tmp_path, names):
    llama(tie_word_embeddings=True).save_pretrained(tmp_path)

    def rename(weights):
        value = weights.pop("model.embed_tokens.weight")
        weights |= {name: value.clone() for name in names}

    edit_weights(tmp_path, rename)
    model = load(on_meta(LlamaForCausalLM, tmp_path).to_empty(device="cpu"), tmp_path)
    assert ties(model) == [["model.embed_tokens.weight", "lm_head.weight"]]
    assert_same_model(model, LlamaForCausalLM.from_pretrained(tmp_path))


def test_two_values_for_a_tie_untie_it(tmp_path):
    llama(tie_word_embeddings=True).save_pretrained(tmp_path / "hub")
    edit_weights(tmp_path / "hub", lambda weights: weights.update({"lm_head.weight": torch.ones(64, 32)}))
    with pytest.warns(treeckpt.CheckpointWarning, match="so they are not tied"):
        model = load(on_meta(LlamaForCausalLM, tmp_path / "hub"), tmp_path / "hub")
    assert_same_model(model, LlamaForCausalLM.from_pretrained(tmp_path / "hub"))
    export(tmp_path / "hub", tmp_path / "again")
    assert_same_tensors(stored(tmp_path / "again"), stored(tmp_path / "hub"))


def test_a_mismatch_changes_nothing(tmp_path):
    llama(tie_word_embeddings=True).save_pretrained(tmp_path)
    edit_weights(tmp_path, lambda weights: weights.update({"lm_head.weight": torch.ones(64, 32), "odd": torch.ones(1)}))
    model = llama(1, tie_word_embeddings=True).train()
    model.model.rotary_emb.inv_freq.zero_()
    before = {name: tensor.clone() for name, tensor in tensors(model).items()}
    with pytest.raises(treeckpt.MismatchError, match=r"Nothing was changed.\s+extra +odd"):
        load(model, tmp_path)
    assert_same_tensors(tensors(model), before)
    assert len(ties(model)) == len(model.all_tied_weights_keys) == 1 and model.training


@pytest.mark.parametrize(("lost", "message"), [(".w1.", "cannot make .*gate_up_proj"), (".w2.", r"saved \(10, ")])
def test_a_lost_expert_is_a_mismatch(tmp_path, lost, message):
    mixtral().save_pretrained(tmp_path)
    edit_weights(tmp_path, lambda weights: weights.pop(f"model.layers.1.block_sparse_moe.experts.3{lost}weight"))
    with pytest.raises(treeckpt.MismatchError, match=message):
        load(mixtral(1), tmp_path)


def test_a_tensor_under_two_names_is_a_mismatch(tmp_path):
    llama().save_pretrained(tmp_path)
    edit_weights(tmp_path, lambda weights: weights.update({"norm.weight": torch.ones(32)}))
    with pytest.raises(treeckpt.MismatchError, match=r"extra +norm.weight"):
        load(llama(1), tmp_path)


def test_quantized_sources_are_refused_by_name(tmp_path):
    llama().save_pretrained(tmp_path)
    name = "model.layers.0.mlp.up_proj.weight"
    edit_weights(tmp_path, lambda weights: weights.update({name: weights[name].to(torch.float8_e4m3fn)}))
    with pytest.raises(treeckpt.UnsupportedLeafError, match=f"float8_e4m3fn values for {name}, so it is quantized"):
        load(llama(), tmp_path, allow_extra=True)
    settings = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": {"quant_method": "gptq"}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    for call in (lambda: load(llama(), tmp_path), lambda: export(tmp_path, tmp_path / "out")):
        with pytest.raises(treeckpt.UnsupportedLeafError, match="quantized with 'gptq'"):
            call()


def test_subfolders_variants_and_files_pick_the_weights(tmp_path):
    llama(0).save_pretrained(tmp_path / "text")
    llama(1).save_pretrained(tmp_path / "text", variant="ema", max_shard_size=40_000)
    llama(2).save_pretrained(tmp_path / "text", variant="one")
    (tmp_path / "old").mkdir()
    torch.save(llama(3).state_dict(), tmp_path / "old/pytorch_model.bin")
    for seed, source, arguments in [
        (0, tmp_path, {"subfolder": "text"}),
        (1, tmp_path, {"subfolder": "text", "variant": "ema"}),
        (2, str(tmp_path / "text"), {"variant": "one"}),
        (2, tmp_path / "text/model.one.safetensors", {}),
        (3, tmp_path / "old", {}),
        (0, treeckpt.open(tmp_path / "text"), {}),
    ]:
        assert_same_tensors(tensors(load(llama(9), source, **arguments)), tensors(llama(seed)))
    with pytest.raises(treeckpt.CheckpointNotFoundError, match="no variant 'fp16'"):
        load(llama(), tmp_path / "text", variant="fp16")
    (tmp_path / "text/config.json").write_text('{"transformers_weights": "model.one.safetensors"}')
    assert_same_tensors(tensors(load(llama(9), tmp_path / "text")), tensors(llama(2)))
    (tmp_path / "text/config.json").write_text('{"transformers_weights": "../old/pytorch_model.bin"}')
    with pytest.raises(treeckpt.CorruptCheckpointError, match="outside its folder"):
        load(llama(), tmp_path / "text")


def test_native_checkpoints_and_trees_load_too(tmp_path):
    model = mixtral()
    model.save_pretrained(tmp_path / "hub")
    treeckpt.save({"model": model, "rng": treeckpt.RNG(), "step": 3}, tmp_path / "run")
    treeckpt.save(treeckpt.open(tmp_path / "hub").tree, tmp_path / "converted")
    halved = treeckpt.pytree.map(lambda leaf: leaf / 2 * 2, treeckpt.open(tmp_path / "hub"))
    for source in (tmp_path / "run", tmp_path / "converted", model, model.state_dict(), halved):
        assert_same_tensors(tensors(load(on_meta(MixtralForCausalLM, tmp_path / "hub"), source)), tensors(model))
    base = load(
        on_meta(transformers.MixtralModel, tmp_path / "hub"), tmp_path / "run", at="model", allow_extra="lm_head"
    )
    assert_same_tensors(tensors(base), tensors(model.model))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda path: load(torch.nn.Linear(1, 1), path), "Linear is not a transformers or PEFT model"),
        (lambda path: load(torch.nn.Sequential(llama()), path), "Pass its submodule 0"),
        (lambda path: load(path, llama()), "not a PosixPath"),
        (lambda path: load(llama(), path, strict=False), "strict is not one of them"),
        (lambda path: load(llama(), path, revision="main"), "revision is for a repository id"),
        (lambda path: load(llama(), {}, variant="fp16"), "for a repository id or a path"),
    ],
)
def test_wrong_arguments_are_named(tmp_path, call, message):
    with pytest.raises(ValueError, match=message):
        call(tmp_path)


def test_an_offloaded_model_is_refused(tmp_path):
    llama().save_pretrained(tmp_path)
    with pytest.raises(treeckpt.UnsupportedLeafError, match="Accelerate has offloaded"):
        load(accelerate.cpu_offload(llama(1), torch.device("cpu")), tmp_path)


def test_a_generation_config_gets_the_class_that_the_model_names(tmp_path):
    class Settings(transformers.GenerationConfig):
        pass

    saved, model = llama(), llama(1)
    saved.generation_config.max_new_tokens = 7
    saved.save_pretrained(tmp_path)
    model.generation_config_class = Settings
    config = load(model, tmp_path).generation_config
    assert (type(config), config.max_new_tokens) == (Settings, 7)


def test_a_damaged_config_is_named(tmp_path):
    llama().save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"do_sample": tr')
    with pytest.raises(treeckpt.CorruptCheckpointError, match=r"generation_config.json is not valid JSON"):
        load(llama(), tmp_path)


class Scale(ConversionOps):
    """A conversion that does arithmetic, and writes in place."""

    calls = 0

    def __init__(self, factor):
        self.factor = factor

    def convert(self, input_dict, source_patterns, target_patterns, **_):
        (tensor,) = next(iter(input_dict.values()))
        result = torch.empty(tensor.shape, device=tensor.device)
        result[:] = tensor.flip(0) * self.factor
        Scale.calls += not tensor.is_meta
        return {target_patterns[0]: result}

    @property
    def reverse_op(self):
        return Scale(1 / self.factor)


class ScaledLlama(LlamaForCausalLM):
    pass


def test_any_other_conversion_runs_on_whole_tensors(tmp_path):
    converter = WeightConverter("mlp.scaled.weight", "mlp.up_proj.weight", [Scale(4.0)])
    register_checkpoint_conversion_mapping("ScaledLlama", [converter], overwrite=True)
    model = randomised(ScaledLlama(transformers.LlamaConfig(**TINY)))
    model.save_pretrained(tmp_path / "theirs")
    assert "model.layers.1.mlp.scaled.weight" in stored(tmp_path / "theirs")
    export(model, tmp_path / "ours", options=treeckpt.Options(max_inflight_bytes=512))
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
    Scale.calls = 0
    loaded = load(on_meta(ScaledLlama, tmp_path / "theirs"), tmp_path / "theirs")
    assert Scale.calls == 2 and torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.stack([x, x.transpose(0, 0)], -1),
        lambda x: torch.cat([x, x.half()], -2),
        lambda x: x.chunk(4, 1)[-1],
        lambda x: x.split([1, 3], -1)[1].contiguous(),
        lambda x: x.unbind(1)[4].unsqueeze(1),
        lambda x: x[-1, 1:-2, :99][None].squeeze(0),
        lambda x: x.view(2, 2, 3, 4).transpose(1, -2).reshape(12, 4),
        lambda x: x.permute(2, 0, -2).flatten(1).to(torch.bfloat16).clone(),
        lambda x: x[:, 4:2],
    ],
)
def test_code_that_moves_elements_gives_lazy_arrays(function):
    x = torch.randn(2, 6, 4)
    array = treeckpt.lazy(x.shape, x.dtype, lambda index: x[index])
    result = traced(lambda given: {"y": function(given["x"])}, {"x": array})["y"]
    assert_same_tensors({"y": result.read()}, {"y": function(x)})


@pytest.mark.parametrize(
    "function", [lambda x: x * 2, lambda x: x[::2], lambda x: x.view(torch.int32), lambda x: x.zero_(), torch.ones_like]
)
def test_other_code_is_not_mistaken_for_a_move(function):
    with pytest.raises(NeedsValuesError):
        traced(lambda given: {"y": function(given["x"])}, {"x": treeckpt.lazy((4,), torch.float32, torch.ones)})


def test_a_part_of_fused_experts_reads_only_that_part(tmp_path):
    config = transformers.MixtralConfig(**TINY | {"intermediate_size": 4096, "num_hidden_layers": 1})
    MixtralForCausalLM(config).save_pretrained(tmp_path)
    model = on_meta(MixtralForCausalLM, tmp_path)
    experts = model.model.layers[0].mlp.experts
    for name, whole in list(experts.named_parameters()):
        setattr(experts, name, torch.nn.Parameter(torch.empty(1, *whole.shape[1:])))
        treeckpt.mark_sharded(getattr(experts, name), whole.shape, (5, 0, 0))
    before = bytes_read()
    load(model, tmp_path)
    assert bytes_read() - before < (tmp_path / "model.safetensors").stat().st_size / 4
    expected = MixtralForCausalLM.from_pretrained(tmp_path).model.layers[0].mlp.experts
    assert torch.equal(experts.gate_up_proj[0], expected.gate_up_proj[5])


IMPORTS = """
import sys
import treeckpt, treeckpt.api.restore
assert not {"transformers", "peft", "accelerate", "huggingface_hub"} & set(sys.modules)
sys.modules["transformers"] = None
import treeckpt.integrations.huggingface
"""


def test_treeckpt_imports_none_of_the_packages_and_names_the_extra():
    result = subprocess.run([sys.executable, "-c", IMPORTS], capture_output=True, text=True)
    assert result.stderr.endswith(
        "needs the package transformers. Install it with: pip install 'treeckpt[huggingface]'\n"
    )
