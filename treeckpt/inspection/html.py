"""Views as HTML and SVG that need no script and no network. Users' text enters only through `markup`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from treeckpt.errors import shown
from treeckpt.inspection import markup, run_html
from treeckpt.inspection.formatting import counted, printable, size_text
from treeckpt.inspection.markup import div
from treeckpt.inspection.outline import OutlineRow, outline
from treeckpt.inspection.pictures import bar_chart, box_map, heat_map, rank_colour
from treeckpt.inspection.placement import RankedBoxes, written
from treeckpt.inspection.run import RunOverview, RunStats
from treeckpt.inspection.summary import CheckpointSummary, TreeSummary, array_title, leaf_facts
from treeckpt.inspection.tables import figures, table_of
from treeckpt.tree.checkpoint import Checkpoint
from treeckpt.tree.leaf import LazyArray, described
from treeckpt.tree.stats import Stats

# These bound the size of a view, whatever the tree holds.
_MOST_ROWS, _MOST_OPEN_ROWS, _MOST_NOTES = 1200, 16, 50
_MOST_PICTURES, _MOST_PICTURE_BYTES, _MOST_BARS = 9, 150_000, 64
_LONGEST_UNBROKEN_NAME = 16  # The column of names is narrow, and deep rows are indented within it.
_WRITERS, _HOLDERS = "which rank wrote which box", "which rank holds which box"


def view(thing: object) -> str:
    if isinstance(thing, Checkpoint):
        return tree(CheckpointSummary(thing))
    if isinstance(thing, TreeSummary):
        return tree(thing)
    if isinstance(thing, LazyArray):
        return leaf(thing)
    if isinstance(thing, RunOverview):
        return run_html.overview(thing)
    if isinstance(thing, RunStats):
        return run_html.stats(thing)
    if isinstance(thing, Stats):
        return _stats(thing)
    result = table_of(thing)
    return markup.framed([markup.headline(result), markup.result_rows(result), markup.notes(result)])


def tree(summary: TreeSummary) -> str:
    parts = [div(summary.title, "tc-title"), markup.facts(summary.facts())]
    heading, notes = summary.notes(_MOST_NOTES)
    if notes:
        table = markup.table((div(key, "tc-dim tc-note"), div(value, "tc-note")) for key, value in notes)
        parts.append(markup.part(heading.capitalize(), table, opened=len(notes) <= 4))
    root = outline(summary.leaves, most=_MOST_ROWS)
    parts.append(f'<div class="tc-part">{_rows(root, root.nbytes, 0, _opened(root))}</div>')
    if len(summary.by_rank) > 1:
        parts.append(markup.part("Which rank wrote what", _writers(summary), opened=True))
    if summary.mesh_layouts:
        drawn, notes_below = _box_maps(_HOLDERS, summary, summary.mesh_layouts)
        body = markup.gallery(drawn) + div(" ".join(notes_below), "tc-dim")
        parts.append(markup.part("Which rank holds what", body, opened=True))
    return markup.framed(parts)


def leaf(array: LazyArray, path: str | None = None) -> str:
    title = array_title([path] if path else array.paths, described(array))
    parts = [div(title, "tc-title"), markup.facts(leaf_facts(array))]
    boxes = written(array)
    if len(boxes) > 1:
        parts.append(markup.gallery([box_map(_WRITERS, array.shape, boxes) + div(_WRITERS, "tc-dim")]))
    return markup.framed(parts)


def _stats(stats: Stats) -> str:
    facts, drawn = figures(stats), []
    if stats.histogram and stats.min is not None:
        bars = bar_chart("histogram", [(count, f"{count:,}", None) for count in stats.histogram], 280, 128)
        ends = div(facts["min"]) + div("histogram", "tc-dim") + div(facts["max"])
        drawn.append(f'{bars}<div class="tc-ends">{ends}</div>')
    if stats._heat is not None:
        caption = "largest magnitude in each cell" + ("" if stats.finite else "; red is NaN or Inf")
        drawn.append(heat_map(stats._heat, 280, 128) + div(caption, "tc-dim"))
    title = array_title(stats._paths, stats._array) + ("" if stats.finite else " holds NaN or Inf")
    return markup.framed(
        [div(title, "tc-title" if stats.finite else "tc-title tc-bad"), markup.facts(facts), markup.gallery(drawn)]
    )


def page(title: str, views: Iterable[str]) -> str:
    """A whole document, which follows the browser's theme."""
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += f'<meta name="color-scheme" content="light dark"><title>{markup.escaped(title)}</title>'
    return f'<!doctype html><html lang="en"><head>{head}</head><body>{"<br>".join(views)}</body></html>'


def _opened(parent: OutlineRow, room: int = _MOST_OPEN_ROWS) -> set[OutlineRow]:
    """The branches that start open: the first ones, which hold the model, for as long as they fit on a screen."""
    opened: set[OutlineRow] = set()
    room -= len(parent.children)
    for row in parent.children:
        if row.nbytes and 0 < len(row.children) <= room:
            inner = {row} | _opened(row, room)
            room -= sum(len(branch.children) for branch in inner)
            opened |= inner
    return opened


def _rows(parent: OutlineRow, total: int, depth: int, opened: set[OutlineRow]) -> str:
    parts = []
    for row in parent.children:
        name = markup.wrapping(printable(row.name, 120), longest=_LONGEST_UNBROKEN_NAME)
        if row.repeats > 1:
            name += f' <span class="tc-repeats">&times;{row.repeats}</span>'
        cells = f'<span class="tc-name">{name}</span>'
        cells += div(row.detail) if row.detail else div(counted(row.leaves, "leaf", "leaves"), "tc-dim")
        if row.nbytes:
            cells += f'{div(size_text(row.nbytes))}<div class="tc-bar" style="width:{row.nbytes / total:.1%}"></div>'
        if row.children:
            inner = f'<div style="--depth:{min(depth + 1, 10)}">{_rows(row, total, depth + 1, opened)}</div>'
            opening = "<details open>" if row in opened else "<details>"
            parts.append(f'{opening}<summary class="tc-row">{cells}</summary>{inner}</details>')
        else:
            parts.append(f'<div class="tc-row">{cells}</div>')
    if parent.hidden:
        parts.append(div(f"and {parent.hidden:,} more", "tc-name tc-dim"))
    return "".join(parts)


def _writers(summary: TreeSummary) -> str:
    sizes = list(summary.by_rank.items())
    step = -(-len(sizes) // _MOST_BARS)
    busiest = [max(sizes[at : at + step], key=lambda pair: pair[1]) for at in range(0, len(sizes), step)]
    bars = [(nbytes, f"rank {rank}: {size_text(nbytes)}", rank_colour(rank)) for rank, nbytes in busiest]
    caption = div("bytes by rank") + div(f"at most {size_text(max(summary.by_rank.values()))}", "tc-dim")
    drawn, notes = _box_maps(_WRITERS, summary, summary.by_layout)
    if whole := sum(len(paths) for boxes, paths in summary.by_layout.items() if len(boxes) == 1):
        notes.append(f"{counted(whole, 'array')} written whole, by one rank each.")
    gallery = markup.gallery([bar_chart("bytes by rank", bars, 156, 84) + caption, *drawn])
    return gallery + div(" ".join(notes), "tc-dim")


def _box_maps(
    label: str, summary: TreeSummary, layouts: Mapping[RankedBoxes, list[str]]
) -> tuple[list[str], list[str]]:
    """A picture of each of the largest layouts that has several boxes, and a note if there are more."""
    split = [(boxes, paths) for boxes, paths in layouts.items() if len(boxes) > 1]
    split.sort(key=lambda layout: sum(summary.leaves[path].nbytes for path in layout[1]), reverse=True)
    drawn: list[str] = []
    for boxes, paths in split[:_MOST_PICTURES]:
        shape = summary.leaves[paths[0]].shape
        others = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
        caption = div(printable(shown(paths[0]), 80)) + div(f"{list(shape)}{others}", "tc-dim")
        drawn.append(box_map(label, shape, boxes) + caption)
        if sum(map(len, drawn)) > _MOST_PICTURE_BYTES:
            break
    left = len(split) - len(drawn)
    return drawn, [f"{counted(left, 'more layout')} not drawn."] if left else []
