import pytest

from featstore.patient_ids import tcga_barcode
from featstore.tables.slide_ids import SlideNames, slide_id

BARCODE = "TCGA-AB-1234-01Z-00-DX1"
FILE = f"{BARCODE}.0A1B2C3D-1111-2222-3333-444455556666"
RESCAN = f"{BARCODE}.FFFFFFFF-1111-2222-3333-444455556666"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a.1.svs", "a.1"),
        ("S1.SVS", "S1"),
        ("s.OME.tiff", "s"),
        ("s.svs.tif", "s.svs"),
        ("café 1.ndpi", "café 1"),
        ("12.5", "12.5"),
        (".svs", ".svs"),
    ],
)
def test_an_id_is_the_name_without_one_slide_extension(name, expected):
    assert slide_id(name) == expected


@pytest.mark.parametrize(
    ("name", "slides"),
    [
        ("7", ["7"]),
        ("007.svs", ["007"]),
        ("0007", []),
        ("D:\\scans\\007.SVS", ["007"]),
        ("/scans/007.ome.tif", ["007"]),
        ("H21/5", ["H21/5"]),
        ("CAFE\u0301", ["café"]),
        ("caf\u200bé", ["café"]),
        ("kept", ["kept.svs"]),
        ("Ab", ["Ab"]),
        ("ab", ["AB", "Ab"]),
    ],
)
def test_a_name_finds_the_slides_that_fit_it_best(name, slides):
    names = SlideNames(["007", "07", "7", "5", "H21/5", "café", "kept.svs", "AB", "Ab"])
    assert names.find(name) == slides


def test_the_uuid_of_a_tcga_file_may_be_missing_on_one_side():
    assert SlideNames([FILE]).find(BARCODE.lower()) == [FILE]
    assert SlideNames([BARCODE]).find(f"{FILE}.svs") == [BARCODE]
    assert SlideNames([FILE]).find(RESCAN) == []
    assert SlideNames([FILE, RESCAN]).find(BARCODE) == [FILE, RESCAN]
    assert SlideNames([f"{BARCODE}0"]).find(BARCODE) == []


def test_a_shorter_barcode_stands_for_all_slides_under_it():
    normal = "TCGA-AB-1234-11A-01-TS1"
    names = SlideNames([FILE, normal])
    assert names.under("TCGA-AB-1234") == [FILE, normal]
    assert names.under("TCGA-AB-1234-01") == [FILE]
    assert names.under("TCGA-AB") == []


def test_a_barcode_gives_the_patient_and_the_site():
    assert tcga_barcode(FILE.lower()) == ("TCGA-AB-1234", "AB")
    assert tcga_barcode("TCGA-AB-12345") is None
