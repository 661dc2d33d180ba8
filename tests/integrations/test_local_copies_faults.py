"""Local copies where a node's disk or network fails, where runs are mixed, and with overlapped snapshots."""

import contextlib
import os
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import treeckpt
from tests.helpers import assert_same, counting
from tests.launch import launch
from tests.long_runs.scenes import stalled, stalled_until_awaited
from tests.long_runs.test_overlap import backward, copy_held_until_awaited, torchs_own, trained
from tests.nodes import Cluster, files_in, flip_bits, once, replace_folder
from treeckpt.peers import links

Warned = treeckpt.CheckpointWarning


def save_steps(job, versions, **arguments):
    with job.manager(**arguments) as manager:
        for step, version in versions.items():
            manager.save(step, job.tree(version))
    dist.barrier()


def backing_at(path, job, **arguments):
    return treeckpt.CheckpointManager(path, options=job.shared, **{"every_steps": 99} | arguments)


@contextlib.contextmanager
def failing_disk(folder):
    """The folder cannot be listed, and nothing in it can be looked up or opened."""

    def failing(function):
        def call(path, *arguments, **keywords):
            if f"{path}/".startswith(f"{folder}/"):
                raise OSError(5, "Input/output error")
            return function(path, *arguments, **keywords)

        return call

    with mock.patch.multiple(os, **{name: failing(getattr(os, name)) for name in ("listdir", "stat", "open")}):
        yield


def a_failed_disk_counts_as_a_lost_node(root):
    job = Cluster(root, "abc")
    save_steps(job, {1: 1, 2: 2, 3: 3}, keep_last=1, backing=backing_at(root / "lasting", job, every_steps=2))
    for node in "ab":
        manager = job.manager(backing=backing_at(root / "lasting", job))
        with failing_disk(root / node):
            job.restores(3, "3")
            with pytest.warns(Warned, match="Input/output error.*takes step 3"):
                job.resumes(manager, 3)
            with pytest.warns(Warned, match="Input/output error.*takes step 2"):
                job.require(manager.restore(job.tree(0), 2), 2)


def a_folder_that_cannot_be_listed_is_not_a_new_run(root):
    def listing_fails(path):
        if path == str(job.folder):
            raise OSError(24, "Too many open files")
        return listdir(path)

    job, listdir = Cluster(root, "aaa", copies=1), os.listdir
    save_steps(job, {1: 1})
    with job.manager(keep_last=1) as manager:
        with mock.patch.object(os, "listdir", listing_fails), pytest.raises(OSError, match="Too many open files"):
            manager.restore_or_init(job.tree(0))
        job.resumes(manager, 1)
        with mock.patch.object(os, "listdir", listing_fails):
            manager.save(2, job.tree(2))
            manager.wait()
        manager.save(3, job.tree(3))
    dist.barrier()
    assert os.listdir(job.folder) == ["3"]


def a_run_that_is_outvoted_is_named_whatever_its_steps(root):
    job = Cluster(root, "abc", copies=3)
    save_steps(job, {1: 1, 2: 2})
    save_steps(Cluster(root / "other", "aaa", copies=1), {2: 20})
    once(replace_folder, root / "c", root / "other" / "a")
    with job.manager() as manager:
        with pytest.warns(Warned, match="rank 2 last saved another run.*takes step 2"):
            job.resumes(manager, 2)
        manager.save(3, job.tree(3))
        job.resumes(manager, 3)


def a_run_that_got_its_backing_later_belongs_to_that_backing(root):
    job = Cluster(root, "abc")
    save_steps(job, {1: 1})
    save_steps(job, {2: 2}, backing=backing_at(root / "first", job))
    with pytest.warns(Warned, match="another run.*starts afresh"):
        assert job.manager(backing=backing_at(root / "second", job)).restore_or_init(job.tree(0))[1] is None
    job.resumes(job.manager(backing=backing_at(root / "first", job)), 2)


def nothing_of_a_damaged_step_stays_in_the_template(root):
    def module(version, *names):
        return torch.nn.ParameterDict({name: counting(256, start=version) for name in names})

    job = Cluster(root, "abc")
    with job.manager() as manager:
        manager.save(1, module(1, "body"))
        manager.save(2, module(2, "body", "head"))
    once(flip_bits, root, "2/*/*-head/c.*")
    with pytest.raises(treeckpt.CheckpointError, match=r"Step 2 .* is damaged.*step 1 .*lacks head"):
        job.manager().restore_or_init(module(0, "body", "head"), allow_missing=True)

    once(flip_bits, root, "2/*/*-body/c.*")
    with pytest.warns(Warned, match="takes step 1") as warned:
        restored, _ = job.manager().restore_or_init(module(0, "body", "new"), allow_missing=True, allow_extra=True)
    assert "partly filled" not in str(warned[0].message)
    assert_same(dict(restored.state_dict()), {"body": counting(256, start=1), "new": counting(256)})


def opening_waits_for_the_save_to_the_backing(root):
    job = Cluster(root, "abc")
    lasting = backing_at(root / "lasting", job, every_steps=1)
    with job.manager(every_steps=99, backing=lasting) as manager:
        with stalled_until_awaited():
            manager.save(1, job.tree(1))
            assert lasting.open()["version"] == 1
        with stalled_until_awaited():
            manager.save(2, job.tree(2))
            assert manager.open()["version"] == 2
        with stalled_until_awaited():
            manager.save(3, job.tree(3))
            assert list(manager.stats("small")) == [1, 2, 3]


def overlapped_saves_to_both(root):
    job, state = Cluster(root, "abc", overlap=True), trained()
    lasting, expected = backing_at(root / "lasting", job, every_steps=2), {}
    with job.manager(backing=lasting) as manager:
        for step in (1, 2, 3):
            expected[step] = torchs_own(state)
            with copy_held_until_awaited() as go:
                manager.save(step, state)
                backward(state)
                assert not go.is_set()
                state["optimizer"].step()
        manager.wait()
        lasting.wait()
        dist.barrier()
        before = files_in(root)
        dist.barrier()

        for step, then_step in [(4, False), (6, True)]:
            with stalled(), torch.no_grad():
                manager.save(step, state)
                if job.rank == 1:
                    state["model"][0].weight.mul_(1)
                if then_step:
                    state["optimizer"].step()
            for one in (manager, lasting):
                with pytest.raises(treeckpt.CheckpointError, match=r"has written to model\.0\.weight"):
                    one.wait()
            dist.barrier()
            assert files_in(root) == before
            dist.barrier()
    once(shutil.rmtree, root / "a")
    for one, step in [(manager, 1), (manager, 2), (manager, 3), (lasting, 2)]:
        assert_same(torchs_own(one.restore(trained(), step)), expected[step])


def a_node_that_cannot_connect_fails_the_call_without_a_wait(root):
    def refusing(meeting, key):
        if meeting._prefix.endswith(f"-{job.rank}") and key.endswith("/0"):
            raise RuntimeError("Connection refused")
        return get(meeting, key)

    Cluster(root, "abc").save(1)
    job, get = Cluster(root, "xbc"), links._Rendezvous.get
    with (
        mock.patch.object(links._Rendezvous, "get", refusing),
        pytest.raises(treeckpt.CheckpointError, match=r"Connection refused.*GLOO_SOCKET_IFNAME"),
    ):
        job.restores(1)
    job.restores(1)


SCENARIOS = [
    a_failed_disk_counts_as_a_lost_node,
    a_folder_that_cannot_be_listed_is_not_a_new_run,
    a_run_that_is_outvoted_is_named_whatever_its_steps,
    a_run_that_got_its_backing_later_belongs_to_that_backing,
    nothing_of_a_damaged_step_stays_in_the_template,
    opening_waits_for_the_save_to_the_backing,
    overlapped_saves_to_both,
    a_node_that_cannot_connect_fails_the_call_without_a_wait,
]


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_on_three_ranks(tmp_path, scenario):
    launch(3, scenario, tmp_path)


def save_and_lose_a_node(root):
    Cluster(root, "abc", copies=3, timeout=30).save(1)
    Cluster(root, "xyc", timeout=30).restores(1)


@pytest.mark.parametrize("variable", ["TORCH_GLOO_LAZY_INIT", "GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER"])
def test_copies_travel_under_gloos_settings_for_wide_jobs(tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    launch(3, save_and_lose_a_node, tmp_path)
