"""Weights files, read without running code, and the hash of their tensors."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from featstore.errors import FeatstoreError

SUFFIXES = (".safetensors", ".pth", ".pt", ".ckpt", ".bin", ".pth.tar")


def read_tensors(path: Path) -> dict[str, Tensor]:
    """All tensors of a file. The keys of nested dictionaries are joined with dots."""
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        return _flatten(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # an unpickler raises nearly anything on a foreign file
        raise FeatstoreError(
            f"Cannot read {path} as weights: it is damaged, is another kind of file, or holds "
            "Python objects, which are never run. Give a safetensors file or a plain state dict."
        ) from error


def read_metadata(path: Path) -> dict[str, str]:
    """That of a safetensors file. Other files, and damaged ones, have none."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (safetensors.SafetensorError, OSError):
        return {}


def weights_digest(tensors: Mapping[str, Tensor]) -> str:
    """SHA-256 of each name and then its float32 values, in the order of the names."""
    digest = hashlib.sha256()
    for key in sorted(tensors):
        digest.update(key.encode())
        digest.update(_values(tensors[key]).data)
    return digest.hexdigest()


def require_finite(tensors: Mapping[str, Tensor], name: str) -> None:
    for key, tensor in tensors.items():
        if not np.isfinite(_values(tensor)).all():
            raise FeatstoreError(f"In {name}, {key} holds NaN or infinity. Give sound weights.")


def _values(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().float().contiguous().numpy()


def _flatten(content: Any, prefix: str = "") -> dict[str, Tensor]:
    if isinstance(content, Tensor):
        return {prefix.removesuffix("."): content}
    children = content.items() if isinstance(content, Mapping) else ()
    return {k: v for key, child in children for k, v in _flatten(child, f"{prefix}{key}.").items()}
