"""Line plots of figures across a run's steps, as inline SVG."""

from __future__ import annotations

import colorsys
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from treeckpt.inspection.markup import escaped
from treeckpt.inspection.pictures import ACCENT, ALARM, svg

_WIDTH, _HEIGHT = 272, 124
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, _WIDTH - 8, 16, _HEIGHT - 18
_WIDEST_LINEAR_RATIO = 100


class PlotLine(NamedTuple):
    """A figure at each step. It is NaN or Inf at a step that has no sound value, and the line has a gap there."""

    name: str
    values: Mapping[int, float]
    first_bad_step: int | None = None
    """The step at which the line gets a cross."""


class _Axis(NamedTuple):
    """Spreads the figures from `low` to `high` over the pixels from `start` to `stop`."""

    low: float
    high: float
    start: int
    stop: int
    logarithmic: bool = False

    def pixel(self, figure: float) -> float:
        # Halving keeps the distance between the ends of float64 finite.
        low, high, at = (math.log(x) if self.logarithmic else x / 2 for x in (self.low, self.high, figure))
        share = (at - low) / (high - low) if high > low else 0.5
        return round(self.start + share * (self.stop - self.start), 1)


def line_plot(label: str, lines: Sequence[PlotLine], steps: Sequence[int], alarm_step: int | None = None) -> str:
    """The lines over a run's steps, with a dashed red rule at `alarm_step`."""
    finite = [value for line in lines for value in line.values.values() if math.isfinite(value)]
    low, high = min(finite, default=0), max(finite, default=0)
    across = _Axis(min(steps), max(steps), _LEFT, _RIGHT)
    up = _Axis(low, high, _BOTTOM, _TOP, logarithmic=0 < low * _WIDEST_LINEAR_RATIO < high)
    shapes = [f'<path class="tc-frame" d="M{_LEFT - 4} {_TOP - 4}V{_BOTTOM + 4}H{_RIGHT + 4}"/>']
    shapes += _step_labels(across)
    if finite:
        shapes += _value_labels(up)
    if alarm_step is not None:
        shapes += _rule(alarm_step, across)
    shapes += [_line(line, line_colour(at, len(lines)), across, up) for at, line in enumerate(lines)]
    shapes += [_cross(line, line.first_bad_step, across, up) for line in lines if line.first_bad_step is not None]
    return svg(escaped(label), _WIDTH, _HEIGHT, shapes)


def line_colour(index: int, count: int) -> str:
    """Lines go from blue through green to yellow, in order. Red is kept for NaN and Inf."""
    if count == 1:
        return ACCENT
    share = index / (count - 1)
    channels = colorsys.hls_to_rgb((225 - 180 * share) / 360, 0.6 - 0.2 * min(1, 3 * share), 0.75)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)


def _label(text: str, x: float, y: float, anchor: str, classes: str = "") -> str:
    return f'<text class="tc-tick tc-{anchor} {classes}" x="{x}" y="{y}">{text}</text>'


def _step_labels(axis: _Axis) -> list[str]:
    y = _HEIGHT - 6
    if axis.low == axis.high:
        return [_label(f"step {axis.low}", axis.pixel(axis.low), y, "middle")]
    return [_label(f"step {axis.low}", _LEFT - 4, y, "start"), _label(str(axis.high), _RIGHT + 4, y, "end")]


def _value_labels(axis: _Axis) -> list[str]:
    """The ends of the axis, with as many digits as it takes to tell them apart."""
    digits = next((n for n in range(3, 7) if f"{axis.low:.{n}g}" != f"{axis.high:.{n}g}"), 3)
    ends = dict.fromkeys((axis.low, axis.high))
    labels = [_label(f"{end:.{digits}g}", _LEFT - 7, axis.pixel(end), "end") for end in ends]
    if axis.logarithmic:
        labels.append(_label("log", _LEFT - 7, (_TOP + _BOTTOM) / 2, "end"))
    return labels


def _rule(step: int, across: _Axis) -> list[str]:
    x = across.pixel(step)
    rule = f'<path class="tc-rule" d="M{x} {_TOP - 4}V{_BOTTOM + 4}" stroke="{ALARM}"/>'
    anchor = "end" if x > (_LEFT + _RIGHT) / 2 else "start"
    return [rule, _label(f"NaN or Inf at {step}", x, 5, anchor, "tc-bad")]


def _line(line: PlotLine, colour: str, across: _Axis, up: _Axis) -> str:
    strokes = []
    for is_finite, run in itertools.groupby(line.values.items(), key=lambda point: math.isfinite(point[1])):
        if is_finite:
            points = _thinned([(across.pixel(step), up.pixel(value)) for step, value in run])
            # A stroke of no length is drawn as a dot, so a lone point shows too.
            strokes.append("M" + " ".join(f"{x:g},{y:g}" for x, y in points) + "h0")
    path = f'<path class="tc-line" d="{"".join(strokes)}" stroke="{colour}">'
    return f"{path}<title>{escaped(line.name)}</title></path>"


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """The highest and the lowest point in every four pixels, so that a long run stays small and keeps its spikes."""
    kept = {points[0], points[-1]}
    for _, group in itertools.groupby(points, key=lambda point: point[0] // 4):
        by_height = sorted(group, key=lambda point: point[1])
        kept |= {by_height[0], by_height[-1]}
    return sorted(kept)


def _cross(line: PlotLine, step: int, across: _Axis, up: _Axis) -> str:
    """A cross at a step, as high as the line last was before it."""
    before = [value for earlier, value in line.values.items() if earlier < step and math.isfinite(value)]
    x, y = across.pixel(step), up.pixel(before[-1]) if before else _TOP + 2
    title = f"<title>{escaped(line.name)} has NaN or Inf at step {step}</title>"
    return f'<path class="tc-line" d="M{x - 3:g} {y - 3:g}l6 6m0 -6l-6 6" stroke="{ALARM}">{title}</path>'
