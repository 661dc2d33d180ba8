"""`huggingface.load` and `export` with PEFT, against its own saving, loading and merging."""

import dataclasses
from copy import deepcopy

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import LlamaForCausalLM, MixtralForCausalLM

import treeckpt
from tests.integrations.hub_models import (
    IDS,
    assert_same_folder,
    assert_same_tensors,
    llama,
    logits,
    mixtral,
    on_meta,
    stored,
    tensors,
)
from treeckpt.integrations.huggingface import export, load

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
ATTENTION = {"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
PROMPT = {"num_virtual_tokens": 3, "task_type": "CAUSAL_LM"}
WEIGHTS = {
    "lora": peft.LoraConfig(r=2, lora_alpha=5, modules_to_save=["lm_head"], **ATTENTION),
    "lora without a task": peft.LoraConfig(r=2, target_modules=["embed_tokens", "up_proj"], use_rslora=True),
    "dora": peft.LoraConfig(r=2, use_dora=True, **ATTENTION),
    "tokens": peft.LoraConfig(r=2, trainable_token_indices=[3, 5], **ATTENTION),
    "experts": peft.LoraConfig(r=2, target_parameters=["experts.gate_up_proj", "experts.down_proj"], **ATTENTION),
    "ia3": peft.IA3Config(feedforward_modules=[], **ATTENTION),
    "lokr": peft.LoKrConfig(r=2, **ATTENTION),
    "vera": peft.VeraConfig(r=2, **ATTENTION),
}
CONFIGS = WEIGHTS | {"prompt": peft.PromptTuningConfig(**PROMPT), "prefix": peft.PrefixTuningConfig(**PROMPT)}


def trained(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.detach().copy_(torch.randn(parameter.shape, generator=generator) / 4)
    return model


def adapted(folder, name="lora", seed=1):
    """A trained PEFT model, whose base is in `folder`."""
    base = mixtral() if name == "experts" else llama()
    base.save_pretrained(folder)
    return trained(peft.get_peft_model(type(base).from_pretrained(folder), deepcopy(CONFIGS[name])), seed)


def adapted_on_meta(folder, name="lora"):
    base = on_meta(MixtralForCausalLM if name == "experts" else LlamaForCausalLM, folder)
    return peft.get_peft_model(base, deepcopy(CONFIGS[name]))


@pytest.mark.parametrize("name", CONFIGS)
def test_an_adapter_is_exported_and_loaded_as_by_peft(tmp_path, name):
    model = adapted(tmp_path / "base", name)
    export(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
    other = load(adapted(tmp_path / "base", name, seed=2), tmp_path / "theirs")
    assert_same_tensors(tensors(other), tensors(model))

    treeckpt.save({"model": model}, tmp_path / "run")
    export(tmp_path / "run", tmp_path / "from checkpoint", config=tmp_path / "theirs")
    assert_same_folder(tmp_path / "from checkpoint", tmp_path / "theirs")


@pytest.mark.parametrize("name", WEIGHTS)
def test_merging_equals_that_of_peft_and_leaves_the_model_alone(tmp_path, name):
    model = adapted(tmp_path / "base", name)
    before = deepcopy(tensors(model))
    export(model, tmp_path / "ours", merge_adapters=True)
    assert_same_tensors(tensors(model), before)
    model.save_pretrained(tmp_path / "adapter")
    export(tmp_path / "adapter", tmp_path / "from files", merge_adapters=True)
    model.merge_and_unload().save_pretrained(tmp_path / "theirs")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
    assert_same_folder(tmp_path / "from files", tmp_path / "theirs")


def test_a_trainable_part_is_exported_merged_and_loaded(tmp_path):
    model = adapted(tmp_path / "base")
    treeckpt.save({"model": treeckpt.trainable(model), "step": 1}, tmp_path / "run")
    assert_same_tensors(tensors(load(adapted(tmp_path / "base", seed=2), tmp_path / "run")), tensors(model))
    export(tmp_path / "run", tmp_path / "adapter", config=model.peft_config["default"])
    export(tmp_path / "run", tmp_path / "merged", config=model.peft_config["default"], merge_adapters=True)
    model.save_pretrained(tmp_path / "their adapter")
    assert_same_folder(tmp_path / "adapter", tmp_path / "their adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "their merged")
    assert_same_folder(tmp_path / "merged", tmp_path / "their merged")


def test_a_classifier_keeps_its_number_of_labels(tmp_path):
    llama(pad_token_id=0).save_pretrained(tmp_path / "base")
    kind, config = transformers.LlamaForSequenceClassification, peft.LoraConfig(r=2, task_type="SEQ_CLS")
    with torch.device("meta"):
        model = peft.get_peft_model(on_meta(kind, tmp_path / "base", num_labels=5), config)
    trained(load(model, tmp_path / "base", allow_missing="score", allow_extra="lm_head"), 1)
    export(model, tmp_path / "adapter")
    export(tmp_path / "adapter", tmp_path / "merged", merge_adapters=True)
    torch.testing.assert_close(logits(kind.from_pretrained(tmp_path / "merged")), logits(model))


@pytest.mark.parametrize("settings", [{"modules_to_save": ["lm_head"]}, {"target_modules": ["lm_head"]}])
def test_merging_unties_a_head_that_was_trained_alone(tmp_path, settings):
    model = trained(peft.get_peft_model(llama(tie_word_embeddings=True), peft.LoraConfig(r=2, **settings)), 1)
    export(model, tmp_path, merge_adapters=True)
    again = LlamaForCausalLM.from_pretrained(tmp_path)
    assert model.config.tie_word_embeddings and not again.config.tie_word_embeddings
    torch.testing.assert_close(logits(again), logits(model))


@pytest.mark.parametrize("name", ["lora", "experts", "prompt"])
@pytest.mark.parametrize("order", [("base", "adapter"), ("adapter", "base")])
@pytest.mark.filterwarnings("ignore:These tensors of an adapter are still on the meta device.*prompt_encoder")
def test_a_meta_model_takes_its_base_and_its_adapter_in_any_order(tmp_path, name, order):
    expected = adapted(tmp_path / "base", name)
    expected.save_pretrained(tmp_path / "adapter")
    model = adapted_on_meta(tmp_path / "base", name)
    for source in order:
        load(model, tmp_path / source)
    assert_same_tensors(tensors(model), tensors(expected))
    assert torch.equal(logits(model), logits(expected))


@pytest.mark.parametrize("name", ["lora", "lora without a task", "experts"])
def test_a_meta_adapter_starts_as_a_new_one(tmp_path, name):
    base = adapted(tmp_path, name).unload().from_pretrained(tmp_path)
    model = load(adapted_on_meta(tmp_path, name), tmp_path)
    assert torch.equal(logits(model), logits(base))
    model(input_ids=IDS, labels=IDS).loss.backward()
    assert any(parameter.grad.any() for name, parameter in model.named_parameters() if "lora_B" in name)


def test_a_meta_adapter_that_cannot_be_initialised_is_named(tmp_path):
    llama().save_pretrained(tmp_path)
    with pytest.warns(treeckpt.CheckpointWarning, match="still on the meta device.*ia3_l"):
        load(adapted_on_meta(tmp_path, "ia3"), tmp_path)


def test_a_base_leaves_the_adapter_alone(tmp_path):
    expected = adapted(tmp_path)
    model = trained(peft.get_peft_model(llama(7), deepcopy(CONFIGS["lora"])), 1)
    assert_same_tensors(tensors(load(model, tmp_path)), tensors(expected))


def test_several_adapters_get_folders_and_are_loaded_by_name(tmp_path):
    def build(seed):
        model = adapted(tmp_path / "base", seed=seed)
        model.add_adapter("second", peft.LoraConfig(r=3, init_lora_weights=False, **ATTENTION))
        return model

    model, other = build(1), build(2)
    export(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
    first = {name: tensor.clone() for name, tensor in tensors(other).items() if ".default." in name}
    load(other, tmp_path / "ours", subfolder="second", adapter_name="second")
    assert_same_tensors(tensors(other), tensors(model) | first)
    with pytest.raises(ValueError, match=r"no adapter 'third'.*default, second"):
        load(other, tmp_path / "ours", adapter_name="third")


def test_an_adapter_that_transformers_added_is_exported_and_loaded(tmp_path):
    def build(seed):
        model = llama()
        model.add_adapter(peft.LoraConfig(r=2, **ATTENTION))
        return trained(model, seed)

    export(build(1), tmp_path / "ours")
    build(1).save_pretrained(tmp_path / "theirs")
    assert_same_tensors(stored(tmp_path / "ours"), stored(tmp_path / "theirs"))
    assert_same_tensors(tensors(load(build(2), tmp_path / "theirs")), tensors(build(1)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora_alpha": 6}, "lora_alpha is 5 there and 6 here"),
        ({"alpha_pattern": {"q_proj": 1}}, "alpha_pattern"),
        ({"r": 3}, r"saved \(2, 32\), template \(3, 32\)"),
        ({"target_modules": ["q_proj"]}, "extra .*v_proj"),
        ({"target_modules": ["q_proj", "v_proj", "o_proj"]}, "missing .*o_proj"),
        ({"modules_to_save": ["lm_head", "norm"]}, "lacks .*norm.weight"),
    ],
)
def test_an_adapter_of_other_settings_is_a_mismatch(tmp_path, changes, message):
    adapted(tmp_path / "base").save_pretrained(tmp_path / "adapter")
    settings = {"r": 2, "lora_alpha": 5, "modules_to_save": ["lm_head"]} | ATTENTION | changes
    with pytest.raises(treeckpt.MismatchError, match=message):
        load(peft.get_peft_model(llama(), peft.LoraConfig(**settings)), tmp_path / "adapter")


def test_what_would_give_a_wrong_model_is_refused(tmp_path):
    model = adapted(tmp_path / "base")
    export(model, tmp_path / "adapter")
    with pytest.raises(treeckpt.MismatchError, match="holds a PEFT adapter, and the model has none"):
        load(llama(), tmp_path / "adapter")
    with pytest.raises(treeckpt.CheckpointExistsError, match="holds an adapter"):
        export(model, tmp_path / "adapter", merge_adapters=True, overwrite=True)
    with pytest.raises(treeckpt.UnsupportedLeafError, match="no weights to merge"):
        export(adapted(tmp_path / "base", "prompt"), tmp_path / "out", merge_adapters=True)
    pissa = peft.get_peft_model(llama(), peft.LoraConfig(r=2, init_lora_weights="pissa", **ATTENTION))
    with pytest.raises(treeckpt.MismatchError, match="'pissa', which changes the base"):
        load(pissa, tmp_path / "base")
    pissa.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    export(pissa, tmp_path / "pissa")
    with pytest.raises(treeckpt.MismatchError, match="'pissa', which changes the base"):
        export(tmp_path / "pissa", tmp_path / "out", merge_adapters=True)
    model.merge_adapter()
    with pytest.raises(treeckpt.MismatchError, match="unmerge_adapter"):
        load(model, tmp_path / "base")


def test_an_older_adapter_for_each_expert_is_fused_as_by_peft(tmp_path):
    mixtral().save_pretrained(tmp_path / "base")
    peft.LoraConfig(r=2, target_modules=["w1", "w2", "w3"], task_type="CAUSAL_LM").save_pretrained(tmp_path / "adapter")
    factors = {}
    for name, weight in stored(tmp_path / "base").items():
        if ".experts." in name:
            start = f"base_model.model.{name.removesuffix('weight')}"
            factors[f"{start}lora_A.weight"] = torch.randn(2, weight.shape[1])
            factors[f"{start}lora_B.weight"] = torch.randn(weight.shape[0], 2)
    save_file(factors, tmp_path / "adapter/adapter_model.safetensors")
    expected = peft.PeftModel.from_pretrained(mixtral(), tmp_path / "adapter")
    model = peft.get_peft_model(mixtral(), peft.PeftConfig.from_pretrained(tmp_path / "adapter"))
    assert not torch.equal(logits(model), logits(expected))
    assert torch.equal(logits(load(model, tmp_path / "adapter")), logits(expected))


def test_the_adapter_of_a_quantized_base_is_exported_and_loaded(tmp_path):
    def build(seed):
        model = adapted(tmp_path / "base", seed=seed)
        quantize_(model, Int8WeightOnlyConfig(), lambda _, name: name.endswith(("base_layer", "up_proj")))
        model.config.quantization_config = {"quant_method": "torchao"}
        return model

    model = build(1)
    export(model, tmp_path / "adapter")
    assert torch.equal(logits(load(build(2), tmp_path / "adapter")), logits(model))
    for call in (lambda: load(model, tmp_path / "base"), lambda: export(model, tmp_path / "out", merge_adapters=True)):
        with pytest.raises(treeckpt.UnsupportedLeafError, match="The model is quantized with 'torchao'"):
            call()


@pytest.mark.parametrize("is_native", [False, True])
def test_an_adapter_names_the_base_that_was_loaded_under_it(tmp_path, is_native):
    llama(0).save_pretrained(tmp_path / "first")
    save = treeckpt.save if is_native else LlamaForCausalLM.save_pretrained
    save(llama(1), tmp_path / "second")
    model = peft.get_peft_model(LlamaForCausalLM.from_pretrained(tmp_path / "first"), peft.LoraConfig(r=2))
    export(trained(load(model, tmp_path / "second"), 1), tmp_path / "adapter")
    load(model, tmp_path / "adapter")
    for config in (model.peft_config["default"], peft.PeftConfig.from_pretrained(tmp_path / "adapter")):
        assert config.base_model_name_or_path == str(tmp_path / "second")
    export(tmp_path / "adapter", tmp_path / "merged", merge_adapters=True, config=model if is_native else None)
    torch.testing.assert_close(logits(LlamaForCausalLM.from_pretrained(tmp_path / "merged")), logits(model))


@pytest.mark.parametrize("is_tied", [False, True])
def test_an_unchanged_copy_in_modules_to_save_follows_the_base(tmp_path, is_tied):
    llama(tie_word_embeddings=is_tied).save_pretrained(tmp_path)
    config = peft.LoraConfig(r=2, modules_to_save=["embed_tokens", "lm_head"])
    model = load(peft.get_peft_model(llama(7, tie_word_embeddings=is_tied), config), tmp_path)
    assert torch.equal(logits(model), logits(LlamaForCausalLM.from_pretrained(tmp_path)))


@pytest.mark.parametrize("name", ["dora", "tokens"])
def test_an_adapter_that_was_computed_from_other_weights_is_named(tmp_path, name):
    llama().save_pretrained(tmp_path)
    with pytest.warns(treeckpt.CheckpointWarning, match="first values of the adapter default from the weights"):
        load(peft.get_peft_model(llama(7), deepcopy(CONFIGS[name])), tmp_path)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (peft.LoraConfig(r=2, layer_replication=[(1, 2), (0, 1)], **ATTENTION), "layer_replication"),
        (peft.OSFConfig(**ATTENTION), "OSF"),
        (peft.LoraConfig(r=2, init_lora_weights="olora", **ATTENTION), "olora"),
    ],
)
def test_no_base_is_loaded_under_an_adapter_that_has_changed_it(tmp_path, config, cause):
    llama().save_pretrained(tmp_path / "hub")
    treeckpt.save(llama(), tmp_path / "native")
    for source in ("hub", "native"):
        with pytest.raises(treeckpt.MismatchError, match=f"'{cause}', which changes the base"):
            load(peft.get_peft_model(llama(7), deepcopy(config)), tmp_path / source)


@pytest.mark.parametrize(
    ("kind", "setting", "values", "others"),
    [
        (peft.LoraConfig, "trainable_token_indices", ([3, 5], [4, 5]), {}),
        (peft.IA3Config, "feedforward_modules", (["q_proj"], []), {}),
        (peft.FourierFTConfig, "random_loc_seed", (1, 2), {"n_frequency": 9}),
        (peft.RandLoraConfig, "randlora_alpha", (1, 2), {"r": 4}),
    ],
)
def test_any_setting_that_may_change_what_an_adapter_computes_is_compared(tmp_path, kind, setting, values, others):
    saved, live = (peft.get_peft_model(llama(), kind(**{setting: value}, **others, **ATTENTION)) for value in values)
    saved.save_pretrained(tmp_path)
    with pytest.raises(treeckpt.MismatchError, match=f"{setting} is .* there and .* here"):
        load(live, tmp_path)


def test_settings_for_training_may_differ(tmp_path):
    expected = adapted(tmp_path / "base")
    expected.save_pretrained(tmp_path / "adapter")
    config = dataclasses.replace(CONFIGS["lora"], lora_dropout=0.5, init_lora_weights="gaussian")
    assert torch.equal(logits(load(peft.get_peft_model(llama(), config), tmp_path / "adapter")), logits(expected))


@pytest.mark.parametrize(
    "config", [peft.PromptEncoderConfig(encoder_hidden_size=8, **PROMPT), peft.CartridgeConfig(**PROMPT)]
)
def test_a_prompt_that_its_file_does_not_fill_is_a_mismatch(tmp_path, config):
    trained(peft.get_peft_model(llama(), deepcopy(config)), 1).save_pretrained(tmp_path)
    with pytest.raises(treeckpt.MismatchError, match=r"missing +prompt_encoder\.default"):
        load(peft.get_peft_model(llama(), deepcopy(config)), tmp_path)


def test_prompts_with_an_encoder_or_with_tasks_load_as_by_peft(tmp_path):
    configs = peft.PromptEncoderConfig(encoder_hidden_size=8, **PROMPT), peft.MultitaskPromptTuningConfig(**PROMPT)
    for config in configs:
        trained(peft.get_peft_model(llama(), config), 1).save_pretrained(tmp_path)
        model = load(peft.get_peft_model(llama(), peft.PeftConfig.from_pretrained(tmp_path)), tmp_path)
        assert_same_tensors(tensors(model), tensors(peft.PeftModel.from_pretrained(llama(), tmp_path)))


@pytest.mark.parametrize("merges", [False, True])
def test_an_adapter_that_does_not_fit_the_config_is_not_exported(tmp_path, merges):
    model = adapted(tmp_path / "base")
    treeckpt.save(treeckpt.trainable(model), tmp_path / "run")
    model.save_pretrained(tmp_path / "adapter")
    for source, changes, message in [
        (tmp_path / "run", {"r": 4}, r"has the shape \(2, 32\) and not \(4, 32\)"),
        (tmp_path / "adapter", {"target_modules": ["q_proj"]}, "of this config lacks: .*v_proj"),
    ]:
        config = dataclasses.replace(model.peft_config["default"], **changes)
        with pytest.raises(treeckpt.MismatchError, match=message):
            export(source, tmp_path / "out", config=config, merge_adapters=merges)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("copied", [None, ["embed_tokens", "lm_head"]])
def test_added_tokens_are_exported_and_merged_without_a_model(tmp_path, copied, is_tied):
    llama(tie_word_embeddings=is_tied).save_pretrained(tmp_path / "base")
    base = LlamaForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(70, mean_resizing=False)
    model = trained(peft.get_peft_model(base, peft.LoraConfig(r=2, modules_to_save=copied, **ATTENTION)), 1)
    model.save_pretrained(tmp_path / "theirs")
    treeckpt.save(model, tmp_path / "run")
    export(tmp_path / "run", tmp_path / "ours", config=tmp_path / "theirs")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
    assert torch.equal(logits(load(trained(deepcopy(model), 2), tmp_path / "theirs")), logits(model))
    export(tmp_path / "theirs", tmp_path / "merged", merge_adapters=True)
    torch.testing.assert_close(logits(LlamaForCausalLM.from_pretrained(tmp_path / "merged")), logits(model))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.OFTConfig(oft_block_size=4, **ATTENTION), "needs tensors that no file holds"),
        (peft.BOFTConfig(**ATTENTION), "without the base's values"),
    ],
)
def test_an_adapter_that_needs_more_than_its_file_is_merged_only_live(tmp_path, config, message):
    llama().save_pretrained(tmp_path / "base")
    model = trained(peft.get_peft_model(LlamaForCausalLM.from_pretrained(tmp_path / "base"), config), 1)
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(treeckpt.UnsupportedLeafError, match=message):
        export(tmp_path / "adapter", tmp_path / "merged", merge_adapters=True)
    export(model, tmp_path / "merged", merge_adapters=True)
    assert_same_tensors(stored(tmp_path / "merged"), model.merge_and_unload().state_dict())


def test_an_adaption_prompt_is_not_merged(tmp_path):
    model = peft.get_peft_model(llama(), peft.AdaptionPromptConfig(adapter_len=2, adapter_layers=1))
    with pytest.raises(treeckpt.UnsupportedLeafError, match="no weights to merge"):
        export(model, tmp_path, merge_adapters=True)


def test_a_live_trainable_part_is_exported_as_its_model(tmp_path):
    model = adapted(tmp_path / "base")
    export({"model": treeckpt.trainable(model), "step": 1}, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
