"""Checkpoints on a web server, sound or not."""

import base64
import email.utils
import gc
import gzip
import logging
import shutil
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import treeckpt
from tests.formats.test_cases import DATA
from tests.helpers import assert_same, counting
from tests.launch import in_forked_child
from tests.remote.servers import Reply, WebServer, file_reply
from treeckpt import cli, workers
from treeckpt.storage import requests

TREE = {"a": counting(512, 256), "b": counting(300, 200, start=7), "c": counting(3)}


@pytest.fixture
def url(web):
    save_file(TREE, web.folder / "w.safetensors")
    return f"{web.url}/w.safetensors"


def without_ranges(web):
    return lambda request, reply: file_reply(web.file_of(request))


def test_two_rows_move_little_more_than_their_bytes(web, url):
    torch.save(TREE, web.folder / "w.pt")
    for path in (url, f"{web.url}/w.pt"):
        web.seen.clear()
        assert_same(treeckpt.open(path)["a"][300:302], TREE["a"][300:302])
        assert web.sent < 20_000 and len(web.seen) <= 8


def test_small_arrays_are_asked_for_together(web):
    tree = {f"{number:02}": counting(2000, start=number) for number in range(32)}
    save_file(tree, web.folder / "w.safetensors")
    checkpoint, all_in_flight = treeckpt.open(f"{web.url}/w.safetensors"), threading.Barrier(16, timeout=60)
    web.seen.clear()
    assert_same(treeckpt.restore(dict(tree), checkpoint), tree)
    assert [request.sent for request in web.seen] == [32 * 8000]
    web.fault = lambda request, reply: all_in_flight.wait() and None
    apart = dict(list(tree.items())[::2])
    assert_same(treeckpt.restore(dict(apart), checkpoint, allow_extra=True), apart)
    assert web.sent == 48 * 8000


def test_a_save_asks_for_the_small_arrays_of_a_remote_source_together(web, tmp_path):
    tree = {f"{number:02}": counting(40, 50, start=number) for number in range(40)}
    save_file(tree, web.folder / "w.safetensors")
    checkpoint, all_in_flight = treeckpt.open(f"{web.url}/w.safetensors"), threading.Barrier(20, timeout=60)
    web.fault = lambda request, reply: all_in_flight.wait() and None
    apart = {name: checkpoint[name] for name in list(tree)[::2]}
    treeckpt.save({"live": counting(3)} | apart, tmp_path / "native")
    assert_same(treeckpt.restore(None, tmp_path / "native"), {"live": counting(3)} | {n: tree[n] for n in apart})


def test_neighbours_share_requests_of_a_bounded_size(web, url, monkeypatch):
    monkeypatch.setattr(workers, "REQUEST_BYTES", 100_001)
    checkpoint = treeckpt.open(url)
    web.seen.clear()
    assert_same(treeckpt.restore(dict(TREE), checkpoint), TREE)
    assert sorted(request.sent for request in web.seen) == [764_300 - 7 * 100_001] + [100_001] * 7


def test_a_server_that_ignores_ranges_sends_the_file_once(web, url, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    web.fault = without_ranges(web)
    checkpoint = treeckpt.open(url)
    assert not list(tmp_path.glob("treeckpt-*"))
    assert_same(checkpoint["b"][298:], TREE["b"][298:])
    assert [request.range for request in web.seen].count(None) == 1
    web.seen.clear()
    assert_same(treeckpt.restore(dict(TREE), checkpoint), TREE)
    assert not web.seen and len(list(tmp_path.glob("treeckpt-*"))) == 1
    del checkpoint
    gc.collect()
    assert not list(tmp_path.glob("treeckpt-*"))


def unknown_length(web, request, reply):
    reply = file_reply(web.file_of(request))
    reply.headers["Content-Length"] = None
    return reply


def cut_short(web, request, reply):
    reply.cut = 100_000 if len(reply.body) > 100_000 else None


def shorter_ranges(web, request, reply):
    return file_reply(web.file_of(request), request.range[:50_000])


def aligned_ranges(web, request, reply):
    return file_reply(web.file_of(request), range(request.range.start // 4096 * 4096, request.range.stop + 4096))


def busy_at_first(web, request, reply):
    is_new = not any(seen.range == request.range and seen.path == request.path for seen in web.seen)
    return Reply(503, headers={"Retry-After": "0"}) if is_new else None


def redirected(web, request, reply):
    return None if request.query else Reply(302, headers={"Location": f"{request.path}?moved"})


def everything_as_html(web, request, reply):
    reply.headers["Content-Type"] = "text/html"


def a_page_for_any_name(web, request, reply):
    return Reply(200, b"<!doctype html>", {"Content-Type": "text/html"}) if reply.status == 404 else None


def denies_what_is_absent(web, request, reply):
    return Reply(403) if reply.status == 404 else None


@pytest.mark.parametrize(
    "fault",
    [
        unknown_length,
        cut_short,
        shorter_ranges,
        aligned_ranges,
        busy_at_first,
        redirected,
        everything_as_html,
        a_page_for_any_name,
        denies_what_is_absent,
    ],
)
def test_an_odd_server_gives_the_right_bytes(web, fault):
    treeckpt.save(TREE, web.folder / "native", options=treeckpt.Options(pack_below=100))
    treeckpt.export(TREE, web.folder / "hub", format="safetensors", max_shard_bytes=300_000)
    web.fault = lambda request, reply: fault(web, request, reply)
    for name in ("native", "hub"):
        assert_same(treeckpt.restore(dict(TREE), f"{web.url}/{name}"), TREE)


def always_cut(web, request, reply):
    reply.cut = 0


def cut_without_ranges(web, request, reply):
    return Reply(**vars(file_reply(web.file_of(request))) | {"cut": 5000})


def other_bytes(web, request, reply):
    return file_reply(web.file_of(request), range(request.range.start + 4, request.range.stop + 4))


def unlabelled_part(web, request, reply):
    del reply.headers["Content-Range"]


def compressed(web, request, reply):
    return Reply(200, gzip.compress(reply.body), {"Content-Encoding": "gzip"})


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (always_cut, "cut its reply short"),
        (cut_without_ranges, "cut its reply short"),
        (other_bytes, "sent other bytes"),
        (unlabelled_part, "did not say which part"),
        (compressed, "encoding gzip"),
        (lambda web, request, reply: Reply(500), "HTTP 500"),
        (lambda web, request, reply: Reply(403), "HTTP 403"),
        (lambda web, request, reply: Reply(302, headers={"Location": request.path}), "redirects more than"),
        (lambda web, request, reply: Reply(302, headers={"Location": "file:///none"}), "not HTTP"),
    ],
)
def test_a_broken_server_gives_an_error_that_is_not_absence(web, url, fault, cause):
    checkpoint = treeckpt.open(url)
    web.fault = lambda request, reply: fault(web, request, reply)
    for source in (checkpoint, url):
        with pytest.raises(treeckpt.CheckpointError, match=f"w.safetensors.*{cause}") as caught:
            treeckpt.restore(None, source)
        assert not isinstance(caught.value, FileNotFoundError)


def test_a_failed_lookup_does_not_hide_a_file(web, url):
    shutil.copy(web.folder / "w.safetensors", web.folder / "adapter_model.safetensors")
    web.fault = lambda request, reply: Reply(502) if request.path == "/model.safetensors" else None
    with pytest.raises(treeckpt.CheckpointError, match="HTTP 502"):
        treeckpt.open(web.url)


@pytest.mark.parametrize("server", ["sound", "no ranges", "only dates", "cut"])
def test_a_file_that_changes_is_never_mixed_with_its_old_bytes(web, url, server):
    def change():
        save_file({name: value + 1 for name, value in TREE.items()}, web.folder / "new")
        (web.folder / "new").replace(web.folder / "w.safetensors")

    def fault(request, reply):
        if server == "only dates":
            reply.headers["Last-Modified"] = reply.headers.pop("ETag")
        if server == "cut" and len(reply.body) > 500_000:
            change()
            reply.cut = 1000
        return file_reply(web.file_of(request)) if server == "no ranges" else None

    web.fault = fault
    checkpoint = treeckpt.open(url)
    if server != "cut":
        change()
    with pytest.raises(treeckpt.CheckpointChangedError, match=r"w\.safetensors"):
        checkpoint["a"].read()


def test_a_redirect_is_followed_once_and_again_when_it_expires(web, url):
    with WebServer(web.folder) as other:
        signature = "1"
        web.fault = lambda request, _: Reply(307, headers={"Location": f"{other.url}{request.path}?{signature}"})
        other.fault = lambda request, _: None if request.query == signature else Reply(403)
        checkpoint = treeckpt.open(url.replace("//", "//ada:secret@") + "?token=secret")
        web.seen.clear()
        assert_same(checkpoint["a"].read(), TREE["a"])
        assert not web.seen
        signature = "2"
        assert_same(checkpoint["b"].read(), TREE["b"])
        assert len(web.seen) == 1 and "authorization" in web.seen[0].headers
        assert not any("authorization" in request.headers or "secret" in request.query for request in other.seen)


def test_a_redirect_that_is_signed_for_one_range_serves_many_threads(web, url, monkeypatch):
    def redirect(request, reply):
        if not request.query:
            return Reply(302, headers={"Location": f"{request.path}?{request.headers['range']}"})
        return None if request.query == request.headers["range"] else Reply(403)

    web.fault = redirect
    monkeypatch.setattr(workers, "REQUEST_BYTES", 20_000)
    monkeypatch.setattr(requests, "FIRST_PAUSE_SECONDS", 1000)  # No request may need a second try.
    assert_same(treeckpt.restore(dict(TREE), url), TREE)


def test_a_target_of_a_redirect_that_breaks_down_is_forgotten(web, url):
    working = "first"

    def redirect(request, reply):
        if not request.query:
            return Reply(302, headers={"Location": f"{request.path}?{working}"})
        return None if request.query == working else Reply(503)

    web.fault = redirect
    checkpoint = treeckpt.open(url)
    working = "second"
    assert_same(checkpoint["a"].read(), TREE["a"])


@pytest.mark.parametrize("header", ["seconds", "date", "rate limit"])
def test_a_busy_server_is_left_alone_for_as_long_as_it_asks(web, url, pauses, header):
    headers = {
        "seconds": {"Retry-After": "200"},
        "date": {"Retry-After": email.utils.formatdate(time.time() + 200, usegmt=True)},
        "rate limit": {"ratelimit": '"resolvers";r=0;t=200'},
    }
    replies = iter([Reply(429, headers=headers[header]), Reply(522, headers={"Retry-After": "soon"})])
    web.fault = lambda request, reply: next(replies, None)
    assert_same(treeckpt.restore(dict(TREE), url), TREE)
    assert pauses == [pytest.approx(200, abs=60), 0]


def test_credentials_go_with_every_file_and_odd_names_are_quoted(web):
    folder = web.folder / "a b%ü"
    treeckpt.export(TREE, folder, format="safetensors", max_shard_bytes=300_000)
    index, shard = folder / "model.safetensors.index.json", "model-00001-of-00002.safetensors"
    (folder / shard).rename(folder / "100% #1?.safetensors")
    index.write_text(index.read_text().replace(shard, "100% #1?.safetensors"))
    wanted = "Basic " + base64.b64encode(b"ada:p@ss/word").decode(), "sig=a%2Fb&v=1"
    web.fault = lambda request, _: None if (request.headers["authorization"], request.query) == wanted else Reply(401)
    for tail in ("", "/", f"/{index.name}"):
        url = f"http://ada:p%40ss%2Fword@{web.host}/a%20b%25ü{tail}?sig=a%2Fb&v=1"
        assert_same(treeckpt.restore(dict(TREE), url), TREE)


def chain(error):
    return [] if error is None else [str(error), repr(error), *chain(error.__cause__), *chain(error.__context__)]


def test_credentials_are_never_shown(web, url, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    treeckpt.save(TREE, web.folder / "native")
    (web.folder / "cut.safetensors").write_bytes((web.folder / "w.safetensors").read_bytes()[:5000])
    shown = []

    def signed(name, host=web.host):
        return f"http://SECRET:SECRET@{host}/{name}?signature=SECRET#SECRET"

    def fails(function, *args, **settings):
        with pytest.raises(treeckpt.CheckpointError) as caught:
            function(*args, **settings)
        shown.extend(chain(caught.value))

    for name in ("w.safetensors", "native"):
        checkpoint = treeckpt.open(signed(name))
        assert checkpoint.path == f"{web.url}/{name}"
        for value in (checkpoint, treeckpt.verify(signed(name)), treeckpt.diff(signed(name), {})):
            shown += [repr(value), value._repr_html_()]
        fails(treeckpt.restore, {"other": 1}, signed(name))
        fails(treeckpt.transforms.select, signed(name), "a")
    fails(treeckpt.save, TREE, signed("new"))
    fails(treeckpt.export, TREE, signed("new.pt"), format="torch")
    fails(lambda: treeckpt.CheckpointManager(signed("")).latest_step())
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        fails(treeckpt.open, signed("a", f"127.0.0.1:{closed.getsockname()[1]}"))
    malformed = [f"{scheme}://a:SECRET{mark}SECRET@{web.host}/a" for mark in "/?#" for scheme in ("http", "ftp")]
    others = [signed("a").replace("http", scheme) for scheme in ("ftp", "hf", "s3")]
    for path in (signed("none"), signed("cut.safetensors"), signed("a\0"), Path(signed("a")), *malformed, *others):
        fails(treeckpt.open, path)
    for reply in (Reply(403, b"SECRET"), Reply(500, b"SECRET"), Reply(302, headers={"Location": "?SECRET"})):
        web.fault = lambda request, _, reply=reply: reply
        fails(treeckpt.open, signed("w.safetensors"))
        fails(checkpoint["a"].read)
    assert [text for text in [*shown, caplog.text] if "SECRET" in text] == []


@pytest.mark.parametrize("before", [[], ["verify", "a"], ["ls", "native"]])
def test_a_url_in_the_wrong_place_of_a_command_loses_its_credentials(web, tmp_path, monkeypatch, capsys, before):
    treeckpt.save(TREE, tmp_path / "native")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["treeckpt", *before, f"http://ada:SECRET@{web.host}/w.pt?signature=SECRET"])
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    message = capsys.readouterr().err
    assert f"{web.url}/w.pt" in message and "SECRET" not in message


@pytest.mark.parametrize("proxy", ["socks5://ada:SECRET@127.0.0.1:1", "http://ada:SECRET@127.0.0.1:port"])
def test_a_proxy_that_cannot_be_used_is_named_without_its_password(url, monkeypatch, proxy):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", proxy)
    with pytest.raises(treeckpt.CheckpointError, match="proxy") as caught:
        treeckpt.open(url)
    assert "SECRET" not in "".join(chain(caught.value))


def test_a_web_page_in_place_of_a_file_is_told_from_no_file(web):
    page = Reply(200, b"<!doctype html>", {"Content-Type": "text/html"})
    web.fault = lambda request, reply: page if request.path == "/blob/w.safetensors" else None
    for name, cause in (("blob/w.safetensors", "with a web page"), ("w.safetensors", "no file at this URL")):
        with pytest.raises(treeckpt.CheckpointNotFoundError, match=cause):
            treeckpt.open(f"{web.url}/{name}")


def test_verify_does_not_pass_over_a_file_that_the_server_fails_to_send(web):
    shutil.copytree(DATA / "megatron_tp2/ckpt/iter_0000003", web.folder / "step")
    web.fault = lambda request, reply: Reply(503) if request.path == "/step/common.pt" else None
    assert treeckpt.open(f"{web.url}/step").format == "dcp"
    with pytest.raises(treeckpt.CheckpointError, match=r"common\.pt.*HTTP 503"):
        treeckpt.verify(f"{web.url}/step")


def test_what_needs_a_listing_says_so(web):
    treeckpt.save(TREE, web.folder / "run/1")
    shutil.copytree(DATA / "tutel_current/ckpt", web.folder / "moe")
    for name in ("run", "moe", "moe/{rank}-of-{size}.ckpt"):
        with pytest.raises(treeckpt.CheckpointNotFoundError, match="HTTP cannot list"):
            treeckpt.open(f"{web.url}/{name}")
    with pytest.raises(treeckpt.CheckpointError, match="HTTP has no way to list"):
        treeckpt.CheckpointManager(f"{web.url}/run").latest_step()


def test_a_missing_rank_file_is_named_without_a_listing(web):
    shutil.copytree(DATA / "swin_moe/ckpt", web.folder / "swin")
    (web.folder / "swin/ckpt_epoch_0.pth.rank1").rename(web.folder / "swin/ckpt_epoch_0.pth.rank3")
    shutil.copytree(DATA / "ds_zero3/ckpt", web.folder / "zero")
    next(web.folder.glob("zero/*/*zero_pp_rank_1_*optim*")).unlink()
    for name, missing in [("swin/ckpt_epoch_0.pth", "rank1"), ("zero", "rank_1_mp_rank_00_optim_states.pt")]:
        with pytest.raises(treeckpt.CorruptCheckpointError, match=f"{missing} is missing"):
            treeckpt.open(f"{web.url}/{name}")


def test_a_stalled_server_gets_the_timeout(web, url):
    released = threading.Event()
    web.fault = lambda request, reply: released.wait(60) and None
    with pytest.raises(treeckpt.CheckpointError, match=r"no answer in 0\.2 s"):
        treeckpt.open(url, options=treeckpt.Options(timeout=0.2))
    released.set()


def test_a_forked_child_reads_over_its_own_connections(url):
    checkpoint = treeckpt.open(url)
    assert in_forked_child(lambda: checkpoint["a"][500, :2].tolist()) == TREE["a"][500, :2].tolist()
    assert_same(checkpoint["b"].read(), TREE["b"])
