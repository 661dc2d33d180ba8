"""`treeckpt show`: a checkpoint, one array of it, or a whole run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from treeckpt.api.show import open_checkpoint_or_run
from treeckpt.cli.console import Depth, Format, Globs, Json, leaf_data, report, step_data
from treeckpt.errors import SettingError
from treeckpt.inspection import html, text
from treeckpt.inspection.placement import written
from treeckpt.inspection.run import overview_of, stats_of
from treeckpt.inspection.run_tables import overview_table, stats_table
from treeckpt.inspection.summary import CheckpointSummary
from treeckpt.inspection.tables import table_of
from treeckpt.inspection.text import TextLine
from treeckpt.inspection.trends import first_to_break, trends_of
from treeckpt.store.steps import StoredRun
from treeckpt.tree.checkpoint import Checkpoint
from treeckpt.tree.globs import matching
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.stats import Stats, TreeStats


@dataclass
class _Output:
    """The three forms of what is shown."""

    lines: list[TextLine]
    views: list[str]
    data: dict[str, Any]
    found_damage: bool = False


def show(
    path: Annotated[str, Argument(help="A checkpoint of any format, or a run's folder.", show_default=False)],
    globs: Globs = None,
    format: Format = None,
    depth: Depth = None,
    stats: Annotated[bool, Option("--stats", help="Read the arrays for their statistics.")] = False,
    page: Annotated[Path | None, Option("--html", dir_okay=False, help="Also write the view to this new file.")] = None,
    json: Json = False,
) -> None:
    """Sum up a checkpoint, one array in it, or a whole run."""
    # The statistics of a run can take an hour, which a mistake in the page's name must not waste.
    if page is not None and page.exists():
        raise SettingError(f"{page} exists. --html writes a new file.")
    if page is not None and not page.parent.is_dir():
        raise SettingError(f"--html cannot write {page}, because there is no folder {page.parent}.")
    source = open_checkpoint_or_run(path, format)
    if isinstance(source, StoredRun):
        output = _of_run(source, globs or [], depth, stats)
    else:
        output = _of_checkpoint(source, globs or [], depth, stats)
    if page is not None:
        with page.open("x", encoding="utf-8") as file:
            file.write(html.page(source.path, output.views))
    report(output.lines, output.data, json)
    if output.found_damage:
        raise Exit(1)


def _of_checkpoint(checkpoint: Checkpoint, globs: Sequence[str], depth: int | None, stats: bool) -> _Output:
    if globs:
        leaves = matching(checkpoint._leaves, globs)
        path, first = next(iter(leaves.items()))
        if len(leaves) == 1 and isinstance(first, LazyArray):
            return _of_array(path, first, stats)
        checkpoint = replace(checkpoint, _stored=leaves)
    summary = CheckpointSummary(checkpoint)
    lines = text.tree(summary, most=math.inf, depth=depth or math.inf)
    output = _Output(lines, [html.tree(summary)], summary.totals() | {"nbytes_by_rank": summary.by_rank})
    if stats:
        found = checkpoint.stats()
        output.lines += [TextLine(""), *text.result(table_of(found), None)]
        output.views.append(html.view(found))
        output.data["stats"] = _tree_stats_data(found)
    return output


def _of_array(path: str, array: LazyArray, stats: bool) -> _Output:
    boxes = [{"rank": rank, "start": box.start, "stop": box.stop} for box, rank in written(array)]
    data = {"path": path, **leaf_data(array), "zarr_path": array.zarr_path, "boxes": boxes}
    output = _Output(text.leaf(array, path), [html.leaf(array, path)], data)
    if stats:
        found = array.stats()
        output.lines += text.view(found)
        output.views.append(html.view(found))
        output.data["stats"] = _stats_data(found)
    return output


def _of_run(run: StoredRun, globs: Sequence[str], depth: int | None, stats: bool) -> _Output:
    if depth or (globs and not stats):
        latest = run.folders[max(run.folders)].path
        raise SettingError(f"{run.path} is a run. --depth, and globs without --stats, are for a step such as {latest}.")
    overview = overview_of(run)
    records = {record.step: record for record in overview.records}
    output = _Output(text.result(overview_table(overview), None), [html.view(overview)], {"path": run.path})
    if stats:
        found = stats_of(run, globs)
        # Reading the arrays finds damage that opening a step does not, and takes long enough for pruning.
        records |= {record.step: record for record in found._skipped}
        first_step, broken = first_to_break(trends_of(found))
        output.lines += [TextLine(""), *text.result(stats_table(found), None)]
        output.views.append(html.view(found))
        first = {"step": first_step, "paths": [trend.path for trend in broken]}
        output.data["first_nonfinite"] = first if broken else None
        output.data["stats"] = {step: _tree_stats_data(each) for step, each in found.items()}
    output.data["steps"] = list(map(step_data, records.values()))
    output.found_damage = any(record.state in ("partial", "unreadable") for record in records.values())
    return output


def _tree_stats_data(found: TreeStats) -> dict[str, Any]:
    return {path: _stats_data(stats) for path, stats in found.items()}


def _stats_data(stats: Stats) -> dict[str, Any]:
    return {name: figure for name, figure in vars(stats).items() if not name.startswith("_")}
