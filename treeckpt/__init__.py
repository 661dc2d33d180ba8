"""Functional checkpoints for PyTorch: `save(tree, path)` and `restore(template, path)`."""

import importlib
from typing import TYPE_CHECKING, Any

# optree and TensorStore shut down in exit handlers. Imported now, they outlast the handlers that callers add.
import treeckpt.storage  # noqa: F401
from treeckpt.errors import (
    CheckpointChangedError,
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CheckpointWarning,
    CommitUnknownError,
    CorruptCheckpointError,
    MismatchError,
    RankError,
    UnsupportedLeafError,
)
from treeckpt.options import Options
from treeckpt.tree.pytree import pytree

if TYPE_CHECKING:
    from treeckpt import transforms
    from treeckpt.api.diff import diff
    from treeckpt.api.export import export
    from treeckpt.api.open import open, verify
    from treeckpt.api.restore import plan, restore
    from treeckpt.api.save import release_staging, save, save_async
    from treeckpt.api.show import show
    from treeckpt.api.trees import abstract, flatten, to_tree
    from treeckpt.formats.detect import register_format
    from treeckpt.inspection.diff import Diff
    from treeckpt.live.markers import RNG, PerRank, Sharded, Stages, mark_sharded
    from treeckpt.live.nodes.objects import register
    from treeckpt.live.trainable import trainable
    from treeckpt.live.wrappers import register_wrapper
    from treeckpt.manager import CheckpointManager
    from treeckpt.tree.checkpoint import Checkpoint, Report
    from treeckpt.tree.function_array import lazy
    from treeckpt.tree.leaf import ArraySpec
    from treeckpt.tree.plan import Plan

__all__ = [
    "RNG",
    "ArraySpec",
    "Checkpoint",
    "CheckpointChangedError",
    "CheckpointError",
    "CheckpointExistsError",
    "CheckpointManager",
    "CheckpointNotFoundError",
    "CheckpointWarning",
    "CommitUnknownError",
    "CorruptCheckpointError",
    "Diff",
    "MismatchError",
    "Options",
    "PerRank",
    "Plan",
    "RankError",
    "Report",
    "Sharded",
    "Stages",
    "UnsupportedLeafError",
    "abstract",
    "diff",
    "export",
    "flatten",
    "lazy",
    "mark_sharded",
    "open",
    "plan",
    "pytree",
    "register",
    "register_format",
    "register_wrapper",
    "release_staging",
    "restore",
    "save",
    "save_async",
    "show",
    "to_tree",
    "trainable",
    "transforms",
    "verify",
]

# Names are imported on first use, so that listing a checkpoint does not wait for torch.
_HOMES = {
    "api.diff": ["diff"],
    "api.export": ["export"],
    "api.open": ["open", "verify"],
    "api.restore": ["plan", "restore"],
    "api.save": ["release_staging", "save", "save_async"],
    "api.show": ["show"],
    "api.trees": ["abstract", "flatten", "to_tree"],
    "live.markers": ["RNG", "PerRank", "Sharded", "Stages", "mark_sharded"],
    "live.nodes.objects": ["register"],
    "live.trainable": ["trainable"],
    "live.wrappers": ["register_wrapper"],
    "formats.detect": ["register_format"],
    "manager": ["CheckpointManager"],
    "tree.checkpoint": ["Checkpoint", "Report"],
    "inspection.diff": ["Diff"],
    "tree.function_array": ["lazy"],
    "tree.leaf": ["ArraySpec"],
    "tree.plan": ["Plan"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "transforms":
            return importlib.import_module("treeckpt.transforms")
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"treeckpt.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'treeckpt' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__all__)
