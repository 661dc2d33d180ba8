"""Runs the jobs of one seed, and checks what they left and what their ranks were told.

`python -m tests.simulation.schedules FIRST STOP` runs a range of seeds.
"""

import collections
import sys
import tempfile
from functools import partial

import torch
import torch.distributed as dist

import treeckpt
from tests.simulation.faulty import installed
from tests.simulation.world import FAULTS, HARMLESS, TIMEOUT, Job, World
from treeckpt.storage import storage_at

KEEP_LAST, KEEP_EVERY, SAVES = 2, 3, 2
PLAIN = treeckpt.Options(solo=True, progress=False)


class Violation(AssertionError):
    pass


def tree_of(version, rank, size):
    """One array of its own with a chunk for each rank, one packed array, and a scalar."""
    rows = treeckpt.Sharded(torch.full((1, 16), version), (size, 16), (rank, 0))
    small = treeckpt.Sharded(torch.full((1,), version), (size,), (rank,))
    return {"name": f"version {version}", "rows": rows, "small": small}


class Schedule:
    """A few jobs that meet the same kinds of fault, as in a crash loop, and then one that meets none."""

    def __init__(self, seed, folder, kind=None, rule=None):
        """The seed draws the kind of job and the faults, unless they are given."""
        self.seed, self.world = seed, World(seed)
        draw = self.world.random
        self.kind = kind or draw.choice(["overwrite", "overwrite", "race", "manager", "manager"])
        self.size, self.is_local = draw.choice([2, 2, 3]), draw.random() < 0.6
        if rule is not None:
            self.is_local = rule.fault != "arrive late"
        self.path = f"{folder if self.is_local else 'memory://bucket'}/{'run' if self.kind == 'manager' else 'saved'}"
        # An object store's answers are never out of date, and a filesystem's call has ended once it returns.
        impossible = ["arrive late"] if self.is_local else ["stale", "lag"]
        faults = [fault for fault in FAULTS if fault not in impossible] + ["stall"]
        self.rules = [rule] if rule else self.world.draw_rules(faults)
        self.jobs, self.told = [], []

    def run(self):
        with installed(self.world) as self.faults:
            for _ in range(2):
                self.run_jobs(self.rules, 2 if self.kind == "race" else 1)
            if self.is_local or self.kind == "manager":  # Elsewhere, nothing proves that a killed writer is dead.
                self.faults.before_data = self.check_that_room_was_made
            self.run_jobs([], 1)
            self.require(not self.leftovers(), f"leftovers after a sound job: {self.leftovers()}")
        return self

    def run_jobs(self, rules, count):
        self.earlier_leftovers = self.leftovers()
        for _ in range(count):
            self.jobs.append(job := Job(len(self.jobs), rules, self.world.random.random() < 0.5))
            self.world.log.append(f"job {len(self.jobs)} starts")
            program = partial(self.train if self.kind == "manager" else self.overwrite, job, 100 * len(self.jobs))
            self.world.start(job, self.size, partial(self.as_rank, dist.HashStore(), program))
        self.world.run()
        self.check_outcomes()
        self.check_steps()
        if all(job.faults <= HARMLESS | {"stall"} for job in self.jobs[-count:]):
            self.check_that_failed_saves_left_nothing()

    def as_rank(self, store, program, rank):
        group, storage = dist.ProcessGroup(store, rank, self.size), {"file_io_sync": False}
        # With one byte in flight, a rank writes on its own thread.
        settings = {"pack_below": 64, "max_inflight_bytes": 1, "progress": False, "storage": storage}
        program(rank, treeckpt.Options(group=group, timeout=TIMEOUT, **settings))

    def overwrite(self, job, first, rank, options):
        for version in range(first, first + SAVES):
            save = partial(treeckpt.save, tree_of(version, rank, self.size), self.path, overwrite=True, options=options)
            self.attempt(job, rank, version, save)

    def train(self, job, first, rank, options):
        manager = treeckpt.CheckpointManager(self.path, keep_last=KEEP_LAST, keep_every=KEEP_EVERY, options=options)

        def save(step):
            if not manager.save(step, tree_of(first + step, rank, self.size)):
                raise treeckpt.CheckpointExistsError(f"Step {step} is the latest.")
            manager.wait()

        start = len(self.jobs) * SAVES
        for step in range(start, start + SAVES):
            self.attempt(job, rank, first + step, partial(save, step))

    def attempt(self, job, rank, version, save):
        try:
            save()
            error = None
        except treeckpt.CheckpointError as caught:
            error = caught
        self.world.log.append(f"{self.world.now:.3f} rank {rank}: version {version} ends with {error!r}")
        self.told.append((job, rank, version, error))

    def check_outcomes(self):
        """No rank was told a wrong outcome."""
        committed = {version for _, version in self.faults.commits}
        for job, rank, version, error in self.told:
            if error is None:
                self.require(version in committed, f"wrong outcome: rank {rank} returned from {version}, in vain")
            elif not isinstance(error, treeckpt.CommitUnknownError):
                self.require(version not in committed, f"wrong outcome: rank {rank} raised, and {version} committed")
            if error is not None and job.must_succeed:
                has_lost = self.kind == "race" and (rank > 0 or isinstance(error, treeckpt.CheckpointExistsError))
                self.require(has_lost, f"wrong outcome: rank {rank} failed {version} without a cause")

    def check_steps(self):
        """The newest committed step is whole, and no kept step is gone."""
        versions = dict(self.faults.commits)
        kept = set(versions)
        if self.kind == "manager":
            steps = sorted(int(path.rpartition("/")[2]) for path in versions)
            kept = {f"{self.path}/{step}" for step in steps if step in steps[-KEEP_LAST:] or step % KEEP_EVERY == 0}
        for path, version in versions.items():
            if not storage_at(path, PLAIN).exists("treeckpt.json"):
                self.require(path not in kept, f"a kept step is gone: {path}")
                continue
            try:
                found = treeckpt.restore(None, path, options=PLAIN)
            except treeckpt.CheckpointError as error:
                self.require(False, f"not whole: {error}")
            values = [found["name"], found["rows"].tolist(), found["small"].tolist()]
            expected = [f"version {version}", [[version] * 16] * self.size, [version] * self.size]
            self.require(values == expected, f"not whole: {path} holds {found}")

    def check_that_failed_saves_left_nothing(self):
        """Ranks that were only slow have removed their files, unless one could not know the outcome."""
        if not any(isinstance(error, treeckpt.CommitUnknownError) for *_, error in self.told):
            new = self.leftovers() - self.earlier_leftovers
            self.require(not new, f"leftovers of slow ranks: {new}")

    def check_that_room_was_made(self):
        self.faults.before_data = lambda: None
        with self.faults.suspended():
            self.require(not self.leftovers(), f"leftovers pile up: {self.leftovers()}")

    def leftovers(self):
        """The attempts that hold a chunk, and that no manifest names."""
        storage = storage_at(self.path, PLAIN)
        keys = storage.list(deep=True)
        manifests = b"".join(storage.read(key) for key in keys if key.endswith("treeckpt.json"))
        attempts = {key.split("/")[-3] for key in keys if "/c." in key}
        return {attempt for attempt in attempts if attempt.encode() not in manifests}

    def require(self, condition, problem):
        if not condition:
            title = f"seed {self.seed}: {self.kind} on {self.size} ranks at {self.path}"
            raise Violation("\n".join([problem, title, *self.world.log]))


def simulate(seed, **settings):
    with tempfile.TemporaryDirectory() as folder:
        return Schedule(seed, folder, **settings).run()


def main(first, stop, simulate=simulate):
    counts = collections.Counter()
    for seed in range(first, stop):
        try:
            schedule = simulate(seed)
        except Violation as violation:
            counts["violations"] += 1
            print(violation, end="\n\n", flush=True)
            continue
        counts.update(f"fault: {rule.fault}" for job in schedule.jobs for rule in job.dealt)
        counts.update(f"outcome: {type(error).__name__ if error else 'returned'}" for *_, error in schedule.told)
    print(f"{stop - first} schedules", *(f"{count:7} {name}" for name, count in sorted(counts.items())), sep="\n")
    return counts["violations"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
