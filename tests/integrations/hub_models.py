"""Tiny transformers models, and comparisons of models and of their folders."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

from tests.helpers import raw

IDS = torch.randint(3, 60, (2, 8), generator=torch.Generator().manual_seed(0))
TINY = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def randomised(model, seed=0):
    """Make every saved tensor random, so that a mix-up of any two shows."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(torch.randn(tensor.shape, generator=generator) / 4)
    return model


def llama(seed=0, **settings):
    return randomised(transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY | settings)), seed)


def mixtral(seed=0):
    """It has 11 experts, since the names of experts 9 and 10 sort the wrong way as text."""
    return randomised(transformers.MixtralForCausalLM(transformers.MixtralConfig(**TINY, num_local_experts=11)), seed)


def on_meta(kind, source, **settings):
    with torch.device("meta"):
        return kind._from_config(kind.config_class.from_pretrained(source, **settings))


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def tensors(model):
    """A model's state and its non-persistent buffers. With DTensors, every rank calls this."""
    found = dict(model.named_buffers()) | model.state_dict()
    return {name: tensor.full_tensor() if isinstance(tensor, DTensor) else tensor for name, tensor in found.items()}


def ties(model):
    groups = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        groups.setdefault(parameter, []).append(name)
    return sorted(names for names in groups.values() if len(names) > 1)


def stored(folder):
    return {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_same_tensors(actual, expected):
    assert not actual.keys() ^ expected.keys(), f"only one has {sorted(actual.keys() ^ expected.keys())[:4]}"
    for name, tensor in expected.items():
        assert not actual[name].is_meta, f"{name} is on the meta device"
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), f"{name} has another form"
        is_equal = raw(actual[name]) == raw(tensor)
        assert is_equal, f"{name} differs"


def assert_same_model(actual, expected):
    assert_same_tensors(tensors(actual), tensors(expected))
    assert ties(actual) == ties(expected)
    assert not any(module.training for module in actual.modules())
    assert getattr(actual, "generation_config", None) == getattr(expected, "generation_config", None)
    assert _meta_attributes(actual) <= _meta_attributes(expected)


def _meta_attributes(model):
    """The tensors on the meta device that are neither parameters nor buffers."""
    values = ((path, name, value) for path, module in model.named_modules() for name, value in vars(module).items())
    return {(path, name) for path, name, value in values if isinstance(value, torch.Tensor) and value.is_meta}


def assert_same_folder(actual, expected):
    """PEFT's model card is the one file that an export leaves out."""
    assert_same_tensors(stored(actual), stored(expected))
    names = {path.name for path in expected.iterdir()} - {"README.md"}
    assert {path.name for path in actual.iterdir()} == names
    for name in names:
        if (expected / name).is_dir():
            assert_same_folder(actual / name, expected / name)
        elif name.endswith("config.json"):
            ours, theirs = _settings(actual / name), _settings(expected / name)
            differing = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
            assert ours == theirs, f"{name} differs in {differing}"


def _settings(path):
    settings = json.loads(path.read_text())
    if isinstance(settings.get("target_modules"), list):  # PEFT writes a set, in any order.
        settings["target_modules"].sort()
    return settings
