"""The node of a module: its state under canonical names."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from treeckpt.errors import MismatchError, listed
from treeckpt.layout.box import Box
from treeckpt.live.adapters.base import Adapter
from treeckpt.live.arrays import PLAIN_TYPES, as_array, is_builtin
from treeckpt.live.hooks import has_save_code, hooks_of, load_code_of
from treeckpt.live.markers import renew_marks
from treeckpt.live.nodes import Node
from treeckpt.live.shards import Parameters, ParameterShard, leaves_by_name, named_tensors, names_by_tensor
from treeckpt.live.wrappers import require_no_hidden_state, unwrapped
from treeckpt.tree.equality import checksum
from treeckpt.tree.memory import view_key
from treeckpt.tree.notes import CHECKSUM, WRAPPER_HOOKS, Notes, merged, notes_at, own_notes

EXTRA_STATE = "_extra_state"


@dataclass(frozen=True, eq=False, kw_only=True)
class ModuleNode(Node):
    """A module, with its wrappers out of the way.

    Its children are its state dict. That has the parameter or buffer itself wherever the value is just an alias of
    one, and a `Sharded` for each parameter that lies in a flat one.

    Attributes:
        owned: The names of the children that are the module's own memory.
        elastic: The buffers whose shapes the checkpoint decides.
        buffers: The names of its buffers.
        derived: The names that are saved, and that a restore does not need.
        dtypes: The dtype to store, for buffers that mixed precision has lowered.
        parameters: Its parameters, with their names.
        shards: This rank's share of each parameter.
        masters: By name, the copies of parameters that a framework trains. The capture fills this in.
        submodules: Itself and all below it, each with what its names start with.
        metadata: The `_metadata` of its state dict.
        split: By name, this rank's part of each parameter that a framework has flattened or split.
        on_cpu: The `id` of each parameter that a framework keeps on the CPU.
        hidden: The names in its state dict that are a framework's own.
        saved_without_hooks: The split parameters that its state-dict code never sees whole, so nor may its load code.
        load_code: In a template, what `load_code_of` gives for each submodule that has any, by how its names start.
        wrapper_load_hooks: The classes of the wrappers that have load pre-hooks.
        ran_wrapper_hooks: Whether a state-dict hook of a wrapper has made its children.
        part: What stands for it in the tree, if that is the result of `trainable`.
        frozen: The items of its state dict that such a part leaves out. They are not among its children.
    """

    owned: set[str]
    elastic: set[str]
    buffers: set[str]
    derived: list[str]
    dtypes: dict[str, torch.dtype]
    parameters: Parameters
    shards: list[ParameterShard]
    masters: dict[str, Any] = field(default_factory=dict)
    submodules: dict[nn.Module, list[str]]
    metadata: Notes
    split: dict[str, Any]
    on_cpu: set[int]
    hidden: set[str]
    saved_without_hooks: set[str]
    load_code: dict[str, str]
    wrapper_load_hooks: list[str]
    ran_wrapper_hooks: bool
    part: Any = None
    frozen: dict[str, Any] = field(default_factory=dict)

    def device_for(self, tensor: Any, device: torch.device | None) -> torch.device | None:
        """Where one of its tensors goes if it is on the meta device, given the `device` argument of the restore."""
        return torch.device("cpu") if id(tensor) in self.on_cpu else device

    def notes(self) -> Notes:
        checksums = {name: {CHECKSUM: found} for name, found in self.unsaved_checksums() if found}
        hooks = {"": {WRAPPER_HOOKS: True}} if self.ran_wrapper_hooks else {}
        return notes_at(self.path, merged([self.metadata, checksums, hooks]))

    def load_code_without_wrappers(self) -> dict[str, str]:
        """What `load_code` is if the load pre-hooks of wrappers do not run."""
        with unwrapped(self.value, load_pre_hooks=False):
            return _load_code(self.submodules)

    def unsaved_checksums(self) -> Iterator[tuple[str, str | None]]:
        """Each dense non-persistent buffer with its checksum, or with `None` if it is on the meta device."""
        for module, starts in self.submodules.items():
            for name in sorted(getattr(module, "_non_persistent_buffers_set", ())):
                buffer = getattr(module, name, None)
                if type(buffer) is torch.Tensor and buffer.layout == torch.strided and not buffer.is_quantized:
                    found = None if buffer.is_meta else checksum(as_array(buffer), Box.whole(buffer.shape))
                    yield starts[0] + name, found

    def release_meta_parameters(self) -> None:
        """Torch swaps the contents of a meta tensor only if nothing else refers to it."""
        if not any(parameter.is_meta for parameter in self.parameters):
            return
        for module in self.submodules:
            if isinstance(module, nn.RNNBase):
                module._flat_weight_refs = []
            for name, value in vars(module).items():
                if isinstance(value, torch.Tensor) and value.is_meta and not value.is_leaf:
                    vars(module)[name] = value.detach()

    def load(self, values: Mapping[str, Any]) -> Any:
        """Hand over the values that could not be filled in place, and let the module's load hooks run."""
        with unwrapped(self.value) as bare:
            # The rest alias the module's memory, which torch does not copy. Left out, some modules zero them.
            state = bare.state_dict()
            state.update(values)
            for name in self.frozen:
                if not name.startswith(tuple(self.load_code)):
                    state.pop(name, None)
            lenient = {"strict": False} if "strict" in inspect.signature(bare.load_state_dict).parameters else {}
            report = bare.load_state_dict(state, **lenient)
        if ignored := values.keys() & getattr(report, "unexpected_keys", ()):
            raise MismatchError(f"A state-dict hook makes {listed(sorted(ignored))}, and no load hook takes it back.")
        self.refresh()
        return self.value

    def refresh(self) -> None:
        """Set up again what `release_meta_parameters` has dropped."""
        for module in self.submodules:
            if isinstance(module, nn.RNNBase) and not module._flat_weight_refs:
                module._init_flat_weights()


def module_node(module: nn.Module, adapters: Sequence[Adapter], *, is_template: bool) -> ModuleNode:
    wrappers: list[nn.Module] = []
    with unwrapped(module, found=wrappers) as bare:
        # This comes first, because a state-dict hook may put sharded parameters back in the place of gathered ones.
        state = bare.state_dict()
        prefixes: dict[nn.Module, list[str]] = {}
        for name, submodule in bare.named_modules(remove_duplicate=False):
            prefixes.setdefault(submodule, []).append(f"{name}." if name else "")
            renew_marks(submodule)
        parameters = dict(named_tensors(prefixes, "_parameters"))
        buffers = dict(named_tensors(prefixes, "_buffers"))
        load_code = _load_code(prefixes) if is_template else {}
        saving = tuple(
            start for one, starts in prefixes.items() if load_code and has_save_code(one) for start in starts
        )
    for wrapper in wrappers:
        require_no_hidden_state(wrapper)
    parts = [adapter.module_parts(module, prefixes) for adapter in adapters]
    for part in parts:
        for name in part.hidden:
            del parameters[name]
            state.pop(name, None)
    split = [shard for part in parts for shard in part.shards]
    cut = leaves_by_name(split)
    whole = names_by_tensor((name, parameter) for name, parameter in parameters.items() if name not in cut)
    own = _aliased(state, parameters | buffers, cut) | cut
    children = state | own
    if not is_template:  # A lazy layer that has never run has no values yet.
        children = {name: value for name, value in children.items() if not is_lazy(value)}

    # Torch's quantization observers give their buffers the saved shapes as they load.
    observers = {m: starts for m, starts in prefixes.items() if type(m).__module__.startswith("torch.ao.quantization")}
    elastic = {name for name, buffer in named_tensors(observers, "_buffers") if not buffer.is_meta}
    owned = own.keys() - elastic
    dtypes = {name: dtype for part in parts for name, dtype in part.dtypes.items() if name in owned}
    derived = {name: value for part in parts for name, value in part.derived.items()}
    if not is_template:
        children |= {name: children[name].to(dtype) for name, dtype in dtypes.items()} | derived
    return ModuleNode(
        value=module,
        children=children,
        owned=owned,
        elastic=elastic,
        buffers=buffers.keys() & children.keys(),
        derived=list(derived),
        dtypes=dtypes,
        parameters=names_by_tensor(parameters.items()),
        shards=[*split, *(ParameterShard.of(names, parameter) for parameter, names in whole.items())],
        submodules=prefixes,
        metadata=own_notes(state),
        split=cut,
        on_cpu={id(parameter) for part in parts for parameter in part.on_cpu},
        hidden={name for part in parts for name in part.hidden},
        saved_without_hooks={name for name in cut if name.startswith(saving)},
        load_code=load_code,
        wrapper_load_hooks=[type(one).__name__ for one in wrappers if hooks_of(one, "_load_state_dict_pre_hooks")],
        ran_wrapper_hooks=any(hooks_of(one, "_state_dict_hooks") for one in wrappers),
    )


def _load_code(submodules: Mapping[nn.Module, list[str]]) -> dict[str, str]:
    kinds = [(load_code_of(module, is_root=starts == [""]), starts) for module, starts in submodules.items()]
    return {start: kind for kind, starts in kinds if kind for start in starts}


def _aliased(state: Mapping[str, Any], tensors: Mapping[str, torch.Tensor], cut: Mapping[str, Any]) -> dict[str, Any]:
    """The module's own tensor for each value of its state dict that is an alias of one."""
    aliased = {name: tensors[name] for name in state if name in tensors and _is_alias(state[name], tensors[name])}
    if others := [name for name in state if name not in aliased and name not in cut]:
        # A state-dict hook may have renamed them.
        views = {_view(tensor): tensor for tensor in tensors.values()}
        views.pop(None, None)
        aliased |= {name: views[_view(state[name])] for name in others if _view(state[name]) in views}
    return aliased


def _is_alias(value: Any, tensor: Any) -> bool:
    if value is tensor:
        return True
    if not isinstance(value, torch.Tensor):
        return False
    if value.layout == torch.jagged:  # It must be filled in place, since `load_state_dict` would refuse a new one.
        return type(tensor) is type(value) and _is_alias(value._values, tensor._values)
    if is_builtin(value):
        return False
    if type(value) in PLAIN_TYPES:
        return _view(value) == _view(tensor)
    if type(value) is not type(tensor) or not hasattr(value, "__tensor_flatten__"):
        return False
    inner = ((getattr(value, name), getattr(tensor, name, None)) for name in value.__tensor_flatten__()[0])
    return all(_is_alias(ours, theirs) for ours, theirs in inner if isinstance(ours, torch.Tensor))


def _view(value: Any) -> Hashable:
    dense = isinstance(value, torch.Tensor) and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    lazy = is_lazy(value)
    return view_key(value) if dense and not lazy and value.layout == torch.strided and not value.is_nested else None
