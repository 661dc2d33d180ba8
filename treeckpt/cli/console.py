"""The commands' input and output: the arguments that they share, and printing for a terminal or a pipe."""

from __future__ import annotations

import json
import math
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TextIO

import numpy as np
import typer
from typer import Argument, Option

from treeckpt.inspection.formatting import printable
from treeckpt.inspection.run import StepRecord
from treeckpt.inspection.tables import Tone
from treeckpt.inspection.text import TextLine
from treeckpt.tree.leaf import LazyArray

Source = Annotated[str, Argument(help="A checkpoint of any format.", show_default=False)]
Globs = Annotated[list[str] | None, Argument(help="Only these paths, such as 'model.*.bias'.", show_default=False)]
Format = Annotated[str | None, Option(metavar="NAME", help="The format to read, where a folder holds several.")]
At = Annotated[str | None, Option(metavar="PATH", help="Take only this subtree, such as model.")]
Depth = Annotated[int | None, Option("--depth", "-d", min=1, metavar="N", help="Sum up what lies below N levels.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

_STYLES: dict[str, dict[str, Any]] = {
    "head": {"bold": True},
    "good": {"fg": "green"},
    "warn": {"fg": "yellow"},
    "bad": {"fg": "red"},
    "dim": {"dim": True},
}


def say(lines: Iterable[TextLine], stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    coloured = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    try:
        for text, tone in lines:
            text = text.encode(errors="backslashreplace").decode()  # A path may have bytes that are not UTF-8.
            print(typer.style(text, **_STYLES[tone]) if tone and coloured else text, file=stream)
        stream.flush()
    except BrokenPipeError:
        # A reader such as `head` has had enough, which changes no exit status. Python flushes once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def report(lines: Iterable[TextLine], data: Any, as_json: bool) -> None:
    """Print a command's result in one of its two forms."""
    say([TextLine(json.dumps(_plain(data), indent=2, allow_nan=False))] if as_json else lines)


def complain(error: Exception | str, tone: Tone = "bad") -> None:
    message = f"treeckpt: {error}".replace("overwrite=True", "--overwrite")
    say([TextLine(printable(line), tone) for line in message.split("\n")], sys.stderr)


def leaf_data(leaf: Any) -> dict[str, Any]:
    if isinstance(leaf, LazyArray):
        return {"dtype": leaf.dtype_name, "shape": leaf.shape, "nbytes": leaf.nbytes}
    return {"value": leaf}


def step_data(record: StepRecord) -> dict[str, Any]:
    rest = record.totals if record.state == "committed" else {"path": record.path, "error": record.error}
    return {"step": record.step, "state": record.state, **rest}


def _plain(data: Any) -> Any:
    """Strict JSON data. What JSON has no form for becomes text, such as `"nan"` and `"(1+2j)"`."""
    if isinstance(data, np.generic):
        data = data.item()
    if isinstance(data, Mapping):
        return {str(key): _plain(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_plain(item) for item in data]
    if isinstance(data, int):
        return data if data.bit_length() <= 128 else hex(data)
    exact = data is None or isinstance(data, str) or (isinstance(data, float) and math.isfinite(data))
    return data if exact else repr(data)
