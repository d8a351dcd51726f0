"""Matches the annotation files in a folder to slides, by name."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from featstore.annotations.shapes import AnnotationError
from featstore.tables.slide_ids import SlideNames
from featstore.text import some

EXTENSIONS = (".geojson", ".json", ".xml", ".ndpa")

# Only these words: any other ending, such as the `_2` of `s1_2.xml`, may be part of another id.
_ENDING = re.compile(r"[-_. ]+(annotation|segmentation|outline|region|roi)s?$", re.IGNORECASE)


@dataclass(frozen=True)
class Matches:
    """`files` maps slide ids to their file. `unmatched` are the files that name no slide."""

    files: dict[str, Path]
    unmatched: list[Path]


def find_annotations(folder: str | os.PathLike[str], slide_ids: Iterable[str]) -> Matches:
    """Search a folder and those below it. Each file must fit one slide, and each slide one file."""
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise AnnotationError(f"{folder} is not a folder. Give the folder of annotation files.")
    names = SlideNames(slide_ids)
    files, unmatched, clashes = defaultdict(list), [], []
    for path in _walk(folder):
        slides = names.find(path.stem) or names.find(_ENDING.sub("", path.stem))
        if len(slides) == 1:
            files[slides[0]].append(path)
        elif slides:
            clashes.append(f"{path} fits the slides {some(slides)}")
        else:
            unmatched.append(path)
    clashes += [f"slide {slide} has {some(own)}" for slide, own in files.items() if len(own) > 1]
    if clashes:
        raise AnnotationError(
            f"Cannot tell which annotation file belongs to which slide: {some(clashes)}. "
            "Keep one file per slide, named with the slide's full id. Nothing was done."
        )
    return Matches({slide: files[slide][0] for slide in sorted(files)}, unmatched)


def _walk(root: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise AnnotationError(f"Cannot search {error.filename}: {error.strerror}. Check access.")

    for folder, folders, names in os.walk(root, onerror=refuse):
        if "zarr.json" in names:  # a store, which is full of JSON files
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if not name.startswith(".") and name.lower().endswith(EXTENSIONS):
                yield Path(folder, name)
