"""Where each part of a store lives."""

import re
from urllib.parse import quote, unquote

import xxhash

from featstore.errors import SettingsError

GROUPS = ("slides", "outlines", "failures", "claims", "probe")
PENDING = "pending"
REMOVED, RENAMED = "removed", "renamed"
OUTLINES = "outlines.json"
LABELS = "labels.csv"

_MAX_KEY = 200  # file systems stop at 255 bytes, and a lock adds a suffix


def slide_key(slide_id: str) -> str:
    """A slide's folder name: safe on disks, in URLs and as the name of a Zarr node."""
    if not isinstance(slide_id, str) or not slide_id.strip():
        raise SettingsError(f"A slide id must be text that is not blank, not {slide_id!r}.")
    key = quote(slide_id, safe="", errors="backslashreplace").replace("~", "%7E")
    key = re.sub(r"^\.|\.$|^_(?=_)|^z(?=arr\.json$)", lambda m: f"%{ord(m[0]):02X}", key)
    if len(key) > _MAX_KEY:
        key = f"{key[: _MAX_KEY - 33]}~{xxhash.xxh3_128_hexdigest(key.encode())}"
    return key


def encoder_file(name: str) -> str:
    """Where a packed store or model keeps the weights of a feature set."""
    return f"encoders/{name}.safetensors"


def renaming_file(old_id: str) -> str:
    """Named by a digest, since a mistyped id may say more than it should."""
    return f"{RENAMED}/{xxhash.xxh3_128_hexdigest(slide_key(old_id).encode())}"


def key_label(key: str) -> str:
    """What to call a slide whose record cannot be read."""
    return unquote(key)
