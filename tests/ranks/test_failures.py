"""Ranks fail together, with the cause, and the earlier checkpoint stays."""

import os
import resource
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import treeckpt
from tests.helpers import assert_same, counting
from tests.launch import Died, launch
from treeckpt.ranks.exchange import open_exchange
from treeckpt.storage.local import LocalStorage
from treeckpt.tree.leaf import LazyArray

BRIEF = treeckpt.Options(timeout=4)
EARLIER = {"w": counting(4)}


@pytest.fixture
def path(tmp_path):
    treeckpt.save(EARLIER, tmp_path / "run")
    yield tmp_path / "run"
    assert_same(treeckpt.restore(None, tmp_path / "run"), EARLIER)
    assert treeckpt.verify(tmp_path / "run").ok


class Faulty:
    """An object that does something unfortunate on one rank when it is asked for its state."""

    def __init__(self, rank, fault):
        self.rank, self.fault = rank, fault

    def state_dict(self):
        if dist.get_rank() == self.rank:
            self.fault()
        return {}

    def load_state_dict(self, state):
        pass


def outcome(call, *args, **settings):
    try:
        call(*args, **settings)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "ok"


def sharded():
    return treeckpt.Sharded(torch.ones(1, 5000), (dist.get_world_size(), 5000), (dist.get_rank(), 0))


def raises():
    raise KeyError("bad state")


def dies():
    os._exit(1)


def has_no_room():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))


def save_with(path, rank, fault, options=None):
    dist.barrier()
    return outcome(treeckpt.save, {"w": sharded(), "f": Faulty(rank, fault)}, path, overwrite=True, options=options)


def fail_then_succeed(path, rank):
    failure = save_with(path, rank, raises)
    treeckpt.save({"w": sharded()}, path.parent / f"after-{rank}")
    return failure


@pytest.mark.parametrize("rank", [0, 2])
def test_an_exception_on_one_rank_reaches_all_and_the_next_call_works(path, rank):
    expected = [f"RankError: Rank {rank} failed: KeyError: 'bad state'"] * 3
    expected[rank] = "KeyError: 'bad state'"
    assert launch(3, fail_then_succeed, path, rank) == expected
    assert_same(treeckpt.restore(None, path.parent / f"after-{rank}"), {"w": torch.ones(3, 5000)})


def save_without_room(path):
    treeckpt.ranks.exchange._GRACE_SECONDS = 120  # Rank 0 clears up once the others have stopped, or after this long.
    return save_with(path, 1, has_no_room)


def test_a_rank_that_cannot_write_fails_the_save_and_its_files_are_removed(path):
    before = sorted(path.rglob("*"))
    first, second, third = launch(3, save_without_room, path)
    assert "File too large" in second and first == third == f"RankError: Rank 1 failed: {second}"
    assert sorted(path.rglob("*")) == before


def fail_while_rank_0_writes(path):
    rank, filled = dist.get_rank(), []

    class Stepped(LazyArray):
        shape, dtype_name = (3 << 22,), "uint8"

        def fill(self, box, out):
            filled.append(box)
            if len(filled) == 1:
                dist.barrier()
                if rank:
                    raise KeyError
                dist.barrier()
                time.sleep(0.3)  # Longer than a rank goes without asking after the others.

    one_at_a_time = treeckpt.Options(chunk_bytes=1 << 22, max_inflight_bytes=1)
    failure = outcome(treeckpt.save, {f"w{rank}": Stepped()}, path, overwrite=True, options=one_at_a_time)
    if rank:
        dist.barrier()
    return failure, len(filled)


def test_a_failure_stops_the_other_ranks_writing(path):
    assert launch(2, fail_while_rank_0_writes, path)[0] == ("RankError: Rank 1 failed: KeyError: ", 1)


def test_a_rank_that_dies_is_named_at_the_timeout(path):
    first, second, third = launch(3, save_with, path, 1, dies, BRIEF, may_die=True)
    assert second is Died and all(
        error.startswith("RankError: save waited 4 s for rank 1.") for error in (first, third)
    )


def test_the_death_of_rank_0_ends_the_others_at_once(path):
    first, *others = launch(3, save_with, path, 0, dies, may_die=True)
    assert first is Died and all(error.startswith("RankError") and "rank 0" in error for error in others)


def one_never_calls(path, absent):
    dist.barrier()
    failure = None if dist.get_rank() == absent else outcome(treeckpt.save, {}, path, overwrite=True, options=BRIEF)
    dist.barrier()
    treeckpt.save({"w": sharded()}, path.parent / "after")
    return failure


@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_that_never_calls_is_named_and_the_next_call_works(path, absent):
    errors = [error for error in launch(3, one_never_calls, path, absent) if error]
    assert len(errors) == 2 and all(
        f"waited 4 s for rank {absent}." in error and "solo=True" in error for error in errors
    )


def disagreements(path):
    own = path.parent / f"rank{dist.get_rank()}"
    return [
        outcome(treeckpt.save, {}, own),
        outcome(treeckpt.restore, None, own),
        outcome(treeckpt.save, {}, path),
        outcome(treeckpt.restore, None, path.parent / "nowhere"),
        outcome(treeckpt.restore, {"w": torch.zeros(4 + dist.get_rank())}, path),
    ]


def test_every_rank_gets_the_same_error(path):
    first, second = launch(2, disagreements, path)
    assert first == second
    kinds = ["RankError", "RankError", "CheckpointExistsError", "CheckpointNotFoundError", "MismatchError"]
    assert [error.partition(":")[0] for error in first] == kinds
    assert "disagree on the path" in first[0] and "rank1" in first[0] and "template (5,)" in first[4]


def on_its_own_disk(path):
    import ctypes

    if dist.get_rank() == 1:  # A mount that only this thread, and those that it starts, can see.
        libc = ctypes.CDLL(None, use_errno=True)
        private = libc.unshare(0x20000) == 0 and libc.mount(None, b"/", None, 0x44000, None) == 0
        mounted = private and libc.mount(b"tmpfs", bytes(path), b"tmpfs", 0, None) == 0
    flag = torch.tensor(int(dist.get_rank() != 1 or mounted))
    dist.all_reduce(flag, dist.ReduceOp.MIN)
    return outcome(treeckpt.save, {"w": sharded()}, path, overwrite=True, options=BRIEF) if flag else None


def test_storage_that_is_not_shared_fails_the_save(path):
    errors = launch(2, on_its_own_disk, path)
    if None in errors:
        pytest.skip("needs the right to make a mount namespace")
    assert all(
        error.startswith("RankError") and "rank 1" in error and "do not share storage" in error for error in errors
    )


def last_write_unseen(path):
    if dist.get_rank() == 1:
        write = LocalStorage.write
        LocalStorage.write = lambda storage, key, data: write(storage, key, b"{}" if "index" in key else data)
    return outcome(treeckpt.save, {"w": sharded()}, path, overwrite=True, options=BRIEF)


def test_an_index_that_rank_0_sees_out_of_date_fails_the_save(path):
    assert all("Rank 0 cannot see" in error for error in launch(2, last_write_unseen, path))


def restore_damaged(folder):
    treeckpt.save({"w": sharded()}, folder)
    if dist.get_rank() == 0:
        file = next(folder.glob("*/pack-1/c.0"))
        file.write_bytes(b"\1" + file.read_bytes()[1:])
    dist.barrier()
    return outcome(treeckpt.restore, {"w": sharded()}, folder)


def test_damage_that_one_rank_reads_fails_the_restore_on_all(tmp_path):
    first, second = launch(2, restore_damaged, tmp_path)
    assert second.startswith("CorruptCheckpointError: Cannot read w") and first == f"RankError: Rank 1 failed: {second}"


def groups(folder):
    rank, pair = dist.get_rank(), dist.new_group([1, 2])
    if rank == 0:
        treeckpt.save({"who": "alone"}, folder / "solo", options=treeckpt.Options(solo=True))
        return outcome(treeckpt.save, {}, folder / "pair", options=treeckpt.Options(group=pair))
    options = treeckpt.Options(group=pair)
    treeckpt.save({"who": treeckpt.PerRank(rank)}, folder / "pair", options=options)
    return treeckpt.restore({"who": treeckpt.PerRank(0)}, folder / "pair", options=options)["who"].value


def test_a_subgroup_and_a_solo_rank_act_without_the_others(tmp_path):
    outsider, *members = launch(3, groups, tmp_path)
    assert "not in Options.group" in outsider and members == [1, 2]
    assert [treeckpt.restore(None, tmp_path / name)["who"] for name in ("solo", "pair")] == ["alone", {0: 1, 1: 2}]


def beside_collectives(folder):
    big = (
        torch.randint(256, (9 << 20,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).numpy().tobytes()
    )
    store = dist.group.WORLD.get_group_store()
    saver = threading.Thread(target=treeckpt.save, args=({"w": sharded(), "big": big}, folder))
    saver.start()
    for step in range(50):
        total = torch.tensor(step)
        dist.all_reduce(total)
        assert total == 2 * step
        time.sleep(0.002)
    saver.join()
    counts = []
    for _ in range(4):
        assert treeckpt.restore({"w": sharded(), "big": b""}, folder)["big"] == big
        dist.barrier()
        counts.append(store.num_keys())
        dist.barrier()
    return counts


def test_agreement_takes_large_values_runs_beside_collectives_and_leaves_no_keys(tmp_path):
    counts, _ = launch(2, beside_collectives, tmp_path)
    assert len(set(counts)) == 1


def fail_right_after_a_round():
    check, decided = dist.PrefixStore.check, []

    def slow_check(store, keys):
        found = check(store, keys)
        time.sleep(0.3)
        return found

    with pytest.raises((OSError, treeckpt.RankError)), open_exchange(treeckpt.Options(), "test") as exchange:
        if exchange.rank:
            dist.PrefixStore.check = slow_check
        decided.append(exchange.agree(None, lambda _: time.sleep(0.1) or "decision"))
        if not exchange.rank:
            raise OSError("afterwards")
        exchange.agree(None, len)
    return decided


def test_a_round_that_ends_before_a_failure_ends_on_every_rank():
    assert launch(2, fail_right_after_a_round) == [["decision"]] * 2


def stall_while_joining(path):
    """Rank 1 asks for the answer to its first save too early, and then stalls until rank 0 has begun the second."""
    check, stalled = dist.PrefixStore.check, []

    def stalling_check(store, keys):
        if stalled or not keys[0].endswith("/0/reply"):
            return check(store, keys)
        stalled.append(first := store.get("call"))
        while store.get("call") == first:
            time.sleep(0.05)
        return False

    if dist.get_rank():
        dist.PrefixStore.check = stalling_check
    dist.barrier()
    shards = [treeckpt.Sharded(torch.tensor([step]), (2,), (dist.get_rank(),)) for step in (1, 2)]
    first = outcome(treeckpt.save, shards[0], path, options=None if dist.get_rank() else BRIEF)
    treeckpt.save(shards[1], path, overwrite=True, options=treeckpt.Options(timeout=60))
    return first


def test_a_rank_that_stalls_as_it_joins_one_save_does_not_join_the_next_with_old_values(tmp_path):
    assert all("waited 4 s for rank 1" in first for first in launch(2, stall_while_joining, tmp_path))
    assert treeckpt.restore(None, tmp_path).tolist() == [2, 2]
