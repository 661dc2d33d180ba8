"""Real ranks with a folder for each node: `Options(local_copies=)` and `CheckpointManager(backing=)`."""

import contextlib
import ctypes
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import treeckpt
from tests.helpers import assert_same, counting
from tests.launch import Died, launch
from tests.nodes import Cluster, expected_tree, files_in, flip_bits, once, replace_folder
from tests.ranks.layouts import state_of, train
from treeckpt.errors import SettingError
from treeckpt.peers.links import PeerLinks
from treeckpt.saving.snapshot import StagingMemory
from treeckpt.storage import StorageError
from treeckpt.storage.local import LocalStorage

Corrupt, Warned = treeckpt.CorruptCheckpointError, treeckpt.CheckpointWarning


def same_on_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values == [value] * len(values)


def any_nodes_may_go(root):
    for nodes, copies, compression in [("abcd", 2, None), ("abcd", 3, "zstd"), ("abac", 2, None)]:
        saved = root / f"{nodes}{copies}"
        Cluster(saved, nodes, copies, compression=compression).save(1)
        for lost in itertools.combinations(sorted(set(nodes)), copies - 1):
            left = "".join(sorted(set(nodes) - set(lost)))
            Cluster(saved, left).restores(1)
            Cluster(saved, f"x{left}y"[:4], share_reads="a" in lost).restores(1, by_columns=True)
            once(replace_folder, root / "damaged", saved)
            for node in lost:
                once(flip_bits, root / "damaged" / node)
            Cluster(root / "damaged", nodes).restores(1)
        assert not (saved / "x").exists()


def every_kind_of_damage_is_passed_over(root):
    def each(pattern, action):
        return lambda folder: [action(path) for path in list(folder.rglob(pattern))]

    Cluster(root / "sound", "abc").save(1)
    for damage in [
        *(each(name, os.unlink) for name in ("c.*", "index-*", "files-*", "node-*", "treeckpt.json")),
        *(each(name, lambda path: os.truncate(path, 1)) for name in ("c.*", "index-*", "files-*", "treeckpt.json")),
        lambda folder: flip_bits(folder, "index-*"),
        each("c.*", lambda path: (path.unlink(), path.mkdir())),
    ]:
        once(replace_folder, root / "damaged", root / "sound")
        once(damage, root / "damaged" / "a")
        Cluster(root / "damaged", "abc").restores(1)
    once(replace_folder, root / "damaged", root / "sound")
    for node, name in [("a", "*-sharded/c.0.0"), ("b", "*-sharded/c.1.0")]:  # Both copies of rank 0's files.
        once(each(name, os.unlink), root / "damaged" / node)
    Cluster(root / "damaged", "abc").restores(1)


def a_rank_reads_its_own_disk_first(root):
    job = Cluster(root, "aabb", copies=1)
    job.save(1)
    with mock.patch.object(PeerLinks, "read_into", autospec=True, side_effect=PeerLinks.read_into) as asked:
        restored = treeckpt.restore(job.tree(0)["sharded"], job.folder / "saved", at="sharded", options=job.options)
        assert not asked.called
        job.restores(1)
        assert asked.called
    assert_same(restored.local, job.tree(1)["sharded"].local)


def too_few_copies(root):
    Cluster(root, "abcd").save(1)
    job = Cluster(root, "xycd")
    template = job.tree(0)
    with pytest.raises(
        Corrupt, match=r"the files that rank 0 wrote.*parts of sharded.*nodes 0-1: .*Nothing was"
    ) as raised:
        treeckpt.restore(template, job.folder / "saved", inplace=True, options=job.options)
    assert same_on_all_ranks(str(raised.value))
    job.require(template, 0)
    with pytest.raises(treeckpt.CheckpointNotFoundError):
        treeckpt.restore(template, job.folder / "other", options=job.options)

    for node in "ab":
        once(flip_bits, root / node, "*-sharded/c.0.0")
    job = Cluster(root, "abcd")
    with pytest.raises(treeckpt.CheckpointError, match=r"Cannot read sharded: .*c\.0\.0 is damaged"):
        treeckpt.restore(template, job.folder / "saved", options=job.options)


def old_and_foreign_files_are_never_mixed_in(root):
    job = Cluster(root, "abcd")
    job.save(1)
    once(shutil.copytree, root / "a", root / "old")
    with pytest.raises(treeckpt.CheckpointExistsError, match="node of rank 1"):
        Cluster(root, "xbcd").save(2)
    job.save(2, overwrite=True)
    assert len(os.listdir(job.folder / "saved")) == 2
    once(replace_folder, root / "a", root / "old")
    job.restores(2)
    with pytest.raises(Corrupt, match="rank 0 wrote"):  # Node a has files of rank 0, but those of the old save.
        Cluster(root, "axcd").restores(2)

    Cluster(root / "other run", "aaaa", copies=1).save(3)  # It is later, and whole on this one node.
    once(replace_folder, root / "a", root / "other run" / "a")
    with pytest.warns(Warned, match="rank 0 hold another run's"):
        job.restores(2)
    Cluster(root / "tie", "aaaa", copies=1).save(4)
    Cluster(root / "tie", "bbbb", copies=1).save(5)
    with pytest.raises(treeckpt.CheckpointError, match="2 different runs"):
        Cluster(root / "tie", "aabb").restores(4)


def fewer_nodes_than_copies(root):
    with pytest.warns(Warned, match="only 2 different folders"):
        Cluster(root, "abab", copies=3).save(1)
    for node in "ab":
        assert_same(
            treeckpt.restore(None, root / node / "saved", options=treeckpt.Options(solo=True)), expected_tree(1)
        )


def other_sources_and_settings(root):
    job = Cluster(root, "abcd")
    treeckpt.save(job.tree(1), root / "ordinary", options=job.shared)
    job.require(treeckpt.restore(job.tree(0), root / "ordinary", options=job.options), 1)
    once(torch.save, {"w": counting(3)}, root / "file.pt")
    assert_same(treeckpt.restore(None, root / "file.pt", options=job.options), {"w": counting(3)})
    job.save(1)
    assert treeckpt.plan(job.tree(0), job.folder / "saved", options=job.options).ok
    unequal = job.options if job.rank else job.shared
    for verb in (treeckpt.save, treeckpt.restore):
        with pytest.raises(treeckpt.RankError, match=r"disagree.*local_copies"):
            verb(job.tree(0), root / "unequal", options=unequal)
    with pytest.raises(treeckpt.CheckpointNotFoundError, match="base"):
        job.save(2, "next", base=job.folder / "mistyped")


def per_rank_values(root):
    def tree(scale):
        norm = torch.nn.BatchNorm1d(2)
        norm.running_mean += scale * (job.rank + 1)
        return {"norm": norm, "own": treeckpt.PerRank(counting(3, start=job.rank) * scale), "rng": treeckpt.RNG()}

    job = Cluster(root, "abcd")
    treeckpt.save_async(tree(1), job.folder / "saved", options=job.options).result()
    job = Cluster(root, "dxba")
    restored = treeckpt.restore(tree(0), job.folder / "saved", options=job.options)
    assert restored["norm"].running_mean.tolist() == [job.rank + 1] * 2
    assert_same(restored["own"].value, counting(3, start=job.rank))
    part = treeckpt.open(root / "c" / "saved")
    assert part["norm.running_mean"].shape == (2,) and part["own.2"].read().tolist() == [2, 3, 4]
    assert treeckpt.verify(root / "c" / "saved").ok and "node 2" in repr(part)
    for path in ("own.0", "norm.running_mean"):
        with pytest.raises(treeckpt.CheckpointError, match="the part that node 2 held"):
            part[path].read()


def a_piece_that_is_damaged_on_its_way_fails_the_save(root):
    def damaging(links, rank, key, out, start):
        size = read_into(links, rank, key, out, start)
        if "/c." in key and job.rank == 2:
            out[0] ^= 1
        return size

    job, read_into = Cluster(root, "abcd"), PeerLinks.read_into
    job.save(1)
    before = files_in(job.folder)
    with (
        mock.patch.object(PeerLinks, "read_into", damaging),
        pytest.raises(treeckpt.CheckpointError, match="on its way"),
    ):
        job.save(2, overwrite=True)
    dist.barrier()
    assert files_in(job.folder) == before


def saves_leave_no_threads_sockets_or_keys_and_never_use_the_training_group(root):
    job, store = Cluster(root, "abcd"), dist.distributed_c10d._get_default_store()

    def counts():
        dist.barrier()
        time.sleep(0.2)
        found = threading.active_count(), psutil.Process().num_fds(), store.num_keys()
        dist.barrier()
        return found

    job.save(1)
    job.restores(1)
    before = counts()
    for version in (2, 3, 4):
        pending = treeckpt.save_async(job.tree(version), job.folder / "saved", overwrite=True, options=job.options)
        for number in range(30):  # A send or a collective of the save's would be matched with one of these.
            dist.all_reduce(total := torch.tensor(number), group=job.options.group)
            assert total == 4 * number
        pending.result()
        job.restores(version)
    after = counts()
    assert all(now <= earlier for now, earlier in zip(after, before, strict=True)), (before, after)


def retention_and_links(root):
    job, heard = Cluster(root, "aabc"), []
    with job.manager(
        keep_last=2, keep_best=1, incremental=True, on_saved=lambda *saved: heard.append(saved)
    ) as manager:
        assert manager.restore_or_init(template := job.tree(0)) == (template, None)
        for step, loss in enumerate([5, 1, 4, 3, 2]):
            assert manager.save(step, job.tree(step), metrics={"loss": loss if job.rank == 0 else -step})
        assert not manager.save(4, job.tree(4))
        with pytest.raises(treeckpt.CheckpointExistsError, match="later than step 2"):
            manager.save(2, job.tree(2))
    dist.barrier()
    assert (manager.steps, manager.best_step, sorted(os.listdir(job.folder))) == ([1, 3, 4], 1, ["1", "3", "4"])
    assert heard == ([] if job.rank else [(step, str(job.folder / str(step))) for step in range(5)])
    frozen, changed = (list(job.folder.glob(f"4/*/*-{name}/c.*")) for name in ("frozen", "sharded"))
    assert {path.stat().st_nlink for path in frozen} == {3} and {path.stat().st_nlink for path in changed} == {1}

    job = Cluster(root, "xbcx")
    with job.manager(keep_last=1, keep_best=1, incremental=True) as manager:
        job.resumes(manager, 4)
        assert (manager.steps, manager.best_step, list(manager.watch(timeout=0))) == ([1, 3, 4], 1, [1, 3, 4])
        manager.save(5, job.tree(5), metrics={"loss": 9})
        job.require(manager.restore(job.tree(0), 1), 1)
    assert manager.steps == [1, 5]


def steps_with_too_few_copies(root):
    job = Cluster(root, "abcd")
    with job.manager() as manager:
        for step in (1, 2, 3, 4):
            manager.save(step, job.tree(step))
    for node in "ab":
        once(shutil.rmtree, root / node / "4")
        once(flip_bits, root / node / "3", "*-sharded/c.0.0")
    with job.manager(keep_last=2) as manager:
        with pytest.warns(Warned, match=r"Step 4 .* rank 0 wrote.*Step 3 .* is damaged.*takes step 2"):
            job.resumes(manager, 2)
        with pytest.raises(Corrupt, match=r"Step 4 .*These steps are whole: 2, 1"):
            manager.restore(job.tree(0), 4)
        assert (manager.steps, manager.latest_step) == ([1, 2], 2)
        assert manager.save(3, job.tree(30))
        with pytest.warns(Warned, match=r"^Step 4 [^.]*\. The manager takes step 3"):
            job.resumes(manager, 3, version=30)
        assert manager.steps == [2, 3] and not (job.folder / "1").exists()
        for step in (5, 6):
            manager.save(step, job.tree(step))
    dist.barrier()
    assert sorted(os.listdir(job.folder)) == ["5", "6"]
    with pytest.raises(Corrupt, match="No step is whole"):
        Cluster(root, "xycd").manager().restore_or_init(job.tree(0))


def a_node_returns_with_another_run(root):
    job, other = Cluster(root, "abcd"), Cluster(root / "other", "aaaa", copies=1)
    for cluster, steps in [(job, {1: 1, 2: 2}), (other, {2: 20, 9: 90})]:
        with cluster.manager() as manager:
            for step, version in steps.items():
                manager.save(step, cluster.tree(version))
    once(replace_folder, root / "a", root / "other" / "a")
    with job.manager(keep_last=1) as manager:
        with pytest.warns(Warned, match=r"another run.*: 9\."):
            job.resumes(manager, 2)
        manager.save(3, job.tree(3))
        manager.wait()
        assert manager.steps == [3] and (root / "a" / "9" / "treeckpt.json").exists()
        manager.save(9, job.tree(9))
        job.resumes(manager, 9)


def with_backing(job, lasting_path, every=4, **arguments):
    lasting = treeckpt.CheckpointManager(lasting_path, every_steps=every, options=job.shared)
    return job.manager(**{"keep_last": 2} | arguments, backing=lasting), lasting


def the_newest_whole_step_of_either(root):
    job = Cluster(root, "abcd")
    manager, lasting = with_backing(job, root / "lasting", every=3, every_steps=2)
    with (
        mock.patch.object(StagingMemory, "snapshot", autospec=True, side_effect=StagingMemory.snapshot) as taken,
        manager,
    ):
        assert [step for step in range(1, 9) if manager.save(step, job.tree(step))] == [2, 3, 4, 6, 8]
    assert (manager.steps, lasting.steps, taken.call_count) == ([6, 8], [3, 6], 5)
    with pytest.raises(treeckpt.CheckpointError, match="closed"):
        lasting.save(9, job.tree(9))

    job = Cluster(root, "axcd")
    manager, _ = with_backing(job, root / "lasting")
    job.resumes(manager, 8)
    job.require(manager.restore(job.tree(0), 3), 3)
    job = Cluster(root, "xycd")
    with pytest.warns(Warned, match=r"Step 8 .* too few copies.*takes step 6 of .*lasting"):
        job.resumes(with_backing(job, root / "lasting")[0], 6)
    job = Cluster(root, "wxyz")
    manager, _ = with_backing(job, root / "lasting")
    assert manager.latest_step == 6 and manager.open()["version"] == 6
    job.resumes(manager, 6)

    job = Cluster(root, "abcd")  # The next experiment has the same local path, and a backing of its own.
    with pytest.warns(Warned, match=r"another run.*starts afresh"):
        assert with_backing(job, root / "next")[0].restore_or_init(job.tree(0))[1] is None
    once(flip_bits, root / "lasting" / "6")
    job = Cluster(root, "wxyz")
    with pytest.raises(Corrupt, match=r"Step 6 is damaged\. The one before it is step 3"):
        with_backing(job, root / "lasting")[0].restore_or_init(job.tree(0))


def a_slow_backing_delays_nothing_until_its_next_step(root):
    def held_up(storage, key, slices):
        if "lasting" in storage.path and "/c." in key:
            assert gate.wait(120)
        return write(storage, key, slices)

    job, gate, write = Cluster(root, "abcd"), threading.Event(), LocalStorage.write_slices
    manager, lasting = with_backing(job, root / "lasting")
    with mock.patch.object(LocalStorage, "write_slices", held_up), manager:
        for step in (4, 5, 6, 7):
            manager.save(step, job.tree(step))
            manager.wait()
            assert (manager.steps[-1], lasting.steps) == (step, [])
        dist.barrier()

        def open_once_saved_locally():
            while not (job.folder / "8" / "treeckpt.json").exists():
                time.sleep(0.01)
            gate.set()

        threading.Thread(target=open_once_saved_locally, daemon=True).start()
        manager.save(8, job.tree(8))
        assert 4 in lasting.steps
    for step in (4, 8):
        assert_same(treeckpt.restore(None, root / "lasting" / str(step), options=job.shared), expected_tree(step))


def a_signal_saves_to_both(root):
    job = Cluster(root, "abcd")
    for watcher in ("local", "lasting"):
        signals = {name: [signal.SIGUSR1] * (name == watcher) for name in ("local", "lasting")}
        first = 10 if watcher == "local" else 20
        lasting = treeckpt.CheckpointManager(
            root / "lasting", every_steps=99, on_signal=signals["lasting"], options=job.shared
        )
        with job.manager(every_steps=99, on_signal=signals["local"], backing=lasting) as manager:
            assert not manager.save(first, job.tree(first))
            if job.rank == 2:
                signal.raise_signal(signal.SIGUSR1)
            assert manager.save(first + 1, job.tree(first + 1)) and manager.preempted
            assert manager.steps[-1] == lasting.steps[-1] == first + 1
            assert not manager.save(first + 2, job.tree(first + 2))


def one_tier_fails_and_the_other_saves(root):
    @contextlib.contextmanager
    def refusing(place):
        def refuse(storage, key, slices):
            if storage.path.startswith(str(place)) and "/c." in key and job.rank == 1:
                raise StorageError("No room")
            return write(storage, key, slices)

        with mock.patch.object(LocalStorage, "write_slices", refuse):
            yield

    job, write = Cluster(root, "abcd"), LocalStorage.write_slices
    manager, lasting = with_backing(job, root / "lasting", every=2)
    with manager:
        with refusing(root / "b"):
            manager.save(1, job.tree(1))
            with pytest.raises(treeckpt.CheckpointError, match="No room"):
                manager.save(2, job.tree(2))
        lasting.wait()
        assert (manager.steps, lasting.steps) == ([], [2])
        with refusing(root / "lasting"):
            manager.save(4, job.tree(4))
            with pytest.raises(treeckpt.CheckpointError, match="No room"):
                manager.save(6, job.tree(6))
    assert (manager.steps, lasting.steps) == ([4, 6], [2])


SCENARIOS = [
    any_nodes_may_go,
    every_kind_of_damage_is_passed_over,
    a_rank_reads_its_own_disk_first,
    too_few_copies,
    old_and_foreign_files_are_never_mixed_in,
    fewer_nodes_than_copies,
    other_sources_and_settings,
    per_rank_values,
    a_piece_that_is_damaged_on_its_way_fails_the_save,
    saves_leave_no_threads_sockets_or_keys_and_never_use_the_training_group,
    retention_and_links,
    steps_with_too_few_copies,
    a_node_returns_with_another_run,
    the_newest_whole_step_of_either,
    a_slow_backing_delays_nothing_until_its_next_step,
    a_signal_saves_to_both,
    one_tier_fails_and_the_other_saves,
]


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_on_four_ranks(tmp_path, scenario):
    launch(4, scenario, tmp_path)


def mount_privately(target, size):
    """A disk that only this thread, and those that it starts from now on, can see."""
    libc = ctypes.CDLL(None)
    new_namespace, all_private = 0x20000, 0x44000
    is_mounted = libc.unshare(new_namespace) == 0 and libc.mount(None, b"/", None, all_private, None) == 0
    is_mounted = is_mounted and libc.mount(b"tmpfs", bytes(target), b"tmpfs", 0, f"size={size}".encode()) == 0
    dist.all_reduce(everywhere := torch.tensor(int(is_mounted)), dist.ReduceOp.MIN)
    return bool(everywhere)


def on_private_disks(disk):
    if not mount_privately(disk, "1m"):
        return False
    job = Cluster(disk, "aaaa")  # One path, and four disks.
    with job.manager(keep_last=2) as manager:
        for step in (1, 2):
            manager.save(step, job.tree(step))
        manager.wait()
        assert f"node {job.rank} held" in str(treeckpt.verify(job.folder / "2"))
        before = files_in(job.folder)

        # From no room at all to just enough, so that each stage of the save is the one that finds the disk full.
        for pages in itertools.count():
            if job.rank == 2:
                (disk / "filler").unlink(missing_ok=True)
                (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - 4096 * pages))
            manager.save(3, job.tree(3))
            try:
                manager.wait()
                break
            except treeckpt.CheckpointError as error:
                assert "No space left" in str(error) and not isinstance(error, treeckpt.CommitUnknownError)
            assert (manager.steps, files_in(job.folder)) == ([1, 2], before)
        assert pages > 15
    if job.rank == 0:
        shutil.rmtree(job.folder)
    dist.barrier()
    job.resumes(job.manager(), 3)
    return True


def test_nodes_with_private_mounts_survive_a_full_disk_and_a_lost_one(tmp_path):
    if not all(launch(4, on_private_disks, tmp_path)):
        pytest.skip("needs the right to make a mount namespace")
    assert not os.listdir(tmp_path)


def train_and_save(root, layout, nodes):
    folder, options = root / nodes[dist.get_rank()], treeckpt.Options(local_copies=2)
    with treeckpt.CheckpointManager(folder, options=options) as manager:
        state, last = manager.restore_or_init(state_of(layout, 0 if nodes == "abcd" else 1))
        first = 0 if last is None else last + 1
        losses = train(state, range(first, first + 2))
        manager.save(first + 1, state)
    return losses


def test_training_goes_on_with_other_meshes_as_nodes_come_and_go(tmp_path):
    losses = []
    for layout, nodes in [("fsdp2_tp", "abcd"), ("fsdp2_meta", "bcd"), ("hsdp", "cdxx"), ("ddp", "xd")]:
        losses += launch(len(nodes), train_and_save, tmp_path, layout, nodes)[0]
    assert losses == pytest.approx(train(state_of("plain", 0), range(8)), rel=1e-9)


def killed_at(root, method, point, victim):
    """Every rank dies once the victim has come to this point of the second save."""

    def dying(storage, *arguments):
        if job.rank == victim and point in str(arguments[:2]):
            for pid in [*(pid for pid in pids if pid != os.getpid()), os.getpid()]:
                os.kill(pid, signal.SIGKILL)
        return real(storage, *arguments)

    job, pids = Cluster(root, "abc"), [None] * 3
    dist.all_gather_object(pids, os.getpid())
    real = getattr(LocalStorage, method)
    with job.manager(keep_last=1) as manager:
        manager.save(1, job.tree(1))
        manager.wait()
        dist.barrier()
        with mock.patch.object(LocalStorage, method, dying):
            manager.save(2, job.tree(2))
            manager.wait()
            time.sleep(60)


def resumes_without_any_one_node(root):
    found = []
    for nodes in ("xbc", "axc", "abx"):
        job = Cluster(root, nodes)
        restored, step = job.manager().restore_or_init(job.tree(0))
        job.require(restored, step)
        found.append(step)
    return found


@pytest.mark.parametrize(
    ("method", "point", "victim", "without_a", "without_b"),
    [
        ("write_slices", "files-0", 1, {1}, {1}),
        ("replace", "treeckpt.json", 0, {1}, {1}),
        ("replace", "treeckpt.json", 1, {1, 2}, {2}),
        ("delete", "treeckpt.json", 2, {2}, {2}),
    ],
)
def test_a_kill_and_the_loss_of_a_node_leave_a_step(tmp_path, method, point, victim, without_a, without_b):
    assert launch(3, killed_at, tmp_path, method, point, victim, may_die=True) == [Died] * 3
    found = launch(3, resumes_without_any_one_node, tmp_path)[0]
    assert found[0] in without_a and found[1] in without_b


def a_peer_dies_while_it_is_read(root):
    Cluster(root, "abc").save(1)
    job = Cluster(root, "xbc", timeout=10)
    if job.rank == 1:
        PeerLinks._answer = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(treeckpt.CheckpointError, match=r"rank 1.*died"):
        job.restores(1)


def test_a_peer_that_dies_while_it_is_read_fails_the_restore_on_all(tmp_path):
    assert launch(3, a_peer_dies_while_it_is_read, tmp_path, may_die=True) == [None, Died, None]


def save_a_run(root):
    job = Cluster(root, "abc")
    with job.manager() as manager:
        manager.save(1, job.tree(1))


def test_the_commands_say_that_a_folder_is_a_part(tmp_path):
    def command(*arguments):
        done = subprocess.run([sys.executable, "-m", "treeckpt", *arguments], capture_output=True, text=True)
        assert done.returncode == 0 and "damaged" not in done.stdout + done.stderr, done
        return done

    launch(3, save_a_run, tmp_path)
    run, part = tmp_path / "c", "node 2 held of a checkpoint on 3 nodes"
    for arguments in (["ls", run], ["ls", run / "1"], ["show", run / "1"], ["verify", run / "1"]):
        done = command(*arguments)
        assert part in " ".join((done.stdout + done.stderr).split()), done
    assert part in json.loads(command("verify", run / "1", "--json").stdout)["part"]
    assert part in json.loads(command("ls", run, "--json").stdout)[0]["part"]


def test_local_copies_are_not_for_a_url():
    options = treeckpt.Options(local_copies=2)
    with pytest.raises(SettingError, match="own disk"):
        treeckpt.CheckpointManager("http://127.0.0.1:1/run", options=options)
