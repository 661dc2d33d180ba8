"""Torch's two kinds of FSDP.

FSDP1's flat parameters are read and written where they lie, with no collective and no state-dict type. FSDP2's are
DTensors, which need no help. Under both, a forward without a backward leaves gathered copies in the shards' place.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from treeckpt.errors import UnsupportedLeafError
from treeckpt.live.adapters.base import PLACEHOLDER, Adapter, LooseTensor, ModuleParts
from treeckpt.live.markers import Mark
from treeckpt.live.shards import ParameterShard, Prefixes, flat_cut, named_tensors
from treeckpt.live.wrappers import add_module_wrapper, imported_class

_FSDP = "torch.distributed.fsdp.FullyShardedDataParallel"
_FLAT_PARAM = "_flat_param"

add_module_wrapper(_FSDP, "_fsdp_wrapped_module")


class Fsdp1Adapter(Adapter):
    package = "torch.distributed.fsdp"

    def module_parts(self, module: nn.Module, prefixes: Prefixes) -> ModuleParts:
        units = _units(module)
        if any(unit.training_state.name == "SUMMON_FULL_PARAMS" for unit in units):
            raise UnsupportedLeafError("call this outside summon_full_params, whose copies hide the shards")
        handles = [unit._handle for unit in units if unit._handle is not None]
        _require_whole_units(handles, prefixes)
        shards = [shard for handle in handles for shard in _shards(handle, prefixes)]
        names = {name for shard in shards for name in shard.names}
        hidden = []
        for name, parameter in named_tensors(prefixes, "_parameters"):
            if _is_flat(name):
                hidden.append(name)
            elif name not in names and hasattr(parameter, "_fsdp_flattened"):
                raise UnsupportedLeafError(f"{name}: {PLACEHOLDER}")
        if hidden and not handles:
            raise UnsupportedLeafError("this is the inside of an FSDP unit. Pass the FSDP root")
        return ModuleParts(shards, hidden, _buffer_dtypes(units, prefixes))

    def placeholders(self, tensors: Sequence[LooseTensor]) -> Iterator[tuple[LooseTensor, str]]:
        for tensor in tensors:
            if hasattr(tensor.leaf, "_fsdp_flattened"):
                yield tensor, PLACEHOLDER
            elif type(tensor.key) is str and _is_flat(tensor.key):
                yield tensor, "this is FSDP's LOCAL state dict, which has lost the names. Pass the module itself"

    def before_restore(self, modules: Sequence[nn.Module], tensors: Sequence[Any]) -> None:
        handles = [unit._handle for module in modules for unit in _units(module) if unit._handle is not None]
        for handle in handles:
            flat = handle.flat_param
            copies = (getattr(flat, name, None) for name in ("_full_param_padded", "_full_prec_full_param_padded"))
            is_gathered = any(copy is not None and copy.untyped_storage().size() for copy in copies)
            if is_gathered or flat.dtype != getattr(flat, "_local_shard", flat).dtype:
                handle.reshard(handle.uses_sharded_strategy)
                handle.post_reshard()


def _units(module: nn.Module) -> list[Any]:
    fsdp = imported_class(_FSDP)
    return [unit for unit in module.modules() if isinstance(unit, fsdp)]


def _is_flat(name: str) -> bool:
    return name.endswith(_FLAT_PARAM) and name.rpartition(".")[2] == _FLAT_PARAM


def _shards(handle: Any, prefixes: Prefixes) -> Iterator[ParameterShard]:
    """The original parameters within one flat parameter."""
    flat = handle.flat_param
    if any(extension is not None for extension in flat._param_extensions):
        raise UnsupportedLeafError("FSDP1 around tensor parallelism is not supported. FSDP2 around it is")
    # Until the first forward there is no `_local_shard`, and the flat parameter is never gathered.
    data = getattr(flat, "_local_shard", flat).detach()
    for number, info in enumerate(flat._param_infos):
        shape, span = tuple(flat._shapes[number]), flat._shard_param_infos[number]
        place = info.module, info.param_name
        ties = [tie for tie in flat._shared_param_infos if (tie.prim_module, tie.prim_param_name) == place]
        names = [prefix + one.param_name for one in (info, *ties) for prefix in prefixes[one.module]]
        offset = start = count = 0
        if span.in_shard:
            offset, start, count = span.offset_in_shard, span.intra_param_start_idx, span.numel_in_shard
        if not handle._use_orig_params:
            yield ParameterShard(names, flat, shape, data, flat_cut(shape, offset, start, count))
            continue
        holder, local = flat._params[number], data[offset : offset + count]
        if Mark.of(holder) is not None:
            raise UnsupportedLeafError(f"{names[0]} is marked as sharded, and FSDP1 must ignore such parameters")
        if not handle.uses_sharded_strategy:
            local = local.view(shape)
        yield ParameterShard(names, holder, shape, local, flat_cut(shape, 0, start, count))


def _require_whole_units(handles: list[Any], prefixes: Prefixes) -> None:
    """Refuse a submodule whose parameters lie in a unit above it, since its state dict leaves them out."""
    flats = [handle.flat_param for handle in handles]
    known = {info.module for flat in flats for info in (*flat._param_infos, *flat._shared_param_infos)}
    for module in prefixes:
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor) and module not in known and hasattr(value._base, "_is_flat_param"):
                raise UnsupportedLeafError(
                    f"{prefixes[module][0]}{name} belongs to an FSDP unit above this module. Pass the FSDP root"
                )


def _buffer_dtypes(units: list[Any], prefixes: Prefixes) -> dict[str, torch.dtype]:
    """The dtypes that buffers had before mixed precision lowered them."""
    from torch.distributed.fsdp._common_utils import clean_tensor_name

    dtypes = {}
    for unit in units:
        if unit.mixed_precision.buffer_dtype is not None:
            original = getattr(unit, "_buffer_name_to_orig_dtype", {})
            for name, buffer in unit.named_buffers():
                if original.get(clean_tensor_name(name), buffer.dtype) != buffer.dtype:
                    dtypes[buffer] = original[clean_tensor_name(name)]
    return {name: dtypes[buffer] for name, buffer in named_tensors(prefixes, "_buffers") if buffer in dtypes}


_GATHERED = "this is FSDP2's gathered copy of a parameter. Pass the module, or call its reshard() first"


class Fsdp2Adapter(Adapter):
    package = "torch.distributed._composable_state"

    def module_parts(self, module: nn.Module, prefixes: Prefixes) -> ModuleParts:
        parameters = (parameter for group in self._groups() for parameter in group.fsdp_params)
        return ModuleParts(on_cpu=[parameter.sharded_param for parameter in parameters if parameter.offload_to_cpu])

    def placeholders(self, tensors: Sequence[LooseTensor]) -> Iterable[tuple[LooseTensor, str]]:
        # Nothing on the copy itself tells it from a plain parameter.
        copies = (getattr(p, "_unsharded_param", None) for group in self._groups() for p in group.fsdp_params)
        gathered = {id(copy) for copy in copies if isinstance(copy, nn.Parameter)}
        return [(tensor, _GATHERED) for tensor in tensors if id(tensor.leaf) in gathered]

    def before_restore(self, modules: Sequence[nn.Module], tensors: Sequence[Any]) -> None:
        wanted = set(map(id, tensors))
        for group in self._groups():
            has_copies = group.is_unsharded or group._all_gather_result is not None
            if has_copies and any(id(parameter.sharded_param) in wanted for parameter in group.fsdp_params):
                group.wait_for_unshard()
                group.reshard()

    def after_allocation(self, parameters: Sequence[Any]) -> None:
        # This copies a short shard into padded memory, and frees the old. FSDP's load hook would do the same, but a
        # state dict then holds on to all of the old shards, so the last rank would need twice their memory.
        wanted = set(map(id, parameters))
        for group in self._groups():
            for parameter in group.fsdp_params:
                if id(parameter.sharded_param) in wanted:
                    parameter.reset_sharded_param()

    def _groups(self) -> Iterator[Any]:
        """Every group of sharded parameters in this process."""
        references = list(sys.modules[self.package]._module_state_mapping.values())
        for state in {reference() for reference in references}:
            groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
            yield from filter(None, groups)
