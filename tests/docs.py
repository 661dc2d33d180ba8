"""Reads the pages of the manual, and runs their examples."""

import contextlib
import dataclasses
import itertools
import os
import pathlib
import re
import sys
import types

from markdown_it import MarkdownIt

ROOT = pathlib.Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
# These pages need files, servers or objects that another test sets up. Every other page runs as it stands.
RUN_ELSEWHERE = {
    "README.md": "tests/integrations/test_readme.py",
    "docs/deepspeed.md": "tests/integrations/test_deepspeed.py",
    "docs/export.md": "tests/formats/test_export.py",
    "docs/format.md": "tests/store/test_docs.py",
    "docs/formats.md": "tests/formats/test_formats_doc.py",
    "docs/huggingface.md": "tests/integrations/test_huggingface_ranks.py",
    "docs/inspection.md": "tests/inspection/test_examples.py",
    "docs/lightning.md": "tests/integrations/test_lightning.py",
    "docs/long-runs.md": "tests/long_runs/test_docs.py",
    "docs/remote.md": "tests/integrations/test_remote_sources.py",
    "docs/storage.md": "tests/store/test_docs.py",
    "docs/trainer.md": "tests/integrations/test_trainer.py",
    "docs/transforms.md": "tests/transforms/test_docs.py",
}
RECEIPTS = "TREECKPT_TEST_RECEIPTS"
"""The environment variable that names a folder, in which any process of a test run notes the blocks that it ran."""


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())


def spans(page, *kinds):
    """The inline tokens of these kinds, such as links."""
    return [span for token in tokens(page) for span in token.children or () if span.type in kinds]


def anchors(page):
    """What GitHub makes of each heading."""
    titles = (title.content for token, title in itertools.pairwise(tokens(page)) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@dataclasses.dataclass(frozen=True)
class Block:
    """A Python block of a page. `line` is that of its opening fence."""

    page: str
    line: int
    heading: str
    text: str

    def compiled(self):
        """Its tracebacks give the page's line numbers."""
        return compile("\n" * self.line + self.text, ROOT / self.page, "exec")

    def run(self, names):
        exec(self.compiled(), names)
        if RECEIPTS in os.environ:
            self.receipt().touch()

    def receipt(self):
        """The file that exists once the block has run to its end."""
        return pathlib.Path(os.environ[RECEIPTS], f"{pathlib.Path(self.page).name}-{self.line}")


def blocks(page):
    found, heading = [], None
    for before, token in itertools.pairwise(tokens(page)):
        if before.type == "heading_open":
            heading = token.content
        if token.type == "fence" and token.info == "python":
            found.append(Block(page, token.map[0] + 1, heading, token.content))
    return found


def examples(page):
    """The code of each Python block, with the heading above it."""
    return [(block.heading, block.compiled()) for block in blocks(page)]


def run_page(page, folder, **names):
    """Run a page's Python blocks in order, as one module that starts with `names`, in `folder`."""
    assert blocks(page), page
    module = sys.modules["manual"] = types.ModuleType("manual")
    vars(module).update(names)
    with contextlib.chdir(folder):
        for block in blocks(page):
            block.run(vars(module))
