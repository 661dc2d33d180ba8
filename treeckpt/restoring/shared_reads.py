"""Reads once what several ranks need, and passes it on through the process group.

One rank reads each such block. If the others need different parts of it, as column shards of stored rows do, it sends
each its own. This goes in rounds, so that no rank holds more than `Options.max_inflight_bytes` for the others.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from treeckpt.layout.box import Box
from treeckpt.layout.chunks import Ranks
from treeckpt.options import Options
from treeckpt.ranks.exchange import Exchange, agree_on_common, group_of
from treeckpt.restoring.source import Source
from treeckpt.tree.bits import ITEMSIZE, dtype_name, from_bits, torch_dtype
from treeckpt.tree.devices import host_buffer
from treeckpt.tree.leaf import LazyArray, fill_tasks
from treeckpt.workers import Task, run_tasks, uninterrupted

Copy = tuple[LazyArray, Box, torch.Tensor]  # A box of a source, and the view that is to hold it.
_ALIGNMENT = 16


class WantedPart(NamedTuple):
    """A rank wants a `part` of a `block` of the array at `path`, as `dtype`. `stored_bytes` is the block's size."""

    path: str
    block: Box
    part: Box
    dtype: str
    stored_bytes: int

    @property
    def nbytes(self) -> int:
        return self.part.size * ITEMSIZE[self.dtype]


class SharedBlock(NamedTuple):
    """A box that one rank reads for several, and the ranks that have each need."""

    reader: int
    box: Box
    wanted_by: dict[WantedPart, Ranks]


class SharedReads:
    """`paths` names, by `id`, the sources that are the same on every rank."""

    def __init__(
        self, exchange: Exchange, group: dist.ProcessGroup, paths: Mapping[int, str], options: Options
    ) -> None:
        self._exchange, self._group, self._paths, self._options = exchange, group, paths, options
        self._rounds: list[list[SharedBlock]] = []
        """The blocks that this rank has a part in, for every round of all the ranks."""
        self._copies: dict[WantedPart, Copy] = {}
        self._failures: list[Exception] = []

    @staticmethod
    def of(source: Source, exchange: Exchange, options: Options) -> SharedReads | None:
        """`None` means that there is nothing to share."""
        group = group_of(options)
        if not source.common or group is None or exchange.size == 1:
            return None
        arrays = ((path, leaf) for path, (_, leaf) in source.common.items() if isinstance(leaf, LazyArray))
        paths = {id(leaf): f"{source.name}: {path}" for path, leaf in arrays if not leaf.by_rank}
        return SharedReads(exchange, group, paths, options)

    def own_share(self, copies: list[Copy]) -> list[Copy]:
        """The copies that no other rank has a part in. `pass_on` makes the rest."""
        own = [copy for copy in copies if id(copy[0]) not in self._paths]
        needs: dict[WantedPart, Copy] = {}
        for source, box, view in copies:
            if (path := self._paths.get(id(source))) is not None:
                for block, part in _blocks_around(source, box):
                    copy = source, part, view.detach()[part.within(box).slices]
                    need = WantedPart(path, block, part, dtype_name(view.dtype), block.size * source.itemsize)
                    if needs.setdefault(need, copy) is not copy:
                        own.append(copy)
        decide = partial(_plan_rounds, self._options.max_inflight_bytes)
        for blocks in agree_on_common(self._exchange, pickle.dumps(list(needs)), None, decide):
            self._rounds.append([block for block in blocks if not needs.keys().isdisjoint(block.wanted_by)])
            for shared in self._rounds[-1]:
                self._copies |= {need: needs.pop(need) for need in shared.wanted_by if need in needs}
        return [*own, *needs.values()]

    def pass_on(self) -> None:
        if not self._rounds:
            return
        device = torch.empty(0, device=dist.distributed_c10d._get_object_coll_device(self._group)).device
        sizes = [sum(map(_aligned, self._needs_handled(block))) for blocks in self._rounds for block in blocks]
        buffer = torch.empty(max([_ALIGNMENT, *sizes]), dtype=torch.uint8, device=device)
        for blocks in self._rounds:
            uninterrupted(partial(self._pass_round, blocks, self._read(blocks, device), buffer))

    def _needs_handled(self, block: SharedBlock) -> list[WantedPart]:
        """The parts of a block that this rank sends or receives."""
        return [need for need in block.wanted_by if block.reader == self._exchange.rank or need in self._copies]

    def _read(self, blocks: list[SharedBlock], device: torch.device) -> list[torch.Tensor | None]:
        """The values of each block that this rank is the reader of."""
        values: list[torch.Tensor | None] = []
        tasks: list[Task] = []
        for block in blocks:
            if block.reader == self._exchange.rank:
                source = next(self._copies[need][0] for need in block.wanted_by if need in self._copies)
                bits = host_buffer(block.box.shape, source.dtype_name, device)
                tasks += fill_tasks(source, block.box, bits)
                values.append(from_bits(bits, source.dtype_name))
            else:
                values.append(None)
        run_tasks(tasks, self._options, self._exchange.check)
        return values

    @torch.inference_mode()
    def _pass_round(self, blocks: list[SharedBlock], values: list[torch.Tensor | None], buffer: torch.Tensor) -> None:
        """A rank that left midway would leave the others in a collective, so one that fails goes on to the end."""
        self._exchange.agree(None, len)  # A rank whose read has failed never gets here.
        with torch.accelerator.device_index(buffer.device.index):  # NCCL's batches use the thread's current device.
            # A batch between some of the ranks must not be the group's first collective.
            dist.broadcast(buffer[:1], group=self._group, group_src=0)
            for block, read in zip(blocks, values, strict=True):
                if read is None:
                    self._receive(block, buffer)
                else:
                    self._send(block, read, buffer)
        if self._failures:
            raise self._failures[0]

    def _send(self, block: SharedBlock, values: torch.Tensor, buffer: torch.Tensor) -> None:
        messages = []
        for need, ranks in block.wanted_by.items():
            part = values[need.part.within(block.box).slices]
            if need in self._copies:
                self._copy(self._copies[need][2], part)
            if others := [rank for rank in ranks if rank != block.reader]:
                if not _is_direct(part, buffer.device) or dtype_name(part.dtype) != need.dtype:
                    spare, buffer = _cut_off(buffer, need)
                    part = self._copy(spare, part)
                messages += [(_bytes_of(part), rank) for rank in others]
        self._transfer(block, dist.isend, messages)

    def _receive(self, block: SharedBlock, buffer: torch.Tensor) -> None:
        views = {need: self._copies[need][2] for need in self._needs_handled(block)}
        spares = {}
        for need, view in views.items():
            if not _is_direct(view, buffer.device):
                spares[need], buffer = _cut_off(buffer, need)
        self._transfer(block, dist.irecv, [(_bytes_of(spares.get(need, views[need])), block.reader) for need in views])
        for need, spare in spares.items():
            self._copy(views[need], spare)

    def _transfer(
        self, block: SharedBlock, operation: Callable[..., object], messages: list[tuple[torch.Tensor, int]]
    ) -> None:
        if [len(ranks) for ranks in block.wanted_by.values()] == [self._exchange.size]:
            dist.broadcast(messages[0][0], group=self._group, group_src=block.reader)
            return
        # A batch goes through the group's own NCCL communicator. A plain `send` would make one for each pair of ranks.
        batch = [dist.P2POp(operation, data, group=self._group, group_peer=peer) for data, peer in messages]
        for work in dist.batch_isend_irecv(batch):
            work.wait()

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        try:
            target.copy_(source)
        except Exception as error:
            self._failures.append(error)
        return target


def _blocks_around(source: LazyArray, box: Box) -> Iterator[tuple[Box, Box]]:
    """Each block that must be read for a box, and the box's part of it. Columns are read as whole rows."""
    rows = box
    if box.run_in(Box.whole(source.shape)) is None:
        rows = Box((box.start[0], *(0 for _ in source.shape[1:])), (box.stop[0], *source.shape[1:]))
    return ((block, part) for block in source.blocks(rows) if (part := block.intersect(box)))


def _is_direct(view: torch.Tensor, device: torch.device) -> bool:
    """Whether the process group can send and receive the view's own memory."""
    return view.is_contiguous() and view.device == device and not view.is_conj() and not view.is_neg()


def _bytes_of(view: torch.Tensor) -> torch.Tensor:
    return view.as_strided((view.numel(),), (1,)).view(torch.uint8)


def _aligned(need: WantedPart) -> int:
    return need.nbytes + -need.nbytes % _ALIGNMENT


def _cut_off(buffer: torch.Tensor, need: WantedPart) -> tuple[torch.Tensor, torch.Tensor]:
    """A tensor for a need at the start of a buffer, and the rest of the buffer."""
    return buffer[: need.nbytes].view(torch_dtype(need.dtype)).view(need.part.shape), buffer[_aligned(need) :]


def _plan_rounds(limit: int, ranks: list[tuple[bytes, None]]) -> list[list[SharedBlock]]:
    """Give each block that several ranks need to the one that has the least to read so far."""
    cohorts: dict[bytes, list[int]] = {}
    for rank, (needs, _) in enumerate(ranks):
        cohorts.setdefault(needs, []).append(rank)
    by_block: dict[tuple[str, Box], dict[WantedPart, list[bytes]]] = {}
    for needs in cohorts:
        for need in pickle.loads(needs):
            by_block.setdefault((need.path, need.block), {}).setdefault(need, []).append(needs)

    members: dict[tuple[bytes, ...], Ranks] = {}  # Needs that share one tuple of ranks are pickled much smaller.
    rounds: list[list[SharedBlock]] = []
    loads, in_round = [0] * len(ranks), dict[int, int]()
    for wanting in by_block.values():
        wanted_by = {}
        for need, found in wanting.items():
            if (key := tuple(found)) not in members:
                members[key] = tuple(rank for needs in key for rank in cohorts[needs])
            wanted_by[need] = members[key]
        involved = set().union(*wanted_by.values())
        box = need.part if len(wanted_by) == 1 else need.block
        reader, nbytes = min(involved, key=loads.__getitem__), need.stored_bytes * box.size // need.block.size
        loads[reader] += nbytes
        if len(involved) > 1:
            if not rounds or (reader in in_round and in_round[reader] + nbytes > limit):
                rounds.append([])
                in_round.clear()
            in_round[reader] = in_round.get(reader, 0) + nbytes
            rounds[-1].append(SharedBlock(reader, box, wanted_by))
    return rounds
