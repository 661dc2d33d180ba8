"""examples/inspect.ipynb runs in a real kernel, with the model that it downloads."""

import nbformat

from tests.docs import ROOT
from tests.inspection.conftest import Parsed
from tests.notebooks import run_notebook

# This runs before the notebook deletes its folders.
CHECKS = """
import safetensors.torch

exported = safetensors.torch.load_file(f"{folder}/model.safetensors")
name = "bert.encoder.layer.3.output.dense.weight"
steps = [manager.restore(None, step, at=f"model.{name}") for step in (4, 5, 6)]
assert torch.equal(exported[name], sum(steps) / 3) and not torch.equal(exported[name], steps[-1])
assert torch.equal(averaged.state_dict()[name], exported[name])
get_ipython().Completer.use_jedi = False
print(get_ipython().complete(None, 'bad["model.classifier.')[1])
"""


def test_the_notebook_finds_the_step_and_the_layer_and_exports_the_average(tmp_path, monkeypatch):
    notebook = nbformat.read(ROOT / "examples/inspect.ipynb", as_version=4)
    notebook.cells.insert(-1, nbformat.v4.new_code_cell(CHECKS))
    outputs, printed = run_notebook(notebook, tmp_path, monkeypatch)
    assert "Step 7 is the first with NaN weights, and its loss was 0." in printed
    assert "The last weight with NaN is model.bert.encoder.layer.3.output.dense.weight." in printed
    assert "wonderful: good" in printed and "terrible: bad" in printed
    assert "['model.classifier.bias', 'model.classifier.weight']" in printed, "keys complete"
    views = [Parsed(output.data["text/html"]) for output in outputs if output.output_type == "execute_result"]
    expected = [
        "AdamW",
        "NaN or Inf at 8",
        "first in layer.{0-3}",
        "Optimizer state: 300 changed",
        "histogram",
        "22.7M",
    ]
    assert [words in view.texts for words, view in zip(expected, views, strict=True)] == [True] * 6
