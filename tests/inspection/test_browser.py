import pytest
import torch

import treeckpt
from tests.inspection.browser import CHROMIUM, Browser
from tests.inspection.conftest import every_view, html_of
from treeckpt.inspection import html

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")

# A table scrolls inside its view. Anything else must lie within the view, and its text within itself.
OVERFLOWING = """[...document.querySelectorAll('.treeckpt, .treeckpt :is(div, span, summary, svg)')].filter(element =>
    !element.closest('.tc-scroll') && (element.scrollWidth > element.clientWidth + 1 ||
    element.getBoundingClientRect().right > element.closest('.treeckpt').getBoundingClientRect().right)
).map(element => element.outerHTML.slice(0, 80))"""

# The contrast of WCAG 2 between the page and each piece of text, as a canvas blends them.
LOWEST_CONTRAST = """(background => {
    const canvas = document.createElement('canvas').getContext('2d');
    const luminance = (colour, opacity) => {
        for ([canvas.fillStyle, canvas.globalAlpha] of [[background, 1], [colour, opacity]])
            canvas.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(v => ((v / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    return Math.min(...[...document.querySelectorAll('.treeckpt :is(div, span, b, .tc-tick)')].map(element => {
        const style = getComputedStyle(element);
        const ratio = luminance(style.color, style.opacity) / luminance(background, 1);
        return Math.max(ratio, 1 / ratio);
    }));
})"""

# Each line of a text has a rectangle, so a word that is cut in two has two.
CUT_WORDS = """(() => {
    const cut = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = new Range();
    while (walker.nextNode())
        for (const word of walker.currentNode.data.matchAll(/(?<![a-z])[a-z]{2,20}(?![a-z])/g)) {
            range.setStart(walker.currentNode, word.index);
            range.setEnd(walker.currentNode, word.index + word[0].length);
            if (range.getClientRects().length > 1) cut.push(word[0]);
        }
    return cut;
})()"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture(scope="module")
def page(tmp_path_factory, trained, quarters, awkward, awkward_run):
    file = tmp_path_factory.mktemp("page") / "views.html"
    views = [html_of(view) for path in (trained, quarters, awkward) for view in every_view(path).values()]
    views += [html_of(awkward_run), html_of(awkward_run.stats())]
    long = "language_model.encoder.embeddings.position_embeddings.parametrizations.weight.original"
    trees = [{long: torch.ones(2), "lm_head.word_embeddings": torch.full((2,), value)} for value in (1.0, 2.0)]
    views += [html_of(treeckpt.show(trees[0])), html_of(treeckpt.diff(trees[0], {"a": trees[1]}))]
    file.write_text(html.page("views", views), "utf-8")
    return file


def test_a_click_opens_and_closes_a_branch(browser, page):
    browser.open(page)
    branch = "[...document.querySelectorAll('summary')].find(row => row.innerText.startsWith('param_groups'))"
    shown = "document.querySelector('.treeckpt').innerText.includes('weight_decay')"
    states = [browser.evaluate(shown)]
    for _ in range(2):
        browser.click(branch)
        states.append(browser.evaluate(shown))
    assert states == [False, True, False]


@pytest.mark.parametrize("width", [400, 1200])
def test_nothing_overflows_with_every_branch_open(browser, page, width):
    browser.open(page, width=width)
    browser.evaluate("document.querySelectorAll('details').forEach(branch => branch.open = true)")
    assert browser.evaluate(OVERFLOWING) == []
    assert browser.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize("width", [400, 700, 1200])
def test_no_name_wraps_in_the_middle_of_a_word(browser, page, width):
    browser.open(page, width=width)
    browser.evaluate("document.querySelectorAll('details').forEach(branch => branch.open = true)")
    assert browser.evaluate(CUT_WORDS) == []


@pytest.mark.parametrize(("theme", "background"), [("light", "#ffffff"), ("dark", "#121212")])
def test_text_is_legible_in_both_themes(browser, page, theme, background):
    browser.open(page, theme)
    assert browser.evaluate(f"{LOWEST_CONTRAST}('{background}')") >= 4.5


def test_nothing_runs_and_nothing_is_fetched(browser, page):
    browser.open(page)
    assert browser.requests() == [page.as_uri()]
    assert browser.evaluate("[document.title, document.scripts.length, document.images.length]") == ["views", 0, 0]
