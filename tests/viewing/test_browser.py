"""The page in a real browser. Every test fails on a script's error, and on any request."""

# ruff: noqa: RUF001  (the page writes real signs for times and minus)

import shutil
from pathlib import Path

import numpy as np
import pytest
from viewing.specimens import (
    HOSTILE,
    Builder,
    bert,
    hostile,
    looping,
    resnet50,
    transformer,
    two_rates,
)

import samediff
from samediff.viewing.page import page

pytestmark = pytest.mark.slow

WINDOW = {"width": 1280, "height": 800}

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
    tab, faults, requests = browser.new_page(viewport=WINDOW), [], []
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


def panel(tab):
    return " ".join(tab.inner_text("#panel").split())


def is_in_view(element):
    place = element.bounding_box()
    return 0 <= place["y"] <= WINDOW["height"] - place["height"] and 0 <= place["x"] <= 900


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
    find(tab, "t27")
    assert "kernel [3, 3] strides [2, 2]" in panel(tab)
    assert "weight float32[4, 4, 3, 3]" in panel(tab)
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


def test_a_transformer_opens_whole_and_legible_and_what_is_unfolded_stays_in_view(opened):
    tab = opened(page(samediff.load(bert()), "BERT"))
    assert all(map(is_in_view, tab.locator(".face").all())) and tab.evaluate("view.zoom") >= 0.85
    click(tab, "+ Block A × 6")
    assert is_in_view(tab.locator(".frame"))
    click(tab, "+ Block A")
    click(tab, "+ Block A")
    first, second = (title for title in titles(tab) if title.startswith("− Block A ·"))
    assert "1 of 6" in first and "2 of 6" in second
    assert is_in_view(tab.locator(".face.selected"))


@pytest.mark.parametrize("through", [None, "Identity"])
def test_a_node_counts_the_weights_that_it_shares_and_names_types(through, opened):
    b = Builder()
    bias = b.weight((5,))
    x = b.add("Conv", "x", (5, 2, 3), bias)
    y = b.add("Cast", b.add("Conv", x, (5, 5, 1), b.add(through, bias) if through else bias), to=10)
    tab = opened(page(samediff.load(b.model({"x": [1, 2, 9]}, [y])), "shared"))
    assert through or "Parameters 60" in panel(tab)
    assert "Parameters\n35" in find(tab, "op:Conv")
    tab.press("#search", "Enter")
    assert "Parameters 30" in panel(tab)
    assert "to\nfloat16" in find(tab, "Cast")


def test_a_conditional_says_which_branch_ran_on_what(opened, command):
    np.save("rate.npy", np.int64(16000))
    command("view", two_rates(), "--input", "rate=rate.npy")
    tab = opened(Path("model.html").read_text(encoding="utf-8"))
    assert "int64[] fed 16000" in panel(tab) and "made-up 'x'" in panel(tab)
    assert {"− then · ran", "− else · did not run"} <= set(titles(tab))
    assert "did not run" in find(tab, "coarse") and "timed as" not in panel(tab)
    assert "fine_y" in find(tab, "fine") and "timed as [1, 4]" in panel(tab)
    # Each branch's result has a wire to its border, from there to the node's, and on to the output.
    tab.locator(".face.end", has_text="speech").last.click()
    assert tab.locator(".wire.lit").count() == 2 + 2 + 1


def test_search_finds_shapes_and_captions(opened):
    tab = opened(page(samediff.load(resnet50(width=2)), "ResNet"))
    assert "float32[1, 2, 56, 56]" in find(tab, "1x2x56x56")
    find(tab, "block b x 5")
    assert "Block B × 5" in tab.text_content(".face.selected")


def test_an_ops_row_lists_just_its_nodes(opened):
    b = Builder()
    x = b.add("ConvTranspose", b.add("Conv", "x", (1, 1, 1)), (1, 1, 1))
    tab = opened(page(samediff.load(b.model({"x": [1, 1, 4]}, [x])), "two"))
    tab.get_by_text("Conv × 1").click()
    assert "1 FOUND" in panel(tab)


def test_a_long_list_can_be_shown_whole_and_enter_goes_on_from_the_last_match(opened):
    tab = opened(page(samediff.load(transformer(15)), "deep"))
    tab.fill("#search", "op:MatMul")
    tab.get_by_text("Show more").click()
    assert tab.locator("#panel button").count() == 15 * 7
    tab.locator("#panel button").nth(40).click()
    tab.locator(".face", has_text="Softmax").first.dispatch_event("click")
    tab.press("#search", "Enter")
    assert "match 42" in panel(tab)
    tab.press("#search", "Shift+Enter")
    assert "match 41" in panel(tab)


def test_keys_work_at_once_and_back_undoes_a_step(opened):
    tab = opened(page(samediff.load(resnet50(width=2)), "ResNet"))
    tab.keyboard.press("ArrowDown")
    assert tab.evaluate("canvas.scrollTop") > 0
    folded = titles(tab)
    find(tab, "t27")
    tab.keyboard.press("Escape")
    assert tab.evaluate("document.activeElement.id") != "search"
    tab.go_back()
    assert "t27" in tab.text_content(".face.selected") and tab.input_value("#search") == "t27"
    tab.go_back()
    assert titles(tab) == folded


def test_a_time_bar_is_a_share_of_the_whole_run(opened, command):
    command("view", bert())
    tab = opened(Path("model.html").read_text(encoding="utf-8"))
    click(tab, "+ Preparation")
    bars = tab.evaluate("""[...document.querySelectorAll(".bar")].map(({ parentNode, width }) => [
        width.baseVal.value / (parentNode.box.layout.width - 23),
        parentNode.box.total.seconds / diagram.seconds])""")
    assert len(bars) > 2 and all(drawn == pytest.approx(part, abs=1e-4) for drawn, part in bars)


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
