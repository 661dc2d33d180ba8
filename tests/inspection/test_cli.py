import functools
import json
import operator
import os
import pty
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import treeckpt
from tests.helpers import assert_same, counting
from tests.inspection.conftest import ESCAPES, MARKUP, training_state

PYTHON = [sys.executable, "-m", "treeckpt"]


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def table(text):
    return [" ".join(line.split()) for line in text.splitlines()]


@pytest.fixture
def run(tmp_path):
    for step in (100, 20):
        treeckpt.save({"w": torch.full((4,), step / 100)}, tmp_path / str(step), metadata={"loss": step / 8})
    return tmp_path


def damage(path):
    file = next(file for file in path.glob("*/*/*") if file.name != "zarr.json")
    file.write_bytes(bytes(byte ^ 1 for byte in file.read_bytes()))
    return file


def test_ls_takes_globs_and_a_depth(command, trained):
    assert table(command("ls", trained, "model.layers.0", "step").stdout) == [
        "model.layers.0.weight 256 B float32[8, 8]",
        "model.layers.0.bias 32 B float32[8]",
        "step 7",
    ]
    assert table(command("ls", trained, "model", "step", "-d", 1).stdout) == ["model 2.75 kB 10 leaves", "step 7"]
    array = {"dtype": "float32", "shape": [50, 8], "nbytes": 1600}
    assert strict(command("ls", trained, "model.head", "model.embed", "*.lr", "--json").stdout) == [
        {"path": "model.embed.weight", **array},
        {"path": "model.head.weight", **array, "tied_to": "model.embed.weight"},
        {"path": "optimizer.param_groups.0.lr", "value": 0.001},
    ]


def test_ls_of_a_run_lists_steps_in_order_with_their_state(command, run):
    (shutil.copytree(run / "100", run / "300") / "treeckpt.json").unlink()
    listed = command("ls", run)
    assert listed.returncode == 0
    assert [line.split()[0] for line in table(listed.stdout)] == ["step", "20", "100", "300"]
    assert table(listed.stdout)[1].endswith("16 B 1 loss: 2.5")
    (run / "20" / "treeckpt.json").write_text("{")
    listed = command("ls", run, "--json")
    assert [row["state"] for row in strict(listed.stdout)] == ["unreadable", "committed", "unfinished"]
    assert listed.returncode == 1


def test_show_gives_the_summary_the_boxes_and_the_statistics(command, quarters, tmp_path):
    assert "world size 4" in table(command("show", quarters).stdout)
    assert "running_mean" not in command("show", quarters, "--depth", 1).stdout
    assert {"rank 1 [0:4, 3:6]", "mean 23.5"} <= set(table(command("show", quarters, "w", "--stats").stdout))
    leaf = strict(command("show", quarters, "w", "--json").stdout)
    assert leaf["boxes"][2] == {"rank": 2, "start": [4, 0], "stop": [8, 3]}
    whole = strict(command("show", quarters, "--stats", "--json", "--html", tmp_path / "view.html").stdout)
    assert (whole["world_size"], whole["stats"]["w"]["max"], whole["stats"]["norm.running_mean@3"]["nan"]) == (4, 47, 2)
    page = (tmp_path / "view.html").read_text()
    assert "Which rank wrote what" in page and "NaN or Inf in 1 of" in page
    assert command("show", quarters, "w", "--html", tmp_path / "view.html").returncode == 2
    assert (tmp_path / "view.html").read_text() == page


def test_diff_exits_with_1_for_a_difference(command, run):
    treeckpt.save({"model": {"w": torch.ones(4)}, "w": torch.tensor([1, 1, 1, torch.nan])}, run / "other")
    assert command("diff", run / "100", run / "100").returncode == 0
    assert command("diff", run / "100", run / "other", "--at-b", "model").returncode == 0
    assert "0 changed, 1 added" in command("diff", run / "100", run / "other", "model").stdout
    found = command("diff", run / "100", run / "20")
    assert (found.returncode, table(found.stdout)[2]) == (1, "changed w 0.8 0.8 4 of 4 elements")
    data = strict(command("diff", run / "100", run / "other", "--json").stdout)
    assert (data["equal"], list(data["added"]), data["changed"]["w"]["max_abs"]) == (False, ["model.w"], "inf")


def test_the_keys_of_the_json(command, run):
    def keys(*arguments, below=()):
        return " ".join(functools.reduce(operator.getitem, below, strict(command(*arguments, "--json").stdout)))

    (shutil.copytree(run / "100", run / "300") / "treeckpt.json").unlink()
    summary = "path format nbytes parameters leaves dtypes world_size time metadata"
    figures = "count min max mean norm nan inf histogram"
    assert keys("ls", run, below=[0]) == f"step state {summary}"
    assert keys("ls", run, below=[2]) == "step state path error"
    assert keys("show", run / "20", "--stats") == f"{summary} nbytes_by_rank stats"
    assert keys("show", run / "20", "--stats", below=["stats", "w"]) == figures
    assert keys("show", run / "20", "w", "--stats") == "path dtype shape nbytes zarr_path boxes stats"
    assert keys("show", run / "20", "w", "--stats", below=["stats"]) == figures
    assert keys("diff", run / "20", run / "100") == "a b equal added removed changed unchanged"
    change = "kind before after max_abs relative differing nonfinite rank"
    assert keys("diff", run / "20", run / "100", below=["changed", "w"]) == change
    assert keys("verify", run / "20") == "path ok problems"


def test_damage_exits_with_1_and_names_the_file(command, run):
    assert command("verify", run / "20").returncode == 0
    file = damage(run / "20")
    assert strict(command("verify", run / "20", "--json").stdout)["ok"] is False
    for arguments in (["verify"], ["show", "--stats"], ["diff", run / "100"]):
        result = command(*arguments, run / "20")
        assert result.returncode == 1 and str(file) in result.stdout + result.stderr
    assert command("convert", run / "20", run / "out.safetensors").returncode == 1
    assert not (run / "out.safetensors").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ls nowhere", "does not exist"),
        ("ls notes.txt", "notes.txt"),
        ("verify nowhere", "does not exist"),
        ("diff . 20", "holds some"),
        ("ls . w", "is a run"),
        ("ls 20 bias", "'bias' matches no path"),
        ("ls 20 --format onnx", "no format called 'onnx'"),
        ("show 20 --format dcp", "no dcp checkpoint"),
        ("ls 20 --depth 0", "--depth"),
        ("diff 20", "Missing argument"),
        ("diff 20 100 bias", "'bias' matches no path"),
        ("diff 20 100 --at-a model", "nothing at model"),
        ("show 20 --html no/view.html", "no/view.html"),
        ("convert 20 100", "--overwrite"),
        ("convert 20 out --to onnx", "onnx"),
        ("convert 20 out --dtype int8", "floating"),
        ("convert 20 out --dtype nn", "floating"),
        ("convert 20 out --rename w", "REGEX=NEW"),
        ("convert 20 out --rename (=x", "("),
        ("convert 20 out --rename w=\\7", "\\7"),
        ("convert 20 out --rename w=a --rename w=b", "twice"),
        ("convert 20 out --select bias", "bias"),
        ("convert 20 out --at model", "model"),
        ("convert 20 out --world-size 2", "--world-size"),
        ("convert 20 out.pt --legacy", "--legacy is for --to tutel"),
        ("convert 20 out --to tutel", "--world-size"),
    ],
)
def test_bad_input_exits_with_2_and_says_why(command, run, monkeypatch, line, cause):
    monkeypatch.chdir(run)
    (run / "notes.txt").write_text("These are not weights.")
    result = command(*line.split())
    assert (result.returncode, result.stdout) == (2, "") and cause in result.stderr
    assert sorted(os.listdir(run)) == ["100", "20", "notes.txt"]


def test_a_fault_of_its_own_is_not_taken_for_a_difference(command, run, monkeypatch):
    monkeypatch.setattr(treeckpt, "open", lambda *_, **__: 1 / 0)
    result = command("diff", run / "20", run / "100")
    assert result.returncode == 2 and "ZeroDivisionError" in result.stderr
    assert "--at-a" in command("diff", "-h").stdout


def test_convert_selects_renames_and_casts(command, trained, tmp_path):
    edits = ["--at", "model", "--select", "layers.*", "--drop", "*.bias", "--rename", r"layers\.(?=\d)=h."]
    assert command("convert", trained, tmp_path / "m.safetensors", *edits, "--dtype", "bfloat16").returncode == 0
    expected = {f"h.{n}.weight": layer.weight.bfloat16() for n, layer in enumerate(training_state()["model"].layers)}
    assert_same(safetensors.torch.load_file(tmp_path / "m.safetensors"), expected)


def test_convert_keeps_metadata_and_every_ranks_values(command, trained, quarters, tmp_path):
    assert command("convert", trained, tmp_path / "a", "--drop", "optimizer").returncode == 0
    assert treeckpt.open(tmp_path / "a").metadata == {"loss": 0.25}
    result = command("convert", quarters, tmp_path / "b")
    assert (result.returncode, result.stderr) == (0, "") and not treeckpt.diff(quarters, tmp_path / "b")
    edits = ["--at", "norm", "--rename", "running_=", "--dtype", "float16", "--overwrite"]
    assert command("convert", tmp_path / "b", tmp_path / "b", *edits).returncode == 0
    stats = treeckpt.open(tmp_path / "b").stats("mean")
    assert {path: found.max for path, found in stats.items()} == {"mean": 0, "mean@1": 1, "mean@2": 2, "mean@3": None}
    result = command("convert", quarters, tmp_path / "c.pt")
    assert result.returncode == 0 and "first rank's" in result.stderr and "norm.running_mean" in result.stderr


def test_convert_can_replace_its_own_source(command, run):
    assert command("convert", run / "100", run / "100", "--dtype", "float16", "--overwrite").returncode == 0
    assert_same(treeckpt.restore(None, run / "100"), {"w": torch.ones(4).half()})


def test_users_text_stays_text(command, awkward, trained):
    for arguments in (["ls"], ["show", "--stats"], ["diff", trained]):
        output = command(*arguments, awkward).stdout
        assert output.replace("\n", "").isprintable()
        assert all(text in output for text in [*MARKUP[1:], *(ascii(escape)[1:-1] for escape in ESCAPES)])
    for arguments in (["ls", awkward / "\x1b[2J"], ["ls", awkward, "\x1b[2J"], ["verify", awkward, "\x1b[2J"]):
        error = command(*arguments).stderr
        assert error.replace("\n", "").isprintable() and "\\x1b[2J" in error
    assert {row.get("value") for row in strict(command("ls", awkward, "--json").stdout)} >= {*MARKUP, *ESCAPES}


def test_native_checkpoints_are_inspected_without_torch(run, quarters):
    lines = [["ls", run], ["ls", quarters], ["show", quarters, "--stats"], ["diff", run / "20", run / "100"]]
    script = """if True:
        import json, sys
        from treeckpt.cli import app
        print([app(line, standalone_mode=False) for line in json.loads(sys.argv[1])], "torch" in sys.modules)"""
    output = subprocess.check_output([sys.executable, "-c", script, json.dumps(lines, default=str)], text=True)
    assert output.splitlines()[-1] == "[0, None, None, 1] False"


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_a_terminal_gets_colour_unless_no_color_is_set(run, no_color, coloured):
    ours, theirs = pty.openpty()
    environment = os.environ | {"NO_COLOR": no_color, "TERM": "xterm"}
    subprocess.run([*PYTHON, "verify", run / "20"], stdout=theirs, env=environment, check=True)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        output = terminal.read(4096)
    assert b"is sound" in output and (b"\x1b[" in output) == coloured


def test_a_pipe_that_closes_early_or_takes_only_ascii_is_no_error(tmp_path):
    treeckpt.save({f"é{n}" * 50: counting(1) for n in range(1000)}, tmp_path)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": os.environ | {"PYTHONIOENCODING": "ascii"}}
    with subprocess.Popen([*PYTHON, "ls", tmp_path], **pipes) as process:
        assert process.stdout.readline().startswith(rb"\xe90")
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
