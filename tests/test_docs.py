"""The manual's examples run, and its links lead somewhere."""

import ast
import os
import re
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

import treeckpt
from tests.docs import PAGES, ROOT, RUN_ELSEWHERE, anchors, blocks, examples, run_page, spans, tokens
from tests.helpers import assert_same
from tests.launch import launch

MIGRATING = "docs/migrating.md"
RANKS = {"docs/distributed.md": 2, "docs/node-local.md": 2}


@pytest.mark.parametrize("page", [p for p in PAGES if p not in (*RUN_ELSEWHERE, MIGRATING) and any(examples(p))])
def test_the_examples_of_a_page_run(tmp_path, page):
    launch(RANKS.get(page, 0), run_page, page, tmp_path)


def test_the_first_example_of_the_readme_runs_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks("README.md")[0].run(names := {})
    assert_same(treeckpt.open("runs/a/100")["model.weight"].read(), names["model"].weight.detach())


@pytest.mark.parametrize(("page", "runner"), RUN_ELSEWHERE.items())
def test_a_page_that_runs_elsewhere_has_code_and_a_runner(page, runner):
    """That the code really runs is checked at the end of each run that includes the runner: see conftest.py."""
    assert blocks(page) and (ROOT / runner).is_file()


SKIP_EVERYTHING = """
import pytest

def pytest_runtest_setup():
    pytest.skip()
"""


def test_a_run_fails_if_the_runner_of_a_page_is_skipped(tmp_path):
    (tmp_path / "skip_everything.py").write_text(SKIP_EVERYTHING)
    page = "docs/long-runs.md"
    command = [sys.executable, "-m", "pytest", "-p", "skip_everything", "-p", "no:cacheprovider", RUN_ELSEWHERE[page]]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == pytest.ExitCode.TESTS_FAILED and " skipped" in result.stdout, result
    assert re.findall(r"(\S+) did not run", result.stdout) == [f"{page}:{block.line}" for block in blocks(page)]


def calls_something(text):
    try:
        return any(isinstance(node, ast.Call | ast.Import | ast.ImportFrom) for node in ast.walk(ast.parse(text)))
    except SyntaxError:
        return ">>>" in text


@pytest.mark.parametrize("page", PAGES)
def test_python_is_only_in_the_blocks_that_the_tests_find(page):
    for block in tokens(page):
        if block.type in ("fence", "code_block") and (block.markup, block.info, block.level) != ("```", "python", 0):
            is_python = block.info.lower().startswith("py") or calls_something(block.content)
            assert not is_python, f"Nothing runs {page}:{block.map[0] + 1}. Make it an unindented ```python block."


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in spans(page, "link_open", "image"):
        address = link.attrs.get("href") or link.attrs["src"]
        if not address.startswith("https://"):
            name, _, anchor = address.partition("#")
            target = (ROOT / page).parent / name if name else ROOT / page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page} links to {address}"


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {link.attrs["href"] for link in spans("README.md", "link_open")} == {"README.md"}


def test_the_architecture_names_every_layer_and_only_files_that_exist():
    words = [span.content for span in spans("docs/architecture.md", "code_inline")]
    named = {word for word in words if re.fullmatch(r"[\w./]+(/|\.py|\.txt)", word)}
    assert not [name for name in named if not ((ROOT / name).exists() or (ROOT / "treeckpt" / name).exists())]
    assert {f"{module.parent.name}/" for module in ROOT.glob("treeckpt/*/__init__.py")} <= named


def trained(wrap, steps):
    torch.manual_seed(steps)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 2)))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        model(torch.randn(3, 4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def local_values(state):
    slots = state["optimizer"].state
    values = [{"weight": parameter, **slots[parameter]} for parameter in state["model"].parameters()]
    return [
        {name: (v.to_local() if isinstance(v, DTensor) else v).detach().clone() for name, v in sorted(each.items())}
        for each in values
    ]


def migrate(folder):
    os.chdir(folder)
    fsdp1 = partial(FSDP, device_id=torch.device("cpu"))
    wrappers = {
        "torch.save": torch.nn.parallel.DistributedDataParallel,
        "torch.distributed.checkpoint": partial(fully_shard, mesh=init_device_mesh("cpu", (2,))),
    }
    names, seen = {"torch": torch, "dist": dist, "treeckpt": treeckpt, "rank": dist.get_rank()}, set()
    for heading, code in examples(MIGRATING):
        wrap = wrappers.get(heading, fsdp1)
        # A section's first block writes the old files. A later one that names them starts from an untrained model.
        reads_old = heading in seen and any(str(constant).startswith("old") for constant in code.co_consts)
        state = trained(wrap, 0 if reads_old else 2)
        exec(code, names := names | state)
        assert_same(local_values(state), local_values(trained(wrap, 2)), heading)
        seen.add(heading)


def test_the_old_code_writes_files_that_the_new_code_resumes_from(tmp_path):
    launch(2, migrate, tmp_path)
    reference, *others = (treeckpt.open(path) for path in (tmp_path / "run").iterdir())
    assert others and not any(treeckpt.diff(reference["model"], other["model"]) for other in others)


def test_the_demo_shows_a_match():
    output = subprocess.check_output([sys.executable, "-m", "treeckpt", "demo"], text=True)
    assert "resumed on 3 FSDP2 ranks" in output and "The 15 losses match" in output
