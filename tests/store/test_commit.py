"""A checkpoint is whole or absent, and treeckpt touches only its own files."""

import itertools
import os
import re
import resource
import shutil
import signal
import stat
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import treeckpt
from tests.helpers import assert_same, counting
from tests.launch import Died, launch
from tests.store.trees import files, mixed, race, small
from treeckpt.storage import Storage, local, storage_at
from treeckpt.storage.local import LocalStorage
from treeckpt.store.commit import remove
from treeckpt.store.zarr import ZarrArray


def at(path):
    return storage_at(path, treeckpt.Options())


def _die_at(count):
    """Be killed before the `count`-th operation on the storage, or before a file is deleted."""
    counter, naming = itertools.count(), Storage.naming

    def counted(*args):
        if next(counter) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        return naming(*args)

    Storage.naming = counted


def _overwrite_until(path, count, incremental):
    _die_at(count)
    tree = {**mixed(), "step": 1} if incremental else mixed(1)
    treeckpt.save(tree, path, overwrite=True, base=path if incremental else None, options=small())


@pytest.mark.parametrize("incremental", [False, True])
def test_a_kill_at_any_point_of_an_overwrite_leaves_the_old_or_the_new(tmp_path, incremental):
    steps = []
    for count in itertools.count(0, 3 if incremental else 1):
        treeckpt.save(mixed(), tmp_path, overwrite=True, options=small())
        assert len(os.listdir(tmp_path)) == 2, "a save clears up after the killed one"
        (result,) = launch(0, _overwrite_until, tmp_path, count, incremental, may_die=True)
        restored = treeckpt.restore(None, tmp_path)
        steps.append(restored["step"])
        assert_same(restored, {**mixed(0 if incremental else steps[-1]), "step": steps[-1]})
        assert treeckpt.verify(tmp_path).ok
        if result is not Died:
            break
    assert steps == sorted(steps) and steps.count(0) > 3 and steps.count(1) > 2


def _remove_until(path, count):
    _die_at(count)
    remove(at(path))


def test_a_kill_during_removal_leaves_a_whole_checkpoint_or_none(tmp_path):
    path = tmp_path / "a"
    for count in itertools.count():
        treeckpt.save(mixed(), path, options=small())
        (result,) = launch(0, _remove_until, path, count, may_die=True)
        assert not (path / "treeckpt.json").exists() or treeckpt.verify(path).ok
        remove(at(path))
        assert not path.exists()
        if result is not Died:
            break
    assert count > 8


def _save_under_a_size_limit(path):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    for tree in ({"w": counting(5000)}, {"w": counting(5), "text": "x" * 5000}):  # In the data, then in the manifest.
        with pytest.raises(treeckpt.CheckpointError, match=r"Could not write .*too large"):
            treeckpt.save(tree, path, overwrite=True)


def test_a_write_that_the_disk_refuses_keeps_the_old_checkpoint_and_leaves_nothing(tmp_path):
    treeckpt.save(mixed(), tmp_path)
    before = sorted(tmp_path.rglob("*"))
    launch(0, _save_under_a_size_limit, tmp_path)
    assert sorted(tmp_path.rglob("*")) == before
    assert_same(treeckpt.restore(None, tmp_path), mixed())


FULL_DISK = """
import os, sys, numpy, treeckpt
path = sys.argv[1]
treeckpt.save({"w": numpy.arange(1000)}, path)
try:
    treeckpt.save({"w": numpy.ones(1 << 20)}, path, overwrite=True)
except treeckpt.CheckpointError as error:
    print(error)
assert treeckpt.restore(None, path)["w"].tolist() == list(range(1000)) and len(os.listdir(path)) == 2
treeckpt.save({"w": numpy.arange(1000)}, sys.argv[2], base=path)
assert treeckpt.verify(sys.argv[2]).ok
"""


def test_a_full_disk_keeps_the_old_checkpoint_which_can_be_a_base_on_another(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none "$0" && exec "$@"', disk]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a small filesystem in a namespace")
    command = [*mounted, sys.executable, "-c", FULL_DISK, disk / "a", tmp_path / "b"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "No space left" in done.stdout, done


@pytest.mark.parametrize("mode", ["os", "lockfile"])
def test_one_of_two_racing_writers_wins_whole(tmp_path, mode):
    for overwrite in (False, *[True] * 5):
        (winner,) = race(tmp_path, overwrite, storage={"file_io_locking": {"mode": mode}})
        assert_same(treeckpt.restore(mixed(), tmp_path, allow_extra=["gate"]), mixed(winner))
        assert len(os.listdir(tmp_path)) == 2


def test_a_writer_whose_files_the_winner_has_removed_is_told_that_it_lost(tmp_path, monkeypatch):
    def overtaken(*arguments):
        monkeypatch.undo()
        treeckpt.save(mixed(1), tmp_path)
        ZarrArray.write(*arguments)

    monkeypatch.setattr(ZarrArray, "write", overtaken)
    with pytest.raises(treeckpt.CheckpointExistsError, match="Another writer committed"):
        treeckpt.save(torch.ones(3), tmp_path)
    assert_same(treeckpt.restore(None, tmp_path), mixed(1))
    assert len(os.listdir(tmp_path)) == 2


def test_a_save_that_begins_right_after_a_commit_keeps_its_files(tmp_path, monkeypatch):
    def then_another(*arguments):
        monkeypatch.undo()
        replaced = LocalStorage.replace(*arguments)
        treeckpt.save(mixed(1), tmp_path, overwrite=True)
        return replaced

    monkeypatch.setattr(LocalStorage, "replace", then_another)
    treeckpt.save(mixed(), tmp_path)
    assert_same(treeckpt.restore(None, tmp_path), mixed(1))


def test_old_files_that_cannot_be_removed_do_not_fail_the_save(tmp_path, monkeypatch):
    def refuse(path):
        raise PermissionError(path)

    treeckpt.save(mixed(), tmp_path)
    with monkeypatch.context() as patch, pytest.warns(treeckpt.CheckpointWarning, match="is saved, but"):
        patch.setattr(os, "unlink", refuse)
        treeckpt.save(mixed(1), tmp_path, overwrite=True)
    assert_same(treeckpt.restore(None, tmp_path), mixed(1))


def _overwrite_freely(path):
    dist.barrier()
    wins = 0
    for _ in range(15):
        try:
            treeckpt.save(mixed(dist.get_rank()), path, overwrite=True, options=small(solo=True))
            wins += 1
        except treeckpt.CheckpointExistsError:
            pass
        try:
            restored = treeckpt.restore(None, path, options=small(solo=True))
            assert_same(restored, mixed(restored["step"]))
        except treeckpt.CheckpointChangedError:
            pass
    return wins


def test_processes_that_overwrite_and_read_one_path_see_only_whole_checkpoints(tmp_path):
    assert sum(launch(3, _overwrite_freely, tmp_path)) >= 15
    assert treeckpt.verify(tmp_path).ok and len(os.listdir(tmp_path)) == 2


def test_an_interrupt_while_the_manifest_is_on_its_way_keeps_its_files(tmp_path, monkeypatch):
    treeckpt.save(mixed(), tmp_path)
    replace, sent = LocalStorage.replace, []

    def interrupted(*args):
        sent.extend(args)
        raise KeyboardInterrupt

    monkeypatch.setattr(LocalStorage, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        treeckpt.save(mixed(1), tmp_path, overwrite=True)
    assert replace(*sent)
    assert_same(treeckpt.restore(None, tmp_path), mixed(1))


@pytest.mark.parametrize("deleted", [False, True])
@pytest.mark.parametrize("has_index", [False, True])
def test_reading_a_replaced_checkpoint_says_so(tmp_path, deleted, has_index):
    treeckpt.save(mixed(), tmp_path / "a", options=small())
    opened = treeckpt.open(tmp_path / "a")
    if has_index:
        opened["bias"].read()
    if deleted:
        shutil.rmtree(tmp_path / "a")
    else:
        treeckpt.save(mixed(1), tmp_path / "a", overwrite=True, options=small())
    if has_index:  # It came with its neighbour.
        assert_same(opened["ids"].read(), mixed()["ids"])
    for leaf in ["big"] if has_index else ["big", "ids"]:
        with pytest.raises(treeckpt.CheckpointChangedError, match=leaf):
            opened[leaf].read()


def test_a_checkpoint_can_be_saved_over_itself(tmp_path):
    treeckpt.save(mixed(), tmp_path, options=small())
    treeckpt.save(treeckpt.open(tmp_path).tree, tmp_path, overwrite=True, options=treeckpt.Options(compression="zstd"))
    assert_same(treeckpt.restore(None, tmp_path), mixed())


@pytest.mark.parametrize(
    "finish", [lambda path: treeckpt.save({}, path, overwrite=True), lambda path: remove(at(path))]
)
def test_only_files_that_treeckpt_wrote_are_deleted(tmp_path, finish):
    path, other = tmp_path / "a", tmp_path / "other"
    treeckpt.save(mixed(), path, options=small())
    treeckpt.save(mixed(), other, options=small())
    (attempt,) = path.glob("1-*")
    (big,) = attempt.glob("*big")
    foreign = [path / "notes.txt", path / "0001-logs/c.0", path / "index-0.json", attempt / "README", big / "c.0.0.bak"]
    for file in foreign:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    (path / f"1-{'0' * 16}").symlink_to(*other.glob("1-*"))
    (attempt / "0009-linked").symlink_to(*other.glob("1-*/*big"))
    finish(path)
    assert [file for file in files(path) if not re.search(r"/a/(2-|treeckpt\.json)", str(file))] == sorted(foreign)
    assert treeckpt.verify(other).ok


def test_removal_leaves_a_linked_checkpoint_alone(tmp_path):
    treeckpt.save(mixed(), tmp_path / "elsewhere")
    (tmp_path / "5").symlink_to(tmp_path / "elsewhere")
    remove(at(tmp_path).child("5"))
    assert treeckpt.verify(tmp_path / "5").ok


def test_removal_takes_what_a_killed_writer_leaves(tmp_path):
    (tmp_path / f"a/1-{'0' * 16}/0000-w").mkdir(parents=True)
    (tmp_path / "a/treeckpt.json.__lock").touch()
    remove(at(tmp_path / "a"))
    remove(at(tmp_path / "a"))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("umask", [0o077, 0o022, 0o002])
def test_files_and_folders_honour_the_umask(tmp_path, umask):
    previous = os.umask(umask)
    try:
        treeckpt.save(mixed(), tmp_path / "run/a", options=small())
        treeckpt.save(mixed(), tmp_path / "run/b", base=tmp_path / "run/a", options=small())
    finally:
        os.umask(previous)
    modes = {(entry.is_dir(), stat.S_IMODE(entry.stat().st_mode)) for entry in tmp_path.rglob("*")}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


@pytest.mark.parametrize("name", ["a b?c#d%20", "größe", "-"])
def test_any_folder_name_works(tmp_path, name):
    treeckpt.save(mixed(), tmp_path / name / "a", options=small(compression="zstd"))
    assert os.listdir(tmp_path) == [name]
    assert_same(treeckpt.restore(None, tmp_path / name / "a"), mixed())


def test_a_file_in_the_way_is_kept(tmp_path):
    (tmp_path / "a").write_text("mine")
    for path in (tmp_path / "a", tmp_path / "a/b"):
        with pytest.raises(treeckpt.CheckpointError, match=r"is a file|Not a directory"):
            treeckpt.save(mixed(), path, overwrite=True)
    assert (tmp_path / "a").read_text() == "mine"


def test_a_save_whose_folder_is_deleted_under_it_commits_nothing(tmp_path, monkeypatch):
    write = ZarrArray.write
    monkeypatch.setattr(ZarrArray, "write", lambda *arguments: (write(*arguments), shutil.rmtree(tmp_path / "a")))
    with pytest.raises(treeckpt.CheckpointError, match="deleted during the save"):
        treeckpt.save(torch.ones(3), tmp_path / "a")
    assert not list(tmp_path.rglob("*.json"))


def test_a_folder_that_is_deleted_within_one_write_is_named_as_the_cause(tmp_path, monkeypatch):
    def delete_then_write(file, data, **settings):
        if "/c." in file.name:
            shutil.rmtree(tmp_path / "a")
        write_all(file, data, **settings)

    write_all = local.write_all
    monkeypatch.setattr(local, "write_all", delete_then_write)
    with pytest.raises(treeckpt.CheckpointError, match="deleted during the save"):
        treeckpt.save(torch.ones(3), tmp_path / "a")
    assert not list(tmp_path.rglob("*.json"))


def test_what_a_killed_removal_left_goes_with_the_next_save(tmp_path):
    for value in range(3):
        treeckpt.save(value, tmp_path, overwrite=True)
    (tmp_path / "treeckpt.json").unlink()
    treeckpt.save(3, tmp_path)
    assert len(os.listdir(tmp_path)) == 2


def test_swapped_arguments_are_explained(tmp_path):
    with pytest.raises(treeckpt.CheckpointError, match=r"not a dict\. Check the arguments' order"):
        treeckpt.save(str(tmp_path), {"step": 1})
