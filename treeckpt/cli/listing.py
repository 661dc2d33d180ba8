"""`treeckpt ls`: a checkpoint's leaves, or a run's steps."""

import sys
from collections.abc import Mapping
from typing import Annotated, Any

from typer import Argument, Exit

from treeckpt.api.show import open_checkpoint_or_run
from treeckpt.cli.console import Depth, Format, Globs, Json, leaf_data, report, say, step_data
from treeckpt.errors import SettingError, shown
from treeckpt.inspection import text
from treeckpt.inspection.formatting import counted, printable, size_text
from treeckpt.inspection.outline import detail, ties
from treeckpt.inspection.run import RunOverview, overview_of
from treeckpt.inspection.tables import TableRow
from treeckpt.options import Options
from treeckpt.storage import storage_at
from treeckpt.store.steps import StoredRun, run_at
from treeckpt.tree.globs import matching
from treeckpt.tree.leaf import LazyArray


def ls(
    path: Annotated[str, Argument(help="A checkpoint of any format, or a run's folder.")],
    globs: Globs = None,
    format: Format = None,
    depth: Depth = None,
    json: Json = False,
) -> None:
    """List a checkpoint's leaves, or a run's steps."""
    storage = storage_at(path, Options())
    found = (None if format else run_at(storage)) or open_checkpoint_or_run(path, format)
    if not isinstance(found, StoredRun):
        _list_leaves(matching(found._leaves, globs or []), depth, json)
        _say_if_part(shown(found.path), found._part)
    elif globs or depth:
        latest = found.folders[max(found.folders)].path
        raise SettingError(f"{storage.path} is a run. Globs and --depth are for a step, such as {latest}.")
    else:
        _list_steps(overview_of(found), json)


def _list_leaves(leaves: Mapping[str, Any], depth: int | None, json: bool) -> None:
    tied, groups = ties(leaves), dict[tuple[str, bool], list[str]]()
    for path in leaves:
        name = ".".join(path.split(".")[:depth])
        groups.setdefault((name, name == path), []).append(path)
    data, records = [], []
    for (name, is_leaf), paths in groups.items():
        nbytes = sum(leaves[p].nbytes for p in paths if isinstance(leaves[p], LazyArray) and p not in tied)
        if is_leaf:
            data.append({"path": name, **leaf_data(leaves[name])} | ({"tied_to": tied[name]} if name in tied else {}))
        else:
            data.append({"path": name, "leaves": len(paths), "nbytes": nbytes})
        about = detail(leaves[name], tied.get(name)) if is_leaf else counted(len(paths), "leaf", "leaves")
        records.append(TableRow((shown(name), size_text(nbytes) if nbytes else "", about)))
    report(text.table(records, right=[1], indent=""), data, json)


def _list_steps(run: RunOverview, json: bool) -> None:
    rows = [TableRow(("step", "saved", "size", "ranks", "metadata"), "dim")]
    for record in run.records:
        if record.state == "committed":
            facts, metadata = record.facts, ", ".join(": ".join(pair) for pair in record.metadata)
            cells = (facts.get(name, "") for name in ("saved", "size", "world size"))
            rows.append(TableRow((str(record.step), *cells, metadata)))
        elif record.state == "unreadable":
            rows.append(TableRow((str(record.step), record.state, "", "", printable(record.error)), "bad"))
        else:
            rows.append(TableRow((str(record.step), record.state, "", "", ""), "dim"))
    report(text.table(rows, right=[0, 2, 3], indent=""), list(map(step_data, run.records)), json)
    for record in run.records:
        _say_if_part(f"Step {record.step}", record.totals.get("part"))
    raise Exit(1 if any(record.state == "unreadable" for record in run.records) else 0)


def _say_if_part(subject: str, part: str | None) -> None:
    if part is not None:
        say([text.TextLine(f"{subject} is only {part}.", "warn")], sys.stderr)
