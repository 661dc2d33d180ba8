"""`restore` and `plan`: a source into a template.

The stages are capture, open, plan, agree, read and load. `plan` stops after the ranks have agreed.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from treeckpt.errors import CheckpointError, MismatchError, warn
from treeckpt.live.adapters import adapters_in_use
from treeckpt.live.capture import Capture, capture
from treeckpt.live.nodes.module import ModuleNode
from treeckpt.options import Options
from treeckpt.ranks.exchange import open_exchange
from treeckpt.restoring.agree import agree
from treeckpt.restoring.execute import (
    changes_template,
    fill_destinations,
    load_objects,
    offloading_warnings,
    read_arrays,
    stale_buffer_warnings,
)
from treeckpt.restoring.matching import Globs, Rules
from treeckpt.restoring.planner import plan_restore
from treeckpt.restoring.shared_reads import SharedReads
from treeckpt.restoring.source import Source, open_source
from treeckpt.saving import background
from treeckpt.saving.overlap import finish_overlapped_copy
from treeckpt.tree.plan import Plan
from treeckpt.workers import uncollected

PARTLY_FILLED = (
    "The restore stopped midway, so the template's objects are partly filled: restore again before using them."
)


@uncollected()
def restore(
    template: Any,
    source: Any,
    *,
    at: str | None = None,
    keep: Globs = (),
    allow_missing: Globs = False,
    allow_extra: Globs = False,
    cast: Globs = False,
    device: torch.device | str | int | None = None,
    inplace: bool = False,
    options: Options | None = None,
) -> Any:
    """Return a tree like `template`, with the values of `source`: a path, a `Checkpoint` or any tree.

    Values come back new: the template's tensors, arrays and scalars only say where each result lives.
    Objects come back filled: modules, optimizers, parameters, generators and anything with a state dict
    are changed in place. `None`, as the template or within it, takes whatever was saved there.

    With a process group, every rank calls this, and all return or all raise. Each rank reads only the
    blocks that its shards touch, or just the part that it needs where that is one run of an uncompressed
    block. All mismatches are raised together, before anything is changed.

    Args:
        at: The path in the source that the template stands for.
        keep: Globs of paths that stay as the template has them.
        allow_missing: `True`, or globs of paths that the source may lack. They stay as they are.
        allow_extra: `True`, or globs of paths that the template may lack.
        cast: `True`, or globs of paths that may be converted to the template's dtype.
        device: Where meta tensors, array specs and the arrays of a `None` template go.
        inplace: Write into the template's own tensors and arrays too.

    >>> import tempfile, torch, treeckpt
    >>> trained, fresh = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2, device="meta")
    >>> with tempfile.TemporaryDirectory() as path:
    ...     treeckpt.save({"model": trained, "step": 100}, path)
    ...     state = treeckpt.restore({"model": fresh, "step": 0}, path)
    >>> state["step"], torch.equal(fresh.weight, trained.weight)
    (100, True)
    """
    options = options or Options()
    if isinstance(source, str | os.PathLike):
        background.finish()  # It may be replacing this very checkpoint.
    finish_overlapped_copy()
    with _partly_filled_note() as progress, open_exchange(options, "restore") as exchange:
        rules = Rules(keep, allow_missing, allow_extra, cast, device, inplace)
        captured = capture(template, exchange.rank, is_template=True, keep_lists=True)
        opened = open_source(source, at, captured, exchange, options, read=True)
        planned = plan_restore(captured, opened, rules)
        with _advice_on_mismatch(captured, opened):
            verdict = agree(planned, opened, rules, exchange, read=True)
        progress.is_changing = changes_template(planned)
        shared = SharedReads.of(opened, exchange, options) if options.share_reads else None
        arrays = read_arrays(planned, captured, options, exchange.check, shared, is_local=opened.is_local)
        fill = partial(fill_destinations, options=options, check=exchange.check, shared=None, is_local=opened.is_local)
        result, warnings = load_objects(planned, arrays, fill)
        warnings += [*opened.warnings, *planned.warnings, *verdict.warnings]
        warnings += stale_buffer_warnings(planned, opened.notes) + offloading_warnings(planned)
        exchange.agree(None, _conclude)
    for message in warnings:
        warn(message)
    return result


@uncollected()
def plan(
    template: Any,
    source: Any,
    *,
    at: str | None = None,
    keep: Globs = (),
    allow_missing: Globs = False,
    allow_extra: Globs = False,
    cast: Globs = False,
    device: torch.device | str | int | None = None,
    inplace: bool = False,
    options: Options | None = None,
) -> Plan:
    """Say how `restore` would fit a source to a template. It changes nothing.

    It reads no array, except those that a module's own load code computes with.
    With a process group, every rank calls this, since a path is extra only if no rank wants it.

    >>> import torch, treeckpt
    >>> found = treeckpt.plan({"a": torch.ones(2), "b": 0}, {"a": torch.ones(3), "c": 0})
    >>> found.ok, found.missing, found.extra, found.mismatched
    (False, ['b'], ['c'], {'a': 'saved (3,), template (2,)'})
    """
    options = options or Options()
    with open_exchange(options, "restore") as exchange:
        rules = Rules(keep, allow_missing, allow_extra, cast, device, inplace)
        captured = capture(template, exchange.rank, is_template=True, keep_lists=True)
        opened = open_source(source, at, captured, exchange, options, read=False)
        return agree(plan_restore(captured, opened, rules), opened, rules, exchange, read=False).plan


def _conclude(ranks: list[None]) -> None:
    """The last round decides nothing. It makes sure that no rank returns until all have succeeded."""


@contextlib.contextmanager
def _advice_on_mismatch(template: Capture, source: Source) -> Iterator[None]:
    """A framework may know why its models do not fit a source that was not saved from a live module."""
    try:
        yield
    except MismatchError as error:
        modules = [] if source.modules else [node.submodules for node in template.nodes_of(ModuleNode)]
        advice = {adapter.mismatch_advice(module) for adapter in adapters_in_use() for module in modules}
        error.args = ("\n".join([str(error), *sorted(filter(None, advice))]),)
        raise


@dataclass
class _RestoreProgress:
    is_changing: bool = False


@contextlib.contextmanager
def _partly_filled_note() -> Iterator[_RestoreProgress]:
    """Once the restore is changing the template, an error from the block says so."""
    progress = _RestoreProgress()
    try:
        yield progress
    except BaseException as error:
        if progress.is_changing:
            if isinstance(error, CheckpointError):
                raise type(error)(f"{error} {PARTLY_FILLED}") from error
            error.add_note(PARTLY_FILLED)
        raise
