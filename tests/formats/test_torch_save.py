"""Files from torch.save, against the values that were saved and against torch.load."""

import argparse
import collections
import dataclasses
import enum
import functools
import io
import os
import pickle
import resource
import sys
import tarfile
import zipfile

import hypothesis
import numpy as np
import psutil
import pytest
import torch
from hypothesis import strategies as st
from torch import nn

import treeckpt
from tests.helpers import assert_same, bytes_read, counting, raw
from tests.launch import launch
from treeckpt.formats import arrays

both_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "older"])


def saved(value, path, zipped=True, **settings):
    torch.save(value, path, _use_new_zipfile_serialization=zipped, **settings)
    return path


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def trained():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    step(model, optimizer, scheduler)
    return model, optimizer, scheduler


def step(model, optimizer, scheduler):
    optimizer.zero_grad()
    model(counting(5, 3).sin()).square().sum().backward()
    optimizer.step()
    scheduler.step()


@both_formats
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_values_come_back_as_saved(tmp_path, zipped, protocol):
    base = counting(4, 5, 6)
    dtypes = [torch.bool, torch.int8, torch.int16, torch.int64, torch.half, torch.bfloat16, torch.double]
    dtypes += [torch.complex64, torch.complex128, torch.uint16, torch.float8_e4m3fn, torch.float8_e5m2]
    wave = torch.complex(counting(3), counting(3, start=5))
    tree = {
        "dtypes": {str(dtype): counting(2, 3, dtype=dtype) for dtype in dtypes},
        "views": [base, base[1:3, ::2, 2:], base.permute(2, 0, 1), base[2, 3, 4], base[:0], base[0, 0].expand(3, 6)],
        "pending": [wave.conj(), torch._neg_view(counting(3))],
        "numpy": [np.arange(6).reshape(2, 3), np.asfortranarray(np.eye(2, 3)), np.float32(1.5), np.zeros((0, 2))],
        7: (None, True, 2**70, float("inf"), 1 + 2j, "é", b"\xff\0", b"", {1, 2}, frozenset("a"), [], {}),
        (1, "key"): [torch.bfloat16, torch.device("cuda", 3)],
    }
    assert_same(treeckpt.restore(None, saved(tree, tmp_path / "no suffix", zipped, pickle_protocol=protocol)), tree)


@both_formats
def test_sparse_and_quantized_tensors_come_back(tmp_path, zipped):
    dense = counting(4, 6) % 3
    tree = {
        "coo": dense.to_sparse(),
        "csr": dense.to_sparse_csr(),
        "bsc": dense.to_sparse_bsc((2, 2)),
        "tensor": torch.quantize_per_tensor(dense, 0.5, 3, torch.quint8),
        "channel": torch.quantize_per_channel(dense, torch.rand(4) + 1, torch.arange(4), 0, torch.qint8),
    }
    found = treeckpt.restore(None, saved(tree, tmp_path / "a.pt", zipped))
    for name, tensor in tree.items():
        assert (found[name].layout, found[name].dtype) == (tensor.layout, tensor.dtype)
        assert torch.equal(*(t.dequantize() if t.is_quantized else t.to_dense() for t in (found[name], tensor)))


def test_a_torchao_model_restores_from_its_state_dict(tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    source, target = nn.Linear(32, 8), nn.Linear(32, 8)
    for model in (source, target):
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    treeckpt.restore(target, saved(source.state_dict(), tmp_path / "a.pt"))
    assert torch.equal(target(torch.ones(32)), source(torch.ones(32)))


@hypothesis.given(st.data())
def test_any_box_of_any_view_reads_right(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(1, 7), max_size=4))
    strides = data.draw(st.lists(st.integers(0, 60), min_size=len(shape), max_size=len(shape)))
    view = counting(2000).as_strided(shape, strides, data.draw(st.integers(0, 9)))
    index = tuple(slice(*sorted(data.draw(st.tuples(*[st.integers(0, size)] * 2)))) for size in shape)
    path = saved({"x": view}, tmp_path_factory.getbasetemp() / "view.pt")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "_SCRATCH_BYTES", data.draw(st.sampled_from([4, 64, 4096])))
        patch.setattr(arrays, "_GAP_BYTES", data.draw(st.sampled_from([0, 40, 4096])))
        assert_same(treeckpt.open(path)["x"][index], view[index])


@both_formats
def test_opening_reads_no_arrays_and_a_box_reads_little(tmp_path, zipped):
    big = counting(64, 65536)
    treeckpt.open(saved({"x": big[:1, :1].clone()}, tmp_path / "warm.pt", zipped))["x"].read()
    path, descriptors = saved({"x": big}, tmp_path / "a.pt", zipped), len(os.listdir("/proc/self/fd"))
    before = bytes_read()
    checkpoint = treeckpt.open(path)
    assert_same(checkpoint["x"][:, 100:164], big[:, 100:164])
    assert bytes_read() - before < 64 * 1024
    assert len(os.listdir("/proc/self/fd")) == descriptors


def test_only_identical_views_are_ties(tmp_path):
    weight = counting(3, 3)
    checkpoint = treeckpt.open(saved({"a": weight, "b": weight.detach(), "t": weight.T}, tmp_path / "a.pt"))
    assert checkpoint["a"] is checkpoint["b"] and checkpoint["a"] is not checkpoint["t"]


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
def test_training_resumes_from_torch_state_dicts(tmp_path, prefix):
    model, optimizer, scheduler = original = trained()
    weights = {prefix + name: value for name, value in model.state_dict().items()}
    path = saved([weights, optimizer.state_dict(), scheduler.state_dict()], tmp_path / "last.tar")
    fresh = network()
    optimizer = torch.optim.AdamW(fresh.parameters())
    resumed = treeckpt.restore([fresh, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [9])], path)
    for _ in range(3):
        step(*original)
        step(*resumed)
    assert_same(fresh.state_dict(), model.state_dict())


@both_formats
@pytest.mark.filterwarnings("ignore:Couldn't retrieve source")
def test_a_pickled_module_is_its_state_dict(tmp_path, zipped):
    model = trained()[0]
    model.register_buffer("cache", torch.ones(1), persistent=False)
    assert_same(treeckpt.restore(None, saved(model, tmp_path / "a.pt", zipped)), model.state_dict())


@both_formats
@pytest.mark.filterwarnings("ignore:Couldn't retrieve source")
def test_training_resumes_from_pickled_objects(tmp_path, zipped):
    original = trained()
    path = saved(list(original), tmp_path / "a.pt", zipped)
    optimizer = torch.optim.AdamW((fresh := network()).parameters())
    resumed = treeckpt.restore([fresh, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [9])], path)
    for _ in range(3):
        step(*original)
        step(*resumed)
    assert_same(fresh.state_dict(), original[0].state_dict())


def test_a_module_is_whole_when_its_child_points_back_at_it(tmp_path):
    model = network()
    model[0].owners = [model]
    found = treeckpt.restore(None, saved({"first": model[0], "model": model}, tmp_path / "a.pt"))
    assert_same(found, {"first": model[0].state_dict(), "model": model.state_dict()})


class Config:
    @dataclasses.dataclass(slots=True)
    class Optimizer:
        lr: float


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_nested_class_with_slots_is_read_by_its_attributes(tmp_path, protocol):
    found = treeckpt.restore(None, saved(Config.Optimizer(0.5), tmp_path / "a.pt", pickle_protocol=protocol))
    assert found == {"__class__": f"{__name__}.Config.Optimizer", "lr": 0.5}


def test_numpy_strings_are_strings(tmp_path):
    classes = {name: index for index, name in enumerate(np.unique(["cat", "", "bébé"]))}
    assert treeckpt.restore(None, saved(classes, tmp_path / "a.pt")) == {"": 0, "bébé": 1, "cat": 2}


def test_a_tensor_that_xla_saved_through_numpy_has_its_own_dtype(tmp_path):
    values = Calls(torch._utils._rebuild_device_tensor_from_numpy, counting(2, 3).numpy(), torch.bfloat16, "cpu", False)
    path = saved({"w": values}, tmp_path / "a.pt")
    assert_same(treeckpt.restore(None, path), torch.load(path, weights_only=False))


class Colour(enum.Enum):
    RED = 1


class Settings(dict):
    pass


Point = collections.namedtuple("Point", "x y")


def test_unknown_objects_become_data_that_can_be_saved(tmp_path):
    loop = argparse.Namespace(size=3, weight=counting(2))
    loop.parent = loop
    tree = {
        "args": loop,
        "settings": Settings(a=1),
        "point": Point(1, 2),
        "by": {Colour.RED: 5},
        "function": torch.relu,
    }
    tree |= {
        "words": np.array(["a"], dtype=object),
        "partial": functools.partial(max, 1),
        "rng": np.random.default_rng(),
    }
    checkpoint = treeckpt.open(saved(tree, tmp_path / "a.pt"))
    treeckpt.save(checkpoint.tree, tmp_path / "native")
    found = treeckpt.restore(None, tmp_path / "native")
    args = {"__class__": "argparse.Namespace", "size": 3, "weight": counting(2), "parent": "<cycle>"}
    assert_same(found["args"], args)
    assert found["settings"] == {"a": 1} and found["by"] == {"<key 0>": 5}
    assert found["point"] == {"__class__": f"{__name__}.Point", "__args__": (1, 2)}


class Calls:
    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


@both_formats
def test_a_function_that_a_pickle_names_does_not_run(tmp_path, zipped):
    marker = tmp_path / "ran"
    path = saved({"x": Calls(os.mkdir, str(marker)), "w": counting(2)}, tmp_path / "a.pt", zipped)
    found = treeckpt.restore(None, path)
    assert found["x"] == {"__class__": "posix.mkdir", "__args__": (str(marker),)}
    assert treeckpt.verify(path).ok and not marker.exists()
    torch.load(path, weights_only=False)
    assert marker.exists()


def archive(path, data, **others):
    with zipfile.ZipFile(path, "w") as file:
        for name, content in {"data.pkl": data, **others}.items():
            file.writestr(f"archive/{name}", content)
    return path


def test_a_module_that_a_pickle_names_is_not_imported(tmp_path):
    assert treeckpt.open(archive(tmp_path / "a.pt", b"cthis\ns\n.")).tree == {"__class__": "this.s"}
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    ("wrap", "times", "reason"), [(lambda x: [x, x], 60, "expand"), (lambda x: [x], 150, "nested")]
)
def test_a_pickle_past_the_limits_is_refused(tmp_path, wrap, times, reason):
    value = functools.reduce(lambda inner, _: wrap(inner), range(times), 0)
    with pytest.raises(treeckpt.CorruptCheckpointError, match=reason):
        treeckpt.open(archive(tmp_path / "a.pt", pickle.dumps(value)))


def open_in_little_memory(path):
    most = psutil.Process().memory_info().data + 2**28
    resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    try:
        return treeckpt.restore(None, path)
    except treeckpt.CheckpointError as error:
        assert not isinstance(error.__cause__, MemoryError)
        return "refused"


@pytest.mark.parametrize(
    ("data", "outcome"),
    [
        (b"K\x07" + pickle.LONG_BINPUT + b"\xff\xff\xff\x7f.", 7),
        *((code + (2**33).to_bytes(8, "little") + b".", "refused") for code in (pickle.BINBYTES8, pickle.BYTEARRAY8)),
    ],
)
def test_a_huge_index_or_length_allocates_nothing(tmp_path, data, outcome):
    first = b"".join(pickle.dumps(part, 2) for part in (torch.serialization.MAGIC_NUMBER, 1001, {}))
    (tmp_path / "older.pt").write_bytes(first + data + pickle.dumps([]))
    for path in (tmp_path / "older.pt", archive(tmp_path / "a.pt", data)):
        assert launch(0, open_in_little_memory, path) == [outcome]


@pytest.mark.parametrize(
    ("tensor", "reason"),
    [
        (torch.ones(1).expand(2**30), "4 bytes stand for"),
        (torch.ones(0, 2**50), "2..40 elements"),
        (torch.ones(2**50, device="meta"), "2..40 elements"),
        (torch.ones([1] * 40), "32 dimensions"),
    ],
    ids=["expanded", "empty", "meta", "deep"],
)
def test_a_shape_past_the_limits_is_refused(tmp_path, tensor, reason):
    with pytest.raises(treeckpt.CheckpointError, match=reason):
        treeckpt.open(saved(tensor, tmp_path / "a.pt"))


def test_a_tensor_cannot_reach_past_its_storage(tmp_path):
    with zipfile.ZipFile(saved(counting(4), tmp_path / "a.pt")) as whole:
        path = archive(tmp_path / "b.pt", whole.read("a/data.pkl"), **{"data/0": bytes(12)})
    with pytest.raises(treeckpt.CorruptCheckpointError, match=r"b\.pt.*too short"):
        treeckpt.open(path)


@both_formats
def test_a_file_cut_anywhere_is_refused(tmp_path, zipped):
    data = saved({"a": counting(40), "b": counting(3)}, io.BytesIO(), zipped).getvalue()
    for size in [*range(0, len(data), 13), len(data) - 1]:
        (tmp_path / "cut.pt").write_bytes(data[:size])
        with pytest.raises(treeckpt.CorruptCheckpointError, match=r"cut\.pt.*truncated"):
            treeckpt.open(tmp_path / "cut.pt")


def test_no_changed_byte_of_an_archive_gets_past_verify(tmp_path):
    tree, path = {"a": counting(8), "step": 5}, tmp_path / "a.pt"
    data = saved(tree, io.BytesIO()).getvalue()
    for position in range(0, len(data), 3):
        path.write_bytes(data[:position] + bytes([data[position] ^ 0x11]) + data[position + 1 :])
        try:
            report = treeckpt.verify(path)
        except treeckpt.CheckpointError as error:
            assert "a.pt" in str(error)
            continue
        assert all("a.pt" in problem for problem in report.problems)
        if report.ok:
            assert_same(treeckpt.restore(None, path), tree)


def test_verify_lists_every_damaged_storage(tmp_path):
    tensors = [counting(9, start=100 * index) for index in range(3)]
    path = saved(tensors, tmp_path / "a.pt")
    path.write_bytes(path.read_bytes().replace(raw(tensors[0]), bytes(36)).replace(raw(tensors[2]), bytes(36)))
    assert [problem.split()[3] for problem in treeckpt.verify(path).problems] == ["a/data/0", "a/data/2"]


def test_an_archive_without_crcs_is_sound(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        path = saved(counting(5), tmp_path / "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert treeckpt.verify(path).ok
    assert_same(treeckpt.restore(None, path), counting(5))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_other_archives_are_refused_by_name(tmp_path):
    torch.jit.save(torch.jit.trace(nn.Linear(1, 1), torch.ones(1)), tmp_path / "script.pt")
    np.savez(tmp_path / "arrays.npz", np.ones(1))
    archive(tmp_path / "big.pt", b"N.", byteorder="big")
    with tarfile.open(tmp_path / "first.pth", "w") as tar:
        tar.addfile(tarfile.TarInfo("pickle"))
    reasons = {"script.pt": "TorchScript", "arrays.npz": "did not write", "big.pt": "big-endian", "first.pth": "a tar"}
    for name, reason in reasons.items():
        with pytest.raises(treeckpt.CheckpointError, match=reason):
            treeckpt.open(tmp_path / name, format="torch")


def test_a_dataclass_takes_its_type_from_the_template(tmp_path):
    path = saved(Config.Optimizer(0.5), tmp_path / "a.pt")
    assert treeckpt.restore(Config.Optimizer(0.0), path, allow_extra="*__class__") == Config.Optimizer(0.5)


def test_a_numpy_string_of_no_text_is_damage(tmp_path):
    torch.save(np.str_("abc"), tmp_path / "a.pt", pickle_protocol=4, _use_new_zipfile_serialization=False)
    assert treeckpt.restore(None, tmp_path / "a.pt") == "abc"
    (tmp_path / "a.pt").write_bytes((tmp_path / "a.pt").read_bytes().replace(b"b\0\0\0", b"b\0\0\x7f"))
    with pytest.raises(treeckpt.CorruptCheckpointError, match="no text"):
        treeckpt.open(tmp_path / "a.pt")
