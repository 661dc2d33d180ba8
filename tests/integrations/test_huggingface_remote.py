"""`huggingface.load` and `export` with stand-ins for the Hub, a web server and S3."""

# The fixtures come from other folders.
# ruff: noqa: F401, F811

import json

import huggingface_hub
import peft
import pytest
import torch
from transformers import LlamaForCausalLM

import treeckpt
from tests.integrations.hub_models import assert_same_tensors, llama, logits, mixtral, on_meta, tensors
from tests.remote.conftest import hub, web
from tests.remote.servers import Reply
from tests.store.conftest import s3
from treeckpt.integrations.huggingface import export, load


def test_a_revision_a_subfolder_and_a_token_pick_the_files(hub, tmp_path):
    for seed, branch in enumerate(("main", "team/next")):
        model = mixtral(seed)
        model.generation_config.max_new_tokens = 5 + seed
        model.save_pretrained(tmp_path / str(seed) / "text", max_shard_size=100_000)
        hub.commit(tmp_path / str(seed), branch)
    hub.token = "secret"
    with pytest.raises(treeckpt.CheckpointNotFoundError, match=r"no folder owner/model, so it is a repo.*auth login"):
        load(mixtral(9), "owner/model", subfolder="text")
    for seed, source, arguments in [
        (0, "owner/model", {"subfolder": "text"}),
        (1, "owner/model", {"subfolder": "text", "revision": "team/next"}),
        (1, "hf://owner/model@team%2Fnext/text", {}),
    ]:
        model = load(mixtral(9), source, token="secret", **arguments)
        assert_same_tensors(tensors(model), tensors(mixtral(seed)))
        assert model.generation_config.max_new_tokens == 5 + seed


def test_a_web_server_gives_a_folder_or_a_file_and_its_signature_is_not_kept(web):
    llama().save_pretrained(web.folder / "model")
    for path in ("model", "model/model.safetensors"):
        model = load(llama(9), f"{web.url}/{path}?signature=secret")
        assert_same_tensors(tensors(model), tensors(llama()))
        assert model.name_or_path == f"{web.url}/{path}"


def test_a_bucket_takes_an_export_and_gives_it_back(s3):
    model = mixtral()
    model.generation_config.max_new_tokens = 5
    export(model, f"{s3.url}/model")
    again = load(mixtral(9), f"{s3.url}/model")
    assert_same_tensors(tensors(again), tensors(model))
    assert again.generation_config.max_new_tokens == 5


def test_an_id_without_an_owner_is_redirected_and_found_in_the_cache(hub, tmp_path, monkeypatch):
    def redirect(request, reply):
        moved = request.path.replace("/oldest", "/owner/model")
        return Reply(307, headers={"Location": moved}) if moved != request.path else None

    llama().save_pretrained(tmp_path / "files")
    hub.commit(tmp_path / "files")
    hub.fault = redirect
    assert_same_tensors(tensors(load(llama(9), "oldest")), tensors(llama()))
    with pytest.raises(treeckpt.CheckpointNotFoundError, match=r"no folder publishd, so it is a repo.*no such model"):
        load(llama(9), "publishd")
    for name in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download("oldest", name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.seen.clear()
    model = load(llama(9), "oldest")
    assert_same_tensors(tensors(model), tensors(llama()))
    export(model.state_dict(), tmp_path / "out", config="oldest")
    assert model.name_or_path == "oldest" and not hub.seen


@pytest.mark.parametrize(("source", "revision"), [("owner/model", "team/next"), ("hf://owner/model@team%2Fnext", None)])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_is_merged_into_the_revision_that_it_was_trained_on(hub, tmp_path, monkeypatch, source, revision):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # Only PEFT reads this now. Its own requests would miss the stand-in.
    for seed, branch in enumerate(("main", "team/next")):
        llama(seed, rms_norm_eps=0.1 + seed).save_pretrained(tmp_path / str(seed))
        hub.commit(tmp_path / str(seed), branch)
    model = peft.get_peft_model(on_meta(LlamaForCausalLM, tmp_path / "1"), peft.LoraConfig(init_lora_weights=False))
    export(load(model, source, revision=revision), tmp_path / "adapter")
    settings = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["revision"]) == ("owner/model", "team/next")
    export(tmp_path / "adapter", tmp_path / "merged", merge_adapters=True)
    torch.testing.assert_close(logits(LlamaForCausalLM.from_pretrained(tmp_path / "merged")), logits(model))
