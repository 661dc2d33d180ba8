"""The manifest and the indexes as JSON, as `docs/format.md` describes them."""

from __future__ import annotations

import contextlib
import datetime
import functools
import json
import math
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from xxhash import xxh3_128_hexdigest

from treeckpt.errors import CheckpointError, CorruptCheckpointError, NewerFormatError
from treeckpt.layout.box import Box
from treeckpt.layout.chunks import Layout
from treeckpt.options import MiB
from treeckpt.tree import scalars
from treeckpt.tree.bits import ITEMSIZE, digest
from treeckpt.tree.notes import CHECKSUM, DRIFTED, NEEDS_VERSION_2, WRAPPER_HOOKS, Notes, field_by_path
from treeckpt.tree.paths import MAX_DEPTH

FOLDER = r"\d{4,}-[A-Za-z0-9_.-]*"
MAX_CHUNK_BYTES = 1 << 32
_is_folder = re.compile(FOLDER).fullmatch
_MOST_DIMS = 64


class UnknownDtypeError(Exception):
    """torch gains dtypes, so a name that this release lacks is no sign of damage."""


class ArrayRecord(NamedTuple):
    """A stored array. `folder` is that of its zarr array, or `None` if it is packed."""

    dtype: str
    numpy: bool
    layout: Layout
    folder: str | None


@dataclass(slots=True)
class Ref:
    """Stands in a tree for what is stored elsewhere: an `"array"`, the values of `"ranks"`, or `"replicas"`."""

    tag: str
    content: Any


@dataclass(frozen=True)
class Encoded:
    """Stands in a tree for a part that is encoded already."""

    data: Any


def folder_name(number: int, path: str) -> str:
    """A name that hints at the leaf, is unique by its number, and is safe on any storage."""
    hint = re.sub(r"[^A-Za-z0-9.-]+", "_", path)[-100:]
    return f"{number:04d}-" + re.sub(r"\.{2,}", ".", hint).rstrip(".")


def encode_tree(tree: Any) -> Any:
    if type(tree) is Ref:
        return {tree.tag: tree.content}
    if type(tree) is list:
        return tree if scalars.are_their_own_json(tree) else [encode_tree(item) for item in tree]
    if type(tree) is tuple:
        return {"tuple": encode_tree(list(tree))}
    if isinstance(tree, dict):
        return {"dict": [[scalars.encode(key), encode_tree(value)] for key, value in tree.items()]}
    return tree.data if type(tree) is Encoded else scalars.encode(tree)


def decode_tree(data: Any, resolve: Callable[[str, Any, str], Any], path: str = "", depth: int = 0) -> Any:
    """The tree that `data` encodes. `resolve` gets the tag, the content and the canonical path of each `Ref`."""
    if depth > MAX_DEPTH:
        raise ValueError(f"the tree is nested more than {MAX_DEPTH} deep")
    prefix = f"{path}." if depth else ""
    if type(data) is list:
        if depth < MAX_DEPTH and {list, dict}.isdisjoint(map(type, data)):
            return list(data)
        return [decode_tree(item, resolve, f"{prefix}{index}", depth + 1) for index, item in enumerate(data)]
    if type(data) is not dict:
        return data
    (tag,) = data
    if tag in ("array", "ranks", "replicas"):
        return resolve(tag, data[tag], path)
    if tag == "tuple":
        return tuple(decode_tree(list(data[tag]), resolve, path, depth))
    if tag != "dict":
        return scalars.decode(data)
    tree = {}
    for key, value in data[tag]:
        key = key if type(key) is str else scalars.decode(key)
        tree[key] = decode_tree(value, resolve, prefix + str(key), depth + 1)
    return tree


def encode_arrays(records: Sequence[ArrayRecord]) -> dict[str, Any]:
    numbers = {layout: number for number, layout in enumerate(dict.fromkeys([record.layout for record in records]))}
    arrays = [(dtype, numbers[layout], folder, numpy) for dtype, numpy, layout, folder in records]
    layouts = [
        {
            "shape": layout.shape,
            "chunk": layout.chunk,
            "blocks": [
                [writer, *box.start, *box.stop] for box, writer in zip(layout.boxes, layout.writers, strict=True)
            ],
        }
        for layout in numbers
    ]
    return {"arrays": arrays, "layouts": layouts}


def decode_arrays(data: dict[str, Any], world_size: int) -> list[ArrayRecord]:
    layouts = dict(enumerate(_decode_layout(layout, world_size) for layout in data["layouts"]))

    @functools.cache  # Like arrays have equal rows, which are checked once and share a record.
    def record(dtype: str, number: int, folder: str | None, numpy: Any) -> ArrayRecord:
        if dtype not in ITEMSIZE:
            raise UnknownDtypeError(f"{dtype!r:.100}")
        if (folder is None) != (layouts[number].chunk is None) or not (folder is None or _is_folder(folder)):
            raise ValueError(f"{folder!r} is not the name of an array's folder")
        if math.prod(layouts[number].chunk or ()) * ITEMSIZE[dtype] > MAX_CHUNK_BYTES:
            raise ValueError(f"a chunk of {folder} is over the limit of {MAX_CHUNK_BYTES >> 30} GiB")
        return ArrayRecord(dtype, bool(numpy), layouts[number], folder)

    return [record(*row) for row in data["arrays"]]


def _decode_layout(data: dict[str, Any], world_size: int) -> Layout:
    shape, chunk = tuple(data["shape"]), None if data["chunk"] is None else tuple(data["chunk"])
    blocks, ndim = data["blocks"], len(shape)
    boxes = tuple(Box(tuple(block[1 : ndim + 1]), tuple(block[ndim + 1 :])) for block in blocks)
    writers = tuple(block[0] for block in blocks)
    sound = (
        ndim <= _MOST_DIMS
        and all(type(n) is int and 0 <= n < 2**63 for row in (shape, chunk or (), *blocks) for n in row)
        and (chunk is None or (len(chunk) == ndim and 0 not in chunk))
        and all(box.fits(shape) for box in boxes)
        and all(box.size for box in boxes)
        and sum(box.size for box in boxes) == math.prod(shape)  # Before a reader allocates that much.
        and max(writers, default=0) < world_size
    )
    if not sound:
        raise ValueError(f"the layout of an array of shape {shape} is impossible")
    return Layout(shape, chunk, boxes, writers)


MANIFEST = "treeckpt.json"
VERSION = 2
"""The newest version of the format that this release reads."""
MAX_BYTES = 256 * MiB
ATTEMPT = r"(\d{1,18})-[0-9a-f]{16}"
ATTEMPT_FOLDER = rf"({FOLDER}|pack-\d+)"
ATTEMPT_FILE = re.compile(
    r"index-\d+\.json((_[0-9a-f]+)?\.__lock)?|(files-\d+|node-\d+|manifest)\.json|"
    rf"{ATTEMPT_FOLDER}/(zarr\.json|c(\.\d+)*)"
)
"""The names of all that treeckpt writes into an attempt."""
STRIPE = MiB
"""The bytes of a block that one digest covers."""
_SEAL = b'{"digest":"%s",'
_SEAL_BYTES = len(_SEAL) + 30


class Origin(NamedTuple):
    """Tells a save on the nodes' own disks from the others that a node may hold.

    Attributes:
        run: A random name, which a save takes over from the saves before it.
        order: Later saves have higher numbers. It is about the time in microseconds.
        backing: The directory of the manager's backing, if it had one.
    """

    run: str
    order: int
    backing: str | None


class LocalCopies(NamedTuple):
    """Where a save with `local_copies` put its files.

    Attributes:
        nodes: The machine and the folder of each node.
        holders: For each rank, the numbers of the nodes that got its files.
        file_lists: For each rank, the digest of the list of its files.
    """

    origin: Origin
    nodes: list[str]
    holders: list[list[int]]
    file_lists: list[str]

    def encode(self) -> dict[str, Any]:
        return self.origin._asdict() | {"nodes": self.nodes, "holders": self.holders, "file_lists": self.file_lists}

    @staticmethod
    def decode(data: dict[str, Any], world_size: int) -> LocalCopies:
        backing = None if data["backing"] is None else str(data["backing"])
        nodes, lists = list(map(str, data["nodes"])), list(map(str, data["file_lists"]))
        holders = [list(map(int, row)) for row in data["holders"]]
        if not (len(holders) == len(lists) == world_size and all(0 <= n < len(nodes) for row in holders for n in row)):
            raise ValueError("it places its files on impossible nodes")
        return LocalCopies(Origin(str(data["run"]), int(data["order"]), backing), nodes, holders, lists)


@dataclass(frozen=True)
class Manifest:
    """What a checkpoint holds. `tree` and `metadata` are in the form of `encode_tree`."""

    attempt: str
    time: datetime.datetime
    compression: str | None
    metadata: Any
    tree: Any
    arrays: list[ArrayRecord]
    keys: list[dict[Any, int]]
    """For per-rank values, the distinct mappings from key to the rank that wrote its value."""
    modules: list[str]
    notes: Notes
    indexes: list[str]
    """The digest of each rank's index."""
    local: LocalCopies | None = None

    def version(self) -> int:
        """The oldest version whose readers give the right values. A reader of version 1 takes no notice of notes."""
        fields = WRAPPER_HOOKS, DRIFTED, NEEDS_VERSION_2
        return 2 if any(note.get(field, False) is not False for note in self.notes.values() for field in fields) else 1

    def dump(self) -> bytes:
        body = {
            "format": "treeckpt",
            "version": self.version(),
            **vars(self),
            "time": self.time.isoformat(),
            "keys": [[[scalars.encode(key), rank] for key, rank in table.items()] for table in self.keys],
            **encode_arrays(self.arrays),
            **_encode_notes(self.notes),
        }
        del body["local"]
        if self.local is not None:
            body["local"] = self.local.encode()
        rest = _dump(body, MANIFEST)[1:]
        return _SEAL % digest(rest).encode() + rest

    @staticmethod
    def parse(data: bytes, name: str) -> Manifest:
        with parsing(name):
            body = json.loads(data)
            sealed = data[:_SEAL_BYTES] == _SEAL % digest(data[_SEAL_BYTES:]).encode()
            if body["version"] > VERSION:
                newer = (
                    f"{name} says that it has format version {body['version']}, and this release of treeckpt "
                    f"reads versions up to {VERSION}. Upgrade treeckpt."
                )
                if sealed:
                    raise NewerFormatError(newer)
                raise CorruptCheckpointError(f"{newer} It may also be damaged, since it does not match its digest.")
            if not sealed:
                raise ValueError("its contents do not match its digest")
            if body["format"] != "treeckpt" or type(body["version"]) is not int or body["version"] < 1:
                raise ValueError("it names an impossible format or version")
            if not re.fullmatch(ATTEMPT, body["attempt"]) or body["compression"] not in (None, "zstd"):
                raise ValueError("it names an impossible attempt or compression")
            return Manifest(
                attempt=body["attempt"],
                time=datetime.datetime.fromisoformat(body["time"]),
                compression=body["compression"],
                metadata=body["metadata"],
                tree=body["tree"],
                arrays=decode_arrays(body, len(body["indexes"])),
                keys=[{scalars.decode(key): int(rank) for key, rank in table} for table in body["keys"]],
                modules=[str(path) for path in body["modules"]],
                notes=_decode_notes(body),
                indexes=list(body["indexes"]),
                local=LocalCopies.decode(body["local"], len(body["indexes"])) if "local" in body else None,
            )


def _encode_notes(notes: Notes) -> dict[str, Any]:
    """Each distinct note is written once, with its paths. Checksums have a member of their own."""
    paths: dict[str, list[str]] = {}
    for path, note in notes.items():
        if rest := {field: value for field, value in note.items() if field not in (CHECKSUM, NEEDS_VERSION_2)}:
            paths.setdefault(json.dumps(encode_tree(rest)), []).append(path)
    rows = [[json.loads(note), alike] for note, alike in paths.items()]
    return {"unsaved": field_by_path(notes, CHECKSUM), "notes": rows}


def _decode_notes(body: dict[str, Any]) -> Notes:
    def refuse(tag: str, content: Any, path: str) -> Any:
        raise ValueError("a note holds an array")

    notes: Notes = {}
    if "notes" not in body:  # The first release wrote none, and ran no hooks of wrappers.
        notes = {str(path): {WRAPPER_HOOKS: False} for path in body["modules"]}
    for encoded, paths in body.get("notes", ()):
        note = {str(field): value for field, value in decode_tree(encoded, refuse).items()}
        notes |= {str(path): note for path in paths}
    for path, checksum in dict(body["unsaved"]).items():
        notes[path] = notes.get(path, {}) | {CHECKSUM: checksum}
    return notes


BlockRecord = tuple[str, int | None, int]
"""A block's digest, the number of its chunk in the pack (or `None` if it is not packed), and its offset there."""


def block_digest(block: Any) -> str:
    """The digests of the stripes of a contiguous array or buffer in a row, so that a part can be checked by itself."""
    if block.nbytes <= STRIPE:
        return xxh3_128_hexdigest(block)
    data = memoryview(block).cast("B")
    return "".join([xxh3_128_hexdigest(data[at : at + STRIPE]) for at in range(0, len(data), STRIPE)])


@dataclass(frozen=True)
class RankIndex:
    """What one rank wrote: its blocks, and the values that are its own."""

    blocks: dict[tuple[int, int], BlockRecord]
    """By array number and block number."""
    pack: list[int]
    """The size of each chunk of the pack."""
    arrays: list[ArrayRecord]
    """The arrays in `values`. Their numbers go on from the manifest's."""
    values: dict[tuple[int, Any], Any]
    """Encoded per-rank values, by node number and key."""

    def dump(self) -> bytes:
        blocks = sorted([key + (record[:1] if record[1] is None else record) for key, record in self.blocks.items()])
        values = [[node, scalars.encode(key), tree] for (node, key), tree in self.values.items()]
        return _dump({"blocks": blocks, "pack": self.pack, "values": values, **encode_arrays(self.arrays)}, "An index")

    @staticmethod
    def parse(data: bytes, world_size: int) -> RankIndex:
        body = json.loads(data)
        blocks: dict[tuple[int, int], BlockRecord] = {}
        counts = list(body["pack"])
        for row in body["blocks"]:
            if len(row) == 3:
                blocks[row[0], row[1]] = str(row[2]), None, 0
            else:
                array, block, found, chunk, offset = row
                blocks[array, block] = str(found), chunk, offset
                counts += chunk, offset
        if counts and (set(map(type, counts)) != {int} or min(counts) < 0 or max(counts) > MAX_CHUNK_BYTES):
            raise ValueError("it has an impossible size or position")
        return RankIndex(
            blocks=blocks,
            pack=list(body["pack"]),
            arrays=decode_arrays(body, world_size),
            values={(node, scalars.decode(key)): tree for node, key, tree in body["values"]},
        )


def index_key(attempt: str, rank: int) -> str:
    return f"{attempt}/index-{rank}.json"


def pack_folder(attempt: str, rank: int) -> str:
    return f"{attempt}/pack-{rank}"


@contextlib.contextmanager
def parsing(name: str) -> Iterator[None]:
    """Report any failure to make sense of a file as damage to it."""
    try:
        yield
    except UnknownDtypeError as error:
        raise NewerFormatError(f"{name} has an array of {error}, which this release lacks. Upgrade treeckpt.") from None
    except CheckpointError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError, struct.error) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise CorruptCheckpointError(f"{name} is damaged: {cause}.") from error


def _dump(body: dict[str, Any], name: str) -> bytes:
    data = json.dumps(body, separators=(",", ":"), allow_nan=False, check_circular=False).encode()
    if len(data) + _SEAL_BYTES > MAX_BYTES:
        raise CheckpointError(
            f"{name} would take {len(data) // MiB} MiB, and the limit is {MAX_BYTES // MiB} MiB. "
            "Hold long lists and large strings or bytes as tensors."
        )
    return data
