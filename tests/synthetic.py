"""Synthetic pictures, and writers that save them the way scanners do."""

import io
import struct

import numpy as np
import pydicom
import tifffile
from PIL import Image
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, VLWholeSlideMicroscopyImageStorage, generate_uid

STAINS = np.array([[0.65, 0.70, 0.29], [0.16, 0.93, 0.33]])
STAINS /= np.linalg.norm(STAINS, axis=1, keepdims=True)


def clouds(rng, height, width, grain):
    coarse = rng.random((height // grain + 2, width // grain + 2), dtype=np.float32)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def tissue(height, width, seed=0, *, strength=(1, 1), grain=8):
    """Blots of haematoxylin in mottled eosin."""
    rng = np.random.default_rng(seed)
    nuclei = np.clip(6 * (clouds(rng, height, width, grain) - 0.7), 0, 1)
    eosin = (0.3 + 0.7 * clouds(rng, height, width, 5 * grain).clip(0, 1)) * (1 - nuclei)
    amounts = np.dstack([1.6 * strength[0] * nuclei, strength[1] * eosin])
    return (255 * np.exp(-amounts @ STAINS.astype(np.float32))).round().astype(np.uint8)


def glass(height, width, colour=(244, 244, 244)):
    return np.full((height, width, 3), colour, np.uint8)


def reduced(rgb, factor):
    """Block means, with the size rounded down as Aperio does."""
    height, width = (side // factor * factor for side in rgb.shape[:2])
    return np.asarray(Image.fromarray(rgb[:height, :width]).reduce(factor))


def write_svs(path, rgb, mpp, *, downsamples=(1,), compression="jpeg", power=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    description = "Aperio Image Library\nsynthetic|Filename = SCANNERTEXT"
    description += f"|AppMag = {power}" if power else ""
    with tifffile.TiffWriter(path) as file:
        for downsample in downsamples:
            file.write(
                reduced(rgb, downsample),
                tile=(240, 240),
                photometric="rgb",
                compression=compression,
                description=description + (f"|MPP = {mpp}" if mpp else ""),
                metadata=None,
            )
    return path


def corrupt_tile(path, index, page=0):
    """Zero the second half of a tile, which a lenient JPEG decoder would pass."""
    with tifffile.TiffFile(path) as file:
        offset, count = file.pages[page].dataoffsets[index], file.pages[page].databytecounts[index]
    with path.open("r+b") as file:
        file.seek(offset + count // 2)
        file.write(bytes(count - count // 2))


def write_mirax(path, rgb, mpp, *, scanned=lambda column, row: True):
    """A one-level MIRAX slide of 256 px PNG tiles. Tiles that were not `scanned` are absent."""
    folder = path.with_suffix("")
    folder.mkdir(parents=True)
    path.write_bytes(b"preview")
    down, across = (side // 256 for side in rgb.shape[:2])
    data, entries = io.BytesIO(), []
    for row, column in np.ndindex(down, across):
        if scanned(column, row):
            tile = io.BytesIO()
            Image.fromarray(rgb[row * 256 :, column * 256 :][:256, :256]).save(tile, "PNG")
            entries += [row * across + column, data.tell(), data.write(tile.getvalue()), 0]
    (folder / "Data0000.dat").write_bytes(data.getvalue())
    head = b"01.02" + b"0" * 32
    at = len(head)
    numbers = [at + 8, 0, at + 12, 0, at + 20, len(entries) // 4, 0, *entries]
    (folder / "Index.dat").write_bytes(head + struct.pack(f"<{len(numbers)}i", *numbers))
    (folder / "Slidedat.ini").write_text(
        f"[GENERAL]\nSLIDE_VERSION=1.9\nSLIDE_ID={'0' * 32}\nOBJECTIVE_MAGNIFICATION=20\n"
        f"IMAGENUMBER_X={across}\nIMAGENUMBER_Y={down}\n"
        "[HIERARCHICAL]\nHIER_COUNT=1\nNONHIER_COUNT=1\nINDEXFILE=Index.dat\n"
        "HIER_0_NAME=Slide zoom level\nHIER_0_COUNT=1\nHIER_0_VAL_0_SECTION=LEVEL\n"
        "NONHIER_0_NAME=Other\nNONHIER_0_COUNT=1\nNONHIER_0_VAL_0=Other\n"
        "[DATAFILE]\nFILE_COUNT=1\nFILE_0=Data0000.dat\n"
        "[LEVEL]\nIMAGE_CONCAT_FACTOR=0\nOVERLAP_X=0\nOVERLAP_Y=0\nIMAGE_FORMAT=PNG\n"
        f"MICROMETER_PER_PIXEL_X={mpp}\nMICROMETER_PER_PIXEL_Y={mpp}\n"
        "IMAGE_FILL_COLOR_BGR=0\nDIGITIZER_WIDTH=256\nDIGITIZER_HEIGHT=256\n"
    )
    return path


def write_dicom(folder, rgb, mpp, *, downsamples=(1, 2), prefix=""):
    """One series with a file per level, in 128 px tiles."""
    folder.mkdir(parents=True, exist_ok=True)
    series = generate_uid()
    for number, downsample in enumerate(downsamples):
        level = reduced(rgb, downsample)
        height, width = level.shape[:2]
        tiles = level.reshape(height // 128, 128, width // 128, 128, 3).swapaxes(1, 2)
        image = Dataset()
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        image.SOPClassUID = VLWholeSlideMicroscopyImageStorage
        image.SOPInstanceUID, image.SeriesInstanceUID = generate_uid(), series
        image.ImageType = ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"]
        image.DimensionOrganizationType = "TILED_FULL"
        image.set_pixel_data(tiles.reshape(-1, 128, 128, 3), "RGB", 8, generate_instance_uid=False)
        image.TotalPixelMatrixColumns, image.TotalPixelMatrixRows = width, height
        measures, shared = Dataset(), Dataset()
        measures.PixelSpacing = [f"{mpp * downsample / 1000:g}"] * 2
        shared.PixelMeasuresSequence = [measures]
        image.SharedFunctionalGroupsSequence = [shared]
        pydicom.dcmwrite(folder / f"{prefix}{number:04}.dcm", image, enforce_file_format=True)
    return folder
