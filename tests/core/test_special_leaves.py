"""Leaves that are neither plain tensors nor scalars, from a native checkpoint and from a file of `torch.save`."""

import dataclasses
import enum
import io
import pathlib

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.utils import _pytree as torch_pytree

import treeckpt
from tests.helpers import assert_same, counting

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:.*(beta|deprecated|prototype):UserWarning")


@pytest.fixture(params=["native", "torch", "converted"])
def stored(request, tmp_path):
    def store(tree):
        if request.param != "native":
            torch.save(tree, tmp_path / "a.pt")
            tree = treeckpt.open(tmp_path / "a.pt")
        if request.param == "torch":
            return tree
        treeckpt.save(tree, tmp_path / "a")
        return treeckpt.open(tmp_path / "a")

    return store


class Phase(enum.Enum):
    WARMUP = "warmup"
    DECAY = (1, 2)


def test_enums_paths_and_generators_take_their_type_from_the_template(stored):
    generator = torch.Generator().manual_seed(3)
    source = stored({"phase": Phase.DECAY, "path": pathlib.Path("a/b"), "generator": generator})
    found = treeckpt.restore({"phase": Phase.WARMUP, "path": pathlib.Path(), "generator": torch.Generator()}, source)
    assert (found["phase"], found["path"]) == (Phase.DECAY, pathlib.Path("a/b"))
    assert_same(torch.rand(2, generator=found["generator"]), torch.rand(2, generator=generator))


@pytest.mark.parametrize("template", [Phase.WARMUP, io.BytesIO()])
def test_a_value_that_cannot_take_the_type_is_named(template):
    with pytest.raises(treeckpt.MismatchError, match=rf"At run\.x: .*{type(template).__name__}"):
        treeckpt.restore({"run": {"x": template}}, {"run": {"x": 7}})


@pytest.mark.parametrize("position", [0, 2])
def test_a_buffer_keeps_its_bytes_and_position(stored, position):
    buffer = io.BytesIO(b"\x00\xffabc")
    buffer.seek(position)
    found = treeckpt.restore({"buffer": io.BytesIO(b"other")}, stored({"buffer": buffer}))["buffer"]
    assert (found.getvalue(), found.tell()) == (b"\x00\xffabc", position)


def jagged(*sizes):
    return torch.nested.nested_tensor([counting(size, 3, start=size) for size in sizes], layout=torch.jagged)


JAGGED = {
    "plain": lambda: jagged(2, 0, 4),
    "transposed": lambda: jagged(2, 1, 4).transpose(1, 2),
    "with holes": lambda: torch.nested.nested_tensor_from_jagged(
        counting(9, 3), torch.tensor([0, 3, 6, 9]), torch.tensor([1, 3, 2])
    ),
}


@pytest.mark.parametrize("kind", JAGGED)
def test_a_jagged_tensor_comes_back_with_the_saved_rows(stored, kind, tmp_path):
    rows = JAGGED[kind]()
    source, template = stored({"rows": rows}), jagged(1, 1, 1)
    template = template.transpose(1, 2).detach() if kind == "transposed" else template.detach()
    treeckpt.export(source, tmp_path / "out.pt", format="torch")
    for found in (treeckpt.restore({"rows": template}, source), treeckpt.restore(None, source)):
        assert_same(found["rows"].unbind(), rows.unbind())
    assert_same(torch.load(tmp_path / "out.pt")["rows"].unbind(), rows.unbind())
    assert treeckpt.restore({"rows": template}, source, inplace=True)["rows"] is template
    assert_same(template.unbind(), rows.unbind())
    assert "rows" in treeckpt.plan({"rows": jagged(1, 1)}, source).mismatched


@pytest.mark.parametrize("sizes", [(2, 0, 4), (1, 1, 4), (1, 1, 1)])
@pytest.mark.parametrize("is_parameter", [False, True])
def test_a_modules_jagged_tensor_is_filled_with_the_saved_rows(stored, sizes, is_parameter):
    def module_with(rows):
        module = torch.nn.Linear(2, 2)
        module.rows = torch.nn.Parameter(rows) if is_parameter else torch.nn.Buffer(rows)
        return module

    saved, template = module_with(jagged(2, 0, 4) + 5), module_with(jagged(*sizes))
    rows = template.rows
    treeckpt.restore(template, stored(saved))
    assert template.rows is rows and isinstance(rows, torch.nn.Parameter) == is_parameter
    assert_same(rows.detach().unbind(), (jagged(2, 0, 4) + 5).unbind())
    assert torch.equal(template.weight, saved.weight)


@pytest.mark.parametrize("sizes", [(2, 0, 4), (1, 1, 4)])
def test_the_optimizer_of_a_jagged_parameter_goes_on_as_an_uninterrupted_one(sizes, tmp_path):
    def new_state(*sizes):
        model = nn.ParameterDict({"rows": nn.Parameter(jagged(*sizes))})
        return {"optimizer": torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), "model": model}

    def step(state):
        state["optimizer"].zero_grad()
        state["model"]["rows"].values().square().sum().backward()
        state["optimizer"].step()
        return state["model"]["rows"].detach().unbind()

    uninterrupted = new_state(2, 0, 4)
    step(uninterrupted)
    treeckpt.save(uninterrupted, tmp_path)
    assert_same(step(treeckpt.restore(new_state(*sizes), tmp_path)), step(uninterrupted))


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc, torch.sparse_coo])
@pytest.mark.parametrize("grows", [False, True])
def test_a_sparse_tensor_is_filled_in_place_with_another_number_of_values(layout, grows):
    saved, template = (counting(3, 3), torch.eye(3)) if grows else (torch.eye(3), counting(3, 3))
    template = template.to_sparse(layout=layout)
    treeckpt.restore([template], [saved.to_sparse(layout=layout)], inplace=True)
    assert_same(template.to_dense(), saved)


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_quantized_recurrent_layer_is_restored_and_exported(stored, layer, dtype, tmp_path):
    def model():
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(layer(4, 5, 2)), {layer}, dtype)

    original, inputs = model(), torch.randn(3, 2, 4)
    source = stored(original.state_dict())
    assert_same(treeckpt.restore(model(), source)(inputs), original(inputs))
    treeckpt.export(source, tmp_path / "out.pt", format="torch")
    loaded = model()
    loaded.load_state_dict(torch.load(tmp_path / "out.pt", weights_only=False))
    assert_same(loaded(inputs), original(inputs))


def config(lr, width):
    return OmegaConf.create(
        {"lr": lr, "model": {"depths": [width, {"lr": "${lr}"}], "width": width}, "path": "???", "none": None}
    )


def test_a_config_keeps_its_flags_and_interpolations(stored):
    template = config(0.5, 1)
    OmegaConf.set_struct(template, True)
    OmegaConf.set_readonly(template, True)
    source = stored({"config": config(0.1, 8)})
    assert source["config.model.depths.0"] == 8
    found = treeckpt.restore({"config": template}, source)["config"]
    assert OmegaConf.to_container(found) == OmegaConf.to_container(config(0.1, 8))
    assert OmegaConf.is_struct(found) and OmegaConf.is_readonly(found) and template.lr == 0.5


def test_an_interpolation_gives_way_to_another_saved_value():
    found = treeckpt.restore(OmegaConf.create({"a": 1, "b": "${a}"}), OmegaConf.create({"a": 2, "b": 1}))
    assert OmegaConf.to_container(found) == {"a": 2, "b": 1}


@dataclasses.dataclass
class Schedule:
    steps: int = 1
    milestones: list[int] = dataclasses.field(default_factory=lambda: [1, 2])


def test_a_structured_config_checks_the_saved_types(stored):
    source = stored([OmegaConf.structured(Schedule(5, [3, 4])), OmegaConf.create([1, [2]])])
    found = treeckpt.restore([OmegaConf.structured(Schedule), OmegaConf.create([0, [0]])], source)
    assert (OmegaConf.to_object(found[0]), OmegaConf.to_container(found[1])) == (Schedule(5, [3, 4]), [1, [2]])
    with pytest.raises(treeckpt.MismatchError, match="steps"):
        treeckpt.restore(OmegaConf.structured(Schedule), {"steps": "many", "milestones": [1, 2]})


def test_a_restored_set_is_not_the_sources(stored):
    source = stored({"seen": {1, 2}})
    for template in ({"seen": set()}, None):
        treeckpt.restore(template, source)["seen"].add(3)
    assert source["seen"] == {1, 2}


@dataclasses.dataclass
class Keyed:
    mean: torch.Tensor
    count: int


torch_pytree.register_dataclass(Keyed)


def test_a_type_that_torch_flattens_with_keys_is_saved_under_them(tmp_path):
    treeckpt.save(Keyed(counting(2), 3), tmp_path)
    assert list(treeckpt.open(tmp_path)) == ["mean", "count"]
    assert_same(vars(treeckpt.restore(Keyed(torch.zeros(2), 0), tmp_path)), {"mean": counting(2), "count": 3})


VIEWS = {
    "ranges": lambda base: [base.reshape(-1)[:8], base.reshape(-1)[4:]],
    "row and column": lambda base: [base[1], base[:, 2]],
    "transpose": lambda base: [base, base.T],
    "three in a row": lambda base: [base[0], base[:2], base[1]],
    "bytes": lambda base: [base, base[0].view(torch.uint8)],
    "numpy": lambda base: [base.numpy()[::-1], base[0]],
}


@pytest.mark.parametrize("kind", VIEWS)
def test_overlapping_targets_need_saved_values_that_agree(kind):
    base = torch.zeros(3, 4)
    saved = [
        view.copy() if isinstance(view, np.ndarray) else view.clone() for view in VIEWS[kind](counting(3, 4, start=1))
    ]
    with pytest.raises(treeckpt.MismatchError, match="overlaps"):
        treeckpt.restore(VIEWS[kind](base), [saved[0], saved[1] + 1, *saved[2:]], inplace=True)
    assert not base.any()
    assert_same(treeckpt.restore(VIEWS[kind](base), saved, inplace=True), saved)


def test_interleaved_targets_do_not_overlap():
    base = torch.zeros(2, 4)
    treeckpt.restore([base[:, :2], base[:, 2:]], [torch.ones(2, 2), torch.full((2, 2), 2.0)], inplace=True)
    assert base.tolist() == [[1, 1, 2, 2]] * 2


def test_a_lazy_array_compares_by_element_and_hashes_by_identity(stored):
    source = stored({"a": counting(3), "b": torch.ones(3)})
    a, b = source["a"], source["b"]
    for other in (b, torch.ones(3), np.ones(3, np.float32), 1, np.float32(1)):
        assert [(a == other).tolist(), (a != other).tolist()] == [[False, True, False], [True, False, True]]
        assert [(a < other).tolist(), (a >= other).tolist()] == [[True, False, False], [False, True, True]]
    assert (torch.ones(3) == a).tolist() == [False, True, False]
    assert a != "a" and a != treeckpt.abstract(a) and {a: 1, b: 2}[a] == 1


def test_an_array_without_a_finite_value_has_no_norm(stored):
    stats = stored({"nan": torch.full((3,), torch.nan), "zero": torch.zeros(3), "empty": torch.zeros(0)}).stats()
    assert [one.norm for one in stats.values()] == [None, 0, 0]
    assert "nan" in repr(stats) and repr(stats["nan"])
