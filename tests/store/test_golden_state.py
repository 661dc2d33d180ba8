"""Unusual values and optimizer state come back from what release 0.2 stored, and raise the version if they must."""

import io
import json

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

import treeckpt
from tests.core.toy_optimizers import Holder
from tests.helpers import assert_same, counting
from tests.launch import launch
from tests.store import golden_state as golden
from tests.store.golden import GOLDEN, GOLDEN_2


def version_of(path):
    return json.loads((path / "treeckpt.json").read_bytes())["version"]


@pytest.mark.parametrize("path", golden.WRITERS, ids=lambda path: path.name)
def test_each_is_sound_and_has_the_version_that_it_needs(path, tmp_path):
    assert treeckpt.verify(path).problems == ()
    treeckpt.save(treeckpt.open(path), tmp_path)
    assert version_of(path) == (1 if path.parent == GOLDEN else 2)
    assert version_of(tmp_path) == (1 if path.name == "registered_values" else version_of(path))


def test_the_version_goes_by_what_is_saved_now(tmp_path):
    treeckpt.save({"batch": treeckpt.PerRank({"rows": golden.jagged()}), "step": 1}, tmp_path / "a")
    treeckpt.save(treeckpt.transforms.drop(treeckpt.open(tmp_path / "a"), "batch"), tmp_path / "b")
    treeckpt.save(treeckpt.PerRank(golden.state_without_slots(filled=True)), tmp_path / "c")
    treeckpt.save({"buffer": io.BytesIO(b"x")}, tmp_path / "d")
    assert [version_of(tmp_path / name) for name in "abcd"] == [2, 1, 2, 2]


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_buffers_and_packed_weights_take_their_type_from_the_template():
    found = treeckpt.restore(golden.registered_values(2), GOLDEN_2 / "registered_values")
    assert type(found["buffer"]) is io.BytesIO
    assert (found["buffer"].read(), found["moved"].read(), found["moved"].getvalue()) == (b"\0\xff", b"ved", b"moved")
    weight, bias = found["packed"].unpack()
    assert_same([weight.dequantize(), bias], [counting(2, 4, start=1), counting(2, start=1)])


def test_slots_keep_their_strides_sharing_and_containers():
    state = treeckpt.restore(golden.unusual_state(filled=False), GOLDEN / "unusual_state")
    model, slots = state["model"], state["optimizer"].state
    assert_same(slots[model.weight], {"columns": counting(3, 2).T, "total": counting(5)})
    assert slots[model.weight]["columns"].stride() == (1, 2)
    assert slots[model.weight]["total"] is slots[model.bias]["total"]
    assert (slots[model.bias]["window"].maxlen, slots["calls"]) == (3, 7)
    assert_same(state["average"].sums, {"weight": counting(2, 3), "bias": counting(2)})
    assert_same(state["holder"].inner.state[model.bias]["exp_avg"], counting(2))


def test_another_scheduler_and_another_order_of_parameters_are_noticed():
    state = golden.unusual_state(filled=False)
    state["holder"] = Holder([state["model"].bias, state["model"].weight])
    state["scheduler"].__class__ = type("Mine", (torch.optim.lr_scheduler.LRScheduler,), {})
    assert "saved order" in treeckpt.plan(state, GOLDEN / "unusual_state").mismatched["holder"]
    with pytest.warns(treeckpt.CheckpointWarning, match="StepLR"):
        treeckpt.restore(state, GOLDEN / "unusual_state", keep=["holder"])


def test_a_jagged_tensor_and_a_state_without_slots_come_back():
    assert_same(treeckpt.restore(None, GOLDEN_2 / "jagged")["rows"].unbind(), golden.jagged().unbind())
    state = treeckpt.restore(golden.state_without_slots(filled=False), GOLDEN_2 / "state_without_slots")
    assert_same(state["optimizer"].state[state["model"].weight], counting(2, 3, start=10))


def placed_slots():
    state = treeckpt.restore(golden.sharded_state(0), GOLDEN / "sharded_state")
    slots, scaled = state["optimizer"].state[state["model"].w], state["scaled"]._local_tensor
    placements = {name: slot.placements[0] for name, slot in slots.items() if isinstance(slot, DTensor)}
    assert placements == {"replicated": Replicate(), "columns": Shard(1), "rows": Shard(0)}
    return [slots["plain"], slots["columns"].full_tensor(), scaled.codes, scaled.scale]


def test_slots_keep_their_placements_and_a_sharded_subclass_is_whole():
    codes, scale = counting(4, 2, dtype=torch.int8, start=1), torch.tensor(0.5)
    assert_same(launch(2, placed_slots), [[counting(3), counting(4, 2), own.clone(), scale] for own in codes.chunk(2)])
    whole = treeckpt.restore(golden.Scaled(codes * 0, scale * 0), GOLDEN / "sharded_state", at="scaled")
    assert_same([whole.codes, whole.scale], [codes, scale])
