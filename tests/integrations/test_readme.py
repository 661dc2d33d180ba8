"""The README's examples, each run alone and in the way that the README says."""

from transformers import AutoModelForCausalLM

import treeckpt
from tests.docs import ROOT, blocks
from tests.helpers import assert_same
from tests.torchrun import torchrun

ONE_PROCESS, TORCHRUN, HUGGING_FACE = blocks("README.md")
RUN_THE_TORCHRUN_EXAMPLE = """
import os
import sys

sys.path.insert(0, {root!r})
from tests.docs import blocks

os.chdir(os.path.dirname(__file__))
blocks("README.md")[1].run({{}})
"""


def test_the_first_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ONE_PROCESS.run(names := {})
    assert capsys.readouterr().out == f"{names['model'].weight.detach()[:1]}\n"


def test_the_torchrun_example_resumes_on_more_ranks(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(RUN_THE_TORCHRUN_EXAMPLE.format(root=str(ROOT)))
    for size, last_step in ((2, 20), (3, 40)):
        with torchrun(size, script, last_step) as job:
            job.finish()
        manager = treeckpt.CheckpointManager(tmp_path / "runs/b")
        assert manager.steps == [last_step - 10, last_step]
        assert manager.open().world_size == size
        assert manager.open()["optimizer.state.weight.step"].read() == last_step


def test_the_hugging_face_example_publishes_the_weights_of_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    HUGGING_FACE.run(names := {})
    published, original = (AutoModelForCausalLM.from_pretrained(name) for name in ("published", names["name"]))
    assert_same(published.state_dict(), original.state_dict())
