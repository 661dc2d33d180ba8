"""`treeckpt.pytree`, and a `Checkpoint` as a mapping and a node."""

import collections
import copy
import gc
import weakref
from collections.abc import Mapping

import optree
import pytest
import torch
from torch import nn

import treeckpt
from tests.helpers import assert_same, counting
from tests.transforms.common import stored, train
from treeckpt import pytree


def training(steps=0, lr=0.1):
    torch.manual_seed(steps)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    groups = [{"params": model[1].parameters(), "lr": lr}, {"params": [*model[0].parameters(), model[2].bias]}]
    optimizer = torch.optim.AdamW(groups)
    train(model, optimizer, range(steps))
    return {"model": model, "optimizer": optimizer, "step": steps}


def mean(x, y):
    return y if hasattr(x, "dtype") and not x.dtype.is_floating_point else (x + y) / 2


def test_a_checkpoint_is_a_mapping_by_path_and_compares_by_identity(tmp_path):
    checkpoint = stored({"model": {"fc.weight": counting(2)}, "best": None, "log": [], "step": 3}, tmp_path)
    weight, again = checkpoint["model.fc.weight"], treeckpt.open(tmp_path)
    assert isinstance(checkpoint, Mapping) and list(checkpoint) == ["model.fc.weight", "best", "step"]
    assert list(checkpoint.items()) == [("model.fc.weight", weight), ("best", None), ("step", 3)]
    assert list(checkpoint.values()) == [weight, None, 3]
    assert "model.fc" in checkpoint and "model.f" not in checkpoint and list(checkpoint.get("model")) == ["fc.weight"]
    assert (checkpoint.get("step"), checkpoint.get("best", 1), checkpoint.get("epoch", 7)) == (3, None, 7)
    assert checkpoint == checkpoint and checkpoint != again and checkpoint != dict(checkpoint)
    assert len({checkpoint, again, checkpoint}) == 2


def test_a_checkpoint_inside_a_tree_works_as_before(tmp_path):
    tree = {"teacher": stored({"w": counting(2), "pair": (1, 2)}, tmp_path / "a")}
    assert optree.tree_leaves(tree) == [tree["teacher"]]
    assert pytree.paths(tree) == [("teacher", "w"), ("teacher", "pair", 0), ("teacher", "pair", 1)]
    assert_same(treeckpt.restore(tree, stored(tree, tmp_path / "b")), {"teacher": {"w": counting(2), "pair": (1, 2)}})
    assert pytree.map(lambda one: one.format, tree, is_leaf=lambda node: node is not tree) == {"teacher": "treeckpt"}


@pytest.mark.parametrize("tree", [{"b": 1, "a": {3: (2, None)}, "c": []}, [1, {"a": 2}], (1,), {}, 5, None], ids=repr)
def test_any_root_is_flattened_and_comes_back_plain(tree, tmp_path):
    checkpoint = stored(tree, tmp_path)
    leaves, structure = pytree.flatten(checkpoint)
    assert leaves == pytree.leaves(checkpoint) == pytree.leaves(tree)
    assert structure == pytree.structure(treeckpt.open(tmp_path))
    assert repr(pytree.unflatten(structure, leaves)) == repr(pytree.map(lambda x: x, checkpoint)) == repr(tree)


def test_checkpoints_and_plain_trees_are_matched_by_key(tmp_path):
    first, second = stored({"a": 1, "b": {"c": 2}}, tmp_path / "1"), stored({"b": {"c": 20}, "a": 10}, tmp_path / "2")
    plain = collections.OrderedDict(a=100, b={"c": 200})
    for trees in (first, second, plain), (plain, first, second):
        assert pytree.map(lambda *leaves: sum(leaves), *trees) == {"a": 111, "b": {"c": 222}}
    assert pytree.map_with_path(lambda keys, x, y: (keys, x + y), [first], [plain])[0]["b"]["c"] == ((0, "b", "c"), 202)
    with pytest.raises(ValueError, match=r"Only tree 1 has b\.c"):
        pytree.map(max, first, {"a": 1})


def test_the_mean_of_whole_checkpoints_restores_with_its_groups_and_ties(tmp_path):
    a, b = training(1, lr=0.25), training(3, lr=0.75)
    soup = pytree.map(mean, stored(a, tmp_path / "a"), stored(b, tmp_path / "b"))
    result = treeckpt.restore(training(), soup)
    assert_same(result["model"].state_dict(), optree.tree_map(mean, a["model"].state_dict(), b["model"].state_dict()))
    states = [one["optimizer"].state_dict()["state"] for one in (result, a, b)]
    assert_same(states[0], optree.tree_map(mean, *states[1:]))
    assert [group["lr"] for group in result["optimizer"].param_groups] == [0.5, 0.001]
    untyped = treeckpt.restore(None, soup["model"])
    assert untyped["0.weight"].data_ptr() == untyped["2.weight"].data_ptr()


def test_torchs_own_optimizer_state_keeps_its_indices():
    state = training(1)["optimizer"].state_dict()
    halved = pytree.map(lambda leaf: leaf / 2, state)
    assert [group["params"] for group in halved["param_groups"]] == [[0, 1], [2, 3, 4]]
    assert set(pytree.leaves(pytree.map(lambda leaf: "seen", state))) == {"seen"}


class Versioned(nn.Linear):
    """Its first version stored the weight negated."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = -state[prefix + "weight"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("version", [1, 2])
def test_the_versions_of_modules_survive(version, tmp_path):
    saved = nn.Sequential(Versioned(2, 2))
    saved[0]._version = version
    checkpoint = stored({"model": saved}, tmp_path)
    expected = nn.Sequential(Versioned(2, 2))
    expected.load_state_dict(copy.deepcopy(saved.state_dict()))
    leaves, structure = pytree.flatten(checkpoint)
    for source in (
        pytree.map(mean, checkpoint, checkpoint)["model"],
        pytree.map(mean, checkpoint["model"], saved.state_dict()),
        pytree.map(mean, treeckpt.to_tree(saved), checkpoint["model"]),
        pytree.unflatten(structure, leaves)["model"],
    ):
        assert_same(treeckpt.restore(nn.Sequential(Versioned(2, 2)), source).state_dict(), expected.state_dict())


def test_the_module_can_be_imported_by_name():
    import treeckpt.pytree
    from treeckpt.pytree import leaves

    assert leaves({"b": 1, "a": 2}) == [1, 2] and treeckpt.pytree.reduce(max, {"a": 1, "b": 2}) == 2


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_mapping_the_parts_of_a_sparse_or_quantized_tensor_warns(tmp_path):
    def tree(scale):
        quantized = torch.quantize_per_channel(
            counting(2, 2), torch.full((2,), scale), torch.zeros(2).long(), 0, torch.qint8
        )
        return {"sparse": torch.eye(3).roll(int(scale), 0).to_sparse(), "quantized": quantized, "dense": counting(2)}

    def each(function):
        return lambda keys, x, y: function(x, y) if hasattr(x, "dtype") and keys[0] != "dense" else x

    first, second = stored(tree(1.0), tmp_path / "a"), stored(tree(2.0), tmp_path / "b")
    for function in mean, lambda x, y: x * 2, lambda x, y: x if x.dtype.is_floating_point else y:
        with pytest.warns(treeckpt.CheckpointWarning, match="stored parts of sparse, quantized,"):
            pytree.map_with_path(each(function), first, second)
    taken = pytree.map_with_path(each(lambda x, y: y), first, second)
    assert_same(treeckpt.restore(None, taken)["sparse"].to_dense(), torch.eye(3).roll(2, 0))
    assert pytree.map(lambda leaf: getattr(leaf, "nbytes", 0), first)["sparse"]["values"] == 12


def test_trees_that_differ_are_refused_with_their_paths_folded():
    def tree(name):
        return {"model": {f"layers.{n}.{name}": counting(2) for n in range(40)}}

    with pytest.raises(treeckpt.MismatchError) as caught:
        pytree.map(max, tree("up"), tree("up"), tree("fc"))
    assert str(caught.value) == (
        "Trees 1 and 3 do not match. Only tree 1 has model.layers.{0-39}.up. Only tree 3 has model.layers.{0-39}.fc."
    )
    with pytest.raises(treeckpt.MismatchError, match=r"nested differently. Use treeckpt.flatten"):
        pytree.map(max, {"a.b": 1}, {"a": {"b": 1}})
    with pytest.raises(treeckpt.MismatchError, match="list"):
        pytree.map(max, [1], (1,))


SUBTREES = {
    "native": lambda model, path: stored({"model": model}, path)["model"],
    "whole tree": lambda model, path: stored(model, path).tree,
    "torch": lambda model, path: torch.save(model.state_dict(), path / "a.pt") or treeckpt.open(path / "a.pt").tree,
    "live transform": lambda model, path: treeckpt.transforms.select(model, "*"),
    "map": lambda model, path: pytree.map(lambda leaf: leaf, stored(model, path)),
}


@pytest.mark.parametrize("kind", SUBTREES)
def test_optree_pairs_the_leaves_of_a_module_with_those_of_a_plain_dict(kind, tmp_path):
    model = nn.Sequential(Versioned(2, 2), nn.BatchNorm1d(2))
    model[0]._version = 1
    subtree, plain = SUBTREES[kind](model, tmp_path), dict(model.state_dict())
    assert list(subtree) == list(plain) and optree.tree_structure(subtree) == optree.tree_structure(plain)
    assert_same([leaf[...] for leaf in optree.tree_leaves(subtree)], optree.tree_leaves(plain))
    gc.collect()
    restored = treeckpt.restore(nn.Sequential(Versioned(2, 2), nn.BatchNorm1d(2)), subtree)
    assert torch.equal(restored[0].weight, -model[0].weight)


def test_a_dict_with_versions_is_freed_and_leaves_them_to_no_other():
    model = nn.Sequential(Versioned(2, 2))
    model[0]._version = 1
    tree = treeckpt.transforms.select({"outer": {"model": model}}, "*")
    weight = weakref.ref(tree["outer"]["model"]["0.weight"])
    del tree
    gc.collect(1)
    assert weight() is None
    for source in [treeckpt.to_tree(model) for _ in range(3)]:
        with pytest.warns(treeckpt.CheckpointWarning, match="no module versions"):
            treeckpt.restore(nn.Sequential(Versioned(2, 2)), source)
