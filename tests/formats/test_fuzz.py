"""Damaged files of other tools give a tree or a `CheckpointError`, in bounded time and memory.

Where there is a tree, it must be right as far as its format can tell:

- A file is lost, or repeated under another rank's number: all values are the saved ones.
- Two files are swapped: all arrays have their saved shapes. Not all rank files say whose they are.
- Bytes change in a file with CRCs: all but the arrays' values is as saved, and those too unless `verify` objects.
- Anything else changes, which no checksum shows: the tree can be read. Where `torch.load` or the safetensors library
  reads the file too, the tensors are equal to theirs.

The cases are fixed. With TREECKPT_FUZZ_SECONDS set, each format gets new ones for that long.
"""

import argparse
import collections
import itertools
import json
import re
import shutil
from random import Random

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load, save_file
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import ShardMetadata, init_from_local_shards
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import treeckpt
from tests.formats.orbax_writer import write_orbax
from tests.formats.test_cases import CASES, DATA
from tests.formats.writers import tutel_local, write_zero
from tests.fuzzing import SECONDS, assert_no_faults, changed, read_all
from tests.helpers import counting, raw
from tests.launch import launch
from tests.mutations import in_bytes, in_content


def tensors():
    base = counting(3, 4)
    return {"a": base, "view": base.T[1:], "half": counting(5).bfloat16(), "one": torch.tensor(7), "none": base[:0]}


def objects():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.SGD(model.parameters())
    return {
        "live": [model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)],
        "parts": [counting(2, 2).to_sparse(), torch.quantize_per_tensor(counting(2), 0.5, 1, torch.qint8)],
        "views": [counting(2).expand(3, 2), counting(2).cfloat().conj(), counting(2, dtype=torch.uint16)],
        "numpy": [np.arange(4).reshape(2, 2), np.float32(2), np.str_("é")],
        "others": [argparse.Namespace(a={1}), collections.deque([b"x", 1j]), torch.device("cpu"), torch.Size([2])],
    }


def write_torch(folder, zipped):
    torch.save(tensors(), folder / "tensors.pt", _use_new_zipfile_serialization=zipped)
    for protocol in (2, 5):
        torch.save(
            objects(), folder / f"{protocol}.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped
        )


def write_safetensors(folder):
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors().items()}, folder / "tensors.safetensors")


def write_huggingface(folder):
    homes = {name: f"model-0000{number}-of-00002.safetensors" for number, name in enumerate("ab", 1)}
    (folder / "model").mkdir()
    for number, (name, home) in enumerate(homes.items()):
        save_file({name: counting(2, start=number)}, folder / "model" / home, {"format": "pt"})
    index = {"metadata": {"total_size": 16}, "weight_map": homes}
    (folder / "model/model.safetensors.index.json").write_text(json.dumps(index))


def write_exports(folder):
    tree = {"w": counting(2), "seen": treeckpt.PerRank({"w": counting(2), "n": 2**70}), "values": [b"x", 1j, {1}, ()]}
    for name, format in (("a.safetensors", "safetensors"), ("a.pt", "torch"), ("dcp", "dcp")):
        treeckpt.export(tree, folder / name, format=format)


def write_dcp(folder):
    mesh = init_device_mesh("cpu", (2,))
    sharded = {f"w{dim}": distribute_tensor(counting(3, 4), mesh, [Shard(dim)]) for dim in (0, 1)}
    dcp.save({"model": sharded, "list": [torch.tensor(1), {"betas": (0.9, 0.99)}]}, checkpoint_id=folder / "dcp")


def write_small_zero(folder):
    """Nearly all of these files is layout, where most of a real one is configuration."""
    for stage in (2, 3):
        write_zero(folder / str(stage), [{"w": counting(2, 3), "b": counting(3)}], stage, 2)


def write_small_tutel(folder):
    shapes = {"fc1_w": (1, 2, 3), "fc2_w": (1, 2, 3), "fc2_bias": (1, 3)}
    whole = {f"experts.batched_{key}": counting(*shape) for key, shape in shapes.items()}
    (folder / "moe").mkdir()
    for rank in range(2):
        model = {name: tutel_local(name, tensor, rank, 2, legacy=True) for name, tensor in whole.items()}
        optimizer = {"state": {0: {"m": model["experts.batched_fc1_w"] + 1}}, "param_groups": [{"params": [0]}]}
        tree = {"model": model | {"gates.0.wg.weight": counting(1, 3)}, "optimizer": optimizer}
        torch.save(tree, folder / f"moe/{rank}-of-2.ckpt")


def write_npz(folder):
    numbers = {"w": np.asfortranarray(counting(3, 4).numpy()), "big": np.arange(3, dtype=">i2"), "one": np.float16(1)}
    for save in (np.savez, np.savez_compressed):
        save(folder / f"{save.__name__}.npz", **numbers, name=["a", "é"], config={"lr": 0.1})


def write_torchscript(folder):
    module = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).eval()
    module.tables = [counting(2)]
    torch.jit.save(torch.jit.script(module), folder / "script.pt")


def write_small_orbax(folder):
    """OCDBT's checksums leave little to get past, so most of these have a file for each key."""
    arrays = {"w": counting(3, 5).numpy(), "one": np.array(7)}
    for number, (version, compress) in enumerate(itertools.product((2, 3), (True, False))):
        write_orbax(folder / str(number), arrays, 2, version=version, compress=compress)
    write_orbax(folder / "ocdbt", arrays, 2, ocdbt=True, version=3)


def write_rank_files(folder):
    """DTensors on a mesh with replicas, and a ShardedTensor, as FSDP1 makes them."""
    mesh, rank = init_device_mesh("cpu", (1, 2)), torch.distributed.get_rank()
    own = LocalShard(counting(2, start=2 * rank), ShardMetadata([2 * rank], [2], f"rank:{rank}/cpu"))
    tree = {
        "rows": distribute_tensor(counting(3, 4), mesh, [Replicate(), Shard(0)]),
        "copies": distribute_tensor(counting(2), mesh, [Shard(0), Replicate()]),
        "older": init_from_local_shards([own], 4),
        "rest": {"step": 3, "seen": counting(1, start=rank)},
    }
    (folder / "ranks").mkdir(exist_ok=True)
    torch.save(tree, folder / f"ranks/rank{rank}.pt")


WRITERS = {
    "zip": lambda folder: write_torch(folder, True),
    "older": lambda folder: write_torch(folder, False),
    "safetensors": write_safetensors,
    "huggingface": write_huggingface,
    "exports": write_exports,
    "dcp": lambda folder: launch(2, write_dcp, folder),
    "small_zero": write_small_zero,
    "small_tutel": write_small_tutel,
    "npz": write_npz,
    "torchscript": write_torchscript,
    "small_orbax": write_small_orbax,
    "rank_files": lambda folder: launch(2, write_rank_files, folder),
}
REAL = {
    "zero": ["ds_zero2_aligned_roundrobin", "ds_zero2_elastic", "ds_zero3_subgroups"],
    "tutel": ["tutel_current", "tutel_legacy_sharded"],
    "swin": ["swin_moe", "swin_moe_final"],
}
SLOW = {
    "megatron": ["megatron_tp2"],
    "verl": ["verl_fsdp2"],
    "orbax": ["orbax_ocdbt", "orbax_manager"],
}
"""The samples that tests/integrations/test_fuzz.py damages."""


def files_in(folder):
    return sorted(file for file in folder.rglob("*") if file.is_file())


def samples(format, folder):
    """The path of each sound checkpoint, and its files."""
    if format in WRITERS:
        WRITERS[format](folder)
        return [(path, files_in(path) or [path]) for path in sorted(folder.iterdir())]
    found = []
    for name in (REAL | SLOW)[format]:
        given = CASES[name].get("checkpoint_with_optimizer" if format == "tutel" else "checkpoint")
        top = given.partition("/")[0]
        copy = shutil.copytree(DATA / name / top, folder / name / top)
        found.append((folder / name / given, files_in(copy)))
    return found


def damage(random, files):
    """The kind of damage, and the new content of each file that it changes. A file with `None` is lost."""
    file, other = random.choice(files), random.choice(files)
    kind = random.choice(["bytes"] * 3 + ["content"] * 6 + ["lost", "swapped", "repeated"] * (file != other))
    if kind == "bytes":
        return "crc" if file.read_bytes().startswith(b"PK") else kind, {file: in_bytes(random, file.read_bytes())}
    if kind == "content":  # Half the time it is the same in every rank's file, and so gets past their comparison.
        siblings = [one for one in files if re.sub(r"\d", "", one.name) == re.sub(r"\d", "", file.name)]
        seed, chosen = random.random(), random.choice([[file], siblings])
        return kind, {one: in_content(Random(seed), one.read_bytes()) for one in chosen}
    if kind == "swapped":
        return kind, {file: other.read_bytes(), other: file.read_bytes()}
    twin = file.with_name(re.sub(r"\d+", str(random.choice([9, 99_999, 10**20])), file.name, count=1))
    return kind, {file: None} if kind == "lost" else {twin: file.read_bytes()}


def read_by_its_library(path):
    try:
        found = load(path.read_bytes()) if path.suffix == ".safetensors" else torch.load(path, weights_only=True)
        return {name: (tensor.shape, tensor.dtype, raw(tensor)) for name, tensor in found.items()}
    except Exception:
        return {}


def judge(path, kind, saved):
    is_sound = False
    try:
        is_sound = treeckpt.verify(path).ok
        shapes, others, values = found = read_all(path)
    except treeckpt.CheckpointError:
        assert not (is_sound and kind in ("crc", "lost", "repeated")), "verify passes what cannot be read"
        raise
    if kind in ("lost", "repeated") or (kind == "crc" and is_sound):
        assert found == saved
    elif kind in ("crc", "swapped"):
        # Where the CRC itself is damaged, a value that all ranks share is taken for each rank's own.
        assert {name: shapes.get(name) or shapes[f"{name}.0"] for name in saved[0]} == saved[0]
        assert kind == "swapped" or others == saved[1]
    elif path.stem == "tensors":
        theirs = read_by_its_library(path)
        assert all((*shapes[name], values[name]) == theirs[name] for name in theirs.keys() & shapes.keys())


def prepare(checkpoints):
    saved = {path: read_all(path) for path, _ in checkpoints}

    def attempt(random):
        path, files = random.choice(checkpoints)
        kind, contents = damage(random, files)
        with changed(contents):
            judge(path, kind, saved[path])

    return attempt


@pytest.mark.timeout(300 + SECONDS)
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("format", [*WRITERS, *REAL])
def test_damage_gives_the_right_tree_or_an_error(tmp_path, format):
    assert_no_faults(format, prepare, samples(format, tmp_path))
