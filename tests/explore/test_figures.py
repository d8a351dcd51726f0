"""`score --heatmaps --slides`."""

import shutil

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from featstore import open_store
from featstore_cli.workflows.figures.gallery import add_scale_bar
from featstore_cli.workflows.figures.heatmaps import SlideFigures
from featstore_heads.scoring.heatmaps import Heatmaps, ScoredRows
from featstore_heads.tasks.interface import ColourScale
from tests.explore.lab import is_marked
from tests.stores import run


def test_the_hottest_cell_and_the_first_patch_are_the_right_tissue(lab):
    """Slide 6 has its green square in row 6. Rows 0 and 1 lie outside the scored region."""
    rows = np.arange(2, 12)
    layer = ScoredRows(("10x",), rows, np.where(rows == 6, 1, rows / 100))
    found = Heatmaps("Risk", 0.5, ColourScale(0, 0.5, 1), {"10x": layer}, {}, None)
    figures = SlideFigures(lab / "scans")
    page, gallery = figures.of_slide(open_store(lab / "lab.zarr")["s06"], found)
    pixels = np.asarray(page).astype(int)
    (down, across), *_ = ndimage.find_objects(is_marked(pixels).astype(int))
    cell = 2 * (across.stop - across.start)
    assert cell == pytest.approx(448, abs=4)  # full resolution, for so small a slide
    y, x = (down.start + down.stop) // 2, (across.start + across.stop) // 2
    shift = 4 * 448 + 4 * 448 // 50  # to the second panel

    def tint(dx, dy):
        own, tissue = (pixels[y + dy * 448, x + dx * 448 + at] for at in (shift, 0))
        return (own - 0.4 * tissue) / 0.6

    assert tint(0, 0) == pytest.approx((178, 24, 43), abs=8)
    assert tint(1, 0)[2] > 160 > tint(1, 0)[0]
    assert (pixels[y - 448, x - 448] == pixels[y - 448, x - 448 + shift]).all()
    for sheet in (gallery, figures.of_cohort()):
        y, x = np.nonzero(is_marked(sheet))
        assert len(y) == pytest.approx(112**2, rel=0.05) and max(x) < 240 and max(y) < 280


@pytest.mark.parametrize(("mpp", "pixels"), [(0.5, 200), (3, 167), (16, 125)])
def test_the_scale_bar_is_a_round_length(mpp, pixels):
    picture = Image.new("RGB", (1000, 300), "white")
    add_scale_bar(picture, mpp, 24)
    assert (np.asarray(picture)[300 - 26, :, 0] < 100).sum() == pixels


def test_the_files_and_a_run_without_slides(lab, model, tmp_path):
    for number in (0, 1):
        shutil.copy(lab / f"scans/{number}.svs", tmp_path)
    command = "score", model, lab / "lab.zarr", "--out", tmp_path / "s.csv"
    assert "needs --heatmaps" in run(*command, "--slides", tmp_path, status=2).stderr
    command += "--heatmaps", (out := tmp_path / "heatmaps")
    assert "content of 10 slides" in run(*command, "--slides", tmp_path).stderr
    counts = [len(list(out.glob(f"{folder}*.png"))) for folder in ("", "*/", "galleries/slides/")]
    assert counts == [12, 3, 2] and Image.open(out / "s00.png").width > 3000
    sheet = (out / "sets/s00.png").read_bytes()
    run(*command)
    assert len(list(out.rglob("*.png"))) == 12 and (out / "s00.png").read_bytes() == sheet
