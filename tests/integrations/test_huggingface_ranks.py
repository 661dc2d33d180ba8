"""`huggingface.load` and `export` on sharded models, against the whole model that transformers gives."""

from copy import deepcopy

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import (
    GPT2LMHeadModel,
    GPTNeoXForCausalLM,
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    MixtralForCausalLM,
    T5ForConditionalGeneration,
)

import treeckpt
from tests.docs import run_page
from tests.integrations import architectures
from tests.integrations.hub_models import (
    IDS,
    assert_same_folder,
    assert_same_model,
    assert_same_tensors,
    llama,
    logits,
    mixtral,
    on_meta,
    tensors,
)
from tests.integrations.test_huggingface_peft import CONFIGS, adapted, adapted_on_meta
from tests.launch import launch
from treeckpt.integrations.huggingface import export, load


def sharded(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in list(model.modules()):
        if type(module).__name__.endswith("DecoderLayer"):
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp2_loads_and_exports(folder):
    for name, kind in (("mixtral", MixtralForCausalLM), ("tied", LlamaForCausalLM)):
        expected = kind.from_pretrained(folder / name)
        for prepare in (lambda model: model, lambda model: model.to_empty(device="cpu")):
            model = load(prepare(sharded(on_meta(kind, folder / name))), folder / name)
            assert_same_model(model, expected)
            assert torch.equal(logits(model), logits(expected))
        export(model, folder / f"{name} out")  # The forward has left gathered parameters behind.
        assert_same_folder(folder / f"{name} out", folder / name)
        model(input_ids=IDS, labels=IDS).loss.backward()
    treeckpt.save({"model": model}, folder / "run")
    export(folder / "run", folder / "run out", config=folder / "tied")
    assert_same_folder(folder / "run out", folder / "tied")


def conversions_are_found_by_the_class_that_fsdp2_hides(folder):
    kind = GPTNeoXForCausalLM
    model = load(sharded(on_meta(kind, folder / "neox")), folder / "neox")
    assert_same_model(model, kind.from_pretrained(folder / "neox"))
    export(model, folder / "neox out")
    assert_same_folder(folder / "neox out", folder / "neox")


def a_sharded_module_that_should_be_float32_is_named(folder):
    def build():
        return on_meta(T5ForConditionalGeneration, folder / "t5", dtype=torch.float16)

    with pytest.warns(treeckpt.CheckpointWarning, match=r"keeps these in float32.*wo\.weight"):
        load(sharded(build()), folder / "t5")
    model = build()
    for name, module in list(model.named_modules()):
        if name.endswith(".wo"):
            sharded(module.float())
    expected = T5ForConditionalGeneration.from_pretrained(folder / "t5", dtype=torch.float16)
    assert_same_model(load(sharded(model), folder / "t5"), expected)


def all_ranks_get_the_head_of_rank_0(folder):
    torch.manual_seed(0)
    expected = LlamaForSequenceClassification.from_pretrained(folder / "tied", num_labels=7)
    model = sharded(on_meta(LlamaForSequenceClassification, folder / "tied", num_labels=7))
    state = torch.manual_seed(dist.get_rank()).get_state()
    assert_same_model(load(model, folder / "tied", allow_missing="score"), expected)
    assert torch.equal(state, torch.get_rng_state()) == (dist.get_rank() > 0)


def adapters_load_export_and_merge(folder):
    model = sharded(adapted_on_meta(folder / "base"))
    load(load(model, folder / "base"), folder / "adapter")
    expected = peft.PeftModel.from_pretrained(LlamaForCausalLM.from_pretrained(folder / "base"), folder / "adapter")
    assert_same_tensors(tensors(model), tensors(expected))
    export(model, folder / "adapter out")
    assert_same_folder(folder / "adapter out", folder / "adapter")
    export(model, folder / "merged out", merge_adapters=True)
    assert_same_folder(folder / "merged out", folder / "merged")
    prefix = peft.get_peft_model(LlamaForCausalLM.from_pretrained(folder / "base"), deepcopy(CONFIGS["prefix"]))
    export(load(sharded(prefix), folder / "prefix"), folder / "prefix out")
    assert_same_folder(folder / "prefix out", folder / "prefix")


def a_tie_that_was_broken_before_sharding_is_named(folder):
    model = on_meta(LlamaForCausalLM, folder / "tied").to_empty(device="cpu")
    with pytest.warns(treeckpt.CheckpointWarning, match=r"ties lm_head\.weight to .* call tie_weights"):
        load(sharded(deepcopy(model)), folder / "tied")
    model.tie_weights()
    assert_same_model(load(sharded(model), folder / "tied"), LlamaForCausalLM.from_pretrained(folder / "tied"))


def a_copy_follows_the_base_only_if_no_rank_has_changed_it(folder):
    for change in (0, 1):
        model = peft.get_peft_model(llama(7), deepcopy(CONFIGS["lora"]))
        model.lm_head.weight.data[-1, -1] += change
        expected = (model if change else llama()).lm_head.weight.detach().clone()
        assert torch.equal(load(sharded(model), folder / "base").lm_head.weight.full_tensor(), expected)


def other_wrappers_load_and_export(folder):
    wrappers = {
        "ddp": torch.nn.parallel.DistributedDataParallel,
        "fsdp1": lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")),
        "fsdp1 orig": lambda model: FullyShardedDataParallel(
            model, device_id=torch.device("cpu"), use_orig_params=True
        ),
    }
    for name, wrap in wrappers.items():
        model = llama(5, tie_word_embeddings=True)
        model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
        model = load(wrap(model), folder / "tied")
        assert torch.equal(logits(model), logits(LlamaForCausalLM.from_pretrained(folder / "tied")))
        export(model, folder / name)
        assert_same_folder(folder / name, folder / "tied")


def stages_of_a_pipeline_load_their_layers(folder):
    model, expected = on_meta(MixtralForCausalLM, folder / "mixtral"), tensors(mixtral())
    model.model.layers[dist.get_rank() % 2] = torch.nn.Identity()
    own = tensors(load(model, folder / "mixtral"))
    assert_same_tensors(own, {name: expected[name] for name in own})
    with pytest.raises(treeckpt.MismatchError, match=r"Rank 0's model lacks model\.layers\.0.*stage of a pipeline"):
        export(model, folder / "stages out")
    treeckpt.save(model, folder / "stages")
    export(folder / "stages", folder / "stages out", config=folder / "mixtral")
    assert_same_folder(folder / "stages out", folder / "mixtral")
    model = on_meta(LlamaForCausalLM, folder / "tied")
    if dist.get_rank():  # The head's one value is stored under the name of the first stage's embedding.
        model.model.embed_tokens = None
    assert torch.equal(load(model, folder / "tied").lm_head.weight, llama(tie_word_embeddings=True).lm_head.weight)


def tensor_parallel_models_load_and_export(folder):
    model = on_meta(LlamaForCausalLM, folder / "tied")
    plan = {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    mesh, expected = init_device_mesh("cpu", (3,)), LlamaForCausalLM.from_pretrained(folder / "tied")
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    assert_same_model(load(model, folder / "tied"), expected)
    torch.testing.assert_close(logits(model), logits(expected))
    export(model, folder / "out")
    assert_same_folder(folder / "out", folder / "tied")


def ranks_fail_together(folder):
    with pytest.raises(treeckpt.CheckpointError, match="nowhere"):
        load(llama(), folder / ("nowhere" if dist.get_rank() == 1 else "base"))
    with pytest.raises(treeckpt.MismatchError, match="a parameter of its own before you shard"):
        load(sharded(on_meta(LlamaForCausalLM, folder / "tied")), folder / "base")


def on_three_ranks(folder):
    fsdp2_loads_and_exports(folder)
    conversions_are_found_by_the_class_that_fsdp2_hides(folder)
    a_sharded_module_that_should_be_float32_is_named(folder)
    all_ranks_get_the_head_of_rank_0(folder)
    adapters_load_export_and_merge(folder)
    a_tie_that_was_broken_before_sharding_is_named(folder)
    a_copy_follows_the_base_only_if_no_rank_has_changed_it(folder)
    other_wrappers_load_and_export(folder)
    stages_of_a_pipeline_load_their_layers(folder)
    tensor_parallel_models_load_and_export(folder)
    ranks_fail_together(folder)


def test_sharded_and_wrapped_models(tmp_path):
    mixtral().save_pretrained(tmp_path / "mixtral")
    llama(tie_word_embeddings=True).save_pretrained(tmp_path / "tied")
    architectures.tiny_model("GPTNeoXForCausalLM").save_pretrained(tmp_path / "neox")
    architectures.tiny_model("T5ForConditionalGeneration").save_pretrained(tmp_path / "t5")
    adapted(tmp_path / "base", "prefix").save_pretrained(tmp_path / "prefix")
    model = adapted(tmp_path / "base")
    model.save_pretrained(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    launch(3, on_three_ranks, tmp_path)


def test_the_examples_of_the_manual_run(tmp_path):
    launch(1, run_page, "docs/huggingface.md", tmp_path)
    published, merged = (GPT2LMHeadModel.from_pretrained(tmp_path / name) for name in ("published", "merged"))
    assert_same_tensors(tensors(merged), tensors(published))  # A new adapter adds nothing.
