"""The public names and signatures are those in tests/api.txt, and docs/api.md lists just those.

After a deliberate change, `python -m tests.test_api` writes the file again.
"""

import ast
import dataclasses
import inspect
import json
import re

import pytest
import typer

import treeckpt
from tests.docs import ROOT, tokens
from treeckpt import cli, transforms
from treeckpt.inspection.diff import Change
from treeckpt.integrations import huggingface, lightning
from treeckpt.tree.leaf import LazyArray
from treeckpt.tree.stats import Stats, TreeStats

PIN = ROOT / "tests/api.txt"
EXPORTED = {
    prefix + name: getattr(module, name)
    for prefix, module in (("", treeckpt), ("transforms.", transforms), ("", lightning), ("huggingface.", huggingface))
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
# Only treeckpt makes these, so their members are public and their constructors are not.
RESULTS = {
    **{name: EXPORTED[name] for name in ("Checkpoint", "Diff", "Plan", "Report")},
    **{"change": Change, "leaf": LazyArray, "stats": Stats, "tree_stats": TreeStats},
}
# These have no underscore, because other modules of the package use them.
PRIVATE = {"Sharded.like"} | {
    f"huggingface.{trainer}.{name}"  # These are Trainer's own.
    for trainer in ("TreeTrainer", "TreeTrainerMixin")
    for name in ("create_accelerator_and_postprocess", "is_distributed_loading_by_transformers")
}
# All the rest of an array is the package's own protocol.
ARRAY_MEMBERS = {
    "leaf": {"shape", "dtype", "ndim", "nbytes", "zarr_path", "read", "stats", "__array__", "__getitem__", "__len__"}
    | {"to", "T", "__add__", "__sub__", "__mul__", "__truediv__", "__neg__", "__torch_function__"},
    "ArraySpec": {"shape", "dtype", "device", "sharding", "__eq__"},
}
PROTOCOLS = {"__bool__", "__contains__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}


class Verbatim(str):
    __repr__ = str.__str__


def default_of(owner, parameter):
    value = parameter.default
    if dataclasses.is_dataclass(owner) and callable(
        factory := owner.__dataclass_fields__[parameter.name].default_factory
    ):
        return factory()
    if inspect.isroutine(value):
        return Verbatim(f"{value.__module__}.{value.__name__}")
    return Verbatim(json.dumps(value)) if isinstance(value, str) else value


def signature(function):
    """The names, kinds and defaults of the parameters, as Python source."""
    parameters = [
        parameter.replace(annotation=parameter.empty, default=default_of(function, parameter))
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


def is_ours(cls):
    return cls.__module__.startswith("treeckpt.")


def names_in(cls):
    """What a class defines, declares or sets on its instances, with what its private bases do."""
    for base in filter(is_ours, cls.__mro__):
        if base is not cls and base.__name__ in EXPORTED:
            break  # It has lines of its own.
        yield from (*vars(base), *inspect.get_annotations(base))
        for node in ast.walk(ast.parse(inspect.getsource(base))):
            if (
                isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node.value) == "self"
            ):
                yield node.attr


def members(name, cls):
    for member in set(names_in(cls)):
        is_public = member in PROTOCOLS or not (member.startswith("_") or f"{name}.{member}" in PRIVATE)
        if member in ARRAY_MEMBERS[name] if name in ARRAY_MEMBERS else is_public:
            value = getattr(cls, member, None)
            is_method = inspect.isfunction(value) or inspect.ismethod(value)
            yield f"{name}.{member}{signature(value) if is_method and not member.startswith('_') else ''}"


def heading(name, cls):
    has_constructor = name not in RESULTS and is_ours(next(c for c in cls.__mro__ if "__init__" in vars(c)))
    bases = [base.__name__ for base in cls.__bases__ if base.__name__ in EXPORTED or not is_ours(base)]
    text = name + (signature(cls) if has_constructor else "")
    return text if bases in ([], ["object"]) else f"{text}  # {', '.join(bases)}"


def usage(parameter):
    if parameter.param_type_name == "argument":
        text = parameter.name.upper()
    else:
        text = "/".join(parameter.opts) + ("" if parameter.is_flag else " X")
    text += "" if parameter.default in (None, False) else f"={parameter.default}"
    return (text if parameter.required else f"[{text}]") + ("..." if parameter.multiple or parameter.nargs < 0 else "")


def surface():
    """One line for each public thing. A class's bases follow it as a comment."""
    lines = [name + signature(value) for name, value in EXPORTED.items() if not inspect.isclass(value)]
    lines += [heading(name, value) for name, value in EXPORTED.items() if inspect.isclass(value)]
    for name, value in (EXPORTED | RESULTS).items():
        lines += members(name, value) if inspect.isclass(value) else []
    for name, command in typer.main.get_command(cli.app).commands.items():
        lines.append(" ".join(["treeckpt", name, *map(usage, command.params)]))
    return sorted(lines)


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert set(surface()) == set(PIN.read_text().splitlines())


def test_the_api_page_lists_what_is_public_and_nothing_else():
    # The page tells of operators, and of the hooks that Lightning and Trainer call, in words.
    in_words = re.compile(rf"\w+\.__|({'|'.join(lightning.__all__)}|huggingface\.\w+)\.")
    public = {line.partition("  #")[0] for line in surface() if not in_words.match(line)}
    page = tokens("docs/api.md")
    first_cells = [page[at + 2] for at, token in enumerate(page) if token.type == "tr_open"]
    listed = {span.content for cell in first_cells for span in cell.children if span.type == "code_inline"}
    assert listed == public


@pytest.mark.parametrize("name", EXPORTED)
def test_a_public_name_has_a_docstring_with_an_example(name):
    assert ">>> " in (EXPORTED[name].__doc__ or "")


if __name__ == "__main__":
    PIN.write_text("\n".join(surface()) + "\n")
