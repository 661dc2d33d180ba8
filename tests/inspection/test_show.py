import gc
import re
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import treeckpt
from tests.inspection.conftest import Parsed, html_of, layers, rows, training_state
from tests.launch import launch


def facts(view):
    """The names and values above the rows of a tree's text."""
    return dict(re.findall(r"^  (\w[\w ]*?)  +(.*)$", repr(view), re.MULTILINE))


def test_a_live_state_has_the_rows_of_its_checkpoint(trained):
    state = training_state()
    view = treeckpt.show(state | {"model": torch.nn.DataParallel(state["model"])})
    assert rows(view) == rows(treeckpt.open(trained)) and "layers.{0-3} x4 1.15 kB 8 leaves" in rows(view)
    assert (facts(view)["parameters"], facts(view)["devices"]) == ("688", "cpu 8.29 kB")
    assert {"optimizer", "AdamW", "688"} <= set(Parsed(view).texts)


def test_a_subtree_and_a_transforms_result(trained):
    checkpoint = treeckpt.open(trained)
    assert rows(treeckpt.show(checkpoint["model.layers.1"])) == ["weight 256 B float32[8, 8]", "bias 32 B float32[8]"]
    stacked = treeckpt.transforms.stack(checkpoint["model"], "layers.{}.bias", "biases")
    assert "biases 64 B bfloat16[4, 8]" in rows(treeckpt.show(treeckpt.transforms.cast(stacked, torch.bfloat16)))


def test_what_has_a_view_keeps_it(trained):
    checkpoint = treeckpt.open(trained)
    for source in (trained, str(trained), checkpoint):
        assert (repr(treeckpt.show(source)), html_of(treeckpt.show(source))) == (repr(checkpoint), html_of(checkpoint))
    assert html_of(treeckpt.show(checkpoint["model.layers.0.bias"])) == html_of(checkpoint["model.layers.0.bias"])
    with pytest.raises(treeckpt.CheckpointNotFoundError, match="does not exist"):
        treeckpt.show(trained / "nothing")


@pytest.mark.parametrize(
    ("tree", "expected"),
    [
        ({}, []),
        (None, ["None"]),
        (torch.ones(2), ["8 B float32[2]"]),
        ({"n": np.zeros((2, 1), "int8"), "spec": treeckpt.ArraySpec((3,), torch.half)}, ["n 2 B int8[2, 1]"]),
        ({"seen": treeckpt.PerRank(5)}, ["seen [5]"]),
        (nn.LazyLinear(2), []),
    ],
)
def test_odd_trees(tree, expected):
    view = treeckpt.show(tree)
    assert rows(view)[:1] == expected and Parsed(view).texts[0].startswith("Tree")


def test_what_a_save_would_refuse_is_shown_with_the_reason():
    view = treeckpt.show({"lock": threading.Lock(), "words": np.array(["a"]), "w": torch.ones(1)})
    lock, words, weight = rows(view)
    assert lock.startswith("lock cannot save a _thread.lock") and "has no tensor's form" in words
    assert (weight, facts(view)["cannot be saved"]) == ("w 4 B float32[1]", "2 leaves")


def test_no_array_is_read():
    def unreadable():
        return treeckpt.lazy((10**6, 10**6), torch.float32, lambda index: pytest.fail("read"))

    with torch.device("meta"):
        model = layers()
    model.register_buffer("cache", torch.ones(1, device="meta"), persistent=False)
    stages = treeckpt.Stages([{"tied": unreadable()}, {"tied": unreadable()}])
    view = treeckpt.show({"model": model, "optimizer": torch.optim.Adam(model.parameters()), "stages": stages})
    assert "stages.tied 4 TB float32[1000000, 1000000]" in rows(view) and facts(view)["devices"] == "meta 2.75 kB"


def test_a_view_keeps_no_tensor_alive():
    model = nn.Linear(2, 2)
    view, weight = treeckpt.show(model), weakref.ref(model.weight)
    del model
    gc.collect()
    assert weight() is None and "Tree of Linear" in repr(view)


def show_on_the_last_rank():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = fully_shard(nn.Linear(6, 8), mesh=mesh["dp"])
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(6)).sum().backward()
    optimizer.step()
    tree = {
        "quarters": distribute_tensor(torch.ones(8, 6), mesh, [Shard(1), Shard(0)]),
        "halves": distribute_tensor(torch.ones(4), mesh, [Replicate(), Shard(0)]),
    }
    flat = FullyShardedDataParallel(nn.Linear(4, 4, bias=False), device_id=torch.device("cpu"))
    sources = [{"model": model, "optimizer": optimizer}, tree, flat]
    # The other ranks are in a barrier, which a collective here would hang on or be mistaken for.
    views = [treeckpt.show(source) for source in sources] if dist.get_rank() == 3 else None
    dist.barrier()
    return views


def test_one_rank_alone_shows_its_shardings():
    state, tree, flat = launch(4, show_on_the_last_rank)[3]
    assert {"weight 192 B float32[8, 6], Shard(0) on dp=2", "exp_avg 32 B float32[8], Shard(0) on dp=2"} <= set(
        rows(state)
    )
    assert rows(tree)[0] == "quarters 192 B float32[8, 6], Shard(1) on dp=2, Shard(0) on tp=2"
    assert (facts(tree)["size"], facts(tree)["on this rank"]) == ("208 B", "cpu 56 B")
    assert [text for text in Parsed(tree).texts if text.startswith("rank ")] == [
        *("rank 0: [0:4, 0:3]", "rank 1: [4:8, 0:3]", "rank 2: [0:4, 3:6]", "rank 3: [4:8, 3:6]"),
        *("rank 0: [0:2]", "rank 1: [2:4]"),
    ]
    assert rows(flat) == ["weight 64 B float32[4, 4], this rank holds [3:4, 0:4]"]
