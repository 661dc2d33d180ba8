"""Runs a module's own load code on the saved names, values and versions, through torch's `load_state_dict`.

The load code gets each saved array as an `UnreadTensor`. A last pre-hook on each submodule then takes over the copy
from torch: it reads what is still unread straight into its parameter, and copies this rank's part of the rest.

A trial runs the same code with copies in the place of the module's attributes, and so changes nothing. It shows
whether the names and shapes will fit.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from treeckpt.errors import listed, refuse, shown
from treeckpt.live.arrays import as_array, home, is_composite
from treeckpt.live.dtensor import is_dtensor
from treeckpt.live.markers import Mark
from treeckpt.live.nodes.module import EXTRA_STATE, ModuleNode
from treeckpt.live.wrappers import unwrapped
from treeckpt.restoring.matching import Rules
from treeckpt.restoring.plan import Destination, Read
from treeckpt.restoring.trial import with_copied_attributes
from treeckpt.restoring.unread import ReadOnUse, UnreadTensor, UnreadValue, real_tensors
from treeckpt.tree.bits import dtype_name
from treeckpt.tree.equality import fingerprint
from treeckpt.tree.leaf import ArraySpec, LazyArray
from treeckpt.tree.notes import Notes
from treeckpt.tree.paths import join
from treeckpt.tree.plan import Problem

_OWN_VALUE = "own"
"""In place of a fingerprint, where load code gives a tensor a value that the module has already."""
Fill = Callable[[Sequence[Read]], Mapping[Destination, Any]]
"""Carries out reads, and returns the tensor that each destination has become."""


class SavedArray(NamedTuple):
    """A saved array, and the form in which load code sees it: whole, or as this rank's part of its parameter."""

    source: LazyArray
    destination: Destination
    mark: Mark | None


@dataclass(frozen=True, eq=False)
class LoadCode:
    """A module whose load code is to run on what was saved.

    Attributes:
        scopes: The start of the names of each submodule that gets saved values, such as `"layers.0."`.
        saved: The saved arrays in those submodules, by name.
        withheld: The names in the module's own state dict that load code does not get from the module.
        direct: The names in those submodules that are filled beforehand, as all names outside them are.
        kept: The names that stay as they are.
        versions: The `_metadata` that was saved.
        assumed: The module's own `_metadata`, where the source has none and counts as current.
        wrapper_hooks: Whether the load pre-hooks of wrappers run.
        is_lenient: Whether an override of `load_state_dict` is told that names may be missing or extra.
        excused: The missing and unexpected names that planning has dealt with.
    """

    node: ModuleNode
    path: str | None
    rules: Rules
    scopes: tuple[str, ...]
    saved: Mapping[str, SavedArray]
    withheld: frozenset[str]
    direct: frozenset[str]
    kept: frozenset[str]
    versions: Notes
    assumed: Notes
    wrapper_hooks: bool
    is_lenient: bool
    excused: frozenset[str] = frozenset()


@dataclass
class LoadOutcome:
    """What one run of the load code has shown. All names are counted from the module.

    Attributes:
        unchanged: For each tensor that gets a saved array as it is, the name under which that was saved.
        computed: For each tensor that gets something else, a fingerprint of that in a trial.
        asked_for_versions: Whether the code has looked at `_metadata` that was assumed.
    """

    unchanged: dict[str, str] = field(default_factory=dict)
    computed: dict[str, str] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    asked_for_versions: bool = False


def load_module(code: LoadCode, values: Mapping[str, Any], fill: Fill) -> list[str]:
    """Load the module, and return any warnings. Names and shapes that no trial has seen are judged here."""
    outcome = run_load_code(code, values, fill, is_trial=False)
    node, rules = code.node, code.rules
    node.refresh()
    faults = [f"{problem.kind} {shown(problem.path)}: {problem.detail}" for problem in outcome.problems]
    for name in outcome.missing:
        is_needed = name in node.children and not is_lazy(node.children[name])
        if is_needed and name not in code.excused and not rules.allow_missing(join(code.path, name)):
            faults.append(f"missing {shown(join(code.path, name))}")
    for name in outcome.unexpected:
        if name in node.children and name not in code.excused:
            faults.append(f"A state-dict hook makes {shown(name)}, and no load hook takes it back")
        elif name not in code.excused and not rules.allow_extra(join(code.path, name)):
            faults.append(f"extra {shown(join(code.path, name))}")
    for module, starts in node.submodules.items():
        for name, tensor in _own_tensors(module).items():
            is_wanted = starts[0].startswith(code.scopes) and starts[0] + name not in node.frozen
            if is_wanted and tensor.is_meta and not is_lazy(tensor):
                faults.append(f"{shown(join(code.path, starts[0] + name))} is still on the meta device")
    refuse("What the module's load code makes of the saved state does not fit it", faults)
    if outcome.asked_for_versions and (others := _otherwise_without_versions(code, values, fill)):
        return [
            "The source has no module versions, and was taken to be current because it fits as it is. Torch takes such "
            f"a file for the oldest version, and would give other values for {listed(others)}."
        ]
    return []


def _otherwise_without_versions(code: LoadCode, values: Mapping[str, Any], fill: Fill) -> list[str]:
    """The paths that would get other values if the load code were told of no version."""
    results = []
    for one in (code, replace(code, assumed={})):
        try:
            outcome = run_load_code(one, values, fill, is_trial=True)
        except Exception:
            return []
        results.append(outcome.unchanged | outcome.computed)
    current, oldest = results
    return [join(code.path, name) for name in oldest if oldest[name] != current.get(name, _OWN_VALUE)]


def run_load_code(code: LoadCode, values: Mapping[str, Any], fill: Fill, *, is_trial: bool) -> LoadOutcome:
    """`values` is the part of the new state that is in memory already, such as extra state."""
    run = _LoadRun(code, fill, is_trial)
    with unwrapped(code.node.value, load_pre_hooks=code.wrapper_hooks) as bare, contextlib.ExitStack() as undo:
        for module in code.node.submodules:
            if is_trial:
                undo.enter_context(with_copied_attributes(module, run.copies))
            undo.enter_context(_last_hook(module, "_load_state_dict_pre_hooks", partial(run.copy_into, module)))
            undo.enter_context(_last_hook(module, "_load_state_dict_post_hooks", partial(run.leave, bare)))
        if is_trial:
            undo.enter_context(torch.random.fork_rng(devices=[]))
        if any(is_dtensor(array.destination.like) for array in code.saved.values()):
            from torch.distributed.tensor.experimental import implicit_replication

            undo.enter_context(implicit_replication())  # Load code may compute with whole tensors and sharded ones.
        run.load(bare, values)
    return run.outcome


class _AssumedMetadata(dict[str, Any]):
    """The `_metadata` of one submodule, which notes whether load code has asked for a version."""

    outcome: LoadOutcome

    def get(self, key: str, default: Any = None) -> Any:
        if key != "assign_to_params_buffers":
            self.outcome.asked_for_versions = True
        return super().get(key, default)

    def __getitem__(self, key: str) -> Any:
        self.outcome.asked_for_versions = True
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self.outcome.asked_for_versions = True
        return super().__contains__(key)


class _LoadRun:
    def __init__(self, code: LoadCode, fill: Fill, is_trial: bool) -> None:
        self._code, self._node, self._fill, self._is_trial = code, code.node, fill, is_trial
        self.outcome = LoadOutcome()
        self._names: dict[str, str] = {}
        """The canonical name of each key that torch has looked for. An override may load a submodule by itself."""
        self._handled: set[str] = set()
        """The keys that were taken away from torch, which it then calls missing."""
        self._unread: weakref.WeakSet[UnreadValue] = weakref.WeakSet()
        self._just_read: list[weakref.ref[UnreadValue]] = []
        self._read_by: dict[int, list[weakref.ref[UnreadValue]]] = {}
        # A module's hash may change as it is loaded, as that of a torchmetrics metric does.
        self._starts = {id(module): starts for module, starts in self._node.submodules.items()}
        self.copies: dict[int, torch.Tensor] = {}
        """In a trial, the copy of each of the module's tensors, by the `id` of the original."""
        self._reports: dict[int, tuple[list[str], list[str]]] = {}
        self._split: dict[str, list[str]] = {}
        for name in self._node.split:
            start, dot, own = name.rpartition(".")
            self._split.setdefault(start + dot, []).append(own)

    def load(self, bare: nn.Module, values: Mapping[str, Any]) -> None:
        takes_strict = "strict" in inspect.signature(bare.load_state_dict).parameters
        lenient = {"strict": False} if takes_strict and self._code.is_lenient else {}
        # Code that cannot do without the values that stay gets them, and may write to them.
        own = self._node.children | self._node.frozen
        given = [own.get(name) for name in self._code.kept - self._code.withheld]
        kept = [(one, one.detach().clone()) for one in given if isinstance(one, torch.Tensor) and not self._is_trial]
        state = self._state(bare, values)
        with ReadOnUse(self.copies):
            bare.load_state_dict(state, **lenient)
        del state
        for tensor, before in kept:
            tensor.detach().copy_(before)
        for missing, unexpected in self._reports.values():
            self._note_keys(missing, unexpected)
        if not self._is_trial:
            for module in self._node.submodules:
                _make_real(vars(module))
            for value in list(self._unread):  # The code has kept these somewhere, and they may outlive the files.
                value.get()

    def _state(self, bare: nn.Module, values: Mapping[str, Any]) -> dict[str, Any]:
        code, own = self._code, bare.state_dict()
        state = collections.OrderedDict((name, value) for name, value in own.items() if name not in code.withheld)
        state.update((name, self._unread_tensor(name, array)) for name, array in code.saved.items())
        state.update(values)
        metadata = {name: one for name, one in getattr(own, "_metadata", {}).items() if not self._in_scope(name + ".")}
        for name, note in code.assumed.items():
            metadata[name] = _AssumedMetadata(copy.deepcopy(note))
            metadata[name].outcome = self.outcome
        state._metadata = collections.OrderedDict(metadata | copy.deepcopy(code.versions))  # type: ignore[attr-defined]
        return state

    def _unread_tensor(self, name: str, array: SavedArray) -> UnreadTensor:
        source, destination, mark = array

        def read() -> torch.Tensor:
            self._just_read.append(reference)
            tensor: torch.Tensor = self._fill([Read(source, destination, mark)])[destination]
            return tensor

        value = UnreadValue(read, name, type(destination.like) if is_dtensor(destination.like) else None)
        reference = weakref.ref(value)
        self._unread.add(value)
        return UnreadTensor(value, destination.like.shape, destination.dtype, destination.device)

    def _in_scope(self, name: str) -> bool:
        return name.startswith(self._code.scopes)

    def copy_into(self, module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """The last pre-hook. It fills the module's tensors, and leaves torch nothing to copy into them."""
        *_, missing, unexpected, _ = rest
        starts = self._starts[id(module)]
        start = prefix if prefix in starts else starts[0]
        self._read_by[id(module)], self._just_read = self._just_read, []
        if self._is_trial and prefix + EXTRA_STATE in state and type(module).set_extra_state is not _NO_EXTRA_STATE:
            self._take(state, prefix + EXTRA_STATE)
        if not self._in_scope(start):
            return
        # Torch passes over the names of a submodule that has been set to `None`, as a pipeline's stages do.
        absent = tuple(f"{prefix}{name}." for name, child in module._modules.items() if child is None)
        unexpected += [key for key in state if key.startswith(absent)]
        tensors = _own_tensors(module)
        reads: list[Read] = []
        settled: dict[str, Any] = {}
        for own in dict.fromkeys([*tensors, *self._split.get(start, ())]):
            key, name, tensor = prefix + own, start + own, tensors.get(own)
            self._names[key] = name
            if name in self._code.direct or name in self._node.hidden:
                continue
            if key not in state:
                if tensor is None:
                    missing.append(key)
                continue
            if name not in self._code.kept:
                planned = self._reads(name, tensor, state[key])
                if planned is None:
                    continue
                reads += planned
            settled[key] = tensor
        if reads:
            self._fill(reads)
        for key, tensor in settled.items():
            value = state[key]
            if tensor is None:
                self._take(state, key)
            elif is_lazy(tensor) or tensor.is_meta:
                state[key] = tensor
            elif type(value) is UnreadTensor and value.shape == tensor.shape:
                value.unread.skipped.add(id(tensor))
                value.unread.is_used = True
            else:
                state[key] = tensor.detach()

    def leave(self, bare: nn.Module, module: nn.Module, keys: Any) -> None:
        """The last post-hook. It frees what the module's code has read, and keeps the verdict on names from torch."""
        missing, unexpected = keys
        missing[:] = [key for key in missing if key not in self._handled] if self._handled else missing
        self._reports[id(missing)] = missing, unexpected
        if not self._is_trial and self._in_scope(self._starts[id(module)][0]):
            _make_real(vars(module))
        if module is bare:
            self._note_keys(missing, unexpected)
        else:
            read, self._just_read = [*self._read_by.pop(id(module), ()), *self._just_read], []
            for reference in read:
                if (value := reference()) is None:
                    continue
                if value.is_used or (value.name or "").startswith(tuple(self._starts[id(module)])):
                    value.tensor = None
                else:  # An override above has read it, and may have changed it for a later module.
                    self._just_read.append(reference)

    def _note_keys(self, missing: list[str], unexpected: list[str]) -> None:
        names = (self._names.get(key, key) for key in missing if key not in self._handled)
        self.outcome.missing += [name for name in names if self._in_scope(name) and name not in self._code.kept]
        self.outcome.unexpected += unexpected
        missing.clear()
        unexpected.clear()

    def _take(self, state: dict[str, Any], key: str) -> None:
        del state[key]
        self._handled.add(key)

    def _reads(self, name: str, tensor: Any, value: Any) -> list[Read] | None:
        """What fills one tensor. It is `None` where torch is to copy, as it must for a tensor subclass."""
        if not isinstance(value, torch.Tensor | UnreadTensor):
            return self._refuse("kind", name, f"the load code gives a {type(value).__name__}, template an array")
        is_split = name in self._node.split
        leaf = self._node.split[name] if is_split else tensor
        if is_lazy(value):
            return []
        if leaf.shape == () and value.shape == (1,):  # Torch takes these from its earliest releases.
            value = value[0]
        if tuple(value.shape) != tuple(leaf.shape):
            return self._refuse("shape", name, f"saved {tuple(value.shape)}, template {tuple(leaf.shape)}")
        is_unread = type(value) is UnreadTensor and value.unread.tensor is None
        if type(value) is UnreadTensor and value.unread.name is not None:
            self._check_dtype(name, value.dtype, leaf.dtype)
        if is_unread and value.unread.name is not None:
            saved = self._code.saved[value.unread.name]
            self.outcome.unchanged[name] = value.unread.name
            source, cut = saved.source, Mark.of(leaf)
            whole = tuple(leaf.shape) if cut is None else cut.shape
            if source.shape != whole:
                return self._refuse("shape", name, f"saved {source.shape}, template {whole}")
        elif self._is_trial:
            self.outcome.computed[name] = _OWN_VALUE if is_unread else _fingerprint(real_tensors(value))
            return []
        else:
            self.outcome.computed[name], value = "", real_tensors(value)
            if is_composite(value) or is_composite(leaf) or type(leaf) is UnreadTensor or value.is_meta:
                return None
            if is_dtensor(value):
                value = (
                    value.redistribute(leaf.device_mesh, leaf.placements) if is_dtensor(leaf) else value.full_tensor()
                )
            source, cut = as_array(value.detach()), None
        if self._is_trial:
            return []
        if type(leaf) is UnreadTensor or is_composite(leaf):
            return None
        holders = [leaf, *filter(None, [self._node.masters.get(name)])]
        devices = [home(as_array(one), self._node.device_for(one, self._code.rules.device)) for one in holders]
        return [
            Read(source, Destination(one, one.dtype, on, (one,)), cut) for one, on in zip(holders, devices, strict=True)
        ]

    def _check_dtype(self, name: str, saved: torch.dtype, wanted: torch.dtype) -> None:
        node = self._node
        stored_as = (getattr(node.children.get(name), "dtype", None), getattr(node.masters.get(name), "dtype", None))
        if saved not in (wanted, node.dtypes.get(name), *stored_as) and not self._code.rules.cast(self._path(name)):
            self._refuse("dtype", name, f"saved {dtype_name(saved)}, template {dtype_name(wanted)}")

    def _refuse(self, kind: str, name: str, detail: str) -> list[Read]:
        self.outcome.problems.append(Problem(kind, self._path(name), detail))
        return []

    def _path(self, name: str) -> str:
        return join(self._code.path, name)


_NO_EXTRA_STATE = nn.Module.set_extra_state


def _own_tensors(module: nn.Module) -> dict[str, Any]:
    """The parameters and persistent buffers that a module has at this moment, without those of its submodules."""
    buffers = [item for item in module._buffers.items() if item[0] not in module._non_persistent_buffers_set]
    return {name: tensor for name, tensor in [*module._parameters.items(), *buffers] if tensor is not None}


def _fingerprint(tensor: torch.Tensor) -> str:
    if is_composite(tensor) or tensor.is_meta:
        return ""
    return fingerprint(as_array(tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()))  # type: ignore[attr-defined]


def _make_real(table: dict[Any, Any] | list[Any], depth: int = 2) -> None:
    """Put real tensors in the place of the unread ones that load code has made attributes of its module."""
    for key, value in list(table.items() if isinstance(table, dict) else enumerate(table)):
        if type(value) is UnreadTensor:
            tensor = value.unread.get()
            with torch._C.DisableTorchFunction():
                requires_grad = value.requires_grad
            table[key] = nn.Parameter(tensor, requires_grad) if "_is_param" in vars(value) else tensor
        elif type(value) is tuple and any(type(item) is UnreadTensor for item in value):
            table[key] = real_tensors(value)
        elif depth and isinstance(value, dict | list):
            _make_real(value, depth - 1)


@contextlib.contextmanager
def _last_hook(module: nn.Module, table: str, hook: Callable[..., None]) -> Iterator[None]:
    """Torch goes through a copy of the table meanwhile, since a hook may remove itself from the original."""
    hooks = vars(module)[table]
    before = set(hooks)
    extended = vars(module)[table] = collections.OrderedDict({**hooks, hook: hook})
    try:
        yield
    finally:
        hooks.update((key, one) for key, one in extended.items() if key not in before and one is not hook)
        vars(module)[table] = hooks


def whole_destination(saved: LazyArray, device: torch.device | None) -> Destination:
    """A new tensor for all of a saved array."""
    spec = ArraySpec(saved.shape, saved.dtype)
    return Destination(spec, saved.dtype, home(spec, device))
