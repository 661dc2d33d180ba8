"""Lazy arithmetic gives torch's bits, and reads nothing until its result is read."""

import itertools
import operator

import numpy as np
import pytest
import torch

import treeckpt
from tests.helpers import assert_same, counting
from tests.transforms.common import Untouchable, stored
from treeckpt import transforms as T
from treeckpt.tree import buffers
from treeckpt.tree.leaf import LazyArray

OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv]
DTYPES = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float16, torch.float32, torch.float64]
NUMBERS = [True, 3, 1001, 0.1, -0.0, 1e-9, np.float32(0.3), np.int64(7)]


def values(shape, dtype, seed=0):
    """Numbers that half precision must round. None is zero, since a NaN's bits depend on its place even in torch."""
    numbers = torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return (1 + numbers * (200 if dtype == torch.uint8 else 3000)).to(dtype)


def lazy(tensor, reads=None):
    def read(index):
        if reads is not None:
            reads.append(tensor[index].numel())
        return tensor[index]

    return treeckpt.lazy(tensor.shape, tensor.dtype, read)


def assert_like_torch(function, *operands):
    """Whole, and in a box of one element, for which torch's kernels take another route."""
    leaves = [lazy(one) if isinstance(one, torch.Tensor) else one for one in operands]
    try:
        expected = function(*operands)
    except RuntimeError:
        with pytest.raises(treeckpt.MismatchError, match="Cannot compute"):
            function(*leaves)
        return
    result = function(*leaves)
    assert isinstance(result, LazyArray) and (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert_same(result.read(), expected)
    for index in itertools.islice(np.ndindex(expected.shape), 3):
        assert_same(result[index], expected[index])


@pytest.mark.parametrize("function", OPERATORS)
def test_every_pair_of_dtypes_is_promoted_as_by_torch(function):
    for first, second in itertools.product(DTYPES, repeat=2):
        for shapes in [(2, 37), (2, 37)], [(2, 37), ()], [(), (37,)], [(2, 37), (1,)]:
            assert_like_torch(function, values(shapes[0], first), values(shapes[1], second, seed=1))


@pytest.mark.parametrize("function", OPERATORS)
def test_numbers_on_either_side(function):
    for dtype, number in itertools.product(DTYPES, NUMBERS):
        assert_like_torch(function, values((37,), dtype), number)
        assert_like_torch(function, number, values((37,), dtype))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_complex_number_over_a_real_array():
    for dtype in torch.float16, torch.float32:
        assert_like_torch(operator.truediv, 1j, values((37,), dtype))


def test_negation_conversion_and_transposition():
    for dtype, shape in itertools.product(DTYPES, [(), (0, 3), (4, 5)]):
        assert_like_torch(operator.neg, values(shape, dtype))
        for other in torch.bfloat16, torch.int32, torch.complex64:
            assert_like_torch(lambda x, other=other: x.to(other) * 2, values(shape, dtype))
    assert_like_torch(lambda x, y: (x.T - y).T / 3, values((4, 5), torch.half), values((4,), torch.float32))
    assert_like_torch(lambda x: x.to(torch.float8_e4m3fn).to(torch.half) + 1, values((4, 5), torch.float32) / 10)
    assert_same(lazy(counting(2, 3, 4)).T.read(), counting(2, 3, 4).permute(2, 1, 0))


@pytest.mark.parametrize("shapes", [[(6, 1), (1, 7)], [(7,), (3, 6, 7)], [(3, 1, 7), (6, 1)], [(0, 7), (7,)]])
def test_stored_arrays_broadcast(shapes, tmp_path):
    a, b = (values(shape, torch.float32, seed) for seed, shape in enumerate(shapes))
    checkpoint = stored({"a": a, "b": b}, tmp_path / "in")
    result = (checkpoint["a"] - checkpoint["b"]) / checkpoint["b"]
    assert_same(stored(result, tmp_path / "out", chunk_bytes=24).tree.read(), (a - b) / b)


@pytest.mark.parametrize("function", OPERATORS)
def test_tensors_and_parameters_on_either_side_stay_lazy(function):
    a, b = values((3, 4), torch.bfloat16), values((4,), torch.float32)
    for tensor in b, torch.nn.Parameter(b):
        assert isinstance(function(tensor, Untouchable(3, 4)), LazyArray)
        assert_same(function(tensor, lazy(a)).read(), function(b, a))
        assert_same(function(lazy(a), tensor).read(), function(a, b))


def test_a_long_running_mean_reads_each_array_once():
    tensors, reads = [values((5,), torch.float32, seed) for seed in range(120)], []

    def running_mean(arrays):
        mean = arrays[0]
        for count, array in enumerate(arrays[1:], 2):
            mean = mean + (array - mean) / count
        return mean

    result = running_mean([lazy(tensor, reads) for tensor in tensors])
    assert reads == []
    assert_same(treeckpt.restore(None, result), running_mean(tensors))
    assert reads == [5] * 120


def test_many_large_inputs_are_read_in_smaller_parts():
    reads, zeros = [], torch.zeros(()).expand(4096, 1024)
    total = sum(lazy(zeros, reads) for _ in range(16)) + 1
    assert total.read().all()
    assert 16 * 4 * max(reads) <= 128 * 2**20


def test_ties_stay_only_where_the_formulas_are_equal():
    leaf, other = lazy(counting(3)), lazy(counting(3))
    tree = {"a": leaf * 0.0, "b": leaf * 0.0, "c": leaf * -0.0, "d": other * 0.0, "e": leaf + 0.0}
    result = treeckpt.restore(None, tree)
    assert result["a"].data_ptr() == result["b"].data_ptr()
    assert len({tensor.data_ptr() for tensor in result.values()}) == 4
    assert_same(result["c"], counting(3) * -0.0)


def test_a_model_can_be_averaged_with_a_checkpoint_in_place(tmp_path):
    layer, saved = torch.nn.Linear(3, 3, bias=False), counting(3, 3)
    expected = (layer.weight.detach().T + saved) / 2
    treeckpt.restore(layer, {"weight": (layer.weight.T + stored(saved, tmp_path).tree) / 2})
    assert_same(layer.weight.detach(), expected)


def test_comparisons_and_torch_functions_read():
    tensor = counting(2, 3)
    leaf = lazy(tensor)
    assert torch.allclose(leaf, tensor) and torch.equal(tensor, leaf) and not torch.allclose(leaf + 1, other=leaf)
    assert_same(torch.as_tensor(leaf.to(torch.bfloat16)), tensor.bfloat16())
    assert_same(torch.tensor(leaf, dtype=torch.float64), tensor.double())
    assert_same(torch.stack([leaf, tensor]), torch.stack([tensor, tensor]))
    assert_same(torch.add(leaf, tensor, alpha=2), tensor * 3)
    assert_same(tensor.add(leaf, alpha=2), tensor * 3)
    assert_same(tensor @ leaf.T, tensor @ tensor.T)
    assert_same(tensor + 1 > leaf * 2, tensor + 1 > tensor * 2)
    assert_same(tensor == leaf, tensor == tensor)
    assert_same(np.ones(3, np.float32) + leaf, (tensor + 1).numpy())
    assert_same(leaf == np.arange(3), tensor.numpy() == np.arange(3))
    assert_same(leaf < np.arange(3), np.arange(3) > leaf)
    total = torch.ones(2, 3)
    total += leaf
    assert_same(total, tensor + 1)
    assert {leaf: 1}[leaf] == 1 and (tensor == treeckpt.ArraySpec((2, 3), torch.float32)) is False


def test_torch_loads_a_lazy_state_dict(tmp_path):
    saved, layer = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    layer.load_state_dict(stored(saved, tmp_path).tree)
    assert_same(layer.state_dict(), saved.state_dict())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x + torch.ones(2), treeckpt.MismatchError, r"float32\[2, 3\] \+ float32\[2\]"),
        (lambda x: x.to(torch.float8_e5m2) + x, treeckpt.MismatchError, "float8_e5m2"),
        (lambda x: x * "2", TypeError, "multiply|unsupported"),
        (lambda x: x + None, TypeError, "unsupported operand"),
        (lambda x: x + torch.eye(2, 3).to_sparse(), treeckpt.UnsupportedLeafError, "sparse"),
        (lambda x: x.to("cpu"), treeckpt.CheckpointError, "takes a dtype"),
        (lambda x: torch.add(x, x, out=x), treeckpt.UnsupportedLeafError, "cannot be changed"),
        (lambda x: torch.relu_(x), treeckpt.UnsupportedLeafError, "cannot be changed"),
        (lambda x: torch.nn.init.normal_(x), treeckpt.UnsupportedLeafError, "cannot be changed"),
    ],
)
def test_what_cannot_be_computed_is_refused_before_any_read(call, error, message):
    with pytest.raises(error, match=message):
        call(Untouchable(2, 3))


def test_arithmetic_on_a_spec_is_a_template():
    template = treeckpt.abstract(torch.ones(2, 3)).T.to(torch.float64)
    assert_same(treeckpt.restore(template, T.cast(counting(3, 2), torch.float64)), counting(3, 2).double())


def test_the_function_of_a_lazy_array_may_itself_read_an_expression(tmp_path, monkeypatch):
    """The outer read holds all the buffers, while the threads of the inner one wait for some."""
    monkeypatch.setattr(buffers, "_MOST_BYTES", 1)
    tensor = counting(3072, 1024)
    doubled = stored(tensor, tmp_path, chunk_bytes=2**22).tree * 2
    assert torch.equal(treeckpt.lazy(tensor.shape, tensor.dtype, doubled.__getitem__) + 1, tensor * 2 + 1)
