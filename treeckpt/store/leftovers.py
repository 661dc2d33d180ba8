"""Removes what killed and failed saves left at a path."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Callable

from treeckpt.errors import CorruptCheckpointError, NewerFormatError
from treeckpt.storage import Storage
from treeckpt.store.commit import attempts_in, may_have_replaced, remove_attempts
from treeckpt.store.manifest import MANIFEST, MAX_BYTES, Manifest, index_key

logger = logging.getLogger("treeckpt")
_LOCK_FILE = re.compile(rf"{re.escape(MANIFEST)}(_[0-9a-f]+)?\.__lock")


def remove_leftovers(
    storage: Storage, *, had_manifest: bool = False, is_dead: Callable[[str], bool] | None = None
) -> None:
    """Remove the attempts that no manifest names and no live process has claimed. A manifest is never removed.

    `had_manifest` says that the caller has seen a manifest here, so that its absence is not believed.
    A claim may not show from another machine, so a caller that is not the path's only writer passes `is_dead`, which
    decides in its place. The folder itself then stays. Without `is_dead`, an attempt stays if it may have committed
    on another machine since the manifest was cached here.
    """
    if storage.is_link:
        return
    children = storage.list()
    attempts, had_manifest = attempts_in(children), had_manifest or MANIFEST in children
    if len(attempts) <= (1 if had_manifest else 0):
        return
    # A writer releases its claim only after its commit, so the claims are looked at before the manifest.
    unclaimed = [
        name for name in attempts if (is_dead(name) if is_dead else not storage.is_claimed(index_key(name, 0)))
    ]
    if had_manifest or storage.exists(MANIFEST) or storage.read(MANIFEST, 0, 1) is not None:
        current = _committed_attempt(storage)
        if current is None or current not in attempts:
            return
        unclaimed = [name for name in unclaimed if name != current]
        if is_dead is None:
            unclaimed = [name for name in unclaimed if not may_have_replaced(storage, current, name)]
    elif unclaimed == attempts:
        # The lock file of a writer that was killed in its commit would block the next save.
        storage.delete(name for name in children if _LOCK_FILE.fullmatch(name))
    for name in unclaimed:
        logger.info("Deleting %s, which no %s names.", storage.name(name), MANIFEST)
    remove_attempts(storage, unclaimed)
    if is_dead is None:
        storage.remove_if_empty()


def _committed_attempt(storage: Storage) -> str | None:
    """The attempt that the manifest names, if two reads agree. One read may give the manifest before the last."""
    data = storage.read_whole(MANIFEST, MAX_BYTES)
    if data is not None and data == storage.read_current(MANIFEST, MAX_BYTES)[0]:
        with contextlib.suppress(CorruptCheckpointError, NewerFormatError):
            return Manifest.parse(data, storage.name(MANIFEST)).attempt
    return None
