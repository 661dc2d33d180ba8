"""Four nodes with local copies, beside a backing alone on loopback S3 with 20 ms of latency and a capped bandwidth.

A checkpoint is safe once it would survive the loss of a node. For the resume, one node is replaced by an empty one, and
the others' files are dropped from the page cache. All nodes are processes of this machine, and share its disk.
"""

import argparse
import dataclasses
import shutil
import statistics
import tempfile
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

import treeckpt
from tests.benchmarks.measure import measured, spread, table
from tests.benchmarks.peers import evict
from tests.benchmarks.s3 import start_bucket
from tests.benchmarks.shapes import gpt2_shapes
from tests.launch import launch

NODES, ROUNDS = 4, 3


@dataclasses.dataclass
class Throttle:
    """Delays each request by 20 ms, and passes the bytes of all requests through one pipe of this rate."""

    bytes_per_second: float
    free_at: float = 0.0
    lock = threading.Lock()

    def __call__(self, request, serve):
        arrived, response = time.monotonic(), serve()
        nbytes = len(request.get_data()) + len(response.get_data())
        with self.lock:
            self.free_at = done_at = max(self.free_at, arrived) + nbytes / self.bytes_per_second
        time.sleep(max(0, done_at - time.monotonic()) + 0.02)
        return response


def shards(scale, value):
    """This rank's rows of GPT-2 and two AdamW moments."""
    tree = {}
    for name, shape in gpt2_shapes(scale).items():
        start, stop = (shape[0] * edge // NODES for edge in (dist.get_rank(), dist.get_rank() + 1))
        for slot in range(3):
            rows = torch.full((stop - start, *shape[1:]), float(value))
            tree[f"{slot}.{name}"] = treeckpt.Sharded(rows, shape, (start, *[0] * (len(shape) - 1)))
    return tree


def on_all_ranks(function):
    """The slowest rank's seconds, and the most that a rank's memory grows."""
    dist.barrier()
    dist.all_reduce(found := torch.tensor(measured(function), dtype=torch.float64), dist.ReduceOp.MAX)
    return found.tolist()


def run(root, scale, has_local_copies):
    folder, tree, found = root / f"node{dist.get_rank()}", shards(scale, 0), {"save": [], "resume": []}
    views = [leaf.local for leaf in tree.values()]

    def open_manager():
        if not has_local_copies:
            return treeckpt.CheckpointManager("s3://bench/alone", keep_last=1)
        lasting = treeckpt.CheckpointManager("s3://bench/lasting", every_steps=1000)
        return treeckpt.CheckpointManager(
            folder, keep_last=1, options=treeckpt.Options(local_copies=2), backing=lasting
        )

    def save(manager, step):
        torch._foreach_zero_(views)
        torch._foreach_add_(views, step)
        return on_all_ranks(lambda: (manager.save(step, tree), manager.wait()))

    with open_manager() as manager:
        save(manager, 1)  # This allocates the snapshot, which later saves reuse.
        for step in range(2, 2 + ROUNDS):
            found["save"].append(save(manager, step))
            if has_local_copies:
                shutil.rmtree(folder) if dist.get_rank() == 1 else evict(folder)
            torch._foreach_zero_(views)
            found["resume"].append(on_all_ranks(lambda: open_manager().restore_or_init(tree, inplace=True)))
            assert all(view.min() == view.max() == step for view in views if view.numel())
    return found, sum(view.nbytes for view in views)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--cap", type=float, default=100.0, help="MB/s for all ranks together")
    arguments = parser.parse_args()
    start_bucket(Throttle(arguments.cap * 1e6))
    results = {}
    for name, has_local_copies in (("The backing alone", False), ("Local copies", True)):
        with tempfile.TemporaryDirectory() as root:
            ranks = launch(NODES, run, Path(root), arguments.scale, has_local_copies, timeout=900)
        results[name], size = ranks[0][0], sum(nbytes for _, nbytes in ranks)
    print(
        f"{size / 1e9:.2f} GB on {NODES} nodes. S3 has 20 ms of latency, and {arguments.cap:g} MB/s for all of them.\n"
    )
    lines = []
    for name, found in results.items():
        cells = []
        for step, runs in found.items():
            seconds, alone = ([one for one, _ in each] for each in (runs, results["The backing alone"][step]))
            peak = max(peak for _, peak in runs) / 2**20
            cells += [spread(seconds), f"{statistics.median(alone) / statistics.median(seconds):.1f}", f"{peak:.0f}"]
        lines.append([name, *cells])
    table(["", "Seconds to safe", "Times faster", "Peak MiB", "Seconds to resume", "Times faster", "Peak MiB"], lines)


if __name__ == "__main__":
    main()
