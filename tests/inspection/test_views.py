import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
import treescope
from torch import nn

import treeckpt
from tests.helpers import counting
from tests.inspection.conftest import ESCAPES, MARKUP, every_view, html_of, layers
from treeckpt.layout.box import Box
from treeckpt.tree.leaf import ArraySpec
from treeckpt.tree.paths import ByRank, Deferred

OUR_TAGS = {"div", "span", "b", "style", "details", "summary", "svg", "g", "rect", "path", "text", "title"}


class Parsed(HTMLParser):
    def __init__(self, view):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html_of(view))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.lasttag != "style":
            self.texts.append(data.strip())


def in_memory(tree, **fields):
    return treeckpt.Checkpoint("here", "test", tree, **fields)


def rows(checkpoint):
    return [" ".join(line.partition("─ ")[2].split()) for line in repr(checkpoint).splitlines() if "─ " in line]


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
    assert checkpoint.path in Parsed(checkpoint).texts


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
        parsed = Parsed(view)
        assert {tag for tag, _ in parsed.tags} <= OUR_TAGS, name
        assert not [key for _, attributes in parsed.tags for key in attributes if key.startswith(("on", "src", "href"))]
        assert html_of(view).isprintable(), name
        assert all(line.isprintable() for line in repr(view).split("\n")), name
        if name not in ("leaf", "stats"):
            for text in (repr(view), " ".join(parsed.texts)):
                assert all(markup in text for markup in MARKUP[1:]), name
                assert all(ascii(escape)[1:-1] in text for escape in ESCAPES), name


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
