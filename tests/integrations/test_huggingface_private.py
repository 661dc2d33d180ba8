"""The private names of transformers, peft and accelerate that treeckpt uses are in one file, and still exist."""

import ast
import importlib
import inspect
import pkgutil
import re
from importlib.metadata import version

import pytest
import transformers

from tests.docs import ROOT
from treeckpt.integrations.huggingface import private

PACKAGE = ROOT / "treeckpt/integrations/huggingface"
TREE = ast.parse((PACKAGE / "private.py").read_text())
INSTALLED = ", ".join(f"{name} {version(name)}" for name in ("transformers", "peft", "accelerate"))
ADVICE = f"with {INSTALLED}. Update treeckpt/integrations/huggingface/private.py, and the versions in the manual."
# Each call that private.py makes, with the parameters that it passes by position and then those that it names.
CALLS = {
    "transformers.conversion_mapping.get_model_conversion_mapping": ("model", "add_legacy"),
    "transformers.core_model_loading.rename_source_key": (
        "source_key weight_renamings weight_converters base_model_prefix meta_state_dict",
        "",
    ),
    "transformers.core_model_loading.apply_converters": ("source_key weight_converters", ""),
    "transformers.core_model_loading.apply_renamings": ("source_key weight_renamings", ""),
    "transformers.core_model_loading.WeightConverter.add_tensor": ("self target_key source_key source_pattern", ""),
    "transformers.core_model_loading.WeightConverter.convert": ("self layer_name", "model config"),
    "transformers.core_model_loading.WeightConverter.reverse_transform": ("self", ""),
    "transformers.core_model_loading.WeightConverter.was_used": ("self", ""),
    "transformers.PreTrainedModel._adjust_missing_and_unexpected_keys": ("self loading_info", ""),
    "transformers.PreTrainedModel._get_dtype_plan": ("self dtype", ""),
    "transformers.PreTrainedModel.initialize_weights": ("self", ""),
    "peft.utils.other.AuxiliaryTrainingWrapper.unload_and_optionally_merge_module": ("self", "merge adapter_names"),
}
# The modules that define the attributes which private.py reads and sets.
DEFINING_MODULES = [
    "transformers.modeling_utils",
    "transformers.core_model_loading",
    "transformers.generation.configuration_utils",
    "transformers.integrations.integration_utils",
    "transformers.trainer",
    "accelerate.accelerator",
    "accelerate.data_loader",
]
OF_TREECKPT = {"_stored"}
OF_TORCH = {"_C", "_disabled_torch_function_impl", "_make_wrapper_subclass", "_version"}
TABLES_OF_A_MODULE = {"_modules", "_parameters", "_buffers"}


def resolved(name):
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        pytest.fail(f"{name} is gone {ADVICE}", pytrace=False)


def foreign_attributes(tree):
    """The names with one leading underscore that are taken from anything but `self`."""
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr))
    return (
        {node.attr for node in nodes if ast.unparse(node.value) != "self"} - OF_TREECKPT - OF_TORCH - TABLES_OF_A_MODULE
    )


def test_the_modules_and_classes_exist():
    modules = {name: value.__name__ for name, value in vars(private).items() if inspect.ismodule(value)}
    attributes = (node for node in ast.walk(TREE) if isinstance(node, ast.Attribute))
    names = {f"{modules[node.value.id]}.{node.attr}" for node in attributes if ast.unparse(node.value) in modules}
    names |= {value for value in vars(private).values() if isinstance(value, str) and value.startswith("peft.")}
    assert {"transformers.core_model_loading.PrefixChange", "peft.utils.other.ModulesToSaveWrapper"} <= names
    for name in names:
        resolved(name)


@pytest.mark.parametrize("name", CALLS)
def test_a_function_takes_the_same_arguments(name):
    positional, named = (names.split() for names in CALLS[name])
    parameters = list(inspect.signature(resolved(name)).parameters)
    fits = parameters[: len(positional)] == positional and set(named) <= set(parameters)
    assert fits, f"{name} now takes {parameters} {ADVICE}"


def test_the_attributes_exist():
    """One that is only set would otherwise stop having any effect, and nothing would fail."""
    source = "".join(inspect.getsource(importlib.import_module(name)) for name in DEFINING_MODULES)
    texts = {node.value for node in ast.walk(TREE) if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    names = foreign_attributes(TREE) | {text for text in texts if re.fullmatch(r"_[a-z_]+|all_tied\w+", text)}
    assert {"_weight_conversions", "_is_hf_initialized", "all_tied_weights_keys"} <= names
    gone = sorted(name for name in names if not re.search(rf"\b{name}\b", source))
    assert not gone, f"These names are gone {ADVICE}"


def test_the_methods_of_trainer_that_are_overridden_exist():
    for name, method in vars(private.TrainerHooks).items():
        if inspect.isfunction(method):
            assert hasattr(transformers.Trainer, name), f"Trainer.{name} is gone {ADVICE}"
            ours, theirs = (
                list(inspect.signature(one).parameters) for one in (method, getattr(transformers.Trainer, name))
            )
            fits = "args" in ours or ours == theirs or ("kwargs" in ours and set(ours) <= {*theirs, "kwargs"})
            assert fits, f"Trainer.{name} now takes {theirs} {ADVICE}"


def test_no_other_file_uses_a_private_name():
    for path in set(PACKAGE.glob("*.py")) - {PACKAGE / "private.py"}:
        assert not foreign_attributes(ast.parse(path.read_text())), path.name
        assert not re.search("core_model_loading|conversion_mapping", path.read_text()), path.name
