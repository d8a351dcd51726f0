"""Slide ids, and the other ways in which tables and annotation files name a slide."""

import re
from collections import defaultdict
from collections.abc import Iterable

from featstore.patient_ids import tcga_barcode
from featstore.tables.csv_files import by_cell
from featstore.text import normalise

# The double extensions come first, so that they are tried before their last part.
SLIDE_EXTENSIONS = (
    *(".ome.tif", ".ome.tiff", ".ome.btf", ".svs", ".tif", ".tiff", ".btf", ".ndpi", ".vms"),
    *(".vmu", ".scn", ".mrxs", ".svslide", ".bif", ".czi", ".dcm", ".avs", ".qptiff"),
)
PICTURE_EXTENSIONS = (".png", ".jpg", ".jpeg")
_SUFFIXES = "|".join(map(re.escape, SLIDE_EXTENSIONS + PICTURE_EXTENSIONS))

_EXTENSION = re.compile(f"(?<=.)({_SUFFIXES})$", re.IGNORECASE)
_TCGA_UUID = re.compile(r"[._-][0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$")
_TCGA_GROUPS = (12, 15, 16)  # how long the barcodes of a patient, a sample and a vial are


def slide_id(file_name: str) -> str:
    """A slide file's name without its slide extension, and otherwise as it was typed."""
    return _EXTENSION.sub("", file_name)


class SlideNames:
    """Finds slides by the names that people give them."""

    def __init__(self, slide_ids: Iterable[str]) -> None:
        ids = sorted(set(slide_ids))
        self._ids = by_cell({slide: slide for slide in ids})
        self._folded: dict[str, list[str]] = defaultdict(list)
        self._barcodes: dict[str, list[str]] = defaultdict(list)
        self._groups: dict[str, list[str]] = defaultdict(list)
        for slide in ids:
            key = normalise(slide_id(slide))
            self._folded[key].append(slide)
            if tcga_barcode(key):
                self._barcodes[_TCGA_UUID.sub("", key)].append(slide)
                for prefix in {key[:length] for length in _TCGA_GROUPS}:
                    self._groups[prefix].append(slide)

    def find(self, name: str) -> list[str]:
        """The slides that `name` fits best. More than one means that it is ambiguous.

        An id is tried as typed, then without folders and extension, then in any letter case, and
        last as a TCGA barcode with the file's UUID missing on one side.
        """
        file_name = name.replace("\\", "/").rpartition("/")[2]
        stem = slide_id(file_name)
        for exact in (name, slide_id(name), file_name, stem):
            if exact in self._ids:
                return [self._ids[exact]]
        key = normalise(stem)
        if found := self._folded.get(key) or self._barcodes.get(key):
            return found
        return self._folded.get(_TCGA_UUID.sub("", key), []) if tcga_barcode(key) else []

    def under(self, barcode: str) -> list[str]:
        """All slides of the TCGA patient, sample or vial with this barcode."""
        return self._groups.get(normalise(barcode), [])
