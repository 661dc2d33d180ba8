"""Imports the packages that the integrations need, which only treeckpt's extras install."""

from __future__ import annotations

import importlib
from typing import Any


def import_from_extra(extra: str, name: str) -> Any:
    """Import a package, or say how to install it. Each integration has an extra of its own name."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{__package__}.{extra} needs the package {error.name}. Install it with: pip install 'treeckpt[{extra}]'",
            name=error.name,
        ) from error
