"""What a second run keeps and removes, also after a kill or on a full disk."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import pytest

import featstore
from featstore.exchange import export
from featstore.storage.checkpoints import Checkpoints
from featstore.storage.outputs import Batch
from tests.heads import cohorts
from tests.outputs.folders import contents, hidden, put
from tests.stores import run

TRAIN = "train s.zarr --labels s.csv --head linear --out model"
SCORE = "score model n.zarr --out o/s.csv --locations o/l.csv --heatmaps o/maps"
EXPORT = "export n.zarr --format stamp --out o"
PACK = "pack n.zarr o/n.zip"


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def in_a_process(command, setup):
    code = f"import os, sys\nfrom featstore_cli.commands import main\n{setup}\nmain()"
    arguments = [sys.executable, "-B", "-c", code, *command.split()]
    return subprocess.run(arguments, capture_output=True, text=True, check=False)


def test_train_replaces_only_a_model_of_the_same_target(lab):
    cohorts.write_csv("s.csv", [row | {"msi": row["label"]} for row in cohorts.read_csv("s.csv")])
    before = contents()
    assert "model of 'label'" in run(*TRAIN.split(), "--target=msi", status=1).stderr
    assert contents() == before
    run(*TRAIN.split(), "--target=LABEL")


def test_train_keeps_the_users_files_in_the_model_and_drops_the_old_models(lab):
    run("score", "model", "n.zarr", "--out", "model/scores.csv")
    own = ["heads/mine.safetensors", "heads/old/notes.txt", "detectors/notes.txt", "plots/a.svg"]
    for name in own:
        put(f"model/{name}", name.encode())
    run(*TRAIN.split(), "--target=label", "--folds=4", "--repeats=2")
    run(*TRAIN.split(), "--target=label", "--folds=3")
    assert all(Path("model", name).read_text() == name for name in own)
    assert names("model/heads") == [
        *(f"10x-r1f{fold}.safetensors" for fold in "123"),
        "mine.safetensors",
        "old",
    ]
    assert "scores.csv" in names("model") and "repeats.csv" not in names("model")
    put("model/repeats.csv", b"slide,repeat\na,2\n")
    assert "repeats.csv exists" in run(*TRAIN.split(), "--target=label", status=1).stderr


def test_score_leaves_no_report_or_heatmap_of_the_run_that_it_replaces(lab):
    run(*SCORE.split(), "--labels", "n.csv")
    assert "s.report.html" in names("o")
    elsewhere = cohorts.make(lab, [0], scales=["10x"], name="e", seed=2)
    run("score", "model", elsewhere.path, "--out=e-scores.csv", "--heatmaps=o/maps")
    put("o/maps/n001-0.geojson", b"redrawn")
    fewer = cohorts.make(lab, [0], scales=["10x"], name="f", seed=3)
    run(*SCORE.replace("n.zarr", fewer.path).split())
    assert names("o") == ["l.csv", "maps", "s.csv"]
    assert names("o/maps") == [
        *(f"{slide}000-0.{suffix}" for slide in "ef" for suffix in ("geojson", "png")),
        "n001-0.geojson",
    ]
    put("o/s.report.html", b"mine")
    run(*SCORE.replace("n.zarr", fewer.path).split())
    assert Path("o/s.report.html").read_bytes() == b"mine"


@pytest.mark.parametrize("format", ["clam", "trident", "stamp", "anndata"])
def test_an_export_of_a_region_leaves_no_file_of_the_whole_tissue(lab, format):
    store = featstore.open_store("n.zarr")
    store.set_outlines("n000-0", [cohorts.top_rows(1)])
    export(store, "o", format=format)
    own = next(Path("o").rglob("n001-0.*"))
    own.write_text("mine")
    export(store, "o", format=format, region="tumour", overwrite=True)
    assert {Path(path).stem for path in contents("o").keys() - {own.as_posix()}} == {"n000-0"}
    assert own.read_text() == "mine"


def test_overwrite_is_needed_to_replace_a_file_and_opens_no_store(lab):
    for command in (EXPORT, PACK):
        run(*command.split())
        assert "--overwrite" in run(*command.split(), status=1).stderr
        run(*command.split(), "--overwrite")
        inside = command.replace(" o", " s.zarr").split()
        assert "would change the store" in run(*inside, "--overwrite", status=1).stderr


def test_a_preview_leaves_no_picture_of_a_slide_that_is_gone(lab):
    run("preview", "slides", "--out=o")
    put("o/pictures/mine.jpg", b"mine")
    Path("slides/a.svs").rename("slides/b.svs")
    run("preview", "slides", "--out=o", "--stain=none")
    assert names("o/pictures") == ["b-grid.jpg", "b-sharpness.jpg", "b-tissue.jpg", "mine.jpg"]


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize(
    ("command", "function", "calls"),
    [(PACK, "fsync", 1), (SCORE, "fsync", 3), (EXPORT, "fsync", 3), (EXPORT, "rename", 3)],
)
def test_the_rerun_of_a_killed_command_cleans_up_and_finishes(lab, command, function, calls):
    setup = f"""
real, calls = os.{function}, []
def dying(*arguments):
    calls.append(1)
    return real(*arguments) if len(calls) < {calls} else os.kill(os.getpid(), 9)
os.{function} = dying"""
    assert in_a_process(command, setup).returncode == -signal.SIGKILL
    assert hidden("o")
    finished = {path.name: path.stat().st_mtime_ns for path in Path("o").rglob("*.h5.new")}
    assert len(finished) == (2 if command == EXPORT else 0)
    run(*command.split())
    assert not hidden()
    assert all(Path("o", n[:-4]).stat().st_mtime_ns == time for n, time in finished.items())
    run(*command.replace(" o", " undisturbed").split())
    assert sorted(contents("o").values()) == sorted(contents("undisturbed").values())


def test_an_interrupted_export_is_not_reused_for_other_rows(lab, monkeypatch):
    store, write = featstore.open_store("n.zarr"), Batch.write

    def interrupted(batch, name, data):
        write(batch, name, data)
        raise KeyboardInterrupt

    store.set_outlines("n000-0", [cohorts.top_rows(1)])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Batch, "write", interrupted)
        export(store, "o", format="stamp", region="tumour")
    ring = [[0, 0], [448, 0], [448, 448], [0, 448], [0, 0]]
    smaller = {"geometry": {"type": "Polygon", "coordinates": [ring]}}
    store.set_outlines("n000-0", [cohorts.top_rows(1).model_copy(update=smaller)])
    export(store, "o", format="stamp", region="tumour")
    with h5py.File("o/n000-0.h5") as file:
        assert len(file["feats"]) == 1 and not hidden()


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_a_write_that_the_system_refuses_ends_an_export_with_a_message(lab):
    setup = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))"
    done = in_a_process(EXPORT, setup)
    assert done.returncode == 1 and "Cannot write" in done.stderr
    assert "Traceback" not in done.stderr and not names("o")


@pytest.mark.parametrize("command", [SCORE, f"{EXPORT} --overwrite", "compare model other --out o"])
def test_a_full_disk_leaves_the_earlier_output_whole(lab, monkeypatch, command):
    run(*command.split())
    before, fsync, calls = {p: Path(p).stat().st_ino for p in contents()}, os.fsync, []

    def filling(descriptor):
        calls.append(1)
        if len(calls) > 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", filling)
    assert "No space left" in run(*command.split(), status=1).stderr
    assert {p: Path(p).stat().st_ino for p in contents()} == before and not hidden()


def test_two_runs_write_to_one_folder_at_once(tmp_path):
    first, second = Batch(tmp_path), Batch(tmp_path)
    with first.open():
        first.write("a", b"1")
        with second.open():
            second.write("b", b"2")
    assert names(tmp_path) == ["a", "b"]


def test_a_checkpoint_counts_only_if_it_is_whole_and_of_the_same_job(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    assert checkpoints.load("fit", "job") is None
    checkpoints.save("fit", "job", b"result")
    assert checkpoints.load("fit", "job") == b"result"
    assert checkpoints.load("fit", "other") is None
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert checkpoints.load("fit", "job") is None
