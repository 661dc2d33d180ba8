"""Plans the restore of one module, so that it gets what `load_state_dict` would give it.

Most tensors are matched by name and read straight into place. A submodule with load code of its own, such as a hook
that renames old keys, is a scope: that code gets all that was saved below it, and names and shapes are judged by what
it makes of them. Where the saved names and shapes do not fit as they are, a trial of the code shows that beforehand.
"""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from treeckpt.errors import CheckpointError, MismatchError, listed, shown
from treeckpt.live.arrays import detached, home, lazy_array
from treeckpt.live.dtensor import is_dtensor
from treeckpt.live.hooks import overrides
from treeckpt.live.markers import Mark
from treeckpt.live.nodes import live_value
from treeckpt.live.nodes.composite import CompositeNode, names_builtin
from treeckpt.live.nodes.module import EXTRA_STATE, ModuleNode
from treeckpt.options import Options
from treeckpt.restoring.arrays import UNFILLED, ArrayPlanner, TemplateArray
from treeckpt.restoring.execute import fill_destinations
from treeckpt.restoring.load_code import LoadCode, LoadOutcome, SavedArray, run_load_code, whole_destination
from treeckpt.restoring.matching import ABSENT, Matching
from treeckpt.restoring.plan import Destination
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.notes import WRAPPER_HOOKS, Notes, field_by_path, module_metadata
from treeckpt.tree.parts import saved_label
from treeckpt.tree.paths import LABEL, Route, bare, is_empty, is_under, join, path_of

AdoptAt = Callable[[str | None, Any], Any]


def module_load(
    node: ModuleNode, path: str | None, matching: Matching, arrays: ArrayPlanner, adopt_at: AdoptAt
) -> tuple[ModuleNode | LoadCode, dict[str, Any]]:
    """Plan the module's arrays. The result is what is to be loaded afterwards, and the state that it gets."""
    return _ModulePlanner(node, path, matching, arrays, adopt_at).plan()


def with_saved_versions(state: dict[str, Any], path: str | None, notes: Notes) -> dict[str, Any]:
    """A copy of a module's state dict in a template, whose `_metadata` has the versions that were saved."""
    saved = {bare(join(name or None, "x")): note for name, note in module_metadata(notes).items()}
    result: Any = copy.copy(state)
    result._metadata = collections.OrderedDict(
        (name, copy.deepcopy(saved.get(bare(join(path, join(name or None, "x"))), own)))
        for name, own in result._metadata.items()
    )
    return result  # type: ignore[no-any-return]


class _ModulePlanner:
    def __init__(
        self, node: ModuleNode, path: str | None, matching: Matching, arrays: ArrayPlanner, adopt_at: AdoptAt
    ) -> None:
        self._node, self._path, self._matching, self._arrays, self._adopt_at = node, path, matching, arrays, adopt_at
        self._handed: dict[str, Any] = {}
        """The part of the new state that is read before the module is loaded."""

    def plan(self) -> tuple[ModuleNode | LoadCode, dict[str, Any]]:
        node, scopes = self._node, self._scopes()
        passed = [name for name in node.children if name.startswith(scopes) and not self._is_direct(name)]
        skipped = set(passed)
        for name in node.children:
            if name not in skipped:
                self._fill_directly(name)
        for name in node.derived:
            self._matching.find(join(self._path, name))
        reached = {id(live_value(node.children[name])) for name in node.owned} | set(map(id, node.frozen.values()))
        unreached = [s.names[0] for s in node.shards if s.holder.is_meta and id(s.holder) not in reached]
        if outside := [name for name in unreached if not name.startswith(scopes)]:
            advice = "is on the meta device, where treeckpt cannot replace it: call to_empty first"
            self._matching.report("meta", join(self._path, outside[0]), advice)
        if not scopes and self._runs_wrapper_hooks:
            return node, self._handed
        return self._plan_load_code(scopes, passed, unreached), self._handed

    def _scopes(self) -> tuple[str, ...]:
        """How the names start in each outermost submodule whose load code may change what it gets."""
        code = self._node.load_code if self._runs_wrapper_hooks else self._node.load_code_without_wrappers()
        scopes: list[str] = []
        for start in sorted(code):
            if scopes and start.startswith(scopes[-1]):
                continue
            if code[start] == "names" and not any(name.startswith(start) for name in self._misfits):
                continue
            scopes.append(start)
        return tuple(scopes)

    @cached_property
    def _runs_wrapper_hooks(self) -> bool:
        """The load pre-hooks of a wrapper undo its state-dict hooks, so they run only where those did."""
        if not self._node.wrapper_load_hooks:
            return True
        ran = field_by_path(self._matching.source.notes, WRAPPER_HOOKS)
        here = bare(join(self._path, "x"))[:-2]
        if not any(not ran[path] and (is_under(here, path or None) or is_under(path, here or None)) for path in ran):
            return True
        self._matching.warnings.append(
            f"{self._matching.source.name} was saved without running the state-dict hooks of wrappers, so the load "
            f"pre-hooks of {listed(self._node.wrapper_load_hooks)} at {shown(self._path or '')} did not run either."
        )
        return False

    def _is_direct(self, name: str) -> bool:
        """Whether a tensor in a scope is filled in place all the same: load code cannot be given its saved form."""
        node = self._node
        is_subclass = name in node.owned and isinstance(node.children[name], CompositeNode)
        return is_subclass or name in node.saved_without_hooks

    def _fill_directly(self, name: str, *, deferred: bool = False, saved: Any = None) -> None:
        """With `deferred`, the array is only checked against `saved`, and the run of the load code fills it."""
        node, matching, arrays = self._node, self._matching, self._arrays
        child, below = node.children[name], join(self._path, name)
        value = live_value(child)
        array = child if isinstance(child, CompositeNode) else value
        if name in node.owned:
            saved, master = matching.find(below, typed=True) if saved is None else saved, node.masters.get(name)
            if saved is ABSENT and is_lazy(value):
                return  # The layer had not run when it was saved, and has not run here.
            stored_as = node.dtypes.get(name) if master is None else master.dtype
            planned = arrays.add(below, saved, array, in_place=True, stored_as=stored_as, deferred=deferred)
            if node.on_cpu and isinstance(planned, TemplateArray):
                planned.device = node.device_for(value, None)
            if master is not None:  # Else the next step would bring the old weights back.
                arrays.add(below, saved, master, in_place=True, stored_as=value.dtype, deferred=deferred)
        elif isinstance(value, torch.Tensor) and not name.endswith(EXTRA_STATE) and name not in node.elastic:
            self._handed[name] = arrays.add(below, matching.find(below, typed=True), array, in_place=False)
        elif (state := self._adopt_at(below, child)) is not ABSENT:
            self._handed[name] = state

    @cached_property
    def _saved_paths(self) -> dict[str, str]:
        """The source's path of each value that was saved below the module, by the name that load code sees."""
        node, matching = self._node, self._matching
        found = {name: matching.locate(join(self._path, name), typed=True) for name in [*node.children, *node.derived]}
        paths = {name: path for name, path in found.items() if path is not None}
        known = set(paths.values())
        if len(paths) < len(found):  # Any one name of a tie stands for the others.
            tied = {id(node.children[name]): path for name, path in paths.items() if name in node.owned}
            paths = {
                name: tied[id(node.children[name])] for name in node.owned if id(node.children[name]) in tied
            } | paths
        for path, entry in matching.entries.items():
            if path in known or is_empty(entry.value) or self._name_of(path) is None:
                continue
            if not any(path[:end] in known for end, letter in enumerate(path) if letter == "."):
                start = _start_of_value(entry.route, matching, self._path)
                if name := self._name_of(start):
                    paths.setdefault(name, start)
        return {name: path for name, path in paths.items() if name not in node.derived and name not in node.frozen}

    def _name_of(self, path: str) -> str | None:
        """A path of the source as a name in the module. Wrappers' segments go, unless a real submodule has one."""
        start = self._path
        if self._has_bare_names and not any(is_under(path, module) for module in self._matching.source.modules):
            path, start = bare(path), bare(join(start, "x"))[:-2] or None
        if start is None:
            return path
        return path[len(start) + 1 :] if is_under(path, start) else None

    @cached_property
    def _has_bare_names(self) -> bool:
        return all(bare(start + "x") == start + "x" for starts in self._node.submodules.values() for start in starts)

    @cached_property
    def _misfits(self) -> dict[str, str]:
        """How each name fails to fit as it is: as `"missing"`, `"extra"`, `"shape"` or `"dtype"`."""
        node, paths = self._node, self._saved_paths
        misfits = {name: "extra" for name in paths if name not in node.children}
        for name, child in node.children.items():
            if name not in paths:
                if not is_lazy(child):
                    misfits[name] = "missing"
            elif self._is_array(name) and name not in node.elastic and not is_lazy(child):
                saved, form = self._matching.peek(paths[name]), lazy_array(child, join(self._path, name))
                stored_as = (form.dtype, node.dtypes.get(name), getattr(node.masters.get(name), "dtype", None))
                if not isinstance(saved, LazyArray) or saved.shape != form.shape:
                    misfits[name] = "shape"
                elif saved.dtype not in stored_as and not self._matching.rules.cast(join(self._path, name)):
                    misfits[name] = "dtype"
        return misfits

    def _is_array(self, name: str) -> bool:
        child = self._node.children[name]
        is_tensor = isinstance(child, torch.Tensor) and not name.endswith(EXTRA_STATE)
        return is_tensor or name in self._node.split

    def _plan_load_code(self, scopes: tuple[str, ...], passed: list[str], unreached: list[str]) -> LoadCode:
        node, matching = self._node, self._matching
        direct = frozenset(name for name in node.children if name.startswith(scopes)) - set(passed)
        paths = {
            name: path for name, path in self._saved_paths.items() if name.startswith(scopes) and name not in direct
        }
        frozen = frozenset(name for name in node.frozen if name.startswith(scopes))
        kept = frozen | {name for name in [*passed, *paths] if self._stays(name)}
        values = {name: matching.take(path) for name, path in paths.items()}
        saved = {
            name: self._saved_array(name, value)
            for name, value in values.items()
            if name not in kept and isinstance(value, LazyArray) and not name.endswith(EXTRA_STATE)
        }
        others = {name: value for name, value in values.items() if name not in kept and name not in saved}
        misfits = {name: kind for name, kind in self._misfits.items() if name not in direct and not self._stays(name)}
        versions = self._saved_versions(scopes)
        is_current = self._counts_as_current(misfits, scopes)
        own = module_metadata(node.metadata) if is_current else {}
        assumed = {name: note for name, note in own.items() if (name + ".").startswith(scopes) and name not in versions}
        code = LoadCode(
            node=node,
            path=self._path,
            rules=matching.rules,
            scopes=scopes,
            saved=saved,
            withheld=frozen.union(passed),
            direct=direct,
            kept=kept,
            versions=versions,
            assumed=assumed,
            wrapper_hooks=self._runs_wrapper_hooks,
            is_lenient=bool(kept) or self._may_be_lenient(misfits),
        )
        misfits = {name: kind for name, kind in misfits.items() if name.startswith(scopes)}
        outcome = LoadOutcome(unchanged={name: name for name in passed if name in saved})
        if misfits or kept or any(name.startswith(scopes) for name in unreached):
            code, outcome = self._tried(code, others, misfits)
        self._judge(code, outcome, passed, misfits, unreached)
        for name in outcome.unexpected:
            if name in paths:
                matching.release(paths[name])
            elif name.startswith(scopes):
                path = join(self._path, name)
                matching.report("extra", path, "", allowed=matching.rules.allow_extra(path))
        for name in others:
            state = self._adopt_at(join(self._path, name), node.children.get(name))
            if state is not ABSENT:
                self._handed[name] = state
            if name in outcome.unexpected:
                matching.release(paths[name])
        for name, (source, destination, mark) in saved.items():
            if source.storages() or source.is_abstract():  # Live values may be overwritten before the code runs.
                self._handed[name] = self._arrays.read(paths[name], destination, source, mark)
        return replace(code, excused=frozenset([*outcome.missing, *outcome.unexpected]))

    def _may_be_lenient(self, misfits: Mapping[str, str]) -> bool:
        """Missing names must be allowed. Extra ones may be another stage's, which only all ranks together can tell."""
        missing = [join(self._path, name) for name, kind in misfits.items() if kind == "missing"]
        return bool(misfits) and all(map(self._matching.rules.allow_missing, missing))

    def _needs_memory_first(self, name: str) -> bool:
        """An override may copy into a tensor by itself, which does nothing while that is on the meta device."""
        child = self._node.children[name]
        return isinstance(child, torch.Tensor) and child.is_meta and name.startswith(self._overriding)

    @cached_property
    def _overriding(self) -> tuple[str, ...]:
        return tuple(
            start
            for module, starts in self._node.submodules.items()
            for start in starts
            if self._node.load_code.get(start) == "values"
            and (overrides(module, "_load_from_state_dict") or overrides(module, "load_state_dict"))
        )

    def _stays(self, name: str) -> bool:
        path = join(self._path, name)
        return self._matching.keeps(path) or self._matching.is_refused(path)

    def _saved_array(self, name: str, source: LazyArray) -> SavedArray:
        """Load code sees a saved array as the module's own state dict would have it, if that has one of its shape."""
        child, device = self._node.children.get(name), self._matching.rules.device
        if isinstance(child, torch.Tensor) and not is_lazy(child):
            form, mark = lazy_array(child, join(self._path, name)), Mark.of(child)
            device = home(form, self._node.device_for(child, device))
            if form.shape == source.shape and (mark is not None or is_dtensor(child)):
                like = child.detach() if mark is not None else detached(child)
                return SavedArray(source, Destination(like, source.dtype, device), mark)
        return SavedArray(source, whole_destination(source, device), None)

    def _saved_versions(self, scopes: tuple[str, ...]) -> dict[str, dict[str, Any]]:
        """A wrapper and its module have one name here. The module's entry comes later, and so counts."""
        versions = {}
        for path, note in module_metadata(self._matching.source.notes).items():
            name = self._name_of(join(path or None, "x"))
            if name is not None and name.startswith(scopes):
                versions[name[:-2]] = note
        return versions

    def _counts_as_current(self, misfits: Mapping[str, str], scopes: tuple[str, ...]) -> bool:
        """Whether a source without versions fits as it is. Missing names beside extra ones suggest older names."""
        rules = self._matching.rules
        allowed = {"missing": rules.allow_missing, "extra": rules.allow_extra}
        for name, kind in misfits.items():
            is_elsewhere = kind == "extra" and self._belongs_to_no_submodule(name)
            if not is_elsewhere and not (kind in allowed and allowed[kind](join(self._path, name))):
                return False
        in_scopes = ({kind for name, kind in misfits.items() if name.startswith(scope)} for scope in scopes)
        return not any({"missing", "extra"} <= kinds for kinds in in_scopes)

    def _belongs_to_no_submodule(self, name: str) -> bool:
        """Such a name is not an older one of this module's, if nothing is missing. It may be another stage's."""
        start, dot, _ = name.rpartition(".")
        return start + dot not in self._starts

    @cached_property
    def _starts(self) -> set[str]:
        return {start for starts in self._node.submodules.values() for start in starts}

    def _tried(
        self, code: LoadCode, others: Mapping[str, Any], misfits: Mapping[str, str]
    ) -> tuple[LoadCode, LoadOutcome]:
        """Try the load code. If it cannot do without the names that stay as they are, it gets the module's own."""
        matching = self._matching
        known = frozenset(others.keys() & self._node.children.keys())  # The module's own values do for these.
        values = {name: _read_whole(value) for name, value in others.items() if name not in known}
        lacking = {name for name, kind in misfits.items() if kind == "missing"}
        staying = code.kept | {name for name in lacking if matching.rules.allow_missing(join(self._path, name))}
        attempts = [code, replace(code, withheld=code.withheld - staying, kept=staying)] if staying else [code]
        failure: Exception | None = None
        for attempt in attempts:
            try:
                trial = replace(attempt, withheld=attempt.withheld - known)
                return attempt, run_load_code(trial, values, _fill_for_trial, is_trial=True)
            except CheckpointError as error:
                if not isinstance(error, MismatchError):
                    raise
                failure = error
            except Exception as error:
                failure = error
        matching.report("code", self._path, f"its load code fails on what was saved: {failure!r:.300}")
        extra = [name for name, kind in misfits.items() if kind == "extra"]
        unchanged = {name: name for name in code.saved if name in self._node.children}
        return code, LoadOutcome(unchanged=unchanged, missing=sorted(lacking), unexpected=extra)

    def _judge(
        self,
        code: LoadCode,
        outcome: LoadOutcome,
        passed: Iterable[str],
        misfits: Mapping[str, str],
        unreached: Iterable[str],
    ) -> None:
        """Report what does not fit after the load code. The checks of ties and shards are those of any array."""
        node, matching, missing = self._node, self._matching, set(outcome.missing)
        matching.problems += outcome.problems
        refused = {problem.path for problem in outcome.problems}
        computed = {id(node.children.get(name)) for name in outcome.computed}
        # A name that a state-dict hook makes is missing if what it stands for gets no value.
        is_short = any(name not in node.children and name not in node.hidden for name in missing)
        for name in passed:
            path, child = join(self._path, name), node.children[name]
            is_absent = name in missing or (misfits.get(name) == "missing" and is_short and name not in self._tensors)
            if name in node.owned and name in outcome.unchanged and path not in refused:
                source = code.saved[outcome.unchanged[name]].source
                if is_lazy(child) or source.shape == lazy_array(child, path).shape:
                    self._fill_directly(name, deferred=not self._needs_memory_first(name), saved=source)
            elif name in node.owned and (is_absent or name in code.kept) and id(child) not in computed:
                self._fill_directly(name, deferred=True, saved=ABSENT)
            elif is_absent and name not in node.owned:
                matching.report_missing(path)
        for name in unreached:
            if name in missing or name in code.kept:
                matching.report("meta", join(self._path, name), UNFILLED)

    @cached_property
    def _tensors(self) -> set[str]:
        """The names of the module's parameters and buffers."""
        return self._node.buffers | {name for names in self._node.parameters.values() for name in names}


def _start_of_value(route: Route, matching: Matching, module: str | None) -> str:
    """The path of the state dict's value that holds a leaf: extra state, a sequence or a tensor of parts, if any."""
    for depth in range(1, len(route)):
        path = path_of(route[:depth])
        if len(path) > len(module or ""):
            is_sequence = route[depth][0] in (list, tuple)
            if is_sequence or path.endswith(EXTRA_STATE) or join(path, LABEL) in matching.entries:
                return path
    return path_of(route)


def _read_whole(saved: Any) -> Any:
    """A saved value with real tensors, for a trial."""
    if isinstance(saved, LazyArray):
        return saved.read()
    if isinstance(saved, list | tuple):
        return type(saved)(map(_read_whole, saved))
    if not isinstance(saved, dict):
        return saved
    parts = {key: _read_whole(part) for key, part in saved.items()}
    return CompositeNode(value=None, children=parts).rebuild(parts) if names_builtin(saved_label(saved)) else parts


def _fill_for_trial(reads: Any) -> Mapping[Destination, Any]:
    return fill_destinations(reads, Options(progress=False), lambda: None, None, is_local=False)
