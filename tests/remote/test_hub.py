"""hf:// against a stand-in for the Hub."""

import shutil
import sys

import huggingface_hub
import pytest

import treeckpt
from tests.formats.test_verl import ACTOR, name_of
from tests.helpers import assert_same, counting
from tests.remote.servers import Reply
from tests.remote.test_http import chain
from treeckpt.storage.hub import HubStorage

OLD = {"a": counting(100, 100), "b": counting(100, 100, start=5)}
NEW = {name: value + 1 for name, value in OLD.items()}
URL = "hf://owner/model"


def push(hub, tree, branch="main", subfolder=""):
    folder = hub.folder / str(len(hub.commits))
    treeckpt.export(tree, folder / subfolder, format="safetensors", max_shard_bytes=40_000)
    return hub.commit(folder, branch)


def download(hub, *names):
    for name in names:
        huggingface_hub.hf_hub_download("owner/model", name, endpoint=hub.url)


def test_revisions_and_subfolders(hub):
    first = push(hub, OLD)
    push(hub, NEW)
    push(hub, OLD, "refs/pr/1", "a b/c")
    push(hub, OLD, "team/work")
    assert_same(treeckpt.restore(None, URL), NEW)
    for tail in (f"@{first}", "@refs/pr/1/a b/c/", "@team%2Fwork", "@team%2Fwork/model.safetensors.index.json"):
        assert_same(treeckpt.restore(None, URL + tail), OLD)


def test_a_push_during_a_read_changes_nothing(hub):
    first, second = push(hub, OLD), push(hub, NEW, "next")
    hub.fault = lambda request, reply: hub.branches.update(main=second)
    assert_same(treeckpt.restore(None, URL), OLD)
    assert [request.path for request in hub.seen if first not in request.path] == ["/api/models/owner/model"]


def test_a_token_is_sent_and_never_shown(hub, monkeypatch):
    push(hub, OLD)
    hub.token = "SECRET"
    for token in ("wrong SECRET", "SEC\nRET SECRET"):
        with pytest.raises(treeckpt.CheckpointError, match=r"hf auth login|line break") as caught:
            treeckpt.open(HubStorage(URL, treeckpt.Options(), token))
        assert "SECRET" not in "".join(chain(caught.value))
    assert_same(treeckpt.restore(None, HubStorage.of("owner/model", treeckpt.Options(), token="SECRET")), OLD)
    monkeypatch.setenv("HF_TOKEN", "SECRET")
    assert_same(treeckpt.restore(None, URL), OLD)


def test_a_gated_model_is_not_taken_for_absent(hub):
    push(hub, OLD)
    hub.fault = lambda request, reply: Reply(403) if "/resolve/" in request.path else None
    with pytest.raises(treeckpt.CheckpointError, match=r"HTTP 403.*gated") as caught:
        treeckpt.open(URL)
    assert not isinstance(caught.value, FileNotFoundError)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("hf://owner/other", "no such model"),
        (f"{URL}@none", "no such revision"),
        (f"{URL}/none", "does not exist"),
        ("hf://model", "not of the form"),
        (f"{URL}/../other", "not of the form"),
        ("hf://datasets/owner/model", "hf:// is for models"),
    ],
)
def test_a_wrong_address_is_explained(hub, url, cause):
    push(hub, OLD)
    with pytest.raises(treeckpt.CheckpointError, match=cause):
        treeckpt.open(url)


def test_cached_files_are_not_downloaded_and_serve_offline(hub, monkeypatch):
    def set_offline(value):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", value)

    push(hub, OLD)
    set_offline(True)
    with pytest.raises(treeckpt.CheckpointError, match=r"not in Hugging Face's cache.*hf download owner/model"):
        treeckpt.open(URL)
    set_offline(False)
    download(hub, "model.safetensors.index.json", "model-00001-of-00002.safetensors")
    hub.seen.clear()
    assert_same(treeckpt.restore(None, URL), OLD)
    assert {request.path.rpartition("/")[2] for request in hub.seen} == {"model", "model-00002-of-00002.safetensors"}
    set_offline(True)
    with pytest.raises(treeckpt.CheckpointError, match=r"00002-of-00002.safetensors is missing.*HF_HUB_OFFLINE"):
        treeckpt.open(URL)
    set_offline(False)
    download(hub, "model-00002-of-00002.safetensors")
    push(hub, NEW)
    assert_same(treeckpt.restore(None, URL), NEW)
    set_offline(True)
    hub.seen.clear()
    assert_same(treeckpt.restore(None, URL), OLD)  # Reading the new commit has not moved the cache's branch.
    assert not hub.seen
    set_offline(False)
    hub.fault = lambda request, reply: Reply(503)
    with pytest.warns(treeckpt.CheckpointWarning, match="out of reach"):
        assert_same(treeckpt.restore(None, URL), OLD)


@pytest.mark.parametrize("described", [0, 3])
def test_files_that_the_description_of_a_large_model_omits_are_found_page_by_page(hub, monkeypatch, described):
    monkeypatch.setattr("treeckpt.storage.hub._RELIABLE_FILES", 3)
    hub.commit(shutil.copytree(ACTOR, hub.folder / "run/actor").parent)
    hub.described, hub.token = described, "SECRET"
    monkeypatch.setenv("HF_TOKEN", "SECRET")
    faults = iter([Reply(503), Reply(200, b"[]", cut=1)])
    hub.fault = lambda request, reply: next(faults, None) if "at=4" in request.query else None
    assert list(treeckpt.open(f"{URL}/actor")) == list(treeckpt.open(ACTOR))
    for fault, cause in ((Reply(404), "HTTP 404"), (Reply(200, b"<html>"), "no list of files")):
        hub.fault = lambda request, reply, fault=fault: fault if "at=4" in request.query else None
        with pytest.raises(treeckpt.CheckpointError, match=cause) as caught:
            treeckpt.open(f"{URL}/actor")
        assert not isinstance(caught.value, FileNotFoundError)


def test_a_partial_download_does_not_open_offline_as_a_smaller_checkpoint(hub, monkeypatch):
    hub.commit(ACTOR)
    huggingface_hub.snapshot_download("owner/model", ignore_patterns="optim_*", endpoint=hub.url)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(treeckpt.CheckpointError, match=rf"{name_of('optim', 0)}: it is not in .*hf download"):
        treeckpt.open(URL)
    assert list(treeckpt.open(f"{URL}/{name_of('model', 0)}")) == list(treeckpt.open(ACTOR / name_of("model", 0)))


def test_an_outage_does_not_hide_rank_files(hub):
    for rank in range(2):
        shutil.copy(ACTOR / name_of("model", rank), hub.folder / f"rank{rank}.pt")
    hub.commit(hub.folder)
    hub.fault = lambda request, reply: Reply(503) if request.path.endswith(".pt") else None
    with pytest.raises(treeckpt.CheckpointError, match="HTTP 503") as caught:
        treeckpt.open(URL)
    assert not isinstance(caught.value, FileNotFoundError)


def test_a_hub_that_is_down_is_not_taken_for_an_absent_model(hub):
    hub.fault = lambda request, reply: Reply(503)
    with pytest.raises(treeckpt.CheckpointError, match="HTTP 503") as caught:
        treeckpt.open(URL)
    assert not isinstance(caught.value, FileNotFoundError)


def test_the_commit_is_looked_up_again_after_a_rate_limit_and_a_broken_reply(hub, pauses):
    push(hub, OLD)
    replies = iter([Reply(429, headers={"RateLimit": '"api";r=0;t=55'}), Reply(200, b"{}", cut=1)])
    hub.fault = lambda request, reply: next(replies, None)
    assert_same(treeckpt.restore(None, URL), OLD)
    assert pauses == [55, 0]


def test_a_mirror_that_changes_a_commit_is_noticed(hub):
    folder = hub.commits[push(hub, OLD)]
    checkpoint = treeckpt.open(URL)
    treeckpt.export(NEW, folder, format="safetensors", max_shard_bytes=40_000, overwrite=True)
    with pytest.raises(treeckpt.CheckpointChangedError):
        checkpoint["a"].read()


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub.file_download", None)
    with pytest.raises(treeckpt.CheckpointError, match=r"treeckpt\[hub\]"):
        treeckpt.open(URL)


def test_a_release_of_huggingface_hub_that_is_too_old_is_named(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "__version__", "0.36.2")
    with pytest.raises(treeckpt.CheckpointError, match=r"0\.36\.2 is installed.*treeckpt\[hub\]"):
        treeckpt.open(URL)
