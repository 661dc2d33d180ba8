"""Plans the arrays of a restore: checks shapes, dtypes and ties, and notes what to read where."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from treeckpt.errors import listed
from treeckpt.live.arrays import home, is_builtin, lazy_array
from treeckpt.live.dtensor import is_dtensor
from treeckpt.live.markers import Cut, Mark
from treeckpt.live.nodes import live_value
from treeckpt.live.nodes.composite import PLACEMENT, CompositeNode, shard_by_shard
from treeckpt.live.subclasses import LOCAL, placement_of
from treeckpt.restoring.matching import ABSENT, Matching, kind_of
from treeckpt.restoring.overlaps import overlap_comparisons
from treeckpt.restoring.plan import Constant, Destination, Read
from treeckpt.tree.bits import dtype_name
from treeckpt.tree.equality import known_equal, ties_among
from treeckpt.tree.leaf import ArraySpec, LazyArray
from treeckpt.tree.parts import saved_label
from treeckpt.tree.paths import LABEL, join
from treeckpt.tree.plan import Problem

UNFILLED = "is on the meta device, and nothing would fill it"


@dataclass(eq=False, slots=True)
class TemplateArray:
    """An array of the template, with what the source has at its path.

    Attributes:
        form: Its shape, dtype and placement, or `None` for a lazy module's parameter, which takes the saved shape.
        in_place: Whether `leaf` itself is to be filled.
        stored_as: A further dtype that may be saved for it without `cast=`.
        deferred: Whether it is only checked here, because a module's load code will fill it.
        device: Where it must go if it is on the meta device, whatever `device=` says.
        outcome: What stands for it in the result, once it has been checked.
    """

    path: str
    saved: Any
    leaf: Any
    form: LazyArray | None
    in_place: bool
    stored_as: torch.dtype | None
    deferred: bool = False
    device: torch.device | None = None
    outcome: Destination | Constant | None = None


class ArrayPlanner:
    """Collects the template's arrays while it is walked, and checks them in `finish`, when all ties are known."""

    def __init__(self, matching: Matching, loads: list[tuple[str | None, Any, Any]]) -> None:
        self._matching, self._rules, self._loads = matching, matching.rules, loads
        self.destinations: list[Destination] = []
        self.reads: list[Read] = []
        self._arrays: list[TemplateArray] = []

    def add(
        self,
        path: str | None,
        saved: Any,
        leaf: Any,
        *,
        in_place: bool,
        stored_as: torch.dtype | None = None,
        deferred: bool = False,
    ) -> Any:
        """Fill an array of the template from what is saved for it, which may be `ABSENT`."""
        if type(leaf) is CompositeNode:
            return self._add_composite(path, saved, leaf, in_place)
        form = None if is_lazy(leaf) else lazy_array(leaf, path)
        array = TemplateArray(path or "", saved, leaf, form, in_place and form is not leaf, stored_as, deferred)
        self._arrays.append(array)
        return array

    def read(self, path: str | None, destination: Destination, source: LazyArray, cut: Cut | None = None) -> Any:
        """Fill a destination, or the part of it that `cut` gives, with no further check."""
        if not self.destinations or self.destinations[-1] is not destination:
            self.destinations.append(destination)
        if source.is_abstract():
            self._matching.report("kind", path, "the source has a meta tensor or an array spec, and so no values")
        self.reads.append(Read(source, destination, cut))
        return destination

    def finish(self) -> None:
        ties: dict[TemplateArray, list[TemplateArray]] = {}
        firsts = self._first_of_each_tie()
        for array, first in firsts.items():
            ties.setdefault(first, [first]).append(array)
        filled = []
        for array in self._arrays:
            if array not in firsts:
                tied = ties.get(array) or [array]
                outcome = self._outcome(tied) or Constant(array.leaf)
                for one in tied:
                    one.outcome = outcome
                if array.in_place and array.form is not None and isinstance(outcome, Destination):
                    filled.append((array.path, array.form, self.reads[-1].source))
        self._matching.comparisons += overlap_comparisons(one for one in filled if not one[2].is_abstract())

    def _first_of_each_tie(self) -> dict[TemplateArray, TemplateArray]:
        """For each array that is the same view as an earlier one, the first. Any one name of a tie can fill it."""
        firsts: dict[TemplateArray, TemplateArray] = {}
        # A value is never tied to an object's own tensor, or it would go on changing with the object.
        for in_place in (False, True):
            views, others = {}, dict[int, TemplateArray]()
            for array in self._arrays:
                # A lazy array in a template only describes its result, so one may serve for many.
                if array.in_place is in_place and array.form is not array.leaf:
                    if array.form is not None and 0 not in array.form.shape and array.form.held != ():
                        views[array] = array.form
                    elif in_place and others.setdefault(id(array.leaf), array) is not array:
                        firsts[array] = others[id(array.leaf)]  # It has no memory here to know it by.
            firsts |= ties_among(views)
        return firsts | self._ties_of_specs()

    def _ties_of_specs(self) -> dict[TemplateArray, TemplateArray]:
        """The same for the specs that `abstract` made of a tie. They own no memory, so different values part them."""
        ties: dict[object, list[TemplateArray]] = {}
        for array in self._arrays:
            if isinstance(array.leaf, ArraySpec) and array.leaf.tie and not self._matching.keeps(array.path):
                ties.setdefault(array.leaf.tie, []).append(array)
        firsts: dict[TemplateArray, TemplateArray] = {}
        for tied in ties.values():
            # If one abstract tree serves twice, as for a model and its average, nothing tells which names go together.
            if len({id(array.leaf) for array in tied}) < len(tied):
                continue
            saved = [array.saved for array in tied if array.saved is not ABSENT]
            if saved and all(isinstance(one, LazyArray) and known_equal(saved[0], one) for one in saved):
                firsts |= dict.fromkeys(tied[1:], tied[0])
        return firsts

    def _outcome(self, tied: list[TemplateArray]) -> Destination | None:
        """Where the arrays of one view go, or `None` if they stay as they are."""
        matching, count = self._matching, len(self._matching.problems)
        kept, found = [], []
        for array in tied:
            if matching.keeps(array.path):
                kept.append(array.path)
            elif array.saved is not ABSENT:
                found.append(array)
        if not found:
            self._leave(tied, bool(kept))
            return None
        if kept:
            others = listed(array.path for array in found)
            matching.report("tie", kept[0], f"is to be kept, and is tied to {others}: keep all or none")
            return None
        for array in found:
            self._check(array)
        if count != len(matching.problems):
            return None
        first, leaf, form = found[0], tied[0].leaf, tied[0].form
        holders = (leaf,) if first.in_place else ()
        if len(tied) > 1:
            holders = tuple({id(array.leaf): array.leaf for array in tied if array.in_place}.values())
            if others := listed(dict.fromkeys(array.path for array in found if array.path != first.path)):
                problem = Problem("tie", first.path, f"is tied to {others} here, and the saved values differ")
                matching.require_equal([array.saved for array in found], problem)
        if all(array.deferred for array in found):
            return None
        if form is None:
            form = ArraySpec(first.saved.shape, leaf.dtype, leaf.device)
        destination = Destination(leaf, form.dtype, home(form, first.device or self._rules.device), holders)
        self.read(first.path, destination, first.saved, Mark.of(leaf))
        return destination

    def _leave(self, tied: list[TemplateArray], is_kept: bool) -> None:
        first = tied[0]
        if not is_kept:
            for array in tied:
                self._matching.report_missing(array.path, array.form)
        is_meta = first.in_place and isinstance(first.leaf, torch.Tensor) and first.leaf.is_meta
        if is_meta and (is_kept or all(self._rules.allow_missing(array.path) for array in tied)):
            self._matching.report("meta", first.path, UNFILLED)

    def _check(self, array: TemplateArray) -> None:
        path, saved, form, report = array.path, array.saved, array.form, self._matching.report
        if not isinstance(saved, LazyArray):
            if not self._matching.is_refused(path):
                report("kind", path, f"saved {kind_of(saved)}, template an array")
            return
        if form is not None and saved.shape != form.shape:
            report("shape", path, f"saved {saved.shape}, template {form.shape}")
        elif form is not None and form is not array.leaf and saved.held is not None:
            boxes = form.local_boxes()
            parts = filter(None, (box.intersect(held) for box in boxes for held in saved.held))
            if sum(part.size for part in parts) != sum(box.size for box in boxes):
                report("shards", path, "part of it lies on another rank: see treeckpt.transforms.gather")
        if array.in_place and form is not None and form.is_expanded():
            report("kind", path, "is an expanded view here, whose elements share memory: clone it, or keep= it")
        wanted = dtype_name(array.leaf.dtype) if form is None else form.dtype_name
        if saved.dtype_name != wanted and saved.dtype != array.stored_as and not self._rules.cast(path):
            report("dtype", path, f"saved {saved.dtype_name}, template {wanted}")

    def _check_placement(self, path: str | None, node: CompositeNode) -> None:
        """An undivided part that differs between ranks, such as each shard's own scale, fits only the same shards."""
        source = self._matching.source
        if is_dtensor(node.value) and LOCAL not in node.children:
            own = [name for name in node.children if name != LABEL and join(path, name) in source.picked]
            if own and source.notes.get(path or "", {}).get(PLACEMENT) != placement_of(node.value):
                detail = f"was saved with a separate {listed(own)} for each shard, and is sharded in another way here"
                self._matching.report("shards", path, detail)

    def _add_composite(self, path: str | None, saved: Any, node: CompositeNode, in_place: bool) -> Any:
        matching, tensor = self._matching, node.value
        if matching.keeps(path) or saved is ABSENT:
            matching.report_missing(path)
            if in_place and tensor.is_meta and (matching.keeps(path) or self._rules.allow_missing(path or "")):
                matching.report("meta", path, UNFILLED)
            return Constant(tensor)
        found = saved_label(saved)
        if found is not None and LOCAL in saved and is_dtensor(tensor):
            node = shard_by_shard(tensor)
        if found is None or not (node.fits(found) or matching.keeps(join(path, LABEL))):
            matching.report("kind", path, f"saved {kind_of(saved)}, template {node.children[LABEL]}")
            return Constant(tensor)
        self._check_placement(path, node)
        # A subclass's inner tensors are filled where they are. Any other kind is built anew, and then copied.
        fills_parts = in_place and not tensor.is_meta and not is_builtin(tensor)
        parts = {LABEL: node.children[LABEL]}
        for name in (name for name in node.children | saved if name != LABEL):
            below, part, inner = join(path, name), saved.get(name, ABSENT), node.children.get(name, ABSENT)
            if inner is ABSENT or (part is ABSENT and not matching.keeps(below)):
                matching.report("kind", below, "only one of the saved tensor and the template has this part")
            elif tensor.is_nested and isinstance(part, LazyArray) and name != "values":
                parts[name] = self.add(below, part, ArraySpec(part.shape, part.dtype, tensor.device), in_place=False)
            elif not isinstance(live_value(inner), torch.Tensor) or (tensor.is_nested and part is None):
                parts[name] = Constant(part)
            else:
                if is_builtin(tensor):  # The checkpoint decides how many values a sparse tensor has.
                    inner = ArraySpec(getattr(part, "shape", ()), inner.dtype, inner.device)
                parts[name] = self.add(below, part, inner, in_place=fills_parts)
        rebuilt = replace(node, path=path, children=parts)
        if not in_place:
            return rebuilt
        if not fills_parts:
            self._loads.append((path, node, rebuilt))
        return Constant(tensor)
