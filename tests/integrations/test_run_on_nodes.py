"""The view and the statistics of a run whose steps lie on the nodes' own disks."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import treeckpt
from tests.launch import launch
from tests.nodes import Cluster, once, replace_folder


def tree(value, *, broken=False):
    """Each of three ranks has one element of each layer. The NaN is in the last rank's, of layer 1."""
    rank = dist.get_rank()
    values = [value, torch.nan if broken and rank == 2 else value]
    return {"layers": [treeckpt.Sharded(torch.tensor([float(one)]), (3,), (rank,)) for one in values]}


def a_part_is_named_and_the_backing_is_read(root):
    job = Cluster(root, "abc")
    lasting = treeckpt.CheckpointManager(root / "lasting", every_steps=2, options=job.shared)
    with job.manager(keep_last=3, backing=lasting) as manager:
        for step in range(1, 6):
            manager.save(step, tree(step, broken=step >= 4))
    dist.barrier()
    view = repr(treeckpt.show(manager))
    assert "3 steps" in view and "pruned" not in view and "only a part of steps 3-5" in view
    stats = manager.stats()
    assert {step: found.nonfinite for step, found in stats.items()} == {2: [], 4: ["layers.1"]}
    assert stats[2]["layers.0"].norm == pytest.approx(2 * 3**0.5)
    assert "partly on other nodes: steps 3,5." in repr(stats) and "unreadable" not in repr(stats)
    assert list(manager.stats(steps=[4])) == [4]


def other_saves_are_not_taken_for_the_runs(root):
    def run(folder, steps, value, **arguments):
        with Cluster(folder, "abc", copies=3).manager() as manager:
            for step in steps:
                manager.save(step, tree(value), **arguments)

    run(root / "other", [9], 100)
    run(root, [1, 2], 1)
    once(replace_folder, root / "earlier", root / "a" / "2")
    run(root, [2, 3], 2, force=True)
    once(replace_folder, root / "a" / "2", root / "earlier")
    once(replace_folder, root / "a" / "9", root / "other" / "a" / "9")
    once(shutil.rmtree, root / "a" / "1")

    with Cluster(root, "abc", copies=3).manager() as manager, pytest.warns(treeckpt.CheckpointWarning, match="another"):
        assert manager.restore_or_init(tree(0))[1] == 3
    stats = manager.stats()
    largest = {step: found["layers.0"].max for step, found in stats.items()}
    if dist.get_rank() == 0:
        assert largest == {3: 2}
        for view in repr(stats), repr(treeckpt.show(manager)):
            assert "9 was saved by another run" in view and view.count("only other nodes hold") == 2
        with pytest.raises(treeckpt.CheckpointError, match="only other nodes hold"):
            manager.open(2)
    else:
        assert largest == {1: 1, 2: 2, 3: 2}


def both_runs(root):
    a_part_is_named_and_the_backing_is_read(root / "parts")
    other_saves_are_not_taken_for_the_runs(root / "mixed")


def shown(folder):
    command = [sys.executable, "-m", "treeckpt", "show", folder, "--stats", "--json"]
    done = subprocess.run(command, capture_output=True, check=False)
    return done.returncode, json.loads(done.stdout)


def test_the_broken_layer_of_a_run_on_three_nodes_is_found(tmp_path):
    launch(3, both_runs, tmp_path)
    status, found = shown(tmp_path / "parts" / "a")
    assert status == 1 and [step["state"] for step in found["steps"]] == ["partial"] * 3
    for node in "abc":
        shutil.copytree(tmp_path / "parts" / node, tmp_path / "copy", dirs_exist_ok=True)
    status, found = shown(tmp_path / "copy")
    assert status == 0 and found["first_nonfinite"] == {"step": 4, "paths": ["layers.1"]}
