import re
import shlex
from pathlib import Path

import torch

import treeckpt
from tests.docs import blocks
from tests.inspection.conftest import training_state

ROOT = Path(__file__).parents[2]


def test_the_manual_runs(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = training_state()
    for step in (100, 200):
        treeckpt.save(state, f"runs/a/{step}")
        state["optimizer"].step()
    names = {}
    for block in blocks("docs/inspection.md"):
        block.run(names)
    scripts = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/inspection.md").read_text(), re.DOTALL)
    for line in "".join(scripts).splitlines():
        result = command(*shlex.split(line, comments=True)[1:])
        assert result.returncode == 0 and result.stdout, result
    assert treeckpt.open("small")["blocks.0.weight"].dtype == torch.bfloat16
