"""A DeepSpeed engine as a model and an optimizer like any other, with the fp32 master copies as the weights."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from treeckpt.errors import UnsupportedLeafError
from treeckpt.live.adapters.base import PLACEHOLDER, Adapter, LooseTensor, ModuleParts
from treeckpt.live.nodes import Node
from treeckpt.live.nodes.containers import CompoundNode
from treeckpt.live.nodes.optimizer import OptimizerNode, Shards, counts_on_cpu, settings_of
from treeckpt.live.shards import Parameters, ParameterShard, Prefixes, flat_cut, named_tensors, names_by_tensor
from treeckpt.live.wrappers import add_object_wrapper, imported_class

Flats = Mapping[torch.Tensor, torch.Tensor]
_ZERO_OPTIMIZER = "deepspeed.runtime.base_optimizer.ZeROOptimizer"
_STEP_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_SCALER_COUNTERS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")

add_object_wrapper(_ZERO_OPTIMIZER, "optimizer")


class DeepSpeedAdapter(Adapter):
    def node_for(self, value: Any, *, is_template: bool) -> Node | None:
        if parts := engine_parts(value):
            return CompoundNode(value=value, children=parts, optional=("counters",))
        return _zero_node(value) if isinstance(value, imported_class(_ZERO_OPTIMIZER)) else None

    def module_parts(self, module: nn.Module, prefixes: Prefixes) -> ModuleParts:
        parameters = names_by_tensor(named_tensors(prefixes, "_parameters"))
        return ModuleParts([_stage_3_shard(names, p) for p, names in parameters.items() if _is_partitioned(p)])

    def master_copies(self, parameters: Parameters, flats: Flats) -> list[ParameterShard]:
        masters = (_master_shard(names, parameter, flats) for parameter, names in parameters.items())
        return [master for master in masters if master is not None]

    def placeholders(self, tensors: Sequence[LooseTensor]) -> Iterable[tuple[LooseTensor, str]]:
        return [(tensor, PLACEHOLDER) for tensor in tensors if _is_partitioned(tensor.leaf)]

    def before_restore(self, modules: Sequence[nn.Module], tensors: Sequence[Any]) -> None:
        """Stage 3 keeps small parameters gathered between steps."""
        partitioned = list(filter(_is_partitioned, tensors))
        for zero in filter(None, {getattr(parameter, "_z3_optimizer", None) for parameter in partitioned}):
            zero.empty_partition_cache()
            zero.invalidate_secondary_tensor()
        for parameter in partitioned:
            parameter.partition()


def engine_parts(engine: Any) -> dict[str, Any]:
    """The objects in an engine, and none for anything else.

    They have the paths that `open` gives DeepSpeed's own checkpoints. Those have no counters.
    """
    if not isinstance(engine, imported_class("deepspeed.runtime.engine.DeepSpeedEngine")):
        return {}
    known_optimizers = torch.optim.Optimizer, type(None), imported_class(_ZERO_OPTIMIZER)
    refused = {
        "pipeline parallelism": engine.pipeline_parallelism,
        "tensor parallelism": engine.mp_world_size > 1 or engine.autotp_size() > 1,
        "expert parallelism": engine.has_moe_layers,
        "fp16 or bf16 outside ZeRO": not isinstance(engine.optimizer, known_optimizers),
    }
    for feature, used in refused.items():
        if used:
            raise UnsupportedLeafError(f"a DeepSpeed engine with {feature} is not supported")
    parts = {"model": engine.module, "optimizer": engine.optimizer, "lr_scheduler": engine.lr_scheduler}
    return {key: part for key, part in parts.items() if part is not None} | {"counters": _EngineCounters(engine)}


class _EngineCounters:
    """An engine's step counts, and its loss scale if that is dynamic."""

    def __init__(self, engine: Any) -> None:
        self._owners = dict.fromkeys(_STEP_COUNTERS, engine)
        if getattr(engine.optimizer, "dynamic_loss_scale", False):
            self._owners |= dict.fromkeys(_SCALER_COUNTERS, engine.optimizer.loss_scaler)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(owner, name) for name, owner in self._owners.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._owners.keys() & state.keys():
            setattr(self._owners[name], name, state[name])


@dataclass(frozen=True, eq=False, kw_only=True)
class ZeroNode(OptimizerNode):
    """A ZeRO optimizer, whose torch optimizer steps one flat tensor for each group or sub-group."""

    def own_shards(self, known: Shards) -> Shards:
        members: dict[torch.Tensor, list[torch.Tensor]] = {flat: [] for flat in self.slots}
        for parameter, flat in self.flats.items():
            members[flat].append(parameter)
        shards: Shards = {}
        for flat, parameters in members.items():
            if all(parameter in known for parameter in parameters):
                masters = (_master_shard(known[p][0].names, p, self.flats) for p in parameters)
                shards[flat] = [master for master in masters if master is not None]
        return shards

    def load(self, state: dict[str, Any]) -> Any:
        optimizer = self.optimizer
        optimizer.state.clear()
        groups = {
            flat: group for flats, group in zip(self.groups, optimizer.param_groups, strict=True) for flat in flats
        }
        for flat, slots in zip(self.slots, state["slots"], strict=True):
            if slots:
                optimizer.state[flat] = slots | _step_for(optimizer, groups[flat], flat, slots.get("step"))
        for group, settings in zip(optimizer.param_groups, state["settings"], strict=True):
            group.update(settings)
        # Stages 1 and 2 keep views of the slots for each parameter, and make them again after this.
        self.value._hp_optimizer_states_linked = False
        return self.value


def _zero_node(zero: Any) -> ZeroNode:
    groups = zero.optimizer.param_groups
    if getattr(zero, "backup_optimizer", None) or getattr(zero, "save_muon_momentum_buffer_in_memory", False):
        raise UnsupportedLeafError("DeepSpeed's partial offload and in-memory Muon buffers are not supported")
    if hasattr(zero, "fp32_partitioned_groups_flat"):
        flats, members, positions = zero.fp32_partitioned_groups_flat, zero.fp16_groups, zero.sub_group_to_group_id
    elif hasattr(zero, "bf16_groups"):
        flats, members, positions = zero.fp32_groups_flat_partition, zero.bf16_groups, range(len(groups))
    else:
        flats, members, positions = zero.single_partition_of_fp32_groups, zero.bit16_groups, range(len(groups))
    return ZeroNode(
        value=zero,
        optimizer=zero.optimizer,
        groups=[[flat for n, flat in enumerate(flats) if positions[n] == at] for at in range(len(groups))],
        settings=[settings_of(group) for group in groups],
        slots={flat: zero.optimizer.state.get(flat, {}) for flat in flats},
        flats={parameter: flat for flat, found in zip(flats, members, strict=True) for parameter in found},
    )


def _step_for(optimizer: Any, group: dict[str, Any], flat: torch.Tensor, step: Any) -> dict[str, Any]:
    """DeepSpeed's own optimizers count steps in an int, and torch's in a tensor."""
    module = type(optimizer).__module__
    if isinstance(step, torch.Tensor) and module.startswith("deepspeed."):
        return {"step": int(step)}
    if isinstance(step, int) and module.startswith("torch.optim"):
        return {"step": torch.tensor(float(step), device="cpu" if counts_on_cpu(group) else flat.device)}
    return {}


def _is_partitioned(parameter: Any) -> bool:
    return hasattr(parameter, "ds_id")


def _stage_3_shard(names: list[str], parameter: Any) -> ParameterShard:
    """A stage 3 parameter, of which each rank has one run of elements in the training dtype."""
    local = parameter.ds_tensor.detach()
    if local.numel() != parameter.ds_tensor.ds_numel:
        raise UnsupportedLeafError(f"{names[0]} is offloaded to NVMe, which is not supported")
    shape = tuple(parameter.ds_shape)
    return ParameterShard(names, parameter, shape, local, flat_cut(shape, 0, *_stage_3_run(parameter)))


def _master_shard(names: list[str], parameter: Any, flats: Flats) -> ParameterShard | None:
    """Where a parameter's master copy lies, if it has one. `flats` has the flat masters that are known."""
    if (zero := getattr(parameter, "_z3_optimizer", None)) is not None:
        if zero.swap_optimizer:
            raise UnsupportedLeafError("DeepSpeed's optimizer offload to NVMe is not supported")
        if (position := zero.grad_position.get(zero.get_param_id(parameter))) is None:
            return None
        flat, shape = zero.fp32_partitioned_groups_flat[position[0]], tuple(parameter.ds_shape)
        return ParameterShard(names, flat, shape, flat.detach(), flat_cut(shape, position[1], *_stage_3_run(parameter)))
    if not hasattr(parameter, "_hp_mapping"):
        return None
    shape, (offset, start, count) = tuple(parameter.shape), _span_in_master(parameter)
    if (flat := flats.get(parameter)) is None:
        mapping, offset = parameter._hp_mapping, 0
        if mapping is None:
            flat, mapped = parameter.new_empty(0, dtype=torch.float32), (0, 0, 0)
        else:
            flat, span = mapping.hp_fragment, mapping.lp_fragment_address
            mapped = mapping.hp_fragment_address.start, span.start, span.numel
        if mapped != _span_in_master(parameter):
            raise UnsupportedLeafError("with round_robin_gradients, pass the DeepSpeed engine and not only its module")
    return ParameterShard(names, flat, shape, flat.detach(), flat_cut(shape, offset, start, count))


def _span_in_master(parameter: Any) -> tuple[int, int, int]:
    """At stages 1 and 2: the offset in this rank's flat master, the first element there, and their count.

    This goes by where the parameter lies in its group's buffer. DeepSpeed's own mapping is wrong under round robin.
    """
    size = parameter.untyped_storage().nbytes() // parameter.itemsize // dist.get_world_size(parameter._dp_group)
    ours, theirs = dist.get_rank(parameter._dp_group) * size, parameter.storage_offset()
    start, stop = max(ours, theirs), min(ours + size, theirs + parameter.numel())
    return (start - ours, start - theirs, stop - start) if start < stop else (0, 0, 0)


def _stage_3_run(parameter: Any) -> tuple[int, int]:
    """The first of a stage 3 parameter's elements that this rank has, and how many, without the padding."""
    size = parameter.ds_tensor.ds_numel
    start = dist.get_rank(parameter.ds_process_group) * size
    return start, max(0, min(size, math.prod(parameter.ds_shape) - start))
