"""How long an asynchronous save blocks, and how much it slows training, beside DCP and torch_checkpointing.

The training is a loop of small matrix products on one thread. Its many short calls make it feel every wait for the
interpreter's lock, as a loop that launches GPU kernels does. A quarter of a second after each save, as after a forward
and a backward pass, the saved optimizer takes a step, and every saved tensor is changed.
"""

import argparse
import contextlib
import logging
import os
import shutil
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import treeckpt
from tests.benchmarks.measure import table
from tests.benchmarks.peers import checkpointing_manager, each_file
from tests.benchmarks.shapes import gpt2_state

SECONDS_TO_THE_STEP = 0.25


def trainer():
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.0), torch.randn(64, 256)

    def train(until):
        """Take steps until `until()` is true, and return how many."""
        steps = 0
        while not until():
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
            steps += 1
        return steps

    return train


def after(seconds):
    end = time.perf_counter() + seconds
    return lambda: time.perf_counter() > end


class Treeckpt:
    """It is given the model and the optimizer. The other tools get a ready dict of their tensors."""

    lock = contextlib.nullcontext

    def __init__(self, **settings):
        self.options = treeckpt.Options(**settings)

    def save(self, state, tensors, path):
        return treeckpt.save_async(state, path, options=self.options)

    def load(self, tensors, path):
        treeckpt.restore(tensors, path, inplace=True, allow_extra="optimizer.param_groups")


class DCP:
    lock = contextlib.nullcontext

    def __init__(self, **settings):
        self.settings = settings

    def save(self, state, tensors, path):
        return dcp.async_save(tensors, checkpoint_id=path, no_dist=True, **self.settings)

    def load(self, tensors, path):
        dcp.load(tensors, checkpoint_id=path, no_dist=True)


class TorchCheckpointing:
    """It copies on a thread and writes from another process. It does not call fsync, so that is added."""

    def __init__(self):
        self.manager, self.syncing = checkpointing_manager(is_async=True), ThreadPoolExecutor(1)
        self.lock = self.manager.lock

    def save(self, state, tensors, path):
        written = self.manager.save(str(path), {"state": tensors})
        return self.syncing.submit(lambda: (written.result(), each_file(path, os.fsync)))

    def load(self, tensors, path):
        self.manager.load(str(path), into={"state": tensors})


def measure(tool, state, tensors, path, train):
    """The seconds blocked, those until the write ends, the training's speed meanwhile, and the seconds of it lost."""
    corners = [tensor.view(-1)[-1:] for tensor in tensors.values()]
    rate = train(after(0.5))
    start = time.perf_counter()
    future = tool.save(state, tensors, path)
    blocked = time.perf_counter() - start
    steps = train(after(SECONDS_TO_THE_STEP))
    with tool.lock():
        state["optimizer"].step()  # It has no gradients, so it only waits.
        torch._foreach_neg_(corners)
    steps += train(future.done)
    seconds = time.perf_counter() - start
    future.result()
    torch._foreach_neg_(corners)
    rate += train(after(0.5))
    return blocked, seconds - blocked, steps / rate / (seconds - blocked), seconds - steps / rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    state, tensors = gpt2_state(arguments.scale, arguments.device)
    loaded = {name: torch.empty_like(tensor) for name, tensor in tensors.items()}
    stager = DefaultStager(StagingOptions(arguments.device != "cpu", False, False, False))
    tools = {
        "treeckpt": Treeckpt(),
        "treeckpt, `overlap=True`": Treeckpt(overlap=True),
        "DCP": DCP(),
        "DCP, one `DefaultStager` for all saves": DCP(async_stager=stager),
        "torch_checkpointing": TorchCheckpointing(),
    }
    train, results = trainer(), {name: [] for name in tools}
    with tempfile.TemporaryDirectory() as directory, contextlib.closing(tools["torch_checkpointing"].manager):
        for number in range(arguments.rounds + 1):  # The first round allocates each tool's memory, and does not count.
            for name, tool in tools.items():
                path = Path(directory, str(number))
                results[name].append(measure(tool, state, tensors, path, train))
                torch._foreach_zero_(list(loaded.values()))
                tool.load(loaded, path)
                assert all(torch.equal(loaded[key], tensor) for key, tensor in tensors.items()), name
                shutil.rmtree(path)

    print(f"{len(tensors)} leaves, {sum(tensor.nbytes for tensor in tensors.values()) / 1e9:.2f} GB")
    rows = []
    for name, rounds in results.items():
        blocked, seconds, speed, lost = map(statistics.median, zip(*rounds[1:], strict=True))
        rows.append([name, f"{blocked:.3f}", f"{seconds:.2f}", f"{speed:.0%}", f"{lost:.2f}"])
    table(["", "Blocked", "The write takes", "Training speed meanwhile", "Training time lost"], rows)
    print("The first save blocks for", {name: round(results[name][0][0], 2) for name in ("treeckpt", "DCP")})


if __name__ == "__main__":
    main()
