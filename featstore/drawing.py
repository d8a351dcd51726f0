"""Lettering for pictures, pictures inside pages, and PNG files that name their command."""

import base64
import io
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from PIL import Image, ImageFont, PngImagePlugin

INK = (30, 35, 42)


@cache
def font(size: int = 14) -> ImageFont.FreeTypeFont:
    """DejaVu Sans, from the files of matplotlib, which is slow to import."""
    package = find_spec("matplotlib")
    assert package and package.origin
    fonts = Path(package.origin).with_name("mpl-data") / "fonts" / "ttf"
    return ImageFont.truetype(fonts / "DejaVuSans.ttf", size)


def legible(text: str) -> str:
    """With escapes such as \\r or \\u80c3 for what the font would draw as a box, or not at all."""
    return "".join(c if _drawable(c) else c.encode("unicode_escape").decode() for c in text)


@cache
def _drawable(character: str) -> bool:
    box = bytes(font().getmask("\U0010ffff"))  # no font has this one
    return character.isprintable() and bytes(font().getmask(character)) != box


def data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def jpeg_url(picture: Image.Image, **options: int) -> str:
    """`options` are those of Pillow's JPEG writer."""
    picture.save(data := io.BytesIO(), "jpeg", **options)
    return data_url("image/jpeg", data.getvalue())


def png(picture: Image.Image, software: str) -> bytes:
    notes, data = PngImagePlugin.PngInfo(), io.BytesIO()
    notes.add_text("Software", software)
    picture.save(data, "png", compress_level=1, pnginfo=notes)
    return data.getvalue()


def software_of(path: Path) -> str | None:
    with PngImagePlugin.PngImageFile(path) as picture:
        return picture.info.get("Software")
