"""The `treeckpt` command. Torch is imported only where it is needed, so that listing does not wait for it."""

import io
import sys
import traceback
import warnings
from typing import Any

import typer
from typer.core import TyperGroup

from treeckpt.cli import commands, listing, showing
from treeckpt.cli.console import complain
from treeckpt.errors import CheckpointError, CorruptCheckpointError
from treeckpt.storage.urls import scrubbed


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.TyperException as error:  # A usage error repeats the argument, which may be a URL.
            error.message = scrubbed(error.message)
            raise


app = typer.Typer(
    cls=_Commands,
    help="Inspect, compare and convert PyTorch checkpoints.\n\n"
    "The exit status is 0 for success, 1 for a difference or damage, and 2 for bad input.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (listing.ls, showing.show, commands.diff, commands.verify, commands.convert):
    app.command()(command)


@app.command()
def demo() -> None:
    """Train a small model, save it on 2 ranks, and resume it on 3 and then in one process."""
    from treeckpt.cli.demo import run

    raise typer.Exit(0 if run() else 1)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain(message, "warn")
            app(prog_name="treeckpt")
    except (CheckpointError, OSError) as error:
        complain(scrubbed(str(error)))
        sys.exit(1 if isinstance(error, CorruptCheckpointError) else 2)
    except Exception:
        traceback.print_exc()
        sys.exit(2)  # Python's own status is 1, which a script would take for a difference or damage.
