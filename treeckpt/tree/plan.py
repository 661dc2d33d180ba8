"""How a source fits a template, and the message when it does not."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from treeckpt.errors import shown
from treeckpt.folding import FoldedLine, folded
from treeckpt.tree.viewed import Viewed

_MOST_LINES = 200
_ADVICE = {
    "missing": "allow_missing= leaves a missing leaf as the template has it.",
    "extra": "allow_extra= skips an extra leaf.",
    "renamed": "at= restores from a subtree, and treeckpt.transforms.rename changes names.",
    "dtype": "cast= converts to the template's dtype.",
    "shape": "keep= leaves a leaf as the template has it, and treeckpt.transforms.resize changes its shape.",
    "ranks": "PerRank(value, on_resize=...) says what to do when the ranks change; keep= skips the value.",
}


class Problem(NamedTuple):
    """One way in which a source does not fit. It is `allowed` if an argument of `restore` permits it."""

    kind: str
    path: str
    detail: str = ""
    allowed: bool = False


@dataclass(frozen=True, repr=False)
class Plan(Viewed):
    """What `restore` would find. It is true if it is `ok`, and prints as the error that `restore` would raise.

    >>> import torch, treeckpt
    >>> found = treeckpt.plan({"a": torch.ones(2), "b": 0}, {"a": torch.ones(2), "c": 0}, allow_missing=True)
    >>> found.ok, found.missing, found.extra, found.mismatched
    (False, ['b'], ['c'], {})
    >>> print(found)
    The source does not fit the template (1 problem). Nothing was changed.
      extra    c
    allow_extra= skips an extra leaf.
    """

    _source: str
    _findings: tuple[Problem, ...]

    @property
    def ok(self) -> bool:
        """Whether `restore` would go on."""
        return not self._problems

    @property
    def missing(self) -> list[str]:
        """The paths that the template has and the source lacks, allowed or not."""
        return [problem.path for problem in self._findings if problem.kind == "missing"]

    @property
    def extra(self) -> list[str]:
        """The paths that the source has and the template lacks, allowed or not."""
        return [problem.path for problem in self._findings if problem.kind == "extra"]

    @property
    def mismatched(self) -> dict[str, str]:
        """What differs, for each path that both have."""
        details: dict[str, list[str]] = {}
        for kind, path, detail, _ in self._problems:
            if kind not in ("missing", "extra"):
                details.setdefault(path, []).append(detail)
        return {path: "; ".join(parts) for path, parts in details.items()}

    @property
    def _problems(self) -> list[Problem]:
        """The findings that stop a restore."""
        return [problem for problem in self._findings if not problem.allowed]

    @property
    def _advice(self) -> list[str]:
        """The arguments and transforms that deal with the problems."""
        kinds = {problem.kind for problem in self._problems}
        if {"missing", "extra"} <= kinds:
            kinds.add("renamed")
        return [advice for kind, advice in _ADVICE.items() if kind in kinds]

    def _folded(self, *, allowed: bool = False) -> dict[str, list[FoldedLine]]:
        """For each kind of problem, or of allowed finding, the lines that show it, with repeats folded."""
        lines: dict[str, list[tuple[str, str]]] = {}
        for problem in self._findings:
            if problem.allowed == allowed:
                lines.setdefault(problem.kind, []).append((shown(problem.path), problem.detail))
        return {kind: folded(group) for kind, group in lines.items()}

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        problems = self._problems
        if not problems:
            return f"{shown(self._source)} fits the template ({len(self.missing)} missing, {len(self.extra)} extra)."
        count = "1 problem" if len(problems) == 1 else f"{len(problems)} problems"
        lines = [f"{shown(self._source)} does not fit the template ({count}). Nothing was changed."]
        groups = self._folded()
        width = min(60, max(len(line.path) for group in groups.values() for line in group))
        most = _MOST_LINES // len(groups)
        for kind, group in groups.items():
            lines += [f"  {kind:<8} {line.path:<{width}}  {line.text}".rstrip() for line in group[:most]]
            if left := sum(line.repeats for line in group[most:]):
                lines.append(f"  {kind:<8} and {left} more, which treeckpt.plan lists")
        return "\n".join(lines + self._advice)
