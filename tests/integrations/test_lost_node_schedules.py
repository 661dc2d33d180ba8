"""The fault simulation with lost nodes, and the plans of a wide job. docs/simulation.md says what the former covers."""

from unittest import mock

import pytest

from tests.benchmarks import wide_nodes
from tests.simulation.lost_nodes import simulate
from tests.simulation.schedules import Violation
from tests.simulation.world import Rule
from treeckpt.manager import node_folder
from treeckpt.peers import placement
from treeckpt.saving import copies


@pytest.mark.parametrize("seed", range(10))
def test_no_faults_and_no_lost_node_leave_a_job_without_its_last_save(seed):
    assert simulate(seed).resumed[1] == 801


@pytest.mark.parametrize("kind", ["overwrite", "manager"])
@pytest.mark.parametrize(
    "rule", [Rule("kill", "replace", 0.4, 1), Rule("kill", "delete", 0.2, 1), Rule("stall", "delete", 0.3, 1, "/c.")]
)
def test_faults_in_and_after_the_commit(kind, rule):
    assert any(job.dealt for job in simulate(0, kind=kind, rule=rule).jobs)


def place_no_copies(nodes, sizes, count):
    return placement.plan_copies(nodes, sizes, 1)


def take_the_highest_step(path, by_node, backing):
    saves = [inventory.saved for inventories in by_node for inventory in inventories if inventory.saved is not None]
    return max(saves, key=lambda saved: dict(saved.metadata["dict"])["step"]).origin.run if saves else None


@pytest.mark.parametrize(
    ("problem", "replacement"),
    [
        ("nothing resumes", (copies, "plan_copies", place_no_copies)),
        ("nothing resumes", (copies.NodeParticipant, "_commit_here", lambda participant: None)),
        ("mixed", (node_folder, "choose_run", take_the_highest_step)),
    ],
)
def test_the_simulation_notices_a_missing_safeguard(problem, replacement):
    with mock.patch.object(*replacement), pytest.raises(Violation, match=f"^{problem}"):
        for seed in range(30):
            simulate(seed, kind="manager", rule=Rule("pause", "write", 0.1, 1))


def test_a_rank_reads_from_few_others_in_a_job_of_4096_ranks():
    found = wide_nodes.simulate(4096, layers=2)
    assert max(found["save links"]) <= 4 and found["fullest disk"] < 1.1
    # Every rank needs the step counters, and the 16 ranks of the two nodes that have them share that work.
    assert found["restore links"][0] <= 8 and found["restore links"][1] <= 4096 // 16 + 8
