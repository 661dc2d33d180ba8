"""`open` and `verify`: a checkpoint of any format as a lazy tree, and whether it is whole."""

from __future__ import annotations

import dataclasses

from treeckpt.errors import CheckpointNotFoundError
from treeckpt.options import Options
from treeckpt.storage import PathLike, storage_at
from treeckpt.store.audit import audit
from treeckpt.store.commit import manifest_at
from treeckpt.store.reader import Reader
from treeckpt.tree.checkpoint import Checkpoint, Report


def open(path: PathLike, *, format: str | None = None, options: Options | None = None) -> Checkpoint:
    """Open a checkpoint without reading its arrays. This never communicates with other ranks.

    Args:
        path: A checkpoint's folder, file or pattern, as a local path or at `s3://`, `gs://`, `http(s)://` or `hf://`.
        format: `"treeckpt"`, `"deepspeed"`, `"dcp"`, `"tutel"`, `"safetensors"`, `"torch"`, `"trainer"`,
            `"accelerate"`, `"verl"`, `"megatron"`, `"orbax"`, `"torchscript"`, `"npz"` or a registered name. By default
            it is found from the files.

    >>> import tempfile, torch, treeckpt
    >>> with tempfile.TemporaryDirectory() as path:
    ...     treeckpt.save({"model": {"weight": torch.arange(6).view(3, 2)}}, path)
    ...     treeckpt.open(path)["model.weight"][1:]
    tensor([[2, 3],
            [4, 5]])
    >>> with tempfile.TemporaryDirectory() as path:
    ...     torch.save({"step": 100}, f"{path}/last.pt")
    ...     treeckpt.open(f"{path}/last.pt", format="torch")["step"]
    100
    """
    storage = storage_at(path, options or Options())
    manifest = manifest_at(storage, format)
    if isinstance(manifest, bytes):
        return Reader(storage, manifest).checkpoint()
    from treeckpt.formats import detect  # It imports torch, which a native checkpoint opens without.

    return detect.read(detect.Reading(), path, storage, format, manifest)


def verify(path: PathLike, *, format: str | None = None, options: Options | None = None) -> Report:
    """Read every file of a checkpoint, and report all the damage. This never communicates with other ranks.

    Another tool's checkpoint is checked as far as its format allows: the files' sizes, that they belong
    together, and the CRCs that `torch.save` and DCP record. A safetensors file has no checksum.
    `format` picks one of several in a folder, as for `open`.

    >>> import tempfile, torch, treeckpt
    >>> with tempfile.TemporaryDirectory() as path:
    ...     treeckpt.save({"weight": torch.ones(3)}, path)
    ...     treeckpt.verify(path).ok
    True
    """
    storage = storage_at(path, dataclasses.replace(options or Options(), verify=True))
    absent = None
    if format in (None, "treeckpt"):
        try:
            return audit(storage)
        except CheckpointNotFoundError as error:
            absent = error
    from treeckpt.formats import detect

    return detect.audit(path, storage, absent, format)
