import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage

from featstore.pixels import tissue
from featstore.pixels.grid import locations, stride_um
from featstore.pixels.overview import overview
from featstore.pixels.settings import StainChoice
from featstore.pixels.survey import survey
from featstore.slides.reader import ArrayReader
from featstore.slides.slide import Slide
from featstore.store import Geometry
from tests import synthetic

MPP = 4  # the scenes here are 4 mm square
GLASSES = [(255, 255, 255), (243, 243, 243), (200, 200, 200), (240, 222, 236), (238, 233, 208)]


def mask_of(rgb, mpp=MPP):
    return overview(Slide(ArrayReader(rgb), Geometry(mpp=(mpp, mpp)))).mask


def centers_of(rgb):
    slide = Slide(ArrayReader(rgb), Geometry(mpp=(MPP, MPP)))
    return survey(slide, 224, StainChoice("none", None)).centers


def under(glass, rgb):
    noise = np.random.default_rng(0).normal(0, 1.5, rgb.shape)
    return (rgb * (np.array(glass) / 255) + noise).clip(0, 255).round().astype(np.uint8)


@pytest.mark.parametrize("glass", GLASSES)
def test_a_pale_section_beside_a_dark_one_is_found_and_the_glass_is_not(glass):
    scene = synthetic.glass(1000, 1000, (255, 255, 255))
    scene[100:500, 100:400] = synthetic.tissue(400, 300, strength=(1.8, 2), grain=2)
    scene[100:500, 600:900] = synthetic.tissue(400, 300, strength=(0.12, 0.12), grain=2)
    mask = mask_of(under(glass, scene))
    assert mask[25:125, 25:100].mean() > 0.99
    assert mask[25:125, 150:225].mean() > 0.99
    assert not mask[130:].any()
    assert not mask[:, 104:146].any()


@pytest.mark.parametrize("diameter_um", [500, 1000])
@pytest.mark.parametrize("at_um", [896, 1008, 1060])
def test_a_small_core_gets_locations_wherever_it_lies(diameter_um, at_um):
    y, x = np.mgrid[:600, :600] * MPP
    core = np.hypot(x - at_um, y - at_um) < diameter_um / 2
    scene = np.where(core[..., None], synthetic.tissue(600, 600, grain=2), np.uint8(244))
    centers = centers_of(scene)
    assert len(centers) >= 3
    assert np.hypot(*(centers - at_um).T).max() < diameter_um / 2 + 60


def test_tissue_that_fills_the_frame_is_all_found():
    assert mask_of(synthetic.tissue(500, 500, grain=2)).all()


@pytest.mark.parametrize("opacity", [1, 0.75])
@pytest.mark.parametrize(
    "ink",
    [
        (20, 50, 170),
        (25, 25, 190),
        (70, 130, 200),
        (20, 130, 70),
        (10, 10, 10),
        (60, 60, 70),
        (70, 60, 190),
        (110, 100, 115),
        (200, 30, 35),
        (120, 40, 170),
        (240, 60, 160),
    ],
)
def test_pen_and_a_coverslip_edge_are_not_tissue(ink, opacity):
    scene = synthetic.glass(1000, 1000)
    scene[400:600, 400:600] = synthetic.tissue(200, 200, grain=2)
    marked = Image.fromarray(scene)
    ImageDraw.Draw(marked).ellipse((130, 130, 870, 870), outline=ink, width=120)
    ImageDraw.Draw(marked).line((40, 0, 55, 1000), fill=(120, 118, 122), width=25)
    blended = Image.blend(Image.fromarray(scene), marked, opacity)
    centers = centers_of(under((255, 255, 255), np.asarray(blended))) / MPP
    assert len(centers) >= 9
    assert ((centers > 385) & (centers < 615)).all()


@pytest.mark.parametrize("glass", GLASSES)
def test_blank_glass_has_no_tissue(glass):
    assert not mask_of(under(glass, synthetic.glass(500, 500, (255, 255, 255)))).any()


def test_blocks_leave_no_seams():
    rng = np.random.default_rng(0)
    islands = synthetic.clouds(rng, 1300, 1300, 30)[..., None] > 0.7
    scene = np.where(islands, synthetic.tissue(1300, 1300, grain=1), np.uint8(255))
    whole, moved = mask_of(scene, 16), mask_of(scene[640:, 640:], 16)
    assert 0.1 < whole.mean() < 0.5
    assert np.count_nonzero(whole[760:, 760:] != moved[120:, 120:]) <= 2  # rounding, at a tie


def test_the_grid_starts_at_the_corner_and_stays_on_multiples_of_four_microns():
    mask = np.ones((28, 42), bool)
    assert locations(mask, (672, 448), 224).tolist() == [
        [x, y] for y in (112, 336) for x in (112, 336, 560)
    ]
    assert [stride_um(overlap) for overlap in (0, 0.1, 0.5, 0.9)] == [224, 200, 112, 24]


@pytest.mark.parametrize("glass", [(236, 226, 238), (235, 218, 232)])
def test_tinted_glass_in_a_mostly_unscanned_frame_is_not_tissue(glass):
    scene = synthetic.glass(1600, 1600, (255, 255, 255))
    scene[600:1000, 600:1000] = glass
    scene[660:940, 660:940] = synthetic.tissue(280, 280, grain=2)
    assert mask_of(scene).sum() == pytest.approx(70 * 70, rel=0.05)


def faint_cell_walls(side, colour):
    """Optical densities: a synthetic mesh of cells about 80 µm across, with hardly any colour."""
    seeds = np.random.default_rng(0).random((side, side)) < 1 / 400
    row, column = ndimage.distance_transform_edt(~seeds, return_indices=True)[1]
    walls = ndimage.morphological_gradient(row * side + column, 2) > 0
    return 0.03 * walls[..., None] * np.array(colour)


@pytest.mark.parametrize(
    ("colour", "share"),
    [
        pytest.param((0.3, 1, 0.45), 1, id="fat"),
        pytest.param((0.7, 0.7, 0.7), 0, id="grey dirt"),
        pytest.param((0, 0, 0), 0, id="glass"),
    ],
)
def test_a_faint_mesh_beside_tissue_is_fat_if_it_is_pink(colour, share):
    scene = synthetic.glass(1000, 1000, (255, 255, 255))
    scene[100:900, 100:900] = 255 * np.exp(-faint_cell_walls(800, colour)) + 0.5
    scene[100:900, 100:250] = synthetic.tissue(800, 150, grain=2)
    mask = mask_of(under((243, 243, 243), scene))
    assert mask[35:215, 80:215].mean() == pytest.approx(share, abs=0.05)
    assert not mask[:, 238:].any()


def test_a_lumen_is_not_fat():
    scene = synthetic.tissue(700, 700, grain=2)
    scene[200:500, 200:500] = 255
    assert not mask_of(under((243, 243, 243), scene))[58:117, 58:117].any()


def test_solid_dab_is_not_ink():
    scene = synthetic.glass(600, 600)
    nest = np.hypot(*np.mgrid[-300:300, -300:300]) < 90
    mottle = 0.7 + 0.3 * synthetic.clouds(np.random.default_rng(0), 600, 600, 8)
    scene[nest] = 244 * np.exp(-mottle[nest, None] * [0.82, 1, 1.34])
    assert mask_of(scene)[60:90, 60:90].all()


def test_a_clot_in_grainy_yellow_with_red_strands_is_not_ink():
    y, x = np.mgrid[-150:150, -250:250]
    clot = np.hypot(x / 110, y / 30)
    grain = synthetic.clouds(np.random.default_rng(0), 300, 500, 6)
    scene = synthetic.glass(300, 500)
    scene[clot < 1] = np.where(grain[clot < 1, None] > 0.7, (220, 95, 90), (210, 152, 25))
    cells = np.random.default_rng(0).uniform(0.75, 1.25, (150, 250, 1)).repeat(2, 0).repeat(2, 1)
    scene[clot < 1] = (244 * (scene / 244) ** cells)[clot < 1]
    assert mask_of(scene, 16)[clot < 0.9].mean() > 0.95


@pytest.mark.parametrize("pen", [(255, 140, 30), (255, 235, 40)])
def test_orange_and_yellow_pen_on_glass_are_not_tissue(pen):
    scene = synthetic.glass(300, 500)
    scene[130:170, 50:450] = pen
    assert not mask_of(scene, 16)[135:165, 60:440].any()


@pytest.mark.parametrize(
    ("width", "inked", "whole"), [(30, 40, True), (120, 40, False), (30, 8, False)]
)
def test_only_a_slender_shape_with_enough_ink_is_a_whole_stroke(width, inked, whole):
    classes = np.zeros((200, 400), np.uint8)
    classes[20 : 20 + width, 20:380] = tissue._MAYBE_INK
    classes[20 : 20 + width, 20 : 20 + inked] |= tissue._INK
    np.testing.assert_array_equal(tissue._whole_strokes(classes), (classes > 0) & whole)


@pytest.mark.parametrize("radii", [(300, 200), (140, 120), (420, 180), (400, 35)])
def test_a_dense_lymph_node_or_a_core_of_one_is_not_ink(radii):
    y, x = np.mgrid[-300:300, -500:500]
    reach = np.hypot(x / radii[0], y / radii[1])
    scene = synthetic.glass(600, 1000)
    scene[reach < 1.1] = 232, 200, 225
    mottle = 0.97 + 0.06 * synthetic.clouds(np.random.default_rng(0), 600, 1000, 12)
    scene[reach < 1] = 244 * np.exp(-mottle[reach < 1, None] * [0.8, 1.35, 0.49])
    assert mask_of(scene, 16)[reach < 0.95].mean() > 0.99


@pytest.mark.parametrize("glass", [244, 254])
@pytest.mark.parametrize("side_um", [672, 896])
def test_glass_beside_tissue_in_a_small_picture_is_left_out(side_um, glass):
    scene = synthetic.tissue(side_um // MPP, side_um // MPP, grain=2)
    scene[:, -240 // MPP :] = 255
    centers = centers_of(under((glass,) * 3, scene))
    assert len(centers) == side_um // 224 * (side_um // 224 - 1)
    assert centers[:, 0].max() < side_um - 224


@pytest.mark.parametrize(
    "gap",
    [
        pytest.param(np.s_[:, 224:280], id="cleft"),
        pytest.param(np.s_[210:294, 210:294], id="lumen"),
    ],
)
def test_a_gap_as_wide_as_a_patch_gets_no_location(gap):
    scene = synthetic.tissue(560, 560, grain=2)
    scene[gap] = 255
    x, y = (centers_of(under((243, 243, 243), scene)) // MPP).T
    assert len(x) >= 90
    assert (scene[y, x] < 255).any(axis=1).all()


@pytest.mark.parametrize(
    "density",
    [
        pytest.param((0.4, 1.7, 1.35), id="thick frozen section"),
        pytest.param((0.25, 1.1, 0.6), id="red stroma"),
        pytest.param((0.65, 1.5, 0.35), id="vivid lymphocytes"),
    ],
)
def test_a_ragged_piece_in_the_colour_of_a_pen_is_tissue(density):
    rng = np.random.default_rng(0)
    reach = np.hypot(*np.mgrid[-150:150, -150:150]) + 15 * synthetic.clouds(rng, 300, 300, 8)
    mottle = 0.75 + 0.5 * synthetic.clouds(rng, 300, 300, 4)
    scene = (244 * np.exp(-((reach < 100) * mottle)[..., None] * density)).astype(np.uint8)
    assert mask_of(scene, 16)[reach < 95].mean() > 0.98


@pytest.mark.parametrize(
    ("ink", "shape", "width_um"),
    [
        pytest.param((20, 130, 70), (20, 240, 280, 270), 80, id="thin green stroke"),
        pytest.param((125, 75, 35), (20, 240, 280, 270), 600, id="brown stroke"),
        pytest.param((120, 40, 170), (235, 235, 265, 265), 0, id="purple dot"),
    ],
)
def test_thin_strokes_brown_pen_and_dots_on_glass_are_ink(ink, shape, width_um):
    scene = synthetic.glass(300, 300)
    scene[40:200, 40:200] = synthetic.tissue(160, 160, grain=1)
    pen = Image.new("1", (300, 300))
    if width_um:
        ImageDraw.Draw(pen).line(shape, 1, width_um // 16)
    else:
        ImageDraw.Draw(pen).ellipse(shape, 1)
    marked = np.asarray(pen)
    scene[marked] = scene[marked] * (np.array(ink) / 255)
    seen = overview(Slide(ArrayReader(scene), Geometry(mpp=(16, 16))))
    assert seen.ink[marked].mean() > 0.8
    assert seen.mask[45:195, 45:195].all()
