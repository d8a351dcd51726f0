from pathlib import Path

import pytest

from featstore.errors import FeatstoreError
from featstore.tables.columns import TableError
from featstore.tables.manifest import ManifestRow, read_manifest


@pytest.fixture
def read(tmp_path):
    def run(text):
        (tmp_path / "slides.csv").write_text(text, encoding="utf-8")
        return read_manifest(tmp_path / "slides.csv")

    return run


@pytest.mark.parametrize(
    "text",
    [
        "path,slide_id,mpp,annotation,patient\nx/a.svs,007,0.25,a.xml,P1\n/scans/b.svs,,,,\n",
        "Batch 3\n\nPatient ID;File;Slide;µm/px;Annotations\nP1;x\\a.svs;007;0,25;a.xml\n"
        ";/scans/b.svs;;NA;NA\n",
        "slide,id,mpp,annotation,case_id\nx/a.svs,007,2.5e-1,a.xml,P1\n/scans/b.svs\n/scans/b.svs",
    ],
)
def test_a_manifest_gives_each_slide_its_settings(read, tmp_path, text):
    assert read(text) == [
        ManifestRow(tmp_path / "x/a.svs", "007", 0.25, tmp_path / "a.xml", "P1"),
        ManifestRow(Path("/scans/b.svs")),
    ]


def test_a_column_of_files_is_enough(read, tmp_path):
    assert read("slide\na.svs\n") == [ManifestRow(tmp_path / "a.svs")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("paths,mpp\na.svs,1", "no column named 'path'.*Near names: paths"),
        ("path,mpp\n", "lists no slides"),
        ("path,mpp\n,0.5", "row 2 names no slide file"),
        ("path,mpp\na.svs,40x", "row 2: '40x' is not a resolution"),
        ("path,mpp\na.svs,0", "row 2: '0' is not a resolution"),
        ("path,mpp\na.svs,0.5\na.svs,0.25", "rows 2 and 3 with different values"),
    ],
)
def test_a_bad_manifest_is_refused_with_its_cause(read, text, cause):
    with pytest.raises(TableError, match=cause):
        read(text)


def test_a_running_number_is_no_id_and_ditto_marks_hide_no_row(tmp_path):
    path = tmp_path / "list.csv"
    path.write_text("id,slide,path,notes\n1,A,a.svs,thin\n")
    assert read_manifest(path)[0].slide_id == "A"
    path.write_text('id,slide,path,notes\n1,A,a.svs,thin\n2,B,b.svs,"\n3,C,c.svs,"\n')
    with pytest.raises(FeatstoreError, match="stray quotation mark"):
        read_manifest(path)
