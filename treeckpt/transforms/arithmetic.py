"""The operators of lazy arrays. An expression of any length is one `MappedArray` of the arrays that it starts from."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from treeckpt.errors import MismatchError, SettingError, UnsupportedLeafError
from treeckpt.layout.box import Shape
from treeckpt.live.arrays import is_composite, lazy_array
from treeckpt.transforms.derived import MappedArray
from treeckpt.transforms.rearranged import PermutedArray
from treeckpt.transforms.replacement import TransformCache
from treeckpt.tree.bits import ITEMSIZE, dtype_name
from treeckpt.tree.leaf import LazyArray, described

_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "neg": operator.neg,
    "to": lambda tensor: tensor,  # Every operation ends by converting to its dtype.
}


class Operand(NamedTuple):
    """Where an operation gets a value from.

    Attributes:
        kind: `"input"`, `"result"` or `"number"`.
        value: The position of the input or of the earlier operation, or else the number.
        text: A number's `repr`, since 1, 1.0 and True compare equal, as do 0.0 and -0.0.
        is_single: Whether the whole array has only one element.
    """

    kind: str
    value: Any
    text: str = ""
    is_single: bool = False


class Operation(NamedTuple):
    """One step of a formula, and the dtype of its result."""

    symbol: str
    operands: tuple[Operand, ...]
    dtype: torch.dtype

    def apply(self, inputs: Sequence[torch.Tensor], results: dict[int, torch.Tensor]) -> torch.Tensor:
        values, has_number = [], any(operand.kind == "number" for operand in self.operands)
        for kind, value, _, is_single in self.operands:
            if kind != "number":
                value = inputs[value] if kind == "input" else results[value]
                # Of two arrays, torch first converts each that has several elements. A box may have one element
                # where its array has many, and would then be rounded otherwise.
                if not is_single and not has_number:
                    value = value.to(self.dtype)
            values.append(value)
        result: torch.Tensor = _OPERATORS[self.symbol](*values)
        return result.to(self.dtype)


class FormulaArray(MappedArray):
    """The last result of some operations, each of which takes inputs, numbers and earlier results.

    Nested arrays would read an input once for each use, and a long sum would pass Python's recursion limit.
    """

    def __init__(self, operations: tuple[Operation, ...], inputs: Sequence[LazyArray]) -> None:
        self.operations = operations
        super().__init__(partial(_evaluate, operations), inputs, operations[-1].dtype, recipe=operations)


def _evaluate(operations: Sequence[Operation], *inputs: torch.Tensor) -> torch.Tensor:
    """Run the operations, and drop each result once the last operation that takes it has run."""
    uses = Counter(one.value for operation in operations for one in operation.operands if one.kind == "result")
    results: dict[int, torch.Tensor] = {}
    for position, operation in enumerate(operations):
        results[position] = operation.apply(inputs, results)
        for operand in operation.operands:
            if operand.kind == "result":
                uses[operand.value] -= 1
                if not uses[operand.value]:
                    del results[operand.value]
    return results[len(operations) - 1]


class _FormulaBuilder:
    """Joins the formulas of an operation's operands. What they have in common is kept once."""

    def __init__(self) -> None:
        self.inputs: list[LazyArray] = []
        self.operations: dict[Operation, int] = {}
        self._positions: dict[Hashable, int] = {}

    def add(self, value: LazyArray | complex) -> Operand:
        if not isinstance(value, LazyArray):
            return Operand("number", value, repr(value))
        is_single = all(size == 1 for size in value.shape)
        if not isinstance(value, FormulaArray):
            return Operand("input", self._add_input(value), is_single=is_single)
        return Operand("result", self._add_formula(value), is_single=is_single)

    def add_operation(self, operation: Operation) -> int:
        return self.operations.setdefault(operation, len(self.operations))

    def _add_input(self, array: LazyArray) -> int:
        position = self._positions.setdefault(array.identity(), len(self.inputs))
        if position == len(self.inputs):
            self.inputs.append(array)
        return position

    def _add_formula(self, formula: FormulaArray) -> int:
        is_first = not self.inputs
        moved = {"input": [self._add_input(array) for array in formula.inputs], "result": []}
        if is_first:  # Nothing moves, so a long sum need not make each of its operations again.
            self.operations = {operation: position for position, operation in enumerate(formula.operations)}
            return len(self.operations) - 1
        for operation in formula.operations:
            operands = tuple(
                operand if operand.kind == "number" else operand._replace(value=moved[operand.kind][operand.value])
                for operand in operation.operands
            )
            moved["result"].append(self.add_operation(operation._replace(operands=operands)))
        return moved["result"][-1]


def calculate(symbol: str, *values: Any) -> Any:
    """The lazy result of an operator, or `NotImplemented` for an operand that is no number, tensor or lazy array."""
    operands = [_operand(value) for value in values]
    if any(operand is None for operand in operands):
        return NotImplemented
    try:
        np.broadcast_shapes(*(operand.shape for operand in operands if isinstance(operand, LazyArray)))
        dtype = _OPERATORS[symbol](*map(_example, operands)).dtype
    except (RuntimeError, ValueError, OverflowError) as error:
        names = [described(operand) if isinstance(operand, LazyArray) else repr(operand) for operand in operands]
        text = f"-{names[0]}" if symbol == "neg" else f" {symbol} ".join(names)
        raise MismatchError(f"Cannot compute {text}: {error}") from None
    return _formula(symbol, operands, dtype)


def converted(array: LazyArray, dtype: torch.dtype) -> LazyArray:
    """The array in another dtype, as by `Tensor.to`."""
    if not isinstance(dtype, torch.dtype) or dtype_name(dtype) not in ITEMSIZE:
        raise SettingError(f"A lazy array's `to` takes a dtype, not {dtype!r}. For a device, call read().to(device).")
    if dtype == array.dtype:
        return array
    try:
        _example(array).to(dtype)
    except RuntimeError as error:
        raise MismatchError(f"Cannot convert {described(array)} to {dtype_name(dtype)}: {error}") from None
    return _formula("to", [array], dtype)


def transposed(array: LazyArray) -> LazyArray:
    """The array with its dimensions in reverse order."""
    if array.ndim < 2:
        return array
    dims: Shape = tuple(reversed(range(array.ndim)))
    return TransformCache().apply(lambda source: [PermutedArray(source, dims)], [array])[0]


def _formula(symbol: str, operands: Sequence[LazyArray | complex], dtype: torch.dtype) -> LazyArray:
    builder = _FormulaBuilder()
    builder.add_operation(Operation(symbol, tuple(map(builder.add, operands)), dtype))
    operations = tuple(builder.operations)
    return TransformCache().apply(lambda *inputs: [FormulaArray(operations, inputs)], builder.inputs)[0]


def _operand(value: Any) -> Any:
    """A lazy array or a number of Python's own, or else `None`."""
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if isinstance(value, LazyArray | int | float | complex):
        return value
    if not isinstance(value, torch.Tensor):
        return None
    if is_composite(value):
        raise UnsupportedLeafError("Lazy arithmetic takes only dense tensors, not sparse or quantized ones.")
    return lazy_array(value.detach())


def _example(operand: Any) -> Any:
    """A value that torch promotes as it would the operand. That depends on the dtype, and on whether it is 0-d."""
    if not isinstance(operand, LazyArray):
        return operand
    zero = torch.zeros(operand.itemsize, dtype=torch.uint8, device="cpu").view(operand.dtype)  # Any dtype has this.
    return zero if operand.ndim else zero[0]
