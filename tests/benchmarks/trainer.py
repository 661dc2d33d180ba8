"""How long a checkpoint blocks training under `TreeTrainer`, beside the stock Trainer.

The model is a Llama of about 1 GB, and AdamW adds twice that. Each trainer runs in a process of its own. A real run
trains for minutes between saves, so here the next step starts only once the folder is complete and on the disk.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers

from tests.benchmarks.measure import spread, table
from tests.launch import launch
from treeckpt.integrations.huggingface import TreeTrainer

SAVES = 4
TRAINERS = {
    "Trainer": (transformers.Trainer, {}),
    "TreeTrainer": (TreeTrainer, {}),
    "TreeTrainer, `hub_weights=False`": (TreeTrainer, {"hub_weights": False}),
}


class Stopwatch(transformers.TrainerCallback):
    """Trainer saves between `on_step_end` and the next `on_step_begin`, and otherwise only fetches a batch there.

    A callback with an `on_save` would make `TreeTrainer` wait for its saves.
    """

    def __init__(self, last_files):
        self.last_files, self.blocked, self.complete = last_files, [], []

    def on_step_end(self, args, state, control, **_):
        control.should_save = state.global_step <= SAVES  # The save at the end of training is waited for.
        self.start = time.perf_counter()

    def on_step_begin(self, args, state, control, **_):
        if not state.global_step:
            return
        self.blocked.append(time.perf_counter() - self.start)
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        while not all((folder / name).exists() for name in self.last_files):
            assert time.perf_counter() < self.start + 120, f"{folder} is not complete"
            time.sleep(0.01)
        self.complete.append(time.perf_counter() - self.start)
        while len(os.listdir(args.output_dir)) > 1:  # The checkpoint before is still being deleted.
            time.sleep(0.01)
        os.sync()


def measure(name, scale):
    torch.set_num_threads(os.cpu_count())
    cls, settings = TRAINERS[name]
    width = max(1, round(16 * scale**0.5)) * 64
    config = transformers.LlamaConfig(
        vocab_size=20 * width,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=15,
        num_attention_heads=8,
    )
    model = transformers.LlamaForCausalLM(config)
    rows = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * (SAVES + 1)
    stopwatch = Stopwatch(["trainer_state.json", *([] if settings else ["model.safetensors"])])
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder, num_train_epochs=1, per_device_train_batch_size=1, save_total_limit=1, disable_tqdm=True
        )
        trainer = cls(model=model, args=args, train_dataset=rows, callbacks=[stopwatch], **settings)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return sum(parameter.nbytes for parameter in model.parameters()), stopwatch.blocked, stopwatch.complete


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    scale = parser.parse_args().scale
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    results = {name: launch(0, measure, name, scale, timeout=900)[0] for name in TRAINERS}

    nbytes, stock, _ = results["Trainer"]
    print(f"A model of {nbytes / 1e9:.2f} GB, with AdamW. The stock Trainer does not wait for the disk.")
    rows = []
    for name, (_, (first, *later), complete) in results.items():
        share = statistics.median(later) / statistics.median(stock[1:])
        rows.append([name, f"{first:.2f}", spread(later), f"{share:.2f}", spread(complete[1:])])
    table(["", "Blocked by the first save", "By later saves", "Of Trainer's", "Until the folder is complete"], rows)


if __name__ == "__main__":
    main()
