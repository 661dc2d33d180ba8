"""Saves under seeded faults. docs/simulation.md says what this covers."""

import pytest

from tests.simulation.safeguards import SAFEGUARDS, first_seed_that_fails_without
from tests.simulation.schedules import simulate
from tests.simulation.world import Job, World, current_rank


@pytest.mark.parametrize("seed", range(20))
def test_no_schedule_of_faults_loses_a_step_or_misleads_a_rank(seed):
    assert simulate(seed).faults.commits


def test_a_process_exits_only_once_its_slow_deleting_has_ended():
    world, events = World(0), []

    def delete():
        world.sleep(1)
        events.append("deleted")

    def program(number):
        current_rank().at_exit.append(lambda: events.append("claims released"))
        world.start_thread(delete, "treeckpt-cleanup")

    world.start(Job(0, [], False), 1, program)
    world.run()
    assert events == ["deleted", "claims released"]


def test_a_seed_always_gives_the_same_run():
    first, second = (simulate(3) for _ in range(2))
    assert [line.split()[:4] for line in first.world.log] == [line.split()[:4] for line in second.world.log]


@pytest.mark.parametrize("name", SAFEGUARDS)
def test_a_schedule_that_passes_fails_without_a_safeguard(name):
    settings = {"kind": SAFEGUARDS[name].kind, "rule": SAFEGUARDS[name].rule}
    seed = first_seed_that_fails_without(name, range(200), **settings)
    assert seed is not None
    simulate(seed, **settings)
