"""Looks a template's paths up in a source, and keeps the account of what has been used and what does not fit."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any, Final

import torch

from treeckpt.errors import SettingError, shown
from treeckpt.restoring.hints import LeafForm
from treeckpt.restoring.plan import Comparison
from treeckpt.restoring.source import Source
from treeckpt.tree.equality import fingerprint, known_equal
from treeckpt.tree.leaf import LazyArray, described
from treeckpt.tree.parts import saved_label
from treeckpt.tree.paths import (
    Entry,
    bare,
    build,
    by_bare_name,
    by_path,
    glob_matcher,
    is_empty,
    is_long_list,
    is_under,
    items_of,
    split_route,
)
from treeckpt.tree.plan import Problem

Globs = bool | str | Iterable[str]
ABSENT: Final[Any] = object()
"""What a source has at a path that it lacks."""


class Rules:
    """The arguments of `restore` that bear on matching. Each set of globs becomes a test for paths."""

    def __init__(
        self, keep: Globs, allow_missing: Globs, allow_extra: Globs, cast: Globs, device: Any, inplace: bool
    ) -> None:
        given = {"keep": keep, "allow_missing": allow_missing, "allow_extra": allow_extra, "cast": cast}
        for name, globs in given.items():
            if not isinstance(globs, bool | Iterable):
                raise SettingError(f"{name} takes True, False or a list of globs, not {globs!r}.")
        if isinstance(keep, str):
            keep = [keep]
        self.kept_globs = [] if isinstance(keep, bool) else list(keep)
        self.keep = glob_matcher(keep if isinstance(keep, bool) else self.kept_globs)
        self.allow_missing, self.allow_extra = glob_matcher(allow_missing), glob_matcher(allow_extra)
        self.cast = glob_matcher(cast)
        self.device = None if device is None else torch.device(device)
        self.inplace = inplace


class Matching:
    """One attempt to match a template with a source.

    A path that is not there as it is may be found with wrapper segments removed on either side, unless both sides
    are modules, whose names hold none, or the path is in `exact`.
    """

    def __init__(self, source: Source, rules: Rules, exact: Collection[str]) -> None:
        self.source, self.entries, self.rules, self._exact = source, source.entries, rules, exact
        self.claimed: set[str] = set()
        self.problems: list[Problem] = []
        self.warnings: list[str] = []
        self.comparisons: list[Comparison] = []
        self.missing_forms: dict[str, LeafForm] = {}
        self._kept: set[str] = set()
        self._retried: dict[str, str] = {}
        self._direct: set[str] = set()

    def locate(self, path: str, *, typed: bool = False) -> str | None:
        """The source's name for a leaf or subtree of the template. `typed` says that the path is in a module."""
        if path in self.entries or self._below(path) or self._split_list(path.rpartition(".")[0], wanted=path):
            self._direct.add(path)
            return path
        found = None if path in self._exact else self._bare_prefixes.get(bare(path))
        if found is None or (typed and any(is_under(found, module) for module in self.source.modules)):
            return None
        self._retried[path] = found
        return found

    def find(self, path: str | None, *, typed: bool = False) -> Any:
        """Take what is saved for a path of the template, or return `ABSENT`."""
        if path is None:
            return self.take(None)
        found = self.locate(path, typed=typed)
        return ABSENT if found is None else self.take(found)

    def peek(self, path: str | None) -> Any:
        """The leaf or plain tree at one of the source's own paths, or `ABSENT`."""
        found = self._subtree(path)
        return build(found.values()) if found else ABSENT

    def take(self, path: str | None) -> Any:
        """Like `peek`, and counts all of it as used."""
        entry = None if path is None else self.entries.get(path)
        if path is not None and entry is not None and not is_empty(entry.value):
            self.claimed.add(path)
            return entry.value
        found = self._subtree(path)
        self.claimed.update(found)
        return build(found.values()) if found else ABSENT

    def release(self, path: str | None) -> None:
        """Undo `take`."""
        self.claimed.difference_update(self._subtree(path))

    def keeps(self, path: str | None) -> bool:
        """Whether a path is to stay as the template has it."""
        if self.rules.keep(path or ""):
            self._kept.add(path or "")
            return True
        return bool(self.source.kept) and any(is_under(path or "", above or None) for above in self.source.kept)

    def is_refused(self, path: str | None) -> bool:
        """Report a path that lies in a per-rank value with none for this rank."""
        found = [above for above in self.source.refused if is_under(path or "", above or None)]
        self.problems += (Problem("ranks", above, self.source.refused[above]) for above in found)
        return bool(found)

    def report(self, kind: str, path: str | None, detail: str, *, allowed: bool = False) -> None:
        self.problems.append(Problem(kind, path or "", detail, allowed))

    def report_missing(self, path: str | None, wanted: LazyArray | None = None, *, is_scalar: bool = False) -> None:
        if not self.keeps(path) and not self.is_refused(path):
            self.problems.append(Problem("missing", path or "", "", self.rules.allow_missing(path or "")))
            if wanted is not None:
                dtype = None if self.rules.cast(path or "") else wanted.dtype_name
                self.missing_forms[path or ""] = LeafForm(wanted.shape, dtype)
            elif is_scalar:
                self.missing_forms[path or ""] = LeafForm()

    def require_equal(self, values: list[Any], problem: Problem) -> None:
        """Report a problem unless saved values are equal. Arrays that must be read for that are compared later."""
        first, *others = values
        if others and all(isinstance(value, dict) and value.keys() == first.keys() for value in values):
            for key in first:
                self.require_equal([value[key] for value in values], problem)
            return
        same: list[bool | None]
        if all(isinstance(value, LazyArray) for value in values):
            same = [known_equal(first, other) for other in others]
        else:
            same = [other is first or fingerprint(other) == fingerprint(first) for other in others]
        if False in same:
            self.problems.append(problem)
        elif None in same:
            self.comparisons.append(Comparison(values, problem))

    def ambiguous(self) -> set[str]:
        """The template's paths that were found by a retry, at a name that another path also took."""
        counts = Counter(self._retried.values())
        return {path for path, found in self._retried.items() if found in self._direct or counts[found] > 1}

    def unclaimed(self) -> list[str]:
        for path in [path for path in self.entries if path not in self.claimed]:
            if not self.rules.allow_extra(path) and not self.keeps(path):  # A glob may name its items.
                self._split_list(path)
        unused = (path for path in self.entries if path not in self.claimed)
        return [path for path in unused if not is_empty(self.entries[path].value) and not self.keeps(path)]

    def idle_globs(self) -> list[str]:
        """The globs in `keep=` that match none of the paths that were asked about."""
        return [glob for glob in self.rules.kept_globs if not any(map(glob_matcher(glob), self._kept))]

    @cached_property
    def leaves(self) -> dict[str, Any]:
        return {path: entry.value for path, entry in self.entries.items()}

    def _split_list(self, path: str, wanted: str | None = None) -> bool:
        """If a long list is one entry, give each of its items an entry, and say whether `wanted` is one of them."""
        if path not in self.entries or not is_long_list(self.entries[path].value):
            return False
        self.entries.update(by_path(items_of(self.entries.pop(path))))
        for cached in ("leaves", "_sorted", "_positions", "_bare_prefixes"):
            vars(self).pop(cached, None)
        return wanted in self.entries

    def _subtree(self, path: str | None) -> dict[str, Entry]:
        if path is None:
            return self.entries
        own = self.entries.get(path)
        if own is not None and not is_empty(own.value):
            return {path: Entry((), own.value)}
        paths = sorted(self._below(path), key=self._positions.__getitem__)
        if own is not None:
            paths.insert(0, path)
        cuts = {name: split_route(self.entries[name].route, path) for name in paths}
        # Beside a real subtree "a", a key "a.b" is a sibling and not a part of it.
        inside = [name for name in paths if sum(map(len, cuts[name])) == len(self.entries[name].route)]
        return {name: Entry(cuts[name][1], self.entries[name].value) for name in inside or paths}

    def _below(self, path: str) -> list[str]:
        start = bisect.bisect_left(self._sorted, path + ".")
        return self._sorted[start : bisect.bisect_left(self._sorted, path + "/", start)]  # "/" follows "."

    @cached_property
    def _sorted(self) -> list[str]:
        return sorted(self.entries)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {path: position for position, path in enumerate(self.entries)}

    @cached_property
    def _bare_prefixes(self) -> dict[str, str]:
        prefixes: set[str] = set()
        for path in self.entries:
            while path and path not in prefixes:
                prefixes.add(path)
                path = path.rpartition(".")[0]
        return by_bare_name(prefixes)


def kind_of(value: Any) -> str:
    """What a message calls a saved value."""
    if isinstance(value, LazyArray):
        return f"an array, {described(value)}"
    if label := saved_label(value):
        return f"a tensor of parts, {shown(label)}"
    return "None" if value is None else f"a {type(value).__name__}"
