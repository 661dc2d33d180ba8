"""Checks a caller's patterns against a tree's paths, since one that matches nothing is a mistake."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from treeckpt.errors import MismatchError, SettingError, listed
from treeckpt.tree.paths import glob_matcher

Value = TypeVar("Value")
Globs = str | Sequence[str]
"""One glob, or a list of them."""
Matchers = Mapping[str, Callable[[str], object]]
"""A test for paths under the text of each pattern."""


def matching(leaves: Mapping[str, Value], globs: Sequence[Globs]) -> dict[str, Value]:
    """The leaves that any of the globs match, or all of them if there is no glob."""
    require_matches(matchers_of(globs), leaves)
    return {path: leaves[path] for path in filter(glob_matcher(globs_in(globs) or True), leaves)}


def matchers_of(globs: Collection[Globs]) -> Matchers:
    """An empty list is refused, since it must not pass for no glob at all, which some callers take for every path."""
    found = globs_in(globs)
    if globs and not found:
        raise SettingError("The list of globs is empty, so it matches no path.")
    return {glob: glob_matcher(glob) for glob in found}


def globs_in(arguments: Iterable[Globs]) -> list[str]:
    """The globs of some arguments, each of which is a glob or a collection of them.

    >>> globs_in(["step", ["*.weight", "*.bias"]])
    ['step', '*.weight', '*.bias']
    """
    found = []
    for argument in arguments:
        is_several = isinstance(argument, Collection) and not isinstance(argument, str | bytes)
        found += [one_string(glob) for glob in (argument if is_several else [argument])]
    return found


def one_string(pattern: object) -> str:
    if not isinstance(pattern, str):
        raise SettingError(f"A pattern is one string, not {pattern!r}.")
    return pattern


def require_matches(matchers: Matchers, paths: Collection[str]) -> None:
    faults = []
    for pattern, matches in matchers.items():
        if not any(map(matches, paths)):
            near = difflib.get_close_matches(pattern, paths) or paths
            faults.append(f"{pattern!r} matches no path. The tree has {listed(near) or 'none'}.")
    if faults:
        raise MismatchError("\n".join(faults))
