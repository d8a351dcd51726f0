"""From the paths that a user gives to a list of slides, each with an id of its own."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import xxhash

from featstore.errors import FeatstoreError
from featstore.tables.slide_ids import PICTURE_EXTENSIONS, SLIDE_EXTENSIONS, slide_id

UNREADABLE_SLIDES = (".vsi", ".isyntax", ".kfb", ".sdpc")
"""These are listed too, so that they fail by name and are not passed over."""

_EXTENSIONS = sorted(SLIDE_EXTENSIONS + PICTURE_EXTENSIONS)
_WHOLE_BYTES, _SAMPLES, _SAMPLE_BYTES = 32 << 20, 128, 32 << 10


@dataclass(frozen=True)
class SlideSource:
    """A slide to read. `series` lists the files of a DICOM slide; `mpp` replaces the file's."""

    id: str
    path: Path
    series: tuple[Path, ...] = ()
    mpp: float | None = None
    annotation: Path | None = None
    patient: str | None = None
    annotation_origin: str | None = None

    @cached_property
    def files(self) -> list[Path]:
        """The files that hold the slide's pixels."""
        folder, suffix = self.path.with_suffix(""), self.path.suffix.lower()
        if suffix == ".mrxs" and folder.is_dir():
            return [path for path in folder.iterdir() if path.suffix.lower() == ".dat"]
        if suffix in (".vms", ".vmu"):  # an index of `key=value` lines, which names the images
            lines = self.path.read_text("utf-8", errors="replace").splitlines()
            names = {line.partition("=")[2].strip() for line in lines}
            return [self.path, *(p for p in self.path.parent.iterdir() if p.name in names)]
        return list(self.series) or [self.path]

    @cached_property
    def size(self) -> int:
        """In bytes; 0 if the files cannot be read."""
        try:
            return sum(path.stat().st_size for path in self.files)
        except OSError:
            return 0

    def stamp(self) -> str:
        """Changes whenever one of the files is written or replaced. Nothing is read."""
        stats = (path.stat() for path in self.files)
        marks = sorted((s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for s in stats)
        return xxhash.xxh3_64_hexdigest(repr(marks).encode())

    def fingerprint(self) -> str:
        """Identifies the content, whatever the files are called."""
        return xxhash.xxh3_128_hexdigest("".join(sorted(map(_file_digest, self.files))).encode())


def find_slides(
    paths: Iterable[str | os.PathLike[str]],
    *,
    allow_empty: bool = False,
    pictures: bool = True,
    passed_over: list[Path] | None = None,
) -> list[SlideSource]:
    """The slides at `paths`. Folders are searched recursively, and a named file always counts.

    With `pictures`, PNG and JPEG files are the slides of a folder that has no others in or below
    it. Otherwise they are likely thumbnails and photos of labels, and are added to `passed_over`.
    """
    files: list[Path] = []
    for path in (Path(given).expanduser() for given in paths):
        if not (_is_slide(path.name) or path.exists()):
            raise FeatstoreError(f"There is no file or folder {path}. Check the path.")
        found = [path]
        if path.is_dir():
            images = list(_walk(path))
            found = [image for image in images if _is_slide(image.name)] or images * pictures
            if passed_over is not None:
                passed_over += sorted(set(images) - set(found))
        if not (found or allow_empty):
            raise FeatstoreError(
                f"There are no slides in {path} or below it. "
                f"Slides are known by their extension: {' '.join(_EXTENSIONS)}."
            )
        files += found
    return sources_of(files)


def sources_of(files: Iterable[Path]) -> list[SlideSource]:
    """Each file's slide, in the same order. The files of one DICOM series give the same slide."""
    series: dict[Path, dict[str, SlideSource]] = {}
    sources = []
    for path in files:
        source = None
        if path.suffix.lower() == ".dcm" and path.is_file():
            if path.parent not in series:
                series[path.parent] = _dicom_slides(path.parent)
            source = series[path.parent].get(path.name)
        sources.append(source or SlideSource(_readable(slide_id(path.name)), path))
    return sources


def distinct(sources: Iterable[SlideSource]) -> tuple[list[SlideSource], dict[str, str]]:
    """Each slide once; and apart from those, the ids that several files share, with their paths."""
    by_id: dict[str, list[SlideSource]] = defaultdict(list)
    for source in sources:
        # Some disks fold case and accents' forms, and a store has to survive a copy to them.
        same = by_id[unicodedata.normalize("NFC", source.id).casefold()]
        if not any(other.path.resolve() == source.path.resolve() for other in same):
            same.append(source)
    clashes = {g[0].id: ", ".join(str(s.path) for s in g) for g in by_id.values() if len(g) > 1}
    return [group[0] for group in by_id.values() if len(group) == 1], clashes


def _readable(name: str) -> str:
    """A file name's bytes need not be text, and an id must be."""
    return os.fsencode(name).decode("utf-8", "backslashreplace")


def _is_slide(name: str, more: tuple[str, ...] = ()) -> bool:
    return not name.startswith(".") and name.lower().endswith(
        (*SLIDE_EXTENSIONS, *UNREADABLE_SLIDES, *more)
    )


def _walk(root: Path) -> Iterator[Path]:
    """Slide files and pictures."""

    def refuse(error: OSError) -> None:
        raise FeatstoreError(
            f"Cannot search {error.filename}: {error.strerror}. "
            "Change its permissions, or name the folders that can be read."
        )

    seen = set()
    for folder, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        real = Path(folder).resolve()
        if real in seen or "zarr.json" in names:  # a loop of links, or a store
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(f for f in folders if not f.startswith(".") and f != "lost+found")
        yield from (
            Path(folder, name) for name in sorted(names) if _is_slide(name, PICTURE_EXTENSIONS)
        )


def _dicom_slides(folder: Path) -> dict[str, SlideSource]:
    """The slide of each DICOM file in a folder, by the file's name."""
    slides = sorted(path for path in folder.iterdir() if _is_slide(path.name))
    by_series = defaultdict(list)
    for path in (path for path in slides if path.suffix.lower() == ".dcm"):
        with suppress(Exception):  # a file without a series stays a slide of its own, and fails
            by_series[_series_of(path, path.stat().st_ctime_ns)].append(path)
    found: dict[str, SlideSource] = {}
    for files in by_series.values():
        # The files of a series have names such as 0001.dcm, so a folder of its own names it.
        name = (
            folder.resolve().name if len(files) > len(by_series) == 1 else slide_id(files[0].name)
        )
        source = SlideSource(_readable(name), files[0], tuple(files))
        found |= {path.name: source for path in files}
    return found


@lru_cache(maxsize=200_000)  # a watched folder is searched again and again
def _series_of(path: Path, changed: int) -> str:
    import pydicom  # slow to load, and few archives need it

    with path.open("rb") as file:
        # The series' UID comes early; the per-frame lists after it can be huge.
        header = pydicom.filereader.read_partial(file, lambda tag, *_: tag > 0x0020000E)
    return str(header.SeriesInstanceUID)


def _file_digest(path: Path) -> str:
    """A large file is sampled, since extraction itself may read only a sixteenth of it."""
    size = path.stat().st_size
    digest = xxhash.xxh3_128(str(size).encode())
    with path.open("rb") as file:
        if size <= _WHOLE_BYTES:
            digest.update(file.read())
        else:
            for sample in range(_SAMPLES):
                file.seek((size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
