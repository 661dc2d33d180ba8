"""What a plain `restore` says about a transformers model."""

import accelerate
import peft
import pytest
import torch
from transformers import LlamaForCausalLM, MixtralForCausalLM

import treeckpt
from tests.integrations import architectures
from tests.integrations.hub_models import llama, mixtral, on_meta
from treeckpt.integrations.huggingface import load

ROTARY = r"differ from a new model's, as after to_empty: {0}model.rotary_emb.inv_freq, {0}model.rotary_emb.original"


@pytest.mark.parametrize("garbage", [0.0, float("nan"), 3e12])
def test_a_buffer_that_holds_garbage_is_named(tmp_path, garbage):
    llama().save_pretrained(tmp_path)
    model = on_meta(LlamaForCausalLM, tmp_path).to_empty(device="cpu")
    for buffer in model.buffers():
        buffer.fill_(garbage)
    state = torch.get_rng_state()
    with pytest.warns(treeckpt.CheckpointWarning, match=ROTARY.format("")):
        treeckpt.restore(model, tmp_path)
    assert torch.equal(torch.get_rng_state(), state)


def test_garbage_is_found_within_other_modules():
    def build():
        return torch.nn.ModuleDict({"policy": peft.get_peft_model(llama(), peft.LoraConfig(r=2)), "reference": llama()})

    model = build()
    for buffer in model["policy"].buffers():
        buffer.zero_()
    with pytest.warns(treeckpt.CheckpointWarning, match=ROTARY.format("net.policy.base_model.model.")) as caught:
        treeckpt.restore({"net": torch.nn.DataParallel(model)}, {"net": dict(build().state_dict())})
    assert "reference" not in str(caught[0].message)


def test_integer_buffers_are_judged_too():
    model = architectures.tiny_model("BertModel")
    model.embeddings.position_ids.zero_()
    with pytest.warns(treeckpt.CheckpointWarning, match=r"to_empty: embeddings.position_ids\. "):
        treeckpt.restore(model, dict(model.state_dict()))


def test_sound_buffers_get_no_warning(tmp_path):
    dynamic = llama(max_position_embeddings=4, rope_parameters={"rope_type": "dynamic", "factor": 4.0})
    dynamic(input_ids=torch.ones(1, 32, dtype=torch.long))
    assert not torch.equal(dynamic.model.rotary_emb.inv_freq, dynamic.model.rotary_emb.original_inv_freq)
    llama().save_pretrained(tmp_path / "hub")
    for model in (llama(1), llama(1).bfloat16(), llama(1).bfloat16().float(), llama(1).half().float(), dynamic):
        treeckpt.restore(model, tmp_path / "hub", cast=True)
    dynamic.model.rotary_emb.original_inv_freq.mul_(3)  # A change that was saved with the model is deliberate.
    treeckpt.save(dynamic, tmp_path / "run")
    treeckpt.restore(dynamic, tmp_path / "run")


def test_weights_that_accelerate_would_put_back_are_named():
    def build():
        return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))

    model = build()
    accelerate.cpu_offload(model[1], torch.device("cpu"))
    with pytest.warns(treeckpt.CheckpointWarning, match=r"The weights of model\.1 are offloaded"):
        treeckpt.restore({"model": model}, {"model": build()})


def test_only_a_mismatch_with_the_files_of_the_hub_points_to_load(tmp_path):
    mixtral().save_pretrained(tmp_path / "hub")
    treeckpt.save(llama(), tmp_path / "run")
    model = on_meta(MixtralForCausalLM, tmp_path / "hub")
    for template, source, points in [
        (model, tmp_path / "hub", True),
        (model, treeckpt.open(tmp_path / "hub"), True),
        (model, tmp_path / "run", False),
        (torch.nn.Linear(1, 1), tmp_path / "hub", False),
    ]:
        with pytest.raises(treeckpt.MismatchError) as caught:
            treeckpt.restore(template, source)
        assert ("huggingface.load(model, source)" in str(caught.value)) == points
    with pytest.raises(treeckpt.MismatchError) as caught:
        load(llama(), tmp_path / "hub")
    assert "huggingface.load" not in str(caught.value)
