"""The golden checkpoint of a `TreeTrainer`. `python -m tests.integrations.golden_trainer` writes it if it is absent.

It is from the middle of a second epoch, whose order the sampler has drawn without a seed. All arithmetic is exact.
"""

import contextlib
import shutil
import tempfile

import torch

from tests.integrations.trainers import arguments
from tests.store.golden import GOLDEN
from treeckpt.integrations.huggingface import TreeTrainer

CHECKPOINT = GOLDEN / "trainer/checkpoint-6"


class Dot(torch.nn.Module):
    """The gradient of its weight is its input."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(2))

    def forward(self, input_ids):
        return {"loss": (self.weight * input_ids).sum()}


def trainer(cls, folder):
    model, rows = Dot(), [{"input_ids": torch.tensor([number, 1])} for number in (1, 2, 4, 8)]
    settings = {"per_device_train_batch_size": 1, "save_steps": 6, "logging_steps": 3, "max_grad_norm": 0}
    args = arguments(folder, train_sampling_strategy="group_by_length", **settings)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    return cls(model, args, train_dataset=rows, optimizers=(optimizer, None))


if __name__ == "__main__" and not CHECKPOINT.exists():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        trainer(TreeTrainer, "run").train()
        shutil.copytree("run/checkpoint-6", CHECKPOINT)
