"""The trees in `tests/data/format_1` and `format_2`. `python -m tests.store.golden` writes only those that are absent.

All arithmetic here is exact, so that any torch on any machine gives the same bits.
"""

import random
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import treeckpt
from tests.core.hooked import OldGain, changing, on_load, on_save
from tests.helpers import counting
from tests.launch import launch
from treeckpt.saving import copies

GOLDEN = Path(__file__).parents[1] / "data/format_1"
GOLDEN_2 = GOLDEN.with_name("format_2")
BACKING = "/nonexistent/backing"
"""The backing that the run with local copies names. No step was ever due in it."""
METADATA = {"loss": 0.25, "note": "é", "tags": ("a", 1)}
LOSSES = {1: 0.5, 2: 0.25, 3: float("nan")}
DTYPES = (
    "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64 complex128 "
    "float8_e4m3fn float8_e5m2 float8_e8m0fnu"
)


def training(steps):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    model.register_buffer("mask", counting(3), persistent=False)
    for number, tensor in enumerate([*model.parameters(), *model[1].buffers()]):
        tensor.data = counting(*tensor.shape, dtype=tensor.dtype, start=number * bool(steps))
    matrices, vectors = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
    optimizer = torch.optim.SGD([{"params": matrices}, {"params": vectors, "lr": 0.25}], lr=1, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": treeckpt.RNG(), "step": 0}
    for _ in range(steps):
        advance(state)
    return state


def advance(state):
    state["step"] += 1
    for parameter in state["model"].parameters():
        parameter.grad = counting(*parameter.shape, start=state["step"])
    state["optimizer"].step()
    state["scheduler"].step()


def seed(number):
    for function in (random.seed, np.random.seed, torch.manual_seed):
        function(number)


def draws():
    return random.random(), np.random.random(), torch.randint(1 << 30, ()).item()


def values():
    return {
        "dtypes": {name: counting(2, 3, dtype=getattr(torch, name), start=1) for name in DTYPES.split()},
        "shapes": [counting(), counting(0, 3), counting(2, 3, 4).permute(2, 0, 1)],
        "numpy": [np.arange(6, dtype=np.int16).reshape(2, 3), np.float32(1.5)],
        "parts": [counting(2, 3).to_sparse(), counting(2, 3).to_sparse_csr()],
        "scalars": [None, True, -(2**70), 0.1, -0.0, float("inf"), float("nan"), 1j, "é", "\ud800", b"\0\xff"],
        "torch": [torch.bfloat16, torch.device("cuda", 1)],
        "containers": [(), [], {}, (1, [2]), {1, 2}, frozenset("a"), {3: "int", (4, "a"): "tuple", "a/b.c": "str"}],
    }


def repetitive():
    """The first has a block of three stripes, and the last is packed."""
    return {"large": (counting(640, 1024) % 256), "small": counting(5)}


def shards():
    return {"rows": counting(7, 6), "grid": counting(5, 6, start=100), "replicated": counting(9, 8, start=200)}


def exported():
    return {"w": counting(2), "values": [b"x", 1j, {1}, (), 2**70]}


def write_one_process(path):
    state = training(2)
    seed(7)
    treeckpt.save(state, path, metadata=METADATA, options=treeckpt.Options(pack_below=32))


def write_sharded(path):
    line, square, rank = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2)), dist.get_rank()
    whole, cuts = shards(), (0, 1, 5, 7, 10)
    tree = {
        "rows": distribute_tensor(whole["rows"], line, [Shard(0)]),
        "grid": distribute_tensor(whole["grid"], square, [Shard(0), Shard(1)]),
        "replicated": distribute_tensor(whole["replicated"], line, [Replicate()]),
        "irregular": treeckpt.Sharded(counting(10)[cuts[rank] : cuts[rank + 1]], (10,), (cuts[rank],)),
    }
    treeckpt.save(
        tree | ({"last_stage": counting(2)} if rank == 3 else {}), path, options=treeckpt.Options(pack_below=0)
    )


def per_rank(start):
    norm = nn.BatchNorm1d(2)
    norm.running_mean += start
    loader = treeckpt.PerRank({"ids": counting(3, start=start), "position": start}, key=f"data{dist.get_rank()}")
    return {"norm": norm, "loader": loader, "rng": treeckpt.RNG()}


def write_per_rank(path):
    seed(dist.get_rank())
    treeckpt.save(per_rank(10 + dist.get_rank()), path)


def write_run(path):
    with treeckpt.CheckpointManager(path) as manager:
        for step, loss in LOSSES.items():
            manager.save(step, {"w": counting(2, start=step)}, metrics={"loss": loss})


def write_exports(path):
    for name, format in (("a.safetensors", "safetensors"), ("a.pt", "torch"), ("dcp", "dcp")):
        treeckpt.export(exported() | {"seen": treeckpt.PerRank({"ids": counting(2)})}, path / name, format=format)


def gains(cls):
    model = nn.Sequential(cls())
    model[0].gain.data = counting(4)
    return model


def negating_wrapper(start):
    """A wrapper whose pair of hooks stores the negative of a gain."""
    negate = changing("module.0.gain", torch.neg)
    wrapper = on_load(on_save(nn.DataParallel(gains(OldGain)), negate), negate)
    wrapper.module[0].gain.data += start
    return wrapper


def replicas(start):
    """On a mesh of 2 by 2, each rank holds values of its own."""
    mesh, own = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), start * dist.get_rank()
    rows = DTensor.from_local(counting(3, start=own), mesh, [Shard(0), Replicate()])
    return {"rows": rows, "whole": DTensor.from_local(counting(2, start=own), mesh, [Replicate(), Replicate()])}


def write_replicas(path):
    with warnings.catch_warnings(action="ignore"):
        treeckpt.save(replicas(10), path)


def on_nodes(step, rows=slice(None)):
    sharded = counting(6, 4, start=100 * step)
    own = treeckpt.Sharded(sharded[rows].clone(), (6, 4), (rows.start or 0, 0))
    return {"sharded": own, "replicated": counting(3, start=step), "step": step}


def write_local_copies(path):
    """Step 7 of a run on three nodes. The manifest gets made-up names in place of their machines and folders."""
    rank, options = dist.get_rank(), treeckpt.Options(local_copies=2, pack_below=32)
    lasting = treeckpt.CheckpointManager(BACKING, every_steps=100)
    with (
        mock.patch.object(copies, "place_of", lambda storage: f"node{rank}:/local/run/7"),
        treeckpt.CheckpointManager(path / f"node{rank}", options=options, backing=lasting) as manager,
    ):
        manager.save(7, on_nodes(7, slice(2 * rank, 2 * rank + 2)), metrics={"loss": 0.5})


WRITERS_2 = {
    "wrapper_hooks": lambda path: treeckpt.save(negating_wrapper(1), path),
    "replicas": lambda path: launch(4, write_replicas, path),
}
WRITERS = {
    "versions": lambda path: treeckpt.save(gains(OldGain), path),
    "one_process": write_one_process,
    "packed": lambda path: treeckpt.save(values(), path, options=treeckpt.Options(chunk_bytes=256)),
    "compressed": lambda path: treeckpt.save(repetitive(), path, options=treeckpt.Options(compression="zstd")),
    "sharded": lambda path: launch(4, write_sharded, path),
    "per_rank": lambda path: launch(2, write_per_rank, path),
    "run": write_run,
    "exports": write_exports,
    "local_copies": lambda path: launch(3, write_local_copies, path),
}

if __name__ == "__main__":
    from tests.store import golden  # Ranks find their functions by this name.

    for folder, writers in ((GOLDEN, golden.WRITERS), (GOLDEN_2, golden.WRITERS_2)):
        for name, write in writers.items():
            if not (folder / name).exists():
                write(folder / name)
