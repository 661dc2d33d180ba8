"""The HTML views of a run: its steps with their metrics, and the norms of its arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence

from treeckpt.errors import listed
from treeckpt.inspection import markup
from treeckpt.inspection.formatting import counted, printable
from treeckpt.inspection.markup import div
from treeckpt.inspection.plots import PlotLine, line_plot
from treeckpt.inspection.run import RunOverview, RunStats
from treeckpt.inspection.run_tables import metric_names, overview_table, stats_table
from treeckpt.inspection.trends import Trend, by_kind, first_to_break, kind_name, numbered_part, trends_of

# These bound the size of a view, however many arrays and steps the run has.
_MOST_PLOTS, _MOST_LINES, _MOST_PLOT_BYTES = 48, 128, 400_000


def overview(run: RunOverview) -> str:
    table, steps, plots = overview_table(run), [record.step for record in run.records], []
    for name in metric_names(run):
        values = {record.step: record.metrics[name] for record in run.records if name in record.metrics}
        first_bad = next((step for step, value in values.items() if not math.isfinite(value)), None)
        if len(values) > 1:
            plot = line_plot(f"{name} by step", [PlotLine(name, values, first_bad)], steps, first_bad)
            plots.append(div(printable(name, 80), "tc-caption") + plot)
    parts = [markup.gallery(plots, "tc-plots"), markup.result_rows(table), markup.notes(table)]
    return markup.framed([markup.headline(table), *parts])


def stats(run: RunStats) -> str:
    table, trends = stats_table(run), trends_of(run)
    first_step, broken = first_to_break(trends)
    weights = [trend for trend in trends if trend.is_worth_a_plot and not trend.is_optimizer_state]
    slots = [trend for trend in trends if trend.is_worth_a_plot and trend.is_optimizer_state]
    parts = [markup.headline(table), markup.notes(table)]
    if weights:
        parts.append(markup.part("Norms by step", _plots(weights, list(run), first_step), opened=True))
    if slots:
        broke_alone = bool(broken) and all(trend.is_optimizer_state for trend in broken)
        body = _plots(slots, list(run), first_step)
        parts.append(markup.part("Norms of the optimizer's state", body, opened=broke_alone or not weights))
    if trends:
        parts.append(markup.part("Table of all arrays", markup.result_rows(table), opened=not weights and not slots))
    return markup.framed(parts)


def _plots(trends: Sequence[Trend], steps: Sequence[int], first_step: int | None) -> str:
    """A plot for each kind of array, with a line for each layer. Those in which NaN or Inf first appears lead."""

    def broke_first(trend: Trend) -> bool:
        return first_step is not None and trend.first_bad_step == first_step

    kinds = sorted(by_kind(trends), key=lambda kind: not any(map(broke_first, kind)))
    drawn: list[str] = []
    for kind in kinds[:_MOST_PLOTS]:
        chosen = {trend.path for trend in sorted(kind, key=lambda trend: not broke_first(trend))[:_MOST_LINES]}
        lines = [PlotLine(trend.path, trend.norms, trend.first_bad_step) for trend in kind if trend.path in chosen]
        name = kind_name([trend.path for trend in kind])
        culprits = [trend.path for trend in kind if broke_first(trend)]
        plot = line_plot(f"norm of {name} by step", lines, steps, first_step if culprits else None)
        caption = div(printable(name, 120), "tc-caption")
        if culprits and len(culprits) < len(kind):
            caption += div(f"first in {listed(map(numbered_part, culprits), 3)}", "tc-bad")
        if len(lines) < len(kind):
            caption += div(f"{len(lines)} of {len(kind):,} drawn", "tc-dim")
        drawn.append(caption + plot)
        if sum(map(len, drawn)) > _MOST_PLOT_BYTES:
            break
    legend = "Layers run from blue to yellow, and pointing at a line names it. A cross is an array's first NaN or Inf."
    if left := len(kinds) - len(drawn):
        legend += f" {counted(left, 'more plot')} not drawn. Globs choose which."
    return markup.gallery(drawn, "tc-plots") + div(legend, "tc-dim")
