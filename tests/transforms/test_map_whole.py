"""`map_whole` runs a function on whole arrays, late and seldom."""

import pytest
import torch

import treeckpt
from tests.helpers import assert_same, counting
from tests.transforms.common import Untouchable, stored, values
from treeckpt import transforms as T
from treeckpt.transforms import whole
from treeckpt.tree import buffers


def counted(function):
    """The function, and a list with the first element of each real tensor that it gets."""
    calls = []

    def wrapped(tensor):
        if not tensor.is_meta:
            calls.append(int(tensor.flatten()[0]))
        return function(tensor)

    return wrapped, calls


def quantize(weight):
    scale = weight.abs().amax(1, keepdim=True) / 127
    return {"codes": (weight / scale).round().to(torch.int8), "scale": scale}


def test_results_have_any_shape_dtype_and_number(tmp_path):
    weight = counting(6, 8)
    checkpoint = stored({"a": weight, "b": weight + 1, "c": weight + 2, "step": 3}, tmp_path)
    result = T.map_whole(T.map_whole(checkpoint, "a", quantize), ["b", "step"], torch.linalg.norm)
    expected = {"a": quantize(weight), "b": (weight + 1).norm(), "c": weight + 2, "step": 3}
    assert_same(treeckpt.restore(None, result), expected)


def test_nothing_is_read_even_where_the_function_uses_other_arrays():
    matrix, other = torch.ones(4, 5), Untouchable(5, 2)
    result = T.map_whole({"w": Untouchable(3, 4)}, "w", lambda w: (w @ matrix @ other + 1).half())
    assert (result["w"].shape, result["w"].dtype) == ((3, 2), torch.half)


def test_an_adapter_is_merged_from_lazy_arrays(tmp_path):
    w, a, b = counting(4, 3), counting(2, 3), counting(4, 2)
    saved = stored({"w": w, "a": a, "b": b}, tmp_path)
    merged = T.map_whole(saved, "w", lambda weight: weight + torch.matmul(saved["b"], saved["a"] * 2))
    assert_same(merged["w"].read(), w + b @ (a * 2))


def test_operators_in_the_function_take_lazy_arrays_on_either_side(tmp_path):
    w, delta = counting(4, 3), counting(3, start=1)
    saved = stored({"w": w, "delta": delta}, tmp_path)

    def function(weight, other):
        return [weight / other, other - weight, (weight - other).abs()]

    result = T.map_whole(saved, "w", lambda weight: function(weight, saved["delta"]))
    assert_same(treeckpt.restore(None, result["w"]), function(w, delta))


@pytest.mark.parametrize("verb", ["restore", "save", "export"])
def test_each_array_is_computed_once_though_few_fit_in_the_cache(verb, tmp_path, monkeypatch):
    monkeypatch.setattr(whole, "_LEAST_KEPT_BYTES", 0)
    tree = {str(number): counting(300, 300, start=number) for number in range(6)}
    function, calls = counted(lambda tensor: tensor / tensor.norm())
    result = T.map_whole(stored(tree, tmp_path / "in", chunk_bytes=2**18), "*", function)
    expected = {path: tensor / tensor.norm() for path, tensor in tree.items()}
    if verb == "restore":
        found = {path: torch.empty(300, 300) for path in tree}
        parts = [(slice(0, 1), slice(0, 300)), (slice(1, 300), slice(0, 100)), (slice(1, 300), slice(100, 300))]
        boxes = {path: [(found[path][part], [one.start for one in part]) for part in parts] for path in tree}
        template = {path: treeckpt.Sharded.from_boxes((300, 300), boxes[path]) for path in tree}
        treeckpt.restore(template, result, inplace=True)
    elif verb == "save":
        found = values(stored(result, tmp_path / "out", chunk_bytes=2**17))
    else:
        treeckpt.export(result, tmp_path / "a.pt", format="torch", options=treeckpt.Options(max_inflight_bytes=2**17))
        found = torch.load(tmp_path / "a.pt")
    assert_same(found, expected)
    assert sorted(calls) == list(range(6))
    result["0"].read()  # It has left the cache, which would otherwise grow with the tree.
    assert len(calls) == 7


def test_ties_and_the_parts_of_a_result_share_one_call(tmp_path):
    weight = counting(4, 4)
    function, calls = counted(quantize)
    result = treeckpt.restore(None, T.map_whole(stored({"a": weight, "b": weight}, tmp_path), "*", function))
    assert result["a"]["codes"].data_ptr() == result["b"]["codes"].data_ptr() and calls == [0]


def test_a_live_tensor_is_not_changed_and_each_read_sees_its_current_values(tmp_path):
    weight = torch.ones(3)
    result = T.cast(T.map_whole({"w": weight}, "w", lambda tensor: tensor.cumsum_(0)), torch.half)
    readers = [
        lambda: result["w"].read(),
        lambda: treeckpt.restore(None, result)["w"],
        lambda: stored(result, tmp_path)["w"].read(),
    ]
    for value, read in enumerate(readers, 1):
        weight.data.fill_(value)
        assert read().tolist() == [value, 2 * value, 3 * value] and weight.tolist() == [value] * 3


def test_threads_that_wait_for_a_result_do_not_starve_its_inputs_of_buffers(tmp_path, monkeypatch):
    monkeypatch.setattr(buffers, "_MOST_BYTES", 1)
    tensor = counting(3072, 1024)
    source = {"w": stored(tensor, tmp_path, chunk_bytes=2**22).tree * 2}
    result = T.map_whole(T.map_whole(source, "w", torch.flipud), "w", torch.fliplr)["w"] + 1
    assert torch.equal(result.read(), (tensor * 2).flip(0, 1) + 1)


def test_a_function_that_needs_values_answers_for_the_meta_tensor_itself():
    def clipped(tensor):
        return tensor if tensor.is_meta else tensor.clamp(max=tensor.median().item())

    assert T.map_whole(counting(5), "", clipped).read().tolist() == [0, 1, 2, 2, 2]


@pytest.mark.parametrize(
    ("glob", "function", "message"),
    [
        ("w", lambda x: x * x.max().item(), "fails on a meta tensor.*is_meta"),
        ("w", lambda x: 3, "returned a int"),
        ("step", torch.neg, "finds no array"),
        ("x", torch.neg, "matches no path"),
        ("half", torch.neg, "another rank"),
        ("sparse", torch.neg, "sparse"),
        (torch.neg, "w", "and then a function"),
    ],
)
def test_refusals(glob, function, message):
    half = treeckpt.Sharded(torch.ones(2), (4,), (0,))
    with pytest.raises(treeckpt.CheckpointError, match=message):
        T.map_whole({"w": Untouchable(2), "step": 1, "half": half, "sparse": torch.eye(2).to_sparse()}, glob, function)


def test_a_result_unlike_the_meta_one_is_refused():
    result = T.map_whole({"w": torch.ones(4)}, "w", lambda tensor: tensor if tensor.is_meta else tensor[:1])
    with pytest.raises(treeckpt.MismatchError, match=r"returned float32\[1\].*float32\[4\]"):
        result["w"].read()
