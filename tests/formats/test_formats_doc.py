"""The recipes in docs/formats.md run, and restore the true values."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.fsdp import fully_shard

import treeckpt
from tests.docs import blocks
from tests.formats.test_cases import CASES, DATA, Model
from tests.formats.test_verl import ACTOR, WEIGHTS, assert_moments, plain_state
from tests.helpers import assert_same
from tests.launch import launch
from tests.ranks.layouts import mesh

LINKS = {
    "model.ckpt": "lightning_plain/model.ckpt",
    "deepspeed-strategy.ckpt": "lightning_style_zero3/epoch=0-step=3.ckpt",
    "zero3-run": "ds_zero3/ckpt",
    "moe": "tutel_legacy_sharded/ckpt",
    "swin": "swin_moe_final/ckpt",
}
BLOCKS = blocks("docs/formats.md")
APART = ("Megatron-Core", "verl and other rank files", "Orbax", "npz and TorchScript")
"""The headings whose recipes need models of their own."""


def weights_of(case):
    expected = load_file(DATA / case / "expected.safetensors").items()
    return {name.removeprefix("model/"): value for name, value in expected if name.startswith("model/")}


def fresh():
    model = Model(**CASES["ds_zero3"]["dims"])
    groups = [{"params": list(map(model.get_parameter, names))} for names in CASES["ds_zero3"]["param_groups"]]
    return {"model": model, "optimizer": torch.optim.AdamW(groups)}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_recipes_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, target in LINKS.items():
        Path(name).symlink_to(DATA / target)
    state = {name: value.state_dict() for name, value in fresh().items()}
    torch.save(state | {"epoch": 1}, "last.pt")
    dcp.save(state, checkpoint_id="dcp-run")
    Path("my-model").mkdir()
    save_file(
        {name: value for name, value in state["model"].items() if "head" not in name}, "my-model/model.safetensors"
    )
    wanted = [state["model"]] * 3 + [weights_of("lightning_style_zero3"), weights_of("ds_zero3"), None, None]
    for block, weights in zip((block for block in BLOCKS if block.heading not in APART), wanted, strict=True):
        block.run(names := fresh() | {"treeckpt": treeckpt})
        if weights is not None:
            assert_same(names["model"].state_dict(), weights)
    assert_same(load_file("weights/model.safetensors")["fc1.weight"], weights_of("ds_zero3")["fc1.weight"])
    backbone = {name: value for name, value in weights_of("swin_moe_final").items() if not name.startswith("head.")}
    assert_same(treeckpt.restore(None, "pretrained", at="backbone"), backbone)


def test_an_elastic_checkpoint_keeps_the_templates_hyperparameters():
    state = fresh()
    treeckpt.restore(
        state, DATA / "ds_zero2_elastic/ckpt", keep="optimizer.param_groups", allow_extra=["epoch", "note"]
    )
    expected = load_file(DATA / "ds_zero2_elastic/expected.safetensors")["optim/fc1.bias/exp_avg"]
    assert_same(state["optimizer"].state[state["model"].fc1.bias]["exp_avg"], expected)
    assert state["optimizer"].param_groups[0]["lr"] == 1e-3


def run_recipe(heading, folder, **names):
    (block,) = (block for block in BLOCKS if block.heading == heading)
    names["treeckpt"] = treeckpt
    with contextlib.chdir(folder):
        block.run(names)
    return names


def megatron_into_fsdp2(folder):
    def layer():
        sizes = {"gate_proj": (8, 12), "up_proj": (8, 12), "down_proj": (12, 8)}
        mlp = nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})
        return nn.ModuleDict({"norm": nn.RMSNorm(8), "mlp": mlp})

    model = nn.Sequential()
    model.embed, model.layers = nn.Embedding(16, 8), nn.ModuleList([layer(), layer()])
    run_recipe("Megatron-Core", folder, model=fully_shard(model, mesh=mesh("dp")))
    return {name: value.full_tensor() for name, value in model.state_dict().items()}


def test_megatrons_stacked_layers_fill_an_fsdp2_model(tmp_path):
    (tmp_path / "megatron-run").symlink_to(DATA / "megatron_tp2/ckpt")
    saved = {name: value.float() for name, value in weights_of("megatron_tp2").items()}
    expected = {"embed.weight": saved["embedding.word_embeddings.weight"]}
    for layer in range(2):
        gate, up = saved["decoder.layers.mlp.linear_fc1.weight"][layer].chunk(2)
        expected |= {
            f"layers.{layer}.norm.weight": saved["decoder.layers.mlp.linear_fc1.layer_norm_weight"][layer],
            f"layers.{layer}.mlp.gate_proj.weight": gate,
            f"layers.{layer}.mlp.up_proj.weight": up,
            f"layers.{layer}.mlp.down_proj.weight": saved["decoder.layers.mlp.linear_fc2.weight"][layer],
        }
    assert_same(launch(2, megatron_into_fsdp2, tmp_path)[1], expected)


def test_verls_files_fill_a_plain_model_and_its_optimizer(tmp_path):
    (tmp_path / "global_step_3").symlink_to(ACTOR.parent)
    names = run_recipe("verl and other rank files", tmp_path, **plain_state())
    assert_same(dict(names["model"].state_dict()), WEIGHTS)
    assert_moments(names["optimizer"].state_dict()["state"])
    assert_same(load_file(tmp_path / "merged/model.safetensors")["model.norm.bias"], WEIGHTS["model.norm.bias"])


def test_an_orbax_tree_fills_a_torch_module(tmp_path):
    (tmp_path / "orbax-run").symlink_to(DATA / "orbax_manager/ckpt")
    layers = nn.Sequential(nn.Linear(6, 10), nn.Linear(10, 4))
    model = nn.ModuleDict({"embed": nn.Embedding(12, 6), "norm": nn.RMSNorm(6), "layers": layers})
    run_recipe("Orbax", tmp_path, model=model)
    expected = load_file(DATA / "orbax_manager/expected.safetensors")
    saved = {name.removeprefix("state/params/"): value.float() for name, value in expected.items()}
    hidden = nn.functional.rms_norm(saved["embed/embedding"], [6]) * saved["norm.scale"]
    for layer in range(2):
        hidden = hidden @ saved[f"layers/{layer}/kernel"] + saved[f"layers/{layer}/bias"]
    torch.testing.assert_close(model.layers(model.norm(model.embed(torch.arange(12)))), hidden)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_recipes_for_npz_and_torchscript_run(tmp_path):
    saved = nn.Linear(2, 3)
    torch.jit.save(torch.jit.trace(saved, torch.ones(2)), tmp_path / "scripted.pt")
    np.savez(tmp_path / "arrays.npz", **{"embed.weight": np.arange(6).reshape(3, 2)})
    names = run_recipe("npz and TorchScript", tmp_path, model=nn.Linear(2, 3))
    assert names["rows"].tolist() == [[0, 1], [2, 3]]
    assert_same(names["model"].state_dict(), saved.state_dict())
