"""One GPU: a snapshot beside a plain copy into pinned memory and beside DCP, then a durable save and a restore."""

import argparse
import pathlib
import shutil
import statistics
import tempfile
import time
import warnings

import torch
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from tests.benchmarks import asynchronous, core
from tests.benchmarks.measure import table
from tests.benchmarks.peers import TOOLS
from tests.benchmarks.shapes import gpt2_state

ROUNDS = 5


def seconds_of(function, *arguments):
    """The seconds that a call takes on an idle device, and what it returns."""
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def plain_copy(tensors, pinned):
    for name, tensor in tensors.items():
        pinned[name].copy_(tensor, non_blocking=True)
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=2.0)
    parser.add_argument("--device", default="cuda", help="with cpu, this only shows that the benchmark runs")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    state, tensors = gpt2_state(arguments.scale, arguments.device)
    pins, size = arguments.device != "cpu", sum(tensor.nbytes for tensor in tensors.values()) / 1e9
    pinned = {name: torch.empty(tensor.shape, pin_memory=pins) for name, tensor in tensors.items()}
    tools = {
        "treeckpt": asynchronous.Treeckpt(),
        "treeckpt, `overlap=True`": asynchronous.Treeckpt(overlap=True),
        "DCP, one pinned stager": asynchronous.DCP(
            async_stager=DefaultStager(StagingOptions(pins, False, False, pins))
        ),
    }
    times = {name: [] for name in ("Plain pinned copy", *tools)}
    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(scratch, "checkpoint")
        for _ in range(ROUNDS + 1):  # The first round allocates each tool's memory, and does not count.
            times["Plain pinned copy"].append(seconds_of(plain_copy, tensors, pinned)[0])
            for name, tool in tools.items():
                seconds, future = seconds_of(tool.save, state, tensors, folder)
                times[name].append(seconds)
                future.result()
                loaded = {key: torch.zeros(tensor.shape) for key, tensor in tensors.items()}
                tool.load(loaded, folder)
                assert all(torch.equal(loaded[key], pinned[key]) for key in tensors), name
                shutil.rmtree(folder)
        medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
        plain = medians["Plain pinned copy"]
        rows = [[name, f"{one:.3f}", f"{size / one:.1f}", f"{plain / one:.0%}"] for name, one in medians.items()]
        print(
            f"A snapshot of {size:.2f} GB. The target for treeckpt without overlap is 90% of the plain copy's rate.\n"
        )
        table(["", "Seconds blocked", "GB/s", "Of the plain copy's rate"], rows)
        core.report(
            "On the device", core.race({name: TOOLS[name]() for name in ("treeckpt", "DCP")}, tensors, folder, 3)
        )


if __name__ == "__main__":
    main()
