import numpy as np
import openslide
import pytest
import tifffile

from featstore.errors import SlideError
from featstore.pixels.overview import overview
from featstore.slides.reader import Box
from featstore.slides.slide import open_slide
from featstore.slides.tiff_reader import TiffReader
from tests import synthetic

SCENE = synthetic.tissue(512, 768)
PLANES = np.moveaxis(SCENE, 2, 0)
HALF_MICRON = {"resolution": (20_000, 20_000), "resolutionunit": "centimeter"}
OME = {"PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.5}
INNER = Box(101, 57, 700, 499)


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("flat.tif", SCENE, HALF_MICRON),
        ("inches.tif", SCENE, {"resolution": (50_800, 50_800), "resolutionunit": "inch"}),
        ("strips.tif", SCENE, HALF_MICRON | {"compression": "lzw", "rowsperstrip": 37}),
        ("tiles.tif", SCENE, HALF_MICRON | {"compression": "zlib", "tile": (80, 112)}),
        ("planar.tif", PLANES, HALF_MICRON | {"planarconfig": "separate", "rowsperstrip": 100}),
        ("alpha.tif", np.dstack([SCENE, np.full((512, 768), 255, np.uint8)]), HALF_MICRON),
        ("rgb.ome.tif", SCENE, {"tile": (128, 128), "metadata": OME}),
        ("lossless.ome.tif", SCENE, {"compression": "jpeg2000", "metadata": OME}),
        (
            "channels.ome.tif",
            PLANES,
            {"photometric": "minisblack", "tile": (128, 128), "metadata": OME | {"axes": "CYX"}},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tiff_layouts_give_the_pixels_and_scale_that_were_written(tmp_path, name, data, options):
    tifffile.imwrite(tmp_path / name, data, **{"photometric": "rgb"} | options)
    with open_slide(tmp_path / name) as slide:
        assert slide.geometry.mpp == pytest.approx((0.5, 0.5))
        assert slide.geometry.size == (768, 512)
        np.testing.assert_array_equal(slide.reader.read(0, INNER).rgb, SCENE[57:499, 101:700])


@pytest.mark.parametrize("nested", [True, False], ids=["sub-images", "pages"])
def test_a_tiff_pyramid_is_found(tmp_path, nested):
    path = tmp_path / ("a.ome.tif" if nested else "a.tif")
    with tifffile.TiffWriter(path) as file:
        first = {"subifds": 1, "metadata": OME} if nested else HALF_MICRON | {"metadata": None}
        file.write(SCENE, tile=(128, 128), **first)
        file.write(synthetic.reduced(SCENE, 8), tile=(128, 128), subfiletype=1, metadata=None)
    with open_slide(path) as slide:
        assert slide.reader.sizes == [(768, 512), (96, 64)]
        coarse = slide.reader.read(1, Box(0, 0, 96, 64)).rgb
        np.testing.assert_array_equal(coarse, synthetic.reduced(SCENE, 8))


def test_a_dicom_series_opens_from_any_of_its_files(tmp_path):
    synthetic.write_dicom(tmp_path, SCENE, 0.5)
    with open_slide(tmp_path / "0001.dcm") as slide:
        assert slide.reader.sizes == [(768, 512), (384, 256)]
        assert slide.geometry.mpp == pytest.approx((0.5, 0.5))
        np.testing.assert_array_equal(slide.reader.read(0, INNER).rgb, SCENE[57:499, 101:700])


def test_unscanned_areas_of_a_mirax_slide_are_white_and_not_tissue(tmp_path):
    path = synthetic.write_mirax(tmp_path / "a.mrxs", SCENE, 1, scanned=lambda column, _: column)
    with open_slide(path) as slide:
        rgb, mask = slide.reader.read(0, Box(0, 0, 768, 512)).rgb, overview(slide).mask
        assert slide.geometry.bounds_origin == (256, 0)
    assert (rgb[:, :256] == 255).all()
    np.testing.assert_array_equal(rgb[:, 256:], SCENE[:, 256:])
    assert not mask[:, :16].any()
    assert mask[:, 16:].all()


@pytest.mark.parametrize(
    "name",
    [
        "slides/CMU-1-Small-Region.svs",
        "slides/tcga-cr-7395-01a-01-ts1.svs",
        "slides/CropBreastSlide.tiff",
        "cohort/slides/breast-01.svs",
    ],
)
def test_tiles_decoded_directly_are_openslides_pixels(samples, name):
    with (
        open_slide(samples / name, mpp=0.5) as slide,
        openslide.OpenSlide(samples / name) as theirs,
    ):
        assert isinstance(slide.reader, TiffReader)
        assert slide.reader.sizes == list(theirs.level_dimensions)
        for level, size in enumerate(slide.reader.sizes[:2]):
            expected = np.asarray(theirs.read_region((0, 0), level, size))[..., :3]
            np.testing.assert_array_equal(slide.reader.read(level, Box(0, 0, *size)).rgb, expected)


def test_the_real_ome_tiff_and_dicom_samples_open(samples):
    with open_slide(samples / "slides/OS-1-detail.ome.tif") as slide:
        assert slide.geometry.mpp == pytest.approx((0.2271, 0.2271), abs=1e-4)
        expected = tifffile.imread(samples / "slides/OS-1-detail.ome.tif")
        np.testing.assert_array_equal(slide.reader.read(0, Box(0, 0, 1101, 1101)).rgb, expected)
    with open_slide(samples / "slides/sm_image.dcm") as slide:
        assert slide.geometry.size == (50, 50)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tcga-cr-7395-01a-01-ts1.svs", "has no µm/px.*--mpp"),
        ("CropBreastSlide.tiff", "implausible 264.6 µm/px.*--mpp"),
        ("test3-TRITC 2 (560).ndpi", "fluorescence"),
    ],
)
def test_real_slides_that_cannot_be_used_say_why(samples, name, message):
    with pytest.raises(SlideError, match=message), open_slide(samples / "slides" / name) as slide:
        overview(slide)


@pytest.mark.parametrize("claimed", [None, 25_400 / 72, 25_400 / 96, 1000])
def test_a_missing_or_implausible_scale_is_asked_for_and_then_recorded(tmp_path, claimed):
    path = synthetic.write_svs(tmp_path / "a.svs", SCENE, claimed)
    with pytest.raises(SlideError, match="--mpp"):
        open_slide(path)
    with open_slide(path, fallback_mpp=0.4) as slide:
        assert (slide.geometry.mpp, slide.geometry.mpp_overridden) == ((0.4, 0.4), True)


def test_the_files_microns_win_over_its_magnification_and_over_the_fallback(tmp_path):
    path = synthetic.write_svs(tmp_path / "a.svs", SCENE, 0.25, power=20)
    with open_slide(path, fallback_mpp=0.5) as slide:
        assert (slide.geometry.mpp, slide.geometry.mpp_overridden) == ((0.25, 0.25), False)
    with open_slide(path, mpp=0.5) as slide:
        assert (slide.geometry.mpp, slide.geometry.mpp_overridden) == ((0.5, 0.5), True)


def test_a_slide_more_than_five_percent_too_coarse_is_refused(tmp_path):
    with open_slide(synthetic.write_svs(tmp_path / "a.svs", SCENE, 1.04)) as slide:
        assert slide.level_for(1) == 0
    with pytest.raises(SlideError, match="not upsampled"):
        open_slide(synthetic.write_svs(tmp_path / "b.svs", SCENE, 1.06))


def test_a_slide_past_the_size_limit_is_refused(tmp_path):
    path = synthetic.write_svs(tmp_path / "a.svs", synthetic.glass(16, 200_100), 1)
    with pytest.raises(SlideError, match="200 mm"):
        open_slide(path)


@pytest.mark.parametrize("kept", [0.0001, 0.01, 0.5, 0.99])
@pytest.mark.parametrize("kind", ["svs", "tif"])
def test_a_truncated_file_is_called_truncated(tmp_path, kind, kept):
    path = tmp_path / f"a.{kind}"
    if kind == "svs":
        synthetic.write_svs(path, SCENE, 0.5, downsamples=(1, 2))
    else:
        tifffile.imwrite(path, SCENE, **HALF_MICRON)
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(SlideError, match="truncated"):
        open_slide(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.svs", b"", "empty"),
        ("a.svs", b"slide,label\n", "not a slide"),
        ("a.mrxs", b"preview", "folder is missing"),
        ("a.tif", SCENE[..., 0], "greyscale"),
        ("a.ome.tif", np.zeros((5, 64, 64), np.uint16), "fluorescence"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_get_their_cause(tmp_path, name, content, message):
    if isinstance(content, bytes):
        (tmp_path / name).write_bytes(content)
    else:
        tifffile.imwrite(tmp_path / name, content)
    with pytest.raises(SlideError, match=message):
        open_slide(tmp_path / name, mpp=0.5)


def test_a_corrupt_jpeg_tile_is_reported_and_its_neighbours_are_read(tmp_path):
    path = synthetic.write_svs(tmp_path / "a.svs", SCENE, 0.5)
    synthetic.corrupt_tile(path, 5)
    with open_slide(path) as slide:
        rgb, damage = slide.reader.read(0, Box(0, 0, 768, 512))
    assert damage == [Box(240, 240, 480, 480)]
    assert np.abs(rgb[:240].astype(int) - SCENE[:240]).mean() < 4


def test_openslide_is_reopened_after_a_corrupt_tile(tmp_path):
    path = synthetic.write_mirax(tmp_path / "a.mrxs", SCENE, 1)
    with (tmp_path / "a/Data0000.dat").open("r+b") as file:
        file.write(bytes(100))
    with open_slide(path) as slide:
        rgb, damage = slide.reader.read(0, Box(0, 0, 768, 512))
    assert damage == [Box(0, 0, 256, 256)]
    np.testing.assert_array_equal(rgb[:, 256:], SCENE[:, 256:])


def test_a_corrupt_tile_of_a_coarse_level_hides_no_tissue(tmp_path):
    path = synthetic.write_svs(tmp_path / "a.svs", SCENE, 0.5, downsamples=(1, 4))
    synthetic.corrupt_tile(path, 0, page=1)
    with open_slide(path) as slide:
        seen = overview(slide)
    assert seen.mask.all()
    assert not seen.damage


def test_an_ome_tiff_of_several_regions_is_not_cut_down_to_one(tmp_path):
    for name, second in (("regions", OME), ("label", {})):
        with tifffile.TiffWriter(tmp_path / f"{name}.ome.tif") as file:
            file.write(SCENE, metadata=OME)
            file.write(SCENE[:400], metadata=second)
    with pytest.raises(SlideError, match="several scanned regions"):
        open_slide(tmp_path / "regions.ome.tif")
    with open_slide(tmp_path / "label.ome.tif") as slide:
        assert slide.geometry.size == (768, 512)
