"""Averages five 4 GiB checkpoints into a model that is sharded over two ranks, against restoring each of them in turn.

It needs 20 GiB of disk, and memory for one copy of the model. Linux only.
"""

import argparse
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import treeckpt
from tests.benchmarks.measure import measured, table
from tests.launch import launch

COUNT, LAYERS, RANKS = 5, 4, 2
MOST_MIB = 256


def weight(number, layer, side):
    """A lazy matrix, so that no large one is in memory while the checkpoints are written."""
    rows, columns = torch.arange(side) * 0.37 + number, torch.arange(side) * 0.11 * (layer + 1)
    return treeckpt.lazy((side, side), torch.float32, lambda index: rows[index[0], None] + columns[index[1]])


def write_sources(folder, side, layers=LAYERS):
    paths = [f"{folder}/{number}" for number in range(COUNT)]
    for number, path in enumerate(paths):
        treeckpt.save({"model": {f"{n}.weight": weight(number, n, side) for n in range(layers)}}, path)
    return paths


def sharded_model(side, layers):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(side, side, bias=False) for _ in range(layers)))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().zero_()  # Its pages must be resident before the peak is measured.
    return model


def average(model, paths):
    models = [treeckpt.open(path)["model"] for path in paths]
    treeckpt.restore(model, treeckpt.pytree.map(lambda *arrays: sum(arrays) / len(arrays), *models))


def restore_each(model, paths):
    for path in paths:
        treeckpt.restore(model, path, at="model")


def run_on_a_rank(paths, side, layers=LAYERS):
    """The seconds and peak bytes of the five restores, and of the average. Rows at both ends of a shard are checked."""
    model = sharded_model(side, layers)
    results = []
    for function in restore_each, average:
        dist.barrier()
        results.append(measured(function, model, paths))
    for layer, parameter in enumerate(model.parameters()):
        local = parameter.detach().to_local()
        for row in 0, len(local) - 1:
            rows = [weight(number, layer, side)[dist.get_rank() * len(local) + row] for number in range(COUNT)]
            assert torch.equal(local[row], sum(rows) / COUNT), "the average is wrong"
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="the share of the full size")
    side = max(1, round(16384 * parser.parse_args().scale ** 0.5 / 64)) * 64
    print(f"{COUNT} checkpoints of {4 * LAYERS * side**2 / 2**30:.2f} GiB; the limit is {MOST_MIB} MiB for each rank")
    with tempfile.TemporaryDirectory() as folder:
        ranks = launch(RANKS, run_on_a_rank, write_sources(folder, side), side, timeout=1800)
    seconds = [max(rank[case][0] for rank in ranks) for case in (0, 1)]
    mib = [max(rank[case][1] for rank in ranks) / 2**20 for case in (0, 1)]
    names = ["restore each of the five", "restore their average"]
    rows = [
        [name, f"{seconds[n]:.2f}", f"{seconds[n] / seconds[0]:.2f}", f"{mib[n]:.0f}"] for n, name in enumerate(names)
    ]
    table(["case", "seconds", "ratio", "peak MiB beyond the model"], rows)
    if mib[1] > MOST_MIB:
        sys.exit("Over the limit.")


if __name__ == "__main__":
    main()
