"""A model while it is being trained, and how it replaces an earlier one."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from featstore.errors import ModelError
from featstore.storage.checkpoints import Checkpoints
from featstore.storage.files import MANIFEST
from featstore.storage.folder import Folder
from featstore.storage.outputs import check_parent, sole_writer, table_kind
from featstore.store import models
from featstore.text import normalise

PROGRESS = "progress"

_TABLES = ("predictions.csv", "repeats.csv", "folds.csv", "covariate-predictions.csv")
_TABLE = table_kind("a table that `train` wrote", "slide", "fold")
_UNLISTED = {MANIFEST, *_TABLES, "metrics.json", "report.html"}  # not in a manifest's `files`


def check_model_folder(out: Path, target: str, event: str | None = None) -> None:
    """Refuses all but a new or empty folder, or a model of the same `target` and `event`."""
    folder = out.expanduser().resolve()
    if folder in (Path.cwd(), *Path.cwd().parents):
        raise ModelError(f"--out {out} holds the current folder. Give a new folder.")
    check_parent(out.expanduser(), "--out")
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if (manifest := models.claims(Folder(folder).read(MANIFEST))) is None:
        raise ModelError(
            f"{out} exists and is not a featstore model, so it is left as it is. "
            "Give --out a new folder."
        )
    settings = manifest.get("settings")
    settings = settings if isinstance(settings, dict) else {}
    earlier, wanted = (
        " and ".join(repr(str(name).strip()) for name in columns if name is not None)
        for columns in ((settings.get("target"), settings.get("event")), (target, event))
    )
    if normalise(earlier) != normalise(wanted):
        raise ModelError(
            f"{out} is a model of {earlier}, not of {wanted}, so it is left as it is. "
            "Give --out a new folder, or delete that model."
        )
    for name in _TABLES:
        _TABLE.check(folder / name, "--out")


class Draft:
    """A model in the making, in a hidden folder beside `out`. A killed run leaves it to resume."""

    def __init__(self, out: Path, target: str, event: str | None = None) -> None:
        self.name, self._columns = str(out), (target, event)
        self.out = out.expanduser().resolve()
        self._work = self.out.parent / f".{self.out.name}.partial"
        self.root = self._work / "model"
        self.files = Folder(self.root)
        check_model_folder(out, target, event)

    @contextmanager
    def open(self, job: str | None) -> Iterator[None]:
        """Keeps what an earlier run of the same `job` finished. `None` never resumes."""
        with sole_writer(self.name, self._work / "lock", ModelError):
            self._restore()
            checkpoints = Checkpoints(self.root / PROGRESS)
            if job is None or checkpoints.load("start", job) is None:
                self.files.delete("")
                checkpoints.save("start", job or "")
            yield
        shutil.rmtree(self._work, ignore_errors=True)

    def commit(self, documents: Mapping[str, bytes]) -> None:
        """Add the last files, and put the model in place. The user's own files in `out` stay."""
        self.files.write(documents)
        check_model_folder(Path(self.name), *self._columns)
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
        # The manifest stays until the user's files have moved, so this can be done again.
        if manifest := models.claims(Folder(previous).read(MANIFEST)):
            _move_others(previous, self.out, _UNLISTED | set(manifest.get("files") or ()))
        shutil.rmtree(previous)


def _move_others(old: Path, new: Path, own: set[str], prefix: str = "") -> None:
    """Moves all that the old model did not write, also from subfolders such as `heads`."""
    for path in (old / prefix).iterdir():
        name = prefix + path.name
        shared = (new / name).is_dir() or any(file.startswith(f"{name}/") for file in own)
        if shared and path.is_dir() and not path.is_symlink():
            _move_others(old, new, own, f"{name}/")
        elif name not in own and not (new / name).exists():
            (new / prefix).mkdir(parents=True, exist_ok=True)
            path.rename(new / name)
