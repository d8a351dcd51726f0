"""The mask on real thumbnails. Points are x, y in a picture's own pixels, and model-labelled."""

import numpy as np
import pytest
import shapely
from PIL import Image
from scipy import ndimage

from featstore.errors import SlideError
from featstore.pixels.settings import choose_stain
from featstore.pixels.survey import survey
from featstore.slides.reader import ArrayReader
from featstore.slides.slide import Slide, open_slide
from featstore.store import Geometry

NONE, VAHADANE = choose_stain("none", None), choose_stain("vahadane", None)


class Seen:
    """A picture, enlarged smoothly and surveyed."""

    def __init__(self, path, mpp):
        picture = Image.open(path).convert("RGB")
        size = [round(side * mpp / 8) for side in picture.size]
        fine = np.asarray(picture.resize(size, Image.Resampling.BICUBIC))
        self.found = survey(Slide(ArrayReader(fine), Geometry(mpp=(8, 8))), 224, NONE)
        self.rgb, self.mpp = np.asarray(picture), mpp
        axes = (np.arange(112, side * mpp - 112, 224) for side in picture.size)
        self.x, self.y = (axis.ravel() for axis in np.meshgrid(*axes))
        kept = set(map(tuple, self.found.centers.tolist()))
        self.kept = np.array([point in kept for point in zip(self.x, self.y, strict=True)])

    def share_of(self, mask):
        mean = ndimage.uniform_filter(mask.astype(float), round(224 / self.mpp))
        return mean[(self.y / self.mpp).astype(int), (self.x / self.mpp).astype(int)]

    def kept_in(self, *ring):
        area = shapely.box(*ring) if len(ring) == 4 else shapely.Polygon(np.reshape(ring, (-1, 2)))
        return self.kept[shapely.contains_xy(area, self.x / self.mpp, self.y / self.mpp)].mean()


def test_red_pen_is_out_and_the_tissue_beside_it_is_in(samples):
    seen = Seen(samples / "faults/red-pen.png", 24)
    ink = np.asarray(Image.open(samples / "faults/red-pen-truth.png").convert("L")) > 127
    assert seen.kept[seen.share_of(ink) > 0.25].mean() < 0.1
    assert seen.kept_in(113, 5, 265, 130) > 0.98


def test_black_pen_is_out_and_the_tissue_between_its_rings_is_in(samples):
    seen = Seen(samples / "faults/black-pen.png", 48)
    assert seen.kept[seen.share_of(seen.rgb[..., 0] < 110) > 0.25].mean() < 0.05
    assert seen.kept[seen.share_of(seen.rgb[..., 0] < 160) < 0.01].mean() > 0.98


def test_green_and_blue_pen_are_out(samples):
    green = Seen(samples / "stain/tcga-green-pen.png", 4)
    assert green.kept_in(300, 180, 390, 320) == 0
    assert green.kept_in(520, 0, 900, 900) == 1
    blue = Seen(samples / "stain/wsi-blue-pen.png", 48)
    assert blue.kept_in(150, 0, 200, 200) < 0.01
    assert blue.kept_in(70, 20, 100, 60) > 0.95


def test_a_green_stroke_of_70_microns_over_tissue_is_ink(samples):
    seen = Seen(samples / "stain/tcga-green-pen.png", 1).found.overview
    assert seen.ink[12:20, 20:24].mean() > 0.9
    assert seen.mask[:, 33:47].mean() > 0.98


def test_a_tinted_film_is_not_tissue(samples):
    seen = Seen(samples / "faults/lilac-film.png", 24)
    assert seen.kept_in(0, 0, 380, 0, 380, 100, 300, 190, 300, 200, 0, 200) == 0
    assert seen.kept_in(350, 165, 380, 200) == 1


def test_fat_is_tissue(samples):
    seen = Seen(samples / "faults/fat.png", 24)
    lobule = 50, 140, 200, 110, 260, 60, 400, 60, 520, 120, 500, 180, 370, 160, 230, 250, 80, 290
    assert seen.kept_in(*lobule) > 0.9
    assert seen.kept_in(300, 290, 580, 350) == 0


def test_ihc_has_a_right_mask_and_is_not_taken_for_he(samples):
    seen = Seen(samples / "faults/ihc.png", 24)
    assert seen.kept_in(720, 300, 850, 340) > 0.98
    assert seen.kept_in(0, 0, 1488, 100) < 0.03  # the coverslip's edge
    assert seen.kept_in(0, 100, 520, 452) < 0.02
    with pytest.raises(SlideError, match=r"--stain none.*--assume-he"):
        seen.found.require_he(VAHADANE)


def test_no_real_he_sample_is_refused(samples):
    pictures = [*samples.glob("stain/*.png"), *sorted(samples.glob("tiles/*/*"))[::6]]
    pictures += [samples / f"faults/{name}.png" for name in ("fat", "red-pen", "black-pen")]
    for path in pictures:
        assert Seen(path, 24 if path.parent.name == "faults" else 1).found.overview.is_he, path
    for path in samples.glob("cohort/slides/*.svs"):
        with open_slide(path) as slide:
            assert survey(slide, 224, NONE).overview.is_he, path
