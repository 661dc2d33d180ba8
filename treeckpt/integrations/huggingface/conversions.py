"""Between the Hub's names and layouts and a model's own, lazily, by transformers' rules.

The Hub keeps each expert of a mixture apart, for example, and the model has them all in one parameter.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from treeckpt.errors import CheckpointError, MismatchError, listed, shown
from treeckpt.integrations.huggingface import private
from treeckpt.integrations.huggingface.lazy_tensor import Arrays, lazily
from treeckpt.transforms.whole import WholeResults
from treeckpt.tree.leaf import LazyArray

Groups = dict[str, dict[str, str]]
"""For the first result of each converter, its inputs with the pattern that each one matched."""


class ConvertedWeights(NamedTuple):
    """A source in a model's terms.

    Attributes:
        values: What it has for the model, by the model's names.
        extra: For each stored name that has no place in the model, what transformers would call it.
    """

    values: dict[str, Any]
    extra: dict[str, str]


def from_hub(
    stored: Mapping[str, Any],
    model: Any,
    conversions: list[private.Conversion],
    prepare: Callable[[str, LazyArray], LazyArray],
) -> ConvertedWeights:
    """`prepare` gets each array before any converter does, with the name of the first tensor that it goes into."""
    rules, state = private.ConversionRules(conversions), model.state_dict()
    values, extra, arrays = {}, {}, {}
    groups: Groups = {}
    for name in private.in_conversion_order(stored):
        target, pattern = rules.name_on_load(name, model.base_model_prefix, state)
        if target not in state or target in values:
            extra[name] = target
        elif not isinstance(stored[name], LazyArray):
            values[target] = stored[name]
        elif pattern is None:
            values[target] = prepare(target, stored[name])
        else:
            arrays[name] = prepare(target, stored[name])
            groups.setdefault(target, {})[name] = pattern
    converted = _converted(groups, arrays, rules, model)
    if twice := sorted(converted.keys() & values.keys()):
        raise MismatchError(f"The source has {listed(twice)} both in the Hub's layout and in the model's.")
    return ConvertedWeights(values | converted, extra)


def to_hub(arrays: Mapping[str, LazyArray], model: Any) -> Arrays:
    """A model's arrays as `save_pretrained` would store them."""
    rules = private.ConversionRules(private.saving_conversions(model))
    stored = {}
    groups: Groups = {}
    for name in private.in_conversion_order(arrays):
        target, pattern = rules.converter_on_save(name)
        if pattern is None:
            stored[rules.renamed(name)] = arrays[name]
        else:
            groups.setdefault(target, {})[name] = pattern
    return stored | {rules.renamed(name): array for name, array in _converted(groups, arrays, rules, model).items()}


def _converted(groups: Groups, arrays: Mapping[str, LazyArray], rules: private.ConversionRules, model: Any) -> Arrays:
    whole = WholeResults()
    results: Arrays = {}
    for target, patterns in groups.items():
        convert = partial(rules.convert, target, patterns, model)
        try:
            results |= lazily(convert, {name: arrays[name] for name in patterns}, whole)
        except CheckpointError:
            raise
        except Exception as error:
            raise MismatchError(
                f"transformers cannot make {shown(target)} of these {len(patterns)} tensors: {listed(patterns, 4)}. "
                f"Is one missing, or of another shape? The cause is {error!r:.300}"
            ) from error
    return results
