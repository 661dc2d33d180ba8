"""`load`: a model of the Hub into a live one, which may be meta, sharded or wrapped by PEFT."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from treeckpt.api.restore import restore
from treeckpt.errors import MismatchError, SettingError, listed, shown, warn
from treeckpt.integrations.huggingface import private
from treeckpt.integrations.huggingface.adapters import adapter_names, require_original_base, require_unmerged
from treeckpt.integrations.huggingface.initialising import initial_adapter_values, initial_tensors
from treeckpt.integrations.huggingface.model_copy import ModelCopy, put_tensor, tensors_of
from treeckpt.integrations.huggingface.sources import HubLocation, StoredModel, open_model
from treeckpt.integrations.huggingface.weights import ModelWeights, fill_ties, refuse_quantized, weights_for
from treeckpt.live.arrays import PLAIN_TYPES, home, lazy_array, lazy_leaves
from treeckpt.live.markers import Mark
from treeckpt.options import Options
from treeckpt.ranks.exchange import Exchange, open_exchange
from treeckpt.restoring.matching import Rules
from treeckpt.tree.checkpoint import Checkpoint

Model = TypeVar("Model", bound=nn.Module)
_RESTORE_DEFAULTS: dict[str, Any] = {
    "keep": (),
    "allow_missing": False,
    "allow_extra": False,
    "cast": True,
    "device": None,
    "inplace": True,
}


def load(
    model: Model,
    source: Any,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    variant: str | None = None,
    token: str | bool | None = None,
    adapter_name: str = "default",
    **restore_arguments: Any,
) -> Model:
    """Fill a transformers or PEFT model as `from_pretrained` would, and return it.

    The model may be on the meta device, and sharded. With a process group, every rank calls this, and reads only its
    own shards. Buffers that no file holds are computed, ties are made, and the model is left in eval mode.

    Args:
        source: A repository id, or anything that `treeckpt.restore` takes. It holds a base model or an adapter, and
            the other is left alone.
        revision: A branch, tag or commit of the repository.
        subfolder: The folder within the source that has the weights.
        variant: The part of the files' names that sets them apart, such as `"fp16"`.
        token: The token for the Hub, if it is not the one that you logged in with.
        adapter_name: Which of the model's adapters an adapter goes into.
        restore_arguments: Those of `treeckpt.restore`. Here `cast` is on by default, and what `allow_missing` covers
            is initialised.
    """
    at, options = restore_arguments.pop("at", None), restore_arguments.pop("options", None) or Options()
    if unknown := restore_arguments.keys() - _RESTORE_DEFAULTS.keys():
        raise SettingError(f"load takes the arguments of restore, and {listed(sorted(unknown))} is not one of them.")
    arguments = _RESTORE_DEFAULTS | restore_arguments
    with contextlib.ExitStack() as undo:
        with open_exchange(options, "load") as exchange:
            preparation = _LoadPreparation(model, Rules(**arguments), undo)
            copy = preparation.copy
            where = HubLocation(revision, subfolder, variant, token)
            stored = open_model(source, where, at, exchange, options, private.extra_weight_files(copy.base.config))
            with _random_numbers_of_rank_0(exchange):
                weights = preparation.run(stored, adapter_name)
            generation_config = stored.generation_config() if weights.has_base and copy.base.can_generate() else None
            exchange.agree(None, len)
        # A checkpoint, unlike a plain tree, has a name for messages.
        tree = Checkpoint(stored.name, "huggingface", lazy_leaves(weights.values), _modules=("",))
        template, kept = preparation.template()
        arguments |= {"keep": kept, "inplace": True}
        restore(template, tree, **arguments, options=options)
        undo.pop_all()

    if weights.has_base:
        private.mark_initialised(copy.live_base)
        private.remember_conversions(copy.live_base, weights.conversions)
        if weights.conversions is not None and isinstance(source, str | os.PathLike):
            copy.live_base.name_or_path = copy.live_base.config.name_or_path = os.fspath(source)
        if generation_config is not None:
            copy.live_base.generation_config = generation_config
    for message in preparation.warnings:
        warn(message)
    return model.eval()


class _LoadPreparation:
    """Turns a load into a restore. It makes the changes to the model that a restore does not, and `undo` reverses them.

    Those are new ties, the dtypes of modules that stay in float32, and non-persistent buffers.
    """

    def __init__(self, model: nn.Module, rules: Rules, undo: contextlib.ExitStack) -> None:
        self.copy, self._rules, self._undo = ModelCopy(model), rules, undo
        self.warnings: list[str] = []
        base_names = {live: name for name, live in self.copy.live_names.items()}
        names = self.copy.live.children
        self._kept = {name for name in names if rules.keep(name) or rules.keep(base_names.get(name, name))}
        self._left_alone: set[str] = set()

    def run(self, stored: StoredModel, adapter: str) -> ModelWeights:
        """The values to restore, which include those that are computed here."""
        copy, rules = self.copy, self._rules
        require_unmerged(copy)
        in_float32 = self._copy_in_float32()
        weights = weights_for(
            copy, stored, adapter, lambda name: rules.cast(name) or rules.cast(copy.live_names.get(name, name))
        )
        values, tensors = weights.values, tensors_of(copy.whole)
        if weights.has_base:
            refuse_quantized(copy.base.config.to_dict(), "The model")
            if weights.conversions is not None:
                require_original_base(copy)
            self._make_float32(in_float32)
            self._tie(values)
            self._initialise(values)
            expected = list(copy.live_names.values())
        else:
            is_prompt = adapter in copy.adapters and copy.adapters[adapter].is_prompt_learning
            expected = [] if is_prompt else adapter_names(copy, adapter)
            expected = [name for name in expected if not rules.allow_missing(name)]
        filled = {id(tensors[name]) for name in (*expected, *values) if name in tensors}
        self._left_alone = {name for name in copy.live.children if name in tensors and id(tensors[name]) not in filled}
        if weights.has_base:
            self._initialise_meta_adapters(values)
        for name, renamed in weights.extra.items():
            if not rules.allow_extra(name):
                is_taken = renamed in copy.live.children or renamed in values
                values[f"{name} (a second value)" if is_taken and renamed in tensors else renamed] = stored.values[name]
        return weights

    def template(self) -> tuple[Any, list[str]]:
        """What to restore into, and the paths in it to keep."""
        live = self.copy.live
        if not any(map(self._is_meta, self._left_alone)):
            return live.value, [*self._kept, *self._left_alone, *self._unmatched_keep()]
        # A restore of the whole module would insist that no tensor stays on the meta device.
        return {name: value for name, value in live.children.items() if name not in self._left_alone}, [
            *(self._kept - self._left_alone),
            *self._unmatched_keep(),
        ]

    def _unmatched_keep(self) -> list[str]:
        """The caller's globs, for `restore` to warn of. They go unsaid if they have matched base names."""
        return [] if self._kept and self.copy.adapters else self._rules.kept_globs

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
                continue
            if own is shared and not can_replace:
                raise MismatchError(
                    f"The source has different values for {shown(target)} and {shown(source)}, which this model ties. "
                    f"Nothing was changed. Give {shown(target)} a parameter of its own before you shard or wrap the "
                    "model, as tie_word_embeddings=False does."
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
        # What the model's own initialisation passes over stays as it is.
        self._kept.update(live_names[name] for name in missing if live_names[name] not in made)

    def _initialise_meta_adapters(self, values: dict[str, Any]) -> None:
        """An adapter on the meta device has no values to leave alone, so it gets those of a new one."""
        meta = {name for name in self._left_alone if self._is_meta(name)}
        made = initial_adapter_values(self.copy, values, meta)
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


@contextlib.contextmanager
def _random_numbers_of_rank_0(exchange: Exchange) -> Iterator[None]:
    """Let all ranks draw the same new head. Those whose generator was not like rank 0's get theirs back."""
    own = torch.get_rng_state().numpy().tobytes()
    first = exchange.agree(own if exchange.rank == 0 else None, lambda ranks: ranks[0])
    with torch.random.fork_rng(devices=[], enabled=first != own), torch.device("cpu"), torch.inference_mode(False):
        torch.set_rng_state(torch.frombuffer(bytearray(first), dtype=torch.uint8))
        yield
