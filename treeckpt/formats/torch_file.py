"""Reads what `torch.save` writes: the zip archive, and the older stream of pickles."""

from __future__ import annotations

import io
import zipfile
from typing import Any, NamedTuple

import optree

from treeckpt.errors import shown, warn
from treeckpt.formats import zip_archives
from treeckpt.formats.files import Extent, OpenedFile, Reading, parsing, unsupported
from treeckpt.formats.per_rank import NOTE, regrouped
from treeckpt.formats.pickle_records import RecordingUnpickler
from treeckpt.formats.pickled_tensors import storage_itemsize
from treeckpt.formats.pickles import Special, plain
from treeckpt.formats.zip_archives import ZIP, RangeStream
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.notes import Notes
from treeckpt.tree.paths import NAMESPACE

_MAGIC = 0x1950A86A20F9469CFC6C
_AGAIN = "Load it with torch.load and save it again with torch.save."


def is_torch(head: bytes) -> bool:
    """Whether a file that begins with these bytes is from `torch.save`, with any pickle protocol."""
    return head.startswith(ZIP) or _MAGIC.to_bytes(10, "little") in head or str(_MAGIC).encode() in head


def load(
    reading: Reading, file: OpenedFile, start: int = 0, size: int | None = None, special: Special | None = None
) -> Any:
    """The plain tree that was saved to a file, or to a range of one. No tensor's bytes are read.

    The `_metadata` of the state dicts in a whole file goes to `reading.notes`. `special` is as for `plain`.
    """
    is_whole = size is None
    size = file.size if size is None else size
    head = file.read(start, min(size, 32)) if start else file.head
    with parsing(file.path, "a torch.save file"):
        if is_torch(head):
            load_from = _load_zip if head.startswith(ZIP) else _load_older
            loaded = load_from(reading, file, RangeStream(file, start, size), special)
            if is_whole:
                reading.notes.append(loaded.notes)
            if is_whole and special is None:
                _warn_if_hollow(file.path, loaded)
            return loaded.tree
        if size > 262 and file.read(start + 257, 5) == b"ustar":
            raise unsupported(file.path, "a tar archive, as the first releases of torch wrote", _AGAIN)
        raise ValueError(f"byte {start} begins neither a zip archive nor torch's older format")


class _LoadedFile(NamedTuple):
    tree: Any
    notes: Notes
    unpickler: RecordingUnpickler


def _warn_if_hollow(path: str, loaded: _LoadedFile) -> None:
    """A module is read as its parameters and buffers, so one that keeps its state elsewhere leaves nothing."""
    leaves = optree.tree_leaves(loaded.tree, none_is_leaf=True, namespace=NAMESPACE)
    classes = [name for name in loaded.unpickler.classes if not name.startswith(("collections.", "builtins."))]
    lacks_tensors = loaded.unpickler.stored and not any(isinstance(leaf, LazyArray) for leaf in leaves)
    if classes and (lacks_tensors or not leaves):
        warn(
            f"{shown(path)} opens with no {'tensors' if leaves else 'leaves'}. It holds a pickled {shown(classes[0])}, "
            "in which nothing was found without running the pickle. If you trust the file, load it with "
            "torch.load(weights_only=False), and save the state_dict() of what is in it."
        )


class _BoundedBuffer(io.BufferedReader):
    raw: RangeStream

    def read(self, size: Any = -1) -> bytes:
        if size > self.raw.size:  # The buffer for it would be allocated before the end is noticed.
            raise EOFError(f"a value claims {size} bytes")
        return super().read(size)


def _load_zip(reading: Reading, file: OpenedFile, window: RangeStream, special: Special | None) -> _LoadedFile:
    # Of two members with one name, the later is the one that was added to replace the other.
    infos = list({info.filename: info for info in zip_archives.directory(window)}.values())
    names = {info.filename.partition("/")[2] for info in infos}
    if "constants.pkl" in names:
        raise unsupported(file.path, "a TorchScript archive", "It opens by itself, with the format 'torchscript'.")
    if "data.pkl" not in names:
        raise unsupported(file.path, "a zip archive that torch.save did not write", "It has no data.pkl.")
    if any(info.compress_type != zipfile.ZIP_STORED for info in infos):
        raise unsupported(file.path, "a torch.save file that was compressed afterwards", _AGAIN)
    members = below_root(file, zip_archives.members(reading, file, infos, window.start))
    data = members["data.pkl"].read()
    recorder = RecordingUnpickler(io.BytesIO(data))
    tree, notes = plain(recorder.load(), len(data), lambda key: members[f"data/{key}"], special)
    return _LoadedFile(regrouped(tree, members[NOTE].read() if NOTE in members else None), notes, recorder)


def below_root(file: OpenedFile, members: dict[str, Extent]) -> dict[str, Extent]:
    """The members of one of torch's archives, without the folder that they all lie in."""
    found = {name.partition("/")[2]: member for name, member in members.items()}
    if (order := found.get("byteorder")) and (order.size != len(b"little") or order.read() != b"little"):
        raise unsupported(file.path, "from a big-endian machine", _AGAIN)
    return found


def _load_older(reading: Reading, file: OpenedFile, window: RangeStream, special: Special | None) -> _LoadedFile:
    """Five pickles, then each storage after its length. The bytes are little-endian on every machine."""
    stream = _BoundedBuffer(window)
    for _ in ("magic number", "version", "system"):
        RecordingUnpickler(stream).load()
    recorder = RecordingUnpickler(stream)
    record, keys = recorder.load(), RecordingUnpickler(stream).load()
    described = {stored.args[2]: stored.args for stored in reversed(recorder.stored)}
    extents, position = {}, window.start + stream.tell()
    for key in keys:
        _, kind, _, _, count, *_ = described[key]
        if int.from_bytes(file.read(position, 8), "little") != count or type(count) is not int:
            raise ValueError(f"storage {key} does not have the {count} elements that its tensors expect")
        extents[key] = Extent(file, f"storage {key}", position + 8, count * storage_itemsize(kind))
        position += 8 + extents[key].size
    file.require_range(0, position)
    reading.extents += extents.values()
    return _LoadedFile(*plain(record, stream.tell(), extents.__getitem__, special), recorder)
