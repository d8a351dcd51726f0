"""Bags of vectors in `.pt`, `.npy`, `.npz` and `.h5` files, with or without coordinates."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from featstore.exchange.feature_files import FeatureFileError, checked_dataset
from featstore.text import some

FEATURE_KEYS = ("features", "feats", "embeddings", "vectors", "arr_0")
COORDINATE_KEYS = ("coords", "coordinates")

_Arrays = tuple[np.ndarray, np.ndarray | None]


def read_bag(path: Path) -> _Arrays:
    """(N, D) features, and (N, 2) float64 coordinates if the file has them."""
    try:
        features, coords = READERS[path.suffix.lower()](path)
        features = _rows(features, "features")
        if coords is None:
            return features, None
        coords = _rows(coords, "coordinates")
        if coords.shape != (len(features), 2):
            raise ValueError(f"its features are {features.shape}, but its coords {coords.shape}")
        if not np.isfinite(coords).all():
            raise ValueError("its coordinates hold NaN or infinity")
        if len(coords) > 1 and (coords == coords[0]).all():  # a placeholder, usually of zeros
            return features, None
        return features, coords.astype(np.float64)
    except Exception as error:  # these libraries raise nearly anything on a foreign file
        cause = " ".join(str(error).split("\n")[:3]).rstrip(".") or type(error).__name__
        raise FeatureFileError(
            f"Cannot read {path} as vectors: {cause}. Save one array of shape (N, D) for each "
            "slide, alone or as `features` beside `coords`."
        ) from error


def _rows(values: np.ndarray, what: str) -> np.ndarray:
    """A single vector is a bag of one row, and a batch of one slide is that slide."""
    if values.ndim == 1 or (values.ndim == 3 and len(values) == 1):
        values = np.atleast_2d(values[0] if values.ndim == 3 else values)
    if values.ndim != 2 or not values.shape[1] or values.dtype.kind not in "fiu":
        raise ValueError(f"its {what} are {values.dtype} of shape {values.shape}")
    return values


def _named(keys: Collection[Any], read: Callable[[str], np.ndarray]) -> _Arrays:
    coords = next((key for key in COORDINATE_KEYS if key in keys), None)
    others = [key for key in keys if key not in COORDINATE_KEYS]
    features = [key for key in FEATURE_KEYS if key in keys] or others
    if len(features) != 1 or (features == ["arr_0"] and len(others) > 1):
        raise ValueError(f"its features cannot be told among {some(map(str, keys)) or 'nothing'}")
    return read(features[0]), read(coords) if coords else None


def _read_torch(path: Path) -> _Arrays:
    import pickle

    import torch

    def array(tensor: Any) -> np.ndarray:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"it holds a {type(tensor).__name__} in place of a tensor")
        if tensor.numel() * tensor.element_size() > tensor.untyped_storage().nbytes():
            raise ValueError(f"it declares the shape {tuple(tensor.shape)}, which it cannot hold")
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()

    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError("it is damaged or holds Python objects, which are never run") from error
    if isinstance(content, Mapping):
        return _named(content.keys(), lambda key: array(content[key]))
    return array(content), None


def _read_numpy(path: Path) -> _Arrays:
    with path.open("rb") as file:
        try:
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return content, None
            return _named(content.files, content.__getitem__)
        except ValueError as error:
            if "pickle" in str(error):  # NumPy's message would advise to allow them
                raise ValueError("it is damaged or holds Python objects") from error
            raise


def _read_hdf5(path: Path) -> _Arrays:
    import h5py

    with h5py.File(path, "r", locking=False) as file:
        return _named(list(file), lambda key: checked_dataset(file, key)[...])


READERS = {
    ".pt": _read_torch,
    ".pth": _read_torch,
    ".npy": _read_numpy,
    ".npz": _read_numpy,
    ".h5": _read_hdf5,
    ".hdf5": _read_hdf5,
}
