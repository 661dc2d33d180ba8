"""A template from `abstract` treats ties as the tree that it was made from does."""

import pytest
import torch

import treeckpt
from tests.helpers import assert_same, counting
from tests.transforms.common import stored

A, B = counting(2, 3), counting(2, 3, start=10)


def tied(tensor):
    return {"embed": tensor, "head": tensor}


@pytest.mark.parametrize("source", [tied(A), {"embed": A}, {"head": A}, {"embed": A, "head": A.clone()}])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_any_name_fills_a_tie_and_it_comes_back_as_one_tensor(source, device, tmp_path):
    result = treeckpt.restore(treeckpt.abstract(tied(torch.empty(2, 3, device=device))), stored(source, tmp_path))
    assert_same(result, tied(A))
    assert result["embed"] is result["head"]


def test_different_saved_values_part_the_tie():
    source = {"embed": A, "head": B}
    assert_same(treeckpt.restore(treeckpt.abstract(tied(A)), source), source)


def test_untied_specs_stay_apart_and_need_both_names():
    template = treeckpt.abstract({"embed": A, "head": B})
    result = treeckpt.restore(template, tied(A))
    assert result["embed"].data_ptr() != result["head"].data_ptr()
    assert treeckpt.plan(template, {"embed": A}).missing == ["head"]


def test_a_model_never_fills_its_average():
    spec = treeckpt.abstract(tied(A))
    for template in {"model": spec, "ema": spec}, {"model": spec, "ema": treeckpt.abstract(tied(A))}:
        assert treeckpt.plan(template, {"model": tied(A)}).missing == ["ema.embed", "ema.head"]
        source = {"model": tied(A), "ema": tied(B)}
        assert_same(treeckpt.restore(template, source), source)
