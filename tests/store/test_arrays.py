"""What is on disk is zarr, and every way of reading it agrees."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import zarr

import treeckpt
from tests.helpers import assert_same, bytes_read, counting
from tests.launch import in_forked_child
from tests.store.trees import cut_at_four, files, mixed, small
from treeckpt.storage import storage_at
from treeckpt.storage.local import LocalStorage
from treeckpt.store.commit import read_manifest
from treeckpt.store.reader import Reader

MiB = 1 << 20
SHAPES = [(), (0, 3), (1,), (131,), (17, 8), (3, 101), (5, 7, 11), (1, 1, 67)]
ZARR_DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.float32, torch.complex128]


def corpus(dtypes):
    return {
        f"{str(dtype)[6:]}-{n}": counting(*shape, dtype=dtype) for dtype in dtypes for n, shape in enumerate(SHAPES)
    }


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("pack_below", [0, MiB])
def test_direct_reads_and_tensorstore_agree_with_what_was_saved(tmp_path, compression, pack_below):
    tree = corpus([torch.bfloat16, torch.float32])
    options = treeckpt.Options(compression=compression, pack_below=pack_below, chunk_bytes=200)
    treeckpt.save(tree, tmp_path, options=options)
    storage = storage_at(tmp_path, treeckpt.Options(verify=False))
    for direct in (True, False):
        opened = Reader(storage, read_manifest(storage), direct=direct).checkpoint()
        for path, expected in tree.items():
            assert_same(opened[path].read(), expected, path)
            if expected.ndim:
                assert_same(opened[path][..., 1:-1], expected[..., 1:-1], path)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_stock_zarr_reads_the_arrays(tmp_path, compression):
    tree = corpus(ZARR_DTYPES)
    treeckpt.save(tree, tmp_path, options=treeckpt.Options(compression=compression, pack_below=0, chunk_bytes=600))
    opened = treeckpt.open(tmp_path)
    for path, expected in tree.items():
        assert_same(np.asarray(zarr.open_array(opened[path].zarr_path, mode="r")[...]), expected.numpy(), path)


@pytest.mark.parametrize("pack_below", [0, MiB])
def test_direct_writes_give_the_files_that_tensorstore_writes(tmp_path, pack_below):
    tree = corpus([*ZARR_DTYPES, torch.bfloat16]) | {"padded": cut_at_four((3, 7), 1), "strided": counting(9, 40).T}
    contents, requests = [], []
    for name, settings in {"direct": {}, "tensorstore": {"file_io_sync": False}}.items():
        options = treeckpt.Options(pack_below=pack_below, chunk_bytes=600, storage=settings)
        with mock.patch.object(LocalStorage, "call", autospec=True, side_effect=LocalStorage.call) as call:
            treeckpt.save(tree, tmp_path / name, options=options)
        (attempt,) = (tmp_path / name).glob("1-*")
        contents.append({file.relative_to(attempt): file.read_bytes() for file in files(attempt)})
        requests.append(call.call_count)
    assert requests[0] == 0 and requests[1] >= len(contents[1])
    indexes = [json.loads(found.pop(Path("index-0.json"))) for found in contents]
    assert sorted(indexes[0]["blocks"]) == sorted(indexes[1]["blocks"])
    assert contents[0] == contents[1]


def test_a_pack_is_as_the_format_describes(tmp_path):
    treeckpt.save({"a": counting(3), "b": counting(2, dtype=torch.int8, start=7)}, tmp_path)
    (attempt,) = tmp_path.glob("1-*")
    assert (attempt / "pack-0/c.0").read_bytes() == np.array([0, 1, 2, 0], "<f4").tobytes() + b"\x07\x08"
    index = json.loads((attempt / "index-0.json").read_bytes())
    assert index["pack"] == [18] and [row[:2] + row[3:] for row in index["blocks"]] == [[0, 0, 0, 0], [1, 0, 0, 16]]
    assert treeckpt.open(tmp_path)["a"].zarr_path is None


def test_zstd_shrinks_arrays_and_packs(tmp_path):
    tree = {"own": torch.zeros(MiB), "packed": torch.ones(MiB // 8)}
    treeckpt.save(tree, tmp_path, options=treeckpt.Options(compression="zstd"))
    assert sum(file.stat().st_size for file in files(tmp_path)) < MiB // 50
    assert_same(treeckpt.restore(None, tmp_path), tree)


def test_one_small_leaf_does_not_cost_its_pack(tmp_path):
    treeckpt.save({f"w{n}": counting(10_000, start=n) for n in range(200)}, tmp_path)
    opened = treeckpt.open(tmp_path)
    opened["w0"].read()
    before = bytes_read()
    assert_same(opened["w100"].read(), counting(10_000, start=100))
    assert 40_000 <= bytes_read() - before < 80_000


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_reads_and_writes_raw_files_and_is_refused_the_rest(tmp_path):
    treeckpt.save(mixed(), tmp_path / "raw", options=small())
    treeckpt.save(mixed(), tmp_path / "zstd", options=small(compression="zstd"))
    raw, compressed = treeckpt.open(tmp_path / "raw"), treeckpt.open(tmp_path / "zstd")
    compressed["big"].read()
    assert in_forked_child(lambda: raw["big"][3:].tolist()) == mixed()["big"][3:].tolist()
    assert in_forked_child(lambda: treeckpt.restore(None, tmp_path / "raw")["ids"].tolist()) == [2000, 2001, 2002]
    assert in_forked_child(lambda: treeckpt.save(mixed(), tmp_path / "child", options=small())) is None
    assert_same(treeckpt.restore(None, tmp_path / "child"), mixed())
    zstd = small(compression="zstd")
    for call in (
        compressed["big"].read,
        lambda: treeckpt.save(mixed(), tmp_path / "new", options=zstd),
        lambda: treeckpt.verify(tmp_path / "raw"),
    ):
        error = in_forked_child(call)
        assert isinstance(error, treeckpt.CheckpointError) and "forked child" in str(error)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_computes_although_its_parent_has_used_torchs_threads(tmp_path):
    threads, values = torch.get_num_threads(), counting(1000, 1000)
    treeckpt.save({"x": values}, tmp_path / "a")
    doubled = treeckpt.open(tmp_path / "a")["x"] * 2
    torch.set_num_threads(2)
    try:
        expected = values * 2
        assert in_forked_child(lambda: treeckpt.save({"x": doubled}, tmp_path / "b")) is None
        assert np.array_equal(in_forked_child(lambda: np.asarray(doubled)), expected)
    finally:
        torch.set_num_threads(threads)
    assert_same(treeckpt.restore(None, tmp_path / "b"), {"x": expected})
