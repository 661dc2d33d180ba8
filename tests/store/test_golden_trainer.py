"""A `TreeTrainer`'s checkpoint opens without transformers. If this fails, mend the reader and leave the files."""

import json

import torch
from safetensors.torch import load_file

import treeckpt
from tests.helpers import assert_same
from tests.store.golden import GOLDEN

FOLDER = GOLDEN / "trainer/checkpoint-6"
WEIGHT = torch.tensor([-10.060546875, -3.251953125])


def test_it_has_the_state_of_its_step():
    assert treeckpt.verify(FOLDER).problems == ()
    checkpoint, tree = treeckpt.open(FOLDER), treeckpt.restore(None, FOLDER)
    assert set(tree) == {"model", "optimizer", "scheduler", "rng", "sampler", "trainer_state", "log_history"}
    assert_same(tree["model"], {"weight": WEIGHT})
    assert_same(tree["optimizer"]["state"], {"weight": {"momentum_buffer": torch.tensor([7.03125, 1.96875])}})
    assert tree["scheduler"]["last_epoch"] == checkpoint.metadata["step"] == 6
    assert checkpoint.metadata["metrics"]["loss"] == json.loads(tree["log_history"])[-1]["loss"]


def test_the_files_beside_it_agree_with_it():
    state = json.loads((FOLDER / "trainer_state.json").read_text())
    assert treeckpt.open(FOLDER, format="trainer")["trainer_state"] == state
    assert (state["global_step"], state["epoch"]) == (6, 1.5)
    assert_same(load_file(FOLDER / "model.safetensors"), {"weight": WEIGHT})
