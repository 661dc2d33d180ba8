"""A run whose directory is on each node's own disk: the steps that the nodes hold together, and their pruning."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple

from treeckpt.errors import CorruptCheckpointError, listed, shown
from treeckpt.folding import numbered
from treeckpt.manager.folder import Folder, score_in
from treeckpt.manager.pruning import Pruner
from treeckpt.peers.recovery import PathInRun, what_is_missing
from treeckpt.peers.survey import (
    Inventories,
    NodeInventory,
    choose_run,
    dead_attempts,
    find_nodes,
    inventory_at,
    newest_save,
    next_origin,
)
from treeckpt.ranks.exchange import Exchange
from treeckpt.saving.pipeline import SaveRequest
from treeckpt.storage import PathLike, Storage, StorageError
from treeckpt.store.commit import remove_attempts
from treeckpt.store.leftovers import remove_leftovers
from treeckpt.store.manifest import Origin, decode_tree

Kind = Literal["whole", "broken", "foreign", "unfinished", "expired"]


class StepOnNodes(NamedTuple):
    """What the nodes have of one step.

    Attributes:
        kind: A broken step has too few copies left, and a foreign one is another run's. Only a whole one counts.
        reason: Why it is broken.
        attempt: The save that stands for the step.
        metadata: That save's metadata, still encoded, if a survey has read it.
        dead: The attempts at its path that can be deleted.
    """

    kind: Kind
    reason: str = ""
    attempt: str | None = None
    metadata: Any = None
    dead: Collection[str] = ()


class RunOnNodes(NamedTuple):
    """What a survey has found.

    Attributes:
        origin: That of the next save.
        faults: Why a node's folder could not be listed, by the node's first rank.
        outvoted: The first ranks of the nodes that by themselves would have resumed another run.
    """

    origin: Origin
    steps: dict[int, StepOnNodes]
    faults: dict[int, str]
    outvoted: list[int]


class NodeFolder(Folder):
    """Only `survey` communicates. The other methods answer from the last survey, and before one from this node's disk.

    Attributes:
        acts_for_node: Whether this is its node's first rank, which deletes the node's old files.
    """

    is_on_nodes = True

    def __init__(self, storage: Storage, backing: str | None) -> None:
        super().__init__(storage)
        self._backing = backing
        self.acts_for_node = False
        self._origin: Origin | None = None
        self._steps: dict[int, StepOnNodes] = {}
        self._faults: dict[int, str] = {}
        self._outvoted: list[int] = []
        self._damaged: dict[str | None, str] = {}
        """The attempts in which a restore has found every copy of some bytes damaged, which no survey can see."""

    def survey(self, exchange: Exchange) -> None:
        self.acts_for_node = exchange.rank in find_nodes(exchange, self.storage)
        report: dict[int, NodeInventory] | str | None = None
        if self.acts_for_node:
            try:
                report = {step: inventory_at(self.at(step)) for step in super().numbered()}
            except StorageError as error:  # A node whose disk has failed holds nothing.
                report = str(error)
        self._origin, self._steps, self._faults, self._outvoted = exchange.agree(report, self._judge)

    def numbered(self) -> list[int]:
        known = {step for step, found in self._steps.items() if found.kind != "expired"}
        with contextlib.suppress(StorageError):
            return sorted({*known, *super().numbered()})
        return sorted(known)

    def is_committed(self, step: int) -> bool:
        if self._origin is None:
            return super().is_committed(step)
        known = self._steps.get(step)
        return known is not None and known.kind == "whole"

    def find(self, step: int | None) -> int | None:
        # `Folder.find` also looks at this rank's own disk, which may be one that has failed.
        return self.latest() if step is None and self._faults else super().find(step)

    def read_score(self, step: int, metric: str) -> float:
        known = self._steps.get(step)
        if known is None or known.metadata is None:
            return super().read_score(step, metric)
        return score_in(decode_tree(known.metadata, lambda *_: None), metric)

    def source_at(self, step: int) -> PathLike:
        assert self._origin is not None
        return PathInRun(self.at(step).path, self._origin.run)

    def request_at(self, step: int, request: SaveRequest) -> SaveRequest:
        replaces = step in self.of_kind("broken", "foreign")
        return dataclasses.replace(request, origin=self._origin, overwrite=request.overwrite or replaces)

    def passed_over(self, chosen: int | None, step: int | None) -> list[str]:
        def is_wanted(number: int) -> bool:
            return (chosen is None or number > chosen) if step is None else number == step

        path, steps = shown(self.storage.path), self._steps
        broken = [number for number in reversed(self.of_kind("broken")) if is_wanted(number)]
        notes = [f"Step {number} of {path} has too few copies left: {steps[number].reason}" for number in broken[:4]]
        if broken and chosen is None:
            others = listed(map(str, reversed(self.of_kind("whole"))))
            advice = (
                f"These steps are whole: {others}."
                if others
                else "No step is whole. Run the job on the nodes that have the files, or delete the directory on every "
                "node to start afresh."
            )
            raise CorruptCheckpointError(" ".join([*notes, advice]))
        for rank, fault in list(self._faults.items())[:4]:
            notes.append(f"The node of rank {rank} counts as lost. {fault}.")
        if self._faults and chosen is None:
            raise StorageError(" ".join([*notes, "It may hold steps, so the manager does not take the run for new."]))
        if self._outvoted:
            notes.append(f"The nodes of {numbered('rank', self._outvoted)} last saved another run than most nodes.")
        if foreign := [str(number) for number in self.of_kind("foreign") if is_wanted(number)]:
            notes.append(
                f"Some nodes have steps of another run in {path}, which stay until they are deleted or this run saves "
                f"the same steps: {listed(foreign)}."
            )
        return notes

    def pass_over(self, step: int, error: CorruptCheckpointError) -> None:
        self._damaged[self._steps[step].attempt] = str(error)

    def why_not_here(self, step: int) -> str | None:
        known, path = self._steps.get(step), shown(self.at(step).path)
        if known is None:
            return None
        if known.kind == "foreign":
            return f"{path} was saved by another run."
        if known.kind == "broken":
            return f"{path} has too few copies left: {known.reason}"
        if known.kind == "whole" and known.attempt is not None:
            # A node that was away may have nothing there, or an earlier save of the same step.
            saved = inventory_at(self.at(step)).saved
            if saved is None or saved.attempt != known.attempt:
                return f"{path} lacks the latest save of this step, which only other nodes hold."
        return None

    def of_kind(self, *kinds: Kind) -> list[int]:
        return sorted(step for step, known in self._steps.items() if known.kind in kinds)

    def dead_attempts(self) -> dict[int, Collection[str]]:
        return {step: known.dead for step, known in self._steps.items() if known.dead}

    def note(self, step: int, kind: Kind) -> None:
        """Keep up with this job's own saving and pruning. Another thread may be reading the steps."""
        self._steps = self._steps | {step: StepOnNodes(kind)}

    def _judge(self, reports: list[dict[int, NodeInventory] | str | None]) -> RunOnNodes:
        def run_of(*nodes: dict[int, NodeInventory]) -> str | None:
            return choose_run(self.storage.path, [report.values() for report in nodes], self._backing)

        by_node = {rank: report for rank, report in enumerate(reports) if isinstance(report, dict)}
        faults = {rank: report for rank, report in enumerate(reports) if isinstance(report, str)}
        run = run_of(*by_node.values())
        if run is None and self._origin is not None:  # One failed listing must not split the run in two.
            run = self._origin.run
        outvoted = [rank for rank, report in by_node.items() if run_of(report) not in (None, run)]
        by_step: dict[int, dict[int, NodeInventory]] = {}
        for rank, report in by_node.items():
            for step, inventory in report.items():
                by_step.setdefault(step, {})[rank] = inventory
        origin = next_origin(
            run, (inventory for report in by_node.values() for inventory in report.values()), self._backing
        )
        steps = {step: self._judge_step(inventories, run) for step, inventories in by_step.items()}
        return RunOnNodes(origin, steps, faults, outvoted)

    def _judge_step(self, inventories: Inventories, run: str | None) -> StepOnNodes:
        dead = dead_attempts(inventories)
        if (found := newest_save(inventories, run)) is not None:
            attempt = found.saved.attempt
            reason = f"{what_is_missing(found)}." if found.missing else self._damaged.get(attempt, "")
            return StepOnNodes("broken" if reason else "whole", reason, attempt, found.saved.metadata, dead)
        if any(inventory.saved is not None for inventory in inventories.values()):
            return StepOnNodes("foreign")
        faults = [inventory.fault for inventory in inventories.values() if inventory.fault is not None]
        return StepOnNodes("broken", faults[0]) if faults else StepOnNodes("unfinished", dead=dead)


class NodePruner(Pruner):
    """Every rank runs this. All reach the same result from the survey before the save, so they need not meet."""

    _folder: NodeFolder

    def after_commit(self, just_saved: int, announce: Callable[[], None]) -> None:
        self._folder.note(just_saved, "whole")
        super().after_commit(just_saved, announce)

    def _remove_all_leftovers(self) -> None:
        if self._folder.acts_for_node:
            for step, attempts in self._folder.dead_attempts().items():
                with self._noting_failure():
                    remove_attempts(self._folder.at(step), attempts)
            self._report(f"What earlier saves left in {self._folder.storage.path} could not all be deleted.")

    def _prune(self, just_saved: int) -> None:
        folder, retention = self._folder, self._retention
        whole = folder.of_kind("whole")
        broken = [step for step in folder.of_kind("broken") if step < just_saved]
        scores = {}
        if retention.keep_best:
            scores = {step: folder.score(step, retention.best_metric) for step in [*whole, *broken]}
        expired = retention.expired(whole, {step: scores[step] for step in whole if step in scores}, just_saved)
        # A broken step takes no whole one's place. Its node may come back, so it stays as long as a whole one would.
        expired += [step for step in retention.expired([*whole, *broken], scores, just_saved) if step in broken]
        for step in expired:
            if folder.acts_for_node:
                self._delete_unless_in_use(step)
            folder.note(step, "expired")
        for step in folder.of_kind("unfinished"):
            if step < just_saved and folder.acts_for_node:
                with self._noting_failure():
                    remove_leftovers(folder.at(step))
                    folder.at(step).remove_if_empty()
        self._report(f"Step {just_saved} is saved, but older steps could not all be deleted.")
