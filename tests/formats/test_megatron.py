"""Megatron-Core's `torch_dist` folders, with the common state in a file or among the DCP's objects."""

import hashlib
import html
import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import treeckpt
from tests.formats.test_cases import DATA
from tests.helpers import assert_same, counting

RUN = DATA / "megatron_tp2/ckpt"
ITERATION = RUN / "iter_0000003"
COMMON = {"iteration": 7, "optimizer": {"optimizer": {"param_groups": [{"lr": 0.5}]}}, "scale": counting(1)}
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def write_megatron(folder, arrays, common=COMMON):
    """The form of Megatron-Core 0.21, which has no common.pt, with its optional list of digests."""
    state = arrays | {"common_state/shard_0_1": [common]}
    dcp.save(state, checkpoint_id=folder, planner=dcp.DefaultSavePlanner(flatten_state_dict=False))
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 1}))
    digests = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in folder.iterdir()}
    (folder / "integrity.json").write_text(json.dumps({"algorithm": "sha256", "files": digests}))
    return folder


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(RUN, tmp_path / "run")


@pytest.mark.parametrize(("path", "format"), [(RUN, None), (RUN, "megatron"), (ITERATION, "megatron")])
def test_the_sample_has_its_live_values_and_its_common_state(path, format, tmp_path):
    checkpoint = treeckpt.open(path, format=format)
    assert (checkpoint.format, checkpoint.world_size, checkpoint.path) == ("megatron", 2, str(ITERATION.resolve()))
    assert treeckpt.verify(path, format=format).problems == ()
    treeckpt.save(checkpoint.tree, tmp_path)
    for source in (checkpoint, treeckpt.open(tmp_path)):
        for key, expected in load_file(DATA / "megatron_tp2/expected.safetensors").items():
            kind, name, *slot = key.split("/")
            assert_same(source[name if kind == "model" else f"optimizer.state.{slot[0]}.{name}"].read(), expected)
        values = ["iteration", "args.num_layers", "opt_param_scheduler.num_steps"]
        assert [source[name] for name in values] == [3, 2, 24]
        assert source["optimizer"]["optimizer"]["param_groups"][0]["step"] == 3


def test_an_iterations_folder_keeps_its_dcp_tree_and_says_that_it_holds_more():
    checkpoint, whole = treeckpt.open(ITERATION), treeckpt.open(ITERATION, format="megatron")
    assert checkpoint.format == "dcp" and len(checkpoint) == 46 and set(checkpoint) < set(whole)
    assert all('format="megatron"' in html.unescape(view) for view in (repr(checkpoint), checkpoint._repr_html_()))
    assert "also holds" not in repr(whole)
    with pytest.raises(KeyError, match=r'common\.pt.*format="megatron"'):
        checkpoint["iteration"]


def test_verify_checks_what_the_dcp_tree_leaves_out(run):
    (run / "iter_0000003/common.pt").write_bytes((ITERATION / "common.pt").read_bytes()[:-30])
    assert len(treeckpt.open(run / "iter_0000003")) == 46
    (problem,) = treeckpt.verify(run / "iter_0000003").problems
    assert "common.pt is truncated" in problem and treeckpt.verify(run / "iter_0000003", format="dcp").ok


def test_the_common_state_among_the_objects_gives_the_same_tree_as_the_file(tmp_path):
    arrays = {"w": counting(2, 3), "optimizer.state.exp_avg.w": counting(2, 3, start=1)}
    write_megatron(tmp_path / "release", arrays)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("release\n")
    assert_same(treeckpt.restore(None, tmp_path), arrays | COMMON)
    assert treeckpt.open(tmp_path / "release")["common_state/shard_0_1.0.iteration"] == 7


def test_verify_finds_a_file_of_another_save_by_its_digest(tmp_path):
    ours, theirs = (write_megatron(tmp_path / str(n), {"w": counting(4, start=n)}) for n in (1, 2))
    assert treeckpt.verify(ours, format="megatron").ok
    shutil.copy(theirs / "__0_0.distcp", ours)
    (problem,) = treeckpt.verify(ours, format="megatron").problems
    assert problem.endswith("__0_0.distcp does not match its digest in integrity.json.")


@pytest.mark.parametrize(
    "name",
    [
        "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.dtype_(torch.bfloat16, torch.float32).bucket_idx_0.exp_avg",
        "chained_1.optimizer.state.exp_avg.w",
    ],
)
def test_flat_moments_are_shown_as_stored_with_a_warning(name, tmp_path):
    write_megatron(tmp_path, {"w": counting(2, 3), name: counting(8)})
    with pytest.warns(treeckpt.CheckpointWarning, match="flat buffers.*shown as stored"):
        assert_same(treeckpt.open(tmp_path, format="megatron")[name].read(), counting(8))


@pytest.mark.parametrize("name", sorted(file.name for file in ITERATION.iterdir()))
def test_a_missing_file_is_named(name, run):
    (run / "iter_0000003" / name).unlink()
    with pytest.raises(treeckpt.CorruptCheckpointError, match=f"{name} is missing") as caught:
        treeckpt.open(run)
    assert treeckpt.verify(run).problems == (str(caught.value),)


@pytest.mark.parametrize(("text", "reason"), [("4", "names the iteration 4"), ("../x", "should hold"), ("", "empty")])
def test_a_tracker_that_leads_nowhere_is_damage(text, reason, run):
    (run / "latest_checkpointed_iteration.txt").write_text(text)
    with pytest.raises(treeckpt.CorruptCheckpointError, match=reason):
        treeckpt.open(run)


def test_a_common_state_that_would_hide_an_array_is_refused(tmp_path):
    for number, common in enumerate([{"a.w": 1}, {"a": {"w": 1}}]):
        folder = write_megatron(tmp_path / str(number), {"a.w": counting(2)}, common)
        with pytest.raises(treeckpt.CorruptCheckpointError, match="does not belong with the arrays"):
            treeckpt.open(folder, format="megatron")


def test_other_backends_are_refused_by_name(tmp_path):
    (tmp_path / "iter_0000001/mp_rank_00").mkdir(parents=True)
    torch.save({}, tmp_path / "iter_0000001/mp_rank_00/model_optim_rng.pt")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("1")
    with pytest.raises(treeckpt.CheckpointError, match="file for each model-parallel rank"):
        treeckpt.open(tmp_path)
    (tmp_path / "iter_0000001/metadata.json").write_text('{"sharded_backend": "zarr"}')
    with pytest.raises(treeckpt.CheckpointError, match="backend 'zarr'"):
        treeckpt.open(tmp_path / "iter_0000001")
