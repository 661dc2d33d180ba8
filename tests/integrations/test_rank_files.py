"""Files in which real ranks saved their own shards, as verl does, against the same training in one process."""

import copyreg
import json
import pickle
import shutil
import types
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import treeckpt
from tests.helpers import assert_same, counting
from tests.launch import launch
from tests.ranks.layouts import Model, fsdp1, mesh, state_of, train

SIZE = 4
FSDP1 = ["fsdp1", "fsdp1_orig", "fsdp1_hybrid", "fsdp1_mesh"]
FSDP2 = ["fsdp2", "hsdp", "fsdp2_tp"]


def save_as_verl(folder, state, version):
    folder.mkdir(exist_ok=True)
    if version == 1:
        FSDP.set_state_dict_type(state["model"], StateDictType.SHARDED_STATE_DICT)
    extra = {"lr_scheduler": state["scheduler"].state_dict(), "rng": {"cpu": torch.get_rng_state()}}
    kinds = {"model": state["model"].state_dict(), "optim": state["optimizer"].state_dict(), "extra_state": extra}
    for kind, value in kinds.items():
        torch.save(value, folder / f"{kind}_world_size_{SIZE}_rank_{dist.get_rank()}.pt")
    if dist.get_rank() == 0:
        (folder / "fsdp_config.json").write_text(json.dumps({"FSDP_version": version, "world_size": SIZE}))


def build(layout, seed):
    if layout != "fsdp1_mesh":
        return state_of(layout, seed)
    model = fsdp1(Model(seed), device_mesh=mesh("dp"))  # With a mesh, as verl has, FSDP1 saves DTensors.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, foreach=False)
    return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)}


def save_own(folder, tree, **settings):
    folder.mkdir(exist_ok=True)
    torch.save(tree, folder / f"rank{dist.get_rank()}.pt", **settings)


def pickling_meshes_as(attributes):
    """A `pickle_module` that gives a mesh the attributes which it has in an earlier release of torch."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, value):
            if not isinstance(value, DeviceMesh):
                return NotImplemented
            state = attributes(value) | {"_coordinate_on_dim": list(value.get_coordinate())}
            return copyreg.__newobj__, (DeviceMesh,), state

    return types.SimpleNamespace(Pickler=Pickler, __name__="pickle")


def save_others(folder):
    rank, grid = dist.get_rank(), mesh("a", "b")
    placements = {"both": [Shard(0), Shard(1)], "twice": [Shard(1), Shard(1)], "copies": [Replicate(), Replicate()]}
    tensors = {name: distribute_tensor(counting(5, 7), grid, value) for name, value in placements.items()}
    interleaved = counting(16).view(2, 4, 2)[:, rank].flatten()
    tensors["strided"] = DTensor.from_local(interleaved, mesh("dp"), [_StridedShard(0, split_factor=2)])
    tensors["turned"] = distribute_tensor(counting(5, 7), DeviceMesh("cpu", [[0, 2], [1, 3]]), [Shard(0), Shard(1)])
    save_own(folder / "placements", {"tensors": tensors, "listed": [tensors["both"], 1], "seen": [rank], "step": 3})
    two = {"both": tensors["both"], "turned": tensors["turned"]}
    save_own(folder / "tensor_of_ranks", two, pickle_module=pickling_meshes_as(lambda own: {"mesh": own.mesh}))
    nested = pickling_meshes_as(lambda own: {"_layout": types.SimpleNamespace(shape=(2, (1, 2)))})
    save_own(folder / "nested_layout", two, pickle_module=nested)
    save_own(folder / "older_file", two, _use_new_zipfile_serialization=False)
    stage = rank // 2
    save_own(folder / "pipeline", {f"stage{stage}": distribute_tensor(counting(3) + stage, grid["b"], [Shard(0)])})
    save_own(folder / "experts", {"w": distribute_tensor(counting(3) + stage, grid["b"], [Shard(0)])})
    buffers = {"norm.running_mean": counting(2) + rank, "tokens": counting(2) * rank}
    save_own(folder / "buffers", {"w": tensors["both"]} | buffers)
    save_own(folder / "partial", {"w": DTensor.from_local(counting(2), mesh("dp"), [Partial()])})
    dist.barrier()
    template = {"w": distribute_tensor(torch.zeros(5, 7), mesh("dp"), [Shard(1)])}
    template |= {name: torch.zeros(2) for name in buffers}
    with pytest.warns(treeckpt.CheckpointWarning, match="not sharded: tokens"):
        restored = treeckpt.restore(template, folder / "buffers")
    assert_same(restored | {"w": restored["w"].full_tensor()}, {"w": counting(5, 7)} | buffers)


def save_all(folder):
    """For each layout, this rank's own optimizer state. FSDP2's files are also resumed on another mesh."""
    moments = {}
    for layout in FSDP1 + FSDP2:
        state = build(layout, 0)
        train(state, range(2))
        torch.manual_seed(dist.get_rank())
        save_as_verl(folder / layout, state, 1 if layout in FSDP1 else 2)
        dist.barrier()
        if layout in FSDP1:
            moments[layout] = state["optimizer"].state_dict()["state"]
            continue
        fresh = build("hsdp" if layout == "fsdp2" else "fsdp2", 1)
        extra = {"lr_scheduler": fresh["scheduler"], "rng": {"cpu": torch.zeros_like(torch.get_rng_state())}}
        template = {"model": fresh["model"], "optimizer": fresh["optimizer"], "extra_state": extra}
        restored = treeckpt.restore(template, folder / layout)
        assert_same(restored["extra_state"]["rng"]["cpu"], torch.manual_seed(dist.get_rank()).get_state())
        assert train(fresh, range(2, 4)) == pytest.approx(train(state, range(2, 4)), rel=1e-12)
        save_as_verl(folder / f"{layout}_later", state, 2)
    save_others(folder)
    return moments


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rank_files")
    return folder, launch(SIZE, save_all, folder, timeout=280)


@pytest.fixture(scope="module")
def alone():
    state = state_of("plain", 0)
    train(state, range(2))
    return state


@pytest.mark.parametrize("layout", FSDP2)
def test_fsdp2_has_the_weights_and_moments_of_one_process(layout, saved, alone):
    tree = treeckpt.restore(None, saved[0] / layout)
    torch.testing.assert_close(dict(tree["model"]), dict(alone["model"].state_dict()))
    torch.testing.assert_close(tree["optimizer"]["state"], alone["optimizer"].state_dict()["state"])
    assert treeckpt.verify(saved[0] / layout).ok


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize("layout", FSDP1)
def test_fsdp1_has_whole_weights_and_each_ranks_flat_moments(layout, has_config, saved, alone, tmp_path):
    folder = shutil.copytree(saved[0] / layout, tmp_path / "actor")
    if not has_config:
        (folder / "fsdp_config.json").unlink()
    with pytest.warns(treeckpt.CheckpointWarning, match="flat buffers without names.*shown as stored"):
        checkpoint = treeckpt.open(folder)
    model = treeckpt.restore(Model(1), checkpoint, at="model")
    torch.testing.assert_close(model.state_dict(), alone["model"].state_dict())
    state = treeckpt.restore(None, checkpoint, at="optimizer.state")
    for rank, moments in enumerate(saved[1]):
        for position, slots in moments[layout].items():
            assert_same(state[position]["exp_avg"][rank], slots["exp_avg"])
            assert state[position]["step"] == 2
    fresh = state_of("plain", 1)
    with pytest.raises(treeckpt.MismatchError):
        treeckpt.restore(
            {"model": fresh["model"], "optimizer": fresh["optimizer"]}, checkpoint, allow_extra="extra_state"
        )


@pytest.mark.parametrize(
    ("ours", "theirs", "kind"),
    [
        ("hsdp", "hsdp_later", "model"),
        ("fsdp2", "fsdp2_later", "optim"),
        ("fsdp2", "fsdp2_later", "extra_state"),
        ("fsdp2", "hsdp", "model"),
        ("fsdp2", "fsdp1", "model"),
        ("fsdp2", "fsdp1", "optim"),
    ],
)
def test_a_file_of_another_save_is_refused_by_name(ours, theirs, kind, saved, tmp_path):
    folder, name = shutil.copytree(saved[0] / ours, tmp_path / "actor"), f"{kind}_world_size_4_rank_2.pt"
    shutil.copy(saved[0] / theirs / name, folder)
    with pytest.raises(treeckpt.CorruptCheckpointError, match=f"{name} .*not from one save"):
        treeckpt.open(folder)


def test_any_placement_gives_the_whole_tensor(saved):
    tensors = dict.fromkeys(["both", "twice", "copies", "turned"], counting(5, 7)) | {"strided": counting(16)}
    expected = {
        "tensors": tensors,
        "listed": [counting(5, 7), 1],
        "seen": {rank: [rank] for rank in range(4)},
        "step": 3,
    }
    assert_same(treeckpt.restore(None, saved[0] / "placements"), expected)
    assert_same(treeckpt.restore(None, saved[0] / "pipeline"), {"stage0": counting(3), "stage1": counting(3) + 1})


@pytest.mark.parametrize("name", ["tensor_of_ranks", "nested_layout", "older_file"])
def test_the_pickles_of_earlier_releases_of_torch_open_and_a_repeated_file_is_named(name, saved, tmp_path):
    folder = shutil.copytree(saved[0] / name, tmp_path / name)
    assert_same(treeckpt.restore(None, folder), {"both": counting(5, 7), "turned": counting(5, 7)})
    shutil.copy(folder / "rank1.pt", folder / "rank3.pt")
    with pytest.raises(treeckpt.CorruptCheckpointError, match=r"rank3\.pt (holds the same part|was written by rank 1)"):
        treeckpt.open(folder)


def test_one_process_gets_the_first_ranks_buffers(saved):
    with warnings.catch_warnings(action="ignore"):
        assert_same(treeckpt.restore(None, saved[0] / "buffers")["norm.running_mean"], counting(2))


@pytest.mark.parametrize(("name", "reason"), [("partial", "placed as Partial"), ("experts", "their copies of w")])
def test_files_that_hold_no_one_tensor_are_refused(name, reason, saved):
    with pytest.raises(treeckpt.CheckpointError, match=reason):
        treeckpt.open(saved[0] / name)


@pytest.mark.parametrize("name", ["placements", "pipeline"])
@pytest.mark.parametrize("rank", range(SIZE))
def test_a_missing_file_is_named(name, rank, saved, tmp_path):
    folder = shutil.copytree(saved[0] / name, tmp_path / name)
    (folder / f"rank{rank}.pt").unlink()
    with pytest.raises(treeckpt.CorruptCheckpointError, match=rf"rank{rank}\.pt is missing"):
        treeckpt.open(folder)


def test_the_files_of_one_replica_or_stage_open_with_a_warning(saved, tmp_path):
    for rank in range(2):
        shutil.copy(saved[0] / f"pipeline/rank{rank}.pt", tmp_path)
        shutil.copy(saved[0] / f"hsdp/model_world_size_4_rank_{rank}.pt", tmp_path / f"model_rank{rank}.pt")
    with pytest.warns(treeckpt.CheckpointWarning, match=r"only 2 of 4 ranks.*/rank2\.pt is missing"):
        assert list(treeckpt.open(tmp_path / "rank{rank}.pt")) == ["stage0"]
    with pytest.warns(treeckpt.CheckpointWarning, match=r"only 2 of 4 ranks.*/model_rank2\.pt is missing"):
        replica = treeckpt.restore(None, tmp_path / "model_rank{rank}.pt")
    assert_same(dict(replica), dict(treeckpt.restore(None, saved[0] / "hsdp", at="model")))
