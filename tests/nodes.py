"""Helps tests to treat folders as nodes, and groups of a launch's ranks as jobs."""

import functools
import shutil

import torch
import torch.distributed as dist

import treeckpt
from tests.helpers import assert_same, counting

ROWS, COLUMNS = 24, 64


@functools.cache
def first_ranks(size):
    """Every rank of the launch must call this, also one that is not in the group."""
    return dist.new_group(list(range(size)))


class Cluster:
    """A job on the first ranks of a launch. `nodes` has a letter for each rank, which names its node's folder."""

    def __init__(self, root, nodes, copies=2, **settings):
        self.root, self.size, self.rank = root, len(nodes), dist.get_rank()
        group = first_ranks(self.size)
        self.is_member = self.rank < self.size
        if self.is_member:
            self.folder = root / nodes[self.rank]
            self.shared = treeckpt.Options(group=group, chunk_bytes=1024, pack_below=256, **settings)
            self.options = treeckpt.Options(**vars(self.shared) | {"local_copies": copies})

    def tree(self, version, *, by_columns=False):
        """Sharded, replicated, packed, empty and plain leaves, in which every element is different."""
        whole = expected_tree(version)
        dim, length = (1, COLUMNS) if by_columns else (0, ROWS)
        start, stop = (length * edge // self.size for edge in (self.rank, self.rank + 1))
        own = whole["sharded"].narrow(dim, start, stop - start).clone()
        return whole | {"sharded": treeckpt.Sharded(own, (ROWS, COLUMNS), (0, start) if by_columns else (start, 0))}

    def require(self, restored, version, **layout):
        expected = self.tree(version, **layout)
        assert_same(restored["sharded"].local, expected.pop("sharded").local)
        assert_same({key: restored[key] for key in expected}, expected)

    def save(self, version, name="saved", **arguments):
        if self.is_member:
            treeckpt.save(self.tree(version), self.folder / name, options=self.options, **arguments)
        dist.barrier()

    def restores(self, version, name="saved", **layout):
        if self.is_member:
            restored = treeckpt.restore(self.tree(-1, **layout), self.folder / name, options=self.options)
            self.require(restored, version, **layout)
        dist.barrier()

    def manager(self, **arguments):
        return treeckpt.CheckpointManager(self.folder, options=self.options, **arguments)

    def resumes(self, manager, step, version=None):
        restored, found = manager.restore_or_init(self.tree(-1))
        assert found == step
        self.require(restored, step if version is None else version)


def expected_tree(version):
    start = 100_000 * version
    return {
        "sharded": counting(ROWS, COLUMNS, start=start),
        "replicated": counting(32, 32, dtype=torch.int64, start=start),
        "small": counting(5, start=start),
        "frozen": counting(64, 16),
        "empty": torch.zeros(0, 3),
        "version": version,
    }


def once(function, *arguments, **settings):
    """Change the disks on rank 0, while no rank is in a call."""
    dist.barrier()
    if dist.get_rank() == 0:
        function(*arguments, **settings)
    dist.barrier()


def replace_folder(target, source):
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip_bits(folder, pattern="c.*"):
    for path in folder.rglob(pattern):
        path.write_bytes(bytes(byte ^ 1 for byte in path.read_bytes()))
