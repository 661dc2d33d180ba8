"""Exports to moto's S3, read back by the tools that they are for."""

import io
import json
import tracemalloc

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import treeckpt
from tests.helpers import assert_same, counting
from tests.launch import launch
from tests.store.conftest import moto, s3  # noqa: F401
from tests.store.s3_server import refusal
from treeckpt.options import MiB
from treeckpt.storage import uploads

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
OLD = {f"experts.batched_fc{n}_w": counting(2, 4, 4, start=n) for n in (1, 2)}
NEW = {name: value + 100 for name, value in OLD.items()}
KINDS = {
    "one file": ("w.pt", {"format": "torch"}),
    "single": ("out", {"format": "safetensors"}),
    "shards": ("out", {"format": "safetensors", "max_shard_bytes": 128}),
    "dcp": ("out", {"format": "dcp"}),
    "tutel": ("out", {"format": "tutel", "world_size": 2}),
}


@pytest.fixture
def bucket(moto):  # noqa: F811
    return moto


def content(bucket, key):
    return bucket.client.get_object(Bucket=bucket.bucket, Key=key)["Body"].read()


def unfinished(bucket):
    return bucket.client.list_multipart_uploads(Bucket=bucket.bucket).get("Uploads", [])


def export(bucket, tree, kind, **more):
    name, settings = KINDS[kind]
    treeckpt.export(tree, f"{bucket.url}/{name}", **settings, **more)


def test_other_tools_read_files_of_several_parts(bucket, tmp_path):
    tree = {"large": torch.rand(5_000_000), "small": counting(3)}
    for name, format in [("w.pt", "torch"), ("w.safetensors", "safetensors"), ("dcp", "dcp")]:
        treeckpt.export(tree, f"{bucket.url}/{name}", format=format)
    for key in bucket.objects():
        (tmp_path / key).parent.mkdir(exist_ok=True)
        (tmp_path / key).write_bytes(content(bucket, key))
    assert_same(load(content(bucket, "w.safetensors"))["large"], tree["large"])
    mapped = torch.load(tmp_path / "w.pt", weights_only=True, mmap=True)
    assert_same(mapped, tree)
    assert mapped["small"].data_ptr() % 64 == 0 and treeckpt.verify(f"{bucket.url}/w.pt").ok
    filled = {name: torch.zeros_like(value) for name, value in tree.items()}
    dcp.load(filled, checkpoint_id=tmp_path / "dcp")
    assert_same(filled, tree)
    assert not unfinished(bucket)


@pytest.mark.parametrize(
    ("before", "after"),
    [*((kind, kind) for kind in KINDS), ("single", "shards"), ("shards", "single"), (None, "shards"), (None, "tutel")],
)
def test_after_every_request_the_bucket_holds_one_whole_export_or_none(bucket, tmp_path, before, after):
    """Each state is what a kill at that moment would leave."""
    from moto.s3.models import s3_backends

    def record(request, serve):
        reply = serve()
        if request.method != "GET":
            keys = s3_backends["123456789012"]["aws"].get_bucket(bucket.bucket).keys
            state = {name: keys[name].value for name in list(keys)}
            if state not in states:
                states.append(state)
        return reply

    name, settings = KINDS[after]
    bucket.client.put_object(Bucket=bucket.bucket, Key="out/config.json", Body=b"{}")
    if before:
        export(bucket, OLD, before)
        with pytest.raises(treeckpt.CheckpointExistsError, match="overwrite=True"):
            export(bucket, NEW, after)
    states, bucket.server.fault = [], record
    export(bucket, NEW, after, overwrite=True)
    outcomes = ""
    for number, state in enumerate(states):
        for key, data in state.items():
            (tmp_path / f"{number}/{key}").parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / f"{number}/{key}").write_bytes(data)
        try:
            found = treeckpt.restore(dict(OLD), tmp_path / f"{number}/{name}", allow_extra=True)
        except (treeckpt.CheckpointNotFoundError, treeckpt.CorruptCheckpointError):
            outcomes += "-"
        else:
            is_old = torch.equal(found["experts.batched_fc1_w"], OLD["experts.batched_fc1_w"])
            assert_same(found, OLD if is_old else NEW)
            outcomes += "o" if is_old else "n"
    expected = "-n" if before is None else "o-n" if after == "tutel" else "on"
    assert "".join(dict.fromkeys(outcomes)) == expected and outcomes == "".join(sorted(outcomes, key=expected.index))
    treeckpt.export(NEW, tmp_path / "local" / name, **settings)
    local = {str(file.relative_to(tmp_path / "local")) for file in (tmp_path / "local").rglob("*") if file.is_file()}
    assert set(bucket.objects()) == local | {"out/config.json"} and not unfinished(bucket)


@pytest.mark.parametrize("kind", KINDS)
def test_a_failure_leaves_the_old_export_and_nothing_else(bucket, kind):
    def fail(index):
        raise treeckpt.CheckpointError("injected")

    export(bucket, OLD, kind)
    before = {key: content(bucket, key) for key in bucket.objects()}
    broken = NEW | {"experts.batched_fc2_w": treeckpt.lazy((2, 4, 4), torch.float32, fail)}
    with pytest.raises(treeckpt.CheckpointError, match="injected"):
        export(bucket, broken, kind, overwrite=True)
    bucket.server.fault = lambda request, serve: "partNumber" in request.args and refusal(403, "AccessDenied")
    with pytest.raises(OSError, match=r"Could not write s3://.*AccessDenied"):
        export(bucket, NEW, kind, overwrite=True)
    assert {key: content(bucket, key) for key in bucket.objects()} == before and not unfinished(bucket)


@pytest.mark.parametrize("kind", KINDS)
def test_of_two_exports_at_once_one_wins_whole(bucket, kind):
    def overtake(request, serve):
        if request.method == "POST" and "uploadId" in request.args:
            bucket.server.fault = None
            export(bucket, OLD, kind)

    bucket.server.fault = overtake
    with pytest.raises(treeckpt.CheckpointExistsError, match=r"(?i)another export"):
        export(bucket, NEW, kind)
    assert_same(treeckpt.restore(dict(OLD), f"{bucket.url}/{KINDS[kind][0]}", allow_extra=True), OLD)


def test_passing_faults_are_retried_and_a_killed_export_is_cleared(bucket):
    bucket.client.create_multipart_upload(Bucket=bucket.bucket, Key="out/model-00001-of-00009.safetensors")
    bucket.client.create_multipart_upload(Bucket=bucket.bucket, Key="out/someone-elses")
    faults = iter([True, False] * 50)
    bucket.server.fault = lambda request, serve: request.method != "GET" and next(faults) and refusal(503, "SlowDown")
    export(bucket, NEW, "shards")
    bucket.server.fault = None
    homes = json.loads(content(bucket, "out/model.safetensors.index.json"))["weight_map"]
    assert_same({name: load(content(bucket, f"out/{home}"))[name] for name, home in homes.items()}, NEW)
    assert [upload["Key"] for upload in unfinished(bucket)] == ["out/someone-elses"]


def test_a_refused_index_takes_its_shards_back(bucket):
    bucket.server.fault = lambda request, serve: (
        request.method == "PUT" and request.path.endswith(".json") and refusal(403, "AccessDenied")
    )
    with pytest.raises(OSError, match=r"index\.json"):
        export(bucket, NEW, "shards")
    assert not bucket.objects()


def test_a_model_goes_to_a_bucket_with_its_config_and_loads_from_there(bucket):
    from transformers import GPT2Config, GPT2LMHeadModel

    from treeckpt.integrations import huggingface

    for width in (8, 16):
        config = GPT2Config(n_layer=1, n_head=2, n_embd=width, vocab_size=32, n_positions=8)
        model = GPT2LMHeadModel(config)
        huggingface.export(model, f"{bucket.url}/hf", max_shard_bytes=2000, overwrite=True)
        assert json.loads(content(bucket, "hf/config.json"))["n_embd"] == width
        loaded = huggingface.load(GPT2LMHeadModel(config), f"{bucket.url}/hf")
        assert_same(loaded.state_dict(), model.state_dict())


def test_wrong_targets_are_refused(bucket):
    treeckpt.save(OLD, f"{bucket.url}/native")
    export(bucket, OLD, "one file")
    for path, format, cause in [
        (f"{bucket.url}/native", "dcp", "would hide"),
        (f"{bucket.url}/native", "torch", "is a folder"),
        (f"{bucket.url}/w.pt", "dcp", "is a file"),
        (bucket.url, "torch", "is a bucket"),
        (f"{bucket.url}-none/w.pt", "torch", "Could not"),
    ]:
        with pytest.raises(treeckpt.CheckpointError, match=cause):
            treeckpt.export(NEW, path, format=format, overwrite=True)


def export_much(url):
    """The peak of Python's and NumPy's memory, in a process without the server."""
    options = treeckpt.Options(max_inflight_bytes=16 * MiB)
    treeckpt.export(OLD, f"{url}/first.pt", format="torch")
    array = treeckpt.lazy((192, MiB), torch.uint8, lambda index: torch.ones(()).byte().expand(192, MiB)[index])
    tracemalloc.start()
    treeckpt.export({"w": array}, f"{url}/w.pt", format="torch", options=options)
    return tracemalloc.get_traced_memory()[1]


def test_memory_does_not_grow_with_the_export(bucket):
    assert launch(1, export_much, bucket.url)[0] < 6 * uploads.PART_BYTES
    assert bucket.objects()["w.pt"] > 192 * MiB


def export_shards(url):
    tensor = distribute_tensor(counting(5, 6), init_device_mesh("cpu", (2,)), [Shard(1)])
    treeckpt.export({"w": tensor}, f"{url}/out/w.pt", format="torch")
    with pytest.raises(treeckpt.CheckpointExistsError):
        treeckpt.export({"w": tensor}, f"{url}/out/w.pt", format="torch")


def test_ranks_export_a_sharded_tree_and_leave_no_copy(bucket):
    launch(2, export_shards, bucket.url)
    assert list(bucket.objects()) == ["out/w.pt"]
    assert_same(torch.load(io.BytesIO(content(bucket, "out/w.pt")), weights_only=True), {"w": counting(5, 6)})
