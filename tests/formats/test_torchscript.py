"""Archives of `torch.jit.save`, against the modules that were saved."""

import zipfile

import pytest
import torch
from torch import nn

import treeckpt
from tests.helpers import assert_same, counting

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.ReLU())
        self.lstm, self.head = nn.LSTM(4, 3), nn.Linear(3, 4)
        self.head.weight = self.body[0].weight
        self.sizes, self.label = [1, 2], "network"

    def forward(self, inputs):
        return self.head(self.lstm(self.body(inputs))[0])


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.many, self.named = counting(2), [counting(1), counting(3)], {"a": counting(2, 2).T}

    def forward(self):
        return self.plain, self.many, self.named


@pytest.mark.parametrize("convert", [torch.jit.script, lambda module: torch.jit.trace(module, torch.rand(2, 3))])
def test_the_tree_is_the_state_dict_and_fills_the_eager_module(convert, tmp_path):
    module = Network()
    module(torch.rand(5, 3))
    torch.jit.save(convert(module.eval()), path := tmp_path / "a.pt")
    checkpoint = treeckpt.open(path)
    assert checkpoint.format == "torchscript" and treeckpt.verify(path).ok
    assert checkpoint["head.weight"] is checkpoint["body.0.weight"]
    assert_same(treeckpt.restore(None, path), dict(module.state_dict()))
    assert_same(treeckpt.restore(Network(), path).state_dict(), module.state_dict())
    with pytest.raises(treeckpt.CheckpointError, match="format 'torchscript'"):
        treeckpt.open(path, format="torch")


def test_tensors_outside_the_state_dict_are_there_also_after_the_archive_was_compressed(tmp_path):
    torch.jit.save(torch.jit.script(Tables()), tmp_path / "a.pt")
    with (
        zipfile.ZipFile(tmp_path / "a.pt") as old,
        zipfile.ZipFile(tmp_path / "b.zip", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    expected = {"plain": counting(2), "many.0": counting(1), "many.1": counting(3), "named.a": counting(2, 2).T}
    for name in ("a.pt", "b.zip"):
        assert_same(treeckpt.restore(None, tmp_path / name), expected)


def test_a_frozen_module_gives_its_constants_with_a_warning(tmp_path):
    module = nn.Embedding(3, 2).eval()
    torch.jit.save(torch.jit.freeze(torch.jit.script(module)), tmp_path / "a.pt")
    with pytest.warns(treeckpt.CheckpointWarning, match="torch.jit.freeze"):
        assert_same(treeckpt.restore(None, tmp_path / "a.pt"), {"CONSTANTS.c0": module.weight.detach()})


def test_a_frozen_module_that_keeps_an_attribute_gives_its_constants_too(tmp_path):
    module = nn.Linear(3, 2).eval()
    torch.jit.save(torch.jit.freeze(torch.jit.script(module), preserved_attrs=["bias"]), tmp_path / "a.pt")
    with pytest.warns(treeckpt.CheckpointWarning, match="torch.jit.freeze"):
        tree = treeckpt.restore(None, tmp_path / "a.pt")
    assert_same(tree, {"bias": module.bias.detach(), "CONSTANTS.c0": module.weight.detach()})


@pytest.mark.parametrize(
    ("pickled", "reason"),
    [
        (b"\x80\x02" + b"]" * 200 + b"a" * 199 + b".", "nested over 100 deep"),
        (b"N" * 17_000_000, "The limit is 16 MiB"),
    ],
    ids=["deep", "large"],
)
def test_a_pickle_past_a_limit_is_refused(pickled, reason, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.pt", "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("a/data.pkl", pickled)
        file.writestr("a/constants.pkl", b").")
    with pytest.raises(treeckpt.CheckpointError, match=reason):
        treeckpt.open(tmp_path / "a.pt")
