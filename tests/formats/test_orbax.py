"""Checkpoints that Orbax wrote against their live values, and its other layouts as TensorStore writes them."""

import json
import os
import shutil

import ml_dtypes
import numpy as np
import pytest
import tensorstore as ts
import torch
from safetensors.torch import load_file, save_file

import treeckpt
from tests.formats.orbax_writer import write_orbax
from tests.formats.test_cases import DATA
from tests.helpers import assert_same, bytes_read

GRID = np.arange(1, 78, dtype=np.float32).reshape(7, 11)
SAMPLES = ["orbax_ocdbt", "orbax_zarr", "orbax_manager"]


def copy_of(sample, tmp_path):
    return shutil.copytree(DATA / sample / "ckpt", tmp_path / sample)


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_sample_has_its_live_values(sample, tmp_path):
    checkpoint = treeckpt.open(DATA / sample / "ckpt")
    assert checkpoint.format == "orbax" and checkpoint.time.year >= 2025 and treeckpt.verify(DATA / sample / "ckpt").ok
    treeckpt.save(checkpoint.tree, tmp_path)
    for source in (checkpoint, treeckpt.open(tmp_path)):
        expected = load_file(DATA / sample / "expected.safetensors")
        for key, value in expected.items():
            leaf = source[key.replace("/", ".")]
            assert_same(torch.tensor(leaf) if key.endswith("step") else leaf.read(), value)
    tree = treeckpt.restore(None, checkpoint)
    if sample == "orbax_manager":
        assert tree["meta"] == {"epoch": 1, "name": "tiny"} and checkpoint.path.endswith("/3")
        tree = tree["state"]
    assert tree["ema"] is None and type(tree["step"]) is int and type(tree["mask"]) is np.ndarray
    assert tree["opt_state"][1:] == [None, None] and "norm.scale" in tree["params"]
    assert tree.get("note") == ("tiny" if sample == "orbax_zarr" else None)


@pytest.mark.parametrize("compress", [True, False])
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("ocdbt", [True, False])
def test_every_layout_gives_any_box(ocdbt, version, compress, tmp_path):
    arrays = {
        "grid": GRID,
        "a/half": GRID.astype(ml_dtypes.bfloat16),
        "nibbles": np.arange(-4, 4).astype(ml_dtypes.int4),
        "one": np.array(True),
        "none": np.zeros((0, 2), np.int32),
    }
    checkpoint = treeckpt.open(write_orbax(tmp_path, arrays, 3, ocdbt=ocdbt, version=version, compress=compress))
    grid = torch.tensor(GRID)
    expected = {"grid": grid, "a/half": grid.bfloat16(), "nibbles": torch.arange(-4, 4, dtype=torch.int8)}
    expected |= {"one": torch.tensor(True), "none": torch.zeros(0, 2, dtype=torch.int32)}
    assert_same(treeckpt.restore(None, checkpoint), expected)
    assert_same(checkpoint["grid"][2:7, 4:10], grid[2:7, 4:10])
    assert treeckpt.verify(tmp_path).ok


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("ocdbt", [False, True])
def test_an_array_whose_key_is_empty_lies_at_the_top_of_the_store(ocdbt, version, tmp_path):
    write_orbax(tmp_path, {"": GRID, "b": GRID + 1}, 4, ocdbt=ocdbt, version=version)
    assert_same(treeckpt.restore(None, tmp_path), {"": torch.tensor(GRID), "b": torch.tensor(GRID + 1)})


def test_zarr_2_in_column_order_with_big_endian_numbers_and_folders_for_keys(tmp_path):
    write_orbax(tmp_path, {"w": GRID.astype(">f4")}, 4, compress=False, order="F", dimension_separator="/")
    assert_same(treeckpt.open(tmp_path)["w"].read(), torch.tensor(GRID))


def test_rows_cost_their_chunk_once_or_only_themselves_without_compression(tmp_path):
    values = np.random.default_rng(0).integers(0, 256, (1024, 1024), np.uint8)
    for compress, most in ((True, 2**19 + 20_000), (False, 40_000)):
        array = treeckpt.open(write_orbax(tmp_path / str(compress), {"w": values}, 512, compress=compress))["w"]
        before = bytes_read()
        assert all(np.array_equal(array[row], values[row]) for row in range(8)) and bytes_read() - before < most


def drop_chunk(folder, ocdbt, key):
    files = {"driver": "file", "path": f"{folder}/"}
    del ts.KvStore.open({"driver": "ocdbt", "base": files} if ocdbt else files).result()[key]


@pytest.mark.parametrize(("version", "key"), [(2, "w/1.2"), (3, "w/c/0/1")])
@pytest.mark.parametrize("ocdbt", [True, False])
def test_a_missing_chunk_is_damage_if_every_chunk_was_stored(ocdbt, version, key, tmp_path):
    drop_chunk(write_orbax(tmp_path, {"w": GRID}, 3, ocdbt=ocdbt, version=version), ocdbt, key)
    with pytest.raises(treeckpt.CorruptCheckpointError, match=f"{key} .*is missing") as caught:
        treeckpt.open(tmp_path)
    assert treeckpt.verify(tmp_path).problems == (str(caught.value),)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("ocdbt", [True, False])
def test_otherwise_it_is_the_fill_value_with_a_warning(ocdbt, version, tmp_path):
    values = GRID.copy()
    values[3:6, :3] = -2.5
    write_orbax(
        tmp_path, {"w": values, "full": GRID}, 3, ocdbt=ocdbt, version=version, every_chunk=False, fill_value=-2.5
    )
    with pytest.warns(treeckpt.CheckpointWarning, match="lacks chunks of w, which are read as the fill value") as seen:
        assert_same(treeckpt.restore(None, tmp_path)["w"], torch.tensor(values))
    assert len(seen) == 1
    edit(tmp_path / "_METADATA", store_array_data_equal_to_fill_value=True)  # In version 3, only an index lacks it.
    with pytest.raises(treeckpt.CorruptCheckpointError, match="every chunk of w was stored"):
        treeckpt.restore(None, tmp_path)


@pytest.mark.parametrize(
    ("sample", "name"),
    [
        ("orbax_ocdbt", "manifest.ocdbt"),
        ("orbax_ocdbt", "d/8b3aae5c560cd7550c7437245d4b7051"),
        ("orbax_ocdbt", "_METADATA"),
        ("orbax_zarr", "_strings.json"),
        ("orbax_zarr", "zeros/.zarray"),
        ("orbax_zarr", "zeros/2.0"),
        ("orbax_manager", "3/meta/metadata"),
        ("orbax_manager", "3/state/_METADATA"),
    ],
)
def test_a_missing_or_cut_file_is_named(sample, name, tmp_path):
    folder = copy_of(sample, tmp_path)
    os.truncate(folder / name, 9)
    for _ in ("cut", "missing"):
        with pytest.raises(treeckpt.CorruptCheckpointError, match=name):
            treeckpt.restore(None, folder)
        assert name in treeckpt.verify(folder).problems[0]
        (folder / name).unlink(missing_ok=True)


def test_a_chunk_that_changes_after_the_opening_is_an_error(tmp_path):
    checkpoint = treeckpt.open(folder := copy_of("orbax_zarr", tmp_path))
    shutil.copy(folder / "params.embed.embedding/0.0", folder / "new").replace(folder / "params.embed.embedding/1.1")
    with pytest.raises(treeckpt.CheckpointChangedError, match=r"embedding/1\.1"):
        checkpoint["params.embed.embedding"].read()


def test_steps_are_compared_as_numbers_and_unfinished_ones_are_passed_over(tmp_path):
    run = copy_of("orbax_manager", tmp_path)
    (run / "2").rename(run / "run_9")
    (run / "3").rename(run / "run_10")
    temporary = shutil.copytree(run / "run_9", run / "run_11.orbax-checkpoint-tmp-0")
    assert treeckpt.open(run).path == str(run / "run_10")
    assert treeckpt.open(run / "run_9/state")["step"] == treeckpt.open(run / "run_9")["state.step"] == 2
    with pytest.raises(treeckpt.CorruptCheckpointError, match="has not finished"):
        treeckpt.open(temporary / "state")

    (run / "run_10/commit_success.txt").unlink()
    assert treeckpt.open(run).path == str(run / "run_10")  # Its metadata has the time of its commit.
    edit(run / "run_10/_CHECKPOINT_METADATA", commit_timestamp_nsecs=None)
    with pytest.warns(treeckpt.CheckpointWarning, match="has not finished .*run_10"):
        assert treeckpt.open(run)["state.step"] == 2
    shutil.rmtree(run / "run_9")
    with pytest.raises(treeckpt.CheckpointNotFoundError, match="only saves that Orbax has not finished"):
        treeckpt.open(run)


def test_a_manager_of_an_older_release_has_no_record_of_its_items(tmp_path):
    run = copy_of("orbax_manager", tmp_path)
    for file in [*run.rglob("commit_success.txt"), *run.rglob("_CHECKPOINT_METADATA")]:
        file.unlink()
    (run / "3/loader").mkdir()
    with pytest.warns(treeckpt.CheckpointWarning, match="left out: loader"):
        assert_same(treeckpt.restore(None, run), treeckpt.restore(None, DATA / "orbax_manager/ckpt"))
    shutil.copytree(run / "2", run / "best_1")
    with pytest.raises(treeckpt.CheckpointNotFoundError, match=r"several runs\. Name one: 3, best_1"):
        treeckpt.open(run)


def test_weights_in_the_folder_keep_it_and_the_view_names_the_format(tmp_path):
    folder = copy_of("orbax_ocdbt", tmp_path)
    save_file({"w": torch.ones(1)}, folder / "model.safetensors")
    assert list(treeckpt.open(folder)) == ["w"] and 'format="orbax"' in repr(treeckpt.open(folder))
    assert treeckpt.open(folder, format="orbax")["step"] == 3


def leaf(*keys, kind="jax.Array", skip=False):
    route = [{"key": key, "key_type": 2} for key in keys]
    return {"key_metadata": route, "value_metadata": {"value_type": kind, "skip_deserialize": skip}}


@pytest.mark.parametrize(
    ("file", "fields", "reason"),
    [
        ("w/.zarray", {"shape": [2**20, 2**19], "chunks": [1, 1]}, "over 1048576 chunks"),
        ("w/.zarray", {"shape": [2**20, 2**19], "chunks": [2**20, 2**19]}, "over 4096 MiB"),
        ("w/.zarray", {"shape": [2**14, 2**14], "chunks": [2**14, 2**14]}, "bytes for a chunk of"),
        ("w/.zarray", {"dtype": "float8_e4m3b11fnuz"}, "torch has no such dtype"),
        ("w/.zarray", {"dtype": "<f2"}, "is not a chunk of w"),
        ("_METADATA", {"tree_metadata": {"": leaf(*"a" * 101)}}, "nested over 100 deep"),
        ("_METADATA", {"tree_metadata": {"": leaf("../w")}}, "outside"),
        ("_METADATA", {"tree_metadata": {"": leaf("w", skip=True)}}, "msgpack"),
        ("_METADATA", {"tree_metadata": {"": leaf("w", kind="MyType")}}, "custom type 'MyType'"),
        ("_METADATA", {"tree_metadata": {"0": leaf("a.b"), "1": leaf("a", "b")}}, "cannot be told apart"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_past_a_limit_or_cannot_be_read_is_refused_with_its_cause(file, fields, reason, tmp_path):
    edit(write_orbax(tmp_path, {"w": GRID}, 4) / file, **fields)
    with pytest.raises(treeckpt.CheckpointError, match=reason):
        treeckpt.restore(None, tmp_path)


def test_a_node_that_would_inflate_past_the_limit_is_refused(tmp_path):
    manifest = write_orbax(tmp_path, {"w": GRID}, 4, ocdbt=True) / "manifest.ocdbt"
    repeated = ((2**17 << 3) + 2).to_bytes(3, "little") + b"\0"  # A block of zstd with 128 KiB of zeros.
    manifest.write_bytes(manifest.read_bytes()[:14] + b"\x28\xb5\x2f\xfd\x00\x58" + repeated * 3000)
    with pytest.raises(treeckpt.CheckpointError, match="a node of over 256 MiB"):
        treeckpt.open(tmp_path)


def test_a_chunk_that_inflates_to_more_than_its_shape_is_damage(tmp_path):
    write_orbax(tmp_path, {"w": GRID}, 4)
    repeated = ((2**17 << 3) + 2).to_bytes(3, "little") + b"\0"
    (tmp_path / "w/0.0").write_bytes(b"\x28\xb5\x2f\xfd\x00\x58" + repeated * 2**20 + b"\x01\0\0")  # 128 GiB of zeros
    with pytest.raises(treeckpt.CorruptCheckpointError, match=r"w/0\.0 is truncated or damaged"):
        treeckpt.restore(None, tmp_path)
