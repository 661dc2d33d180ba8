"""The steps of `from_pretrained` that a restore lacks, taken so that one restore can do the rest."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import nn

from treeckpt.errors import MismatchError, UnsupportedLeafError, listed, shown
from treeckpt.integrations.huggingface import private
from treeckpt.integrations.huggingface.adapter_settings import require_original_base, starts_from_the_base
from treeckpt.integrations.huggingface.adapters import adapter_tensor_names, require_unmerged
from treeckpt.integrations.huggingface.initialising import initial_adapter_values, initial_tensors, originals_of_copies
from treeckpt.integrations.huggingface.model_copy import ModelCopy, put_tensor, tensors_of
from treeckpt.integrations.huggingface.sources import StoredModel
from treeckpt.integrations.huggingface.weights import ModelWeights, fill_ties, refuse_quantized, weights_for
from treeckpt.live.adapters import adapters_in_use
from treeckpt.live.arrays import PLAIN_TYPES, home, lazy_array
from treeckpt.live.markers import Mark
from treeckpt.ranks.exchange import Exchange
from treeckpt.restoring.matching import Rules
from treeckpt.tree.equality import fingerprint


class LoadPreparation:
    """Turns a load into a restore. It makes the changes to the model that a restore does not, and `undo` reverses them.

    Those are new ties, the dtypes of modules that stay in float32, and non-persistent buffers.
    """

    def __init__(self, model: nn.Module, rules: Rules, undo: contextlib.ExitStack) -> None:
        self.copy, self._rules, self._undo = ModelCopy(model), rules, undo
        self.warnings: list[str] = []
        base_names = {live: name for name, live in self.copy.live_names.items()}
        names = self.copy.live.children
        self._kept = {name for name in names if rules.keep(name) or rules.keep(base_names.get(name) or name)}
        self._left_alone: set[str] = set()

    def run(self, stored: StoredModel, adapter: str, exchange: Exchange) -> ModelWeights:
        """The values to restore, which include those that are computed here."""
        copy, rules = self.copy, self._rules
        require_unmerged(copy)
        _refuse_offloaded(copy)
        in_float32 = self._copy_in_float32()
        weights = weights_for(
            copy, stored, adapter, lambda name: rules.cast(name) or rules.cast(copy.live_names.get(name, name))
        )
        values, tensors = weights.values, tensors_of(copy.whole)
        if weights.has_base:
            refuse_quantized(copy.base.config.to_dict(), "The model")
            if not weights.has_adapter:
                require_original_base(copy.adapters)
                self._warn_of_adapters_from_the_old_base()
            self._make_float32(in_float32)
            self._tie(values)
            self._initialise(values)
            expected = list(copy.live_names.values())
        else:
            expected = [name for name in adapter_tensor_names(copy, adapter) if not rules.allow_missing(name)]
        filled = {id(tensors[name]) for name in (*expected, *values) if name in tensors}
        self._left_alone = {name for name in copy.live.children if name in tensors and id(tensors[name]) not in filled}
        changed = exchange.agree(self._changed_copies() if weights.has_base else [], _names_of_all)
        if weights.has_base:
            self._initialise_new_adapters(values, changed)
        # The restore reports these, unless another stage of a pipeline wants them.
        for name, renamed in weights.extra.items():
            if not rules.allow_extra(name):
                values[f"{name} (a second value)" if renamed in copy.live.children else renamed] = stored.values[name]
        return weights

    def template(self) -> tuple[Any, list[str]]:
        """What to restore into, and the paths in it to keep."""
        live = self.copy.live
        # The restore warns of the caller's globs if they match nothing, but it does not know base names.
        globs = [] if self._kept and self.copy.adapters else self._rules.kept_globs
        if not any(map(self._is_meta, self._left_alone)):
            return live.value, [*self._kept, *self._left_alone, *globs]
        # A restore of the whole module would insist that no tensor stays on the meta device.
        tensors = {name: value for name, value in live.children.items() if name not in self._left_alone}
        return tensors, [*(self._kept - self._left_alone), *globs]

    def _is_meta(self, name: str) -> bool:
        return bool(getattr(self.copy.live.children[name], "is_meta", False))

    def _is_plain(self, name: str) -> bool:
        """Whether a live tensor belongs to no framework, so that it can be replaced."""
        tensor = self.copy.live.children[name]
        return type(tensor) in PLAIN_TYPES and name not in self.copy.live.split and Mark.of(tensor) is None

    def _put(self, table: dict[str, Any], key: str, value: Any) -> None:
        self._undo.callback(table.__setitem__, key, table[key])
        table[key] = value

    def _copy_in_float32(self) -> list[str]:
        """Give the copy the dtypes of `from_pretrained`, which keeps some modules in float32. Return their names."""
        copy, names = self.copy, []
        state = copy.base.state_dict(keep_vars=True)
        for name in private.kept_in_float32(copy.base, copy.base.dtype, state):
            live_name = copy.live_names[name]
            if state[name].is_floating_point() and state[name].itemsize < 4 and live_name not in self._kept:
                names.append(live_name)
        for name, live_name in copy.live_names.items():
            if live_name in names and self._is_plain(live_name):
                state[name].data = state[name].data.float()
        return names

    def _make_float32(self, names: list[str]) -> None:
        for name in filter(self._is_plain, names):
            tensor = self.copy.live.children[name]
            self._undo.callback(setattr, tensor, "data", tensor.data)
            tensor.data = tensor.data.float()
        if sharded := [name for name in names if not self._is_plain(name)]:
            self.warnings.append(
                f"from_pretrained keeps these in float32, and here they are sharded in a smaller dtype, which they "
                f"keep: {listed(sharded)}. Convert their modules with float() before you shard them."
            )

    def _tie(self, values: dict[str, Any]) -> None:
        """Make the ties that `to_empty` breaks, and break those for which the source has two values."""
        copy = self.copy
        declared = private.declared_ties(copy.base)
        tied = fill_ties(copy, values, self._kept)
        # A wrapper such as DistributedDataParallel has listed the parameters, and would miss a change.
        may_replace = not isinstance(copy.live.value, nn.parallel.DistributedDataParallel)
        for target, source in declared.items():
            names = [copy.live_names.get(name, "") for name in (target, source)]
            if not all(name in copy.live.children and name not in self._kept for name in names):
                continue
            own, shared = (copy.live.children[name] for name in names)
            can_replace = may_replace and all(map(self._is_plain, names))
            if target in tied:
                put_tensor(copy.base, target, copy.base.get_parameter_or_buffer(source))
                if can_replace and (own.shape, own.dtype, own.device) == (shared.shape, shared.dtype, shared.device):
                    self._replace(names[0], shared)
                elif own is not shared:
                    self.warnings.append(
                        f"from_pretrained ties {shown(target)} to {shown(source)}. Here they are two tensors, which "
                        "get the same values and will drift apart in training. to_empty and init_empty_weights break "
                        "ties, so call tie_weights() before you shard or wrap the model."
                    )
                continue
            if own is shared and not can_replace:
                raise MismatchError(
                    f"The source has different values for {shown(target)} and {shown(source)}, which this model ties. "
                    f"Nothing was changed. Give {shown(target)} a parameter of its own before you shard or wrap the "
                    f"model: model.{target} = torch.nn.Parameter(torch.empty_like(model.{target}))"
                )
            if own is shared:
                self._replace(names[0], nn.Parameter(own.detach().clone(), own.requires_grad))
            live_ties = private.declared_ties(copy.live_base)
            self._undo.callback(live_ties.__setitem__, target, live_ties.pop(target))
            self.warnings.append(
                f"The source has different values for {shown(target)} and {shown(source)}, so they are not tied, "
                "as after from_pretrained."
            )

    def _replace(self, name: str, tensor: torch.Tensor) -> None:
        self._put(*self.copy.live_place(name), tensor)
        self.copy.live.children[name] = tensor

    def _initialise(self, values: dict[str, Any]) -> None:
        """Compute the non-persistent buffers, and values for what the source may lack."""
        copy, rules = self.copy, self._rules
        state = copy.base.state_dict(keep_vars=True)
        live_names = {name: copy.live_names.get(name, name) for name in state}
        given = {id(state[name]) for name, live in live_names.items() if live in values or live in self._kept}
        missing = [name for name in state if id(state[name]) not in given]
        reported = private.not_ignored_on_load(copy.base, missing, ())[0]
        allowed = {
            id(state[name])
            for name in missing
            if name not in reported or rules.allow_missing(name) or rules.allow_missing(live_names[name])
        }
        missing = [name for name in missing if id(state[name]) in allowed]
        made = initial_tensors(copy, missing)
        for name, tensor in made.items():
            if name in copy.live.children:
                values[name] = tensor
            elif not rules.keep(name):
                table, key = copy.live_place(name)
                self._put(table, key, tensor.to(self._device() if table[key].is_meta else table[key].device))
        if passed_over := [live_names[name] for name in missing if live_names[name] not in made]:
            self.warnings.append(
                f"The source lacks {listed(passed_over)}, and the model's own initialisation passes over that. It "
                "stays as it is, or becomes zero if it is on the meta device."
            )
        for name in passed_over:
            like = copy.live.children[name]
            if self._is_meta(name):
                values[name] = torch.zeros(like.shape, dtype=like.dtype)
            else:
                self._kept.add(name)

    def _warn_of_adapters_from_the_old_base(self) -> None:
        copy = self.copy
        names = [name for name, config in copy.adapters.items() if starts_from_the_base(config)]
        if names and not any(self._is_meta(name) for name in copy.live_names.values() if name in copy.live.children):
            self.warnings.append(
                f"PEFT computed the first values of the adapter {listed(names)} from the weights that this load "
                "replaces. Unless you load the adapter too, call get_peft_model after loading the base."
            )

    def _changed_copies(self) -> list[str]:
        """The tensors in `modules_to_save` that have values of their own, as far as this rank's shards show."""
        live = self.copy.live.children

        def is_changed(name: str, original: str) -> bool:
            if self._is_meta(name) or self._is_meta(original):
                return not self._is_meta(name)
            return fingerprint(lazy_array(live[name], name)) != fingerprint(lazy_array(live[original], original))

        originals = originals_of_copies(self.copy)
        return [name for name in self._left_alone & originals.keys() if is_changed(name, originals[name])]

    def _initialise_new_adapters(self, values: dict[str, Any], changed: list[str]) -> None:
        """Meta tensors and unchanged copies of the base have no values to leave alone, and get a new adapter's."""
        meta = {name for name in self._left_alone if self._is_meta(name)}
        copies = (self._left_alone & originals_of_copies(self.copy).keys()) - set(changed) - self._kept
        made = initial_adapter_values(self.copy, values, meta | copies)
        values |= made
        self._left_alone -= made.keys()
        if rest := sorted(meta - made.keys()):
            self.warnings.append(
                f"These tensors of an adapter are still on the meta device: {listed(rest)}. Load the adapter before "
                "the base, or call get_peft_model after loading the base."
            )

    def _device(self) -> torch.device:
        """Where a buffer goes that is on the meta device: where the first parameter is computed with."""
        name, first = next(iter(self.copy.live.children.items()))
        if hasattr(first, "device_mesh"):  # FSDP2 may keep the shards on the CPU, but never the buffers.
            return self._rules.device or torch.device(first.device_mesh.device_type)
        return self._rules.device or home(lazy_array(first, name), None)


def _names_of_all(ranks: list[list[str]]) -> list[str]:
    return sorted({name for names in ranks for name in names})


def _refuse_offloaded(copy: ModelCopy) -> None:
    """Accelerate keeps such weights elsewhere, and would put the old ones back before each forward."""
    if any(adapter.offloaded_modules(copy.live.submodules) for adapter in adapters_in_use()):
        raise UnsupportedLeafError(
            "Accelerate has offloaded some of this model's weights, and would go on using the old ones. Load the model "
            "before you offload it, or use from_pretrained."
        )
