"""Pairs the leaves that a source lacks with extra ones that may be the same under another name."""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from treeckpt.errors import shown
from treeckpt.layout.box import Shape

_MOST_PAIRS = 2500
"""Among more candidates than this, comparing names is slow and proves little."""
_NUMBER = re.compile(r"\d+")


class LeafForm(NamedTuple):
    """An array's shape and dtype. A scalar has neither, and a template's array that may be cast has no dtype."""

    shape: Shape | None = None
    dtype: str | None = None


def hints_for(missing: Mapping[str, LeafForm], extra: Mapping[str, LeafForm]) -> dict[str, str]:
    """A hint for each missing leaf that an extra one would fill if it were renamed. No leaf is offered twice.

    >>> matrix = LeafForm((2, 2), "float32")
    >>> hints_for({"h.0.up.weight": matrix, "h.1.up.weight": matrix}, {"h.1.fc.weight": matrix, "h.0.fc.bias": matrix})
    {'h.1.up.weight': 'the checkpoint has h.1.fc.weight, of the same shape'}
    """
    pairs: dict[str, str] = {}

    def likeness(path: str, other: str) -> float:
        if missing[path].dtype not in (None, extra[other].dtype):
            return 0
        return _likeness(_NUMBER.sub("0", path), _NUMBER.sub("0", other))

    def candidates(key: Callable[[str, LeafForm], Hashable]) -> list[tuple[list[str], list[str]]]:
        """The missing and the extra leaves that have no partner yet, in groups that agree on `key`."""
        groups: dict[Hashable, tuple[list[str], list[str]]] = {}
        for side, (leaves, taken) in enumerate([(missing, set(pairs)), (extra, set(pairs.values()))]):
            for path, form in leaves.items():
                if path not in taken:
                    groups.setdefault(key(path, form), ([], []))[side].append(path)
        return list(groups.values())

    # A renamed layer keeps its number. Another number counts only where there is no other candidate of that shape.
    for ours, theirs in candidates(lambda path, form: (form.shape, *_NUMBER.findall(path))):
        if len(ours) * len(theirs) <= _MOST_PAIRS:
            pairs |= _best_for_each_other(ours, theirs, likeness)
    for ours, theirs in candidates(lambda path, form: form.shape):
        if len(ours) == len(theirs) == 1:
            pairs |= _best_for_each_other(ours, theirs, likeness)
    return {
        path: f"the checkpoint has {shown(other)}" + ("" if missing[path].shape is None else ", of the same shape")
        for path, other in pairs.items()
    }


def _best_for_each_other(ours: list[str], theirs: list[str], likeness: Callable[[str, str], float]) -> dict[str, str]:
    """The pairs in which each is more like the other than any third is."""
    scores = {(path, other): likeness(path, other) for path in ours for other in theirs}
    pairs = {}
    for path in ours if theirs else ():
        best = max(theirs, key=lambda other: scores[path, other])
        rivals = [scores[path, other] for other in theirs if other != best]
        rivals += [scores[other, best] for other in ours if other != path]
        if scores[path, best] > max(rivals, default=0):
            pairs[path] = best
    return pairs


@functools.lru_cache(maxsize=4096)
def _likeness(path: str, other: str) -> float:
    """From 0 to 1. It is 0 unless the last keys are alike, since a bias is no weight whatever its shape."""
    last, other_last = path.rpartition(".")[2], other.rpartition(".")[2]
    words, other_words = set(last.split("_")), set(other_last.split("_"))
    if words <= other_words or other_words <= words or difflib.SequenceMatcher(None, last, other_last).ratio() > 0.7:
        return difflib.SequenceMatcher(None, path, other).ratio()
    return 0
