"""FSDP2 training that checkpoints to each node's own disk, and goes on with fewer ranks when a node is lost.

Run this on each of three nodes. HOST is a machine that outlives them, or the first of them:

    export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1  # Each restart then gets a new store, without dead ranks' addresses.
    torchrun --nnodes 2:3 --nproc-per-node 8 --max-restarts 10 --rdzv-backend c10d --rdzv-endpoint HOST:29400 \\
        examples/node_local.py /local/run --backing s3://bucket/run

Switch a node off, and the other two resume from the last step that they saved, with the copies that they hold.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from train import BATCH, make_batch, make_model

import treeckpt


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", help="a folder on this node's own disk")
    parser.add_argument("--backing", required=True, help="a folder or URL that all nodes share")
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--every", type=int, default=20, help="steps between checkpoints on the nodes")
    parser.add_argument("--timeout", type=float, default=120, help="seconds that a save waits for a lost node")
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
    state = {"model": model, "optimizer": optimizer}

    # The job can restart only once the survivors have ended, and they first wait for the save in flight.
    lasting = treeckpt.CheckpointManager(args.backing, every_steps=1000, options=treeckpt.Options(timeout=args.timeout))
    options = treeckpt.Options(local_copies=2, timeout=args.timeout)
    manager = treeckpt.CheckpointManager(
        args.directory, every_steps=args.every, keep_last=2, options=options, backing=lasting
    )
    with manager:
        state, last = manager.restore_or_init(state)
        if rank == 0:
            print(f"Training from step {last or 0} on {size} ranks", flush=True)
        for step in range((last or 0) + 1, args.steps + 1):
            inputs, targets = (whole[rank::size].to(device) for whole in make_batch(step))
            loss = (model(inputs) - targets).square().sum() * size / BATCH
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            manager.save(step, state, force=step == args.steps)  # A forced step goes to the backing too.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
