"""One process: treeckpt with its defaults beside its peers, interleaved, with every result checked."""

import argparse
import logging
import pathlib
import random
import shutil
import statistics
import tempfile
import warnings

import torch

from tests.benchmarks.measure import measured, spread, table
from tests.benchmarks.peers import TOOLS, evict
from tests.benchmarks.shapes import gpt2_adamw, llama
from treeckpt.saving import pipeline

STEPS = ("first save", "repeated save", "warm restore", "cold restore")
TREES = ("gpt2", "llama", "small")


def small_leaves(count):
    return {f"layers.{number}.weight": torch.rand(1024) for number in range(count)}


def race(tools, tree, folder, rounds):
    """Each tool's seconds and peak memory for each step. The order of the tools is new in each round."""
    results = {(name, step): [] for name in tools for step in STEPS}
    target = {name: torch.empty_like(tensor) for name, tensor in tree.items()}
    for number in range(rounds):
        for name in random.Random(number).sample(list(tools), len(tools)):
            pipeline._agreements.clear()  # treeckpt would otherwise reuse the plan of the round before.
            results[name, "first save"].append(measured(tools[name].save, tree, folder))
            shutil.rmtree(folder)
            results[name, "repeated save"].append(measured(tools[name].save, tree, folder))
            for step in ("cold restore", "warm restore"):
                torch._foreach_zero_(list(target.values()))
                if step == "cold restore":
                    evict(folder)
                results[name, step].append(measured(tools[name].restore, target, folder))
                assert all(torch.equal(target[key], tree[key]) for key in tree), f"{name} restored other values"
            shutil.rmtree(folder)
    return results


def report(title, results):
    medians = {key: statistics.median(seconds for seconds, _ in runs) for key, runs in results.items()}
    rows = []
    for name in dict.fromkeys(name for name, _ in results):
        times = [spread([seconds for seconds, _ in results[name, step]]) for step in STEPS]
        ratios = [f"{medians[name, step] / medians['treeckpt', step]:.2f}" for step in STEPS]
        peak = max(memory for step in STEPS for _, memory in results[name, step])
        rows.append([name, *times, *ratios, f"{peak / 2**20:.0f}"])
    print(f"{title}: median seconds (range), then time over treeckpt's.\n")
    table(["", *map(str.capitalize, STEPS), "First", "Repeated", "Warm", "Cold", "Peak MiB"], rows)
    return medians


def plot(panels, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(
        len(panels), len(STEPS), figsize=(13, 2.3 * len(panels)), sharey=True, layout="constrained", squeeze=False
    )
    for row, (title, medians) in zip(axes, panels.items(), strict=True):
        names = list(dict.fromkeys(name for name, _ in medians))[::-1]
        for chart, step in zip(row, STEPS, strict=True):
            colors = ["#2a6fbb" if name == "treeckpt" else "#b4b8be" for name in names]
            chart.bar_label(chart.barh(names, [medians[name, step] for name in names], color=colors), fmt=" %.2f")
            chart.set(xticks=[], xmargin=0.2)
            chart.set_title(f"{title}: {step}", fontsize=10, loc="left")
            chart.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--trees", nargs="+", choices=TREES, default=TREES)
    parser.add_argument("--plot", help="an image file to draw the medians in")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    tools = {name: TOOLS[name]() for name in TOOLS if name in ("treeckpt", *arguments.tools)}
    count = round(10_000 * arguments.scale)
    works = {
        "gpt2": ("GPT-2 + AdamW", lambda: gpt2_adamw(arguments.scale)),
        "llama": ("Llama shapes", lambda: llama(arguments.scale)),
        "small": (f"{count:,} x 4 KiB", lambda: small_leaves(count)),
    }
    panels = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(scratch, "checkpoint")
        race(tools, small_leaves(3), folder, 1)  # Imports and first-use costs are no tool's speed.
        for title, make in map(works.get, arguments.trees):
            tree = {name: tensor.to(arguments.device) for name, tensor in make().items()}
            size = sum(tensor.nbytes for tensor in tree.values())
            panels[title] = report(f"{title}, {size / 1e9:.2f} GB", race(tools, tree, folder, arguments.rounds))
    if arguments.plot:
        plot(panels, arguments.plot)


if __name__ == "__main__":
    main()
