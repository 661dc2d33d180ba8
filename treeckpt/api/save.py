"""`save` and `save_async`: a tree to a checkpoint, whole or not at all.

The stages are capture, snapshot (only in `save_async`), compare, assign, write and commit. `SaveRun.save` has the
last four.
"""

from __future__ import annotations

import time
from concurrent.futures import Future
from functools import partial
from typing import Any

from treeckpt.options import Options
from treeckpt.saving import background
from treeckpt.saving.pipeline import open_save, request_for
from treeckpt.storage import PathLike
from treeckpt.tree.checkpoint import Checkpoint
from treeckpt.workers import uncollected


@uncollected()
def save(
    tree: Any,
    path: PathLike,
    *,
    overwrite: bool = False,
    metadata: Any = None,
    base: PathLike | Checkpoint | None = None,
    options: Options | None = None,
) -> None:
    """Write a tree of modules, optimizers, tensors and plain values to the folder `path`, durably.

    With a process group, every rank calls this with the same path, and all return or all raise. Each
    rank writes its own shards and an even share of what is replicated. Nothing in the tree is changed.
    With `Options(local_copies=)`, the path is a folder on each node's own disk.
    A `save_async` that is still in flight finishes first.

    It returns only if it has committed. If it raises, it never commits, unless the error is a
    `CommitUnknownError`, which means that the commit itself stalled.

    Args:
        overwrite: Replace a checkpoint that is there. It stays whole until the new one is.
        metadata: Plain data, without arrays, for `open(path).metadata`. Rank 0's is stored.
        base: An earlier checkpoint. Chunks that are unchanged since then are hard-linked where the
            filesystem can do so. The new checkpoint is complete all the same, and outlives its base.

    >>> import tempfile, torch, treeckpt
    >>> model = torch.nn.Linear(2, 2)
    >>> with tempfile.TemporaryDirectory() as path:
    ...     treeckpt.save({"model": model, "step": 100}, path, metadata={"loss": 0.25})
    ...     list(treeckpt.open(path))
    ['model.weight', 'model.bias', 'step']
    """
    options, called = options or Options(), time.perf_counter()
    background.refuse_collective_inside(options)
    earlier = background.finish()
    with open_save(options, path) as run:
        earlier.raise_unseen()
        request = request_for(tree, path, options, overwrite=overwrite, metadata=metadata, base=base)
        run.save(request)
    run.log(called)


def save_async(
    tree: Any,
    path: PathLike,
    *,
    overwrite: bool = False,
    metadata: Any = None,
    base: PathLike | Checkpoint | None = None,
    options: Options | None = None,
) -> Future[None]:
    """Copy a tree to host memory, and return while another thread saves the copy as `save` would.

    Once this returns, anything may be changed. One save is in flight at a time: a further one waits for
    it, and so does the interpreter's exit. The thread runs no collective, so training goes on beside it.

    A tree that cannot be saved raises here. Any later failure is the future's. If nothing asks the future
    for it, the next `save` or `save_async` raises it in place of saving, or it is printed at exit.

    >>> import tempfile, torch, treeckpt
    >>> weight = torch.zeros(2)
    >>> with tempfile.TemporaryDirectory() as path:
    ...     future = treeckpt.save_async({"weight": weight}, path)
    ...     weight += 1
    ...     future.result()
    ...     treeckpt.restore(None, path)
    {'weight': tensor([0., 0.])}
    """
    options = options or Options()
    request = partial(request_for, path=path, options=options, overwrite=overwrite, metadata=metadata, base=base)
    return background.start(tree, request, path, options, time.perf_counter())


def release_staging() -> None:
    """Wait for the save in flight, and free the host memory that `save_async` keeps for its next snapshot.

    >>> import tempfile, torch, treeckpt
    >>> with tempfile.TemporaryDirectory() as path:
    ...     treeckpt.save_async({"weight": torch.zeros(2)}, path).result()
    >>> treeckpt.release_staging()
    """
    background.release()
    background.finish().raise_unseen()
