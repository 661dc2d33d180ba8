"""`export`: any source to another tool's format, whole or not at all."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from treeckpt.api.open import open
from treeckpt.api.rebuild import examples_in, has_subclasses, rebuilt
from treeckpt.errors import MismatchError, SettingError, UnsupportedLeafError, listed, warn
from treeckpt.formats.exports import safetensors, torch_zip, tutel
from treeckpt.formats.exports.files import ExportFiles, ExportTarget, SlabReader
from treeckpt.formats.exports.publish import publish, staging
from treeckpt.formats.exports.upload import BucketExport
from treeckpt.layout.box import cover_fault
from treeckpt.live.arrays import synchronize
from treeckpt.live.capture import capture
from treeckpt.options import Options
from treeckpt.progress import progress
from treeckpt.ranks.exchange import open_exchange, same_everywhere
from treeckpt.restoring.source import Source, source_of
from treeckpt.saving import background
from treeckpt.saving.pipeline import open_save, request_for
from treeckpt.storage import PathLike, storage_at
from treeckpt.storage.object_store import ObjectStorage
from treeckpt.tree.checkpoint import Checkpoint
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.notes import Notes, module_metadata
from treeckpt.tree.paths import ByRank, build, entries, is_under, loaded_tree

FORMATS = ("safetensors", "torch", "dcp", "tutel")
FilesOf = Callable[[Any, Notes, Checkpoint | None], ExportFiles]
"""How the files of an export follow from a tree, its notes and the checkpoint that it is in."""
TargetOf = Callable[[Path], ExportTarget]


def export(
    source: Any,
    path: PathLike,
    *,
    format: str,
    overwrite: bool = False,
    at: str | None = None,
    max_shard_bytes: int | None = None,
    world_size: int | None = None,
    legacy: bool = False,
    options: Options | None = None,
) -> None:
    """Write a path, a `Checkpoint` or any tree in another tool's format, in bounded memory and durably.

    With a process group, every rank calls this, and all return or all raise. Rank 0 writes the export.
    A tree is first saved by all ranks beside `path`, so it may be sharded. To export on one rank only,
    pass `Options(solo=True)`.

    Args:
        path: A local path, or an `s3://` or `gs://` URL.
        format: `"safetensors"` for a Hugging Face folder, or one file if `path` ends in `.safetensors`.
            `"torch"` for one file of `torch.save`. `"dcp"` for a folder of `torch.distributed.checkpoint`.
            `"tutel"` for rank files, in the folder `path`, or named by it if it has `{rank}` in it.
        overwrite: Replace the weight files that are there. Other files in a folder are never touched.
        at: The path of the subtree to export, such as `"model"`. What lies beside it need not be saveable.
        max_shard_bytes: For a safetensors folder, the most bytes of arrays in one file: 5 GB by default.
            A larger array gets a file of its own.
        world_size: For Tutel, the number of ranks that will load the files.
        legacy: For Tutel, use the layout of version 0.1, which Swin-MoE has.

    >>> import tempfile, torch, treeckpt
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     treeckpt.save({"model": torch.nn.Linear(2, 2), "step": 100}, f"{folder}/100")
    ...     treeckpt.export(f"{folder}/100", f"{folder}/model.pt", format="torch", at="model")
    ...     list(torch.load(f"{folder}/model.pt", weights_only=True))
    ['weight', 'bias']

    >>> import os
    >>> experts = {f"experts.batched_fc{n}_w": torch.ones(2, 4, 4) for n in (1, 2)}
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     treeckpt.export(experts, folder, format="safetensors", max_shard_bytes=128)
    ...     treeckpt.export(folder, f"{folder}/moe", format="tutel", world_size=2, legacy=True, overwrite=True)
    ...     sorted(os.listdir(folder))[0], sorted(os.listdir(f"{folder}/moe"))
    ('model-00001-of-00002.safetensors', ['0-of-2.ckpt', '1-of-2.ckpt'])
    """
    options = options or Options()

    def prepare() -> tuple[ExportTarget, FilesOf]:
        _require_source(source, at)
        _require_settings(format, max_shard_bytes, world_size, legacy)
        return _format(format, partial(export_target, path, options), max_shard_bytes, world_size, legacy)

    run_export(source, at, prepare, format, (max_shard_bytes, world_size, legacy), overwrite, options)


def run_export(
    source: Any,
    at: str | None,
    prepare: Callable[[], tuple[ExportTarget, FilesOf]],
    format: str,
    settings: tuple[Any, ...],
    overwrite: bool,
    options: Options,
) -> None:
    """The stages of an export. `prepare` runs once the ranks have met, and they must all have the same `settings`."""
    given, is_stored = source, isinstance(source, str | os.PathLike | Checkpoint)
    with contextlib.ExitStack() as stack, open_exchange(options, "export") as exchange:
        target, files_of = prepare()
        name = _name_of(source, options)
        publishers: list[Callable[[ExportFiles, SlabReader], None]] = []

        def begin(ranks: list[tuple[Any, ...]]) -> str:
            """Refuse a target that is taken, and give a folder for the copy of a sharded tree."""
            same_everywhere(ranks, "what to export, where and how")
            if target.bucket is not None:
                upload = BucketExport(target, target.bucket, overwrite=overwrite)
                publishers.append(upload.publish)
                return stack.enter_context(upload.scratch())
            work = stack.enter_context(staging(target, overwrite=overwrite))
            publishers.append(lambda files, stream: publish(target, files, work, stream))
            return str(work)

        opened: list[tuple[Any, Source]] = []

        def needs_examples(_: object) -> bool:
            found = open(source, options=options) if isinstance(source, str | os.PathLike) else source
            opened.append((found, part := source_of(found, exchange.rank, at)))
            return not is_stored and format != "safetensors" and has_subclasses(part.entries)

        def write(_: object) -> None:
            found, part = opened.pop()
            tree = _readable(part)
            _warn_of_diverged_weights(part)
            if format != "safetensors":
                tree = rebuilt(tree, examples, builtins=format != "dcp")
            files = files_of(tree, part.notes, found if isinstance(found, Checkpoint) else None)
            stream = SlabReader(options, exchange.check)
            with progress("Exporting", files.nbytes, lambda: stream.done, options):
                publishers[0](files, stream)
            stack.close()  # Before any rank returns, and perhaps exports to this path again.

        copy = exchange.agree((name, at, target.name, format, settings), begin) + "/tree"
        if exchange.size > 1 and not is_stored:
            earlier = background.finish()
            with open_save(options, copy) as run:
                earlier.raise_unseen()
                run.save(request_for(source, copy, options, at=at))
            source = copy
        # Every rank captures the tree, since an object may communicate when it is asked for its state.
        examples = examples_in(capture(given, exchange.rank), at) if exchange.agree(None, needs_examples) else {}
        exchange.agree(None, write)


def _name_of(source: Any, options: Options) -> str:
    """What the ranks compare a source by. A URL's credentials are left out, and may differ between them."""
    if isinstance(source, str | os.PathLike):
        storage = storage_at(source, options)
        return os.fspath(source) if storage.is_local else storage.path
    return source.path if isinstance(source, Checkpoint) else "a tree"


def _require_source(source: Any, at: str | None) -> None:
    if isinstance(source, io.IOBase):
        raise SettingError("A source is a path, a Checkpoint or a tree, and not an open file. Pass the file's path.")
    if not isinstance(at, str | None):
        raise SettingError(f'at is a dotted path, such as "model" or "0", not {at!r}.')


def _require_settings(format: str, max_shard_bytes: int | None, world_size: int | None, legacy: bool) -> None:
    if format not in FORMATS:
        raise SettingError(f"There is no export to {format!r}. The formats are {listed(FORMATS)}.")
    for name, value in (("max_shard_bytes", max_shard_bytes), ("world_size", world_size)):
        if value is not None and (type(value) is not int or value < 1):
            raise SettingError(f"{name} is a whole number of at least 1, not {value!r}.")
    if format != "tutel" and (world_size or legacy):
        raise SettingError(f"world_size and legacy are for format='tutel', not {format!r}.")
    if format != "safetensors" and max_shard_bytes:
        raise SettingError(f"max_shard_bytes is for format='safetensors', not {format!r}.")


def _format(
    format: str,
    place: Callable[[TargetOf], ExportTarget],
    max_shard_bytes: int | None,
    world_size: int | None,
    legacy: bool,
) -> tuple[ExportTarget, FilesOf]:
    """Where the export goes, and what its files are."""
    if format == "safetensors":
        target = place(safetensors.target)
        if max_shard_bytes and not target.is_folder:
            raise SettingError("max_shard_bytes is for a folder, and the path is that of one file.")
        return target, lambda tree, _, found: safetensors.files(tree, target, found, max_shard_bytes)
    if format == "torch":
        target = place(ExportTarget.file)
        return target, lambda tree, notes, _: torch_zip.files(tree, target, notes)
    if format == "dcp":
        from treeckpt.formats.exports import dcp  # Importing DCP takes a second.

        return place(dcp.target), lambda tree, _, __: dcp.files(tree)
    if world_size is None:
        raise SettingError("format='tutel' needs world_size, the number of ranks that will load the files.")
    target = place(tutel.target)
    return target, lambda tree, notes, found: tutel.files(tree, target, notes, found, world_size, legacy)


def export_target(path: PathLike, options: Options, target_of: TargetOf) -> ExportTarget:
    """The place of an export at a local path or in a bucket. `target_of` gets the absolute path within either."""
    storage = storage_at(path, options)
    if isinstance(storage, ObjectStorage):
        scheme, _, bucket, *names = storage.path.split("/")
        target = target_of(Path("/", *names))
        if not (names or target.is_folder):
            raise SettingError(f"{storage.path} is a bucket, and this export is a file. Add the file's name.")
        return dataclasses.replace(target, bucket=ObjectStorage(f"{scheme}//{bucket}", options))
    if not storage.is_local:
        raise SettingError(f"{storage.path} is read-only. Exports are written to local paths, s3:// and gs://.")
    # A link to a file is not followed: a file of the Hugging Face cache is one.
    given = Path(os.fsdecode(path)).expanduser()
    target = target_of(given.resolve() if given.name in ("", "..") else given.parent.resolve() / given.name)
    return dataclasses.replace(target, path=target.path.resolve()) if target.is_folder else target


def _readable(source: Source) -> Any:
    """The plain tree to export, all of whose arrays this process can read."""
    tree = loaded_tree(build(source.entries.values()))
    arrays = {path: value for path, (_, value) in entries(tree).items() if isinstance(value, LazyArray)}
    if abstract := [path for path, array in arrays.items() if array.is_abstract()]:
        raise UnsupportedLeafError(f"Meta tensors and array specs have no values to export: {listed(abstract)}.")
    if parts := [
        path for path, array in arrays.items() if array.held is not None and cover_fault(array.shape, array.held)
    ]:
        raise MismatchError(
            f"This process holds only a part of {listed(parts)}. Call export on every rank, without solo=True."
        )
    synchronize((), arrays.values())
    return tree


def _warn_of_diverged_weights(source: Source) -> None:
    """A module's array that was saved for each rank has no one value, so no model could load it from the export."""
    modules = {*source.modules, *(path or None for path in module_metadata(source.notes))}

    def is_weight(path: str, value: ByRank) -> bool:
        is_array = all(isinstance(own, LazyArray) for own in loaded_tree(value).values())
        return is_array and "_extra_state" not in path and any(is_under(path, module) for module in modules)

    if found := [path for path, (_, v) in source.entries.items() if type(v) is ByRank and is_weight(path, v)]:
        warn(
            f"These weights differed between the ranks that saved them: {listed(found)}. The export has each rank's "
            "under its number, where no model will find it. If they are shards, declare them with mark_sharded before "
            "you save. To export one rank's, rename it with treeckpt.transforms.rename."
        )
