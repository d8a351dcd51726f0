"""The folder that a run writes: encoders, their curves, and the checkpoint of the one under way."""

import io
import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import xxhash
from PIL import Image

from featstore.encoders.resnet50.encoder import encoder_bytes
from featstore.encoders.resnet50.weights import load_resnets
from featstore.errors import FeatstoreError
from featstore.pretrain.moco import MEASURES, Moco
from featstore.storage.outputs import OutputKind, check_folder, sole_writer, text_kind, write_whole
from featstore.store.records import Pretraining

_WORK = "unfinished"
_CURVE_POINTS = 200
_TITLES = ("Loss", "Contrastive accuracy", "Spread (0 is collapsed)")
_FIGURE_INCHES = (10, 3)
_WORK_NAMES = re.compile(r"lock|patches|\..*|[\d.]+x\.safetensors")
_CACHE_NAMES = re.compile(r"\..*|.*\.lock|[\d.]+x-[0-9a-f]{32}\.(rgb|json)")
_CURVE_TABLE = text_kind("a table of pretraining curves", rf"\Astep,{','.join(MEASURES)}\n")


def _shows_curves(path: Path) -> bool:
    with Image.open(path) as picture:
        plotted = picture.info.get("Software", "").startswith("Matplotlib")
        shaped = picture.width * _FIGURE_INCHES[1] == picture.height * _FIGURE_INCHES[0]
    return plotted and shaped and _CURVE_TABLE.recognises(path.with_suffix(".csv"))


_CURVE_PICTURE = OutputKind("a picture of pretraining curves", _shows_curves)


def check_output(root: Path, scales: Iterable[str]) -> None:
    """Refuses a folder in which a run would replace or delete a user's file."""
    check_folder(root / _WORK, "--out")
    for scale in scales:
        if not (root / f"{scale}.safetensors").exists():  # a finished scale is not written again
            _CURVE_TABLE.check(root / f"{scale}.csv", "--out")
            _CURVE_PICTURE.check(root / f"{scale}.png", "--out")
    for folder, names in ((root / _WORK, _WORK_NAMES), (root / _WORK / "patches", _CACHE_NAMES)):
        for path in folder.glob("*"):
            if not names.fullmatch(path.name):
                raise FeatstoreError(
                    f"pretrain works in {folder} and then deletes it, but {path.name} is not its "
                    "own. Move that, or give another --out."
                )


class Output:
    """Resumes this job's work, and refuses to replace another's.

    `job` is a JSON object of settings, and `starts` has the digest of each scale's first weights.
    """

    def __init__(self, root: Path, job: Mapping[str, Any], starts: Mapping[str, str]) -> None:
        self.root, self.work = root, root / _WORK
        self.cache = self.work / "patches"
        self._job, self._starts = dict(job), starts

    def job(self, scale: str) -> dict[str, Any]:
        """All that the scale's encoder depends on."""
        return self._job | {"init_weights": self._starts.get(scale)}

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = sole_writer(self.root, self.work / "lock")
        try:
            with lock:
                for torn in self.work.glob(".*.partial"):
                    torn.unlink()
                yield
                if not any(self.work.glob("*.safetensors")):
                    shutil.rmtree(self.cache, ignore_errors=True)
        finally:
            if {path.name for path in self.work.iterdir()} <= {"lock"}:
                shutil.rmtree(self.work, ignore_errors=True)

    def encoder(self, scale: str) -> Path:
        return self.root / f"{scale}.safetensors"

    def finished(self, scale: str) -> Pretraining | None:
        """The record of this job's encoder, if it is there."""
        if self._checkpoint(scale).exists() and not self.encoder(scale).exists():
            self._notes(scale)
        if not (path := self.encoder(scale)).exists():
            return None
        record = load_resnets(path, [scale])[scale].pretraining
        self._require_same(scale, path, record.settings if record else {})
        return record

    def finish(self, network_tensors: Mapping[str, torch.Tensor], record: Pretraining) -> None:
        write_whole(self.encoder(record.scale), encoder_bytes(network_tensors, record))
        self._checkpoint(record.scale).unlink(missing_ok=True)

    def save(self, scale: str, moco: Moco, history: np.ndarray, slides: str) -> None:
        """`slides` is a digest of the patches, whose indices the queue holds."""
        tensors = {name: tensor.cpu().contiguous() for name, tensor in moco.state().items()}
        tensors["history"] = torch.from_numpy(history)
        notes = {
            "job": self.job(scale),
            "slides": slides,
            "scaler": moco.optimiser.scaler.state_dict(),
            "checksum": _checksum(tensors),
        }
        data = safetensors.torch.save(tensors, {"featstore": json.dumps(notes)})
        write_whole(self._checkpoint(scale), data)

    def restore(self, scale: str, moco: Moco, slides: str) -> np.ndarray:
        """Put a checkpoint's state into `moco`. Returns the measures of the steps that it took."""
        if not (path := self._checkpoint(scale)).exists():
            return np.empty((0, len(MEASURES)), np.float32)
        notes, tensors = self._notes(scale), safetensors.torch.load_file(path)
        if notes["checksum"] != _checksum(tensors):
            raise _damaged(path)
        if notes["slides"] != slides:
            raise FeatstoreError(
                f"{path} was trained on other patches: a slide that failed then can be read now, "
                "or the reverse. Delete that file to start the scale again."
            )
        if tensors.keys() != {*moco.state(), "history"}:
            raise FeatstoreError(
                f"{path} is from another release of featstore. Finish the run with that release, "
                "or delete the file to start the scale again."
            )
        for name, tensor in moco.state().items():
            tensor.copy_(tensors[name])
        if notes["scaler"]:
            moco.optimiser.scaler.load_state_dict(notes["scaler"])
        return tensors["history"].numpy().copy()

    def write_curves(self, scale: str, history: np.ndarray) -> None:
        """(steps, 3) measures as a table and as a picture."""
        rows = (f"{n},{a:.5g},{b:.5g},{c:.5g}\n" for n, (a, b, c) in enumerate(history, start=1))
        table = f"step,{','.join(MEASURES)}\n{''.join(rows)}"
        write_whole(self.root / f"{scale}.csv", table.encode())
        write_whole(
            self.root / f"{scale}.png", _picture(f"{self._job['method']} at {scale}", history)
        )

    def _checkpoint(self, scale: str) -> Path:
        return self.work / f"{scale}.safetensors"

    def _notes(self, scale: str) -> dict[str, Any]:
        path = self._checkpoint(scale)
        try:
            with safetensors.safe_open(path, "pt") as file:
                notes = json.loads((file.metadata() or {})["featstore"])
            job = notes["job"]
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise _damaged(path) from error
        self._require_same(scale, path, job)
        return notes

    def _require_same(self, scale: str, path: Path, had: Mapping[str, Any]) -> None:
        hashed = {"slides": "other slides", "init_weights": "other starting weights"}
        differences = [
            hashed.get(name) or f"{name} {_shown(had.get(name))}, not {_shown(value)}"
            for name, value in self.job(scale).items()
            if had.get(name) != value
        ]
        if differences:
            how = f" ({'; '.join(differences)})" if had else ""
            raise FeatstoreError(
                f"{path} is from another run{how}, and is left as it is. Repeat that run's "
                "command, give another --out, or delete the file."
            )


def _shown(value: object) -> object:
    return "default" if value is None else value


def _damaged(path: Path) -> FeatstoreError:
    return FeatstoreError(f"The checkpoint {path} is damaged. Delete it to start the scale again.")


def _checksum(tensors: Mapping[str, torch.Tensor]) -> str:
    total = xxhash.xxh3_128()
    for name in sorted(tensors):
        total.update(tensors[name].numpy().reshape(-1).data)
    return total.hexdigest()


def _picture(title: str, history: np.ndarray) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    rows = np.column_stack([np.arange(1, len(history) + 1), history])
    means = np.array([run.mean(axis=0) for run in np.array_split(rows, _CURVE_POINTS) if len(run)])
    figure = Figure(figsize=_FIGURE_INCHES)
    figure.subplots_adjust(left=0.05, right=0.98, bottom=0.16, top=0.8)
    figure.suptitle(title)
    for column, axes in enumerate(figure.subplots(1, len(_TITLES)), start=1):
        axes.plot(means[:, 0], means[:, column], marker="." if len(means) < 20 else "")
        axes.set(title=_TITLES[column - 1], xlabel="Step", ylim=(0, 1.05 if column > 1 else None))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()
