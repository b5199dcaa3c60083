"""The page in a real browser. Every test fails on a script's error, and on any request."""

# ruff: noqa: RUF001  (the page writes real signs for times and minus)

import shutil
from pathlib import Path

import pytest
from viewing.specimens import HOSTILE, hostile, looping, resnet50, transformer

import samediff
from samediff.viewing.page import page

pytestmark = pytest.mark.slow

# The pairs of closed boxes that overlap, and the boxes that stick out of the drawing.
MISPLACED = """() => {
  const faces = [...document.querySelectorAll(".face:not(.open)")];
  const places = faces.map((face) => face.getBoundingClientRect());
  const all = document.getElementById("drawing").getBoundingClientRect();
  const meet = (a, b) =>
    a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const isWrong = (a, i) => !meet(a, all) || places.slice(0, i).some((b) => meet(a, b));
  return places.filter(isWrong).length;
}"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture
def opened(browser, tmp_path):
    tab, faults, requests = browser.new_page(), [], []
    tab.set_default_timeout(120_000)
    tab.on("pageerror", faults.append)
    tab.on("console", lambda message: faults.append(message.text))
    tab.on("request", lambda request: requests.append(request.url))

    def open_page(text):
        (tmp_path / "page.html").write_text(text, encoding="utf-8")
        tab.goto((tmp_path / "page.html").as_uri())
        return tab

    yield open_page
    tab.close()
    assert not faults and requests == [(tmp_path / "page.html").as_uri()]


def titles(tab):
    return tab.locator("text.op").all_text_contents()


def click(tab, title):
    tab.locator(".face", has=tab.get_by_text(title, exact=True)).first.click()


def find(tab, query):
    tab.fill("#search", query)
    tab.press("#search", "Enter")
    return tab.inner_text("#panel")


def test_blocks_unfold_and_fold_again(opened):
    tab = opened(page(samediff.load(resnet50(width=2)), "ResNet"))
    folded = titles(tab)
    click(tab, "+ Block B × 5")
    assert titles(tab).count("+ Block B") == 5
    click(tab, "+ Block B")
    assert titles(tab).count("Conv") == 1 + 3 and not tab.evaluate(MISPLACED)
    assert "1×32×14×14" in tab.locator("text.shape").all_text_contents()
    click(tab, "− Block B × 5")
    assert titles(tab) == folded


def test_search_opens_the_way_to_a_node_and_shows_its_properties(opened):
    tab = opened(page(samediff.load(resnet50(width=2)), "ResNet"))
    panel = " ".join(find(tab, "t27").split())
    assert "strides [2, 2]" in panel and "weight float32[4, 4, 3, 3]" in panel
    place = tab.locator(".face.selected").bounding_box()
    assert "t27" in tab.text_content(".face.selected") and 0 < place["y"] < 700
    assert "Nothing matches" in find(tab, "no such thing")


def test_times_and_nodes_that_are_not_drawn(opened, command):
    command("view", transformer(2))
    tab = opened(Path("model.html").read_text(encoding="utf-8"))
    assert "timed as [1, 64, 8]" in tab.inner_text("#panel")
    assert "s" in tab.text_content(".face.fold text.time")
    assert "not drawn" in find(tab, "Shape")
    assert "Reshape" in tab.text_content(".face.selected")
    assert "shares a kernel" in find(tab, "Relu")


def test_loops_and_conditionals_show_their_bodies(opened):
    tab = opened(page(looping(), "loop"))
    assert {"− while", "− if", "− then", "− else", "matmul", "abs"} <= set(titles(tab))
    assert "w\nweight float32[4, 4]" in find(tab, "matmul") and not tab.evaluate(MISPLACED)


def test_thousands_of_nodes_draw_few_boxes(opened):
    tab = opened(page(samediff.load(transformer(250)), "deep"))
    assert "+ Block A × 250" in titles(tab)
    find(tab, "t3500")
    assert "t3500" in tab.text_content(".face.selected")
    assert len(titles(tab)) < 200 and not tab.evaluate(MISPLACED)


@pytest.mark.parametrize("in_notebook", [False, True])
def test_names_stay_text(in_notebook, opened):
    graph = samediff.load(hostile())
    tab = opened(
        f"<meta charset=utf-8>{graph._repr_html_()}" if in_notebook else page(graph, HOSTILE[3])
    )
    frame = tab.frames[-1]
    for name in HOSTILE:
        spelled = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)
        assert spelled in find(frame, spelled)
        assert frame.text_content(".face.selected title").endswith(spelled)
    assert frame.locator("img, b").count() == 0 and frame.locator("script").count() == 2
    assert frame.evaluate("window.broken") is None
    assert in_notebook or tab.title() == HOSTILE[3]


def test_an_empty_graph(opened):
    assert "Nodes\n0" in opened(page(samediff.SameDiff(), "empty")).inner_text("#panel")
