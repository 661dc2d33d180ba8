"""Carries out a `RestorePlan`: reads the arrays in bounded memory, and then gives each object its state."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from treeckpt.errors import listed
from treeckpt.layout.box import Box
from treeckpt.live.adapters import adapters_in_use
from treeckpt.live.arrays import PLAIN_TYPES, become, empty_like, is_sharded_tensor, pieces_of, synchronize
from treeckpt.live.capture import Capture
from treeckpt.live.nodes.composite import share_jagged_rows
from treeckpt.live.nodes.module import ModuleNode
from treeckpt.live.nodes.objects import ObjectNode, RegisteredNode
from treeckpt.live.nodes.optimizer import OptimizerNode
from treeckpt.options import MiB, Options
from treeckpt.restoring.load_code import Fill, LoadCode, load_module
from treeckpt.restoring.plan import Constant, Destination, LoadResult, PlannedTree, Read, RestorePlan
from treeckpt.restoring.shared_reads import Copy, SharedReads
from treeckpt.tree.bits import Bits, carrier, dtype_name, from_bits, to_bits
from treeckpt.tree.devices import copy_and_wait, host_buffer
from treeckpt.tree.leaf import SMALL_BYTES, LazyArray, fill_tasks
from treeckpt.tree.memory import NumpyArray, TensorArray, is_addressable
from treeckpt.tree.notes import CHECKSUM, Notes, field_by_path
from treeckpt.tree.paths import join
from treeckpt.workers import Task, run_tasks

_SMALL_TASK_BYTES = MiB
Arrays = dict[Destination, Any]
"""The tensor or array that each destination has become."""


def changes_template(plan: RestorePlan) -> bool:
    """Whether a failure midway can leave some of the template's objects filled and others not."""
    fills_arrays = any(destination.holders for destination in plan.destinations)
    return fills_arrays or not all(isinstance(load.node, RegisteredNode) for load in plan.loads)


def read_arrays(
    plan: RestorePlan,
    template: Capture,
    options: Options,
    check: Callable[[], None],
    shared: SharedReads | None,
    *,
    is_local: bool,
) -> Arrays:
    """Allocate the destinations and fill them. `is_local` says that the sources are files of this machine."""
    modules = [node for _, node in _modules(plan)]
    _prepare(modules, template)
    were_meta = [parameter for node in modules for parameter in node.parameters if parameter.is_meta]
    arrays = fill_destinations(plan.reads, options, check, shared, is_local=is_local)
    if allocated := [parameter for parameter in were_meta if not parameter.is_meta]:
        for adapter in adapters_in_use():
            adapter.after_allocation(allocated)
    return arrays


def fill_destinations(
    reads: Sequence[Read], options: Options, check: Callable[[], None], shared: SharedReads | None, *, is_local: bool
) -> Arrays:
    arrays: Arrays = {}
    copies: list[Copy] = []
    tasks: list[Task] = []
    written: set[Hashable] = set()
    for source, destination, cut in reads:
        if destination not in arrays:
            arrays[destination] = _allocated(destination, source)
        leaf = arrays[destination]
        if isinstance(leaf, np.ndarray):
            if destination.holders:
                written |= NumpyArray(leaf).storages()
                if source.storages():  # It may be a view of this or another destination.
                    source = _snapshot(source, Box.whole(source.shape))
            tasks.append(Task(leaf.nbytes, partial(_copy_to_numpy, source, leaf), source.waits_for_server()))
            continue
        if cut is not None:
            leaf = cut(leaf.detach() if leaf.requires_grad else leaf)
        for box, view in pieces_of(leaf):
            copies.append((source, box, view))
    devices = {view.device for _, _, view in copies}
    live = [source for source, _, _ in reads if source.storages()]
    synchronize(devices, live)
    if live:
        # A source may be a view of a destination, as when two layers are swapped. Such sources are read first.
        written |= {view.untyped_storage().data_ptr() for _, _, view in copies}
        copies = [(_snapshot(s, box) if s.storages() & written else s, box, view) for s, box, view in copies]
    if shared is not None:
        copies = shared.own_share(copies)
    small, others = _copy_tasks(copies)
    if is_local:
        run_tasks(small, options, check, label="Restoring small arrays", busy=True, cores=1)
    else:  # Each of them waits for several requests in turn, so they would be left running alone at the end.
        others = small + others
    run_tasks(tasks + others, options, check, label="Restoring", busy=is_local)
    if shared is not None:
        shared.pass_on()
    synchronize(devices)
    _settle(arrays)
    return arrays


def load_objects(plan: RestorePlan, arrays: Arrays, fill: Fill) -> tuple[Any, list[str]]:
    """Give each object its state, and return the result of the restore with any warnings.

    `fill` reads the arrays that go through a module's load code.
    """
    warnings: list[str] = []
    loaded: dict[int, Any] = {}

    def value_of(leaf: Any) -> Any:
        if type(leaf) is Destination:
            return arrays[leaf]
        if type(leaf) is LoadResult:
            return loaded[leaf.position]
        if type(leaf) is set:  # The one scalar that can be changed, and this is the source's own.
            return set(leaf)
        return leaf.value if type(leaf) is Constant else leaf

    def built(tree: PlannedTree) -> Any:
        return tree.spec.unflatten(map(value_of, tree.leaves))

    generators = []
    for position, (_, node, state) in enumerate(plan.loads):
        if isinstance(node, ObjectNode) and node.last:
            generators.append((node, state))
        elif isinstance(node, LoadCode):
            warnings += load_module(node, built(state), fill)
        else:
            loaded[position] = node.load(built(state))
    for _, node, _ in plan.loads:  # Only now do all parameters have their saved rows.
        if isinstance(node, OptimizerNode):
            share_jagged_rows(node.optimizer)
    result = built(plan.result)
    for node, state in generators:
        node.load(built(state))
    return result, warnings


def stale_buffer_warnings(plan: RestorePlan, notes: Notes) -> list[str]:
    unsaved = field_by_path(notes, CHECKSUM)
    stale, unsound = [], []
    for path, node in _modules(plan):
        unchecked = set()
        for name, found in node.unsaved_checksums():
            if found is None or unsaved.get(join(path, name), found) != found:
                stale.append(join(path, name))
            elif join(path, name) not in unsaved:
                unchecked.add(name)
        for adapter in adapters_in_use() if unchecked else ():
            names = adapter.unsound_buffers(node.value, node.submodules)
            unsound += [join(path, name) for name in names if name in unchecked]
    warnings = []
    if stale:
        warnings.append(
            "These buffers are not persistent, so no checkpoint holds them, and they are on the meta device or "
            f"differ from the saved model's: {listed(stale)}. Compute them again before you run the model."
        )
    if unsound:
        warnings.append(
            "These buffers are not persistent, so no checkpoint holds them, and they differ from a new model's, as "
            f"after to_empty: {listed(unsound)}. treeckpt.integrations.huggingface.load computes them."
        )
    return warnings


def offloading_warnings(plan: RestorePlan) -> list[str]:
    offloaded = [
        (join(path, name) if name else path) or "the module"
        for path, node in _modules(plan)
        for adapter in adapters_in_use()
        for name in adapter.offloaded_modules(node.submodules)
    ]
    if not offloaded:
        return []
    return [
        f"The weights of {listed(offloaded)} are offloaded, so the old ones will replace the restored ones at the next "
        "forward. Restore the model before you offload it."
    ]


def _modules(plan: RestorePlan) -> list[tuple[str | None, ModuleNode]]:
    nodes = [(path, node.node if isinstance(node, LoadCode) else node) for path, node, _ in plan.loads]
    return [(path, node) for path, node in nodes if isinstance(node, ModuleNode)]


def _prepare(modules: list[ModuleNode], template: Capture) -> None:
    """Make sure that the next forward sees what is written to the parameters."""
    tensors = [tensor.leaf for tensor in template.loose] + [p for node in modules for p in node.parameters]
    for adapter in adapters_in_use():
        adapter.before_restore([node.value for node in modules], tensors)
    for node in modules:
        node.release_meta_parameters()


def _allocated(destination: Destination, source: LazyArray) -> Any:
    """The holder if it has memory to fill, and else a new array."""
    array: Any = destination.holders[0] if destination.holders else None
    if is_lazy(array):
        array.materialize(source.shape, destination.device)
    if array is None or (isinstance(array, torch.Tensor) and not is_sharded_tensor(array) and array.is_meta):
        array = empty_like(destination.like, destination.dtype, destination.device)
    if destination.padded:
        array.zero_()
    return array


def _settle(arrays: Arrays) -> None:
    """Hand the filled arrays to the meta tensors that they stand for, and tell autograd of the changes."""
    changed: list[Any] = []
    for destination, array in arrays.items():
        if not destination.holders:
            if isinstance(destination.like, torch.Tensor) and destination.like.requires_grad:
                array.requires_grad_()
        elif array is destination.holders[0]:
            changed += destination.holders
        else:
            for holder in destination.holders:
                become(holder, array.detach())
            arrays[destination] = destination.holders[0]
    torch.autograd.graph.increment_version([tensor for tensor in changed if type(tensor) in PLAIN_TYPES])


def _copy_tasks(copies: list[Copy]) -> tuple[list[Task], list[Task]]:
    """The tasks for the small boxes, where neighbours share one, and the tasks for all the rest."""
    copies, others = _share_blocks(copies)
    small: list[Task] = []
    parts: list[tuple[LazyArray, Box, Bits]] = []
    nbytes = 0
    for source, box, view in copies:
        bits = to_bits(view) if is_addressable(view) else None  # It refuses freed memory, which `copy_` would not.
        if bits is None or not bits.flags.c_contiguous or dtype_name(view.dtype) != source.dtype_name:
            for block in source.blocks(box):
                part = view.detach()[block.within(box).slices]
                others.append(_parts_task(source, block, [(block, part)]))
        elif bits.nbytes > SMALL_BYTES or source.caches or (bits.nbytes and source.waits_for_server()):
            others += fill_tasks(source, box, bits)
        else:
            parts.append((source, box, bits))
            nbytes += bits.nbytes
            if nbytes >= _SMALL_TASK_BYTES:
                small.append(Task(nbytes, partial(_fill_each, parts)))
                parts, nbytes = [], 0
    if parts:
        small.append(Task(nbytes, partial(_fill_each, parts)))
    return small, others


def _share_blocks(copies: list[Copy]) -> tuple[list[Copy], list[Task]]:
    """Give one task to each block that several boxes cut across, as columns do, and return the other copies too.

    Each of those boxes would otherwise read the whole block.
    """
    counts = Counter(id(source) for source, _, _ in copies)
    rest: list[Copy] = []
    crossing: dict[int, list[Copy]] = {}
    for copy in copies:
        source, box, view = copy
        is_one_of_several = counts[id(source)] > 1 and box.size and not source.storages() and not source.caches
        if is_one_of_several and box.run_in(Box.whole(source.shape)) is None:
            if is_addressable(view):
                to_bits(view)  # It refuses freed memory, which `copy_` would not.
            crossing.setdefault(id(source), []).append(copy)
        else:
            rest.append(copy)
    tasks = []
    for group in crossing.values():
        source = group[0][0]
        for block in source.blocks(_around([box for _, box, _ in group])):
            overlaps = ((box.intersect(block), box, view) for _, box, view in group)
            parts = [(part, view.detach()[part.within(box).slices]) for part, box, view in overlaps if part]
            if len(parts) > 1:
                tasks.append(_parts_task(source, block, parts))
            else:
                rest += [(source, part, view) for part, view in parts]
    return rest, tasks


def _around(boxes: list[Box]) -> Box:
    """The smallest box that holds all of these."""
    starts, stops = zip(*boxes, strict=True)
    return Box(tuple(map(min, zip(*starts, strict=True))), tuple(map(max, zip(*stops, strict=True))))


def _fill_each(parts: list[tuple[LazyArray, Box, Bits]]) -> None:
    for source, box, bits in parts:
        source.fill(box, bits)


def _parts_task(source: LazyArray, block: Box, parts: list[tuple[Box, torch.Tensor]]) -> Task:
    return Task(block.size * source.itemsize, partial(_copy_parts, source, parts), source.waits_for_server())


def _copy_parts(source: LazyArray, parts: list[tuple[Box, torch.Tensor]]) -> None:
    """Fill views with their boxes of a source, through one read into a buffer."""
    around = _around([box for box, _ in parts])
    staged = _read(source, around, parts[0][1].device)
    with torch.inference_mode():  # The mode is per thread, and the caller's may have made the view.
        for box, view in parts:
            copy_and_wait(view, staged if box == around else staged[box.within(around).slices])


def _copy_to_numpy(source: LazyArray, out: np.ndarray[Any, Any]) -> None:
    whole = Box.whole(out.shape)
    if out.dtype.isnative and out.dtype.name == source.dtype_name:
        for task in fill_tasks(source, whole, out.view(carrier(source.dtype_name))):
            task.run()
    else:
        np.copyto(out, source.__array__(), casting="unsafe")


def _read(source: LazyArray, box: Box, bound_for: torch.device | None = None) -> torch.Tensor:
    bits = host_buffer(box.shape, source.dtype_name, bound_for)
    if bits.size:
        source.fill(box, bits)
    return from_bits(bits, source.dtype_name)


def _snapshot(source: LazyArray, box: Box) -> LazyArray:
    return TensorArray(source.shape, source.dtype, [(box, _read(source, box))])
