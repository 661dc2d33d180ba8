"""Pure, lazy functions from tree to tree. Only the final `restore`, `save` or `export` moves bytes."""

from treeckpt.transforms.elementwise import cast, map_leaves
from treeckpt.transforms.names import drop, merge, rename, select
from treeckpt.transforms.shapes import concat, permute, reshape, resize, split, stack, take, unstack
from treeckpt.transforms.sharding import gather, reshard
from treeckpt.transforms.whole import map_whole

__all__ = [
    "cast",
    "concat",
    "drop",
    "gather",
    "map_leaves",
    "map_whole",
    "merge",
    "permute",
    "rename",
    "reshape",
    "reshard",
    "resize",
    "select",
    "split",
    "stack",
    "take",
    "unstack",
]
