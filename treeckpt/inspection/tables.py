"""Plans, diffs, reports and statistics as a headline over a table, which `text` and `html` both draw."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from functools import singledispatch
from typing import Literal, NamedTuple

from treeckpt.errors import shown
from treeckpt.inspection.diff import Change, Diff, severity
from treeckpt.inspection.formatting import counted, number_text, printable, value_text
from treeckpt.inspection.roles import optimizer_state_paths
from treeckpt.tree.checkpoint import Report
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.plan import Plan
from treeckpt.tree.stats import Stats, TreeStats

Tone = Literal["", "head", "good", "warn", "bad", "dim"]


class TableRow(NamedTuple):
    """A row of printable cells."""

    cells: Sequence[str]
    tone: Tone = ""


class TableSection(NamedTuple):
    """Rows that stand apart, below the others."""

    title: str
    tone: Tone
    rows: Sequence[TableRow]


class ResultTable(NamedTuple):
    """The rows that matter most come first, since a view may show only some.

    Attributes:
        figures: The columns that are aligned to the right.
        optimizer: The rows of an optimizer's state. It has several for each weight, which would crowd those out.
    """

    headline: str
    tone: Tone
    columns: Sequence[str]
    rows: Sequence[TableRow]
    notes: Sequence[str] = ()
    figures: Collection[int] = ()
    optimizer: TableSection | None = None


def optimizer_section(rows: Sequence[TableRow], about: str = "") -> TableSection | None:
    """The section for these rows. Unless `about` says what they are, they are arrays, and the bad ones have NaN."""
    bad = sum(row.tone == "bad" for row in rows)
    about = about or counted(len(rows), "array") + (f", {bad:,} with NaN or Inf" if bad else "")
    return TableSection(f"Optimizer state: {about}", "bad" if bad else "dim", rows) if rows else None


@singledispatch
def table_of(result: object) -> ResultTable:
    raise NotImplementedError(type(result))


@table_of.register
def _of_plan(plan: Plan) -> ResultTable:
    rows = []
    for allowed in (False, True):
        for kind, lines in plan._folded(allowed=allowed).items():
            label = f"{kind} (allowed)" if allowed else kind
            rows += [TableRow((label, line.path, printable(line.text)), "dim" if allowed else "bad") for line in lines]
    problems = counted(len(plan._problems), "problem")
    verdict = "fits the template" if plan.ok else f"does not fit the template ({problems})"
    headline = f"{printable(plan._source)} {verdict}."
    return ResultTable(headline, "good" if plan.ok else "bad", ("", "path", "detail"), rows, plan._advice)


@table_of.register
def _of_report(report: Report) -> ResultTable:
    verdict = "is sound" if report.ok else f"is damaged ({counted(len(report.problems), 'problem')})"
    rows = [TableRow((printable(problem),)) for problem in report.problems]
    if report._part is not None:
        verdict = f"is {report._part}. That part {verdict}"
    return ResultTable(f"{printable(report._path)} {verdict}.", "good" if report.ok else "bad", ("",), rows)


@table_of.register
def _of_diff(diff: Diff) -> ResultTable:
    names = " and ".join(map(printable, diff._names))
    if not diff:
        return ResultTable(f"{names} are equal ({counted(diff._unchanged, 'leaf', 'leaves')}).", "good", (), ())
    rows = [(path, TableRow(("added", shown(path), "", "", value_text(v)), "good")) for path, v in diff.added.items()]
    for path, leaf in diff.removed.items():
        rows.append((path, TableRow(("removed", shown(path), "", "", value_text(leaf)), "bad")))
    for path, change in sorted(diff.changed.items(), key=lambda item: _interest(item[1]), reverse=True):
        cells = "changed", shown(path), number_text(change.max_abs), number_text(change.relative), _detail(change)
        rows.append((path, TableRow(cells, "bad" if change.nonfinite else "warn")))
    others = [row for path, row in rows if path not in diff._optimizer_paths]
    slots = [row for path, row in rows if path in diff._optimizer_paths]
    about = [f"{count:,} {kind}" for kind, count in Counter(row.cells[0] for row in slots).items()]
    if broken := sum(change.nonfinite > 0 for path, change in diff.changed.items() if path in diff._optimizer_paths):
        about.append(f"{broken:,} to or from NaN or Inf")
    counts = f"{len(diff.changed):,} changed, {len(diff.added):,} added, {len(diff.removed):,} removed"
    headline = f"{names} differ: {counts}, {diff._unchanged:,} unchanged."
    columns = ("", "path", "max abs", "relative", "detail")
    tone: Tone = "bad" if any(change.nonfinite for change in diff.changed.values()) else "warn"
    return ResultTable(headline, tone, columns, others, (), (2, 3), optimizer_section(slots, ", ".join(about)))


def _interest(change: Change) -> tuple[bool, float, float]:
    """Counters and the states of generators change a great deal at every step, so they come after the weights."""
    is_weight = isinstance(change.before, LazyArray) and "float" in change.before.dtype_name
    return is_weight or change.kind != "value" or change.nonfinite > 0, *severity(change)


@table_of.register
def _of_stats(found: TreeStats) -> ResultTable:
    rows = {
        path: TableRow((shown(path), stats._array, *figures(stats).values()), "" if stats.finite else "bad")
        for path, stats in sorted(found.items(), key=lambda item: item[1].finite)
    }
    slot_paths = optimizer_state_paths(found)
    others = [row for path, row in rows.items() if path not in slot_paths]
    slots = [row for path, row in rows.items() if path in slot_paths]
    bad, arrays = len(found.nonfinite), counted(len(found), "array")
    headline = f"NaN or Inf in {bad:,} of {arrays}." if bad else f"No NaN or Inf in {arrays}."
    columns = ("path", "array", "min", "max", "mean", "norm", "NaN", "Inf")
    return ResultTable(headline, "bad" if bad else "good", columns, others, (), range(2, 8), optimizer_section(slots))


def figures(stats: Stats) -> dict[str, str]:
    named = {"min": stats.min, "max": stats.max, "mean": stats.mean, "norm": stats.norm}
    counts = {"NaN": f"{stats.nan:,}", "Inf": f"{stats.inf:,}"}
    return {name: number_text(figure) or "-" for name, figure in named.items()} | counts


def _detail(change: Change) -> str:
    before, after = change.before, change.after
    if change.kind == "ranks":
        return " -> ".join(f"saved by {len(leaf.by_rank.load)} ranks" for leaf in (before, after))
    if change.kind == "value" and isinstance(before, LazyArray):
        notes = [f"{change.differing:,} of {counted(math.prod(before.shape), 'element')}"]
    else:
        notes = [f"{value_text(before)} -> {value_text(after)}"]
    if change.nonfinite:
        notes.append(f"{change.nonfinite:,} to or from NaN or Inf")
    if change.rank is not None:
        notes.append(f"on rank {change.rank}")
    return ", ".join(notes)
