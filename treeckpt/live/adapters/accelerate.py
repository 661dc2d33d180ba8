"""Accelerate's offloading, which keeps a module's weights outside it and puts them back before each forward."""

from __future__ import annotations

from typing import Any

from treeckpt.live.adapters.base import Adapter
from treeckpt.live.shards import Prefixes


class AccelerateAdapter(Adapter):
    package = "accelerate.hooks"

    def offloaded_modules(self, prefixes: Prefixes) -> list[str]:
        return [starts[0][:-1] for module, starts in prefixes.items() if _offloads(vars(module).get("_hf_hook"))]


def _offloads(hook: Any) -> bool:
    """Accelerate's own `has_offloaded_params` misses a hook that is one of a sequence."""
    return getattr(hook, "offload", False) is True or any(map(_offloads, getattr(hook, "hooks", ())))
