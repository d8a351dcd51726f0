"""The viewer's jobs, done in Chromium."""

import io
import re
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from openslide import OpenSlide
from PIL import Image
from playwright.sync_api import expect

from featstore import create_store, open_store
from featstore.exchange import import_features
from featstore.slides.discovery import SlideSource
from featstore.store import Outline
from featstore_cli.workflows.viewer import view
from tests.browser import driven
from tests.explore.lab import ODD, centers, commit, is_marked
from tests.stores import TUMOR

expect.set_options(timeout=60_000)
LOADED = """() => document.querySelector('#map .leaflet-tile')
    && !document.querySelector('.leaflet-tile:not(.leaflet-tile-loaded), .leaflet-zoom-anim')"""


@pytest.fixture(scope="module")
def browser():
    with driven() as opened:
        yield opened


@contextmanager
def visit(browser, store, fragment="", **options):
    """Fails on any error or dialog in the page, and on any request to another place."""
    with view(store, **options) as viewer, browser.new_page() as page:
        faults, home = [], viewer.url.partition("?")[0]
        page.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("request", lambda sent: sent.url.startswith(home) or faults.append(sent.url))
        page.goto(viewer.url + fragment)
        yield page
        assert not faults


def screen(page):
    """The map's pixels, once all tiles are there."""
    page.wait_for_function(LOADED)
    return np.asarray(Image.open(io.BytesIO(page.locator("#map").screenshot())).convert("RGB"))


def mark(page):
    """The x, y and width of the green square on the map."""
    marked = is_marked(screen(page))
    y, x = np.nonzero(marked)
    return np.median(x), np.median(y), marked[int(np.median(y))].sum()


def listed(page):
    return page.locator(".slide .clipped:not(.quiet)")


def test_from_a_score_to_the_tissue_and_on_to_similar_tissue(browser, lab, model, tmp_path):
    store = shutil.copytree(lab / "lab.zarr", tmp_path / "s.zarr")
    open_store(store).set_outlines(ODD, [Outline(name=ODD, geometry=TUMOR.geometry)])
    with visit(browser, store, model=model, slides=lab / "scans") as page:
        expect(page.locator(".slide b").last).to_have_text(re.compile(r"\d"))
        page.select_option("#label", "=<b>sick</b>")
        page.select_option("#site", "=A")
        expect(listed(page)).to_have_text([ODD, "s03", "s05"])
        page.select_option("#site", "")
        page.select_option("#label", "")
        page.select_option("#order", "high")
        scores = [float(text) for text in page.locator(".slide b").all_inner_texts()]
        assert scores == sorted(scores, reverse=True) and len(scores) == 12
        page.fill("#least", str((scores[5] + scores[6]) / 2))
        expect(page.locator("#count")).to_have_text("6 of 12 slides")
        page.fill("#least", "")

        page.fill("#find", "<IMG")
        page.click(".slide")
        expect(page.locator("#title")).to_have_text(ODD)
        expect(page.locator("#facts")).to_contain_text("Probability of <b>sick</b>")
        expect(page.locator("#highest a")).to_have_count(6)
        page.wait_for_selector(".heat canvas")
        heated = screen(page)
        page.keyboard.press("h")
        expect(page.locator("#legend")).to_be_hidden()
        assert (screen(page) != heated).any(axis=2).mean() > 0.03

        x, y, width = mark(page)
        assert page.inner_text("#scale").startswith("200 µm")
        bar = page.locator("#scale i").bounding_box()["width"]
        assert width / bar * 200 == pytest.approx(112, rel=0.05)
        page.hover("#map", position={"x": x - 2 * width, "y": y})
        expect(page.locator(".leaflet-tooltip")).to_have_text(ODD)
        page.click("#map", position={"x": x, "y": y})
        expect(page.locator("aside h2")).to_have_text("Row 1")
        expect(page.locator("#scales figure")).to_have_text(["5× 448 µm", "10× 224 µm"])
        expect(page.locator("#scores")).to_have_text(re.compile(r"Ensemble: \S+5×: \S+10×: \S+"))

        other = page.locator("#similar a .clipped").first.inner_text()
        page.click("#similar a")
        expect(page.locator("#title")).to_have_text(other)
        expect(page.locator("aside h2")).to_have_text(f"Row {int(other[1:])}")
        middle = np.array(screen(page).shape[1::-1]) / 2
        assert mark(page)[:2] == pytest.approx(middle, abs=3)
        page.select_option("#layer", "Similarity")
        expect(page.locator("#legend")).to_contain_text("Cosine")
        page.go_back()
        expect(page.locator("#title")).to_have_text(ODD)
        assert page.locator("img[src=x], b b").count() == 0


def test_a_real_slide_is_shown_pixel_for_pixel(browser, samples, tmp_path):
    path = samples / "slides/CMU-1-Small-Region.svs"
    slide, store = OpenSlide(path), create_store(tmp_path / "s", encoder="e", dims={"10x": 2})
    known = {"size": slide.dimensions, "fingerprint": SlideSource("", path).fingerprint()}
    commit(store, "skin", {"10x": np.ones((1, 2))}, np.array([[1100.0, 1500]]), **known)
    record = store["skin"].record
    geometry = record.geometry.model_copy(update={"mpp": (0.499, 0.499)})
    store.extend(record.model_copy(update={"geometry": geometry}), {})
    with visit(browser, store, slides=path.parent) as page:
        page.get_by_role("button", name="20×").click()
        expect(page.locator("#scale")).to_contain_text("20×")
        shown = screen(page).astype(float)
    down, across = (side // 2 - 100 for side in shown.shape[:2])
    theirs = np.asarray(slide.read_region((998, 1398), 0, (204, 204)).convert("RGB"))
    ours = shown[down : down + 200, across : across + 200]
    errors = [np.abs(ours - theirs[y : y + 200, x : x + 200]).mean() for y, x in np.ndindex(5, 5)]
    assert min(errors) < 4


def test_200000_locations_without_a_picture(browser, tmp_path):
    store, places = create_store(tmp_path / "s", encoder="e", dims={"10x": 2}), centers(500, 400)
    rows = np.column_stack([places[:, 0] < 112_000, places[:, 0] >= 112_000]) + places / 1e6
    store.add_slide("large", centers=places, mpp=0.5, features={"10x": rows})
    with visit(browser, store) as page:
        expect(page.locator("#facts")).to_contain_text("200,000")
        height, width, _ = screen(page).shape
        page.click("#map", position={"x": width / 4, "y": height / 2})
        expect(page.locator("aside h2")).to_have_text(re.compile("Row"))
        down, across = divmod(int(page.inner_text("aside h2")[4:]), 500)
        assert abs(down - 200) < 3 and 90 < across < 130
        page.select_option("#layer", "Similarity")
        expect(page.locator("#legend")).to_be_visible()
        left, right = screen(page)[height // 2 - 20, [width // 4, 3 * width // 4]].astype(int)
        assert left[1] > right[1] + 60  # from purple to yellow


def test_rows_without_coordinates_flags_and_a_wrong_address(browser, tmp_path):
    (tmp_path / "bags").mkdir()
    for name, seed in {"a": 0, "b": 0, "c": 1}.items():
        np.save(tmp_path / f"bags/{name}.npy", np.random.default_rng(seed).normal(size=(9, 16)))
    import_features(tmp_path / "bags", tmp_path / "s", format="vectors", encoder="e")
    with visit(browser, tmp_path / "s", "#slide=nobody") as page:
        expect(page.get_by_role("alert")).to_contain_text("has no slide 'nobody'")
        page.select_option("#flag", "=duplicate")
        expect(listed(page)).to_have_text(["a", "b"])
        page.click(".slide")
        expect(page.locator("#notices")).to_contain_text("same slide as b")
        expect(page.locator("#notices")).to_contain_text("without coordinates")
        page.wait_for_selector(".heat canvas")
        page.click("#map")
        expect(page.locator("#similar a").first).to_have_attribute("title", "b, row 4")
        page.keyboard.press("j")
        expect(page.locator("#title")).to_have_text("b")
