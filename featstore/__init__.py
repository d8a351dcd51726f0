"""Encode whole-slide images once, then experiment in seconds."""

from typing import TYPE_CHECKING, Any

from featstore.errors import FeatstoreError

if TYPE_CHECKING:
    from featstore.store import create_store, info, open_store, verify

__all__ = ["FeatstoreError", "create_store", "info", "open_store", "verify"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `featstore --help` does not wait for NumPy and Zarr.
    if name in __all__:
        import featstore.store

        return getattr(featstore.store, name)
    raise AttributeError(f"module 'featstore' has no attribute {name!r}")
