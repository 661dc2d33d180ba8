import re
import shutil

import numpy as np
import pytest
import torch
import treescope
from torch import nn

import treeckpt
from tests.helpers import counting
from tests.inspection.conftest import (
    Parsed,
    assert_is_text,
    every_view,
    html_of,
    layers,
    rows,
    training_state,
)
from treeckpt.layout.box import Box
from treeckpt.tree.leaf import ArraySpec
from treeckpt.tree.paths import ByRank, Deferred


def in_memory(tree, **fields):
    return treeckpt.Checkpoint("here", "test", tree, **fields)


def test_the_summary_counts_ties_once_and_leaves_the_optimizer_out_of_the_parameters(trained):
    count = sum(parameter.numel() for parameter in layers().parameters())
    assert (count, 3 * 4 * count + 9 * 4) == (688, 8292)
    checkpoint = treeckpt.open(trained)
    for text in (repr(checkpoint), " ".join(Parsed(checkpoint).texts)):
        text = " ".join(text.split())
        for fact in (
            "parameters 688",
            "size 8.29 kB",
            "float32 8.29 kB",
            "world size 1",
            "0.25",
            "tied to model.embed",
        ):
            assert fact in text
        assert f"saved {checkpoint.time:%Y-%m-%d %H:%M}" in text
    assert re.search(r"parameters +688\n", repr(in_memory(checkpoint.tree)))


def test_only_layers_that_are_alike_are_folded():
    dense, experts = {"w": ArraySpec((5,), torch.int8)}, {"w": ArraySpec((2, 5), torch.int8)}
    flat = {f"h.{n}.w": ArraySpec.of((experts if n % 2 else dense)["w"]) for n in sorted(range(12), key=str)}
    flat |= {"h.12.w": ArraySpec((5,), torch.bool), "h": 1} | {f"stage{n}": "x" for n in (1, 2, 3)}
    assert rows(in_memory(flat)) == [
        "h 1",
        "h 95 B 13 leaves",
        "{0,2,...,10} x6 30 B 6 leaves",
        "w 5 B int8[5]",
        "{1,3,...,11} x6 60 B 6 leaves",
        "w 10 B int8[2, 5]",
        "12.w 5 B bool[5]",
        "stage{1-3} x3 'x'",
    ]


@pytest.mark.parametrize(
    "tree", [{}, None, {"": {"": 1}}, {"a": []}, [10**5000, b"\xff"], torch.ones(0), {"a": {1, 2}}], ids=type
)
def test_odd_trees_have_views(tmp_path, tree):
    treeckpt.save(tree, tmp_path)
    checkpoint = treeckpt.open(tmp_path)
    assert re.search(rf"leaves +{len(treeckpt.flatten(tree))}\n", repr(checkpoint))
    assert f"Checkpoint {checkpoint.path}" in Parsed(checkpoint).texts


def test_the_picture_puts_each_rank_on_its_box(quarters):
    checkpoint = treeckpt.open(quarters)
    titles = ["rank 0: [0:4, 0:3]", "rank 1: [0:4, 3:6]", "rank 2: [4:8, 0:3]", "rank 3: [4:8, 3:6]"]
    for view in (checkpoint, checkpoint["w"]):
        parsed = Parsed(view)
        assert [text for text in parsed.texts if re.match(r"rank \d: \[", text)] == titles
        corners = [(int(a["x"]) > 0, int(a["y"]) > 0) for a in [a for tag, a in parsed.tags if tag == "rect"][-4:]]
        assert corners == [(False, False), (True, False), (False, True), (True, True)]
    assert "running_mean 8 B float32[2], differs between 4 ranks" in rows(checkpoint)


def test_views_stay_small_for_many_unlike_leaves_on_many_ranks():
    tree = {f"{'n' * 50}{n // 100}x{n // 100}.w{n}": ArraySpec((1024, 32 + n), torch.int8) for n in range(10_000)}
    for array in list(tree.values())[:12]:
        boxes = Box.whole(array.shape).tiles((32, 1))
        array.origins = [(box, rank) for rank, box in enumerate(boxes)]
    checkpoint = in_memory(tree, metadata=dict.fromkeys(range(5000), "<" * 5000))
    for view in (checkpoint, treeckpt.diff(checkpoint, {})):
        assert len(html_of(view).encode()) < 1_000_000 and "more" in html_of(view)
        assert len(repr(view).splitlines()) < 100


def test_a_wide_jobs_per_rank_values_are_not_loaded():
    values = ByRank({rank: Deferred(pytest.fail) for rank in range(1024)})
    checkpoint = in_memory({"rng": values}, world_size=1024)
    assert rows(checkpoint) == ["rng.{0-1023} x1024 a per-rank value, not loaded"]
    assert "0 B without per-rank values" in Parsed(checkpoint).texts


def test_users_text_stays_text(awkward):
    for name, view in every_view(awkward).items():
        assert_is_text(view, name, has_all_texts=name not in ("leaf", "stats"))


def test_a_leafs_card_has_its_path_in_every_format(trained, tmp_path):
    treeckpt.export(trained, tmp_path / "state.pt", format="torch")
    for checkpoint in (treeckpt.open(trained), treeckpt.open(tmp_path / "state.pt")):
        for leaf in (checkpoint.tree["model"]["layers.2.bias"], checkpoint["model.layers"]["2.bias"]):
            assert Parsed(leaf).texts[0] == "model.layers.2.bias  float32[8]"
            assert Parsed(leaf.stats()).texts[0] == "model.layers.2.bias  float32[8]"
    checkpoint = treeckpt.open(trained)
    treeckpt.show(checkpoint["model"])
    assert Parsed(checkpoint["model.head.weight"]).texts[0] == "model.embed.weight = model.head.weight  float32[50, 8]"
    assert Parsed(treeckpt.transforms.cast(checkpoint["model.head.weight"], torch.half)).texts[0] == "float16[50, 8]"


def test_an_optimizers_state_does_not_crowd_the_weights_out_of_a_diff(tmp_path):
    model = layers(20)
    state = {"adam": torch.optim.Adam(model.parameters(), lr=1e-5), "model": model, "step": 0}
    for step in range(3):
        treeckpt.save(state | {"step": step}, tmp_path / str(step))
        sum(parameter.sum() for parameter in model.parameters()).backward()
        state["adam"].step()
    weights = {f"model.{name}" for name in model.state_dict()}
    for step, heading in ((1, "Optimizer state: 123 added"), (2, "Optimizer state: 123 changed")):
        found = treeckpt.diff(tmp_path / str(step - 1), tmp_path / str(step))
        lines = repr(found).splitlines()
        assert {line.split()[1] for line in lines[2:44]} == weights and lines[44].split()[1] == "step"
        assert lines[45] == heading and lines[-1] == "  and 118 more"
        texts = Parsed(found).texts
        assert weights <= set(texts[: texts.index(heading)]) and sum("exp_avg_sq" in text for text in texts) == 41


def test_nan_in_an_optimizers_state_alone_is_not_hidden(trained, tmp_path):
    state = training_state()
    state["optimizer"].state[state["model"].layers[3].bias]["exp_avg_sq"][0] = torch.nan
    treeckpt.save(state | {"step": 8}, tmp_path)
    for view in (treeckpt.diff(trained, tmp_path), treeckpt.open(tmp_path).stats()):
        assert "optimizer.state.layers.3.bias.exp_avg_sq" in repr(view)
        assert ("details", {"class": "tc-part", "open": None}) in Parsed(view).tags


def test_viewing_needs_none_of_the_arrays_files(quarters, tmp_path):
    path = shutil.copytree(quarters, tmp_path / "copy")

    def views():
        checkpoint = treeckpt.open(path)
        things = [checkpoint, checkpoint["w"], treeckpt.plan({"w": 1}, checkpoint), treeckpt.diff(path, path)]
        scoped = treescope.render_to_text(checkpoint.tree)
        with treescope.active_autovisualizer.set_scoped(treescope.ArrayAutovisualizer()):
            assert "Error" not in treescope.render_to_text(checkpoint.tree)
        return [scoped, *map(repr, things), *(html_of(thing) for thing in things)]

    before = views()
    for folder in path.glob("*/*/"):
        shutil.rmtree(folder)
    assert views() == before
    with pytest.raises(treeckpt.CorruptCheckpointError):
        treeckpt.open(path)["w"].read()


def test_a_plan_shows_its_problems_before_what_is_allowed(trained):
    found = treeckpt.plan({"layers": [nn.Linear(8, 9)]}, trained, at="model", allow_extra=True)
    texts = Parsed(found).texts
    assert "does not fit the template (2 problems)" in texts[0]
    assert texts.index("saved (8, 8), template (9, 8)") < texts.index("extra (allowed)")
    assert "treeckpt.transforms.resize" in texts[-1]


def test_a_plans_view_folds_layers_with_the_same_fault(trained):
    found = treeckpt.plan({"layers": [nn.Linear(8, 9) for _ in range(4)]}, trained, at="model", allow_extra=True)
    assert [text for text in Parsed(found).texts if text.startswith("layers")] == [
        "layers.{0-3}.weight",
        "layers.{0-3}.bias",
    ]


def test_treescope_names_a_leaf_and_draws_its_corners_on_request(tmp_path):
    tensor = counting(100, 7, 60, dtype=torch.bfloat16)
    treeckpt.save({"w": tensor}, tmp_path)
    leaf = treeckpt.open(tmp_path)["w"]
    assert (
        treescope.render_to_text(leaf)
        .replace(" ", "")
        .replace("\n", "")
        .startswith("LazyArray(dtype='bfloat16',shape=(100,7,60),size='84kB'")
    )
    assert "<iframe" not in treescope.render_to_html([leaf], compressed=False)
    ours, theirs = (
        treescope.type_registries.lookup_ndarray_adapter(array).get_array_data_with_truncation(
            array, None, (2, None, 3)
        )
        for array in (leaf, tensor.double().numpy())
    )
    np.testing.assert_array_equal(ours[1], theirs[1])
    np.testing.assert_array_equal(ours[0][ours[1]], theirs[0][ours[1]])
    assert "arrayviz" in treescope.render_to_html(treescope.render_array(leaf, truncate=True), compressed=False)


def test_a_checkpoint_is_looked_into_like_a_dict_and_says_what_it_has(trained, tmp_path):
    treeckpt.save([3, {"a": 4}], tmp_path)
    listed = treeckpt.open(tmp_path)
    assert (listed[0], listed[1], 1 in listed, 2 in listed) == (3, {"a": 4}, True, False)
    assert dict(listed) == {"0": 3, "1.a": 4}
    checkpoint = treeckpt.open(trained)
    for key, hint in (("modle", r"It has model\.$"), ("?", "It has model, optimizer, step")):
        with pytest.raises(KeyError, match=hint) as raised:
            checkpoint[key]
        assert isinstance(raised.value, treeckpt.CheckpointError)
    with pytest.raises(TypeError, match="one string"):
        checkpoint.stats(3)
