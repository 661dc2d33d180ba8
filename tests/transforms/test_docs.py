"""The recipes of docs/transforms.md, as they are printed."""

import os

import treeckpt
from tests.docs import blocks
from tests.helpers import assert_same
from tests.launch import launch


def run_on_a_rank(block, folder):
    os.chdir(folder)
    block.run({})


def test_the_recipes_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    *recipes, collective = blocks("docs/transforms.md")
    assert len(recipes) == 11
    names = {}
    for recipe in recipes:
        recipe.run(names)
    launch(2, run_on_a_rank, collective, tmp_path)
    experts = treeckpt.open("resharded")["model.experts.weight"]
    for number, expert in enumerate(names["model"].experts):
        assert_same(experts[number], expert.weight.detach())
