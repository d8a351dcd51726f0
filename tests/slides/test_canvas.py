import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from featstore.pixels.canvas import Canvas
from featstore.slides.reader import ArrayReader, Box
from featstore.slides.slide import Slide, open_slide
from featstore.store import Geometry
from tests import oracles, synthetic

NOISE = np.random.default_rng(0).integers(0, 256, (420, 420, 3), dtype=np.uint8)
scales = st.floats(0.12, 1.05) | st.sampled_from([0.25, 0.5, 0.5021, 1.0])


def canvas_of(rgb, mpp, mpp_y=None):
    return Canvas(Slide(ArrayReader(rgb), Geometry(mpp=(mpp, mpp_y or mpp))))


@given(scales, st.integers(0, 25), st.integers(0, 25))
def test_a_pixel_is_the_mean_of_the_area_that_it_covers(mpp, left, top):
    got = canvas_of(NOISE, mpp).read(Box(left, top, left + 20, top + 20)).rgb
    expected = oracles.area_means(NOISE, left / mpp, top / mpp, 1 / mpp, 20)
    assert np.abs(got - expected).max() <= 0.501


@given(scales, st.integers(-9, 40), st.integers(-9, 40))
def test_a_pixel_does_not_depend_on_the_box_it_is_read_in(mpp, left, top):
    canvas, whole = canvas_of(NOISE, mpp), Box(-9, -9, 300, 300)
    part = Box(left, top, left + 33, top + 70)
    np.testing.assert_array_equal(canvas.read(part).rgb, canvas.read(whole).rgb[part.within(whole)])


def test_beyond_the_edge_is_white_and_each_axis_has_its_own_scale():
    rgb = canvas_of(np.zeros((10, 10, 3), np.uint8), 0.5, 0.25).read(Box(-1, -1, 7, 4)).rgb[..., 0]
    assert rgb[1].tolist() == [255, 0, 0, 0, 0, 0, 255, 255]
    assert rgb[:, 1].tolist() == [255, 0, 0, 128, 255]


@pytest.mark.parametrize(
    ("mpp", "downsamples", "level"),
    [(0.25, (1, 4, 16), 1), (0.2621, (1, 4), 1), (0.27, (1, 4), 0), (0.5, (1, 2, 4), 1)],
)
def test_the_coarsest_level_that_is_fine_enough_is_used(tmp_path, mpp, downsamples, level):
    rgb = synthetic.glass(1003, 1001)
    path = synthetic.write_svs(tmp_path / "a.svs", rgb, mpp, downsamples=downsamples)
    with open_slide(path) as slide:
        assert slide.level_for(1) == level
