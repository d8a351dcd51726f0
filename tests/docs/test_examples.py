"""The manual's examples run as written, on the files of a very small synthetic lab.

Those that need SLURM, a TLS cluster or a download are only parsed, in test_pages.py.
"""

import csv
import shutil

import pandas as pd
import pytest

import featstore
from featstore.exchange import export
from featstore.extract import extract
from tests import synthetic
from tests.annotations.files import feature, qupath, square
from tests.docs.pages import ROOT, blocks, run

# Options that a page leaves out come from here, so that each command takes seconds.
SMALL = """
extract = { scales = 10 }
train = { folds = 3, epochs = 1 }
pretrain = { scales = 10, steps = 2, batch_size = 4, crop = 32 }
"""
WITH_SMALL = 'featstore() { command featstore "$@" --config small.toml; }\n'
SMALL_DEMO = """featstore() { python -c '
import functools, featstore_cli.commands as commands, featstore_cli.workflows.demo as module
module.demo = functools.partial(module.demo, patients=14)
commands.main(prog_name="featstore")' "$@"; }
"""


def page(name):
    return ROOT / ("README.md" if name == "README" else f"docs/{name}.md")


def shell(name, lab, which=slice(None)):
    return run("bash", WITH_SMALL + "".join(blocks(page(name), "sh")[which]), lab)


def python(name, lab, before="", after=""):
    return run("python", before + "".join(blocks(page(name), "python")) + after, lab)


def cohort(folder, ids, seed):
    """Writes slides of two locations each, and returns their table. Every other one is positive."""
    rows = []
    for number, name in enumerate(ids):
        sick = number % 2
        pixels = synthetic.tissue(224, 448, seed + number, grain=4 if sick else 12)
        synthetic.write_svs(folder / f"{name}.svs", pixels, 1.0)
        labels = ["benign", "malignant"][sick], ["nonEBV", "EBV"][sick], sick
        rows.append([name, f"P-{name}", *labels])
    return pd.DataFrame(rows, columns=["slide", "patient", "diagnosis", "ebv", "status"])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    lab = tmp_path_factory.mktemp("lab")
    (lab / "small.toml").write_text(SMALL)
    ours = cohort(lab / "slides", [f"S-{n:03}" for n in range(1, 11)], 0)
    theirs = cohort(lab / "new-slides", [f"N-{n}" for n in range(4)], 100)
    ours.to_csv(lab / "labels.csv", index=False)
    theirs.to_csv(lab / "other-lab.csv", index=False)
    extract(lab / "slides", lab / "cohort.zarr", scales="10")
    extract(lab / "new-slides", lab / "other-lab.zarr", scales="10")
    return lab


@pytest.fixture
def lab(original, tmp_path):
    return shutil.copytree(original, tmp_path / "lab")


def test_the_tutorial(tmp_path):
    folder = tmp_path / "featstore-demo"
    ran = run("bash", SMALL_DEMO + "".join(blocks(page("tutorial"), "sh")), tmp_path)
    assert "synthetic" in ran.stderr.splitlines()[0]
    assert "Report: featstore-demo/model/report.html" in ran.stderr
    assert "featstore view featstore-demo/cohort.zarr --model featstore-demo/model" in ran.stderr
    python("tutorial", folder)

    def probabilities(name):
        rows = csv.DictReader((folder / name).read_text("utf-8-sig").splitlines())
        return [float(row["probability"]) for row in rows]

    assert probabilities("scores.csv")[0] < 0.5 < probabilities("scores.csv")[-1]
    assert probabilities("their-scores.csv") == pytest.approx(
        probabilities("my-scores.csv"), abs=0.01
    )


def test_the_readme_and_extraction(lab):
    shutil.rmtree(lab / "cohort.zarr")
    shell("extraction", lab)
    shell("README", lab, slice(1, None))
    assert (lab / "preview/index.html").exists() and len(list(lab.glob("heatmaps/*.png"))) == 4


def test_qc_and_search(lab):
    for name in ("qc", "search"):
        shell(name, lab)
        said = python(name, lab).stdout
    assert (lab / "qc/qc.csv").exists() and (lab / "similar.png").exists()
    assert len(said.splitlines()) == 5


def test_annotations(lab):
    (lab / "outlines").mkdir()
    drawn = qupath(feature([square(0, 0, 224)]), feature([square(224, 0, 224)], "Stroma"))
    for slide in (lab / "slides").iterdir():
        (lab / "outlines" / f"{slide.stem}.geojson").write_text(drawn)
    shell("annotations", lab)
    said = python("annotations", lab, after="print(region_names(slide), rows.tolist())").stdout
    assert said == "['Stroma', 'Tumor'] [True, False]\n"


def test_tables(lab):
    table = pd.read_csv(lab / "labels.csv")
    table[["slide", "patient"]].to_csv(lab / "slides.csv", index=False)
    table.assign(isEBV=table.ebv)[["patient", "isEBV"]].to_excel(lab / "clinical.xlsx", index=False)
    (lab / "manifest.csv").write_text(blocks(page("tables"), "")[-1])
    synthetic.write_svs(lab / "scans/2021/1.svs", synthetic.tissue(224, 224), 1.0)
    synthetic.write_svs(lab / "scans/2022/1.tiff", synthetic.tissue(896, 896), None)
    (lab / "outlines").mkdir()
    (lab / "outlines/first.geojson").write_text(qupath(feature([square(0, 0, 224)])))
    shell("tables", lab)
    assert python("tables", lab, after="print(cohort.classes)").stdout.endswith(
        "('benign', 'malignant')\n"
    )
    assert featstore.open_store(lab / "scans.zarr").slide_ids == ["S-001", "S-002"]


def test_training_and_scoring(lab):
    own_head = (
        "print(featstore_heads.train('cohort.zarr', labels='labels.csv', target='status', "
        "head=NearestMean(), out='own').auc['10x']['slide'])"
    )
    assert python("training", lab, after=own_head).stdout.endswith("1.0\n")
    shell("training", lab)
    shutil.copytree(lab / "other-lab.zarr", lab / "new.zarr")
    shell("scoring", lab)
    assert (lab / "scores.report.html").exists()
    assert python("scoring", lab, after="print(len(result.rows))").stdout == "4\n"


def test_sharing(lab):
    for source, name in (("labels.csv", "clinic.csv"), ("other-lab.csv", "south.csv")):
        table = pd.read_csv(lab / source)
        table.assign(ebv=table.status)[["slide", "patient", "ebv"]].to_csv(lab / name, index=False)
    shutil.rmtree(lab / "slides")
    (lab / "new-slides").rename(lab / "slides")
    (lab / "other-lab.zarr").rename(lab / "next-year.zarr")
    shell("sharing", lab)
    assert len(pd.read_csv(lab / "model/predictions.csv")) == 14
    assert len(pd.read_csv(lab / "scores.csv")) == 4


def test_exchange(lab):
    export(lab / "other-lab.zarr", lab / "trident_job", format="trident", scale=10)
    shell("exchange", lab)
    assert [len(featstore.open_store(lab / f"{n}.zarr")) for n in ("trident", "clam")] == [4, 10]


def test_pretraining(lab):
    (lab / "test-patients.csv").write_text("slide\nS-001\n")
    shutil.rmtree(lab / "cohort.zarr")
    (lab / "new-slides").rename(lab / "cohort")
    assert "Excluded 1 of 10" in shell("pretraining", lab, slice(1)).stderr
    small = (
        "import functools, featstore.pretrain as p\n"
        "p.pretrain = functools.partial(p.pretrain, scales=10, steps=2, batch_size=4, crop=32)\n"
    )
    python("pretraining", lab, before=small)
    assert featstore.open_store(lab / "cohort.zarr").header.pretraining["10x"].fingerprints


def test_comparing(lab):
    (plan,) = blocks(page("compare"), "toml")
    small = "[pretrain]\nsteps = 2\nbatch_size = 4\ncrop = 32\n"
    top = 'methods = ["imagenet", "mocov2"]\nscales = 10\nheads = { head = "linear" }\n'
    (lab / "experiment.toml").write_text(top + plan.replace("[pretrain]\n", small))
    (lab / "new-slides").rename(lab / "unlabelled")
    for name in "ab":
        shutil.copytree(lab / "cohort.zarr", lab / f"{name}.zarr")
    table = pd.read_csv(lab / "labels.csv")
    shell("compare", lab, slice(1))
    assert set(pd.read_csv(lab / "results/comparison.csv").method) == {"imagenet", "mocov2"}
    shutil.rmtree(lab / "results")
    table.assign(ebv=table.status).to_csv(lab / "labels.csv", index=False)
    shell("compare", lab, slice(1, 2))
    assert not pd.read_csv(lab / "results/differences.csv").difference.any()


def test_survival_screens_and_covariates(lab):
    (lab / "small.toml").write_text("train = { folds = 3 }")
    table = pd.read_csv(lab / "labels.csv")
    more = {"os_days": range(100, 110), "os_event": 1, "age": range(60, 70), "stage": table.ebv}
    table.assign(kras_mut=table.status, msi=table.status, **more).to_csv(lab / "clinical.csv")
    shell("survival", lab)
    shell("screens", lab)
    assert len(pd.read_csv(lab / "risks.csv").risk) == 4
    assert sorted(pd.read_csv(lab / "screen/screen.csv").target) == ["kras_mut", "msi"]
