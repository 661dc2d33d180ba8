"""Which reader a path gets, files that change after opening, and what ranks agree on."""

import io
import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import treeckpt
from tests.formats.test_cases import DATA
from tests.formats.writers import write_zero
from tests.helpers import assert_same, counting
from tests.launch import launch
from treeckpt.formats import detect


def test_native_comes_first_and_format_picks_another(tmp_path):
    save_file({"w": counting(1)}, tmp_path / "model.safetensors")
    torch.save({"w": counting(2)}, tmp_path / "pytorch_model.bin")
    assert treeckpt.open(tmp_path).format == "safetensors"
    write_zero(tmp_path, [{"w": counting(3)}], 3, 1)
    assert treeckpt.open(tmp_path).format == "deepspeed"
    treeckpt.save({"w": counting(4)}, tmp_path)
    sizes = {
        name: len(treeckpt.open(tmp_path, format=name)["w"]) for name in (None, "treeckpt", "safetensors", "torch")
    }
    assert sizes == {None: 4, "treeckpt": 4, "safetensors": 1, "torch": 2}
    with pytest.raises(treeckpt.CheckpointNotFoundError, match="no dcp checkpoint"):
        treeckpt.open(tmp_path, format="dcp")
    with pytest.raises(treeckpt.CheckpointError, match=r"no format called 'onnx'.*deepspeed"):
        treeckpt.open(tmp_path, format="onnx")


def test_content_counts_for_more_than_the_suffix(tmp_path):
    torch.save({"w": counting(2)}, tmp_path / "a.safetensors")
    save_file({"w": counting(2)}, tmp_path / "a.pt")
    assert [treeckpt.open(tmp_path / name).format for name in ("a.safetensors", "a.pt")] == ["torch", "safetensors"]
    with pytest.raises(treeckpt.CorruptCheckpointError, match=r"not a torch\.save file"):
        treeckpt.open(tmp_path / "a.pt", format="torch")
    with pytest.raises(treeckpt.CheckpointNotFoundError):
        treeckpt.open(tmp_path / "a.pt", format="treeckpt")


@pytest.mark.parametrize("verb", [treeckpt.open, treeckpt.verify, lambda path: treeckpt.restore(None, path)])
def test_what_is_no_checkpoint_is_told_apart(tmp_path, verb):
    treeckpt.save({"w": counting(2)}, tmp_path / "run/1")
    treeckpt.save({"w": counting(2)}, tmp_path / "unfinished")
    (tmp_path / "unfinished/treeckpt.json").unlink()
    (tmp_path / "notes.txt").write_text("hello")
    os.mkfifo(tmp_path / "pipe.pt")
    reasons = {"run": "holds some", "unfinished": "unfinished save", "none.pt": "does not exist"}
    reasons |= {"notes.txt": "not a checkpoint", "pipe.pt": "not a checkpoint", "notes.txt/x": "does not exist"}
    reasons |= {"run/1/treeckpt.json": "Pass its folder"}
    for name, reason in reasons.items():
        with pytest.raises(treeckpt.CheckpointNotFoundError, match=reason):
            verb(tmp_path / name)


def test_an_open_file_is_no_path():
    with pytest.raises(treeckpt.CheckpointError, match="not a BytesIO"):
        treeckpt.open(io.BytesIO())


@pytest.mark.parametrize("name", ["model.bin", "model.safetensors", "weights"])
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(treeckpt.CorruptCheckpointError, match=f"{name} is a Git LFS pointer"):
        treeckpt.open(tmp_path / name)


def test_a_native_checkpoint_opens_without_the_readers(tmp_path):
    treeckpt.save({"w": counting(2)}, tmp_path)
    code = f"import sys, treeckpt; treeckpt.open({str(tmp_path)!r}); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def replace(path):
    torch.save({"w": counting(9, start=1)}, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)


def rewrite(path):
    torch.save({"w": counting(9, start=1)}, path)
    os.utime(path, ns=(0, 0))  # The clock may not have moved on since the first write.


@pytest.mark.parametrize("change", [replace, rewrite, os.unlink, lambda path: os.truncate(path, 10)])
def test_a_file_that_changes_after_opening_is_not_read(tmp_path, change):
    torch.save({"w": counting(9)}, tmp_path / "a.pt")
    checkpoint = treeckpt.open(tmp_path / "a.pt")
    assert_same(checkpoint["w"].read(), counting(9))
    change(tmp_path / "a.pt")
    with pytest.raises(treeckpt.CheckpointChangedError, match=r"a\.pt"):
        treeckpt.restore(None, checkpoint)


def test_a_link_or_working_folder_that_moves_on_changes_nothing(tmp_path, monkeypatch):
    for step in (1, 2):
        torch.save({"w": counting(2, start=step)}, tmp_path / f"{step}.ckpt")
    (tmp_path / "last.ckpt").symlink_to("1.ckpt")
    monkeypatch.chdir(tmp_path)
    checkpoint = treeckpt.open("last.ckpt")
    (tmp_path / "last.ckpt").unlink()
    (tmp_path / "last.ckpt").symlink_to("2.ckpt")
    monkeypatch.chdir(tmp_path.parent)
    assert_same(checkpoint["w"].read(), counting(2, start=1))


def restore_after_failures(folder):
    errors = []
    for name in ("none", "cut.pt", "zero"):
        try:
            template = distribute_tensor(torch.zeros(5, 7), init_device_mesh("cpu", (3,)), [Shard(1)])
            return errors, treeckpt.restore(template, folder / name, at="model.w").full_tensor()
        except treeckpt.CheckpointError as error:
            errors.append((type(error), str(error)))


def test_ranks_get_one_ordinary_error_and_then_their_shards(tmp_path):
    write_zero(tmp_path / "zero", [{"w": counting(5, 7)}], 3, 2)
    (tmp_path / "cut.pt").write_bytes(b"PK\x03\x04")
    results = launch(3, restore_after_failures, tmp_path)
    assert [kind for kind, _ in results[0][0]] == [treeckpt.CheckpointNotFoundError, treeckpt.CorruptCheckpointError]
    for errors, whole in results:
        assert errors == results[0][0]
        assert_same(whole, counting(5, 7))


def restore_while_replaced(path):
    """Rank 0 opens the old file, and rank 1 the new one."""
    read = detect.read

    def in_turn(*args):
        if dist.get_rank() == 1:
            path.with_suffix(".new").replace(path)
        return read(*args)

    detect.read = in_turn
    with pytest.raises(treeckpt.CheckpointError, match="changed or deleted"):
        treeckpt.restore({"w": torch.zeros(2)} if dist.get_rank() else {}, path)


def test_ranks_never_restore_two_versions_of_a_file(tmp_path):
    save_file({"w": counting(2)}, tmp_path / "a.safetensors")
    save_file({"w": counting(2, start=5)}, tmp_path / "a.new")
    launch(2, restore_while_replaced, tmp_path / "a.safetensors")


def test_a_folder_of_torch_files_lists_them(tmp_path):
    for name in ("best.pt", "last.ckpt"):
        torch.save({"w": counting(2)}, tmp_path / name)
    with pytest.raises(treeckpt.CheckpointNotFoundError, match=r"best\.pt, last\.ckpt"):
        treeckpt.open(tmp_path)


def test_a_trainers_folder_that_lost_its_state_points_to_its_weights(tmp_path):
    save_file({"w": counting(3)}, tmp_path / "model.safetensors")
    next(write_zero(tmp_path, [{"w": counting(3)}], 3, 1).glob("tag/*optim*")).unlink()
    with pytest.raises(treeckpt.CorruptCheckpointError, match=r"(?s)optim_states\.pt is missing.*model\.safetensors"):
        treeckpt.open(tmp_path)


def test_rank_files_without_experts_do_not_hide_the_weights(tmp_path):
    save_file({"w": counting(3)}, tmp_path / "model.safetensors")
    for rank in range(2):
        torch.save({"position": rank}, tmp_path / f"loader-{rank}-of-2.pt")
    assert_same(treeckpt.restore(None, tmp_path), {"w": counting(3)})
    assert treeckpt.open(tmp_path, format="tutel").tree == {"position": {0: 0, 1: 1}}


@pytest.mark.parametrize("case", ["orbax_ocdbt/ckpt", "verl_fsdp2/ckpt/global_step_3/actor"])
def test_verify_checks_the_weights_that_a_folder_opens_as_beside_a_fuller_format(tmp_path, case):
    shutil.copytree(DATA / case, tmp_path, dirs_exist_ok=True)
    weights, values = tmp_path / "pytorch_model.bin", counting(100)
    torch.save({"w": values}, weights)
    assert treeckpt.open(tmp_path).format == "torch" and treeckpt.verify(tmp_path).ok
    weights.write_bytes(weights.read_bytes().replace(values.numpy().tobytes(), bytes(values.nbytes)))
    (problem,) = treeckpt.verify(tmp_path).problems
    assert "pytorch_model.bin" in problem and "CRC" in problem


@pytest.mark.parametrize("content", ["notes", '{"author": "Ada"}'])
def test_a_file_with_the_name_of_orbaxs_is_no_damage_to_the_weights_beside_it(tmp_path, content):
    save_file({"w": counting(3)}, tmp_path / "model.safetensors")
    (tmp_path / "_METADATA").write_text(content)
    assert treeckpt.verify(tmp_path).ok
