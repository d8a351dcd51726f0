"""Sharing stores and models between labs, and moving features in and out of other tools."""

from featstore.exchange.exporting import Exported, export
from featstore.exchange.importing import import_features
from featstore.exchange.merge_plan import Merged
from featstore.exchange.merging import merge
from featstore.exchange.packing import Packed, pack
from featstore.exchange.slide_adding import Imported

__all__ = ["Exported", "Imported", "Merged", "Packed", "export", "import_features", "merge", "pack"]
