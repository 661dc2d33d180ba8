"""What happens when a torch function, or a tensor's operator, is given a lazy array."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optree
import torch

from treeckpt.errors import UnsupportedLeafError
from treeckpt.transforms.arithmetic import calculate
from treeckpt.tree.leaf import LazyArray

# `tensor + leaf` arrives as a call of `Tensor.add`, and is as lazy as `leaf + tensor`.
_LAZY_METHODS: dict[Any, str] = {
    torch.Tensor.add: "+",
    torch.Tensor.sub: "-",
    torch.Tensor.mul: "*",
    torch.Tensor.div: "/",
}


def call_torch_function(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call the function with each lazy array read, onto the device of the tensors beside it."""
    if function in _LAZY_METHODS and len(args) == 2 and not kwargs:
        return calculate(_LAZY_METHODS[function], *args)
    name = getattr(function, "__name__", "")
    written: Any = [kwargs.get("out")]
    if (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace"):
        written.append(args[0] if args else next(iter(kwargs.values())))
    if any(isinstance(value, LazyArray) for value in optree.tree_leaves(written)):
        raise UnsupportedLeafError(f"{name} would write to a lazy array, which cannot be changed. Call read() first.")

    arguments: Any = (tuple(args), dict(kwargs))
    devices = [value.device for value in optree.tree_leaves(arguments) if isinstance(value, torch.Tensor)]
    device = next((device for device in devices if device.type not in ("cpu", "meta")), "cpu")
    read: Any = optree.tree_map(lambda one: one.read().to(device) if isinstance(one, LazyArray) else one, arguments)
    return function(*read[0], **read[1])
