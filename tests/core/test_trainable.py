"""`trainable` saves and fills what training changes, and leaves the frozen base alone."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import treeckpt
from tests.helpers import assert_same
from tests.launch import launch
from treeckpt import trainable

STATISTICS = ["1.running_mean", "1.running_var", "1.num_batches_tracked"]
TRAINED = [*STATISTICS, "2.weight", "2.bias"]


def tuned(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3))
    model[:2].requires_grad_(False)
    return model


def trained(model):
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(9)
    model(torch.randn(5, 4)).sum().backward()
    optimizer.step()
    return {"model": trainable(model), "optimizer": optimizer}


def copied(model, names):
    return {name: model.state_dict()[name].clone() for name in names}


def test_the_trained_part_and_its_optimizer_come_back_and_the_base_is_not_written(tmp_path):
    old, new = tuned(0), tuned(1)
    state = trained(old)
    treeckpt.save(state, tmp_path)
    assert list(treeckpt.open(tmp_path)["model"]) == TRAINED

    base, version = copied(new, ["0.weight"]), new[0].weight._version
    template = {"model": trainable(nn.DataParallel(new)), "optimizer": torch.optim.AdamW(new.parameters())}
    result = treeckpt.restore(template, tmp_path)
    assert_same(copied(new, [*TRAINED, "0.weight"]), copied(old, TRAINED) | base)
    assert_same(result["optimizer"].state_dict(), state["optimizer"].state_dict())
    assert new[0].weight._version == version
    assert list(treeckpt.flatten(result["model"])) == TRAINED  # Saving the result must not bring the base back in.


def test_the_base_may_be_on_the_meta_device(tmp_path):
    old, new = tuned(0), tuned(1).to("meta")
    old[0].to("meta")
    treeckpt.save(trainable(old), tmp_path)
    treeckpt.restore(trainable(new), tmp_path)
    assert_same(copied(new, TRAINED), copied(old, TRAINED))
    assert new[0].weight.is_meta


def test_another_choice_of_frozen_parameters_is_a_mismatch():
    more = tuned(0)
    more[0].bias.requires_grad_()
    assert treeckpt.plan(trainable(tuned(1)), trainable(more)).extra == ["0.bias"]
    assert treeckpt.plan(trainable(more), trainable(tuned(1))).missing == ["0.bias"]


def test_the_part_can_be_taken_from_a_whole_model():
    old, new = tuned(0), tuned(1)
    treeckpt.restore(trainable(new), old, allow_extra=True)
    assert_same(copied(new, ["0.weight", "2.weight"]), copied(tuned(1), ["0.weight"]) | copied(old, ["2.weight"]))


def test_a_parameter_counts_if_it_needed_a_gradient_at_the_call_or_does_now():
    model = tuned(0)
    part = trainable(model)
    model.requires_grad_(False)[0].bias.requires_grad_()
    assert list(treeckpt.flatten(part)) == ["0.bias", *TRAINED]


def test_a_module_and_its_part_can_be_in_one_tree():
    model = tuned(0)
    tree = treeckpt.to_tree([trainable(model), model, trainable(model)])
    assert list(map(list, tree)) == [TRAINED, list(model.state_dict()), TRAINED]


@pytest.mark.parametrize(
    ("value", "words"), [(nn.Linear(2, 2).requires_grad_(False), "nothing in it is trainable"), ({}, "not a dict")]
)
def test_it_refuses_what_has_nothing_to_train(value, words):
    with pytest.raises(treeckpt.CheckpointError, match=words):
        trainable(value)


class Packed(nn.Module):
    """A layer as GPTQ lays it out, with an adapter that counts its uses."""

    def __init__(self, dtype):
        super().__init__()
        self.qweight = nn.Buffer(torch.zeros(4, 4, dtype=dtype))
        self.scales = nn.Buffer(torch.ones(1, 4))
        self.adapter = nn.Linear(4, 4, bias=False)
        self.adapter.uses = nn.Buffer(torch.zeros(4, 4, dtype=torch.int64))


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.float8_e4m3fn])
def test_quantized_weights_are_left_out_and_other_integer_buffers_are_not(dtype):
    assert list(treeckpt.flatten(trainable(Packed(dtype)))) == ["adapter.weight", "adapter.uses"]


class Transposed(nn.Linear):
    """It stores its weight transposed and under another name, and cannot load without its bias."""

    def _save_to_state_dict(self, state, prefix, keep_vars):
        state[prefix + "kernel"], state[prefix + "bias"] = self.weight.detach().T.clone(), self.bias.detach()

    def _load_from_state_dict(self, state, prefix, *rest):
        if prefix + "kernel" in state:
            state[prefix + "weight"] = state.pop(prefix + "kernel").T
        state[prefix + "bias"].add_(1)
        super()._load_from_state_dict(state, prefix, *rest)


def test_load_code_gets_the_trained_values_and_cannot_change_the_frozen_ones(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(Transposed(2, 3), Transposed(3, 4)).requires_grad_(False)
        model[1].weight.requires_grad_()
        return model

    treeckpt.save(trainable(build(0)), tmp_path)
    assert list(treeckpt.open(tmp_path)) == ["1.kernel"]
    new = build(1)
    treeckpt.restore(trainable(new), tmp_path)
    assert_same(dict(new.named_parameters()), dict(build(1).named_parameters()) | {"1.weight": build(0)[1].weight})


def across_wrappers(folder):
    def fsdp1(model):
        model[2] = FSDP(model[2], device_id=torch.device("cpu"))
        return FSDP(model, device_id=torch.device("cpu"))

    def fsdp2(model):
        return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))

    expected = tuned(0)
    trained(expected)
    for number, (first, second) in enumerate([(fsdp1, fsdp2), (fsdp2, fsdp1)]):
        treeckpt.save(trained(first(tuned(0))), folder / f"{number}")
        assert set(treeckpt.open(folder / f"{number}")["model"]) == set(TRAINED)
        new = second(tuned(1))
        treeckpt.restore(
            {"model": trainable(new), "optimizer": torch.optim.AdamW(new.parameters())}, folder / f"{number}"
        )
        treeckpt.save(new, folder / f"whole{number}")
        whole = treeckpt.restore(None, folder / f"whole{number}")
        torch.testing.assert_close({name: whole[name] for name in TRAINED}, copied(expected, TRAINED))
        assert_same(whole["0.weight"], tuned(1)[0].weight)


def test_the_part_of_a_sharded_model_moves_between_wrappers(tmp_path):
    launch(2, across_wrappers, tmp_path)
