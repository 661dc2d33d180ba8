"""Every storage keeps the same contract, and the readers of other tools' files need no more than that."""

import pytest

import treeckpt
from tests.formats.test_cases import DATA
from tests.helpers import assert_same
from tests.store.s3_server import refusal
from tests.store.trees import files
from treeckpt.storage import MissingFileError, storage_at


@pytest.fixture(params=["local", "s3"])
def storage(request, tmp_path):
    path = tmp_path if request.param == "local" else f"{request.getfixturevalue('s3').url}/top"
    storage = storage_at(path, treeckpt.Options())
    for key, data in {"a": b"0123456789", "b/c/d": b"", "b/e": b"e"}.items():
        storage.write(key, data)
    return storage


def test_stat_and_list(storage):
    found = [storage.stat(key)[:2] for key in ("a", "b/c/d", "b", "")]
    assert found == [("file", 10), ("file", 0), ("folder", 0), ("folder", 0)]
    assert storage.stat("none") is None and storage.child("a").stat("") == storage.stat("a")
    assert (storage.list(), storage.list("b"), storage.list("a")) == (["a", "b"], ["c", "e"], [])
    assert (storage.list(deep=True), storage.list("b", deep=True)) == (["a", "b/c/d", "b/e"], ["c/d", "e"])


def test_reads_give_only_the_version_that_was_asked_for(storage):
    version, out = storage.stat("a").version, memoryview(bytearray(3))
    assert (storage.read("a", 2, 5, version), storage.read("none")) == (b"234", None)
    with storage.opened("a", version) as read_into:
        assert read_into(out, 7) and out == b"789"
        assert not read_into(out, 8)
    storage.write("a", b"other")
    assert storage.read("a", 0, 3, version) is None
    for key in ("a", "none"):
        with pytest.raises(MissingFileError), storage.opened(key, version) as read_into:
            read_into(out, 0)


@pytest.mark.parametrize("states_size", [True, False])
def test_stat_does_not_download_the_object(moto, states_size):
    def plain_refusal(request, serve):
        return serve().status_code == 416 and refusal(416, "InvalidRange")

    moto.client.put_object(Bucket=moto.bucket, Key="a", Body=bytes(1_000_003))
    moto.server.fault = None if states_size else plain_refusal
    moto.server.seen.clear()
    assert storage_at(moto.url, treeckpt.Options()).stat("a").size == 1_000_003
    assert sum(seen.reply_bytes for seen in moto.server.seen) < 10_000
    assert len(moto.server.seen) <= (3 if states_size else 50)


@pytest.mark.parametrize(
    "case, name",
    [
        ("ds_zero3/ckpt", ""),
        ("tutel_current/ckpt", "{rank}-of-{size}.ckpt"),
        ("format_1/exports/dcp", ""),
        ("lightning_plain", "model.ckpt"),
        ("lightning_plain", "expected.safetensors"),
    ],
)
def test_the_readers_do_not_depend_on_local_files(moto, case, name):
    for file in files(DATA / case):
        moto.client.put_object(Bucket=moto.bucket, Key=f"a/{file.relative_to(DATA / case)}", Body=file.read_bytes())
    found = f"{moto.url}/a/{name}"
    assert_same(treeckpt.restore(None, found), treeckpt.restore(None, DATA / case / name))
