"""Opens what a restore reads from, alike on every rank, and picks this rank's value wherever each rank has one."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from treeckpt.errors import MismatchError, listed, shown
from treeckpt.live.arrays import lazy_leaves
from treeckpt.live.capture import Capture, capture, plain_tree
from treeckpt.live.markers import RNG
from treeckpt.live.meshes import are_other_meshes, layout_of, mesh_text, meshes_of, shardings_in
from treeckpt.live.nodes.containers import PerRankNode
from treeckpt.live.nodes.module import ModuleNode
from treeckpt.options import Options
from treeckpt.ranks.exchange import Exchange, same_everywhere
from treeckpt.restoring.opening import CollectiveOpener, FoundByRank0
from treeckpt.storage import storage_at
from treeckpt.store.parts import only_a_part
from treeckpt.tree.checkpoint import Checkpoint
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.notes import DRIFTED, MESHES, Notes, field_by_path, notes_below
from treeckpt.tree.paths import (
    ByRank,
    Entry,
    by_path,
    entries,
    entry_list,
    is_long_list,
    is_under,
    items_of,
    loaded_tree,
    map_tree,
    pruned,
    subtree,
)

Keys = dict[str | None, set[Any]]
"""Per-rank keys by path."""


@dataclass(frozen=True)
class Source:
    """A checkpoint or tree to read from.

    Attributes:
        name: What messages call it.
        entries: Its leaves, with lazy arrays. Until this rank's values are picked, a `ByRank` is one entry.
        modules: The paths that were saved from modules, whose names hold no wrapper's.
        notes: What it knows about its parts besides their values.
        is_local: Whether it is a checkpoint in this machine's files.
        common: For a path, its entries before that choice. Only these are known to be the same on every rank.
        picked: The paths of per-rank values, below which no other rank sees the same entries.
        kept: Those among them that stay as the template has them, because the ranks have changed.
        refused: Those that have no value for this rank, each with the reason.
        warnings: What to tell the caller about them.
        first_replicas: The DTensors whose replicas differed, and of which every rank gets the first.
    """

    name: str
    entries: dict[str, Entry]
    modules: list[str | None]
    notes: Notes
    is_local: bool = False
    common: Mapping[str, Entry] = field(default_factory=dict)
    picked: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    first_replicas: list[str] = field(default_factory=list)


def source_of(tree: Any, rank: int, at: str | None = None) -> Source:
    """The part of a `Checkpoint` or any tree below `at`. What lies beside that need not be saveable."""
    if isinstance(tree, Checkpoint):
        if tree._part is not None:
            raise only_a_part(tree.path, tree._part, "it cannot be restored by itself")
        found = by_path(pruned(entry_list(tree._stored, keep_ranks=True, keep_lists=True), at))
        source = Source(
            tree.path, found, [path or None for path in tree._modules], tree._notes, os.path.isabs(tree.path)
        )
    else:
        live = capture(tree, rank)
        modules = [module.path for module in live.nodes_of(ModuleNode)]
        source = Source("The source", by_path(live.lazy_entries(at)), modules, live.notes())
    return _below(source, at) if at else source


class RestoreCall(NamedTuple):
    """A rank's first message.

    Attributes:
        call: What it is doing, which must be the same on all ranks.
        path: The source, if that is a path.
        wanted: The key of each `PerRank` in its template.
        held: The keys in a live source, which has only this rank's.
    """

    call: str
    path: str | None
    wanted: dict[str | None, Any]
    held: Keys


class RestoreCallAnswer(NamedTuple):
    """What rank 0 has found at the path, and all ranks' keys. Ranks with like templates share `wanted`."""

    found: FoundByRank0 | None
    wanted: list[Keys]
    held: Keys


def open_source(
    given: Any, at: str | None, template: Capture, exchange: Exchange, options: Options, *, read: bool
) -> Source:
    """The source as this rank sees it. Without `read`, no `on_resize` function is called, and its value is kept.

    Rank 0 reads the manifest or the headers for all, so that all read the same checkpoint even if it is being replaced.
    """
    call = f"restore, share_reads={options.share_reads}" if read else "plan"
    wanted = {node.path: next(iter(node.children)) for node in template.nodes_of(PerRankNode)}
    if isinstance(given, str | os.PathLike):
        storage = storage_at(given, options)
        opener = CollectiveOpener(given, storage, exchange)
        answer = exchange.agree(RestoreCall(call, opener.name, wanted, {}), partial(_open, opener))
        source = source_of(opener.checkpoint(answer.found), exchange.rank, at)
        source = replace(source, common=source.entries, warnings=opener.warnings)
    else:
        source = source_of(given, exchange.rank, at)
        held: Keys = {path: set(v) for path, (_, v) in source.entries.items() if isinstance(v, ByRank) and len(v) == 1}
        answer = exchange.agree(RestoreCall(call, None, wanted, held), partial(_open, None))
    return _with_own_values(source, template, answer, exchange, read)


def _open(opener: CollectiveOpener | None, ranks: list[RestoreCall]) -> RestoreCallAnswer:
    same_everywhere([rank.call for rank in ranks], "the call")
    same_everywhere([rank.path for rank in ranks], "the path")
    wanted: dict[tuple[str | None, ...], Keys] = {}
    held: Keys = {}
    for rank in ranks:
        alike = wanted.setdefault(tuple(rank.wanted), {})
        for path, key in rank.wanted.items():
            alike.setdefault(path, set()).add(key)
        for path, keys in rank.held.items():
            held.setdefault(path, set()).update(keys)
    return RestoreCallAnswer(None if opener is None else opener.look(), list(wanted.values()), held)


def _below(source: Source, prefix: str) -> Source:
    items = source.entries
    for path, (route, value) in items.items():
        if isinstance(value, ByRank) and path != prefix and is_under(prefix, path):
            items = by_path(Entry(route + below, leaf) for below, leaf in entry_list(loaded_tree(value)))
            break
        if path != prefix and is_under(prefix, path or None) and is_long_list(value):
            items = by_path(items_of(Entry(route, value)))
            break
    if not (found := subtree(items, prefix)):
        tops = list(dict.fromkeys(".".join(path.split(".")[: prefix.count(".") + 1]) for path in items))
        near = difflib.get_close_matches(prefix, tops) or tops
        raise MismatchError(f"{source.name} has nothing at {shown(prefix)}. It has {listed(near)}.")
    start = len(prefix) + 1
    modules = [
        None if is_under(prefix, path) else (path or "")[start:]
        for path in source.modules
        if is_under(prefix, path) or is_under(path or "", prefix)
    ]
    return Source(
        f"{source.name} at {shown(prefix)}", found, modules, notes_below(source.notes, prefix), source.is_local
    )


def _with_own_values(
    source: Source, template: Capture, answer: RestoreCallAnswer, exchange: Exchange, read: bool
) -> Source:
    declared = {node.path: node for node in template.nodes_of(PerRankNode)}
    values: dict[str, Any] = {}
    drifted = field_by_path(source.notes, DRIFTED)
    layouts = set(map(layout_of, shardings_in(template))) if drifted else set()
    by_rank = []
    for path, (_, value) in source.entries.items():
        is_buffer = isinstance(value, LazyArray) and value.by_rank is not None
        if not is_buffer and not (isinstance(value, ByRank) and value):
            continue
        node = None if is_buffer else next((declared[above] for above in _innermost(path, declared)), None)
        if (
            is_buffer
            and path in drifted
            and (value.by_rank.world_size != exchange.size or drifted[path] not in layouts)
        ):
            source.first_replicas.append(path)
        elif node is None and any(is_under(path, prefix) for prefix in template.open_paths):
            values[path] = loaded_tree(value)
        elif is_buffer:
            if value.by_rank.world_size == exchange.size and exchange.rank in value.by_rank.load:
                values[path] = value.by_rank.load[exchange.rank]()
        else:
            if node is None:
                key, wanted = exchange.rank, set(range(exchange.size))
                same = wanted >= value.keys()
            else:
                key = next(iter(node.children))
                wanted = {key for keys in answer.wanted for above in _innermost(path, keys) for key in keys[above]}
                same = wanted == answer.held.get(path, set()) | value.keys()
            if same and key in value:
                values[path] = loaded_tree(value[key])
                if node is None or node.value.key is None:
                    by_rank.append(path)
            else:
                values[path] = _resized(path, value, node, wanted, source, read)
            source.picked.append(path)
    if by_rank:
        source.warnings.extend(_mesh_warnings(by_rank, source, template))
    if not values:
        return source
    found: list[Entry] = []
    for path, entry in source.entries.items():
        if path in values:
            found += (
                Entry(entry.route + below, leaf) for below, leaf in entries(values[path], keep_lists=True).values()
            )
        else:
            found.append(entry)
    return replace(source, entries=by_path(found))


def _mesh_warnings(by_rank: list[str], source: Source, template: Capture) -> list[str]:
    """On another mesh, a rank has another place among the data-parallel and tensor-parallel ones."""
    saved, live = source.notes.get("", {}).get(MESHES, []), meshes_of(shardings_in(template))
    if not are_other_meshes(saved, live):
        return []
    return [
        f"These values are matched by rank, and the mesh has changed from {mesh_text(saved)} to {mesh_text(live)}, so "
        f"a rank may have got those of another data-parallel index: {listed(by_rank)}. Pass that index as key= to "
        "treeckpt.PerRank and treeckpt.RNG."
    ]


def _innermost(path: str, prefixes: Iterable[str | None]) -> list[str | None]:
    """The longest of some prefixes that is at or above a path, if there is one."""
    above = [prefix for prefix in prefixes if is_under(path, prefix)]
    return sorted(above, key=lambda prefix: len(prefix or ""))[-1:]


def _resized(path: str, saved: ByRank, node: PerRankNode | None, wanted: set[Any], source: Source, read: bool) -> Any:
    """This rank's value, where the keys are not those that were saved. If it has none, `source` notes why."""
    on_resize = "error" if node is None else node.value.on_resize
    if on_resize == "first":
        return loaded_tree(saved[min(saved, key=lambda key: (type(key).__name__, key))])
    if callable(on_resize) and read:
        return lazy_leaves(plain_tree(on_resize(map_tree(_read, dict(loaded_tree(saved)))), 0))
    change = (
        f"saved for the keys {listed(map(repr, saved))}, and the ranks now have {listed(sorted(map(repr, wanted)))}"
    )
    if on_resize == "error":
        source.refused[path] = change
    else:
        source.kept.append(path)
        if node is not None and isinstance(node.value, RNG) and on_resize == "keep":
            source.warnings.append(f"The generators at {shown(path)} stay as they are: they were {change}.")
    return None


def _read(leaf: Any) -> Any:
    if not isinstance(leaf, LazyArray):
        return leaf
    return leaf.__array__() if leaf.numpy else leaf.read()
