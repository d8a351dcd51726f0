"""What `--exclude` keeps out."""

from pathlib import Path

import pytest

from featstore.errors import FeatstoreError
from featstore.pretrain.sources import Source, excluded_by
from featstore.slides.discovery import SlideSource

UUID = "0a1b2c3d-0000-1111-2222-333344445555"


def source(name, patient=None, content=None):
    slide = SlideSource(name, Path(name), patient=patient)
    return Source(slide, content or name, (1, 1), (224, 224), None)


def excluded(tmp_path, text, sources):
    (tmp_path / "t.csv").write_text(text)
    return excluded_by([tmp_path / "t.csv"], sources)


def test_a_slide_takes_its_patients_other_slides_and_its_copies_with_it(tmp_path):
    sources = [source("007", "P1"), source("b", "p1"), source("copy", content="b"), source("7")]
    assert excluded(tmp_path, "slide\n007.svs\n", sources) == {"007", "b", "copy"}


@pytest.mark.parametrize("text", ["PATIENT\ntcga-aa-0001\n", "FILENAME\nTCGA-AA-0001-01Z-00-DX9\n"])
def test_a_tcga_barcode_stands_for_its_patient(tmp_path, text):
    names = [f"TCGA-AA-000{n}-01Z-00-DX1.{UUID}" for n in (1, 2)]
    assert excluded(tmp_path, text, [source(name) for name in names]) == {names[0]}


@pytest.mark.parametrize(
    ("text", "message"),
    [("patient\nP1\n", "no patient is known for a"), ("name\na\n", "no column named 'slide'")],
)
def test_a_table_that_cannot_be_matched_is_refused(tmp_path, text, message):
    with pytest.raises(FeatstoreError, match=message):
        excluded(tmp_path, text, [source("a"), source("b", "P1")])


def test_the_real_ebv_tables_exclude_every_stomach_slide(samples):
    tables = [samples / f"labels/TCGA_STAD_DX_{kind}.csv" for kind in ("CLINI", "SLIDE")]
    names = [f"TCGA-R5-A7ZR-01A-01-TS1.{UUID}", f"TCGA-ZZ-0000-01Z-00-DX1.{UUID}"]
    for table in tables:
        assert excluded_by([table], [source(name) for name in names]) == {names[0]}
