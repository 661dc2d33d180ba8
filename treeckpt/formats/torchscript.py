"""Reads the tensors of what `torch.jit.save` writes. The archive's code is neither read nor run."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from typing import Any

from treeckpt.errors import shown, warn
from treeckpt.formats import torch_file, zip_archives
from treeckpt.formats.files import Extent, OpenedFile, Reading, damaged, parsing, unsupported
from treeckpt.formats.pickle_records import PickledCall, RecordingUnpickler
from treeckpt.formats.pickles import plain
from treeckpt.formats.sound_trees import require_sound_tree
from treeckpt.tree.checkpoint import Checkpoint
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.parts import CLASS
from treeckpt.tree.paths import LABEL, join

_CONSTANTS = "constants.pkl"


def read(reading: Reading, path: str, forced: bool) -> Checkpoint | None:
    if reading.kind(path) not in ("file", "broken link"):
        return None
    if not (forced or any(name.endswith(f"/{_CONSTANTS}") for name in zip_archives.names_if_any(reading, path))):
        return None
    file = reading.file(path)
    with parsing(path, "a TorchScript archive"):
        members = torch_file.below_root(file, zip_archives.members(reading, file, zip_archives.directory_of(file)))
        if not members.keys() >= {"data.pkl", _CONSTANTS}:
            layout = "a zip archive that torch.jit.save did not write"
            raise unsupported(path, layout, f"It lacks data.pkl or {_CONSTANTS}.")
        module = _unpickled(file, members, "data")
        tree = _by_name(path, module)
        if not tree or _is_frozen(module):
            # The code calls them by these names.
            values = enumerate(_unpickled(file, members, "constants"))
            if constants := _by_name(path, {f"CONSTANTS.c{number}": value for number, value in values}):
                tree |= constants
                warn(
                    f"{shown(path)} holds a module whose weights are constants of its code, as torch.jit.freeze leaves "
                    "it. They are shown under CONSTANTS. They have lost their names, and may have been fused."
                )
        require_sound_tree(path, tree)
    return Checkpoint(path, "torchscript", tree)


def _is_frozen(module: Any) -> bool:
    """Freezing keeps only the attributes that the code changes or that were asked for, so `training` is gone."""
    return isinstance(module, dict) and "training" not in module and "__state__" not in module


def _unpickled(file: OpenedFile, members: dict[str, Extent], name: str) -> Any:
    """The plain tree of one of the archive's pickles, whose tensors lie in the folder of its name."""
    pickled = members[f"{name}.pkl"]
    zip_archives.require_parsable(file, [pickled])
    record = RecordingUnpickler(io.BytesIO(pickled.read())).load()
    return plain(record, pickled.size, lambda key: members[f"{name}/{key}"], _untagged)[0]


def _untagged(call: PickledCall, convert: Callable[[Any], Any]) -> Any:
    """TorchScript wraps each list and dict in a call that gives its type."""
    return convert(call.args[0]) if call.name.startswith("torch.jit._pickle.") else None


def _by_name(path: str, module: Any) -> dict[str, Any]:
    """A module's tensors under the names of a state dict.

    A list or a dict that only repeats an attribute, as an LSTM's `_flat_weights` does, adds no name.
    """
    found = list(_tensors(module, None, is_attribute=True))
    attributes = {id(tensor) for _, tensor, is_attribute in found if is_attribute}
    tree: dict[str, Any] = {}
    for name, tensor, is_attribute in found:
        if (is_attribute or id(tensor) not in attributes) and tree.setdefault(name, tensor) is not tensor:
            raise damaged(path, f"has two tensors that are both called {shown(name)}.")
    return tree


def _tensors(node: Any, name: str | None, is_attribute: bool) -> Iterator[tuple[str, Any, bool]]:
    """Each tensor with its name, and whether only objects lie above it."""
    if isinstance(node, LazyArray) or (isinstance(node, dict) and LABEL in node):
        yield name or "", node, is_attribute
    elif isinstance(node, dict):
        for key, child in node.items():
            yield from _tensors(child, join(name, key), is_attribute and CLASS in node)
    elif isinstance(node, list | tuple):
        for index, child in enumerate(node):
            yield from _tensors(child, join(name, index), False)
