"""select, drop, merge and rename, and what all transforms promise about trees."""

import threading
from pathlib import Path

import numpy as np
import optree
import pytest
import torch
from torch import nn

import treeckpt
from tests.helpers import assert_same, counting
from tests.transforms.common import stored, values
from treeckpt import ArraySpec, MismatchError
from treeckpt import transforms as T
from treeckpt.errors import SettingError
from treeckpt.tree import buffers


@pytest.mark.parametrize(
    ("tree", "rules", "expected"),
    [
        ({"m": {"fc.w": 1, "b": 2}}, {r"^m\.": "m.body."}, {"m": {"body.fc.w": 1, "body.b": 2}}),
        ({"m": {"fc.w": 1}, "step": 2}, {r"^m\.": ""}, {"fc.w": 1, "step": 2}),
        ({"m": {"fc": {"w": 1}}}, {"fc": "head"}, {"m": {"head": {"w": 1}}}),
        ({"m": {"fc": {"w": 1}}}, {r"fc\.": ""}, {"m": {"w": 1}}),
        ({"m.fc.w": 1}, {"^": "net."}, {"net.m.fc.w": 1}),
        ({"a": (1, [2, {}]), "b": {3: None}}, {"a": "x", "b": "y"}, {"x": (1, [2, {}]), "y": {3: None}}),
        ({"a": ["p", "q"]}, {r"\d": lambda match: str(1 - int(match[0]))}, {"a": ["q", "p"]}),
        ({"a": ["p", "q"]}, {"1": "last"}, {"a": {0: "p", "last": "q"}}),
        ({"a": 1, "b": 2}, {"a": "t", "b": "a", "t": "b"}, {"b": 1, "a": 2}),
        ({"l0_w": 1}, {r"l(\d)_": r"layers.\1."}, {"layers.0.w": 1}),
        (5, {"^$": "step"}, {"step": 5}),
    ],
)
def test_rename_keeps_the_nesting(tree, rules, expected):
    assert_same(T.rename(tree, rules), expected)


def test_select_and_drop_keep_paths_whatever_the_nesting():
    tree = {"layers": [{"w": 0}, {"w": 1}], "layers_2.w": 2, "empty": []}
    assert_same(T.select(tree, "layers.1", "empty"), {"layers": {1: {"w": 1}}, "empty": []})
    assert_same(T.drop(tree, "layers"), {"layers_2.w": 2, "empty": []})
    assert T.drop(tree, "*") == {}


def test_untouched_leaves_are_the_same_objects_or_memory(tmp_path):
    checkpoint, model = stored({"a": counting(2, 3), "b": counting(2)}, tmp_path), nn.Linear(2, 2)
    result = T.permute(T.rename({"old": checkpoint, "model": model}, {"old": "new"}), "new.a", (1, 0))
    assert result["new"]["b"] is checkpoint["b"]
    assert result["model"]["weight"].data_ptr() == model.weight.data_ptr()
    assert not result["model"]["weight"].requires_grad


def test_results_are_pytrees_and_templates():
    def change(tree):
        return T.cast(T.stack(tree, "w.{}", "w"), torch.float64)

    tree = {"w": [counting(2), counting(2, start=2)], "n": np.ones(2, np.float32)}
    assert optree.tree_map(lambda leaf: leaf.shape, change(tree)) == {"w": (2, 2), "n": (2,)}
    template = change(treeckpt.abstract(tree))
    assert treeckpt.abstract(template)["w"] == ArraySpec((2, 2), torch.float64, "cpu")
    expected = {"w": counting(2, 2, dtype=torch.float64), "n": np.ones(2)}
    assert_same(treeckpt.restore(template, change(tree)), expected)
    with pytest.raises(MismatchError, match="no values"):
        treeckpt.restore(None, template)


def test_ties_survive(tmp_path):
    weight = counting(3, 2)
    for number, tree in enumerate([live := {"a": weight, "b": weight}, stored(live, tmp_path / "tied")]):
        changed = T.map_leaves(torch.neg, T.cast(T.permute(T.resize(tree, "*", (4, 2)), "*", (1, 0)), torch.half))
        for source in (changed, stored(changed, tmp_path / str(number))):
            result = treeckpt.restore(None, source)
            assert result["a"] is result["b"]
            assert_same(result["a"], -torch.cat([weight, torch.zeros(1, 2)]).T.half())


def test_unlike_changes_to_a_tie_are_not_tied(tmp_path):
    weight = counting(2, 2)
    tree = dict.fromkeys("abcd", weight)
    tree = T.take(T.take(tree, "a", [0, 0]), "b", [1, 1])
    tree = T.resize(T.resize(tree, "c", (2, 3), fill=1), "d", (2, 3), fill=2)
    expected = {"a": [[0, 1], [0, 1]], "b": [[2, 3], [2, 3]], "c": [[0, 1, 1], [2, 3, 1]], "d": [[0, 1, 2], [2, 3, 2]]}
    assert {path: leaf.tolist() for path, leaf in values(stored(tree, tmp_path)).items()} == expected


def test_a_model_can_be_restored_from_a_transform_of_itself():
    model = nn.Linear(3, 3)
    expected = model.weight.detach().T.clone()
    treeckpt.restore(model, T.permute(model, "weight", (1, 0)))
    assert_same(model.weight.detach(), expected)


def test_tensors_of_parts_stay_whole():
    sparse = torch.eye(3).to_sparse()
    result = treeckpt.restore(None, T.cast(T.rename({"old": sparse}, {"old$": "new"}), torch.float64))
    assert_same(result, {"new": sparse.double()})
    with pytest.raises(MismatchError, match="old: a sparse"):
        T.permute({"old": sparse}, "old", (1, 0))
    with pytest.raises(treeckpt.UnsupportedLeafError, match="old is a sparse"):
        T.map_leaves(torch.neg, {"old": sparse})


def test_generators_survive_a_rename(tmp_path):
    checkpoint = stored({"rng": treeckpt.RNG()}, tmp_path)
    expected = torch.rand(3)
    treeckpt.restore({"run": {"random": treeckpt.RNG()}}, T.rename(checkpoint, {"^rng": "run.random"}))
    assert_same(torch.rand(3), expected)


def test_cast_leaves_all_but_floats_alone():
    tree = {"f": counting(2), "g": counting(2), "i": torch.arange(2), "c": torch.ones(2, dtype=torch.cfloat), "s": 0.1}
    assert_same(values(T.cast(tree, torch.half, "f", "i", "c", "s")), tree | {"f": counting(2).half()})


def test_map_leaves_learns_the_dtype_and_spares_its_inputs():
    tree = {"x": counting(3), "scalar": counting(), "step": 1}
    expected = {"x": torch.tensor([False, True, True]), "scalar": torch.tensor(False), "step": 1}
    assert_same(values(T.map_leaves(lambda x: x.mul_(2) > 1, tree)), expected)
    assert_same(tree["x"], counting(3))


TREE = {
    "e.0.w": counting(2, 3),
    "e.1.w": counting(2, 4),
    "g.0.w": counting(2),
    "g.2.w": counting(2),
    "h.0.w": counting(2),
    "h.0.b": counting(2),
    "h.1.w": counting(2),
    "ids": torch.arange(2),
    "step": 1,
}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: T.select(t, "ids", "e.0.v"), r"'e.0.v' matches no path.*e\.0\.w"),
        (lambda t: T.drop(t, "stp"), "'stp' matches no path.*step"),
        (lambda t: T.cast(t, torch.half, "nope"), "'nope' matches no path"),
        (lambda t: T.rename(t, {"nope": "x"}), "'nope' matches no path"),
        (lambda t: T.rename(t, {r"e\.\d": "e"}), r"e\.w, from e\.0\.w and from e\.1\.w"),
        (lambda t: T.rename(t, {"ids": ""}), "nothing of the path ids"),
        (lambda t: T.merge(t, {"e": [{"w": 1}]}), r"e\.0\.w, from tree 1 and from tree 2"),
        (lambda t: T.stack(t, "x.{}", "x"), "'x.{}' matches no path"),
        (lambda t: T.stack(t, "g.{}.w", "g.w"), r"g\.1\.w is missing, beside g\.0\.w, g\.2\.w"),
        (lambda t: T.stack(t, "h.{}", "h"), r"h\.1\.b is missing"),
        (lambda t: T.stack({"e.999999999999": 1}, "e.{}", "e"), r"e\.0 is missing"),
        (lambda t: T.stack(t, "e.{}.w", "e.w"), r"e\.0\.w, e\.1\.w: .*\[2, 3\].*\[2, 4\]"),
        (lambda t: T.stack(t, "h.{}.w", "ids"), r"ids, from h\.0\.w and from ids"),
        (lambda t: T.stack({"a": ["relu", "gelu"]}, "a.{}", "a"), "a.0, a.1: the values differ"),
        (lambda t: T.unstack(t, "step", "step.{}"), "step has no first dimension"),
        (lambda t: T.concat(t, ["{}.w", "{}.b"], "{}.wb"), r"e\.0\.b is missing, beside e\.0\.w"),
        (lambda t: T.concat(t, ["e.0", "e.1"], "e"), r"e\.0\.w, e\.1\.w: .*\[2, 3\].*\[2, 4\]"),
        (lambda t: T.concat(t, ["g.0.w", "ids"], "x"), r"float32\[2\].*int64\[2\]"),
        (lambda t: T.concat(t, ["ids", "step"], "x"), "only some are arrays"),
        (lambda t: T.concat(t, ["ids", "ids"], "x"), "more than one"),
        (lambda t: T.split(t, "e.0", {"a": 1, "b": 2}), r"e\.0\.w: the sizes \(1, 2\)"),
        (lambda t: T.permute(t, "e", (0, 0)), r"e\.0\.w: .*\n.*e\.1\.w: "),
        (lambda t: T.permute(t, "step", ()), "no array at 'step'"),
        (lambda t: T.reshape(t, "e", (6,)), r"e\.1\.w: float32\[2, 4\]"),
        (lambda t: T.reshape(t, "ids", (-1, -1, 2)), "ids: "),
        (lambda t: T.resize(t, "ids", (2, 2)), "ids: .* 1 dimensions"),
        (lambda t: T.resize(t, "ids", (3,), fill=0.5), "ids: .* cannot hold"),
        (lambda t: T.take(t, "ids", [0, 2]), "ids: 2 is no index"),
        (lambda t: T.take(t, "ids", [0], dim=1), "ids: .* no dimension 1"),
        (lambda t: T.map_leaves(torch.add, t, T.drop(t, "ids")), "ids is not in tree 2"),
        (lambda t: T.map_leaves(torch.add, t, T.resize(t, "ids", (1,))), r"ids is int64\[2\], int64\[1\]"),
        (lambda t: T.map_leaves(lambda x: x / x.norm(), t), r"e\.0\.w: .*not elementwise"),
        (lambda t: T.map_leaves(lambda x: x.T, t), "not elementwise"),
        (lambda t: T.map_leaves(torch.sum, t), "of the shape"),
        (lambda t: T.map_leaves(torch.add, t), "fails on a box of float32"),
    ],
)
def test_bad_input_is_refused_with_its_paths(call, message):
    with pytest.raises(MismatchError, match=message):
        call(TREE)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: T.select(t), "at least one"),
        (lambda t: T.select(t, ["ids", 3]), "one string"),
        (lambda t: T.cast(t, torch.int8), "floating"),
        (lambda t: T.rename(t, {"(": "x"}), "Cannot replace"),
        (lambda t: T.rename(t, {"ids": r"\2"}), "Cannot replace"),
        (lambda t: T.stack(t, "h.0.w", "h"), "one {}"),
        (lambda t: T.stack(t, "h.{}.w", "h.{}"), "no {}"),
        (lambda t: T.concat(t, ["e.0", "e.1"], "{}.e"), "as many wildcards"),
        (lambda t: T.split(t, "ids", {"a": 3, "b": -1}), "below 0"),
        (lambda t: T.resize(t, "ids", (2.5,)), "integers"),
        (lambda t: T.take(t, "ids", [True, False]), "integers"),
        (lambda t: T.take(t, "ids", [[0], [0, 1]]), "integers"),
        (lambda t: T.take(t, "ids", torch.tensor([True, False])), "mask"),
        (lambda t: T.cast("run/4", torch.half), r"treeckpt\.open\('run/4'\)"),
        (lambda t: T.map_leaves(torch.add, Path("a"), Path("b")), r"treeckpt\.open\('a'\)"),
        (lambda t: T.merge("a"), "not a path"),
    ],
)
def test_senseless_arguments_are_refused(call, message):
    with pytest.raises(SettingError, match=message):
        call(TREE)


def test_a_star_in_a_pattern_is_carried_over():
    tree = {f"{part}.{layer}.e.{n}": counting(1, start=n) for part in "ab" for layer in range(2) for n in range(2)}
    assert list(T.stack(tree, "a.*.e.{}", "a.*.all"))[:3] == ["a.0.all", "a.1.all", "b.0.e.0"]


def test_nested_maps_of_many_blocks_share_little_scratch_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(buffers, "_MOST_BYTES", 1)
    x, running, most = counting(4096, 1024), set(), []

    def add(a, b):
        running.add(threading.get_ident())
        most.append(len(running))
        result = a + b
        running.remove(threading.get_ident())
        return result

    inner = T.permute(T.cast(stored({"x": x}, tmp_path, chunk_bytes=1 << 20), torch.float64), "x", (1, 0))
    assert_same(T.map_leaves(add, inner, inner)["x"].read(), 2 * x.double().T)
    assert max(most) == 1


@pytest.mark.parametrize("shape", [(3,), (3, 3)])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a * (1 / a.norm()).clamp(max=1),
        lambda a, b: a * (50 / a.norm()).clamp(max=1),
        lambda a, b: (a - b) / (a - b).abs().max(),
        lambda a, b: a + 1 + 1e-3 * a.std(correction=0),
        lambda a, b: a + 1 + 1e-4 * torch.rand_like(a),
        lambda a, b: a / a.numel(),
    ],
)
def test_functions_of_the_whole_array_are_refused(function, shape):
    with pytest.raises(MismatchError, match="not elementwise"):
        T.map_leaves(function, counting(*shape), counting(*shape))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("shape", [(), (3,), (2, 1, 2, 2, 1, 2)])
def test_elementwise_functions_pass_whatever_the_default_device(dtype, shape):
    x = counting(*shape, start=1).to(dtype)
    for function in (lambda x: 60 // x, torch.exp, lambda x: (x - 5).log().nan_to_num(), lambda x: x * 0.1):
        with torch.device("meta"):
            lazy = T.map_leaves(function, x)
        assert_same(lazy.read(), function(x))


def test_a_chain_of_a_hundred_transforms_is_saved(tmp_path):
    tree = {"x": counting(2)}
    for _ in range(100):
        tree = T.map_leaves(torch.add, tree, {"x": torch.ones(2)})
    assert_same(values(stored(tree, tmp_path)), {"x": counting(2, start=100)})


def test_a_list_of_globs_stands_for_any_one():
    tree = {name: torch.arange(6.0).reshape(2, 3) for name in "abc"}
    assert list(T.select(tree, ["c"], "a")) == ["a", "c"] and list(T.drop(tree, ("a", "c"))) == ["b"]
    assert list(T.drop(tree, [])) == ["a", "b", "c"]
    for transform in (
        lambda globs: T.cast(tree, torch.half, globs),
        lambda globs: T.permute(tree, globs, (1, 0)),
        lambda globs: T.reshape(tree, globs, (6,)),
        lambda globs: T.resize(tree, globs, (3, 3)),
        lambda globs: T.take(tree, globs, [1]),
        lambda globs: T.map_whole(tree, globs, torch.sum),
    ):
        result = transform(["a", "c", "a*"])
        assert [path for path, leaf in result.items() if not isinstance(leaf, torch.Tensor)] == ["a", "c"]
        assert torch.equal(result["a"], transform("a")["a"])
        with pytest.raises(treeckpt.MismatchError, match="'d' matches no path"):
            transform(["a", "d"])
        with pytest.raises(treeckpt.CheckpointError, match="empty"):
            transform([])
