"""`load`: a model of the Hub into a live one, which may be meta, sharded or wrapped by PEFT."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any, TypeVar
from urllib.parse import unquote

import torch
from torch import nn

from treeckpt.api.restore import restore
from treeckpt.errors import MismatchError, SettingError, listed, warn
from treeckpt.integrations.huggingface import private
from treeckpt.integrations.huggingface.load_preparation import LoadPreparation
from treeckpt.integrations.huggingface.model_copy import ModelCopy
from treeckpt.integrations.huggingface.sources import HubLocation, open_model
from treeckpt.live.arrays import lazy_leaves
from treeckpt.options import Options
from treeckpt.ranks.exchange import Exchange, open_exchange
from treeckpt.restoring.matching import Rules
from treeckpt.storage import path_to_show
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
_MISSING_ADVICE = "allow_missing= initialises a missing leaf, and keep= leaves it as the model has it."
_WHOLE_REPOSITORY = re.compile(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?/?")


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

    >>> import tempfile, torch, transformers
    >>> from treeckpt.integrations.huggingface import export
    >>> config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1)
    >>> trained = transformers.GPT2LMHeadModel(config)
    >>> with torch.device("meta"):
    ...     model = transformers.GPT2LMHeadModel(config)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     export(trained, folder)
    ...     torch.equal(load(model, folder).lm_head.weight, trained.lm_head.weight)
    True
    """
    at, options = restore_arguments.pop("at", None), restore_arguments.pop("options", None) or Options()
    if unknown := restore_arguments.keys() - _RESTORE_DEFAULTS.keys():
        raise SettingError(f"load takes the arguments of restore, and {listed(sorted(unknown))} is not one of them.")
    arguments = _RESTORE_DEFAULTS | restore_arguments
    with contextlib.ExitStack() as undo:
        with open_exchange(options, "load") as exchange:
            preparation = LoadPreparation(model, Rules(**arguments), undo)
            copy = preparation.copy
            where = HubLocation(revision, subfolder, variant, token)
            stored = open_model(source, where, at, exchange, options, private.extra_weight_files(copy.base.config))
            with _random_numbers_of_rank_0(exchange):
                weights = preparation.run(stored, adapter_name, exchange)
            generation_config = stored.generation_config(copy.base) if weights.has_base else None
            exchange.agree(None, len)
        # The values are in the model's own terms by now, so they get its versions and the checksums of its buffers.
        values, notes = lazy_leaves(weights.values), copy.live.notes()
        tree = Checkpoint(stored.name, "huggingface", values, _modules=("",), _notes=notes)
        template, kept = preparation.template()
        arguments |= {"keep": kept, "inplace": True}
        changes = undo.pop_all()
    try:
        restore(template, tree, **arguments, options=options)
    except MismatchError as error:  # After any other error, the model may be partly filled already.
        changes.close()
        error.args = (re.sub(r"(?m)^allow_missing= .*", _MISSING_ADVICE, str(error)),)
        raise

    if weights.has_base:
        private.mark_initialised(copy.live_base)
    if generation_config is not None:
        copy.live_base.generation_config = generation_config
    if weights.conversions is not None:
        private.remember_conversions(copy.live_base, weights.conversions)
    if isinstance(source, str | os.PathLike) and not weights.has_adapter:
        # The name goes into an adapter's config, where a URL's credentials must not go.
        _record_base(copy, path_to_show(source), revision, is_hub_layout=weights.conversions is not None)
    for message in preparation.warnings:
        warn(message)
    return model.eval()


def _record_base(copy: ModelCopy, name: str, revision: str | None, *, is_hub_layout: bool) -> None:
    """Let the adapters name the base that they now have. Whoever loads or merges their files fetches that one."""
    if url := _WHOLE_REPOSITORY.fullmatch(name):
        name, revision = url[1], url[2] and unquote(url[2])
    if is_hub_layout:
        copy.live_base.name_or_path = copy.live_base.config.name_or_path = name
    elif os.path.exists(name):  # PEFT asks the Hub about a name such as runs/100, if that folder has no config.
        name = os.path.abspath(name)
    for config in copy.adapters.values():
        config.base_model_name_or_path, config.revision = name, revision


@contextlib.contextmanager
def _random_numbers_of_rank_0(exchange: Exchange) -> Iterator[None]:
    """Let all ranks draw the same new head. Those whose generator was not like rank 0's get theirs back."""
    own = torch.get_rng_state().numpy().tobytes()
    first = exchange.agree(own if exchange.rank == 0 else b"", lambda ranks: ranks[0])
    with torch.random.fork_rng(devices=[], enabled=first != own), torch.device("cpu"), torch.inference_mode(False):
        torch.set_rng_state(torch.frombuffer(bytearray(first), dtype=torch.uint8))
        yield
