"""Aims every output of every command at a user's files, and at the inside of stores and models."""

import io
import json
import os
import re
import shutil
import zipfile
from pathlib import Path

import click
import numpy as np
import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure
from PIL import Image

from featstore_cli.commands import main
from tests.outputs.folders import contents, hidden, put
from tests.pretrain.runs import arguments
from tests.stores import TUMOR, run

PRETRAIN = f"pretrain slides {' '.join(arguments())}"
SCORE = "score model n.zarr --labels n.csv"
COMPARISON = ["comparison.csv", "differences.csv", "comparison.md", "comparison.html"]

# For each output: the command, and files that it would write if the output were named `x`.
OUTPUTS = {
    ("demo", "folder"): ("demo {}", ["x/labels.csv", "x/SYNTHETIC.txt"]),
    ("preview", "out"): ("preview slides --out {}", ["x/index.html", "x/pictures/a-grid.jpg"]),
    ("extract", "store"): ("extract slides --store {} --stain none", ["x/zarr.json"]),
    ("annotate", "store"): ("annotate {} slides", ["x/zarr.json"]),
    ("remove", "store"): ("remove {} --slides a", ["x/zarr.json", "x/slides/a/zarr.json"]),
    ("rename", "store"): ("rename {} a b", ["x/zarr.json", "x/slides/a/zarr.json"]),
    ("qc", "out"): ("qc n.zarr --out {}", ["x/index.html", "x/qc.csv"]),
    ("train", "out"): (
        "train s.zarr --labels s.csv --target label --head linear --out {}",
        ["x/model.json", "x/predictions.csv", "x/report.html"],
    ),
    ("score", "out"): (SCORE + " --out {}.csv", ["x.csv", "x.report.html"]),
    ("score", "locations"): (SCORE + " --out o.csv --locations {}.csv", ["x.csv"]),
    ("score", "heatmaps"): (
        SCORE + " --out o.csv --slides slides --heatmaps {}",
        ["x/n003-0.geojson", "x/n003-0.png", "x/sets/n003-0.png", "x/galleries/cohort.png"],
    ),
    ("search", "out"): (
        "search n.zarr --slide n003-0 --row 0 --slides slides --out {}.png",
        ["x.png"],
    ),
    ("pretrain", "out"): (
        PRETRAIN + " --out {}",
        ["x/10x.csv", "x/10x.png", "x/10x.safetensors", "x/unfinished/patches/notes.md"],
    ),
    ("pretrain", "cache"): (PRETRAIN + " --out o --cache {}", []),  # its names are hashes
    ("compare", "out"): ("compare model other --out {}", [f"x/{name}" for name in COMPARISON]),
    ("pack", "file"): ("pack n.zarr {}.zip", ["x.zip"]),
    ("pack", "key"): ("pack n.zarr o.zip --pseudonymize --key {}.csv", ["x.csv"]),
    ("merge", "into"): ("merge n.zarr --into {}", ["x/zarr.json", "x/slides/a.svs"]),
    ("export", "out"): (
        "export n.zarr --format clam --out {}",
        ["x/h5_files/n003-0.h5", "x/pt_files/n003-0.pt"],
    ),
    ("import", "store"): ("import features --format stamp --store {}", ["x/zarr.json"]),
}
EDITS = ("annotate", "remove", "rename")  # these make no store, and change the one that is named
INPUTS = {
    "preview": "slides manifest annotations stain_target",
    "extract": "slides manifest annotations stain_target like encoder",
    "annotate": "folder",
    "train": "stores labels slide_table folds_from key",
    "score": "model stores labels slide_table key slides",
    "qc": "store labels slide_table slides",
    "view": "store model slides labels slide_table",
    "search": "stores slides",
    "pretrain": "slides manifest stain_target init exclude",
    "compare": "inputs stores",
    "info": "store",
    "verify": "store encoder",
    "pack": "source slides labels slide_table encoder",
    "merge": "stores",
    "export": "store slides",
    "import": "folder slide_table",
    "benchmark": "slides encoder",
}


def users_file(name):
    """What a user might well keep under that name."""
    suffix, data = Path(name).suffix, io.BytesIO()
    if suffix == ".png":
        Figure(figsize=(10, 3)).savefig(data)
    elif suffix == ".jpg":
        Image.fromarray(np.zeros((8, 8, 3), np.uint8)).save(data, "jpeg")
    elif suffix == ".zip":
        with zipfile.ZipFile(data, "w") as archive:
            archive.writestr("thesis.txt", "mine")
    elif suffix == ".geojson":
        properties = {"objectType": "annotation", "classification": {"name": "Tumor"}}
        drawn = {"type": "Feature", "geometry": TUMOR.geometry, "properties": properties}
        collection = {"type": "FeatureCollection", "features": [drawn]}
        return json.dumps(collection, separators=(",", ":")).encode()
    texts = {
        ".csv": b"slide,probability,label\na,0.5,1\n",
        ".json": b'{"zarr_format": 3, "node_type": "group", "attributes": {}}',
        ".html": b"<!doctype html><title>External validation</title>",
    }
    return data.getvalue() or texts.get(suffix, b"# Comparison of methods\nMy notes.\n")


def refused(output, name):
    """The message of a command that must fail, and change no file."""
    if output[0] == "import":
        run("export", "n.zarr", "--format", "stamp", "--out", "features", "--overwrite")
    before = contents()
    command = OUTPUTS[output][0].format(name).split()
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert result.exit_code in (1, 2), result.output
    assert contents() == before and not hidden()
    return result.stderr


def test_every_path_of_every_command_is_an_input_or_has_a_case():
    paths = {
        (name, param.name)
        for name, command in main.commands.items()
        for param in command.params
        if isinstance(param.type, click.Path) and param.name != "config"
    }
    inputs = {(command, name) for command, names in INPUTS.items() for name in names.split()}
    assert paths - inputs == OUTPUTS.keys()
    assert main.commands.keys() - {"encoders"} == {
        command for command, _ in inputs | OUTPUTS.keys()
    }


@pytest.mark.parametrize(
    ("output", "path"),
    [
        pytest.param(output, path, id=f"{'-'.join(output)}-{path}")
        for output, (command, paths) in OUTPUTS.items()
        for path in paths + ["x"] * ("{}." not in command)
    ],
)
def test_a_users_file_survives(lab, output, path):
    put(path, users_file(path))
    assert re.search(r"\bx\b", refused(output, "x"))


@pytest.mark.parametrize("name", ["s.zarr/x", "s.zarr/slides/x", "other/heads/x", "link/x"])
@pytest.mark.parametrize("output", [o for o in sorted(OUTPUTS) if o[0] not in EDITS], ids="-".join)
def test_nothing_is_written_into_a_store_or_a_model(lab, output, name):
    Path("link").symlink_to("s.zarr/slides")
    assert "would change the" in refused(output, name)


@pytest.mark.parametrize("option", ["--out", "--locations"])
@pytest.mark.parametrize(
    "path",
    ["sent.key.csv", "s.csv", "slides/a.svs", "sent.zip"]
    + [f"model/{name}" for name in ("predictions.csv", "folds.csv", "model.json", "report.html")],
)
def test_score_spares_the_files_of_other_commands(lab, option, path):
    before = contents()
    options = {"--out": "o.csv"} | {option: path}
    done = run("score", "model", "n.zarr", *(f"{k}={v}" for k, v in options.items()), status=1)
    assert f"{path} exists and is not" in done.stderr and contents() == before


def test_the_demo_spares_what_the_user_put_in_its_folder(lab):
    put("x/SYNTHETIC.txt", b"These slides and labels are synthetic: featstore drew them.\n")
    for path in ("labels.csv", "slides/synthetic-01a.tif", "scores.csv", "model/notes.md"):
        put(f"x/{path}", users_file(path))
        assert "left as it is" in refused(("demo", "folder"), "x")
        Path("x", path).unlink()


def test_the_outputs_of_the_first_release_and_of_this_one_are_replaced(lab):
    """The zip holds what release 0.1.0 wrote for the same synthetic lab, but for the encoder."""
    shutil.unpack_archive(Path(__file__).parents[1] / "released/v1/outputs.zip", "old")
    commands = [
        "train s.zarr --labels s.csv --target label --head linear --folds 3 --out old/model",
        f"{SCORE} --out old/scores.csv --locations old/locations.csv --heatmaps old/heatmaps",
        "compare model other --out old/comparison",
        "preview slides --stain none --out old/preview",
        *(f"export n.zarr --format {f} --out old/{f} --overwrite" for f in ("clam", "anndata")),
    ]
    for path in contents("old"):
        os.utime(path, (0, 0))
    for command in [
        *commands,
        f"{PRETRAIN} --out old/encoders --steps 1".replace("--epochs=2", ""),
    ]:
        run(*command.split())
    kept = [path for path in contents("old") if not Path(path).stat().st_mtime]
    assert {path.split("/")[1] for path in kept} == {"stamp", "trident"}
    assert not Path("old/model/repeats.csv").exists() and not list(lab.glob("old/model/heads/*r2*"))
    names = contents().keys()
    for command in commands:
        run(*command.split())
    assert contents().keys() == names and not hidden()
