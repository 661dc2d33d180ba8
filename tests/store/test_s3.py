import itertools
import os
import socket
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import treeckpt
from tests.helpers import assert_same, counting
from tests.launch import launch
from tests.store.s3_server import refusal
from tests.store.trees import files, mixed, race, small
from treeckpt.storage import storage_at
from treeckpt.storage.base import wait
from treeckpt.store.commit import remove

MiB = 1 << 20
QUICK = {"s3_request_retries": {"max_retries": 3, "initial_delay": "5ms", "max_delay": "20ms"}}


def attempts(s3):
    return {key.split("/")[1] for key in s3.objects()} - {"treeckpt.json"}


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_round_trip_and_overwrite(s3, compression):
    path, options = f"{s3.url}/a", small(compression=compression)
    treeckpt.save(mixed(), path, options=options)
    assert_same(treeckpt.restore(None, path), mixed())
    with pytest.raises(treeckpt.CheckpointExistsError, match="overwrite=True"):
        treeckpt.save(mixed(1), path)
    opened = treeckpt.open(path + "/")
    assert_same(opened["big"][5:9, 2], mixed()["big"][5:9, 2])
    treeckpt.save(mixed(1), path, overwrite=True, base=path, options=options)
    assert_same(treeckpt.restore(mixed(), path), mixed(1))
    assert treeckpt.verify(path).ok and len(attempts(s3)) == 1
    with pytest.raises(treeckpt.CheckpointChangedError):
        opened["ids"].read()


@pytest.mark.parametrize("folder", ["", "epoch=1-step=5.ckpt", "a b+c", "50%25?#&", "größe/模型"])
def test_the_objects_have_the_name_that_was_given(s3, folder):
    treeckpt.save(mixed(), f"{s3.url}/{folder}")
    treeckpt.save(mixed(1), f"{s3.url}/{folder}", overwrite=True)
    assert len(s3.objects()) == 4 and f"{folder}/treeckpt.json".lstrip("/") in s3.objects()
    assert_same(treeckpt.restore(None, f"{s3.url}/{folder}"), mixed(1))


def test_a_copied_folder_is_the_same_checkpoint(s3, tmp_path):
    treeckpt.save(mixed(), tmp_path, options=small())
    for file in files(tmp_path):
        s3.client.put_object(Bucket=s3.bucket, Key=f"copy/{file.relative_to(tmp_path)}", Body=file.read_bytes())
    assert_same(treeckpt.restore(None, f"{s3.url}/copy"), mixed())


def _sharded(dim, scale=1):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    whole = {"big": counting(30, 12) * scale, "tiny": counting(6, 3) * scale}
    return {name: distribute_tensor(value, mesh, [Shard(dim)]) for name, value in whole.items()}


def _save_sharded(path):
    treeckpt.save(_sharded(0), path, options=small())


def _restore_sharded(path):
    return {name: value.to_local() for name, value in treeckpt.restore(_sharded(1, 0), path).items()}


def test_two_ranks_save_and_three_restore_along_another_dimension(s3):
    launch(2, _save_sharded, f"{s3.url}/a")
    for rank, shards in enumerate(launch(3, _restore_sharded, f"{s3.url}/a")):
        assert_same(shards, {"big": counting(30, 12).chunk(3, 1)[rank], "tiny": counting(6, 3).chunk(3, 1)[rank]})


def test_one_of_two_racing_writers_wins_whole(s3):
    for overwrite in (False, True, True):
        (winner,) = race(f"{s3.url}/a", overwrite)
        assert_same(treeckpt.restore(mixed(), f"{s3.url}/a", allow_extra=["gate"]), mixed(winner))
        assert len(attempts(s3)) == 1


def test_the_server_refuses_a_commit_that_is_overtaken_at_the_last_moment(s3, monkeypatch):
    storage = storage_at(f"{s3.url}/a", treeckpt.Options())
    for value in (b"first", b"second"):
        seen = storage.read_current("key", 100)
        assert storage.replace("key", value, seen[1])
        with monkeypatch.context() as patch:
            patch.setattr(storage, "_generation", lambda key, seen=seen: seen[1])
            assert not storage.replace("key", b"late", seen[1])
        assert storage.read("key") == value


def test_a_server_that_ignores_conditions_still_refuses_a_writer_that_was_overtaken_earlier(moto):
    def ignore_conditions(request, serve):
        request.environ.pop("HTTP_IF_NONE_MATCH", None)

    moto.server.fault = ignore_conditions
    storage = storage_at(moto.url, treeckpt.Options())
    _, absent = storage.read_current("key", 100)
    assert storage.replace("key", b"first", absent) and not storage.replace("key", b"late", absent)


def test_a_server_that_refuses_a_condition_that_holds_is_named_with_the_setting_for_it(moto):
    def refuse_conditions(request, serve):
        if request.method == "PUT" and "HTTP_IF_NONE_MATCH" in request.environ:
            return refusal(412, "PreconditionFailed")

    moto.server.fault = refuse_conditions
    with pytest.raises(OSError, match="use_conditional_write"):
        treeckpt.save(mixed(), f"{moto.url}/a")
    assert not moto.objects()
    treeckpt.save(mixed(), f"{moto.url}/a", options=treeckpt.Options(storage={"use_conditional_write": False}))
    assert_same(treeckpt.restore(None, f"{moto.url}/a"), mixed())


def test_removal_spares_foreign_objects_and_longer_names(s3):
    for step in (1, 10):
        treeckpt.save(mixed(step), f"{s3.url}/{step}", options=small())
    s3.client.put_object(Bucket=s3.bucket, Key="1/notes.txt", Body=b"mine")
    remove(storage_at(s3.url, treeckpt.Options()).child("1"))
    assert [key for key in s3.objects() if not key.startswith("10/")] == ["1/notes.txt"]
    assert_same(treeckpt.restore(None, f"{s3.url}/10"), mixed(10))


def test_what_is_at_a_wrong_path_is_explained(s3):
    treeckpt.save(mixed(), f"{s3.url}/run/5")
    with pytest.raises(treeckpt.CheckpointNotFoundError, match="does not exist"):
        treeckpt.open(f"{s3.url}/ru")
    with pytest.raises(treeckpt.CheckpointNotFoundError, match=f"such as {s3.url}/run/5"):
        treeckpt.open(f"{s3.url}/run")
    s3.client.delete_object(Bucket=s3.bucket, Key="run/5/treeckpt.json")
    with pytest.raises(treeckpt.CheckpointNotFoundError, match="unfinished save"):
        treeckpt.open(f"{s3.url}/run/5")


@pytest.mark.parametrize("harm", [None, lambda data: data[:5], lambda data: bytes([data[0] ^ 1]) + data[1:]])
@pytest.mark.parametrize("ending, leaf", [("big/c.1.0", "big"), ("pack-0/c.0", "bias")])
def test_a_damaged_object_is_named(s3, harm, ending, leaf):
    treeckpt.save(mixed(), f"{s3.url}/a", options=small())
    (key,) = (key for key in s3.objects() if key.endswith(ending))
    if harm:
        data = s3.client.get_object(Bucket=s3.bucket, Key=key)["Body"].read()
        s3.client.put_object(Bucket=s3.bucket, Key=key, Body=harm(data))
    else:
        s3.client.delete_object(Bucket=s3.bucket, Key=key)
    with pytest.raises(treeckpt.CorruptCheckpointError, match=f"{leaf}: {s3.url}/{key}"):
        treeckpt.open(f"{s3.url}/a")[leaf].read()


def test_a_compressed_object_that_decodes_to_other_values_is_named(s3):
    treeckpt.save(mixed(), s3.url, options=small(compression="zstd"))
    first, second, _ = sorted(key for key in s3.objects() if "big/c." in key)
    s3.client.copy_object(Bucket=s3.bucket, Key=second, CopySource={"Bucket": s3.bucket, "Key": first})
    with pytest.raises(treeckpt.CorruptCheckpointError, match=f"{second} .*digest"):
        treeckpt.restore(None, s3.url)


def test_small_leaves_cost_neither_a_request_each_nor_a_whole_pack(moto):
    tree = {f"w{n}": counting(1001, start=n) for n in range(1000)} | {"wide": counting(300_000)}
    treeckpt.save(tree, moto.url, options=treeckpt.Options(pack_below=4 * MiB))
    moto.server.seen.clear()
    assert_same(treeckpt.restore(None, moto.url), tree)
    assert len(moto.server.seen) < 15
    moto.server.seen.clear()
    assert_same(treeckpt.open(moto.url)["w600"].read(), tree["w600"])
    assert sum(seen.reply_bytes for seen in moto.server.seen) < 1.2 * MiB


def test_passing_server_errors_are_retried(moto):
    failed, errors = set(), itertools.cycle([(500, "InternalError"), (503, "SlowDown"), (503, "ServiceUnavailable")])

    def fail_each_once(request, serve):
        if (request.method, request.url) not in failed:
            failed.add((request.method, request.url))
            return refusal(*next(errors))

    moto.server.fault = fail_each_once
    options = small(storage=QUICK)
    treeckpt.save(mixed(), f"{moto.url}/a", options=options)
    treeckpt.save(mixed(1), f"{moto.url}/a", overwrite=True, options=options)
    assert_same(treeckpt.restore(None, f"{moto.url}/a", options=options), mixed(1))
    assert {method for method, _ in failed} >= {"GET", "PUT", "DELETE"}


def test_lasting_server_errors_fail_the_save_and_keep_the_old_checkpoint(moto):
    path = f"{moto.url}/a"
    treeckpt.save(mixed(), path, options=small())
    before = moto.objects()
    moto.server.fault = lambda request, _: request.path.endswith("c.1.0") and refusal(500, "InternalError")
    with pytest.raises(treeckpt.CheckpointError, match=r"Could not write .*c\.1\.0.*InternalError.*HTTP 500"):
        treeckpt.save(mixed(1), path, overwrite=True, options=small(storage=QUICK))
    moto.server.fault = None
    assert moto.objects() == before
    assert_same(treeckpt.restore(None, path), mixed())


def _is_commit(request):
    return request.method == "PUT" and request.path.endswith("treeckpt.json")


def test_a_commit_whose_reply_is_lost_succeeds(moto):
    def lose_reply(request, serve):
        if _is_commit(request):
            moto.server.fault = None
            serve()
            return refusal(500, "InternalError")

    moto.server.fault = lose_reply
    treeckpt.save(mixed(), moto.url)
    assert moto.server.fault is None
    assert_same(treeckpt.restore(None, moto.url), mixed())


def test_a_commit_that_arrives_after_the_deadline_finds_its_files(moto, monkeypatch):
    treeckpt.save(mixed(), moto.url)
    sent, given_up, arrived = (threading.Event() for _ in range(3))

    def delay(request, serve):
        if _is_commit(request):
            sent.set()
            given_up.wait(60)
            response = serve()
            arrived.set()
            return response

    def time_is_up_once_sent(future, seconds):
        assert seconds == 77
        while not (future.done() or sent.wait(0.001)):
            pass
        sent.clear()
        return wait(future, 0.01)

    moto.server.fault = delay
    with monkeypatch.context() as patch, pytest.raises(treeckpt.CheckpointError, match=r"treeckpt\.json.*no answer"):
        patch.setattr("treeckpt.storage.base.wait", time_is_up_once_sent)
        treeckpt.save(mixed(1), moto.url, overwrite=True, options=treeckpt.Options(timeout=77))
    given_up.set()
    assert arrived.wait(60)
    assert_same(treeckpt.restore(None, moto.url), mixed(1))


def test_a_server_that_goes_away_is_an_error_and_not_damage(moto):
    options = small(storage=QUICK)
    treeckpt.save(mixed(), f"{moto.url}/a", options=options)
    opened = treeckpt.open(f"{moto.url}/a", options=options)
    moto.server.fault = lambda request, _: request.method == "PUT" and moto.server.stop()
    with pytest.raises(treeckpt.CheckpointError, match=f"at {moto.server.endpoint}.*CURL"):
        treeckpt.save(mixed(1), f"{moto.url}/a", overwrite=True, options=options)
    with pytest.raises(OSError, match="Cannot read big") as caught:
        opened["big"].read()
    assert not isinstance(caught.value, treeckpt.CorruptCheckpointError)


def test_expired_credentials_are_not_damage(moto):
    treeckpt.save(mixed(), moto.url, options=small())
    moto.server.fault = lambda request, _: "/c." in request.path and refusal(400, "ExpiredToken")
    for leaf in ("big", "bias"):
        with pytest.raises(OSError, match="ExpiredToken"):
            treeckpt.open(moto.url)[leaf].read()


def _refuse_other_keys(request, serve):
    if "Credential=testing/" not in request.headers.get("Authorization", ""):
        return refusal(403, "InvalidAccessKeyId")


VERBS = [treeckpt.open, lambda path: treeckpt.save(mixed(), path)]


@pytest.mark.parametrize("verb", VERBS)
def test_a_wrong_bucket_is_named(s3, verb):
    with pytest.raises(treeckpt.CheckpointError, match=r"no-such-bucket.*NoSuchBucket"):
        verb("s3://no-such-bucket/a")


@pytest.mark.parametrize("verb", VERBS)
def test_a_wrong_key_is_refused_at_the_first_request(s3, monkeypatch, verb):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "mistyped")
    if s3.server:
        s3.server.seen.clear()
        s3.server.fault = _refuse_other_keys
    with pytest.raises(treeckpt.CheckpointError, match=r"InvalidAccessKeyId.*HTTP 403"):
        verb(f"{s3.url}/a")
    assert s3.server is None or len(s3.server.seen) == 1


def test_no_traceback_shows_a_token_or_a_password(moto, monkeypatch):
    def shown_by(url, cause):
        with pytest.raises(treeckpt.CheckpointError, match=cause) as caught:
            treeckpt.open(url)
        return "".join(traceback.format_exception(caught.value))

    def expired(request, serve):  # S3 repeats the token that it refuses.
        reply = refusal(400, "ExpiredToken")
        reply.data = reply.data.replace(b"</Error>", f"<Token-0>{secret}</Token-0></Error>".encode())
        return reply

    secret, moto.server.fault = "SECRET", expired
    monkeypatch.setenv("AWS_SESSION_TOKEN", secret)
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto.server.endpoint.replace("//", f"//ada:{secret}@"))
    assert secret not in shown_by(f"{moto.url}/a", f"at {moto.server.endpoint}: ExpiredToken")
    assert secret not in shown_by(f"{moto.url}/a?X-Amz-Signature={secret}", "with credentials")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://ada:{secret}@")
    assert secret not in shown_by(f"{moto.url}/a", "Invalid endpoint")


def test_a_wrong_endpoint_gets_few_tries(s3, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", endpoint)
        with pytest.raises(treeckpt.CheckpointError, match=f"at {endpoint}: .*All 4 retry.*connect"):
            treeckpt.save(mixed(), f"{s3.url}/a")


def test_an_endpoint_that_never_answers_meets_the_deadline(s3):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        options = treeckpt.Options(timeout=0.2, storage={"endpoint": f"http://127.0.0.1:{silent.getsockname()[1]}"})
        with pytest.raises(treeckpt.CheckpointError, match="no answer"):
            treeckpt.open(f"{s3.url}/a", options=options)


@pytest.mark.parametrize("credentials", ["variables", "profile"])
def test_success_prints_nothing(s3, tmp_path, credentials):
    treeckpt.save(mixed(), s3.url)
    environment = dict(os.environ)
    if credentials == "profile":
        (tmp_path / "keys").write_text("[work]\naws_access_key_id=testing\naws_secret_access_key=testing\n")
        environment |= {"AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "keys"), "AWS_PROFILE": "work"}
        del environment["AWS_ACCESS_KEY_ID"], environment["AWS_SECRET_ACCESS_KEY"]
    if s3.server:
        s3.server.fault = _refuse_other_keys
    code = f"import treeckpt; assert treeckpt.verify({s3.url!r}).ok"
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize(
    "path, cause",
    [
        (Path("s3://bucket/a"), "lost a slash"),
        ("ftp://host/a", "s3:// and gs://"),
        ("s3:///a", "form"),
        ("s3://b/../a", "form"),
    ],
)
def test_a_malformed_url_is_refused_and_not_taken_for_a_folder(s3, path, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(treeckpt.CheckpointError, match=cause):
        treeckpt.save({"a": torch.ones(1)}, path)
    assert not list(tmp_path.iterdir())


def test_keys_that_are_renewed_in_their_file_are_used(moto, tmp_path, monkeypatch):
    file = tmp_path / "credentials"
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))

    def renew(key):
        file.write_text(f"[default]\naws_access_key_id = {key}\naws_secret_access_key = testing\n")
        expired = refusal(400, "ExpiredToken")
        moto.server.fault = lambda request, _: None if f"={key}/" in request.headers["Authorization"] else expired

    renew("first")
    with treeckpt.CheckpointManager(f"{moto.url}/run") as manager:
        manager.save(1, "one")
        manager.wait()
        renew("second")
        manager.save(2, "two")
    assert manager.steps == [1, 2]
