"""Fine-tunes a model of the Hub under FSDP2, and writes a folder that `from_pretrained` loads.

    torchrun --nproc-per-node 2 examples/finetune.py runs/finetune --kill-at 12
    torchrun --nproc-per-node 3 examples/finetune.py runs/finetune

The first job kills itself. The second resumes from the last checkpoint on another number of ranks, and writes the model
to runs/finetune/model. No rank ever holds the whole model.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import treeckpt
from treeckpt.integrations import huggingface

LENGTH = 32


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__), help="the file to learn; by default this script")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--every", type=int, default=5, help="steps between checkpoints")
    parser.add_argument("--batch", type=int, default=6, help="sequences in a step, over all ranks")
    parser.add_argument("--kill-at", type=int, help="the step after which every rank kills itself")
    args = parser.parse_args()
    if args.batch % int(os.environ["WORLD_SIZE"]):
        parser.error("--batch must be a multiple of the number of ranks")
    return args


def sharded_model(name, device):
    """Build the model without memory, shard it, and only then let each rank read its own shards."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.float32)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    layers = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    return huggingface.load(model, name).train()


def batch_for(step, tokens, size):
    """This rank's share of a batch that depends only on the step, so any number of ranks sees the same data."""
    starts = torch.randint(len(tokens) - LENGTH, (size,), generator=torch.Generator().manual_seed(step))
    return tokens.unfold(0, LENGTH, 1)[starts].chunk(dist.get_world_size())[dist.get_rank()]


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def main():
    args = parse_arguments()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text(encoding="utf-8"))["input_ids"])
    model = sharded_model(args.model, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    with treeckpt.CheckpointManager(args.directory / "checkpoints", every_steps=args.every, keep_last=2) as manager:
        state, last = manager.restore_or_init(state)
        say(f"Starting from {args.model}" if last is None else f"Resuming after step {last}")
        for step in range((last or 0) + 1, args.steps + 1):
            torch.manual_seed(step * dist.get_world_size() + dist.get_rank())  # For dropout.
            batch = batch_for(step, tokens, args.batch).to(device)
            loss = model(input_ids=batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            say(f"Step {step}: loss {loss.item():.3f} on rank 0")

            manager.save(step, state)
            if step == args.kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    huggingface.export(model, args.directory / "model", tokenizer=tokenizer, overwrite=True)
    say(f"Load it with AutoModelForCausalLM.from_pretrained({str(args.directory / 'model')!r})")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
