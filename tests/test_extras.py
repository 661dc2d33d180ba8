"""An integration whose package is missing names the extra that installs it."""

import importlib
import re
import sys
import tomllib

import pytest

import treeckpt
from tests.docs import ROOT

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def packages_of(extra):
    return [re.match(r"[\w-]+", requirement)[0] for requirement in EXTRAS[extra]]


@pytest.mark.parametrize(("extra", "package"), [("lightning", "lightning"), ("huggingface", "transformers")])
def test_importing_an_integration_names_its_extra(extra, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"treeckpt.integrations.{extra}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf"needs the package {package}\. .*'treeckpt\[{extra}\]'"):
        importlib.import_module(f"treeckpt.integrations.{extra}")
    assert package in packages_of(extra)


def test_a_url_of_the_hub_names_its_extra(monkeypatch):
    for name in ("huggingface_hub", "huggingface_hub.file_download"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(treeckpt.CheckpointError, match=r"'treeckpt\[hub\]'"):
        treeckpt.open("hf://owner/name")
    assert packages_of("hub") == ["huggingface_hub"]
