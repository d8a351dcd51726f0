import numpy as np
import pytest
import shapely
from shapely.geometry import mapping

from featstore import create_store
from featstore.errors import SettingsError
from featstore.store import Outline
from featstore.store.records import Sampling
from featstore.store.regions import (
    RegionError,
    inside,
    region_names,
    resolve_region,
    rows_in_region,
)

# At 0.5 µm/px a 10x patch is 448 px wide, so these four patches span x from 0 to 1792.
ROW = np.array([[224.0 + 448 * column, 224] for column in range(4)])


def strip(name, left, right):
    return Outline(name=name, geometry=mapping(shapely.box(left, 0, right, 448)))


@pytest.fixture
def slide_with(tmp_path):
    store = create_store(tmp_path / "store", encoder="synthetic", dims={"5x": 1, "10x": 1})

    def add(*outlines, centers=ROW):
        name, ones = f"s{len(store)}", np.ones((len(centers), 1))
        store.add_slide(name, centers=centers, mpp=0.5, features={"5x": ones, "10x": ones})
        if outlines:
            store.set_outlines(name, outlines)
        return store[name]

    return add


def test_a_region_has_the_rows_whose_centre_is_inside(slide_with):
    slide = slide_with(strip("Tumor", 0, 700), strip("stroma", 1100, 1200))
    assert region_names(slide) == ["stroma", "Tumor"]
    assert rows_in_region(slide, "TUMOR").tolist() == [True, True, False, False]
    assert rows_in_region(slide, "any").tolist() == [True, True, True, False]
    assert rows_in_region(slide, "tissue").all()


def test_a_slide_without_the_region_never_falls_back_to_its_tissue(slide_with):
    assert rows_in_region(slide_with(strip("stroma", 0, 700)), "tumor") is None
    assert rows_in_region(slide_with(), "any") is None
    assert rows_in_region(slide_with(strip("tumor", 0, 9)), "tumor").tolist() == [False] * 4


def test_a_slide_of_regions_only_has_no_whole_tissue(slide_with):
    slide = slide_with(strip("tumor", 0, 700))
    sampling = Sampling(stride_um=224, tissue_rule=1, regions="digest")
    slide.record = slide.record.model_copy(update={"sampling": sampling})
    assert rows_in_region(slide, "tissue") is None
    assert rows_in_region(slide, "tumor").sum() == 2


@pytest.mark.parametrize(("fraction", "rows"), [(0, 2), (0.75, 2), (0.76, 1), (1, 1)])
def test_the_fraction_is_of_the_finest_patch(slide_with, fraction, rows):
    slide = slide_with(strip("tumor", 0, 448 + 336))
    assert rows_in_region(slide, "tumor", fraction).sum() == rows


def test_overlapping_classes_count_once_towards_the_fraction(slide_with):
    slide = slide_with(strip("a", 0, 230), strip("b", 0, 336))
    assert rows_in_region(slide, "any", 0.75).sum() == 1
    assert rows_in_region(slide, "any", 0.8).sum() == 0


def test_fractions_of_a_detailed_outline_match_a_patch_by_patch_count(slide_with):
    centers = np.random.default_rng(0).uniform(0, 8000, (300, 2))
    middle = shapely.Point(4000, 4000)
    ring = middle.buffer(3500, quad_segs=400) - middle.buffer(1000, quad_segs=400)
    slide = slide_with(Outline(name="ring", geometry=mapping(ring)), centers=centers)
    covered = [(ring & shapely.box(*(c - 224), *(c + 224))).area / 448**2 for c in centers]
    expected = np.array(covered) >= 0.8
    assert 0 < expected.sum() < rows_in_region(slide, "ring").sum()
    assert (rows_in_region(slide, "ring", 0.8) == expected).all()


@pytest.mark.parametrize("fraction", [-0.1, 50, float("nan")])
def test_a_fraction_is_from_zero_to_one(slide_with, fraction):
    with pytest.raises(SettingsError, match="from 0 to 1"):
        rows_in_region(slide_with(), "tissue", fraction)


def test_outlines_need_the_choice_of_a_region_made(slide_with):
    slides = [slide_with(), slide_with(strip("tumor", 0, 9), strip("Stroma", 0, 9))]
    slides.append(slide_with(strip("Tumor", 0, 9)))
    with pytest.raises(SettingsError, match=r"--region .*\(Stroma, Tumor\)"):
        resolve_region(slides, None)
    with pytest.raises(RegionError, match=r"'tumour'.*\(Stroma, Tumor\)"):
        resolve_region(slides, "tumour")
    chosen = [resolve_region(slides, name) for name in ("TUMOR", "Any", "Tissue")]
    assert chosen == ["Tumor", "any", "tissue"]


def test_slides_without_outlines_have_only_their_tissue(slide_with):
    assert resolve_region([slide_with()], None) == "tissue"
    with pytest.raises(RegionError, match="featstore annotate"):
        resolve_region([slide_with()], "any")


def test_a_point_on_the_edge_between_two_outlines_is_inside():
    outlines = [strip("a", 0, 224), strip("b", 224, 300)]
    assert inside(outlines, ROW).tolist() == [True, False, False, False]
    assert inside(outlines, np.empty((0, 2))).shape == (0,)
