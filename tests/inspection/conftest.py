import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import torch
from IPython.core.formatters import DisplayFormatter
from torch import nn

import treeckpt
from tests.helpers import counting
from tests.launch import launch
from treeckpt import cli

MARKUP = ["<script>document.title='ran'</script>", '"><img src=x onerror=f()>', "[bold red]x[/]", "$a$ &amp;"]
ESCAPES = ["\x1b[31mred", "\x1b]0;title\x07", "a\rb\nc", "\u202eright", "\x9b2J", "\ud800"]


def layers(count=4):
    torch.manual_seed(0)
    model = nn.Module()
    model.embed = nn.Embedding(50, 8)
    model.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(count))
    model.head = nn.Linear(8, 50, bias=False)
    model.head.weight = model.embed.weight
    return model


def training_state():
    model = layers()
    optimizer = torch.optim.AdamW(model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "step": 7}


def _save_quarters(path):
    rank = torch.distributed.get_rank()
    whole, (row, column) = counting(8, 6), divmod(rank, 2)
    norm = nn.BatchNorm1d(2)
    norm.running_mean.fill_(torch.nan if rank == 3 else rank)
    quarter = treeckpt.Sharded(whole[4 * row : 4 * row + 4, 3 * column : 3 * column + 3], (8, 6), (4 * row, 3 * column))
    treeckpt.save({"w": quarter, "norm": norm, "seen": treeckpt.PerRank(10 * rank)}, path)


@pytest.fixture(scope="session")
def quarters(tmp_path_factory):
    """Four ranks, each with a quarter of `w`, a buffer of its own (NaN on the last) and a per-rank count."""
    path = tmp_path_factory.mktemp("quarters")
    launch(4, _save_quarters, path)
    return path


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    path = tmp_path_factory.mktemp("trained")
    treeckpt.save(training_state(), path, metadata={"loss": 0.25})
    return path


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    """Markup, terminal escapes and very long text, in the path, the keys, the strings and the metadata."""
    path = tmp_path_factory.mktemp("awkward") / "<img src=x> [bold] \x1b[31m"
    texts = [*MARKUP, *ESCAPES, "long" * 500]
    tree = {text: {"text": text, text: torch.tensor([1.0, torch.nan])} for text in texts}
    treeckpt.save(tree | {".".join("deep" * 20): 1}, path, metadata={text: text for text in texts})
    return path


def _weights_at(step):
    """Three layers of 4 equal numbers, so that the norm of layer `n` is `2 * (n + 1) * step`."""
    return {"layers": [{"w": torch.full((4,), (n + 1.0) * step)} for n in range(3)]}


@pytest.fixture
def broken_run(tmp_path):
    """The manager of steps 10 to 50. Layer 1 has Inf from step 30 on, and layer 0 has NaN from step 40 on."""
    manager = treeckpt.CheckpointManager(tmp_path / "run")
    for step, loss in ((10, 3.0), (20, 1.5), (30, 2.0), (40, torch.nan), (50, torch.nan)):
        tree = _weights_at(step)
        if step >= 30:
            tree["layers"][1]["w"][0] = torch.inf
        if step >= 40:
            tree["layers"][0]["w"][2] = torch.nan
        manager.save(step, tree, metrics={"loss": loss})
    manager.close()
    return manager


@pytest.fixture(scope="session")
def awkward_run(tmp_path_factory):
    """A manager with the awkward texts in its path, its keys and the names of its metrics."""
    texts = [*MARKUP, *ESCAPES, "long" * 500]
    with treeckpt.CheckpointManager(tmp_path_factory.mktemp("awkward") / "<img src=x> \x1b[31m") as manager:
        for step, value in enumerate((1.0, 2.0, torch.nan, 1.0)):
            tree = {text: [torch.tensor([value]), torch.ones(1)] for text in texts}
            manager.save(step, tree, metrics=dict.fromkeys([*MARKUP, *ESCAPES[:3], texts[-1]], value))
    with open(f"{manager.directory}/3/treeckpt.json", "w") as file:
        file.write(MARKUP[0])
    return manager


@pytest.fixture
def command(monkeypatch, capsys):
    """Run the command in this process, for its status, output and errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["treeckpt", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return subprocess.CompletedProcess(arguments, ended.value.code or 0, *capsys.readouterr())

    return run


def html_of(thing):
    """What a notebook would show."""
    return DisplayFormatter().format(thing, include=["text/html"])[0]["text/html"]


OUR_TAGS = {"div", "span", "b", "wbr", "style", "details", "summary", "svg", "g", "rect", "path", "text", "title"}


class Parsed(HTMLParser):
    """The tags of a view, and its texts as a reader would copy them."""

    def __init__(self, view):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed((view if type(view) is str else html_of(view)).replace("<wbr>", ""))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.lasttag != "style":
            self.texts.append(data.strip())


def rows(view):
    """The rows of a tree's text, without their lines and padding."""
    return [" ".join(line.partition("─ ")[2].split()) for line in repr(view).splitlines() if "─ " in line]


def facts(view):
    """The names and values above the rows of a tree's text."""
    return dict(re.findall(r"^  (\w[\w ]*?)  +(.*)$", repr(view), re.MULTILINE))


def assert_is_text(view, name, has_all_texts=True):
    """Nothing in a view of the awkward texts is markup or an escape, and the texts can still be read."""
    parsed = Parsed(view)
    assert {tag for tag, _ in parsed.tags} <= OUR_TAGS, name
    assert not [key for _, attributes in parsed.tags for key in attributes if key.startswith(("on", "src", "href"))]
    assert html_of(view).isprintable(), name
    assert all(line.isprintable() for line in repr(view).split("\n")), name
    if has_all_texts:
        for text in (repr(view), " ".join(parsed.texts)):
            assert all(markup in text for markup in MARKUP[1:]), name
            assert all(ascii(escape)[1:-1] in text for escape in ESCAPES), name


def every_view(path):
    """One of each thing that has a view, from the checkpoint at `path`."""
    checkpoint = treeckpt.open(path)
    leaves = dict(checkpoint)
    array = next(leaf for leaf in leaves.values() if hasattr(leaf, "stats"))
    other = {key: leaf.read() + 1 if hasattr(leaf, "read") else [key] for key, leaf in list(leaves.items())[1:]}
    return {
        "checkpoint": checkpoint,
        "tree": treeckpt.show(other),
        "leaf": array,
        "stats": array.stats(),
        "tree stats": checkpoint.stats(),
        "diff": treeckpt.diff(checkpoint, other),
        "plan": treeckpt.plan({f"{key}!": 0 for key in leaves}, checkpoint),
        "report": treeckpt.Report(checkpoint.path, tuple(f"{key} is damaged." for key in leaves)),
    }
