"""Simulated: placing the copies of a 70B model and Adam on 4,096 ranks, and planning the restore after a node is lost.

Rank 0 runs the real planner, placement and recovery code, on messages that are made as in `wide.py`. The ranks' links
are counted from those plans. No array is written.
"""

import argparse
import tempfile
import time
from collections import Counter
from functools import partial

import treeckpt
from tests.benchmarks.measure import table
from tests.benchmarks.wide import Simulated, llama, loopback_store, rows, tree_of_rank_0
from treeckpt.layout.box import Box
from treeckpt.peers.recovery import agree_on_recovery
from treeckpt.peers.storage import sources_for
from treeckpt.peers.survey import NodeInventory, ranks_by_first, summary_at
from treeckpt.saving import pipeline
from treeckpt.saving.copies import NodeParticipant, NodesBeforeSave, WrittenShare, manifest_source
from treeckpt.store.manifest import MANIFEST, Manifest, Origin
from treeckpt.store.writer import WriteReport
from treeckpt.workers import uncollected


class SimulatedNodes(Simulated):
    reports = None

    def message(self, value, rank):
        if isinstance(value, NodeInventory | WrittenShare):
            return self.reports[rank]
        return None if isinstance(value, bytes) else super().message(value, rank)

    def timed(self, function, *arguments):
        """The result, and the seconds that are rank 0's own."""
        start, excluded = time.perf_counter(), self.excluded
        return function(*arguments), time.perf_counter() - start - (self.excluded - excluded)


def most_links(pairs):
    """The most ranks that one rank reads from, and the most that read from one."""
    pairs = {(reader, holder) for reader, holder in pairs if reader != holder}
    return [max(Counter(ends).values()) for ends in zip(*pairs, strict=True)]


@uncollected()
def simulate(ranks, per_node=8, layers=80):
    shapes, options = llama(layers), treeckpt.Options(local_copies=2)
    world = SimulatedNodes(ranks, list(dict.fromkeys(shapes.values())), loopback_store())
    pipeline._agreements.clear()
    with tempfile.TemporaryDirectory() as folder:
        run = pipeline.SaveRun(world, options)
        run.request = pipeline.request_for(tree_of_rank_0(shapes, ranks), folder, options)
        storage = run.request.storage
        (plan, attempt), planning = world.timed(lambda: run.assign(*run.compare(lambda: None)))

        layouts, sizes = Counter(record.layout for record in plan.arrays), [0] * ranks
        for layout, count in layouts.items():
            for box, writer in zip(layout.boxes, layout.writers, strict=True):
                sizes[writer] += 4 * box.size * count
        world.reports = [
            WrittenShare(
                WriteReport(f"{rank:032x}", size), size, f"{rank:032x}", rank - rank % per_node, per_node, folder
            )
            for rank, size in enumerate(sizes)
        ]
        first = NodeParticipant(world, storage, attempt, None, NodesBeforeSave(Origin("run", 1, None), [], []))
        orders, placing = world.timed(world.agree, world.reports[0], partial(first.plan, partial(run.manifest, plan)))
        saving = [(rank, writer) for rank, writers in enumerate(orders.fetches) for writer in writers]
        saving += [(own[0], manifest_source(orders.nodes, node)) for node, own in enumerate(orders.nodes) if node]

        storage.write(MANIFEST, first.manifest)
        saved, shares = summary_at(storage)[0], [{} for _ in orders.nodes]
        for rank, holders in enumerate(Manifest.parse(first.manifest, MANIFEST).local.holders):
            for node in holders:
                shares[node][rank] = frozenset()
        disks = [sum(sizes[rank] for rank in held) for held in shares]

        del shares[len(shares) // 3]  # This node is lost, and the job resumes on the others.
        world.size = ranks - per_node
        world.reports = [None] * world.size
        world.reports[::per_node] = [NodeInventory(saved, True, None, {attempt: held}, frozenset()) for held in shares]
        recovery, recovering = world.timed(agree_on_recovery, storage, world, world.reports[0], None)

    nodes, restoring = ranks_by_first([rank // per_node for rank in range(world.size)]), []
    for rank in range(world.size):
        writers = set()
        for layout in layouts:
            for box in rows(layout.shape, rank, world.size) if layout.shape else [Box.whole(())]:
                writers.update(layout.writers[number] for number, _ in layout.touching(box))
        restoring += [(rank, sources_for(rank, recovery.locations[writer], nodes)[0]) for writer in writers]
    return {
        "seconds": {"blocks": planning, "copies": placing, "recovery": recovering},
        "save links": most_links(saving),
        "restore links": most_links(restoring),
        "fullest disk": max(disks) * len(disks) / sum(disks),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    layers, lines = max(1, round(80 * parser.parse_args().scale)), []
    for ranks in (64, 512, 4096):
        found = simulate(ranks, layers=layers)
        links = [f"{reads}, {read_by}" for reads, read_by in (found["save links"], found["restore links"])]
        seconds = [f"{seconds:.2f} s" for seconds in found["seconds"].values()]
        lines.append([f"{ranks:,}", *seconds, *links, f"{found['fullest disk']:.2f}"])
    print("Simulated: 8 ranks on each node. Links: the most ranks that one reads from, and that read from one.\n")
    header = ["Plan of blocks", "Plan of copies", "Plan of recovery", "Links in a save", "Links in a restore"]
    table(["Ranks", *header, "Fullest disk over the mean"], lines)


if __name__ == "__main__":
    main()
