"""What a PEFT config says about whether an adapter fits its file, and about how it depends on its base."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from treeckpt.errors import MismatchError, listed

# Any other setting may change what the same tensors compute. New kinds of adapter bring new ones.
_HARMLESS_SETTINGS = re.compile(
    "|".join(
        [
            # These describe the adapter.
            r"auto_mapping|base_model_name_or_path|inference_mode|peft_version|revision|task_type|tokenizer_.*",
            # These are for initialisation and training.
            r".*dropout.*|init_.*|prompt_tuning_init.*|d_initial|(corda|eva|astra|loftq|lora_ga)_config",
            r"megatron_.*|runtime_.*|progressbar|tinit|tfinal|deltaT|beta[12]|orth_reg_weight|total_step|target_r",
            # These show in the names and shapes of the tensors, or PEFT fills them in from the model.
            r"r|rank_pattern|(target|exclude)_modules|target_parameters|layers_(to_transform|pattern)",
            r"modules_to_(save|tie)|target_modules_to_tie|fan_in_fan_out|bias|save_.*",
        ]
    )
)
_INITIALISATIONS_THAT_SPLIT_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_KINDS_THAT_SPLIT_THE_BASE = ("FROD", "OSF", "PSOFT")
_KINDS_THAT_START_FROM_THE_BASE = ("CPT", "DEFT", "LN_TUNING", "TRAINABLE_TOKENS")


def settings_of(config: Any) -> dict[str, Any]:
    """A PEFT config as its file has it."""
    settings: dict[str, Any] = json.loads(json.dumps(config.to_dict(), default=_plain))
    return settings


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, set) else str(value)


def require_same_settings(saved: Mapping[str, Any], config: Any, adapter: str) -> None:
    """Refuse an adapter's file whose tensors would load, and compute something else."""
    live = settings_of(config)
    names = [name for name in saved if name in live and not _HARMLESS_SETTINGS.fullmatch(name)]
    # PEFT rewrites the patterns for fused experts, so these are compared only where it has not.
    if live.get("target_parameters") and "alpha_pattern" in names:
        names.remove("alpha_pattern")
    names = [name for name in names if _comparable(name, saved[name]) != _comparable(name, live[name])]
    if saved and _splitting_initialisation(saved) != _splitting_initialisation(live):
        names.append("init_lora_weights")
    if names:
        differences = listed(f"{name} is {saved.get(name)!r} there and {live.get(name)!r} here" for name in names)
        raise MismatchError(
            f"The source's adapter_config.json does not fit the adapter {adapter!r}: {differences}. Nothing was "
            "changed. Build the model with peft.PeftConfig.from_pretrained(source)."
        )


def _comparable(name: str, value: Any) -> Any:
    """PEFT writes a set of modules in any order, and its versions differ in how they write an empty setting."""
    if value in ([], {}):
        return None
    return set(map(str, value)) if name.endswith("_modules") and isinstance(value, list) else value


def require_original_base(adapters: Mapping[str, Any]) -> None:
    """Refuse to replace a base that an adapter has changed, since the adapter counts on that change."""
    for name, config in adapters.items():
        settings = settings_of(config)
        methods = [_splitting_initialisation(settings)]
        methods += [kind for kind in _KINDS_THAT_SPLIT_THE_BASE if settings["peft_type"] == kind]
        methods += [key for key in ("kasa_config", "layer_replication") if settings.get(key)]
        if method := next(filter(None, methods), None):
            raise MismatchError(
                f"The adapter {name!r} was made with {method!r}, which changes the base's weights, so it does not fit "
                "the stored ones. Load the base first, and then call get_peft_model."
            )


def starts_from_the_base(config: Any) -> bool:
    """Whether PEFT computes a new adapter's values from the weights of its base."""
    settings = settings_of(config)
    return bool(
        settings["peft_type"] in _KINDS_THAT_START_FROM_THE_BASE
        or settings.get("use_dora")
        or settings.get("trainable_token_indices")
        or settings.get("init_lora_weights") == "mica"
        or settings.get("prompt_tuning_init") in ("TEXT", "SAMPLE_VOCAB")
    )


def _splitting_initialisation(settings: Mapping[str, Any]) -> str | None:
    method = str(settings.get("init_lora_weights"))
    return method if method.lower().startswith(_INITIALISATIONS_THAT_SPLIT_THE_BASE) else None
