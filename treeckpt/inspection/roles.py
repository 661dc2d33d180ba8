"""Tells an optimizer's state from the rest of a tree, so that views can put the weights first."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from treeckpt.tree.optimizer_state import optimizers_in

# Where a selection or a foreign file lacks an optimizer's groups, its state is known only by the usual names.
_USUAL_NAMES = re.compile(
    r"(^|\.)opt(im(izers?(_\w+)?)?)?\.(.+\.)?state\."
    r"|(^|\.)opt_state\."
    r"|(^|\.)state\..+\.(step|momentum_buffer)$"
    r"|\.exp_avg(_sq)?$"
    r"|(^|\.)param_groups\.\d+\.(params|param_names)\."
)


def optimizer_state_paths(leaves: Mapping[str, Any]) -> set[str]:
    """The paths of what optimizers keep for each parameter. Their settings, such as `lr`, are not among them.

    >>> optimizer_state_paths({"w": 1.0, "adam.state.w.exp_avg": 0.5, "adam.param_groups.0.lr": 0.1})
    {'adam.state.w.exp_avg'}
    """
    prefixes = tuple(optimizer.state_prefix for optimizer in optimizers_in(leaves, empty=True))
    return {path for path in leaves if path.startswith(prefixes) or _USUAL_NAMES.search(path)}
