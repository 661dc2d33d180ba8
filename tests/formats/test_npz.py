"""NumPy's archives, stored and deflated, against the arrays that were saved."""

import io
import os
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest
import torch

import treeckpt
from tests.helpers import assert_same, bytes_read

CUBE = np.arange(24).reshape(2, 3, 4)
NUMBERS = {
    **{name: CUBE.astype(name) for name in ("bool", "uint8", "int16", "uint32", "float16", "float64", "complex64")},
    **{
        f"big {code}": (CUBE * 1.5 + (1j if "c" in code else 0)).astype(f">{code}")
        for code in ("i2", "f8", "c8", "c16")
    },
    "layers/0.columns": np.asfortranarray(CUBE),
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3), np.int8),
}
both = pytest.mark.parametrize("save", [np.savez, np.savez_compressed])


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def archive(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as file:
        for name, content in members:
            file.writestr(name, content)
    return path


@both
def test_numbers_come_back_in_any_order_of_bytes_and_elements(save, tmp_path):
    save(tmp_path / "a.npz", CUBE + 1, **NUMBERS)
    path = (tmp_path / "a.npz").rename(tmp_path / "weights.bin")  # The content counts, and not the suffix.
    checkpoint = treeckpt.open(path)
    expected = {name: array.astype(array.dtype.newbyteorder("=")) for name, array in NUMBERS.items()}
    assert checkpoint.format == "npz" and treeckpt.verify(path).ok
    assert_same(treeckpt.restore(None, path), expected | {"arr_0": CUBE + 1})
    for name in ("layers/0.columns", "big c16", "big i2"):
        assert_same(checkpoint[name][1, 1:, 1:3], torch.tensor(expected[name][1, 1:, 1:3]))


@both
def test_a_module_takes_its_weights(save, tmp_path):
    saved, fresh = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    save(tmp_path / "a.npz", **{name: value.numpy() for name, value in saved.state_dict().items()})
    assert_same(treeckpt.restore(fresh, tmp_path / "a.npz").state_dict(), saved.state_dict())


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@both
def test_text_and_objects_are_plain_data_and_no_pickle_runs(save, tmp_path):
    grid = np.asfortranarray(np.array([[1, None], ["x", 2.5]], object))
    words = np.asfortranarray([["a", "bé"], ["", "c"]])
    save(
        tmp_path / "a.npz", name="run", words=words, raw=b"ab", config={"lr": 0.1}, grid=grid, trap=Trap(tmp_path / "x")
    )
    assert treeckpt.open(tmp_path / "a.npz").tree == {
        "name": "run",
        "words": [["a", "bé"], ["", "c"]],
        "raw": b"ab",
        "config": {"lr": 0.1},
        "grid": [[1, None], ["x", 2.5]],
        "trap": {"__class__": "posix.mkdir", "__args__": (str(tmp_path / "x"),)},
    }
    assert not (tmp_path / "x").exists()


def test_a_dtype_that_torch_lacks_is_shown_as_bytes(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.asfortranarray(CUBE.astype(ml_dtypes.bfloat16)), when=np.datetime64(3, "s"))
    with pytest.warns(treeckpt.CheckpointWarning, match=r"dtypes torch lacks: w\.npy .*when\.npy"):
        checkpoint = treeckpt.open(tmp_path / "a.npz")
    assert_same(checkpoint["w"].read().view(torch.bfloat16)[..., 0], torch.tensor(CUBE).bfloat16())
    assert checkpoint["when"].read().view(torch.int64).item() == 3


def test_rows_of_a_deflated_array_are_read_from_the_nearest_place(tmp_path):
    rows = np.random.default_rng(0).integers(0, 256, (20, 2**20), np.uint8)
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=0) as file:
        file.writestr("rows.npy", npy(rows))
    array = treeckpt.open(tmp_path / "a.npz")["rows"]
    for row, most in ((0, 2), (19, 21), (13, 5), (18, 5), (7, 5)):
        before = bytes_read()
        assert np.array_equal(array[row], rows[row]) and bytes_read() - before < most * 2**20
    assert np.array_equal(array.read(), rows) and np.array_equal(array[:, 5:9], rows[:, 5:9])


@both
def test_damaged_values_fail_verify_and_a_whole_deflated_read(save, tmp_path):
    values = np.random.default_rng(0).integers(0, 256, 5000, np.uint8)
    save(path := tmp_path / "a.npz", w=values)
    data = bytearray(path.read_bytes())
    data[3000] ^= 1
    path.write_bytes(data)
    (problem,) = treeckpt.verify(path).problems
    assert "w.npy" in problem
    if save is np.savez_compressed:
        with pytest.raises(treeckpt.CorruptCheckpointError, match=r"w\.npy"):
            treeckpt.restore(None, path)


def header(text):
    return b"\x93NUMPY\x02\x00" + len(text).to_bytes(4, "little") + text.encode()


def header_of(dtype, shape):
    return header(repr({"descr": dtype, "fortran_order": False, "shape": shape}))


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ([("w.npy", npy(CUBE)[:-8])], "has 184 bytes for int64"),
        ([("w.npy", npy(CUBE))] * 2, "more than once"),
        ([("w.npy", header_of("<f4", (2**30, 2**30)))], r"2\*\*40 elements"),
        ([("w.npy", header(" " * 20_000))], "header claims"),
        ([("w.npy", header("(" * 5000))], "is not an npz file"),
        ([("w.npy", header_of("|S1", (2**20, 0)))], "strings or objects"),
        ([("w.npy", header_of("|S17000000", ()) + bytes(17_000_000))], "The limit is 16 MiB"),
        ([("w.npy", header_of("|O", ()) + pickle.dumps(7))], "is not an npz file"),
        ([("a.b.npy", npy(CUBE)), ("a.npy", npy({"b": 1}))], "cannot be told apart"),
        ([("notes.txt", b"x")], "numpy.savez did not write"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_archive_is_refused_with_its_cause(members, reason, tmp_path):
    with pytest.raises(treeckpt.CheckpointError, match=reason):
        treeckpt.open(archive(tmp_path / "a.npz", members))


def test_other_compression_and_a_false_size_are_refused(tmp_path):
    with pytest.raises(treeckpt.CheckpointError, match="another method than deflate"):
        treeckpt.open(archive(tmp_path / "a.npz", [("w.npy", npy(CUBE))], zipfile.ZIP_BZIP2))
    data = bytearray(archive(tmp_path / "a.npz", [("w.npy", header_of("|u1", (2**31,)))]).read_bytes())
    data[data.index(b"PK\x01\x02") + 27] = 0x80
    (tmp_path / "a.npz").write_bytes(data)
    with pytest.raises(treeckpt.CorruptCheckpointError, match="more bytes than it could inflate to"):
        treeckpt.open(tmp_path / "a.npz")


def test_an_empty_archive_opens_and_a_cut_one_is_damage(tmp_path):
    np.savez(path := tmp_path / "a.npz")
    assert treeckpt.open(path).tree == {}
    np.savez(path, w=CUBE)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(treeckpt.CorruptCheckpointError, match="truncated or damaged, or is not an npz file"):
        treeckpt.open(path)


@pytest.mark.parametrize(("offset", "reason"), [(33, "should list 2 files"), (46, r"lists a\.npy as `\.npy")])
def test_damage_to_the_list_of_members_loses_and_renames_no_array(offset, reason, tmp_path):
    np.savez(path := tmp_path / "a.npz", a=CUBE, b=CUBE)
    data = bytearray(path.read_bytes())
    data[data.index(b"PK\x01\x02") + offset] ^= 1  # The length of the first one's comment, or its name.
    path.write_bytes(data)
    with pytest.raises(treeckpt.CorruptCheckpointError, match=reason):
        treeckpt.open(path)
