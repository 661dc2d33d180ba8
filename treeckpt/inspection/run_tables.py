"""A run's steps and its statistics as tables, which `text` and `html` both draw."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from treeckpt.errors import listed, shown
from treeckpt.folding import numbered
from treeckpt.inspection.formatting import LEVELS, counted, number_text, printable, size_text
from treeckpt.inspection.run import RunOverview, RunStats, StepRecord
from treeckpt.inspection.tables import ResultTable, TableRow, Tone, optimizer_section
from treeckpt.inspection.trends import Trend, first_to_break, trends_of

_MOST_METRICS, _MOST_MARKS, _MOST_ERRORS, _MOST_NAMED = 8, 24, 10, 3
_LEFT_OUT_AS = {
    "pruned": "pruned or never saved",
    "unfinished": "unfinished",
    "partial": "partly on other nodes",
    "unreadable": "unreadable",
}


def metric_names(run: RunOverview) -> list[str]:
    """The metrics that get a column and a plot: those that most steps have."""
    counts = Counter(name for record in run.records for name in record.metrics)
    return [name for name, _ in counts.most_common(_MOST_METRICS)]


def overview_table(run: RunOverview) -> ResultTable:
    """A row for each step, the latest first."""
    metrics = metric_names(run)
    rows = [_step_row(record, metrics, is_best=record.step == run.best) for record in reversed(run.records)]
    committed = [record for record in run.records if record.state == "committed"]
    size = size_text(sum(record.totals["nbytes"] for record in committed))
    holds = f"{counted(len(committed), 'step')}, {size}" if committed else "no committed step"
    notes = _error_notes(run.records)
    if partial := [record.step for record in committed if "part" in record.totals]:
        notes.append(f"This node holds only a part of {numbered('step', partial)}. The sizes are of whole steps.")
    if run.earlier:
        holds = f"the latest {holds}"
        notes.append(f"{counted(run.earlier, 'earlier step')} left out. `treeckpt show` prints them all.")
    if more := len({name for record in run.records for name in record.metrics}) - len(metrics):
        notes.append(f"{counted(more, 'more metric')} left out. Each step's metadata has them all.")
    columns = ("step", "", *(printable(name, 40) for name in metrics), "size", "ranks", "saved")
    figures = [0, *range(2, len(columns) - 1)]
    return ResultTable(f"Run {printable(run.path)}: {holds}.", "head", columns, rows, notes, figures)


def _step_row(record: StepRecord, metrics: Sequence[str], *, is_best: bool) -> TableRow:
    if record.state != "committed":
        cells = (str(record.step), record.state, "", "", "", *("" for _ in metrics))
        return TableRow(cells, "bad" if record.state == "unreadable" else "dim")
    facts = [record.facts.get(name, "") for name in ("size", "world size", "saved")]
    values = [number_text(record.metrics.get(name)) for name in metrics]
    row = TableRow((str(record.step), "best" if is_best else "", *values, *facts), "good" if is_best else "")
    return row if all(map(math.isfinite, record.metrics.values())) else row._replace(tone="bad")


def stats_table(run: RunStats) -> ResultTable:
    """A row for each array. Those that had NaN or Inf earliest come first."""
    trends, steps = trends_of(run), list(run)
    first_step, broken = first_to_break(trends)
    scope = f"{counted(len(trends), 'array')} over {counted(len(steps), 'step')} of {printable(run._path)}"
    if not steps:
        headline = f"{printable(run._path)} has no step that could be read."
    elif first_step is None:
        headline = f"No NaN or Inf in {scope}."
    else:
        headline = f"NaN or Inf first appears at step {first_step}, in {len(broken):,} of {scope}."

    ordered = sorted(trends, key=_urgency)
    weights = [_trend_row(trend, steps) for trend in ordered if not trend.is_optimizer_state]
    slots = [_trend_row(trend, steps) for trend in ordered if trend.is_optimizer_state]
    span = f"norm, steps {steps[0]} to {steps[-1]}" if steps else ""
    columns = ("path", span, "first", "last finite", "NaN or Inf at")
    notes = _first_bad_notes(steps, first_step, broken) + _mask_notes(trends, broken) + _skipped_notes(run._skipped)
    tone: Tone = "bad" if broken else "warn" if run._skipped or not steps else "good"
    return ResultTable(headline, tone, columns, weights, notes, (2, 3, 4), optimizer_section(slots))


def _urgency(trend: Trend) -> tuple[bool, bool, int]:
    return trend.first_bad_step is None, trend.began_with_inf, trend.first_bad_step or 0


def _trend_row(trend: Trend, steps: Sequence[int]) -> TableRow:
    finite = [norm for norm in trend.norms.values() if math.isfinite(norm)]
    ends = (number_text(finite[0]), number_text(finite[-1])) if finite else ("-", "-")
    cells = (shown(trend.path), _sparkline(trend, steps), *ends, number_text(trend.first_bad_step))
    return TableRow(cells, "" if trend.first_bad_step is None else "bad")


def _sparkline(trend: Trend, steps: Sequence[int]) -> str:
    """A bar for each step, or for the highest of several in a long run. `!` is NaN or Inf, and `.` is no value."""
    finite = [norm for norm in trend.norms.values() if math.isfinite(norm)]
    low, high = min(finite, default=0), max(finite, default=0)
    height = max(high - low, high / 10) or 1  # A norm that hardly moves must look flat.
    width, marks = math.ceil(len(steps) / _MOST_MARKS), []
    for start in range(0, len(steps), width):
        norms = [trend.norms[step] for step in steps[start : start + width] if step in trend.norms]
        if not norms:
            marks.append(".")
        elif all(map(math.isfinite, norms)):
            marks.append(LEVELS[1 + round(7 * ((max(norms) - low) / height))])
        else:
            marks.append("!")
    return "".join(marks)


def _first_bad_notes(steps: Sequence[int], first_step: int | None, broken: Sequence[Trend]) -> list[str]:
    if first_step is None:
        return []
    paths = [trend.path for trend in sorted(broken, key=lambda trend: trend.is_optimizer_state)]
    notes = [f"At step {first_step}, it is in {listed(paths, _MOST_NAMED)}."]
    if earlier := [step for step in steps if step < first_step]:
        notes.append(f"Step {earlier[-1]} is the last one read before that.")
    return notes


def _mask_notes(trends: Sequence[Trend], broken: Sequence[Trend]) -> list[str]:
    masks = [trend.path for trend in trends if trend.began_with_inf]
    if not masks or broken[0].began_with_inf:
        return []
    return [f"Not counted, because they had Inf from the start and got no worse: {listed(masks, _MOST_NAMED)}."]


def _skipped_notes(records: Sequence[StepRecord]) -> list[str]:
    notes = []
    for state, words in _LEFT_OUT_AS.items():
        if steps := [record.step for record in records if record.state == state]:
            notes.append(f"Left out as {words}: {numbered('step', steps)}.")
    if any(record.state == "partial" for record in records):
        notes.append("To read all of a step, copy the nodes' folders over one another, and look at the copy.")
    return notes + _error_notes(records)


def _error_notes(records: Sequence[StepRecord]) -> list[str]:
    unreadable = [record for record in records if record.state == "unreadable"]
    return [f"Step {record.step} is unreadable. {printable(record.error)}" for record in unreadable[-_MOST_ERRORS:]]
