"""Ranks as threads that take turns on a simulated clock, and the faults that one seed deals them.

Only one thread runs at a time, and it gives way only in `sleep`. So a seed always gives the same run, and a timeout
costs no real time.
"""

import dataclasses
import heapq
import itertools
import random
import threading

TIMEOUT = 1.0
STORAGE_OPERATIONS = ["stat", "list", "read", "read_current", "write", "replace", "delete", "sync"]
STORE_OPERATIONS = ["check", "get", "multi_get", "set", "compare_set", "add", "delete_key"]
LOOKUPS = ["stat", "list", "read", "read_current"]
# A pause and a lag are well within the timeout, so they must not fail a save.
HARMLESS = {"pause", "lag"}
FAULTS = {
    "pause": STORAGE_OPERATIONS + STORE_OPERATIONS,
    "stall": STORAGE_OPERATIONS + STORE_OPERATIONS + ["sync", "replace", "delete", "write"] * 2,
    "fail": STORAGE_OPERATIONS + STORE_OPERATIONS + ["replace"] * 2,
    "lose the reply": ["write", "replace", "delete", "set", "compare_set", "add"],
    "arrive late": ["replace"],
    "kill": STORAGE_OPERATIONS + STORE_OPERATIONS + ["write"] * 4,
    "stale": LOOKUPS,
    "lag": ["read"],
}


class Killed(BaseException):
    """Raised by every operation of a rank that has been killed, so that its handlers can do nothing."""


@dataclasses.dataclass
class Rule:
    """Deals one fault to one kind of operation, by chance, a few times in each job."""

    fault: str
    operation: str
    chance: float
    most: int
    within: str = ""
    """Only an operation on a path that holds this text meets the fault."""


@dataclasses.dataclass
class Job:
    number: int
    rules: list
    store_is_in_rank_0: bool
    store_has_ended: bool = False
    dealt: list = dataclasses.field(default_factory=list)

    @property
    def faults(self):
        return {rule.fault for rule in self.dealt}

    @property
    def must_succeed(self):
        """Whether it has met nothing that gives a save a reason to fail. Slow deleting is no such reason."""
        return all(rule.fault in HARMLESS or (rule.fault, rule.operation) == ("stall", "delete") for rule in self.dealt)


class Rank(threading.Thread):
    def __init__(self, world, job, number, program, process=None):
        super().__init__(daemon=True)
        self.world, self.job, self.number, self.program = world, job, number, program
        self.turn = threading.Lock()
        self.turn.acquire()
        self.process = process or self
        """A rank's further threads die with it."""
        self.is_dead = False
        self.at_exit = []
        self.running = 0
        """How many threads its process has. Exit waits for them all."""
        self.process.running += 1

    def run(self):
        self.turn.acquire()
        try:
            self.program(self.number)
        except Killed:
            pass
        except BaseException as error:
            self.world.crashes.append(error)
        process = self.process
        process.running -= 1
        while process.at_exit and (process.is_dead or not process.running):
            process.at_exit.pop()()
        self.world.pass_turn()


def current_rank():
    """`None` on the thread that checks the results, which meets no fault."""
    thread = threading.current_thread()
    return thread if isinstance(thread, Rank) else None


class World:
    """It also stands in for the `time` module."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self.log, self.crashes = [], []
        self._queue, self._order = [], itertools.count()
        self._finished = threading.Semaphore(0)

    def draw_rules(self, faults):
        rules = []
        for fault in self.random.sample(faults, self.random.choice([1, 1, 2, 3])):
            operation, chance = self.random.choice(FAULTS[fault]), self.random.choice([0.03, 0.1, 0.3, 0.6])
            # treeckpt promises to outlast one wrong lookup, and not several that agree.
            rules.append(Rule(fault, operation, chance, 1 if fault == "stale" else self.random.randint(1, 3)))
        return rules

    def start(self, job, size, program):
        for number in range(size):
            (rank := Rank(self, job, number, program)).start()
            self.schedule(self.random.random() / 100, rank)

    def start_thread(self, work, name):
        """A further thread of the calling rank."""
        rank = current_rank()
        (thread := Rank(self, rank.job, rank.number, lambda _: work(), rank.process)).start()
        self.schedule(0, thread)
        return True

    def run(self):
        """Until every rank has ended and every late request has arrived."""
        self.pass_turn()
        assert self._finished.acquire(timeout=120), "the ranks hang"
        if self.crashes:
            raise self.crashes[0]

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.schedule(seconds, rank := current_rank())
        self.pass_turn()
        rank.turn.acquire()

    def sleep_between_polls(self, seconds):
        """Longer than asked, since a wait would otherwise take up most of a run."""
        self.sleep(min(8 * seconds + 0.002, TIMEOUT / 10))

    def schedule(self, seconds, what):
        """Wake a rank, or call a function, after this long."""
        heapq.heappush(self._queue, (self.now + seconds, next(self._order), what))

    def pass_turn(self):
        while self._queue:
            self.now, _, what = heapq.heappop(self._queue)
            if isinstance(what, Rank):
                return what.turn.release()
            what()
        self._finished.release()

    def fault_for(self, operation, subject):
        """Let an operation take its time, and return the fault that it meets, if any."""
        rank = current_rank()
        if rank.process.is_dead:
            raise Killed
        if operation in STORAGE_OPERATIONS or self.random.random() < 0.25:  # Switching threads is the main cost.
            self.sleep(self.random.random() / 1000)
        for rule in rank.job.rules:
            is_open = rule.operation == operation and rule.within in subject and rank.job.dealt.count(rule) < rule.most
            if is_open and self.random.random() < rule.chance:
                rank.job.dealt.append(rule)
                self.log.append(f"{self.now:.3f} rank {rank.number}: {rule.fault} at {operation} {subject}")
                if rule.fault == "kill":
                    rank.process.is_dead = True
                    rank.job.store_has_ended |= rank.number == 0 and rank.job.store_is_in_rank_0
                    raise Killed
                return rule.fault
        return None

    def delay_of(self, fault):
        if fault == "pause":
            return self.random.uniform(0, TIMEOUT / 20)
        return self.random.uniform(0.8, 4) * TIMEOUT if fault in ("stall", "arrive late") else 0
