import os

from tests.docs import run_page
from tests.launch import launch


def test_the_code_of_the_manual_runs(tmp_path):
    launch(0, run_page, "docs/long-runs.md", tmp_path)
    assert sorted(os.listdir(tmp_path / "runs")) == ["a", "b", "c", "d"]
