"""The listing of one level, against the stand-in for Google Cloud Storage on loopback."""

import threading

import pytest
from werkzeug.serving import make_server

from tests.store.gcs_server import gcs_app
from treeckpt.storage.gcs import GcsClient

NAMES = ["other", "run/1/a/c.0", "run/1/a/c.1", "run/10/treeckpt.json", "run/2/a", "run/a b+c", "runs/3/a"]


@pytest.fixture(autouse=True)
def server(monkeypatch):
    server = make_server("127.0.0.1", 0, gcs_app("bucket", dict.fromkeys(NAMES, (1, b""))))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("TENSORSTORE_GCS_HTTP_URL", f"http://127.0.0.1:{server.port}")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(GcsClient, "_credentials", None)  # A search for them would ask a metadata server.
    yield
    server.shutdown()


def test_one_name_stands_for_each_folder_across_pages():
    assert sorted(GcsClient("bucket").list("run/", 60, deep=False)) == ["run/1/", "run/10/", "run/2/", "run/a b+c"]
    assert GcsClient("bucket").list("run/", 60, deep=True) == NAMES[1:-1]


def test_a_refusal_is_not_an_empty_listing():
    assert GcsClient("bucket").list("none/", 60, deep=False) == []
    assert GcsClient("other").list("run/", 60, deep=False) is None
