"""The README's program and the examples of release 0.1 run on today's package. The files in tests/data never change."""

import runpy

import nbformat
import torch

import treeckpt
from tests.helpers import assert_same
from tests.notebooks import run_notebook
from tests.torchrun import ROOT, torchrun

PROGRAMS = ROOT / "tests/data/programs_0.1"


def test_the_program_in_the_readme(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(PROGRAMS / "readme.py"))
    assert capsys.readouterr().out == f"{names['model'].weight.detach()[:1]}\n"
    assert names["state"]["step"] == 100


def test_fsdp2_training_resumes_on_more_ranks(tmp_path):
    script = str(PROGRAMS / "train.py")
    with torchrun(2, script, tmp_path, "--steps=2") as job:
        assert "Training from step 0 on 2 ranks" in job.finish()
    with torchrun(3, script, tmp_path, "--steps=4") as job:
        assert "Training from step 2 on 3 ranks" in job.finish()
    example = runpy.run_path(script)
    model = example["make_model"]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for inputs, targets in map(example["make_batch"], range(1, 5)):
        optimizer.zero_grad()
        (model(inputs) - targets).square().sum(1).mean().backward()
        optimizer.step()
    torch.testing.assert_close(treeckpt.restore(None, tmp_path)["model"], dict(model.state_dict()), atol=5e-5, rtol=0)


def test_the_preemptible_job_goes_on_from_a_step_as_it_did_the_first_time(tmp_path):
    command = str(PROGRAMS / "preemptible.py"), tmp_path, "--steps=10", "--every=5"
    with torchrun(2, *command) as job:
        assert "Starting afresh" in job.finish()
    first = treeckpt.restore(None, (tmp_path / "10").rename(tmp_path / "first"))
    with torchrun(2, *command) as job:
        assert "Resuming after step 5" in job.finish()
    assert_same(treeckpt.restore(None, tmp_path / "10"), first)


def test_the_notebook_finds_the_step_and_the_layer(tmp_path, monkeypatch):
    outputs, printed = run_notebook(nbformat.read(PROGRAMS / "inspect.ipynb", as_version=4), tmp_path, monkeypatch)
    assert "Step 13 is the first" in printed and "began at layers.3.0.weight" in printed
    views = [output.data["text/html"] for output in outputs if "text/html" in output.get("data", {})]
    expected = ["Metadata", "NaN or Inf in 6 of 6", "12 changed", "holds NaN or Inf", "is sound", "fits the template"]
    assert [words for words, view in zip(expected, views, strict=True) if words not in view] == []
