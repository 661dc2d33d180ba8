"""Orbax's and verl's files on a web server and on moto's S3, where some are missing or change."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor

import treeckpt
from tests.formats.orbax_writer import write_orbax
from tests.formats.test_cases import DATA
from tests.formats.test_orbax import GRID
from tests.formats.test_verl import RUN, WEIGHTS, name_of
from tests.helpers import assert_same
from tests.launch import launch
from tests.ranks.layouts import mesh
from tests.remote.conftest import moto, s3, web  # noqa: F401


@pytest.fixture(params=["http", "s3"])
def publish(request):
    """A function that makes a folder the content of one URL, in place of what was there, and returns that URL."""

    def to_bucket(folder):
        for key in server.objects():
            server.client.delete_object(Bucket=server.bucket, Key=key)
        for file in filter(lambda file: file.is_file(), folder.rglob("*")):
            server.client.put_object(Bucket=server.bucket, Key=f"a/{file.relative_to(folder)}", Body=file.read_bytes())
        return f"{server.url}/a"

    def to_web(folder):
        shutil.rmtree(server.folder / "a", ignore_errors=True)
        shutil.copytree(folder, server.folder / "a")
        return f"{server.url}/a"

    server = request.getfixturevalue("moto" if request.param == "s3" else "web")
    return to_bucket if request.param == "s3" else to_web


@pytest.mark.parametrize("every_chunk", [True, False])
def test_a_missing_chunk_is_damage_or_the_fill_value(publish, every_chunk, tmp_path):
    (write_orbax(tmp_path / "tree", {"w": GRID}, 6, every_chunk=every_chunk) / "w/0.1").unlink()
    url, expected = publish(tmp_path / "tree"), torch.tensor(GRID)
    expected[:6, 6:] = 0
    if every_chunk:
        with pytest.raises(treeckpt.CorruptCheckpointError, match=r"w/0\.1 is missing"):
            treeckpt.restore(None, url)
    else:
        with pytest.warns(treeckpt.CheckpointWarning, match="lacks chunks of w"):
            assert_same(treeckpt.restore(None, url)["w"], expected)


@pytest.mark.parametrize("item", ["", "/state"])
@pytest.mark.parametrize("ocdbt", [True, False])
def test_a_later_save_to_the_same_place_is_not_mixed_in(publish, ocdbt, item, tmp_path):
    for step in (1, 2):
        values = np.random.default_rng(step).random((128, 128))  # More than the pages that opening has read.
        write_orbax(tmp_path / f"{step}{item}", {"w": values}, 64, ocdbt=ocdbt)
        (tmp_path / f"{step}/_CHECKPOINT_METADATA").write_text(json.dumps({"commit_timestamp_nsecs": step}))
    checkpoint = treeckpt.open(publish(tmp_path / "1") + item)
    publish(tmp_path / "2")
    with pytest.raises(treeckpt.CheckpointChangedError):
        checkpoint["w"].read()


@pytest.mark.parametrize("rank", [0, 1])
def test_verls_run_opens_and_a_missing_rank_file_is_named(publish, rank, tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")
    assert_same(dict(treeckpt.restore(None, publish(run), at="model")), WEIGHTS)
    (run / "global_step_3/actor" / name_of("optim", rank)).unlink()
    with pytest.raises(treeckpt.CorruptCheckpointError, match=f"{name_of('optim', rank)} is missing"):
        treeckpt.open(publish(run))


def test_over_http_a_pattern_opens_and_a_folder_says_that_it_cannot_be_listed(web):  # noqa: F811
    for rank in range(2):
        shutil.copy(RUN / "global_step_3/actor" / name_of("model", rank), web.folder / f"rank{rank}.pt")
    assert_same(dict(treeckpt.restore(None, web.url + "/rank{rank}.pt")), WEIGHTS)
    shutil.copytree(DATA / "orbax_manager/ckpt", web.folder / "run")
    for format in (None, "orbax", "verl"):
        with pytest.raises(treeckpt.CheckpointNotFoundError, match="HTTP cannot list"):
            treeckpt.open(f"{web.url}/run", format=format)


@pytest.mark.parametrize("version", [2, 3])
def test_two_rows_move_one_chunk_or_only_themselves(web, version):  # noqa: F811
    values = np.random.default_rng(0).integers(0, 256, (4096, 512), np.uint8)
    for compress, most in ((True, 512 * 512 + 40_000), (False, 40_000)):
        write_orbax(web.folder / str(compress), {"w": values}, 512, ocdbt=True, version=version, compress=compress)
        web.seen.clear()
        assert np.array_equal(treeckpt.open(f"{web.url}/{compress}")["w"][700:702], values[700:702])
        assert web.sent < most


def restore_columns(sources):
    for source in sources:
        template = {"w": distribute_tensor(torch.zeros(GRID.shape), mesh("dp"), [Shard(1)])}
        assert_same(treeckpt.restore(template, source)["w"].full_tensor(), torch.tensor(GRID))


def test_ranks_restore_their_shards_from_the_headers_that_one_has_read(web):  # noqa: F811
    write_orbax(web.folder / "ocdbt", {"w": GRID}, 3, ocdbt=True, version=3)
    write_orbax(web.folder / "zarr", {"w": GRID}, 4)
    np.savez_compressed(web.folder / "a.npz", w=GRID)
    launch(
        2, restore_columns, [f"{top}/{name}" for top in (web.folder, web.url) for name in ("ocdbt", "zarr", "a.npz")]
    )
    asked = [request.path for request in web.seen]
    web.seen.clear()
    treeckpt.open(f"{web.url}/zarr")
    metadata = "/zarr/w/.zarray"
    assert 0 < asked.count(metadata) == [request.path for request in web.seen].count(metadata)
