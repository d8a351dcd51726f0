"""Why OpenSlide cannot open a file, in words that hold no path and no text from the file."""

import re
from pathlib import Path

from openslide import OpenSlideError

from featstore.errors import SlideError

_CONVERT = "Convert it to a pyramidal OME-TIFF, for example with QuPath or Bio-Formats."
_ONE_PLANE = "Export one plane of it as a pyramidal OME-TIFF."
_BRIGHTFIELD = "Give a brightfield scan in 8-bit RGB."

# By OpenSlide's messages. The first that fits counts.
_CAUSES = {
    "No such file|cannot find the": (
        "A file that belongs to it is missing. Copy the slide again, with its folder."
    ),
    "Permission denied": "A file that belongs to it cannot be read. Check its permissions.",
    "Short read|[Ee]nd of file|Couldn't seek|Cannot seek": (
        "The file is truncated: part of it is missing. Copy it again."
    ),
    "JPEG XR compression": f"It is compressed with JPEG XR, which cannot be read. {_CONVERT}",
    "ompression.* not supported|Unsupported TIFF compression": (
        f"Its compression is one that OpenSlide does not read. {_CONVERT}"
    ),
    'ImageDepth|FocalPlanes|subblock dimension "Z"': (
        f"It is a focal stack (z-stack), which cannot be read in this format. {_ONE_PLANE}"
    ),
    "Unrecognized subblock dimension": f"It holds a series of images. {_ONE_PLANE}",
    "Pixel type|subblock channel|SamplesPerPixel|BitsAllocated|BitsStored|Can't find main image": (
        f"It holds no 8-bit RGB image, as in fluorescence and greyscale scans. {_BRIGHTFIELD}"
    ),
    "photometric interpretation|PlanarConfiguration": (
        f"Its colours are stored in a way that OpenSlide does not read. {_CONVERT}"
    ),
    "dissimilar main images": (
        "It holds regions that were scanned at different resolutions. Export each to its own file."
    ),
    "[Uu]nsupported(?! or missing)|not supported": (
        f"It uses a variant of its format that OpenSlide does not read. {_CONVERT}"
    ),
}


def openslide_failure(path: Path, vendor: str, error: OpenSlideError) -> SlideError:
    message = str(error).replace(str(path.with_suffix("")), "")  # a name must not pass for a cause
    if syntax := re.search(r"Unsupported transfer syntax ([0-9.]+)", message):
        return SlideError(
            f"Its DICOM transfer syntax is {_syntax_name(syntax[1])}, and OpenSlide reads only "
            f"baseline JPEG, JPEG 2000 and uncompressed explicit VR. {_CONVERT}"
        )
    unknown = (
        f"OpenSlide takes it for a slide in the {vendor} format, but cannot open it. If other "
        f"viewers cannot either, copy it again. Otherwise: {_CONVERT}"
    )
    causes = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, message))
    return SlideError(next(causes, unknown))


def _syntax_name(uid: str) -> str:
    from pydicom.uid import UID_dictionary  # slow to load, and few archives need it

    return UID_dictionary[uid][0] if uid in UID_dictionary else "a private one"
