"""Taking slides, patients and feature sets out of a store, and correcting a slide's id."""

from featstore.edit.removing import Removed, remove
from featstore.edit.renaming import rename

__all__ = ["Removed", "remove", "rename"]
