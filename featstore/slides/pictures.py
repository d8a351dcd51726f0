"""PNG and JPEG pictures as small slides. They are decoded whole, and their dpi is not a scale."""

from pathlib import Path

import numpy as np
from PIL import ImageFile, JpegImagePlugin, PngImagePlugin

from featstore.errors import SlideError
from featstore.slides.reader import ArrayReader, Opened, on_white

MAX_PIXELS = 200_000_000

# These are opened directly, since `Image.open` has a size limit of its own that is process-wide.
_FORMATS: dict[bytes, type[ImageFile.ImageFile]] = {
    b"\x89PN": PngImagePlugin.PngImageFile,
    b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
}


def open_picture(path: Path) -> Opened:
    with path.open("rb") as file:
        if (kind := _FORMATS.get(file.read(3))) is None:
            raise SlideError("It is not a PNG or JPEG, whatever its name says. Save it as one.")
        file.seek(0)
        try:
            image = kind(file)
            return Opened(ArrayReader(_rgb(image)), None, icc_profile="icc_profile" in image.info)
        except (OSError, SyntaxError, ValueError) as error:  # Pillow's three ways to say so
            raise SlideError("The picture is truncated or corrupt. Copy it again.") from error


def _rgb(image: ImageFile.ImageFile) -> np.ndarray:
    if image.width * image.height > MAX_PIXELS:
        raise SlideError(
            f"It has {image.width:,} × {image.height:,} px, and the limit for a PNG or JPEG is "
            f"{MAX_PIXELS:,} px. Save it as a tiled TIFF."
        )
    if image.mode not in ("RGB", "RGBA", "P", "CMYK"):
        raise SlideError("It is a greyscale picture. Give a brightfield picture in colour.")
    if image.has_transparency_data:
        return on_white(image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
