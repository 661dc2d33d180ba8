"""`huggingface.load` and `export` with stand-ins for the Hub, a web server and S3."""

# The fixtures come from other folders.
# ruff: noqa: F401, F811

import pytest

import treeckpt
from tests.integrations.hub_models import assert_same_tensors, llama, mixtral, tensors
from tests.remote.conftest import hub, web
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
