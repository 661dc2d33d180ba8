"""A DDP job that survives crashes and preemption, and ends with the weights of an uninterrupted run.

    torchrun --nproc-per-node 2 --max-restarts 10 examples/preemptible.py runs/preemptible

Kill a rank and the job resumes from its last checkpoint. Send SIGTERM to any rank and it loses no step.
"""

import argparse
import logging
import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn

import treeckpt


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory")
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--every", type=int, default=100, help="steps between checkpoints")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")  # treeckpt logs one line for each save.

    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    # torchrun's store outlives a restart, and still holds the addresses of the ranks that died.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=size)

    torch.manual_seed(rank)
    layers = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 1))
    model = nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": treeckpt.RNG()}

    manager = treeckpt.CheckpointManager(
        args.directory, every_steps=args.every, keep_last=2, keep_best=1, on_signal=[signal.SIGTERM]
    )
    with manager:
        state, last = manager.restore_or_init(state)
        if rank == 0:
            print("Starting afresh" if last is None else f"Resuming after step {last}", flush=True)
        for step in range((last or 0) + 1, args.steps + 1):
            inputs = torch.randn(64, 32, device=device)
            loss = nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

            manager.save(step, state, metrics={"loss": loss}, force=step == args.steps)
            if manager.preempted:
                print(f"Rank {rank} was preempted at step {step}", flush=True)
                break
    dist.destroy_process_group()
    sys.exit(128 + signal.SIGTERM if manager.preempted else 0)  # Only a job that fails is started again.


if __name__ == "__main__":
    main()
