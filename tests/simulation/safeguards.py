"""Takes one safeguard out of treeckpt at a time, to show that the simulation notices.

`python -m tests.simulation.safeguards` finds the first seed that does for each, among schedules drawn at random.
"""

import contextlib
import sys
from typing import NamedTuple
from unittest import mock

from tests.simulation.schedules import Violation, simulate
from tests.simulation.world import Rule
from treeckpt.manager import folder, pruning
from treeckpt.ranks import exchange
from treeckpt.saving import cleanup, outcome, pipeline
from treeckpt.store import commit


def nothing(*arguments, **settings):
    return None


def prune_within_a_round(ranks, work):
    ranks.agree(None, lambda _: work())


def clean_within_the_commit(storage, attempt, data):
    commit.commit(storage, attempt, data)
    commit.remove_attempts(storage, commit.superseded_by(storage, attempt.name))


def clean_on_the_callers_thread(queue, work, description, options):
    work()


def forget_that_it_was_sent(storage, attempt, error):
    attempt.was_sent = False
    commit.abandon(storage, attempt, error)


def believe_one_lookup(steps, step):
    return steps.storage.exists(f"{step}/treeckpt.json")


def remove_whole_step(storage, had_manifest=False):
    if commit.attempts_in(storage.list()) and not storage.exists("treeckpt.json"):
        commit.remove(storage)


class Safeguard(NamedTuple):
    """What goes wrong without it, the job and the fault that show this soonest, and what takes its place."""

    problem: str
    kind: str
    rule: Rule
    replacements: list


NO_CLEANUP_THREAD = (cleanup.Cleanup, "run", clean_on_the_callers_thread)
SAFEGUARDS = {
    "the seal before the commit": Safeguard(
        "wrong outcome", "overwrite", Rule("stall", "sync", 1, 1), [(exchange._StoreExchange, "seal", nothing)]
    ),
    "CommitUnknownError": Safeguard(
        "wrong outcome",
        "overwrite",
        Rule("stall", "replace", 1, 1),
        [(outcome, "commit_unknown", lambda storage, cause: cause)],
    ),
    "cleaning after the decision": Safeguard(
        "wrong outcome", "overwrite", Rule("fail", "delete", 1, 1), [(pipeline, "commit", clean_within_the_commit)]
    ),
    "pruning after the decision": Safeguard(
        "wrong outcome",
        "manager",
        Rule("stall", "delete", 1, 1),
        [(exchange._StoreExchange, "afterwards", prune_within_a_round), NO_CLEANUP_THREAD],
    ),
    "a limit to the wait for slow deleting": Safeguard(
        "wrong outcome", "manager", Rule("stall", "delete", 1, 1), [NO_CLEANUP_THREAD]
    ),
    "the wait for a late file": Safeguard(
        "wrong outcome", "overwrite", Rule("lag", "read", 1, 9), [(commit, "_LAG_SECONDS", 0)]
    ),
    "keeping the files of a commit in doubt": Safeguard(
        "not whole", "manager", Rule("arrive late", "replace", 0.5, 2), [(pipeline, "abandon", forget_that_it_was_sent)]
    ),
    "a slow rank's removal of its files": Safeguard(
        "leftovers", "overwrite", Rule("stall", "write", 0.3, 3), [(outcome.Participant, "remove_own_files", nothing)]
    ),
    "a save's reclaiming": Safeguard(
        "leftovers", "overwrite", Rule("kill", "sync", 1, 1), [(pipeline, "remove_leftovers", nothing)]
    ),
    "a manager's reclaiming": Safeguard(
        "leftovers", "manager", Rule("kill", "sync", 1, 1), [(pruning.Pruner, "before_save", nothing)]
    ),
    "sparing a live writer's files": Safeguard(
        "wrong outcome", "race", Rule("pause", "write", 0.5, 9), [(pipeline, "cannot_commit", lambda *arguments: True)]
    ),
    "a second lookup before deleting": Safeguard(
        "a kept step is gone",
        "manager",
        Rule("stale", "stat", 0.5, 1, "/3/treeckpt.json"),
        [(folder.Folder, "is_committed", believe_one_lookup), (pruning, "remove_leftovers", remove_whole_step)],
    ),
}


def first_seed_that_fails_without(name, seeds, **settings):
    safeguard = SAFEGUARDS[name]
    with contextlib.ExitStack() as stack:
        for replacement in safeguard.replacements:
            stack.enter_context(mock.patch.object(*replacement))
        for seed in seeds:
            try:
                simulate(seed, **settings)
            except Violation as violation:
                if str(violation).startswith(safeguard.problem):
                    return seed
    return None


if __name__ == "__main__":
    for name in sys.argv[1:] or SAFEGUARDS:
        print(f"{first_seed_that_fails_without(name, range(2000))}: {name}", flush=True)
