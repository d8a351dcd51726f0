import json
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from featstore import create_store
from featstore.annotations import AnnotationError, annotate, find_annotations
from featstore.store.regions import region_names, rows_in_region
from featstore_cli.commands import main
from tests.annotations.files import asap, feature, qupath, square

TUMOR = qupath(feature([square(0, 0, 500)]))
STROMA = asap(("Stroma", "Polygon", square(0, 0, 1000)))
BARCODE = "TCGA-AB-1234-01Z-00-DX1"


@pytest.fixture
def store(tmp_path):
    store = create_store(tmp_path / "store", encoder="synthetic", dims={"10x": 1})
    for slide in "abc":
        centers = [[224, 224], [672, 224], [1120, 224]]
        store.add_slide(slide, centers=centers, mpp=0.5, features={"10x": np.ones((3, 1))})
    return store


@pytest.fixture
def folder(tmp_path):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return write


def test_files_are_matched_by_name_in_any_folder(folder, store):
    tcga = f"{BARCODE}.0A1B2C3D-1111-2222-3333-444455556666"
    expected = {
        "a.1": "a.1.geojson",
        "a.2": "x/y/A.2.XML",
        "h": "h.ndpi.ndpa",
        "s1": "s1_annotations.json",
        "s2_roi": "s2_roi.xml",
        tcga: f"{BARCODE}.xml",
    }
    root = folder(dict.fromkeys([*expected.values(), "s1_2.xml", "._h.xml", "h.txt"], ""))
    found = find_annotations(root, [*expected, "a", "s2"])
    assert found.files == {slide: root / name for slide, name in expected.items()}
    assert found.unmatched == [root / "s1_2.xml"]  # and nothing from the store beside them


@pytest.mark.parametrize(
    ("files", "cause"),
    [(["s.xml", "old/s.geojson"], r"slide s has .*s\.xml, .*s\.geojson"), (["ab.xml"], "AB, Ab")],
)
def test_an_ambiguous_name_is_refused(folder, files, cause):
    with pytest.raises(AnnotationError, match=cause):
        find_annotations(folder(dict.fromkeys(files, "")), ["s", "AB", "Ab"])


def test_outlines_for_some_slides_leave_the_others_without_a_region(store, folder):
    done = annotate(store, folder({"a.geojson": TUMOR, "b.geojson": qupath(), "z.xml": STROMA}))
    assert (done.annotated, done.empty, done.failed) == ({"a": {"Tumor": 1}}, ["b"], {})
    assert (done.without_file, [path.name for path in done.unmatched]) == (["c"], ["z.xml"])
    assert rows_in_region(store["a"], "tumor").tolist() == [True, False, False]
    assert rows_in_region(store["b"], "any") is rows_in_region(store["c"], "any") is None


@pytest.mark.parametrize("bad", ["<cut short", qupath()])
def test_a_bad_file_loses_no_outlines_and_the_others_are_replaced(store, folder, bad):
    annotate(store, folder({f"1/{slide}.json": TUMOR for slide in "abc"}) / "1")
    second = folder({"2/a.xml": bad, "2/b.xml": STROMA}) / "2"
    run = CliRunner().invoke(main, ["annotate", store.name, str(second), "--json"])
    assert run.exit_code == 1
    assert "a.xml" in run.stderr
    assert "Stroma: 2 rows in 1 slide" in run.stderr
    assert list(json.loads(run.stdout)["failed"]) == ["a"]
    assert [region_names(store[slide]) for slide in "abc"] == [["Tumor"], ["Stroma"], ["Tumor"]]


def test_outlines_that_miss_every_row_are_pointed_out(store, folder):
    root = folder({"a.json": qupath(feature([square(0, 0, 9)]))})
    run = CliRunner().invoke(main, ["annotate", store.name, str(root)])
    assert (run.exit_code, run.stdout) == (0, "")
    assert "a: no row is inside" in run.stderr


def test_annotating_again_repairs_damaged_outlines(store, folder):
    root = folder({"a.json": TUMOR})
    annotate(store, root)
    (root / "store/outlines/a/outlines.json").write_text("{")
    annotate(store, root)
    assert region_names(store["a"]) == ["Tumor"]


def test_a_folder_without_a_matching_file_is_refused(store, folder):
    with pytest.raises(AnnotationError, match=r"slides are a, b, c, and the files are z\.xml"):
        annotate(store, folder({"z.xml": STROMA}))
    with pytest.raises(AnnotationError, match="not a folder"):
        annotate(store, folder({}) / "z.xml")


def test_annotations_and_labels_load_no_heavy_library():
    code = (
        "import sys, featstore.annotations, featstore_heads.labels;"
        "sys.exit(' '.join({'torch', 'openslide', 'sklearn'} & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
