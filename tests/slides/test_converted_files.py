"""Files as converters write them: each gives the pixels of its sound twin, or its true cause."""

import struct

import imagecodecs
import numpy as np
import openslide
import pydicom
import pytest
import tifffile
from PIL import Image, ImageCms

from featstore.errors import SlideError
from featstore.slides.notes import notes_on
from featstore.slides.reader import Box
from featstore.slides.slide import open_slide
from tests import synthetic

SCENE = synthetic.tissue(512, 768)
PLANES = np.moveaxis(SCENE, 2, 0)
APERIO = "Aperio Image Library\nsynthetic|MPP = 0.5"


def whole(path, level=0, **options):
    with open_slide(path, **options) as slide:
        return slide.reader.read(level, Box(0, 0, *slide.reader.sizes[level])).rgb


def geometry(path, **options):
    with open_slide(path, **options) as slide:
        return slide.geometry


def by_openslide(path, level=0):
    with openslide.OpenSlide(path) as slide:
        region = slide.read_region((0, 0), level, slide.level_dimensions[level])
    white = Image.new("RGBA", region.size, "white")
    return np.asarray(Image.alpha_composite(white, region))[..., :3]


def tiles(rgb, side, empty):
    for row, column in np.ndindex(*(-(-length // side) for length in rgb.shape[:2])):
        tile = rgb[row * side :, column * side :][:side, :side]
        yield b"" if empty(row, column) else imagecodecs.jpeg8_encode(np.ascontiguousarray(tile))


def test_planes_as_libvips_writes_them_are_red_green_and_blue(tmp_path):
    xml = (
        '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">'
        '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="uint8" SizeX="768" '
        'SizeY="512" SizeC="3" SizeZ="1" SizeT="1" PhysicalSizeX="0.5"/></Image></OME>'
    )
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif", ome=False) as file:
        for plane in PLANES:
            file.write(plane, tile=(128, 128), description=xml, metadata=None, subifds=1)
            file.write(plane[::2, ::2], tile=(128, 128), subfiletype=1, metadata=None)
    np.testing.assert_array_equal(whole(path), SCENE)
    np.testing.assert_array_equal(whole(path, 1), SCENE[::2, ::2])


@pytest.mark.parametrize(
    "channel", [{"Name": ["Green", "B", "red"]}, {"Color": [16711935, 65535, -16776961]}]
)
def test_planes_are_ordered_by_their_channels(tmp_path, channel):
    metadata = {"axes": "CYX", "PhysicalSizeX": 0.5, "Channel": channel}
    path = tmp_path / "a.ome.tif"
    tifffile.imwrite(path, PLANES[[1, 2, 0]], photometric="minisblack", metadata=metadata)
    np.testing.assert_array_equal(whole(path), SCENE)


@pytest.mark.parametrize(
    ("unit", "per_unit"), [("micron", 2), ("um", 2), ("\\u00B5m", 2), ("mm", 2000), ("nm", 0.002)]
)
def test_imagej_names_its_unit_in_the_description(tmp_path, unit, per_unit):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, SCENE, imagej=True, resolution=[per_unit] * 2, metadata={"unit": unit})
    assert geometry(path).mpp == pytest.approx((0.5, 0.5))


@pytest.mark.parametrize("name", ["a.png", "a.JPG", "a.jpeg"])
def test_a_picture_is_a_slide_once_it_has_a_scale(tmp_path, name):
    Image.fromarray(SCENE).save(path := tmp_path / name, dpi=(5080, 5080))
    with pytest.raises(SlideError, match=r"no µm/px.*--mpp"):
        open_slide(path)
    np.testing.assert_array_equal(whole(path, fallback_mpp=1), np.asarray(Image.open(path)))
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(SlideError, match="truncated"):
        open_slide(path, mpp=1)


def test_a_pictures_transparent_part_is_white_and_a_grey_one_is_refused(tmp_path):
    rgba = np.dstack([SCENE, np.full(SCENE.shape[:2], 255, np.uint8)])
    rgba[:, :100] = 0
    Image.fromarray(rgba).save(path := tmp_path / "a.png")
    assert (whole(path, mpp=1) == np.where(rgba[..., 3:], SCENE, 255)).all()
    Image.fromarray(PLANES[0]).save(path)
    with pytest.raises(SlideError, match="greyscale"):
        open_slide(path, mpp=1)


@pytest.mark.parametrize(("offsets", "sharp"), [((0, 1, 2), 0), ((-2, -1, 0), 2), ([None] * 3, 1)])
def test_a_z_stack_gives_the_plane_in_focus(tmp_path, offsets, sharp):
    with tifffile.TiffWriter(path := tmp_path / "a.svs") as file:
        for plane, offset in enumerate(offsets):
            text = APERIO + ("" if offset is None else f"|OffsetZ = {offset}")
            for step in (1, 4):
                rgb = SCENE[::step, ::step] // (1 if plane == sharp else 2)
                file.write(rgb, tile=(240, 240), description=text, metadata=None)
    np.testing.assert_array_equal(whole(path), SCENE)
    np.testing.assert_array_equal(whole(path, 1), SCENE[::4, ::4])
    assert notes_on(geometry(path)) == ["It is a z-stack: one of its 3 focal planes is read."]


def test_coarse_tiles_over_an_empty_one_are_redrawn_as_by_openslide(tmp_path):
    options = {"tile": (128, 128), "description": APERIO, "metadata": None, "photometric": "rgb"}
    coarse = synthetic.reduced(SCENE, 2).copy()
    coarse[:128, :128] = (0, 255, 0)
    with tifffile.TiffWriter(path := tmp_path / "a.svs") as file:
        sparse = tiles(SCENE, 128, lambda *at: at == (0, 0))
        file.write(sparse, shape=SCENE.shape, dtype="uint8", compression="jpeg", **options)
        file.write(coarse, compression="jpeg", **options)
    for level in (0, 1):
        np.testing.assert_array_equal(whole(path, level), by_openslide(path, level))
    assert (whole(path, 1)[:60, :60] == 255).all()
    assert np.abs(whole(path, 1)[64:128, 64:128] - 1.0 * SCENE[128:256:2, 128:256:2]).mean() < 20


def test_a_sparse_tiff_has_openslides_bounds(tmp_path):
    sparse = tiles(SCENE, 128, lambda row, column: row < 1 or column < 2 + (row == 1))
    path = tmp_path / "a.tif"
    tifffile.imwrite(
        path, sparse, shape=SCENE.shape, dtype="uint8", tile=(128, 128), compression="jpeg"
    )
    with openslide.OpenSlide(path) as slide:
        theirs = tuple(int(slide.properties[f"openslide.bounds-{axis}"]) for axis in "xy")
    assert geometry(path, mpp=1).bounds_origin == theirs == (256, 128)
    np.testing.assert_array_equal(whole(path, mpp=1), by_openslide(path))


def filled(value, scanned=np.s_[70:450, 101:650]):
    rgb = np.full_like(SCENE, value)
    rgb[scanned] = np.maximum(SCENE, 60)[scanned]
    rgb[200:240, 300:340] = value  # a field that the scanner skipped
    rgb[300:310, 400:410] = 0  # pigment
    return rgb


def test_black_fill_is_white_in_whatever_box_it_is_read(tmp_path):
    path = synthetic.write_svs(tmp_path / "a.svs", filled(0), 1, compression="zlib")
    with open_slide(path) as slide:
        assert notes_on(slide.geometry) == ["Its unscanned area is black, and is read as white."]
        everything = Box(0, 0, 768, 512)
        for box in [everything, *everything.split(103, 67), Box(339, 239, 341, 241)]:
            assert (slide.reader.read(0, box).rgb == filled(255)[box.within(everything)]).all()


def test_jpegs_noise_along_black_fill_is_white_too(tmp_path):
    path = synthetic.write_svs(tmp_path / "a.svs", filled(0), 1)
    unscanned = (filled(255) == 255).all(axis=2)
    assert by_openslide(path)[unscanned].max() > 10
    assert (whole(path)[unscanned] == 255).all(axis=1).mean() > 0.999


def test_black_inside_a_slide_and_around_fluorescence_stays_black(tmp_path):
    inked, glowing = SCENE.copy(), np.zeros_like(SCENE)
    inked[100:300, 100:300] = 0
    glowing[100:300, 100:300, 1] = SCENE[:200, :200, 0]
    for rgb in (inked, glowing):
        path = synthetic.write_svs(tmp_path / "a.svs", rgb, 1, compression="zlib")
        np.testing.assert_array_equal(whole(path), rgb)


@pytest.mark.parametrize(
    ("power", "mpp", "odd"),
    [(20, 0.5, False), (40, 0.23, False), (40, 0.5, True), (20, 0.25, True)],
)
def test_a_lens_that_contradicts_the_scale_is_noted(tmp_path, power, mpp, odd):
    path = synthetic.write_svs(tmp_path / "a.svs", SCENE[:64], mpp, power=power)
    assert (geometry(path).objective_power, geometry(path).mpp[0]) == (power, mpp)
    assert ["objective lens" in note for note in notes_on(geometry(path))] == [True] * odd
    assert notes_on(geometry(path, mpp=mpp)) == []


@pytest.mark.parametrize("name", ["a.svs", "a.tif", "a.png", "0000.dcm"])
def test_an_icc_profile_is_noted_and_not_applied(tmp_path, name):
    profile, path = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")), tmp_path / name
    for icc in (None, profile.tobytes()):
        if name == "a.png":
            Image.fromarray(SCENE).save(path, icc_profile=icc)
        elif name == "0000.dcm":
            image = pydicom.dcmread(
                synthetic.write_dicom(tmp_path, SCENE, 1, downsamples=[1]) / name
            )
            if icc:
                image.OpticalPathSequence = [pydicom.Dataset()]
                image.OpticalPathSequence[0].ICCProfile = icc
            image.save_as(path)
        else:
            text = APERIO if name == "a.svs" else ""
            tifffile.imwrite(path, SCENE, tile=(128, 128), description=text, iccprofile=icc)
        notes = notes_on(geometry(path, mpp=1))
        assert notes == ["Its ICC colour profile is not applied."] * bool(icc)
        np.testing.assert_array_equal(whole(path, mpp=1), SCENE)


def test_rle_dicom_names_its_transfer_syntax(tmp_path):
    path = synthetic.write_dicom(tmp_path, SCENE[:128, :256], 0.5, downsamples=[1]) / "0000.dcm"
    image = pydicom.dcmread(path)
    image.compress(pydicom.uid.RLELossless, encoding_plugin="pydicom")
    image.save_as(path)
    with pytest.raises(SlideError, match=r"transfer syntax is RLE Lossless.*Convert it"):
        open_slide(path)


def write_czi(path, rgb, compression):
    """One tile, in the layout of Zeiss's specification. Only its header says `compression`."""

    def segment(kind, data):
        return struct.pack("<16sqq", kind, len(data), len(data)) + data

    height, width = rgb.shape[:2]
    axes = [(b"X", width), (b"Y", height), (b"S", 1), (b"C", 1)]
    entry = struct.pack("<2siqii6xi", b"DV", 3, 544, 0, compression, len(axes))
    entry += b"".join(struct.pack("<4siifi", name, 0, size, 0, size) for name, size in axes)
    head = (struct.pack("<iiq", 0, 0, rgb.size) + entry).ljust(256, b"\0")
    tile = segment(b"ZISRAWSUBBLOCK", head + rgb[..., ::-1].tobytes())
    directory = segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", 1) + entry)
    xml = (
        f"<ImageDocument><Metadata><Information><Image><SizeX>{width}</SizeX><SizeY>{height}"
        "</SizeY><SizeS>1</SizeS></Image></Information></Metadata></ImageDocument>"
    ).encode()
    metadata = segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
    parts = [tile, directory, metadata, segment(b"ZISRAWATTDIR", bytes(256))]
    places = struct.pack("<i48xqq4xq", 1, *544 + np.cumsum([len(part) for part in parts[:3]]))
    path.write_bytes(segment(b"ZISRAWFILE", places.ljust(512, b"\0")) + b"".join(parts))
    return path


def test_a_czi_is_read_or_gets_its_cause(tmp_path):
    path = write_czi(tmp_path / "a.czi", SCENE, 0)
    np.testing.assert_array_equal(whole(path, mpp=1), SCENE)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(SlideError, match="truncated"):
        open_slide(path, mpp=1)
    with pytest.raises(SlideError, match=r"JPEG XR, which cannot be read. Convert it"):
        open_slide(write_czi(path, SCENE, 4), mpp=1)


def test_a_mirax_slide_without_one_of_its_files_says_so(tmp_path):
    path = synthetic.write_mirax(tmp_path / "a.mrxs", SCENE[:256, :256], 1)
    (tmp_path / "a/Data0000.dat").unlink()
    with pytest.raises(SlideError, match="belongs to it is missing"):
        open_slide(path)


@pytest.mark.parametrize(
    "name", ["vips-planes.ome.tif", "bgr-planes.ome.tif", "imagej.tif", "z-stack.svs"]
)
def test_the_samples_show_the_scene_of_plain_svs(samples, name):
    found, plain = whole(samples / "faults" / name), by_openslide(samples / "faults/plain.svs")
    assert geometry(samples / "faults" / name).mpp == pytest.approx((1, 1))
    assert np.abs(found - 1.0 * plain).mean(axis=(0, 1)).max() < 6  # each has its own JPEG noise


def test_the_black_fill_sample_has_the_pixels_of_the_white_one(samples):
    white = by_openslide(samples / "faults/white-fill.svs")
    np.testing.assert_array_equal(whole(samples / "faults/black-fill.svs"), white)


def test_a_dicom_focal_stack_is_called_one(tmp_path):
    path = synthetic.write_dicom(tmp_path, SCENE[:128, :256], 0.5, downsamples=[1]) / "0000.dcm"
    image = pydicom.dcmread(path)
    image.TotalPixelMatrixColumns, image.TotalPixelMatrixFocalPlanes = 128, 2
    image.save_as(path)
    with pytest.raises(SlideError, match="focal stack"):
        open_slide(path)
