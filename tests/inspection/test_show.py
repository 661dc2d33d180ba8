import gc
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import treeckpt
from tests.inspection.conftest import Parsed, facts, html_of, layers, rows, training_state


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
    assert rows(treeckpt.show({"a.b": 1, "a": {"b": 2}})) == ["a.b two leaves have this path. Rename one."]


def test_an_optimizer_without_its_model_is_shown_by_position():
    view = treeckpt.show(training_state()["optimizer"])
    assert rows(view)[0].startswith("optimizer state is stored by parameter name")
    assert "lr 0.001" in rows(view)
    assert "exp_avg 1.6 kB float32[50, 8]" in rows(view) and facts(view)["size"] == "5.54 kB"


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


def test_an_abstract_tree_counts_a_tie_once():
    weight = torch.ones(4)
    view = repr(treeckpt.show(treeckpt.abstract({"a": weight, "b": weight, "c": torch.ones(4)})))
    assert view.splitlines()[1].split() == ["size", "32", "B"] and view.count("tied to a") == 1
