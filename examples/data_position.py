"""Training that goes on with the next unseen sample, on any number of ranks.

torchrun --nproc-per-node 2 examples/data_position.py runs/data --steps 7
torchrun --nproc-per-node 3 examples/data_position.py runs/data --steps 20
"""

import argparse
import contextlib
import itertools

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treeckpt

SAMPLES = 1000
BATCH = 50
"""The samples that the whole job takes in a step. It is at least the number of ranks, and need not divide by it."""


def make_dataset():
    inputs = torch.randn(SAMPLES, 8, generator=torch.Generator().manual_seed(0))
    return TensorDataset(torch.arange(SAMPLES), inputs, inputs.sum(1, keepdim=True))


def make_model():
    torch.manual_seed(0)
    return nn.Linear(8, 1)


def indices_after(seen):
    """The job's endless sequence of samples, without its first `seen`. Every rank computes the same one."""
    first_epoch, skipped = divmod(seen, SAMPLES)
    for epoch in itertools.count(first_epoch):
        order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(epoch))
        yield from order[skipped:].tolist()
        skipped = 0


def own_batches(seen, rank, size):
    """This rank's part of each of the job's batches."""
    indices = indices_after(seen)
    while True:
        yield list(itertools.islice(indices, BATCH))[rank::size]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("path")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--every", type=int, default=5, help="steps between checkpoints")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    model = nn.parallel.DistributedDataParallel(make_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    # `seen` is the whole data position. `visits` is here only to show that no sample is skipped or repeated.
    state = {"model": model, "optimizer": optimizer, "step": 0, "seen": 0, "visits": torch.zeros(SAMPLES, dtype=int)}
    with contextlib.suppress(treeckpt.CheckpointNotFoundError):
        state = treeckpt.restore(state, args.path)
    if rank == 0:
        print(f"Training from sample {state['seen']} on {size} ranks")

    loader = DataLoader(make_dataset(), batch_sampler=own_batches(state["seen"], rank, size))
    for step, (ids, inputs, targets) in zip(range(state["step"] + 1, args.steps + 1), loader, strict=False):
        # DDP averages over ranks. With this weight, each sample counts alike though ranks have unequal shares.
        loss = (model(inputs) - targets).square().sum() * size / BATCH
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        # Count here and not in the sampler, which runs ahead of training if the loader has workers.
        state["step"], state["seen"] = step, state["seen"] + BATCH
        visits = torch.bincount(ids, minlength=SAMPLES)
        dist.all_reduce(visits)
        state["visits"] += visits
        if step % args.every == 0 or step == args.steps:
            treeckpt.save(state, args.path, overwrite=True)

    if rank == 0:
        for times, count in enumerate(torch.bincount(state["visits"]).tolist()):
            print(f"{count} samples have had {times} visits")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
