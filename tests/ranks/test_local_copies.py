"""Checkpoints on the nodes' own disks, in brief. tests/integrations/test_local_copies.py has the many cases."""

import itertools
import shutil
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import treeckpt
from tests.helpers import assert_same
from tests.launch import launch
from tests.nodes import Cluster, expected_tree, files_in, once
from treeckpt.errors import SettingError
from treeckpt.peers.placement import plan_copies


def nodes_of(counts):
    ranks = itertools.count()
    return [[next(ranks) for _ in range(count)] for count in counts]


def loads_of(plan, sizes):
    loads = Counter()
    for size, holders in zip(sizes, plan.holders, strict=True):
        loads.update(dict.fromkeys(holders, size))
    return [loads[node] for node in range(len(plan.nodes))]


@pytest.mark.parametrize(
    ("counts", "copies", "loads"),
    [
        ([1] * 3, 2, [2] * 3),
        ([8] * 7, 3, [24] * 7),
        ([4, 1, 1], 2, [4, 4, 4]),
        ([8, 2, 2, 2, 2], 2, [8, 6, 6, 6, 6]),
        ([1, 1, 2, 4], 3, [6] * 4),
        ([3, 1], 5, [4, 4]),
        ([3, 1], 1, [3, 1]),
    ],
)
def test_equal_ranks_fill_the_disks_evenly(counts, copies, loads):
    sizes = [1] * sum(counts)
    assert loads_of(plan_copies(nodes_of(counts), sizes, copies), sizes) == loads


@settings(max_examples=200, deadline=None)
@given(st.lists(st.lists(st.integers(0, 100), min_size=1, max_size=8), min_size=1, max_size=9), st.integers(1, 4))
def test_each_rank_has_its_copies_and_no_move_would_even_them_out(by_node, copies):
    nodes, sizes = nodes_of(map(len, by_node)), [size for node in by_node for size in node]
    plan = plan_copies(nodes, sizes, copies)
    loads, node_of = loads_of(plan, sizes), {rank: node for node, ranks in enumerate(nodes) for rank in ranks}
    for rank, holders in enumerate(plan.holders):
        assert holders[0] == node_of[rank] and len(set(holders)) == len(holders) == min(copies, len(nodes))
        fetchers = [node_of[other] for other, writers in enumerate(plan.fetches) if rank in writers]
        assert sorted(fetchers) == sorted(holders[1:])
        for holder, other in itertools.product(holders[1:], set(range(len(nodes))) - set(holders)):
            assert not sizes[rank] or loads[holder] <= loads[other] + sizes[rank]


def lose_a_node(root):
    Cluster(root, "abc").save(1)
    once(shutil.copytree, root, root.with_name("kept"))
    once(shutil.rmtree, root / "a")
    Cluster(root, "xbc").restores(1, by_columns=True)
    Cluster(root, "cb").restores(1)


@pytest.fixture(scope="module")
def three_nodes(tmp_path_factory):
    root = tmp_path_factory.mktemp("nodes")
    launch(3, lose_a_node, root / "run")
    return [root / "kept" / node / "saved" for node in "abc"]


def test_each_file_is_on_two_nodes_and_any_two_folders_make_an_ordinary_checkpoint(three_nodes, tmp_path):
    found = Counter(pair for folder in three_nodes for pair in files_in(folder).items())
    assert len(found) == len({name for name, _ in found})
    assert {count for (name, _), count in found.items() if "/c." in name} == {2}
    for number, pair in enumerate(itertools.combinations(three_nodes, 2)):
        for folder in pair:
            shutil.copytree(folder, tmp_path / str(number), dirs_exist_ok=True)
        assert_same(treeckpt.restore(None, tmp_path / str(number)), expected_tree(1))
        assert str(treeckpt.verify(tmp_path / str(number))).endswith("is sound.")


def test_one_folder_says_which_part_it_is(three_nodes, tmp_path, capsys):
    folder, part = three_nodes[1], "the part that node 1 held of a checkpoint on 3 nodes, with the files of ranks 0-1"
    checkpoint, report = treeckpt.open(folder), treeckpt.verify(folder)
    assert report.ok and part in str(report) and part in " ".join(repr(checkpoint).split())
    assert_same(checkpoint["sharded"][:16], expected_tree(1)["sharded"][:16])
    for use in (checkpoint["sharded"].read, lambda: treeckpt.restore(None, folder)):
        with pytest.raises(treeckpt.CheckpointError, match=f"{part}.*local_copies") as raised:
            use()
        assert raised.type is treeckpt.errors.PartialCheckpointError

    shutil.copytree(folder, tmp_path / "copy")
    next((tmp_path / "copy").glob("*/*-sharded/c.0.0")).unlink()
    (problem,) = treeckpt.verify(tmp_path / "copy").problems
    assert "c.0.0 is missing" in problem


@pytest.mark.parametrize("copies", [0, True, 1.5, "2"])
def test_local_copies_is_a_count(copies):
    with pytest.raises(SettingError, match="local_copies"):
        treeckpt.Options(local_copies=copies)


def test_a_backing_that_cannot_work_is_refused(tmp_path):
    def manager(name, **arguments):
        return treeckpt.CheckpointManager(tmp_path / name, **arguments)

    for backing, cause in [
        (tmp_path / "lasting", "another CheckpointManager"),
        (manager("local"), "each need a directory"),
        (manager("lasting", options=treeckpt.Options(local_copies=1)), "no local_copies"),
        (manager("lasting", backing=manager("further")), "no backing of its own"),
        (manager("lasting", options=treeckpt.Options(solo=True)), "group and solo"),
    ]:
        with pytest.raises(SettingError, match=cause):
            manager("local", backing=backing)
