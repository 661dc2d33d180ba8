"""Loads a 1 GB Llama into FSDP2 on 3 ranks, beside `from_pretrained` followed by `fully_shard`.

Each run has new processes, and the files are in the page cache. The time includes building the model. The memory is the
most that any rank's resident set peaks above where it was after the imports. `from_pretrained` maps a file whose dtype
is the model's, and those pages count here although ranks share them. So the files are also loaded from bfloat16 into
float32, as for mixed-precision training, where nothing is shared.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from tests.benchmarks.measure import measured, spread, table
from tests.launch import CONTEXT, launch
from treeckpt.integrations import huggingface

MiB, RANKS = 1 << 20, 3


def sharded(model, mesh):
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def with_treeckpt(folder, mesh):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    return huggingface.load(sharded(model, mesh), folder)


def with_transformers(folder, mesh):
    return sharded(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), mesh)


def run(method, folder, tiny):
    transformers.logging.disable_progress_bar()
    mesh, models = init_device_mesh("cpu", (RANKS,)), []
    method(tiny, mesh)  # Both import much on their first call.
    dist.barrier()
    seconds, peak = measured(lambda: (models.append(method(folder, mesh)), dist.barrier()))
    shards = [parameter.to_local() for parameter in models[0].parameters()]
    return seconds, peak, sum(shard.nbytes for shard in shards), [int(s.view(torch.int32).sum()) for s in shards]


def llama(width, layers):
    sizes = {"hidden_size": width, "intermediate_size": 11 * width // 4, "vocab_size": 16 * width}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=layers, num_attention_heads=8))
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().uniform_()
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="the model's size in GB")
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    # Each rank would otherwise spend ten seconds on imports.
    CONTEXT.set_forkserver_preload(["tests.launch", huggingface.__name__, LlamaForCausalLM.__module__])
    rows = []
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        llama(64, 1).save_pretrained(root / "tiny")
        model = llama(max(64, round(16 * arguments.scale**0.5) * 64), 17)
        print(f"The model has {model.get_memory_footprint() / 1e9:.2f} GB in float32, and {RANKS} ranks load it.\n")
        for dtype in ("float32", "bfloat16"):
            model.to(getattr(torch, dtype)).save_pretrained(root / dtype)
        del model
        for dtype in ("float32", "bfloat16"):
            runs = {with_treeckpt: [], with_transformers: []}
            for _ in range(arguments.repeats):
                for method, results in runs.items():
                    results.append(launch(RANKS, run, method, root / dtype, root / "tiny"))
            ours, theirs = runs.values()
            assert [rank[3] for rank in ours[0]] == [rank[3] for rank in theirs[0]], "the shards differ"
            seconds = [[max(rank[0] for rank in ranks) for ranks in results] for results in (ours, theirs)]
            peaks = [max(rank[1] for ranks in results for rank in ranks) / MiB for results in (ours, theirs)]
            time_ratio = statistics.median(seconds[0]) / statistics.median(seconds[1])
            memory = [f"{ours[0][0][2] / MiB:.0f}", *(f"{peak:.0f}" for peak in peaks), f"{peaks[0] / peaks[1]:.2f}"]
            rows.append([dtype, *map(spread, seconds), f"{time_ratio:.2f}", *memory])
    times = ["load, s", "from_pretrained, s", "Ratio"]
    table(["Files", *times, "A rank's shards, MiB", "load, MiB", "from_pretrained, MiB", "Ratio"], rows)


if __name__ == "__main__":
    main()
