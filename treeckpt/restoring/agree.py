"""Makes one verdict of all the ranks' plans. That takes one round, and a second if some rank leaves paths unused."""

from __future__ import annotations

from typing import NamedTuple

from treeckpt.errors import MismatchError, listed
from treeckpt.ranks.exchange import Exchange
from treeckpt.restoring.hints import LeafForm, hints_for
from treeckpt.restoring.matching import Rules
from treeckpt.restoring.plan import RestorePlan
from treeckpt.restoring.source import Source
from treeckpt.tree.equality import fingerprint
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.paths import is_under
from treeckpt.tree.plan import Plan, Problem


class UnusedLeaf(NamedTuple):
    """A leaf of the source that one rank does not use. Unless it is that rank's own, another rank may."""

    form: LeafForm
    is_allowed: bool
    is_own: bool


class RankFindings(NamedTuple):
    """What one rank's plan has found. The fields are those of `RestorePlan`."""

    problems: list[Problem]
    missing_forms: dict[str, LeafForm]
    unclaimed: dict[str, UnusedLeaf]
    idle_globs: tuple[str, ...]
    has_claimed: bool
    first_replicas: list[str]


class Verdict(NamedTuple):
    """What all the ranks have found, and what the caller should hear if the restore goes ahead."""

    plan: Plan
    warnings: list[str]


def agree(plan: RestorePlan, source: Source, rules: Rules, exchange: Exchange, *, read: bool) -> Verdict:
    """With `read`, arrays that must be equal are read to see that, and a mismatch is raised on every rank."""
    problems = list(plan.problems)
    if read:
        problems += [problem for arrays, problem in plan.comparisons if len(set(map(fingerprint, arrays))) > 1]
    own = [above or None for above in source.picked if any(is_under(path, above or None) for path in plan.claimed)]
    refused = {problem.path for problem in problems if problem.kind == "ranks"}
    unclaimed = {}
    for path in plan.unclaimed:
        if path not in refused:
            leaf = source.entries[path].value
            form = LeafForm(leaf.shape, leaf.dtype_name) if isinstance(leaf, LazyArray) else LeafForm()
            unclaimed[path] = UnusedLeaf(form, rules.allow_extra(path), any(is_under(path, above) for above in own))
    heard: list[RankFindings] = []

    def conclude(wanted: list[list[str]]) -> Verdict:
        verdict = _verdict(source.name, heard, set().union(*wanted))
        if read and not verdict.plan.ok:
            raise MismatchError(str(verdict.plan))
        return verdict

    def conclude_or_ask(ranks: list[RankFindings]) -> Verdict | list[str]:
        heard.extend(ranks)
        doubtful = dict.fromkeys(path for rank in ranks for path, leaf in rank.unclaimed.items() if not leaf.is_own)
        return list(doubtful) or conclude([])

    drifted = [path for path in source.first_replicas if path in plan.claimed and not rules.keep(path)]
    findings = RankFindings(problems, dict(plan.missing_forms), unclaimed, plan.idle_globs, bool(plan.claimed), drifted)
    answer = exchange.agree(findings, conclude_or_ask)
    if isinstance(answer, Verdict):
        return answer

    def wants(path: str) -> bool:
        above = [*own, *(kept or None for kept in source.kept)]
        is_claimed = path in plan.claimed or path.rpartition(".")[0] in plan.claimed  # It may be a long list's item.
        return is_claimed or rules.keep(path) or any(is_under(path, one) for one in above)

    # A path is extra only if no rank wants it.
    return exchange.agree(list(filter(wants, answer)), conclude)


def _verdict(name: str, ranks: list[RankFindings], wanted: set[str]) -> Verdict:
    found: dict[Problem, None] = {}
    extra_forms: dict[str, LeafForm] = {}
    missing_forms: dict[str, LeafForm] = {}
    for rank in ranks:
        found |= dict.fromkeys(rank.problems)
        missing_forms |= rank.missing_forms
        for path, leaf in rank.unclaimed.items():
            if leaf.is_own or path not in wanted:
                found[Problem("extra", path, "", leaf.is_allowed)] = None
                extra_forms[path] = leaf.form
    problems = list(found)
    refused = [at for at, problem in enumerate(problems) if problem.kind == "missing" and not problem.allowed]
    hints = hints_for(missing_forms, extra_forms) if refused else {}
    for at in refused:
        problems[at] = problems[at]._replace(detail=hints.get(problems[at].path, problems[at].detail))

    warnings = []
    if idle := [glob for glob in ranks[0].idle_globs if all(glob in rank.idle_globs for rank in ranks)]:
        warnings.append(f"keep= has globs that match no path, so they kept nothing: {listed(idle)}.")
    if not any(rank.has_claimed for rank in ranks) and {"missing", "extra"} <= {problem.kind for problem in problems}:
        warnings.append(f"No path of the template is in {name}, so nothing was restored. Is at= needed?")
    if drifted := dict.fromkeys(path for rank in ranks for path in rank.first_replicas):
        warnings.append(
            f"The replicas of these arrays differed when they were saved, and this is not the mesh that saved them, so "
            f"every rank gets the first replica: {listed(drifted)}."
        )
    return Verdict(Plan(name, tuple(problems)), warnings)
