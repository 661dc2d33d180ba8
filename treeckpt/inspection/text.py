"""Views as lines of plain text. Each line has a tone, which a terminal may colour."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from treeckpt.inspection.formatting import LEVELS, counted, printable, size_text
from treeckpt.inspection.outline import OutlineRow, outline
from treeckpt.inspection.placement import written
from treeckpt.inspection.run import RunOverview, RunStats
from treeckpt.inspection.run_tables import overview_table, stats_table
from treeckpt.inspection.summary import CheckpointSummary, TreeSummary, array_title, leaf_facts
from treeckpt.inspection.tables import ResultTable, TableRow, Tone, figures, table_of
from treeckpt.tree.checkpoint import Checkpoint
from treeckpt.tree.leaf import LazyArray, described
from treeckpt.tree.stats import Stats

_WIDEST_PADDING = 96
_MOST_OPTIMIZER_ROWS = 5


class TextLine(NamedTuple):
    text: str
    tone: Tone = ""


def view(thing: object) -> list[TextLine]:
    if isinstance(thing, Checkpoint):
        return tree(CheckpointSummary(thing))
    if isinstance(thing, TreeSummary):
        return tree(thing)
    if isinstance(thing, LazyArray):
        return leaf(thing)
    if isinstance(thing, RunOverview):
        return result(overview_table(thing))
    if isinstance(thing, RunStats):
        return result(stats_table(thing))
    return _stats(thing) if isinstance(thing, Stats) else result(table_of(thing))


def plain(lines: Iterable[TextLine]) -> str:
    return "\n".join(line.text for line in lines)


def table(rows: Sequence[TableRow], right: Collection[int] = (), indent: str = "  ") -> list[TextLine]:
    """Rows in aligned columns. One very long cell does not widen its column."""
    columns = zip(*(row.cells for row in rows), strict=True)
    widths = [max((len(cell) for cell in column if len(cell) <= _WIDEST_PADDING), default=0) for column in columns]
    form = indent + "  ".join(f"{{:{'>' if at in right else '<'}{width or ''}}}" for at, width in enumerate(widths))
    return [TextLine(form.format(*cells).rstrip(), tone) for cells, tone in rows]


def result(found: ResultTable, most: int | None = 50) -> list[TextLine]:
    """A result's table, with at most `most` rows and a few of an optimizer's state. With `None`, it has all."""
    slots = found.optimizer.rows if found.optimizer else ()
    visible = list(found.rows[:most])
    visible_slots = list(slots[: _MOST_OPTIMIZER_ROWS if most and visible else most])
    header = [TableRow(found.columns, "dim")] if (visible or slots) and any(found.columns) else []
    # One table keeps the columns of both parts in line.
    body, end = table(header + visible + visible_slots, found.figures), len(header) + len(visible)
    lines = [TextLine(found.headline, found.tone), *body[:end], *_more(len(found.rows) - len(visible))]
    if found.optimizer:
        lines += [TextLine(found.optimizer.title, found.optimizer.tone), *body[end:]]
        lines += _more(len(slots) - len(visible_slots))
    return lines + [TextLine(note) for note in found.notes]


def _more(count: int) -> list[TextLine]:
    return [TextLine(f"  and {count:,} more", "dim")] if count else []


def tree(summary: TreeSummary, *, most: float = 60, depth: float = math.inf) -> list[TextLine]:
    facts = [TableRow(pair) for pair in summary.facts().items()]
    if len(summary.by_rank) > 1:
        low, high = size_text(min(summary.by_rank.values())), size_text(max(summary.by_rank.values()))
        facts.append(TableRow(("each rank wrote", low if low == high else f"{low} to {high}")))
    heading, notes = summary.notes(None if most == math.inf else 10)
    for at, (key, value) in enumerate(notes):
        facts.append(TableRow((heading if at == 0 else "", f"{key}: {value}" if key else value)))
    rows = table(list(_rows(outline(summary.leaves, most=most, depth=depth), "")), right=[1], indent="")
    return [TextLine(summary.title, "head"), *table(facts), *rows]


def leaf(array: LazyArray, path: str | None = None) -> list[TextLine]:
    boxes = [TableRow((f"rank {rank}", str(box))) for box, rank in written(array)]
    title = array_title([path] if path else array.paths, described(array))
    lines = [TextLine(title, "head"), *_facts(leaf_facts(array))]
    return lines + table(boxes) if len(boxes) > 1 else lines


def _stats(stats: Stats) -> list[TextLine]:
    facts = figures(stats)
    if stats.histogram and any(stats.histogram):
        bars = "".join(LEVELS[math.ceil(8 * count / max(stats.histogram))] for count in stats.histogram)
        facts["histogram"] = f"{facts['min']} |{bars}| {facts['max']}"
    title = array_title(stats._paths, stats._array)
    return [TextLine(f"Statistics of {title}", "head" if stats.finite else "bad"), *_facts(facts)]


def _facts(facts: Mapping[str, str]) -> list[TextLine]:
    return table([TableRow(pair) for pair in facts.items()])


def _rows(parent: OutlineRow, stem: str) -> Iterator[TableRow]:
    for row in parent.children:
        last = row is parent.children[-1] and not parent.hidden
        name = printable(row.name, 200) + (f" x{row.repeats}" if row.repeats > 1 else "")
        nbytes = size_text(row.nbytes) if row.nbytes else ""
        detail = row.detail or counted(row.leaves, "leaf", "leaves")
        yield TableRow((f"{stem}{'└─' if last else '├─'} {name}", nbytes, detail))
        yield from _rows(row, stem + ("   " if last else "│  "))
    if parent.children and parent.hidden:
        yield TableRow((f"{stem}└─ and {parent.hidden:,} more", "", ""), "dim")
