"""Makes Lightning's `Trainer` save and resume treeckpt checkpoints."""

from treeckpt.integrations.extras import import_from_extra as _import_from_extra

_import_from_extra("lightning", "lightning")

from treeckpt.integrations.lightning.plugin import TreeCheckpointIO  # noqa: E402
from treeckpt.integrations.lightning.strategy import TreeModelParallelStrategy  # noqa: E402

__all__ = ["TreeCheckpointIO", "TreeModelParallelStrategy"]
