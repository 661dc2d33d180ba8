"""How each array of a run changed from step to step, and where NaN or Inf first appears."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from treeckpt.folding import spans
from treeckpt.inspection.run import RunStats
from treeckpt.tree.stats import Stats

_INDEX = re.compile(r"(?<![^.@])\d{1,18}(?![^.@])", re.ASCII)
"""A whole key that is a number, such as that of a layer."""


@dataclass(frozen=True)
class Trend:
    """The statistics of one array, at each step that has it."""

    path: str
    by_step: dict[int, Stats]
    is_optimizer_state: bool

    @cached_property
    def norms(self) -> dict[int, float]:
        """The norm at each step. It is NaN where the array holds NaN or Inf."""
        return {step: (stats.norm or 0) if stats.finite else math.nan for step, stats in self.by_step.items()}

    @cached_property
    def first_bad_step(self) -> int | None:
        return next((step for step, stats in self.by_step.items() if not stats.finite), None)

    @property
    def began_with_inf(self) -> bool:
        """Whether it has Inf from its first step on, but never more and never NaN, as a mask or a best loss may."""
        first, *later = self.by_step.values()
        is_no_worse = all(not stats.nan and stats.inf <= first.inf for stats in (first, *later))
        return bool(first.inf and later and is_no_worse)

    @property
    def is_worth_a_plot(self) -> bool:
        """The norms of integers, such as a generator's state, and of an optimizer's counters say nothing."""
        stats = next(iter(self.by_step.values()))
        is_counter = self.is_optimizer_state and stats._array.endswith("[]")
        is_floating = "float" in stats._array or "complex" in stats._array
        return self.first_bad_step is not None or (is_floating and not is_counter)


def trends_of(run: RunStats) -> list[Trend]:
    by_path: dict[str, dict[int, Stats]] = {}
    for step, found in sorted(run.items()):
        for path, stats in found.items():
            by_path.setdefault(path, {})[step] = stats
    return [Trend(path, by_step, path in run._optimizer_paths) for path, by_step in by_path.items()]


def first_to_break(trends: Sequence[Trend]) -> tuple[int | None, list[Trend]]:
    """The step at which NaN or Inf first appears, and the arrays in which it does.

    An array that began with Inf would hide that step, so it counts only if no other has NaN or Inf.
    """
    broken = [trend for trend in trends if trend.first_bad_step is not None]
    broken = [trend for trend in broken if not trend.began_with_inf] or broken
    step = min((trend.first_bad_step for trend in broken if trend.first_bad_step is not None), default=None)
    return step, [trend for trend in broken if trend.first_bad_step == step]


def by_kind(trends: Iterable[Trend]) -> list[list[Trend]]:
    """The arrays whose paths differ only in their numbers, such as the same weight of each layer, in their order."""
    kinds: dict[tuple[str, ...], list[Trend]] = {}
    for trend in trends:
        kinds.setdefault(tuple(_INDEX.split(trend.path)), []).append(trend)
    return [sorted(kind, key=lambda trend: _indices(trend.path)) for kind in kinds.values()]


def kind_name(paths: Sequence[str]) -> str:
    """One name for paths that differ only in their numbers.

    >>> kind_name(["layers.0.experts.7.w", "layers.1.experts.7.w", "layers.2.experts.7.w"])
    'layers.{0-2}.experts.7.w'
    """
    columns = map(set, zip(*map(_indices, paths), strict=True))

    def folded(match: re.Match[str]) -> str:
        numbers = next(columns)
        return match[0] if len(numbers) == 1 else f"{{{spans(numbers)}}}"

    return _INDEX.sub(folded, paths[0])


def numbered_part(path: str) -> str:
    """What tells a path from the others of its kind: its keys from the one before its first number to its last.

    >>> numbered_part("model.encoder.layers.2.mlp.weight")
    'layers.2'
    """
    numbers = list(_INDEX.finditer(path))
    if not numbers:
        return path
    start = path.rfind(".", 0, max(numbers[0].start() - 1, 0)) + 1
    return path[start : numbers[-1].end()]


def _indices(path: str) -> list[int]:
    return [int(number) for number in _INDEX.findall(path)]
