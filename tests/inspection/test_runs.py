import json
import math
import re
import shutil
from pathlib import Path

import pytest
import torch

import treeckpt
from tests.helpers import assert_same
from tests.inspection.conftest import ESCAPES, MARKUP, Parsed, assert_is_text, html_of, training_state
from treeckpt.inspection import run as run_module


def lines(view):
    return [" ".join(line.split()) for line in str(view).splitlines()]


def drawn(view):
    """The points of each plotted line and cross, by its title."""
    found = re.findall(r'<path class="tc-line" d="([^"]*)"[^>]*><title>([^<]*)', html_of(view))
    return {
        title: [(float(x), float(y)) for x, y in re.findall(r"(?:M| )([\d.]+)[, ]([\d.]+)", d)] for d, title in found
    }


def damage_an_array(step):
    file = next(file for file in step.glob("*/*/*") if file.name != "zarr.json")
    file.write_bytes(bytes(byte ^ 1 for byte in file.read_bytes()))


def test_a_manager_shows_its_steps_sizes_and_metrics(broken_run):
    view = treeckpt.show(broken_run)
    assert lines(view)[:2] == [f"Run {broken_run.directory}: 5 steps, 240 B.", "step loss size ranks saved"]
    table = [re.sub(r" \d{4}-\S+ \S+ \S+", "", line) for line in lines(view)[2:]]
    assert table == ["50 nan 48 B 1", "40 nan 48 B 1", "30 2 48 B 1", "20 best 1.5 48 B 1", "10 3 48 B 1"]
    assert html_of(broken_run) == html_of(view) and "NaN or Inf at 40" in Parsed(view).texts
    (_, high), (_, low), (_, middle) = drawn(view)["loss"]
    assert (low - middle) / (low - high) == pytest.approx((2 - 1.5) / (3 - 1.5), abs=0.01)
    assert lines(treeckpt.show(broken_run.directory)) == [line.replace(" best", "") for line in lines(view)]


def test_a_long_run_shows_its_latest_steps(broken_run):
    run = Path(broken_run.directory)
    for step in range(100, 200):
        shutil.copytree(run / "10", run / str(step))
    view = treeckpt.show(broken_run)
    assert "the latest 100 steps" in repr(view) and "5 earlier steps left out" in repr(view)
    assert "best" not in Parsed(view).texts


def test_a_new_run_has_views(tmp_path):
    manager = treeckpt.CheckpointManager(tmp_path / "run")
    assert "no committed step" in Parsed(manager).texts[0]
    assert manager.stats("w") == {} and "has no step that could be read" in Parsed(manager.stats()).texts[0]
    with pytest.raises(treeckpt.CheckpointNotFoundError, match="no committed step"):
        manager.open()
    assert not (tmp_path / "run").exists()


def test_open_gives_a_step_or_says_which_there_are(broken_run):
    assert broken_run.open().metadata["step"] == 50
    assert_same(broken_run.open(20)["layers.2.w"].read(), torch.full((4,), 60.0))
    with pytest.raises(treeckpt.CheckpointNotFoundError, match=r"no committed step 25. It has 50, 40"):
        broken_run.open(25)
    with pytest.raises(ValueError, match="whole number"):
        broken_run.open("latest")
    Path(broken_run.directory, "50/treeckpt.json").write_text("{")
    with pytest.raises(treeckpt.CorruptCheckpointError, match=r"Step 50 is damaged. The one before it is step 40"):
        broken_run.open()


def test_open_and_stats_see_the_save_in_flight_and_work_in_on_saved(tmp_path):
    seen = []

    def on_saved(step, path):
        seen.append((manager.open(step)["step"], list(manager.stats())))

    with treeckpt.CheckpointManager(tmp_path, on_saved=on_saved) as manager:
        manager.save(1, {"step": 1})
        assert manager.open()["step"] == 1
        manager.save(2, {"step": 2})
        assert list(manager.stats()) == [1, 2]
    assert seen == [(1, [1]), (2, [1, 2])]


def test_stats_are_those_of_each_step(broken_run):
    stats = broken_run.stats()
    assert {step: found["layers.2.w"].norm for step, found in stats.items()} == {n: 6 * n for n in range(10, 60, 10)}
    assert [len(found.nonfinite) for found in stats.values()] == [0, 0, 1, 2, 2]
    some = broken_run.stats("layers.0", ["*.2.w"], steps=iter([40, 10, 10]))
    assert {step: list(found) for step, found in some.items()} == {n: ["layers.0.w", "layers.2.w"] for n in (10, 40)}
    with pytest.raises(treeckpt.MismatchError, match=r"'layer.0' matches no path"):
        broken_run.stats("layer.0")
    for steps in (10, "10", [1.5]):
        with pytest.raises(ValueError, match="step"):
            broken_run.stats(steps=steps)


def test_the_text_names_the_first_step_and_array_with_nan_or_inf(broken_run):
    assert lines(broken_run.stats()) == [
        f"NaN or Inf first appears at step 30, in 1 of 3 arrays over 5 steps of {broken_run.directory}.",
        "path norm, steps 10 to 50 first last finite NaN or Inf at",
        "layers.1.w ▁█!!! 40 80 30",
        "layers.0.w ▁▅█!! 20 60 40",
        "layers.2.w ▁▃▅▆█ 60 300",
        "At step 30, it is in layers.1.w.",
        "Step 20 is the last one read before that.",
    ]
    assert lines(broken_run.stats("layers.2"))[0].startswith("No NaN or Inf in 1 array over 5 steps")


def test_the_plot_has_each_layers_norms_and_marks_the_first_nan_or_inf(broken_run):
    stats = broken_run.stats()
    shapes = drawn(stats)
    places = [x for x, _ in shapes["layers.2.w"]]
    (_, at_60), *_, (_, at_300) = shapes["layers.2.w"]
    for layer, count in ((0, 3), (1, 2), (2, 5)):
        norms = [60 + 240 * (y - at_60) / (at_300 - at_60) for _, y in shapes[f"layers.{layer}.w"]]
        assert norms == pytest.approx([20 * (layer + 1) * n for n in range(1, count + 1)], abs=1)
    assert shapes["layers.1.w has NaN or Inf at step 30"][0][0] + 3 == pytest.approx(places[2])
    assert shapes["layers.0.w has NaN or Inf at step 40"][0][0] + 3 == pytest.approx(places[3])
    assert {"layers.{0-2}.w", "first in layers.1", "NaN or Inf at 30"} <= set(Parsed(stats).texts)


def test_a_mask_of_inf_does_not_hide_the_step_and_odd_values_are_drawn(tmp_path):
    with treeckpt.CheckpointManager(tmp_path) as manager:
        for step, value in enumerate((0, 1e-300, 1e308, math.nan)):
            tree = {"mask": torch.tensor([0, -math.inf]), "w": torch.tensor([value] * 4, dtype=torch.double)}
            tree["best"] = torch.tensor(math.inf if step == 0 else 0.5)
            manager.save(step, tree | {"empty": torch.ones(0), "complex": torch.tensor([step * 1j])})
    stats = manager.stats()
    assert "first appears at step 3, in 1 of" in repr(stats) and "got no worse: mask, best." in repr(stats)
    assert not re.search(r' d="[^"]*(nan|inf)', html_of(stats))
    assert "first appears at step 0" in repr(manager.stats("mask"))


def test_an_optimizers_state_may_start_late_and_stands_apart(tmp_path):
    state = training_state()
    with treeckpt.CheckpointManager(tmp_path) as manager:
        manager.save(0, state | {"optimizer": torch.optim.AdamW(state["model"].parameters())})
        state["optimizer"].state[state["model"].layers[2].bias]["exp_avg_sq"][0] = math.inf
        manager.save(1, state)
    assert [len(found) for found in manager.stats("*.exp_avg_sq").values()] == [0, 9]
    text = lines(manager.stats())
    below = text[text.index("Optimizer state: 27 arrays, 1 with NaN or Inf") + 1]
    assert below == "optimizer.state.layers.2.bias.exp_avg_sq .! - - 1"


def test_steps_that_are_pruned_or_damaged_meanwhile_are_noted(broken_run, monkeypatch):
    run, read = Path(broken_run.directory), run_module.tree_stats
    shutil.copytree(run / "50", run / "60")
    (shutil.copytree(run / "50", run / "70") / "treeckpt.json").unlink()

    def prune_and_damage_first(*arguments):
        """Step 10 is open by now, and the others are only listed."""
        if (run / "10").exists():
            shutil.rmtree(run / "10")
            shutil.rmtree(run / "30")
            damage_an_array(run / "40")
            (run / "50/treeckpt.json").write_text("{")
        return read(*arguments)

    monkeypatch.setattr(run_module, "tree_stats", prune_and_damage_first)
    stats = broken_run.stats()
    assert list(stats) == [20, 60] and stats[20]["layers.0.w"].norm == 40
    for text in (lines(stats), Parsed(stats).texts):
        assert "Left out as pruned or never saved: steps 10,30." in text and "Left out as unfinished: step 70." in text
        assert [line.split()[1] for line in text if " is unreadable. " in line] == ["40", "50"]
    with pytest.raises(KeyError, match="Step 40 is unreadable"):
        stats[40]
    assert {"70 unfinished", "50 unreadable"} <= set(lines(treeckpt.show(broken_run)))


def test_the_command_shows_a_run_as_text_json_and_a_page(command, broken_run, tmp_path):
    run, page = Path(broken_run.directory), tmp_path / "run.html"
    result = command("show", run, "--stats", "--html", page)
    assert result.returncode == 0 and result.stdout == f"{treeckpt.show(run)}\n\n{broken_run.stats()}\n"
    assert html_of(broken_run.stats()) in page.read_text() and "loss by step" in page.read_text()

    damage_an_array(run / "20")
    assert command("show", run).returncode == 0
    result = command("show", run, "layers.0", "--stats", "--json")
    data = json.loads(result.stdout, parse_constant=pytest.fail)
    assert result.returncode == 1 and list(data) == ["path", "first_nonfinite", "stats", "steps"]
    assert data["first_nonfinite"] == {"step": 40, "paths": ["layers.0.w"]}
    assert list(data["stats"]) == ["10", "30", "40", "50"] and data["stats"]["30"]["layers.0.w"]["norm"] == 60
    assert [(row["step"], row["state"]) for row in data["steps"]][:2] == [(10, "committed"), (20, "unreadable")]
    assert data["steps"][3]["metadata"]["metrics"] == {"loss": "nan"}
    assert json.loads(command("show", run, "layers.2", "--stats", "--json").stdout)["first_nonfinite"] is None


def test_the_command_refuses_what_does_not_fit_a_run(command, broken_run, tmp_path):
    for arguments, cause in (
        (["layers.0"], "is a run"),
        (["--depth", 1], "is a run"),
        (["nothing", "--stats"], "matches no path"),
        (["--stats", "--html", tmp_path / "absent/run.html"], "there is no folder"),
    ):
        result = command("show", broken_run.directory, *arguments)
        assert (result.returncode, result.stdout) == (2, "") and cause in result.stderr


def test_users_text_stays_text_in_a_runs_views(awkward_run, command):
    assert_is_text(awkward_run.stats(), "statistics")
    view = treeckpt.show(awkward_run)
    assert_is_text(view, "steps", has_all_texts=False)
    assert all(text in repr(view) and text in Parsed(view).texts for text in (*MARKUP, ascii(ESCAPES[0])))
    printed = command("show", awkward_run.directory, "--stats").stdout
    assert MARKUP[1] in printed and all(line.isprintable() for line in printed.split("\n"))


def test_a_view_of_many_arrays_and_steps_stays_small(broken_run):
    stats, sample = broken_run.stats(), broken_run.stats()[10]["layers.0.w"]
    paths = [f"layers.{layer}.part{part}" for layer in range(130) for part in range(50)]
    stats.clear()
    stats.update(dict.fromkeys(range(3), dict.fromkeys(paths, sample)))
    assert len(html_of(stats)) < 1_000_000 and "128 of 130 drawn" in Parsed(stats).texts
    assert len(lines(stats)) < 100
