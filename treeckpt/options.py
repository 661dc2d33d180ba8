"""Settings that every verb takes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from treeckpt.errors import SettingError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

MiB = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to read, write and agree. No setting changes the values that come back from a sound checkpoint.

    Attributes:
        group: The process group that acts together. The default is the default group, if there is one.
        solo: Act alone, although there is a process group.
        timeout: Seconds to wait for the other ranks at each point where they meet. A request to an
            object store gets this long too, but at most 300 seconds. The wait for a file's lock gets half.
        compression: `"zstd"`, or `None` to store raw bytes.
        chunk_bytes: The size that chunks aim for, at most 2 GiB.
        pack_below: A leaf whose shards are all smaller goes into packs. The default is 1 MiB, and more
            on many ranks. With 0, every leaf on a regular grid is a zarr array of its own.
        max_inflight_bytes: The most bytes being read or written at once.
        verify: Check every byte that is read against its digest. Without this, damage can go unnoticed.
        share_reads: On restore, read the bytes that several ranks need once, and pass them on through
            the process group.
        overlap: Let `save_async` return before it has copied the parameters and slots of the tree's optimizers.
            Their next `step()` waits for the copy, and nothing else may write to them until then. Such a write
            fails the save, but one through `.data`, NumPy or a fused kernel goes unnoticed.
        local_copies: The path is on each node's own disk, and this many nodes hold each piece. Ranks that see the
            same folder are one node. Pass it to the restore too, which then gets what its node lacks from the others.
        progress: Whether the first rank shows a progress bar for foreground work. By default it does
            once the work has taken a second, on a terminal or in a notebook.
        storage: Settings for TensorStore's key-value store, such as `endpoint` for S3, or
            `file_io_locking` for a filesystem without locks.

    >>> Options(compression="zstd").chunk_bytes
    16777216
    """

    group: ProcessGroup | None = None
    solo: bool = False
    timeout: float = 1800.0
    compression: Literal["zstd"] | None = None
    chunk_bytes: int = 16 * MiB
    pack_below: int | None = None
    max_inflight_bytes: int = 128 * MiB
    verify: bool = True
    share_reads: bool = False
    overlap: bool = False
    local_copies: int | None = None
    progress: bool | None = None
    storage: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if self.solo and self.group is not None:
            raise SettingError("Options: solo=True acts without other ranks, so it takes no group.")
        if self.compression not in (None, "zstd"):
            raise SettingError(f"Options: compression is 'zstd' or None, not {self.compression!r}.")
        if not self.timeout > 0:
            raise SettingError(f"Options: timeout is a positive number of seconds, not {self.timeout!r}.")
        for name, least in (("chunk_bytes", 1), ("max_inflight_bytes", 1), ("pack_below", 0)):
            value = getattr(self, name)
            if not (isinstance(value, int) and value >= least) and (name, value) != ("pack_below", None):
                raise SettingError(f"Options: {name} is a whole number of at least {least}, not {value!r}.")
        if not (self.local_copies is None or (type(self.local_copies) is int and self.local_copies >= 1)):
            raise SettingError(f"Options: local_copies is None or a whole number from 1 up, not {self.local_copies!r}.")
        if self.chunk_bytes > 2048 * MiB:
            raise SettingError(f"Options: chunk_bytes is at most 2 GiB, not {self.chunk_bytes}.")
        if not isinstance(self.overlap, bool):
            raise SettingError(f"Options: overlap is True or False, not {self.overlap!r}.")
        if not (self.progress is None or isinstance(self.progress, bool)):
            raise SettingError(f"Options: progress is True, False or None, not {self.progress!r}.")
        try:
            json.dumps({**self.storage})
        except TypeError as error:
            raise SettingError(f"Options: storage is a dict of JSON values, not {self.storage!r}.") from error
