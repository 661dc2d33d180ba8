"""Each export is read by the tool that owns its format."""

import io
import json
import os
import random
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import treeckpt
from tests.docs import blocks
from tests.helpers import assert_same, counting
from tests.launch import launch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")
SMALL = treeckpt.Options(max_inflight_bytes=64)
DTYPES = (
    "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64 "
    "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"
)
PATHS = {"safetensors": "out.safetensors", "torch": "out.pt", "dcp": "out"}


def arrays():
    noise = torch.randint(256, (3, 40), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    tree = {name: (noise % 2 if name == "bool" else noise).view(getattr(torch, name)) for name in DTYPES.split()}
    return tree | {
        "0-d": torch.tensor(7, dtype=torch.int8),
        "empty": torch.ones(2, 0),
        "strided é/": counting(5, 7, 3).permute(2, 0, 1)[:, ::2],
        "conjugate": torch.tensor([1 + 2j]).conj(),
    }


def read(format, path, like):
    if format == "dcp":
        result = {name: torch.empty(tensor.shape, dtype=tensor.dtype) for name, tensor in like.items()}
        dcp.load(result, checkpoint_id=path, no_dist=True)
        return result
    return load_file(path) if format == "safetensors" else torch.load(path, weights_only=True)


def trained(seed=0, steps=2):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5))
    model[2].weight = model[0].weight
    groups = [{"params": model[1].parameters(), "lr": 0.1 + seed}, {"params": [*model[0].parameters(), model[2].bias]}]
    return train(model, torch.optim.AdamW(groups), steps)


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(counting(4, 5).sin()).square().sum().backward()
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize("options", [None, SMALL])
@pytest.mark.parametrize("format", PATHS)
def test_every_dtype_and_shape_keeps_its_bits(tmp_path, format, options):
    tree, path = arrays(), tmp_path / "new" / PATHS[format]
    treeckpt.export(tree, path, format=format, options=options)
    assert_same(read(format, path, tree), tree)
    assert_same(treeckpt.restore(None, path), tree)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("format", PATHS)
def test_a_path_a_checkpoint_and_a_lazy_tree_are_sources(tmp_path, format):
    model = trained()["model"]
    treeckpt.save(
        {"model": model, "step": 1}, tmp_path / "saved", options=treeckpt.Options(chunk_bytes=16, pack_below=0)
    )
    opened, expected = treeckpt.open(tmp_path / "saved"), dict(model.state_dict())
    for source, at in ((tmp_path / "saved", "model"), (opened, "model"), (opened["model"], None), (model, None)):
        treeckpt.export(source, tmp_path / PATHS[format], format=format, at=at, overwrite=True, options=SMALL)
        assert_same(read(format, tmp_path / PATHS[format], expected), expected)


def test_a_folder_is_cut_into_shards_with_an_index(tmp_path):
    tree = {"a": counting(4), "b": counting(6, start=4), "large": counting(30), "c": counting(1)}
    treeckpt.export(tree, tmp_path, format="safetensors", max_shard_bytes=40)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    homes = {name: f"model-0000{n}-of-00003.safetensors" for name, n in zip(tree, (1, 1, 2, 3), strict=True)}
    assert index == {"metadata": {"total_size": 164}, "weight_map": homes}
    assert_same({name: load_file(tmp_path / home)[name] for name, home in homes.items()}, tree)
    treeckpt.export(tmp_path, tmp_path, format="safetensors", overwrite=True)
    assert os.listdir(tmp_path) == ["model.safetensors"]
    assert_same(load_file(tmp_path / "model.safetensors"), tree)


def test_safetensors_lists_arrays_in_the_trees_order_whatever_their_dtypes(tmp_path):
    tree = {"z": counting(3).half(), "count": torch.tensor(1), "a": counting(3)}
    treeckpt.export(tree, tmp_path, format="safetensors")
    assert list(treeckpt.open(tmp_path)) == list(tree)
    assert_same(dict(sorted(load_file(tmp_path / "model.safetensors").items())), dict(sorted(tree.items())))


def test_safetensors_keeps_plain_values_and_text_metadata_in_its_header(tmp_path):
    tree = {"w": counting(2), "step": 3, "run": {"name": "é", "best": None, "tags": []}}
    treeckpt.export(tree, tmp_path / "a.safetensors", format="safetensors")
    with safe_open(tmp_path / "a.safetensors", "pt") as file:
        values = json.loads(file.metadata()["treeckpt.values"])
    assert values == {"step": 3, "run.name": "é", "run.best": None, "run.tags": {"empty": "list"}}
    assert_same(treeckpt.restore(tree | {"step": 0}, tmp_path / "a.safetensors"), tree)
    save_file({"w": counting(2)}, tmp_path / "b.safetensors", {"rank": "8"})
    treeckpt.export(tmp_path / "b.safetensors", tmp_path / "c.safetensors", format="safetensors")
    with safe_open(tmp_path / "c.safetensors", "pt") as file:
        assert file.metadata() == {"rank": "8", "format": "pt"}


@pytest.mark.parametrize("mmap", [False, True])
def test_a_torch_file_keeps_structure_ties_and_sparse_tensors(tmp_path, mmap):
    tied, sparse = counting(3, 3), counting(2, 3).to_sparse()
    values = [None, 2**100, float("inf"), b"", b"\xff", 1j, {1, 2}, (), {}, torch.bfloat16, torch.device("cpu")]
    tree = {"tie": (tied, tied), 4: {(1, "a"): values}, "sparse": sparse, "wide": counting(2, dtype=torch.complex128)}
    quantized = torch.quantize_per_tensor(tied, 0.5, 1, torch.qint8)
    extras = {"numpy": [np.arange(3), np.float32(1.5)], "quantized": quantized}
    treeckpt.export(tree | extras, tmp_path / "a.pt", format="torch")
    loaded = torch.load(tmp_path / "a.pt", weights_only=True, mmap=mmap)
    assert_same(loaded.pop("numpy"), [torch.arange(3), 1.5])
    assert torch.equal(loaded.pop("quantized"), quantized)
    assert_same(loaded, tree)
    assert loaded["tie"][0].data_ptr() == loaded["tie"][1].data_ptr()
    assert loaded["tie"][0].data_ptr() % 64 == loaded["wide"].data_ptr() % 64 == 0
    with zipfile.ZipFile(tmp_path / "a.pt") as archive:
        assert archive.testzip() is None


def test_training_resumes_from_a_torch_file_with_torch_alone_or_with_treeckpt(tmp_path):
    treeckpt.save(trained(), tmp_path / "saved")
    treeckpt.export(tmp_path / "saved", tmp_path / "a.pt", format="torch")
    loaded, fresh = torch.load(tmp_path / "a.pt", weights_only=True), trained(seed=1, steps=0)
    for name, part in fresh.items():
        part.load_state_dict(loaded[name])
    for state in (fresh, treeckpt.restore(trained(seed=1, steps=0), tmp_path / "a.pt")):
        assert_same(train(**state, steps=2)["model"].state_dict(), trained(steps=4)["model"].state_dict())


def test_training_resumes_from_dcp_with_torch_alone(tmp_path):
    others = {"step": 2, "losses": [1.0, 0.5], "mixed": [counting(2), {"a": "b"}], "pair": (counting(3), 1)}
    treeckpt.export(trained() | others | {"no": {}}, tmp_path / "out", format="dcp", options=SMALL)
    fresh = trained(seed=1, steps=0)
    model, optimizer = get_state_dict(*fresh.values())
    blank = {"step": 0, "losses": [], "mixed": [torch.zeros(2), {"a": ""}], "pair": (), "no": {}}
    state = {"model": model, "optimizer": optimizer} | blank
    dcp.load(state, checkpoint_id=tmp_path / "out")
    set_state_dict(*fresh.values(), model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_same({name: state[name] for name in others}, others)
    assert_same(train(**fresh, steps=2)["model"].state_dict(), trained(steps=4)["model"].state_dict())
    dcp_to_torch_save(tmp_path / "out", tmp_path / "back.pt")
    back = torch.load(tmp_path / "back.pt")
    assert_same({name: back[name] for name in others}, others)


def test_a_renamed_optimizer_is_still_torchs(tmp_path):
    state = trained()
    renamed = treeckpt.transforms.rename(state, {r"\b1\.(weight|bias)\b": r"norm.\1"})
    treeckpt.export(renamed, tmp_path / "a.pt", format="torch", at="optimizer")
    loaded = torch.load(tmp_path / "a.pt", weights_only=True)
    assert loaded["param_groups"][0].pop("param_names") == ["norm.weight", "norm.bias"]
    del loaded["param_groups"][1]["param_names"]
    assert_same(loaded, state["optimizer"].state_dict())


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


def export_per_rank_values(path, format):
    def state(seen):
        return {"run": {"rng": treeckpt.RNG()}, "seen": treeckpt.PerRank(seen, key=f"dp.{rank}")}

    rank = dist.get_rank()
    random.seed(rank), np.random.seed(rank), torch.manual_seed(rank)
    treeckpt.export(state({"count": rank + 5, "last": counting(2, start=rank)}), path, format=format)
    expected = draws()
    restored = treeckpt.restore(state({"count": 0, "last": torch.zeros(2)}), path)
    assert_same(restored["seen"].value, {"count": rank + 5, "last": counting(2, start=rank)})
    assert draws() == expected


@pytest.mark.parametrize("format", PATHS)
def test_per_rank_values_and_generators_restore_from_an_export(tmp_path, format):
    launch(2, export_per_rank_values, path := tmp_path / PATHS[format], format)
    with pytest.raises(treeckpt.MismatchError, match=r"saved for the keys 'dp\.0', 'dp\.1'"):
        treeckpt.restore(treeckpt.PerRank(0, key="dp.0"), path, at="seen")
    theirs = read(format, path, {"seen.dp.1.last": torch.zeros(2)})
    last = theirs["seen"]["dp.1"]["last"] if format == "torch" else theirs["seen.dp.1.last"]
    assert_same(last, counting(2, start=1))


def test_what_lies_beside_at_need_not_be_saveable(tmp_path):
    state = trained()
    tree = {"run": SimpleNamespace(**state, log=sys.stdout), "model.lock": object(), "more": {0: 1, "0": 2}}
    treeckpt.export(tree, tmp_path / "a.pt", format="torch", at="run.optimizer")
    assert torch.load(tmp_path / "a.pt")["param_groups"][0]["param_names"] == ["1.weight", "1.bias"]
    torch.save({"w": counting(2), 0: 1, "0": 2, "more": {"a.b": 1, "a": {"b": 2}}}, tmp_path / "clash.pt")
    treeckpt.export(tmp_path / "clash.pt", tmp_path / "b.pt", format="torch", at="w")
    assert_same(torch.load(tmp_path / "b.pt"), counting(2))
    with pytest.raises(treeckpt.MismatchError, match=r"Two leaves have the path more\.a\.b"):
        treeckpt.export(tmp_path / "clash.pt", tmp_path / "c.pt", format="torch", at="more")


STRAY = {"state": {"a": {"m": torch.ones(1)}}, "param_groups": [{"params": {"b": True}}]}


@pytest.mark.parametrize(
    ("tree", "arguments", "message"),
    [
        ({"a": torch.ones(1, dtype=torch.complex128)}, {}, r"no dtype for a \(complex128"),
        (torch.ones(1), {}, "no name for the array at the root"),
        ({"__metadata__": torch.ones(1)}, {}, "no name for the array at __metadata__"),
        ({"a": torch.ones(1, device="meta")}, {}, "no values to export: a"),
        ({"a": treeckpt.Sharded(torch.ones(1), (2,), (0,))}, {}, "only a part of a"),
        ({"a": object()}, {}, "At a: cannot save"),
        ({"model": 1}, {"at": "modle"}, "nothing at modle. It has model"),
        ([{}], {"at": 0}, "at is a dotted path"),
        (io.BytesIO(), {}, "not an open file"),
        ({"a": {"b": frozenset([1])}}, {"format": "torch"}, r"could not read a\.b"),
        ({"o": STRAY}, {"format": "torch"}, r"at o has state .* a\.m"),
        ([torch.ones(1)], {"format": "dcp"}, "top of a DCP checkpoint is a dict"),
        ({}, {"format": "onnx"}, "no export to 'onnx'"),
        ({}, {"max_shard_bytes": "5GB"}, "max_shard_bytes is a whole number"),
        ({}, {"format": "torch", "max_shard_bytes": 5}, "max_shard_bytes is for"),
        ({}, {"world_size": 2}, "for format='tutel'"),
        ({}, {"format": "tutel"}, "needs world_size"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_and_nothing_is_left(tmp_path, tree, arguments, message):
    with pytest.raises(treeckpt.CheckpointError, match=message):
        treeckpt.export(tree, tmp_path / "out", **{"format": "safetensors"} | arguments)
    assert os.listdir(tmp_path) == []


def export_on_ranks(folder):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5))
    model[1].running_mean += rank + 1
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    state = {"model": fully_shard(model), f"stage{rank}": counting(7, 5, start=rank)}
    treeckpt.export(state, folder / "live.pt", format="torch")
    treeckpt.export(state | {"log": object()}, folder / "live.safetensors", format="safetensors", at="model")
    treeckpt.export(folder / "live.pt", folder / "dcp", format="dcp", options=SMALL)
    sharded = {"stage1": distribute_tensor(torch.zeros(7, 5), mesh, [Shard(1)])}
    dcp.load(sharded, checkpoint_id=folder / "dcp")
    assert_same(sharded["stage1"].full_tensor(), counting(7, 5, start=1))

    with pytest.raises(treeckpt.CheckpointExistsError, match="overwrite=True"):
        treeckpt.export(state, folder / "live.pt", format="torch")
    with pytest.raises(treeckpt.RankError, match="disagree"):
        treeckpt.export(state, folder / f"{rank}.pt", format="torch")
    with pytest.raises(treeckpt.CheckpointError, match="cannot save"):
        treeckpt.export({"a": object() if rank else 1}, folder / "bad.pt", format="torch")
    with pytest.raises(treeckpt.CheckpointNotFoundError):
        treeckpt.export(folder / "absent", folder / "bad.pt", format="torch")
    if rank:
        solo = treeckpt.Options(solo=True)
        treeckpt.export({"rank": rank}, folder / "solo.pt", format="torch", options=solo)
        with pytest.raises(treeckpt.MismatchError, match="every rank"):
            treeckpt.export(model, folder / "bad.pt", format="torch", options=solo)
    else:
        with pytest.raises(treeckpt.RankError, match=r"rank 1.*solo=True"):
            treeckpt.export(state, folder / "bad.pt", format="torch", options=treeckpt.Options(timeout=0.2))
    return expected


def test_ranks_export_shards_and_stages_together_and_fail_together(tmp_path):
    expected = launch(2, export_on_ranks, tmp_path)[0]
    stages = {f"stage{rank}": counting(7, 5, start=rank) for rank in range(2)}
    assert_same(torch.load(tmp_path / "live.pt"), {"model": expected, **stages})
    assert_same(load_file(tmp_path / "live.safetensors"), expected)
    assert sorted(os.listdir(tmp_path)) == ["dcp", "live.pt", "live.safetensors", "solo.pt"]


def test_the_manual_runs(tmp_path, monkeypatch):
    root, state = Path(__file__).parents[2], trained()
    monkeypatch.chdir(tmp_path)
    treeckpt.save(state, "runs/100")
    os.symlink(root / "tests/data/tutel_current/ckpt", "moe")
    for block in blocks("docs/export.md"):
        fresh = trained(seed=1, steps=0)
        block.run({"treeckpt": treeckpt, "torch": torch, **fresh})
        if "load" in block.text:
            assert_same(fresh["model"].state_dict(), state["model"].state_dict())
    assert_same(load_file("hf/model.safetensors"), dict(state["model"].state_dict()))
    assert len(os.listdir("moe-8")) == 8
