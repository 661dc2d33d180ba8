"""The transforms between whole arrays and sharded ones. `gather` is the only one that reads and communicates."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist

from treeckpt.errors import MismatchError, SettingError, UnsupportedLeafError, refuse, shown
from treeckpt.layout.box import Box, Shape, cover_fault
from treeckpt.layout.chunks import fit
from treeckpt.live.arrays import lazy_leaves, synchronize
from treeckpt.live.capture import capture
from treeckpt.options import Options
from treeckpt.ranks.exchange import group_of, open_exchange
from treeckpt.transforms.derived import AliasArray, with_dim
from treeckpt.transforms.leaves import Leaves, array_of, is_per_rank
from treeckpt.transforms.replacement import LeafChange, Make, replace_leaves
from treeckpt.tree.bits import ITEMSIZE, to_bits, torch_dtype
from treeckpt.tree.globs import Globs, globs_in, matchers_of
from treeckpt.tree.leaf import BLOCK_BYTES, LazyArray, MeshSharding, described, fill_tasks
from treeckpt.tree.notes import with_notes
from treeckpt.tree.optimizer_state import optimizers_in
from treeckpt.tree.paths import Entry, build, entries
from treeckpt.workers import run_tasks

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Placement


def reshard(tree: Any, mesh: DeviceMesh, rules: Mapping[Globs, Sequence[Placement]]) -> Any:
    """Label arrays with a mesh and placements, so that `restore(None, result)` makes DTensors of them.

    An array takes the placements of the first glob that matches it, and its optimizer slots follow. A key may be a
    tuple of globs. Per-rank values, sparse tensors and subclasses stay as they are, and so do 0-d arrays unless they
    are replicated.

    >>> import os, torch, treeckpt
    >>> from torch.distributed.tensor import Replicate, Shard
    >>> os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # This is a job of one rank, with no need of the network.
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> mesh = dist.init_device_mesh("cpu", (1,))
    >>> tree = {"weight": torch.ones(4, 2), "bias": torch.ones(4)}
    >>> tree = treeckpt.restore(None, reshard(tree, mesh, {"bias": [Replicate()], "*": [Shard(0)]}))
    >>> dist.destroy_process_group()
    >>> tree["weight"].placements, tree["bias"].placements
    ((Shard(dim=0),), (Replicate(),))
    """
    if not isinstance(mesh, dist.DeviceMesh) or not isinstance(rules, Mapping) or not rules:
        raise SettingError("reshard takes a DeviceMesh, and a dict of globs and their placements.")
    patterns = matchers_of(rules)
    makers: dict[str, Make] = {}
    for globs, placements in rules.items():
        make = _labeller(globs, mesh, placements)
        for glob in globs_in([globs]):
            makers.setdefault(glob, make)

    def plan(leaves: Leaves) -> Iterator[LeafChange]:
        for path, entry in leaves.items():
            glob = next((glob for glob, matches in patterns.items() if matches(path)), None)
            if glob is not None and not is_per_rank(entry.route) and array_of(entry) is not None:
                yield LeafChange((path,), (path,), makers[glob])

    return replace_leaves("reshard", tree, patterns, plan, moves_elements=False)


def _labeller(glob: Globs, mesh: DeviceMesh, placements: Sequence[Any]) -> Make:
    from torch.distributed.tensor import Replicate

    valid = isinstance(placements, Sequence) and len(placements) == mesh.ndim
    if not valid or not all(isinstance(one, Replicate) or hasattr(one, "dim") for one in placements):
        raise SettingError(
            f"{glob!r} needs a list with a Shard or Replicate for each of the mesh's {mesh.ndim} dimensions, "
            f"and has {placements!r}."
        )
    dims = [one.dim for one in placements if hasattr(one, "dim")]

    def make(array: LazyArray) -> list[LazyArray]:
        if dims and not array.ndim:
            return [array]
        if not all(-array.ndim <= dim < array.ndim for dim in dims):
            raise MismatchError(f"{described(array)} lacks a dimension that {placements} cuts")
        sharding = MeshSharding(mesh, tuple(with_dim(one, lambda dim: dim % array.ndim) for one in placements))
        result = AliasArray(array, sharding)
        result.sharding, result.device, result.numpy = sharding, None, False
        return [result]

    return make


class _LocalArray(NamedTuple):
    """What one rank has of an array."""

    shape: Shape
    dtype: str
    boxes: tuple[Box, ...] | None
    """`None` if it has the whole, unsharded."""
    tie: str | None
    """The first path at which this rank has the same elements."""


@dataclass(eq=False)
class _GatheredArray:
    """An array to put together. The paths of a tie share one."""

    path: str
    shape: Shape
    dtype: str
    senders: dict[Box, int]


def gather(tree: Any, *, options: Options | None = None) -> Any:
    """Give every rank the whole tree, with each sharded array as one CPU tensor. Every rank calls this.

    Unlike the other transforms, it reads and sends at once, through the process group. A rank also gets the paths
    that only others have, and keeps its own per-rank values. Without a group, the shards must all be here.

    >>> import treeckpt
    >>> halves = treeckpt.Sharded.from_boxes((4,), [(torch.ones(2), (2,)), (torch.zeros(2), (0,))])
    >>> gather({"bias": halves})
    {'bias': tensor([0., 0., 1., 1.])}
    """
    options = options or Options()
    # Whatever can fail on one rank alone happens in this block, so that no rank waits in a broadcast.
    with open_exchange(options, "gather") as exchange:
        captured = capture(tree, exchange.rank)
        mine = entries(captured.plain_tree())
        values = {path: lazy_leaves(value, route) for path, (route, value) in mine.items() if not is_per_rank(route)}
        plan = exchange.agree(_local_arrays(mine, values), _plan)
        wholes = dict.fromkeys(value for _, value in plan.values() if isinstance(value, _GatheredArray))
        tensors = {whole: torch.empty(whole.shape, dtype=torch_dtype(whole.dtype), device="cpu") for whole in wholes}
        own = [
            (values[whole.path], box, to_bits(tensor)[box.slices])
            for whole, tensor in tensors.items()
            for box, sender in whole.senders.items()
            if sender == exchange.rank
        ]
        synchronize((), (array for array, _, _ in own))
        run_tasks((task for part in own for task in fill_tasks(*part)), options, exchange.check)
        exchange.agree(None, len)
    if exchange.size > 1:
        for whole, tensor in tensors.items():
            _broadcast(tensor, whole, group_of(options))
    result = plan | mine
    for path, (_, value) in plan.items():
        if isinstance(value, _GatheredArray):
            result[path] = Entry(result[path].route, tensors[value])
    return with_notes(build(result.values()), captured.notes())


def _local_arrays(mine: Leaves, values: dict[str, Any]) -> Leaves:
    found, firsts = {}, dict[Hashable, str]()
    for path, value in values.items():
        if isinstance(value, LazyArray):
            if value.held is not None and value.is_abstract():
                raise UnsupportedLeafError(f"{shown(path)} is on the meta device, so it has no values to gather.")
            tie = None if value.held == () else firsts.setdefault(value.identity(), path)
            value = _LocalArray(value.shape, value.dtype_name, value.held, tie)
        found[path] = Entry(mine[path].route, value)
    return found


def _plan(ranks: list[Leaves]) -> Leaves:
    """The first rank's entry for each path, with a `_GatheredArray` where some rank lacks all or part of an array."""
    plan: Leaves = {}
    wholes: dict[Hashable, _GatheredArray] = {}
    faults = []
    leaves = {path: entry.value for own in ranks for path, entry in own.items()}
    groups = tuple(optimizer.groups_prefix for optimizer in optimizers_in(leaves, empty=True))
    for path in leaves:
        found = {rank: own[path].value for rank, own in enumerate(ranks) if path in own}
        route, first = plan[path] = ranks[min(found)][path]
        sharded = any(isinstance(one, _LocalArray) and one.boxes is not None for one in found.values())
        if not (sharded or isinstance(first, _LocalArray)):
            if path.startswith(groups) and len(set(map(repr, found.values()))) > 1:
                faults.append(f"{shown(path)} differs between ranks, so their groups are not the same ones")
        elif sharded or len(found) < len(ranks):
            if len({(one.shape, one.dtype) if isinstance(one, _LocalArray) else None for one in found.values()}) > 1:
                faults.append(f"{shown(path)} does not have the same shape and dtype on all ranks")
                continue
            whole = _GatheredArray(path, first.shape, first.dtype, {})
            for rank, one in found.items():
                boxes = [Box.whole(whole.shape)] if one.boxes is None else one.boxes
                for box in boxes:
                    whole.senders.setdefault(box, rank)
            if fault := cover_fault(whole.shape, whole.senders):
                faults.append(f"{shown(path)}: {fault[1]} shards hold index {list(fault[0])}")
            ties = whole.shape, whole.dtype, *((rank, one.tie) for rank, one in found.items())
            plan[path] = Entry(route, wholes.setdefault(ties, whole))
    refuse("Cannot gather", faults)
    return plan


def _broadcast(tensor: torch.Tensor, whole: _GatheredArray, group: dist.ProcessGroup | None) -> None:
    """Send each box as bytes, which every backend takes, and in tiles, so that little is on a device at once."""
    devices = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    device, bits = "cpu" if "cpu" in devices else devices[0], torch.from_numpy(to_bits(tensor))
    for box, sender in whole.senders.items():
        for tile in box.tiles(fit(box.shape, ITEMSIZE[whole.dtype], BLOCK_BYTES)):
            staged = bits[tile.slices].contiguous().to(device)
            dist.broadcast(staged.view(-1).view(torch.uint8), group=group, group_src=sender)
            bits[tile.slices].copy_(staged)
