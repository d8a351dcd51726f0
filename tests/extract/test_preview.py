import re
from html import unescape
from urllib.parse import unquote

import numpy as np
import pytest
from PIL import Image

from featstore.errors import FeatstoreError
from featstore.extract import preview
from tests import browser, synthetic
from tests.extract.test_job import outline

NAME = "<img src=x> 100% #é"


def test_the_page_shows_each_slide_and_keeps_names_as_text(tmp_path):
    scene = synthetic.glass(896, 1792)
    scene[:, :896] = synthetic.tissue(896, 896)
    synthetic.write_svs(tmp_path / f"in/{NAME}.svs", scene, 0.5)
    (tmp_path / "in/junk.svs").write_text("junk")
    drawn = outline(tmp_path / f"drawn/{NAME}.geojson")
    result = preview(tmp_path / "in", tmp_path / "out", annotations=drawn)
    good, bad = result.slides
    assert (good.locations, good.regions) == (4, {"Tumor": 1})
    assert good.tissue_mm2 == pytest.approx(0.448**2, rel=0.05)
    assert good.quality["tissue"] > 0.95 and good.quality["ink"] == good.ink_mm2 == 0
    assert "not a slide" in bad.error
    shaded = np.asarray(Image.open(tmp_path / "out" / good.pictures["tissue"]))
    assert shaded[:, 600:].max() < 160 < shaded[:, :400, 0].mean()
    page = browser.rendered(result.page)
    assert "&lt;img src=x&gt; 100% #é" in page
    pictures = [unquote(unescape(src)) for src in re.findall(r'<img src="([^"]*)"', page)]
    assert len(pictures) == 5
    assert all((tmp_path / "out" / picture).is_file() for picture in pictures)


def test_a_name_that_is_not_utf8_shows_as_escapes(slides, tmp_path):
    (slides / "a.svs").rename(slides / "caf\udce9\x1b.svs")
    page = preview(slides, tmp_path / "out").page.read_text(encoding="utf-8")
    assert r"caf\xe9\x1b" in page


def test_a_page_of_the_users_own_is_not_overwritten(slides, tmp_path):
    preview(slides, tmp_path)
    assert len(preview(slides, tmp_path).slides) == 2
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(FeatstoreError, match="not a preview"):
        preview(slides, tmp_path)
    assert (tmp_path / "index.html").read_text() == "mine"
