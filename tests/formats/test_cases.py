"""Checkpoints that DeepSpeed, Lightning, Tutel and Swin-MoE wrote, against their live values."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import treeckpt
from tests.helpers import assert_same

DATA = Path(__file__).parent.parent / "data"
LOSSY = "swin_moe_global_lossy"
CASES = {path.parent.name: json.loads(path.read_text()) for path in sorted(DATA.glob("*/case.json"))}
LAYOUTS = [
    (name, key)
    for name, case in CASES.items()
    for key in ("checkpoint", "checkpoint_with_optimizer")
    if key in case and name != LOSSY and not name.startswith(("megatron", "orbax", "verl"))  # Those have own files.
]


def keyed_as_expected(tree, case):
    model = tree.get("model", tree.get("state_dict", tree))
    found = {f"model/{name}": value for name, value in model.items()}
    optimizer = tree["optimizer_states"][0] if "optimizer_states" in tree else tree.get("optimizer", {"state": {}})
    names = dict(enumerate(name for group in case["param_groups"] for name in group))
    for key, slots in optimizer["state"].items():
        assert slots.keys() == {"step", "exp_avg", "exp_avg_sq"} and slots["step"] == 3
        found |= {f"optim/{names.get(key, key)}/{slot}": slots[slot] for slot in ("exp_avg", "exp_avg_sq")}
    return found


@pytest.mark.parametrize(("name", "key"), LAYOUTS)
def test_a_case_matches_bit_for_bit(name, key, tmp_path):
    case, expected = CASES[name], load_file(DATA / name / "expected.safetensors")
    if key == "checkpoint" and "checkpoint_with_optimizer" in case:
        expected = {path: value for path, value in expected.items() if path.startswith("model/")}
    checkpoint = treeckpt.open(DATA / name / case[key])
    assert checkpoint.world_size == (None if name in ("lightning_plain", "swin_dense_global") else case["world_size"])
    assert_same(keyed_as_expected(treeckpt.restore(None, checkpoint), case), expected)
    assert treeckpt.verify(DATA / name / case[key]).problems == ()
    treeckpt.save(checkpoint.tree, tmp_path)
    assert_same(keyed_as_expected(treeckpt.restore(None, tmp_path), case), expected)


def test_the_cases_open_without_their_tools():
    paths = [str(DATA / name / CASES[name][key]) for name, key in LAYOUTS]
    code = f"import sys, treeckpt; [treeckpt.restore(None, path) for path in {paths}]; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert len(paths) == 22 and not {"deepspeed", "lightning", "pytorch_lightning", "yacs", "tutel"} & set(modules)


@pytest.mark.parametrize("suffix", ["", ".global"])
def test_the_lossy_global_file_is_refused(suffix):
    with pytest.raises(treeckpt.CorruptCheckpointError, match=r"\.global holds only one rank's experts.*4 experts"):
        treeckpt.open(DATA / LOSSY / (CASES[LOSSY]["checkpoint"] + suffix))


@pytest.mark.parametrize("harm", ["missing", "truncated", "pointer"])
@pytest.mark.parametrize(
    "name", ["ds_zero2", "ds_zero3", "ds_zero1_bf16_optimizer", "tutel_sharded", "swin_moe", "swin_moe_final"]
)
def test_harm_to_any_one_file_is_reported_by_name(name, harm, tmp_path):
    copy = Path(shutil.copytree(DATA / name / "ckpt", tmp_path / "ckpt"))
    for file in [file for file in copy.rglob("*") if file.is_file() and file.name != "latest"]:
        data = file.read_bytes()
        file.unlink()
        if harm != "missing":
            file.write_bytes(data[:-40] if harm == "truncated" else b"version https://git-lfs.github.com/spec/v1\n")
        with pytest.raises(treeckpt.CorruptCheckpointError, match=f"{file.name} is [^.]*{harm}") as caught:
            treeckpt.open(tmp_path / CASES[name]["checkpoint"])
        assert treeckpt.verify(tmp_path / CASES[name]["checkpoint"]).problems == (str(caught.value),)
        file.write_bytes(data)


@pytest.mark.parametrize(
    ("ours", "theirs", "file"),
    [
        ("ds_zero2", "ds_zero2_old", "global_step3/zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("ds_zero2", "ds_zero1", "global_step3/zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("ds_zero2", "ds_zero2_elastic", "global_step3/zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("ds_zero2", "ds_zero3", "global_step3/zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("ds_zero2", "ds_zero3", "global_step3/zero_pp_rank_0_mp_rank_00_model_states.pt"),
        ("ds_zero2", "ds_zero2_aligned_roundrobin", "global_step3/mp_rank_00_model_states.pt"),
        ("ds_zero2", "ds_zero2_aligned_roundrobin", "global_step3/bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt"),
        ("ds_zero3", "ds_zero3_subgroups", "global_step3/zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("ds_zero3", "ds_zero3_subgroups", "global_step3/zero_pp_rank_1_mp_rank_00_model_states.pt"),
        ("tutel_current", "tutel_legacy", "1-of-2.ckpt"),
        ("tutel_current", "tutel_sharded", "1-of-2.ckpt"),
        ("swin_moe", "swin_moe_final", "ckpt_epoch_final.pth.rank1"),
    ],
)
def test_a_file_of_another_run_is_refused(ours, theirs, file, tmp_path):
    copy, target = shutil.copytree(DATA / ours / "ckpt", tmp_path / "ckpt"), file.replace("final", "0")
    shutil.copy(DATA / theirs / "ckpt" / file, copy / target)
    with pytest.raises(treeckpt.CorruptCheckpointError, match="not from one save") as caught:
        treeckpt.open(copy)
    assert target in str(caught.value)


def test_two_ranks_files_that_swapped_names_are_refused_at_stage_2(tmp_path):
    copy = shutil.copytree(DATA / "ds_zero2/ckpt/global_step3", tmp_path / "ckpt")
    first, second = (copy / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in (0, 1))
    spare = first.rename(copy / "spare")
    second.rename(first)
    spare.rename(second)
    with pytest.raises(treeckpt.CorruptCheckpointError, match=r"rank_0_mp_rank_00_optim_states\.pt .*different saves"):
        treeckpt.open(copy)


class Model(nn.Module):
    """The model of the DeepSpeed and Lightning cases."""

    def __init__(self, vocab, dim, hidden):
        super().__init__()
        self.embed, self.fc1, self.bn = nn.Embedding(vocab, dim), nn.Linear(dim, hidden), nn.BatchNorm1d(hidden)
        self.frozen, self.fc2 = nn.Linear(hidden, hidden), nn.Linear(hidden, dim)
        self.gain, self.head = nn.Parameter(torch.ones(1)), nn.Linear(dim, vocab, bias=False)
        self.head.weight = self.embed.weight
        self.frozen.weight.requires_grad_(False)


@pytest.mark.parametrize("name", ["ds_zero1", "ds_zero3_subgroups", "lightning_style_zero3", "lightning_plain"])
def test_a_plain_model_and_optimizer_take_a_case(name):
    case, model = CASES[name], Model(**CASES[name]["dims"])
    parameters = dict(model.named_parameters())
    optimizer = torch.optim.AdamW([{"params": [parameters[n] for n in group]} for group in case["param_groups"]])
    plain = name == "lightning_plain"
    template = (
        {"state_dict": model, "optimizer_states": [optimizer]} if plain else {"model": model, "optimizer": optimizer}
    )
    treeckpt.restore(template, DATA / name / case["checkpoint"], allow_extra=True)
    found = keyed_as_expected({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, case)
    assert_same(found, load_file(DATA / name / "expected.safetensors"))
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0.0]
    steps = [slots["step"] for slots in optimizer.state.values()]
    assert len({step.data_ptr() for step in steps}) == len(steps)


def test_client_state_lies_beside_the_model_and_the_counters_are_metadata():
    checkpoint = treeckpt.open(DATA / "ds_zero3" / "ckpt" / "global_step3")
    assert list(checkpoint.tree) == ["model", "optimizer", "note", "epoch"] and checkpoint["note"] == "client state"
    assert [checkpoint.metadata[key] for key in ("global_steps", "zero_stage", "ds_version")] == [3, 3, "0.20.3"]
    assert checkpoint["model.head.weight"] is checkpoint["model.embed.weight"]
    origins = [(str(box), rank) for box, rank in checkpoint["model.embed.weight"].origins]
    assert origins == [("[0:5, 0:5]", 0), ("[5:6, 0:3]", 0), ("[5:6, 3:5]", 1), ("[6:11, 0:5]", 1)]


@pytest.mark.parametrize(
    "file, whole",
    [
        ("swin_moe/ckpt/ckpt_epoch_0.pth.rank0", "ckpt_epoch_0.pth"),
        ("swin_moe_final/ckpt/ckpt_epoch_final.pth.master", "ckpt_epoch_final.pth"),
        ("tutel_legacy/ckpt/1-of-2.ckpt", "{rank}-of-2.ckpt"),
    ],
)
def test_one_rank_file_by_itself_comes_with_a_warning_that_names_the_whole(file, whole):
    for call in (treeckpt.open, treeckpt.verify, lambda path: treeckpt.restore(None, path)):
        with pytest.warns(treeckpt.CheckpointWarning, match=re.escape(f"Open {(DATA / file).parent / whole} ")) as seen:
            call(DATA / file)
        assert seen[0].filename == __file__
    assert treeckpt.open(DATA / file, format="torch").format == "torch"
