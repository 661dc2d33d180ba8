"""Schedules for checkpoints on the nodes' own disks. After every job, one of its nodes is lost.

`python -m tests.simulation.lost_nodes FIRST STOP` runs a range of seeds.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch.distributed as dist

import treeckpt
from tests.simulation.faulty import installed
from tests.simulation.schedules import SAVES, Schedule, main, tree_of
from tests.simulation.world import FAULTS, TIMEOUT, Job, current_rank
from treeckpt import workers
from treeckpt.peers import recovery
from treeckpt.saving import copies
from treeckpt.storage import MissingFileError, StorageError

OTHER_RUN = 9000


class SimulatedLinks:
    """Stands in for the gloo links. A read meets the faults of a disk, and fails if the other rank is gone."""

    ends = None

    def __init__(self, exchange, storage):
        self.exchange, self.storage, self.process = exchange, storage, current_rank().process
        self.call, self.is_open = exchange.mailbox()[1] if exchange.size > 1 else None, True

    def __enter__(self):
        self.ends[self.call, self.exchange.rank] = self
        return self

    def __exit__(self, kind, error, traceback):
        if error is not None:
            self.exchange.call_off(error)
        self.is_open = False

    def read_into(self, rank, key, out, start):
        for _ in workers.polls(TIMEOUT):
            if (self.call, rank) in self.ends:
                break
            self.exchange.check()
        other = self.ends.get((self.call, rank))
        if other is None or not other.is_open or other.process.is_dead:
            raise StorageError(f"Could not read {key} from rank {rank}: it has died")
        data = other.storage.read(key)
        if data is None:
            raise MissingFileError(f"{key} is missing on the node of rank {rank}.")
        if wanted := data[start : start + len(out)]:
            out[: len(wanted)] = wanted
        return len(data)


class NodeJob(Job):
    @property
    def must_succeed(self):
        """Deleting the staged manifest is a step of the commit, so only a stall that is aimed elsewhere is harmless."""
        return super().must_succeed and all(rule.fault != "stall" or rule.within for rule in self.dealt)


class NodeSchedule(Schedule):
    """Each job runs on the nodes that are there, after another has checked what those resume from."""

    def __init__(self, seed, folder, kind=None, rule=None):
        super().__init__(seed, folder)
        draw = self.world.random
        self.kind = kind or draw.choice(["overwrite", "manager"])
        # A node's own disk gives no stale answers, and its calls have ended once they return.
        faults = [fault for fault in FAULTS if fault not in ("arrive late", "stale", "lag")] + ["kill"]
        self.rules = [rule] if rule else self.world.draw_rules(faults)
        self.root, self.path, self.count = Path(folder), folder, 0
        self.nodes = [self.new_node() for _ in range(draw.choice([3, 3, 4]))]
        self.away, self.has_saved_since = None, True
        self.saved = self.resumed = (0, 0)
        """The step and the version of the last save that returned, and of what the nodes resume from."""

    def new_node(self):
        self.count += 1
        return self.root / f"node{self.count}"

    def run(self):
        with (
            installed(self.world) as self.faults,
            mock.patch.object(SimulatedLinks, "ends", {}),
            mock.patch.object(copies, "PeerLinks", SimulatedLinks),
            mock.patch.object(recovery, "PeerLinks", SimulatedLinks),
        ):
            self.strangers = [self.new_node()]
            self.run_job(self.strangers, [], self.save_another_run)
            self.run_job(self.nodes, [], partial(self.save_steps, 1, 1))
            self.resumed = self.saved
            for rules in (self.rules, self.rules, self.rules, []):
                self.run_job(self.nodes, rules, partial(self.save_steps, self.resumed[0] + 1, SAVES))
                self.check_outcomes()
                if not rules:
                    self.check_leftovers()
                self.lose_a_node()
                self.run_job(self.nodes, [], self.resume)
        return self

    def run_job(self, nodes, rules, program):
        """The nodes come in any order, and one of them may have a second rank."""
        draw = self.world.random
        self.folders = [*nodes, *draw.sample(nodes, draw.choice([0, 1]))]
        draw.shuffle(self.folders)
        self.size = len(self.folders)
        self.jobs.append(job := NodeJob(len(self.jobs), rules, draw.random() < 0.5))
        self.world.log.append(f"job {job.number} starts on {' '.join(folder.name for folder in self.folders)}")
        self.world.start(job, self.size, partial(self.as_rank, dist.HashStore(), partial(self.on_node, program, job)))
        self.world.run()

    def on_node(self, program, job, rank, options):
        options = treeckpt.Options(**vars(options) | {"local_copies": 2})
        program(job, rank, self.folders[rank] / "saved", options)

    def lose_a_node(self):
        """The node that was lost before may come back with what it had. It must, unless a save has done without it."""
        draw, returning = self.world.random, self.away
        self.away = self.nodes.pop(draw.randrange(len(self.nodes)))
        if returning is not None and (not self.has_saved_since or draw.random() < 0.5):
            self.nodes.append(returning)
        elif self.strangers and draw.random() < 0.3:
            self.nodes.append(self.strangers.pop())
        elif len(self.nodes) < 3 or draw.random() < 0.5:
            self.nodes.append(self.new_node())
        self.has_saved_since = False

    def save_another_run(self, job, rank, path, options):
        tree = tree_of(OTHER_RUN, rank, self.size)
        if self.kind == "overwrite":
            return treeckpt.save(tree, path, options=options)
        with treeckpt.CheckpointManager(path, options=options) as manager:
            for step in (4, 99):
                manager.save(step, tree)

    def save_steps(self, first, count, job, rank, path, options):
        manager = treeckpt.CheckpointManager(path, keep_last=1, options=options)

        def save(step, version):
            tree = tree_of(version, rank, self.size)
            if self.kind == "overwrite":
                treeckpt.save(tree, path, overwrite=True, options=options)
            elif manager.save(step, tree):
                manager.wait()
            else:
                raise treeckpt.CheckpointExistsError(f"Step {step} is the latest.")
            self.saved, self.has_saved_since = (step if self.kind == "manager" else 0, version), True

        for number in range(count):
            version = 100 * job.number + number
            self.attempt(job, rank, version, partial(save, first + number, version))

    def resume(self, job, rank, path, options):
        try:
            if self.kind == "overwrite":
                found, step = treeckpt.restore(None, path, options=options), 0
            else:
                found, step = treeckpt.CheckpointManager(path, options=options).restore_or_init(None)
        except treeckpt.CheckpointError as error:
            self.require(False, f"nothing resumes: {error}")
        self.require(found is not None, "nothing resumes: the manager starts afresh")
        version = int(found["name"].split()[1])
        self.require(set(found["rows"].flatten().tolist() + found["small"].tolist()) == {version}, f"mixed: {found}")
        self.require(version != OTHER_RUN, "mixed: another run's checkpoint was restored")
        self.require((step, version) >= self.saved, f"nothing resumes: {self.saved} was saved, not {step, version}")
        self.resumed = step, version

    def check_leftovers(self):
        """After a sound job, a node holds its last save, and perhaps later steps that may yet be replaced."""
        for node in self.nodes:
            paths = [node / "saved"]
            if self.kind == "manager":
                paths = [path for path in paths[0].iterdir() if int(path.name) <= self.saved[0] and path.name != "4"]
            attempts = [attempt for path in paths for attempt in path.iterdir() if attempt.is_dir()]
            self.require(len(attempts) <= 1, f"leftovers after a sound job: {attempts}")


def simulate(seed, **settings):
    with tempfile.TemporaryDirectory() as folder:
        return NodeSchedule(seed, folder, **settings).run()


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:]), simulate))
