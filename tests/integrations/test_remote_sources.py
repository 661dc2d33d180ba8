"""Every format from every storage that can be served on loopback, on one rank and on several, and from the real Hub."""

import collections
import dataclasses
import json
import shutil
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import treeckpt
from tests.docs import blocks
from tests.formats.test_cases import DATA
from tests.helpers import assert_same, counting
from tests.launch import launch
from tests.remote.conftest import hub, moto, s3, web  # noqa: F401
from tests.remote.servers import file_reply
from tests.store.s3_server import refusal
from treeckpt.cli import main
from treeckpt.formats import detect
from treeckpt.storage.local import LocalStorage

pytestmark = pytest.mark.filterwarnings("ignore::treeckpt.errors.CheckpointWarning")
TREE = {"w": counting(6, 5), "b": counting(5, start=40)}


def sample(case):
    return lambda folder: shutil.copytree(DATA / case, folder, dirs_exist_ok=True)


def exported(format, name="", **settings):
    return lambda folder: treeckpt.export(TREE, folder / name, format=format, **settings)


def accelerate_folder(folder):
    from accelerate import Accelerator

    model = torch.nn.Linear(2, 2)
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    accelerator.save_state(folder)


def trainer_folder(folder):
    """As FSDP leaves one, with the model and the optimizer in folders of DCP."""
    treeckpt.export({"model": TREE}, folder / "pytorch_model_fsdp_0", format="dcp")
    treeckpt.export({"optimizer": {"state": TREE}}, folder / "optimizer_0", format="dcp")
    (folder / "trainer_state.json").write_text('{"global_step": 3}')


def read_raw(files):
    def part(index):
        return torch.tensor(list(files.read("a.raw", index[0].start, index[0].stop)), dtype=torch.uint8)

    return {"bytes": treeckpt.lazy([files.size("a.raw")], torch.uint8, part)}


# How to write each, the path to open, and the one to open over HTTP if that differs.
FORMATS = {
    "native": (lambda folder: treeckpt.save(TREE, folder), ""),
    "native zstd": (lambda folder: treeckpt.save(TREE, folder, options=treeckpt.Options(compression="zstd")), ""),
    "safetensors": (exported("safetensors", "w.safetensors"), "w.safetensors"),
    "shards": (exported("safetensors", max_shard_bytes=120), ""),
    "torch": (lambda folder: torch.save(TREE, folder / "w.pt"), "w.pt"),
    "older torch": (lambda folder: torch.save(TREE, folder / "w.pt", _use_new_zipfile_serialization=False), "w.pt"),
    "dcp": (exported("dcp"), ""),
    "npz": (lambda folder: np.savez_compressed(folder / "w.npz", **TREE), "w.npz"),
    "torchscript": (lambda folder: torch.jit.script(torch.nn.Linear(2, 3)).save(folder / "w.pt"), "w.pt"),
    "zero 2": (sample("ds_zero2/ckpt"), ""),
    "zero 3": (sample("ds_zero3/ckpt"), ""),
    "zero bf16": (sample("ds_zero1_bf16_optimizer/ckpt"), ""),
    "tutel": (sample("tutel_current/ckpt"), "", "{rank}-of-2.ckpt"),
    "swin": (sample("swin_moe_final/ckpt"), "ckpt_epoch_final.pth"),
    "megatron": (sample("megatron_tp2/ckpt"), ""),
    "verl": (sample("verl_fsdp2/ckpt"), "global_step_3/actor"),
    "orbax ocdbt": (sample("orbax_ocdbt/ckpt"), ""),
    "orbax zarr": (sample("orbax_zarr/ckpt"), ""),
    "orbax manager": (sample("orbax_manager/ckpt"), "", "3"),
    "accelerate": (accelerate_folder, ""),
    "trainer": (trainer_folder, ""),
    "registered": (lambda folder: (folder / "a.raw").write_bytes(bytes(range(200))), ""),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    top = tmp_path_factory.mktemp("formats")
    for name, (write, *_) in FORMATS.items():
        (top / name).mkdir()
        write(top / name)
    return top


def serve(request, storage, folder):
    """The URL of a folder."""
    if storage == "s3":
        bucket = request.getfixturevalue("moto")
        for file in filter(lambda file: file.is_file(), folder.rglob("*")):
            bucket.client.put_object(Bucket=bucket.bucket, Key=f"a/{file.relative_to(folder)}", Body=file.read_bytes())
        return f"{bucket.url}/a"
    if storage == "hf":
        request.getfixturevalue("hub").commit(folder)
        return "hf://owner/model"
    server = request.getfixturevalue("web")
    server.folder = folder.parent
    if storage == "http without ranges":
        server.fault = lambda request, _: file_reply(server.file_of(request))
    return f"{server.url}/{folder.name}"


@pytest.mark.parametrize("storage", ["s3", "hf", "http", "http without ranges"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_format_reads_as_it_does_from_a_local_path(request, written, monkeypatch, name, storage):
    monkeypatch.setattr(detect, "_FORMATS", dict(detect._FORMATS))
    treeckpt.register_format("raw", detect=lambda files: files.size("a.raw") > 0, read=read_raw)
    _, *paths = FORMATS[name]
    path = paths[-1 if storage.startswith("http") else 0]
    format = name if name in ("accelerate", "trainer") else None
    url = f"{serve(request, storage, written / name)}/{path}"
    remote, local = treeckpt.open(url, format=format), treeckpt.open(written / name / paths[0], format=format)
    assert (remote.format, remote.world_size, remote.metadata) == (local.format, local.world_size, local.metadata)
    assert_same(treeckpt.restore(None, remote), treeckpt.restore(None, local))
    assert treeckpt.verify(url, format=format).problems == ()


@pytest.mark.parametrize("storage", ["s3", "hf", "http"])
def test_every_verb_and_command_takes_a_url(request, written, tmp_path, monkeypatch, capsys, storage):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["treeckpt", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            main()
        printed = "".join(capsys.readouterr())
        assert "SECRET" not in printed
        return caught.value.code, printed

    url = serve(request, storage, written / "shards")
    if storage == "http":
        url = url.replace("//", "//a:SECRET@") + "?signature=SECRET"
    assert treeckpt.plan(dict(TREE), url).ok and not treeckpt.diff(url, TREE)
    assert treeckpt.open(url).stats()["b"].max == 44
    treeckpt.export(url, tmp_path / "w.pt", format="torch")
    assert_same(torch.load(tmp_path / "w.pt", weights_only=True), TREE)
    assert [leaf["path"] for leaf in json.loads(run("ls", url, "--json")[1])] == ["w", "b"]
    assert run("show", url, "--stats", "--html", tmp_path / "page.html")[0] == 0
    assert "SECRET" not in (tmp_path / "page.html").read_text()
    assert run("verify", url)[0] == run("diff", url, tmp_path / "w.pt")[0] == 0
    target = f"{url}-copy/w.safetensors" if storage == "s3" else str(tmp_path / "copy")
    assert run("convert", url, target)[0] == 0
    assert_same(treeckpt.restore(dict(TREE), target), TREE)
    if storage != "s3":
        for to in ("treeckpt", "dcp"):
            status, printed = run("convert", target, url, "--to", to)
            assert status == 2 and "read-only" in printed


def test_a_changed_object_is_refused_with_and_without_signed_urls(moto):  # noqa: F811
    def put(data):
        moto.client.put_object(Bucket=moto.bucket, Key="w.safetensors", Body=data)

    tree = {"w": counting(100, 100)}
    data = save(tree)
    put(data)
    checkpoint = treeckpt.open(f"{moto.url}/w.safetensors")
    for fault in (None, lambda request, serve: "X-Amz-Signature" in request.args and refusal(400, "Injected")):
        moto.server.fault = fault
        put(data)
        assert_same(checkpoint["w"].read(), tree["w"])
        assert_same(treeckpt.restore(None, f"{moto.url}/w.safetensors"), tree)
        put(data[:-1] + b"x")
        with pytest.raises(treeckpt.CheckpointChangedError):
            checkpoint["w"].read()


LARGE = {f"layer{number}": counting(300, 256, start=number) for number in range(4)}


def restore_rows(urls, local):
    """Restore each source by rows, and give the sizes of what this rank has read of the local one's headers."""
    mesh, headers, read = init_device_mesh("cpu", (dist.get_world_size(),)), [], LocalStorage.read

    def recording(self, *args):
        headers.append(len(data := read(self, *args) or b""))
        return data or None

    for source in (*urls, local):
        if source is local:
            LocalStorage.read = recording
        template = {name: distribute_tensor(torch.zeros(300, 256), mesh, [Shard(0)]) for name in LARGE}
        found = treeckpt.restore(template, source)
        assert_same({name: value.full_tensor() for name, value in found.items()}, LARGE)
    return sum(headers)


def test_ranks_read_only_their_shards_of_one_commit_and_the_headers_once(web, hub, moto):  # noqa: F811
    treeckpt.export(LARGE, web.folder / "shards", format="safetensors", max_shard_bytes=700_000)
    treeckpt.export(LARGE, web.folder / "dcp", format="dcp")
    treeckpt.export({name: value + 1 for name, value in LARGE.items()}, web.folder / "next", format="safetensors")
    treeckpt.export(LARGE, f"{moto.url}/shards", format="safetensors", max_shard_bytes=700_000)
    first, second = hub.commit(web.folder / "shards"), hub.commit(web.folder / "next", "next")
    hub.fault = lambda request, reply: hub.branches.update(main=second) if "/api/models" in request.path else None
    moto.server.seen.clear()
    urls = [f"{web.url}/shards", f"{web.url}/dcp", "hf://owner/model", f"{moto.url}/shards"]
    headers = launch(3, restore_rows, urls, web.folder / "shards")
    assert headers[0] > 0 and headers[1:] == [0, 0]

    nbytes = sum(value.nbytes for value in LARGE.values())
    for sent in (
        sum(request.sent for request in web.seen if request.path.startswith("/shards")),
        hub.sent,
        sum(request.reply_bytes for request in moto.server.seen),
    ):
        assert nbytes < sent < 1.03 * nbytes
    assert nbytes < sum(request.sent for request in web.seen if request.path.startswith("/dcp")) < 1.2 * nbytes
    starts = collections.Counter(request.path for request in web.seen if request.range.start == 0)
    assert starts["/dcp/.metadata"] == 1 and {starts[path] for path in starts if "safetensors" in path} == {1}
    assert sum("/api/models" in request.path for request in hub.seen) == 1
    assert all(first in request.path for request in hub.seen if "/resolve/" in request.path)


@pytest.mark.parametrize("model", ["timm/resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"])
def test_a_real_model_reads_by_ranges_and_then_offline_from_the_cache(model, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    found = treeckpt.restore(None, f"hf://{model}")
    assert not list(tmp_path.glob("models--*"))
    with safe_open(huggingface_hub.hf_hub_download(model, "model.safetensors", cache_dir=tmp_path), "pt") as file:
        expected = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    assert_same(dict(sorted(found.items())), dict(sorted(expected.items())))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    command = [sys.executable, "-m", "treeckpt", "ls", f"hf://{model}", "--json"]
    listed = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert {leaf["path"] for leaf in listed} == expected.keys()


def test_the_code_in_the_docs_runs(s3):  # noqa: F811
    names = {}
    for block in blocks("docs/remote.md"):
        dataclasses.replace(block, text=block.text.replace("s3://my-bucket", s3.url)).run(names)
    assert_same(names["weights"]["embeddings.word_embeddings.weight"][:2], names["rows"])
