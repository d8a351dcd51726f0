"""Zarr stores of embeddings. docs/store-format.md describes what is on disk."""

from featstore.store.creation import create_store
from featstore.store.health import StoreInfo, Verification, info, verify
from featstore.store.records import Geometry, Outline, SlideRecord
from featstore.store.slide import StoredSlide
from featstore.store.space import FeatureSpace
from featstore.store.store import Store, StoreLike, open_store

__all__ = [
    "FeatureSpace",
    "Geometry",
    "Outline",
    "SlideRecord",
    "Store",
    "StoreInfo",
    "StoreLike",
    "StoredSlide",
    "Verification",
    "create_store",
    "info",
    "open_store",
    "verify",
]
