"""A model while it is being trained, and how it replaces an earlier one."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from featstore.errors import ModelError
from featstore.storage.files import MANIFEST
from featstore.storage.folder import Folder
from featstore.storage.outputs import sole_writer
from featstore.store import models
from featstore.store.models import REFERENCE, ROSTER

PROGRESS = "progress"


_OWN_NAMES = {MANIFEST, REFERENCE, ROSTER, "heads", "detectors"} | {
    *("predictions.csv", "repeats.csv", "folds.csv", "metrics.json", "report.html")
}


class Draft:
    """A model in the making, in a hidden folder beside `out`. A killed run leaves it to resume."""

    def __init__(self, out: Path) -> None:
        self.name = str(out)
        self.out = out.expanduser().resolve()
        self._work = self.out.parent / f".{self.out.name}.partial"
        self.root = self._work / "model"
        self.files = Folder(self.root)
        self._check_target()

    def _check_target(self) -> None:
        if self.out in (Path.cwd(), *Path.cwd().parents):
            raise ModelError(f"--out {self.name} holds the current folder. Give a new folder.")
        taken = self.out.exists() and not (self.out.is_dir() and not any(self.out.iterdir()))
        if taken and models.claims(Folder(self.out).read(MANIFEST)) is None:
            raise ModelError(
                f"{self.name} exists and is not a featstore model, so it is left as it is. "
                "Give --out a new folder."
            )

    @contextmanager
    def open(self, job: str | None) -> Iterator[None]:
        """Keeps what an earlier run of the same `job` finished. `None` never resumes."""
        with sole_writer(self.name, self._work / "lock", ModelError):
            self._restore()
            if job is None or self.files.read(f"{PROGRESS}/job") != job.encode():
                self.files.delete("")
                self.files.write({f"{PROGRESS}/job": (job or "").encode()})
            yield
        shutil.rmtree(self._work, ignore_errors=True)

    def commit(self, documents: Mapping[str, bytes]) -> None:
        """Add the last files, and put the model in place. The user's own files in `out` stay."""
        self.files.write(documents)
        self._check_target()
        self.files.delete(PROGRESS)
        if self.out.exists():
            self.out.rename(self._work / "previous")
        self.root.rename(self.out)
        self._restore()

    def _restore(self) -> None:
        """Finish replacing an earlier model, or undo the part of it that a killed run did."""
        previous = self._work / "previous"
        if not previous.exists():
            return
        if not self.out.exists():
            previous.rename(self.out)
            return
        for path in previous.iterdir():
            if path.name not in _OWN_NAMES:
                path.rename(self.out / path.name)
        shutil.rmtree(previous)
