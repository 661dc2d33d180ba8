"""Tensors that are made of other tensors: sparse, jagged and quantized ones, and traceable subclasses.

Each is saved as a dict of its parts, with a label under `__tensor__`. A label is only ever compared.
"""

from __future__ import annotations

import enum
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from treeckpt.errors import shown
from treeckpt.live.arrays import PLAIN_TYPES, become, is_builtin, is_subclass
from treeckpt.live.dtensor import is_dtensor
from treeckpt.live.nodes import Children, Node
from treeckpt.live.nodes.containers import container_node
from treeckpt.live.subclasses import LOCAL, inner_tensors, pickled_label, placement_of, whole_parts, with_inner_tensors
from treeckpt.store.manifest import parsing
from treeckpt.tree.bits import dtype_name, torch_dtype
from treeckpt.tree.notes import OWN, Notes
from treeckpt.tree.parts import jagged_label, whole_label
from treeckpt.tree.paths import LABEL

PLACEMENT = OWN + "placement"
"""The note of how a subclass was sharded, if it has a part that is not divided and so may be each shard's own."""
_COMPRESSED_ROWS = {torch.sparse_csr: True, torch.sparse_bsr: True, torch.sparse_csc: False, torch.sparse_bsc: False}
_SPARSE = {str(layout).removeprefix("torch."): layout for layout in (torch.sparse_coo, *_COMPRESSED_ROWS)}


@dataclass(frozen=True, eq=False, kw_only=True)
class CompositeNode(Node):
    """A tensor of parts. Its children are its label and those parts."""

    def rebuild(self, children: Children) -> Any:
        if names_builtin(children[LABEL]):
            return compose_builtin(self.path or "", children)
        return with_inner_tensors(self.value, {name: part for name, part in children.items() if name != LABEL})

    def notes(self) -> Notes:
        is_whole = is_dtensor(self.value) and LOCAL not in self.children
        has_undivided = any(type(part) in PLAIN_TYPES for part in self.children.values())
        return {self.path or "": {PLACEMENT: placement_of(self.value)}} if is_whole and has_undivided else {}

    def load(self, new: torch.Tensor) -> Any:
        """Give the template's own tensor the contents of a rebuilt one."""
        tensor = self.value
        with torch.no_grad():
            if tensor.is_meta or (tensor.is_nested and not _has_same_rows(tensor, new)):
                become(tensor, new)
            elif tensor.is_nested:
                tensor._values.copy_(new._values)
            elif tensor.layout in _COMPRESSED_ROWS:  # Torch copies these only between equal numbers of values.
                tensor.resize_as_sparse_(new).copy_(new)
            else:
                tensor.copy_(new)
        return tensor

    def fits(self, label: str) -> bool:
        """Whether a saved label is this tensor's, as treeckpt writes it or as it is read from a pickle."""
        tensor = self.value
        if label == self.children[LABEL] or is_builtin(tensor) or LOCAL in self.children:
            return bool(label == self.children[LABEL])
        if not is_dtensor(tensor):
            return label == pickled_label(tensor)
        own, whole = pickled_label(tensor._local_tensor), whole_parts(tensor)
        return own is not None and whole is not None and label == whole_label(own, tensor.shape, whole.shapes)


def shard_by_shard(tensor: Any) -> CompositeNode:
    """The node of a subclass in which a DTensor's one part is its local tensor, even if its parts follow its shape."""
    parts = {name: shard_by_shard(part) if is_subclass(part) else part for name, part in inner_tensors(tensor).items()}
    return CompositeNode(value=tensor, children={LABEL: label_of(tensor), **parts})


def share_jagged_rows(optimizer: torch.optim.Optimizer) -> None:
    """Rebuild jagged slots on their parameter's offsets. Torch combines two jagged tensors only if they share those."""
    for parameter, slots in getattr(optimizer, "state", {}).items():  # One that delegates to another may have none.
        if _is_jagged(parameter) and isinstance(slots, dict):
            for name, slot in slots.items():
                if _is_jagged(slot) and _has_same_rows(slot, parameter):
                    parts = slot._values, parameter._offsets, parameter._lengths
                    slots[name] = torch.nested.nested_tensor_from_jagged(*parts, jagged_dim=slot._ragged_idx).detach()


def _is_jagged(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.jagged


def _has_same_rows(first: Any, second: Any) -> bool:
    """Whether two jagged tensors divide the same number of values in the same way."""
    pairs = (first._offsets, second._offsets), (first._lengths, second._lengths)
    alike = (ours is theirs if ours is None or theirs is None else torch.equal(ours, theirs) for ours, theirs in pairs)
    return first._values.shape == second._values.shape and all(alike)


def label_of(tensor: Any) -> str:
    """All that must agree, besides the parts, for a template to give them their meaning."""
    if tensor.is_nested:
        return jagged_label(tensor._offsets.shape, tensor._values.shape, tensor._ragged_idx)
    if is_builtin(tensor):
        kind = tensor.dtype if tensor.is_quantized else tensor.layout
        return json.dumps([str(kind).removeprefix("torch."), list(tensor.shape)])
    context = (
        [str(tensor.placements), *tensor.device_mesh.shape] if is_dtensor(tensor) else tensor.__tensor_flatten__()[1]
    )
    settings = [str(item) for item in _settings(context) if item is not tensor.dtype]
    return json.dumps([type(tensor).__name__, list(tensor.shape), dtype_name(tensor.dtype), *settings])


def _settings(context: Any) -> Iterator[Any]:
    """The plain values in a subclass's context. The text of anything else may differ from run to run."""
    if isinstance(context, bool | int | float | str | enum.Enum | torch.dtype):
        yield context
    elif node := container_node(context):
        for key in sorted(node.children, key=lambda key: (isinstance(key, str), key)):
            yield from _settings(node.children[key])


def decompose(tensor: Any) -> dict[str, Any]:
    parts: dict[str, Any]
    if is_dtensor(tensor) and (whole := whole_parts(tensor)):
        return {LABEL: whole_label(label_of(tensor._local_tensor), tensor.shape, whole.shapes), **whole.tensors}
    if not is_builtin(tensor):
        parts = inner_tensors(tensor)
    elif tensor.is_nested:
        parts = {"values": tensor._values.detach(), "offsets": tensor._offsets, "lengths": tensor._lengths}
    elif tensor.is_quantized:
        parts = {"int_repr": tensor.int_repr().contiguous()}
        if tensor.qscheme() == torch.per_tensor_affine:
            parts |= {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
        else:
            parts |= {"scales": tensor.q_per_channel_scales(), "zero_points": tensor.q_per_channel_zero_points()}
            parts["axis"] = tensor.q_per_channel_axis()
    elif tensor.layout == torch.sparse_coo:
        parts = {"indices": tensor._indices(), "values": tensor._values(), "coalesced": tensor.is_coalesced()}
    elif _COMPRESSED_ROWS[tensor.layout]:
        parts = {"compressed": tensor.crow_indices(), "indices": tensor.col_indices(), "values": tensor.values()}
    else:
        parts = {"compressed": tensor.ccol_indices(), "indices": tensor.row_indices(), "values": tensor.values()}
    return {LABEL: label_of(tensor), **parts}


def names_builtin(label: str | None) -> bool:
    return label is not None and label.startswith(('["sparse_', '["qint', '["quint', '["jagged"'))


def compose_builtin(path: str, parts: dict[str, Any]) -> torch.Tensor:
    with parsing(f"The tensor at {shown(path)}"):
        return _compose_builtin(parts)


def _compose_builtin(parts: dict[str, Any]) -> torch.Tensor:
    kind, shape = json.loads(parts[LABEL])
    if kind == "jagged":
        arrays = parts["values"], parts["offsets"], parts["lengths"]
        return torch.nested.nested_tensor_from_jagged(*arrays, jagged_dim=shape.index(None)).detach()
    if kind == "sparse_coo":
        coalesced = parts["coalesced"]
        return torch.sparse_coo_tensor(
            parts["indices"],
            parts["values"],
            shape,
            device=parts["values"].device,
            is_coalesced=coalesced,
            check_invariants=True,
        )
    if kind in _SPARSE:
        arrays = parts["compressed"], parts["indices"], parts["values"]
        device = parts["values"].device
        return torch.sparse_compressed_tensor(
            *arrays, shape, layout=_SPARSE[kind], device=device, check_invariants=True
        )
    data = parts["int_repr"]
    settings = {name: value for name, value in parts.items() if name not in (LABEL, "int_repr")}
    empty: Any = torch._empty_affine_quantized if "scale" in parts else torch._empty_per_channel_affine_quantized
    result: torch.Tensor = empty(shape, dtype=torch_dtype(kind), device=data.device, **settings)
    result.untyped_storage().copy_(data.untyped_storage())
    return result
