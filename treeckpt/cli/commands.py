"""`treeckpt diff`, `verify` and `convert`."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from typer import Argument, Exit, Option

import treeckpt
from treeckpt.cli.console import At, Format, Globs, Json, Source, leaf_data, report, say
from treeckpt.errors import SettingError, listed
from treeckpt.inspection import text
from treeckpt.inspection.diff import aligned, compare
from treeckpt.inspection.formatting import printable, size_text
from treeckpt.inspection.summary import CheckpointSummary
from treeckpt.inspection.tables import table_of
from treeckpt.inspection.text import TextLine
from treeckpt.options import Options
from treeckpt.tree.checkpoint import Checkpoint
from treeckpt.tree.globs import matching
from treeckpt.tree.notes import notes_in

_BY_SUFFIX = {".safetensors": "safetensors", ".pt": "torch", ".pth": "torch", ".bin": "torch"}
_TAKEN_BY = {"world_size": "tutel", "legacy": "tutel", "max_shard_bytes": "safetensors"}
_TO = (
    "The format to write: treeckpt, safetensors, torch, dcp or tutel. "
    "The default follows a target ending in .safetensors, .pt, .pth or .bin, and is otherwise treeckpt."
)


def diff(
    a: Source,
    b: Source,
    globs: Globs = None,
    format_a: Format = None,
    format_b: Format = None,
    at_a: At = None,
    at_b: At = None,
    json: Json = False,
) -> None:
    """Compare two checkpoints, whatever their formats and shardings."""
    first, second = _opened(a, format_a, at_a), _opened(b, format_b, at_b)
    sides = aligned(first._leaves, second._leaves, typed=bool(first._modules and second._modules))
    wanted = matching({**sides[0], **sides[1]}, globs or [])
    before, after = ({path: leaf for path, leaf in side.items() if path in wanted} for side in sides)
    found = compare(before, after, (first.path, second.path), Options())
    data = {
        "a": first.path,
        "b": second.path,
        "equal": not found,
        "added": {path: leaf_data(leaf) for path, leaf in found.added.items()},
        "removed": {path: leaf_data(leaf) for path, leaf in found.removed.items()},
        "changed": {
            path: vars(change) | {"before": leaf_data(change.before), "after": leaf_data(change.after)}
            for path, change in found.changed.items()
        },
        "unchanged": found._unchanged,
    }
    report(text.result(table_of(found), None), data, json)
    raise Exit(1 if found else 0)


def verify(path: Source, format: Format = None, json: Json = False) -> None:
    """Read all of a checkpoint, and report any damage."""
    found = treeckpt.verify(path, format=format)
    data = {"path": found._path, "ok": found.ok, "problems": found.problems}
    report(text.result(table_of(found), None), data | ({"part": found._part} if found._part else {}), json)
    raise Exit(0 if found.ok else 1)


def _opened(path: str, format: str | None, at: str | None) -> Checkpoint:
    checkpoint = treeckpt.open(path, format=format)
    return replace(checkpoint, path=f"{checkpoint.path} at {at}", _stored=checkpoint[at]) if at else checkpoint


def convert(
    source: Source,
    target: Annotated[str, Argument(help="Where to write.")],
    format: Format = None,
    to: Annotated[str | None, Option(metavar="NAME", help=_TO)] = None,
    at: At = None,
    select: Annotated[list[str] | None, Option(metavar="GLOB", help="Keep only these paths. Repeatable.")] = None,
    drop: Annotated[list[str] | None, Option(metavar="GLOB", help="Leave these paths out. Repeatable.")] = None,
    rename: Annotated[list[str] | None, Option(metavar="REGEX=NEW", help="Change names. Repeatable.")] = None,
    dtype: Annotated[str | None, Option(metavar="NAME", help="Cast floating arrays, to bfloat16 say.")] = None,
    world_size: Annotated[int | None, Option(min=1, metavar="N", help="For tutel, the number of ranks.")] = None,
    legacy: Annotated[bool, Option("--legacy", help="For tutel, the layout of version 0.1.")] = False,
    max_shard_bytes: Annotated[int | None, Option(min=1, metavar="N", help="For a safetensors folder.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace what is at the target.")] = False,
) -> None:
    """Write a checkpoint again, in any format. The steps are --at, --select, --drop, --rename, then --dtype."""
    to = to or _BY_SUFFIX.get(os.path.splitext(target)[1], "treeckpt")
    settings: dict[str, Any] = {"world_size": world_size, "legacy": legacy, "max_shard_bytes": max_shard_bytes}
    _check_target(to, settings)

    checkpoint = treeckpt.open(source, format=format)
    tree = checkpoint[at] if at else checkpoint.tree
    if select:
        tree = treeckpt.transforms.select(tree, *select)
    if drop:
        tree = treeckpt.transforms.drop(tree, *drop)
    if rename:
        tree = treeckpt.transforms.rename(tree, _rules(rename))
    if dtype:
        tree = treeckpt.transforms.cast(tree, _dtype(dtype))
    if tree is not checkpoint.tree:
        checkpoint = replace(checkpoint, _stored=tree, _modules=(), _notes=notes_in(tree))

    summary = CheckpointSummary(checkpoint)
    # These are read now, since the target may replace the source.
    nbytes, buffers = summary.nbytes, [path for path, array in summary.arrays.items() if array.by_rank]
    if to == "treeckpt":
        treeckpt.save(checkpoint, target, metadata=checkpoint.metadata, overwrite=overwrite)
    else:
        treeckpt.export(checkpoint, target, format=to, overwrite=overwrite, **settings)
        if buffers:
            note = f"These differed between ranks, and an export has only the first rank's values: {listed(buffers)}."
            say([TextLine(note, "warn")], sys.stderr)
    say([TextLine(f"Wrote {printable(target)} as {to}, with {size_text(nbytes)} of arrays.", "good")])


def _check_target(to: str, settings: dict[str, Any]) -> None:
    from treeckpt.api.export import FORMATS

    if to not in ("treeckpt", *FORMATS):
        raise SettingError(f"--to takes one of {listed(['treeckpt', *FORMATS])}, not {to!r}.")
    for name, value in settings.items():
        if value and to != _TAKEN_BY[name]:
            raise SettingError(f"--{name.replace('_', '-')} is for --to {_TAKEN_BY[name]}, not {to}.")
    if to == "tutel" and not settings["world_size"]:
        raise SettingError("--to tutel needs --world-size, the number of ranks that will load the files.")


def _rules(texts: Sequence[str]) -> dict[str, str]:
    rules: dict[str, str] = {}
    for rule in texts:
        pattern, equals, replacement = rule.rpartition("=")  # A regular expression may hold one too.
        if not equals:
            raise SettingError(f"--rename takes REGEX=NEW, such as '^backbone=encoder', not {rule!r}.")
        if pattern in rules:
            raise SettingError(f"--rename names {pattern!r} twice.")
        rules[pattern] = replacement
    return rules


def _dtype(name: str) -> Any:
    import torch

    dtype = vars(torch).get(name.removeprefix("torch."))
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise SettingError(f"--dtype takes one of torch's floating dtypes, such as bfloat16, not {name!r}.")
    return dtype
