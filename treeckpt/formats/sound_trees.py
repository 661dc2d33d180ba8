"""What every tree that a reader builds from a file's own keys must satisfy."""

from typing import Any

from treeckpt.errors import MismatchError
from treeckpt.formats.files import damaged
from treeckpt.tree.checkpoint import leaves_by_path
from treeckpt.tree.paths import MAX_DEPTH


def require_sound_tree(path: str, tree: Any) -> None:
    """Blame a checkpoint if its tree is nested too deep, or has two leaves with one path."""
    level = [tree]
    for _ in range(MAX_DEPTH + 1):
        containers = (node for node in level if isinstance(node, dict | list | tuple))
        level = [child for node in containers for child in (node.values() if isinstance(node, dict) else node)]
    if level:
        raise damaged(path, f"holds a tree that is nested over {MAX_DEPTH} deep.")
    try:
        leaves_by_path(tree)
    except MismatchError as error:
        raise damaged(path, f"holds names that cannot be told apart. {error}") from None
