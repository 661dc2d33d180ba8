import os
import socket
import time
import types

import pytest

from tests.remote.servers import HubServer, WebServer
from tests.store.conftest import moto, s3  # noqa: F401


@pytest.fixture
def web(tmp_path, monkeypatch):
    """A server of an empty folder. A request is tried again without a pause, and none can leave this machine."""
    from treeckpt.storage import requests

    def loopback_only(host, *args, **settings):
        if host != "127.0.0.1":
            pytest.fail(f"A request was about to go to {host}.")
        return look_up(host, *args, **settings)

    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(requests, "FIRST_PAUSE_SECONDS", 0)
    (tmp_path / "served").mkdir()
    with WebServer(tmp_path / "served") as server:
        yield server


@pytest.fixture
def pauses(monkeypatch):
    """The seconds between the tries of a request, which are recorded and not slept."""
    from treeckpt.storage import requests

    found = []
    monkeypatch.setattr(requests, "time", types.SimpleNamespace(sleep=found.append, time=time.time))
    return found


@pytest.fixture
def hub(web, tmp_path, monkeypatch):
    """A stand-in for the Hub, with an empty cache and no token, for this process and those that it starts."""
    from huggingface_hub import constants

    with HubServer(web.folder) as server:
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        # huggingface_hub has read its variables already.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf/hub"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "hf/token"))
        yield server
