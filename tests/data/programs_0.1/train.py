"""FSDP2 training that resumes on any number of ranks, on CPUs or GPUs.

torchrun --nproc-per-node 2 examples/train.py runs/fsdp --steps 100
torchrun --nproc-per-node 3 examples/train.py runs/fsdp --steps 200
"""

import argparse
import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import treeckpt

BATCH = 96


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 250), nn.GELU(), nn.Linear(250, 250), nn.GELU(), nn.Linear(250, 4))


def make_batch(step):
    """The whole job's batch. It depends on the step alone, so any number of ranks trains alike."""
    inputs = torch.randn(BATCH, 32, generator=torch.Generator().manual_seed(step))
    return inputs, inputs.sin().view(BATCH, 4, 8).sum(2)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("path")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--every", type=int, default=50, help="steps between checkpoints")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    rank, size = dist.get_rank(), dist.get_world_size()

    model, mesh = make_model(), init_device_mesh(device, (size,))
    for module in (*model[::2], model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    state = {"model": model, "optimizer": optimizer, "step": 0}
    with contextlib.suppress(treeckpt.CheckpointNotFoundError):
        state = treeckpt.restore(state, args.path)
    if rank == 0:
        print(f"Training from step {state['step']} on {size} ranks")

    for step in range(state["step"] + 1, args.steps + 1):
        inputs, targets = (whole[rank::size].to(device) for whole in make_batch(step))
        loss = (model(inputs) - targets).square().sum() * size / BATCH
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % args.every == 0 or step == args.steps:
            treeckpt.save(state | {"step": step}, args.path, overwrite=True)
            if rank == 0:
                print(f"Saved step {step}, with a loss of {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
