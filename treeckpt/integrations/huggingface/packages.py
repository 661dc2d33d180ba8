"""Imports the packages of the `huggingface` extra, which treeckpt itself does not install."""

from __future__ import annotations

import importlib
from typing import Any


def required_package(name: str) -> Any:
    """Import a package, or say how to install it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{__package__} needs the package {error.name}. Install it with: pip install 'treeckpt[huggingface]'",
            name=error.name,
        ) from error
