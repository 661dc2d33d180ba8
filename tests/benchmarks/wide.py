"""Simulated: rank 0's work in saving a 70B model and Adam on up to 4,096 ranks.

Rank 0 runs the real negotiation, planner and manifest code. The other ranks' messages are made from its own, with
their boxes, and go through the same encoding as on the wire and through a TCPStore on loopback. The store has no other
client, and no array is written.
"""

import argparse
import pickle
import socket
import statistics
import tempfile
import time
import zlib

import torch
import torch.distributed as dist

import treeckpt
from treeckpt.layout.box import Box
from treeckpt.ranks.exchange import CommonMessage, Exchange
from treeckpt.saving import pipeline
from treeckpt.saving.description import Checksums
from treeckpt.store.writer import WriteReport, pack_chunk_bytes
from treeckpt.tree.leaf import LazyArray
from treeckpt.workers import uncollected


def llama(layers):
    width, hidden, keys, words = 8192, 28672, 1024, 128256
    block = {"q": (width, width), "k": (keys, width), "v": (keys, width), "o": (width, width), "up": (hidden, width)}
    block |= {"gate": (hidden, width), "down": (width, hidden), "norm1": (width,), "norm2": (width,)}
    shapes = {f"layers.{layer}.{name}.weight": shape for layer in range(layers) for name, shape in block.items()}
    return {"embed.weight": (words, width), **shapes, "norm.weight": (width,), "head.weight": (words, width)}


def rows(shape, rank, ranks):
    """FSDP2's shard."""
    step = -(-shape[0] // ranks)
    box = Box((rank * step, *[0] * len(shape[1:])), (min((rank + 1) * step, shape[0]), *shape[1:]))
    return (box,) if box.size > 0 else ()


class Shard(LazyArray):
    dtype_name = "float32"

    def __init__(self, shape, ranks):
        self.shape, self.held = shape, rows(shape, 0, ranks)

    def fill(self, box, out):
        raise AssertionError("planning must not read shards that one rank holds")


class Simulated(Exchange):
    def __init__(self, size, shapes, store):
        self.size, self.shapes, self.store = size, shapes, store
        self.received, self.served, self.excluded = 0, 0, 0.0

    def agree(self, value, decide):
        start, keys = time.perf_counter(), [str(rank) for rank in range(1, self.size)]
        for key in keys:
            self.store.set(key, zlib.compress(pickle.dumps(self.message(value, int(key))), 1))
        assert self.store.check(keys)
        self.excluded += time.perf_counter() - start  # The other ranks do this, each on its own processor.
        wire = self.store.check(keys) and self.store.multi_get(keys)
        decision = decide([value, *(pickle.loads(zlib.decompress(data)) for data in wire)])
        self.store.set("reply", reply := zlib.compress(pickle.dumps(decision), 1))
        self.received += sum(map(len, wire))
        self.served += len(reply) * len(keys)
        return decision

    def message(self, value, rank):
        match value:
            case pipeline.RankStructure():  # Only rank 0 is asked for what all have in common.
                return pipeline.RankStructure(None, [rows(shape, rank, self.size) for shape in self.shapes])
            case CommonMessage(version, _, Checksums(shards, keys, unsaved)):
                return CommonMessage(
                    version, None, Checksums(shards, {path: {rank: own[0]} for path, own in keys.items()}, unsaved)
                )
        return value


def tree_of_rank_0(shapes, ranks):
    slots = {
        name: {"step": torch.tensor(1.0), "exp_avg": Shard(s, ranks), "exp_avg_sq": Shard(s, ranks)}
        for name, s in shapes.items()
    }
    groups = [{"lr": 1e-4, "params": dict.fromkeys(shapes, True)}]
    tree = {"model": {name: Shard(shape, ranks) for name, shape in shapes.items()}, "rng": treeckpt.RNG()}
    tree["optimizer"] = {"state": slots, "param_groups": groups}
    return tree


def loopback_store():
    listener = socket.create_server(("127.0.0.1", 0))
    return dist.TCPStore("127.0.0.1", listener.getsockname()[1], is_master=True, master_listen_fd=listener.detach())


@uncollected()  # As `save` is.
def simulate(ranks, layers=80):
    shapes, options = llama(layers), treeckpt.Options()
    tree, store, result = tree_of_rank_0(shapes, ranks), loopback_store(), {}
    pipeline._agreements.clear()
    for name in ("first", "reused"):
        with tempfile.TemporaryDirectory() as folder:
            world, start = Simulated(ranks, list(dict.fromkeys(shapes.values())), store), time.perf_counter()
            run = pipeline.SaveRun(world, options)
            run.request = pipeline.request_for(tree, folder, options)
            plan, _ = run.assign(*run.compare(lambda: None))
        data = run.manifest(plan, [WriteReport("0" * 32, 0)] * ranks).dump()
        result |= {
            f"{name} seconds": time.perf_counter() - start - world.excluded,
            f"{name} bytes": world.received,
        }
        result[f"{name} served"] = world.served

    # Each rank's files, packed as the writer packs them. The busiest reader opens the files that its blocks are in.
    limit = pack_chunk_bytes(options, ranks)
    files, packs, used = [0] * ranks, [0] * ranks, [limit] * ranks
    sizes = {layout: [4 * box.size for box in layout.boxes] for layout in {record.layout for record in plan.arrays}}
    for record in plan.arrays:
        for writer, nbytes in zip(record.layout.writers, sizes[record.layout], strict=True):
            if record.folder:
                files[writer] += 1
            elif used[writer] + nbytes > limit:
                packs[writer], used[writer] = packs[writer] + 1, nbytes
            else:
                used[writer] += nbytes
    described = sum(bool(record.folder) for record in plan.arrays) + ranks
    shared = {writer for record in plan.arrays if not record.layout.shape for writer in record.layout.writers}
    opened = max(map(sum, zip(files, packs, strict=True))) + 2 * len(shared) + 1
    return result | {"manifest": len(data), "files": sum(files) + sum(packs) + described + ranks + 1, "opened": opened}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    layers = max(1, round(80 * parser.parse_args().scale))
    print("Simulated: a 70B model and Adam in fp32, sharded by rows.\n")
    names = "Ranks|First plan|Reused plan|To rank 0, first|Reused|From the store, first|Reused|Manifest|Files"
    print(f"| {names.replace('|', ' | ')} | Opened by a reader |\n" + "|---" * 10 + "|")
    for ranks in (8, 64, 512, 1024, 4096):
        runs = [simulate(ranks, layers) for _ in range(3)]
        found = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        cells = [f"{found[f'{name} seconds']:.2f} s" for name in ("first", "reused")]
        sizes = "first bytes", "reused bytes", "first served", "reused served", "manifest"
        cells += [f"{found[name] / 1e6:.2f} MB" for name in sizes]
        print(f"| {ranks:,} | {' | '.join(cells)} | {found['files']:,} | {found['opened']:,} |", flush=True)


if __name__ == "__main__":
    main()
