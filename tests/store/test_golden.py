"""What a release stored opens whole in every release. If one of these fails, mend the reader and leave the files."""

import itertools
import json
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist
import xxhash
import zarr
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, zeros

import treeckpt
from tests.core.hooked import Gain
from tests.helpers import assert_same, counting, raw
from tests.launch import launch
from tests.store import golden
from tests.store.golden import GOLDEN, GOLDEN_2

MiB = 1 << 20
NATIVE = ["one_process", "packed", "compressed", "sharded", "per_rank", "run/2", "versions", "without_notes"]


@pytest.mark.parametrize("name", NATIVE)
def test_each_is_sound_and_can_be_the_base_of_a_copy(tmp_path, name):
    assert json.loads((GOLDEN / name / "treeckpt.json").read_bytes())["version"] == 1
    assert treeckpt.verify(GOLDEN / name).problems == ()
    old = shutil.copytree(GOLDEN / name, tmp_path / "old")
    treeckpt.save(treeckpt.open(old), tmp_path / "new", base=old)
    assert not treeckpt.diff(old, tmp_path / "new")


def test_training_resumes():
    fresh, uninterrupted = golden.training(0), golden.training(3)
    golden.seed(7)
    expected = golden.draws()
    state = treeckpt.restore(fresh, GOLDEN / "one_process")
    assert golden.draws() == expected
    golden.advance(state)
    for name in ("model", "optimizer", "scheduler"):
        assert_same(state[name].state_dict(), uninterrupted[name].state_dict())
    assert_same(treeckpt.open(GOLDEN / "one_process").metadata, golden.METADATA)


def test_a_changed_buffer_that_was_not_saved_is_noticed():
    state = golden.training(0)
    state["model"].mask += 1
    with pytest.warns(treeckpt.CheckpointWarning, match="model.mask"):
        treeckpt.restore(state, GOLDEN / "one_process")


@pytest.mark.filterwarnings("ignore:Sparse")
def test_every_kind_of_value_comes_back():
    assert_same(treeckpt.restore(None, GOLDEN / "packed"), golden.values())


def test_compressed_blocks_have_a_digest_for_each_stripe():
    expected = golden.repetitive()
    assert_same(treeckpt.restore(None, GOLDEN / "compressed"), expected)
    data = raw(expected["large"])
    stripes = [xxhash.xxh3_128_hexdigest(data[at : at + MiB]) for at in (0, MiB, 2 * MiB)]
    (index,) = GOLDEN.glob("compressed/*/index-0.json")
    assert json.loads(index.read_bytes())["blocks"][0] == [0, 0, "".join(stripes)]


def as_columns():
    mesh = init_device_mesh("cpu", (3,))
    template = {name: zeros(t.shape, device_mesh=mesh, placements=[Shard(1)]) for name, t in golden.shards().items()}
    restored = treeckpt.restore(template, GOLDEN / "sharded", allow_extra=True)
    return {name: tensor.full_tensor() for name, tensor in restored.items()}


def test_shards_come_back_whole_on_other_ranks_and_in_zarr():
    expected = golden.shards() | {"irregular": counting(10), "last_stage": counting(2)}
    assert_same(treeckpt.restore(None, GOLDEN / "sharded"), expected)
    assert_same(launch(3, as_columns), [golden.shards()] * 3)
    for name, tensor in golden.shards().items():
        path = treeckpt.open(GOLDEN / "sharded")[name].zarr_path
        assert np.array_equal(zarr.open_array(path, mode="r")[...], tensor)


def own_values():
    golden.seed(dist.get_rank())
    expected = golden.draws()
    state = treeckpt.restore(golden.per_rank(0), GOLDEN / "per_rank")
    assert golden.draws() == expected
    return state["loader"].value, state["norm"].running_mean


def test_each_rank_gets_its_own_values():
    expected = [({"ids": counting(3, start=n), "position": n}, torch.full((2,), float(n))) for n in (10, 11)]
    assert_same(launch(2, own_values), expected)
    whole = treeckpt.restore(None, GOLDEN / "per_rank")
    assert_same(whole["loader"], {"data0": expected[0][0], "data1": expected[1][0]})
    assert_same(whole["norm"]["running_mean"], expected[0][1])


def test_a_run_remembers_its_best_step():
    with treeckpt.CheckpointManager(GOLDEN / "run") as manager:
        assert (list(manager.steps), manager.best_step) == ([1, 2, 3], 2)
        assert_same(manager.restore(None), {"w": counting(2, start=3)})


def resume_without_each_node(root):
    rank, options = dist.get_rank(), treeckpt.Options(local_copies=2)
    own, found = slice(3 * rank, 3 * rank + 3), []
    for left in itertools.combinations(range(3), 2):
        folder = GOLDEN / "local_copies" / f"node{left[rank]}"
        manager = treeckpt.CheckpointManager(
            folder, options=options, backing=treeckpt.CheckpointManager(golden.BACKING)
        )
        state, step = manager.restore_or_init(golden.on_nodes(0, own))
        found.append((step, manager.best_step, state | {"sharded": state["sharded"].local}))
    manager = treeckpt.CheckpointManager(folder, options=options, backing=treeckpt.CheckpointManager(root))
    with pytest.warns(treeckpt.CheckpointWarning, match="another run.*starts afresh"):
        manager.restore_or_init(golden.on_nodes(0, own))
    return found


def test_local_copies_resume_on_any_two_of_three_nodes_and_merge_into_an_ordinary_checkpoint(tmp_path):
    expected = {"sharded": counting(6, 4, start=700), "replicated": counting(3, start=7), "step": 7}
    by_rank = [[(7, 7, expected | {"sharded": rows})] * 3 for rows in expected["sharded"].chunk(2)]
    assert_same(launch(2, resume_without_each_node, tmp_path), by_rank)
    for node in range(3):
        folder = GOLDEN / "local_copies" / f"node{node}" / "7"
        report, manifest = treeckpt.verify(folder), json.loads((folder / "treeckpt.json").read_bytes())
        assert report.ok and f"the part that node {node} held" in str(report) and manifest["version"] == 1
        shutil.copytree(folder, tmp_path / "merged", dirs_exist_ok=True)
    assert_same(treeckpt.restore(None, tmp_path / "merged"), expected)


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt", "dcp"])
def test_exports_keep_what_their_format_has_no_place_for(name):
    template = golden.exported() | {"w": torch.zeros(2), "seen": treeckpt.PerRank({"ids": torch.zeros(2)})}
    template["values"] = [None] * 5
    restored = treeckpt.restore(template, GOLDEN / "exports" / name)
    assert_same(restored | {"seen": restored["seen"].value}, golden.exported() | {"seen": {"ids": counting(2)}})


def test_a_stored_version_is_upgraded():
    assert_same(treeckpt.restore(golden.gains(Gain), GOLDEN / "versions")[0].gain.data, counting(4) / 2)


@pytest.mark.parametrize("copied", [False, True])
def test_a_checkpoint_without_notes_is_current_and_skips_the_load_hooks_of_wrappers(tmp_path, copied):
    """The first release wrote `without_notes` from `negating_wrapper(1)`, and ran none of its hooks."""
    path = GOLDEN / "without_notes"
    if copied:
        treeckpt.save(treeckpt.open(path), path := tmp_path / "copy")
    with pytest.warns(treeckpt.CheckpointWarning, match="load pre-hooks of DataParallel"):
        assert_same(treeckpt.restore(golden.negating_wrapper(0), path).module[0].gain.data, counting(4) + 1)
    with pytest.warns(treeckpt.CheckpointWarning, match="no module versions"):
        assert_same(treeckpt.restore(golden.gains(Gain), path)[0].gain.data, counting(4) + 1)


def test_the_load_hooks_of_a_wrapper_run_where_its_save_hooks_did():
    path = GOLDEN_2 / "wrapper_hooks"
    assert_same(treeckpt.restore(None, path), {"0.gain": -(counting(4) + 1)})
    assert_same(treeckpt.restore(golden.negating_wrapper(0), path).module[0].gain.data, counting(4) + 1)


def own_replicas():
    restored = treeckpt.restore(golden.replicas(0), GOLDEN_2 / "replicas")
    return {name: tensor.to_local() for name, tensor in restored.items()}


def test_replicas_that_differ_come_back():
    assert treeckpt.verify(GOLDEN_2 / "replicas").problems == ()
    expected = [{"rows": counting(3, start=own), "whole": counting(2, start=own)} for own in (0, 10, 20, 30)]
    assert_same(launch(4, own_replicas), expected)
    with pytest.warns(treeckpt.CheckpointWarning, match="first replica"):
        first = treeckpt.restore(None, GOLDEN_2 / "replicas")
    assert_same(first, {"rows": torch.cat([counting(3), counting(3, start=20)]), "whole": counting(2)})
