"""Errors fold repeats without losing or inventing a path, and hints name a leaf that fits."""

import itertools
import random
import re

import pytest
import torch
from torch import nn

import treeckpt
from treeckpt import transforms as T
from treeckpt.folding import folded


def lines_of(error):
    return [" ".join(line.split()) for line in str(error).splitlines() if line.startswith("  ")]


def layers(count, **shapes):
    return {"layers": [{name: {"weight": torch.ones(shape)} for name, shape in shapes.items()} for _ in range(count)]}


def test_the_same_fault_in_many_layers_is_one_line_and_the_plan_keeps_every_path():
    template, source = layers(300, up=(2, 3), gate=(2, 3), norm=(3,)), layers(300, up_x=(2, 3), gate=(2, 3), norm=(4,))
    source["layers"][7]["norm"]["weight"] = torch.ones(5)
    with pytest.raises(treeckpt.MismatchError, match=r"\(900 problems\)") as caught:
        treeckpt.restore(template, source)
    assert lines_of(caught.value) == [
        "missing layers.{0-299}.up.weight the checkpoint has layers.{0-299}.up_x.weight, of the same shape",
        "shape layers.{0-6,8-299}.norm.weight saved (4,), template (3,)",
        "shape layers.7.norm.weight saved (5,), template (3,)",
        "extra layers.{0-299}.up_x.weight",
    ]
    plan = treeckpt.plan(template, source)
    assert plan.missing == [f"layers.{n}.up.weight" for n in range(300)]
    assert len(plan.extra) == len(plan.mismatched) == 300


def test_layers_of_experts_fold_in_both_indices():
    template = {f"h.{layer}.expert_{expert}.w": torch.ones(1) for layer in range(1, 12, 2) for expert in range(8)}
    assert lines_of(treeckpt.plan(template, {})) == ["missing h.{1,3,...,11}.expert_{0-7}.w"]


def test_the_errors_of_transforms_and_lists_of_names_fold_too():
    with pytest.raises(treeckpt.MismatchError) as caught:
        T.map_leaves(torch.add, layers(40, fc=(2,)), layers(40, fc=(3,)))
    assert lines_of(caught.value) == ["layers.{0-39}.fc.weight is float32[2], float32[3]"]
    with pytest.raises(treeckpt.MismatchError, match=re.escape("The tree has layers.{0-39}.fc.weight.")):
        T.select(layers(40, fc=(2,)), "?")


def unfolded(path):
    def numbers(text):
        text = re.sub(r"(\d+),(\d+),\.\.\.,(\d+)", lambda m: every(int(m[1]), int(m[3]), int(m[2]) - int(m[1])), text)
        return re.sub(r"(\d+)-(\d+)", lambda m: every(int(m[1]), int(m[2]), 1), text).split(",")

    def every(first, last, step):
        return ",".join(map(str, range(first, last + 1, step)))

    parts = [numbers(part) if place % 2 else [part] for place, part in enumerate(re.split("[{}]", path))]
    return map("".join, itertools.product(*parts))


def test_braces_stand_for_exactly_the_paths_that_were_given():
    generator = random.Random(0)
    every = [f"{a}.b{b}.{c}.{last}" for a in range(12) for b in range(3) for c in ("0", "1", "01") for last in "wx"]
    samples = [generator.sample(every, generator.randrange(len(every))) for _ in range(30)]
    for paths in [*samples, [f"a.{n}.b.{n}" for n in range(5)]]:
        lines = folded((path, "") for path in paths)
        assert sorted(path for line in lines for path in unfolded(line.path)) == sorted(paths)
        assert sum(line.repeats for line in lines) == len(paths)


def test_numbers_that_are_no_indices_are_not_folded():
    texts = [f"layers.{n}.lr is 0.{n}, on rank {n}" for n in range(5)]
    assert [line.text for line in folded(("", text) for text in texts)] == texts


def hints(template, source, **arguments):
    text = str(treeckpt.plan(template, source, **arguments))
    return dict(re.findall(r"missing +(\S+) +the checkpoint has ([^\s,]+)", text))


W = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("template", "source", "expected"),
    [
        ({"head.weight": W}, {"heads.weight": W.T}, {}),
        ({"head.weight": W}, {"heads.weight": W.T, "output.weight": W}, {"head.weight": "output.weight"}),
        ({"head.weight": W}, {"heads.weight": W.long()}, {}),
        ({"norm.weight": W}, {"norm.bias": W}, {}),
        ({"step": W}, {"steps": 3}, {}),
        ({"step": 0}, {"steps": W}, {}),
        ({"step": 0}, {"global_step": 3, "epoch": 1}, {"step": "global_step"}),
        ({"c.weight": W}, {"a.weight": W, "b.weight": W}, {}),
        ({"a.weight": W, "b.weight": W.clone()}, {"net.b.weight": W}, {"b.weight": "net.b.weight"}),
        ({"h.1.up.w": W}, {"h.11.up.w": W, "h.1.fc.w": W}, {"h.1.up.w": "h.1.fc.w"}),
        ({"0.weight": W}, {"1.weight": W}, {"0.weight": "1.weight"}),
        (
            {f"{name}_proj.weight": W.clone() for name in "qkv"},
            {f"w{name}.weight": W for name in "vqk"},
            {f"{name}_proj.weight": f"w{name}.weight" for name in "qkv"},
        ),
    ],
)
def test_a_hint_names_a_leaf_that_fits_or_none(template, source, expected):
    assert hints(template, source) == expected


def test_a_leaf_of_another_dtype_fits_where_it_may_be_cast():
    template, source = nn.ModuleDict({"head": nn.Linear(3, 2, bias=False)}), {"out.weight": W.half()}
    assert hints(template, source) == {} and hints(template, source, cast=True) == {"head.weight": "out.weight"}
