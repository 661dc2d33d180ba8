"""A Trainer's `checkpoint-N` folders, looked at as a run."""

import json

import pytest
import torch
from safetensors.torch import save_file

import treeckpt


@pytest.fixture
def run(tmp_path):
    """A stock Trainer saved step 9, and a `TreeTrainer` went on until it was killed in its save of step 30."""
    for step in (9, 30):
        (tmp_path / f"checkpoint-{step}").mkdir()
    save_file({"w": torch.tensor([3.0])}, tmp_path / "checkpoint-9/model.safetensors")
    (tmp_path / "checkpoint-9/trainer_state.json").write_text('{"global_step": 9}')
    (tmp_path / "checkpoint-30/notes.txt").touch()
    for step, value in [(10, 4.0), (20, torch.nan)]:
        treeckpt.save({"model": {"w": torch.tensor([value])}}, tmp_path / f"checkpoint-{step}")
    return tmp_path


def test_the_commands_list_the_steps_and_find_the_first_nan(command, run):
    listed = [(row["step"], row["state"]) for row in json.loads(command("ls", run, "--json").stdout)]
    assert listed == [(9, "committed"), (10, "committed"), (20, "committed"), (30, "unfinished")]
    assert "NaN or Inf first appears at step 20" in command("show", run, "model", "--stats").stdout
    assert "3 steps" in str(treeckpt.show(run))


def test_a_final_model_at_the_top_keeps_its_tree_unless_the_format_is_named(command, run):
    save_file({"w": torch.zeros(1)}, run / "model.safetensors")
    assert [row["path"] for row in json.loads(command("ls", run, "--json").stdout)] == ["w"]
    found = json.loads(command("show", run, "--format", "trainer", "--stats", "--json").stdout)
    assert found["first_nonfinite"] == {"step": 20, "paths": ["model.w"]}


def test_a_manager_opens_the_steps_and_gives_their_statistics(run):
    manager = treeckpt.CheckpointManager(run)
    assert {step: found["model.w"].norm for step, found in manager.stats().items()} == {9: 3, 10: 4, 20: None}
    assert list(manager.stats(steps=[10, 11])) == [10]
    assert manager.open(9)["trainer_state.global_step"] == 9
    assert manager.open().path.endswith("checkpoint-20")
    with pytest.raises(treeckpt.CheckpointNotFoundError, match="no committed step 30"):
        manager.open(30)
