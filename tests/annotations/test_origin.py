"""GeoJSON on a slide whose scanned area starts inside the image, and shapes that need repair."""

import json

import numpy as np
import pytest
import shapely

import featstore
from featstore.annotations import AnnotationError, read_outlines
from featstore.annotations.origin import Tissue
from featstore.pixels.overview import overview
from featstore.pixels.tissue import MASK_MPP
from featstore.slides.slide import open_slide
from featstore.store import Geometry, Outline
from featstore.store.documents import digest, outlines_digest
from tests import synthetic
from tests.annotations.files import feature, qupath, square
from tests.stores import run

PLAIN = Geometry(mpp=(1, 1), size=(1000, 1000))


def outlines_of(tmp_path, *features):
    (tmp_path / "a.geojson").write_text(qupath(*features))
    return read_outlines(tmp_path / "a.geojson", PLAIN)


def corner(outline):
    return shapely.geometry.shape(outline.geometry).bounds[:2]


def test_a_file_without_areas_has_no_origin_to_doubt(tmp_path):
    (path := tmp_path / "a.geojson").write_text(qupath())
    geometry = PLAIN.model_copy(update={"bounds_origin": (500, 500)})
    assert read_outlines(path, geometry, tissue=Tissue(np.ones((9, 9), bool), 16)) == []


def test_outlines_from_the_other_origin_are_refused_until_it_is_named(tmp_path):
    scene = synthetic.glass(768, 1024)
    scene[224:448, 448:672] = synthetic.tissue(224, 224)
    slide = synthetic.write_mirax(tmp_path / "a.mrxs", scene, 1, scanned=lambda column, _: column)
    drawn, store = tmp_path / "drawn", tmp_path / "s"
    drawn.mkdir()
    extract = ["extract", slide, "--store", store, "--scales", 10, "--stain", "none"]
    commands = [
        [*extract, "--annotations", drawn],  # extracts the first time, and then skips
        ["annotate", store, drawn],
        ["preview", slide, "--out", tmp_path / "p", "--stain", "none", "--annotations", drawn],
    ]
    (drawn / "a.geojson").write_text(qupath(feature([square(448, 224, 224)])))
    for command in [[*commands[0], "--regions-only"], *commands, commands[0]]:
        assert "Give --annotation-origin image" in run(*command, status=1).stderr
    assert featstore.open_store(store)["a"].outlines == []
    for command in commands:
        run(*command, "--annotation-origin", "image")
        assert corner(*featstore.open_store(store)["a"].outlines) == (448, 224)
    run(*commands[1], "--annotation-origin", "bounds")
    assert corner(*featstore.open_store(store)["a"].outlines) == (448 + 256, 224)

    bow_tie = [[192, 224], [416, 448], [416, 224], [192, 448]]
    (drawn / "a.geojson").write_text(qupath(feature([bow_tie])))
    for command in commands[:2]:
        assert "cross themselves were repaired: 1 in Tumor" in run(*command).stderr
    (kept,) = featstore.open_store(store)["a"].outlines
    assert (corner(kept), kept.repaired) == ((448, 224), 1)


def test_the_leica_sample_tells_the_origins_apart(samples):
    with open_slide(samples / "faults/bounds.scn") as slide:
        geometry, tissue = slide.geometry, Tissue(overview(slide).mask, MASK_MPP)
    cropped, uncropped = (samples / f"faults/bounds-{n}.geojson" for n in ("cropped", "uncropped"))
    with pytest.raises(AnnotationError, match="--annotation-origin image"):
        read_outlines(uncropped, geometry, tissue=tissue)
    meant = read_outlines(cropped, geometry, tissue=tissue)
    assert read_outlines(uncropped, geometry, "image") == meant
    assert corner(*meant) == (448, 448)


@pytest.mark.parametrize(("left", "refused"), [(0, False), (320, True), (480, False)])
def test_where_both_origins_are_on_tissue_its_edge_may_decide(tmp_path, left, refused):
    geometry = Geometry(mpp=(1, 1), size=(1600, 1600), bounds_origin=(320, 320))
    tissue = Tissue(np.pad(np.ones((80, 80), bool), (20, 0)), 16)
    (path := tmp_path / "a.geojson").write_text(qupath(feature([square(left, left, 400)])))
    if refused:
        with pytest.raises(AnnotationError, match="follows the tissue's edge, against 0%"):
            read_outlines(path, geometry, tissue=tissue)
    else:
        assert corner(*read_outlines(path, geometry, tissue=tissue)) == (left + 320, left + 320)


def test_shapes_that_the_shift_pushes_off_the_slide_name_the_option(tmp_path):
    (path := tmp_path / "a.geojson").write_text(qupath(feature([square(700, 700, 100)])))
    with pytest.raises(AnnotationError, match=r"off the slide.*--annotation-origin image"):
        read_outlines(path, PLAIN.model_copy(update={"bounds_origin": (500, 500)}))


def test_repairs_are_counted_by_class_and_leave_the_digest_alone(tmp_path):
    bow_tie = feature([[[0, 0], [90, 90], [90, 0], [0, 90]]])
    stroma, tumor = outlines_of(tmp_path, bow_tie, bow_tie, feature([square(0, 0, 9)], "Stroma"))
    assert (stroma.repaired, tumor.repaired) == (0, 2)
    bare = {"name": tumor.name, "geometry": tumor.geometry}
    assert outlines_digest([tumor]) == outlines_digest([Outline(**bare)]) == digest([digest(bare)])


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("{'name': 'Tumor', 'color': [np.int32(200), 0, 0]}", "Tumor"),
        ("{'color': array([200,   0,   0], dtype=int32), 'name': \"Paget's\"}", "Paget's"),
        (json.dumps({"names": ["Tumor", "Grade 3/4 é"], "color": None}), "Tumor: Grade 3/4 é"),
        ("{not a dictionary}", "{not a dictionary}"),
        ("{'name': open('x')}", "{'name': open('x')}"),
    ],
)
def test_a_class_that_was_saved_as_text_is_found(tmp_path, text, name):
    (outline,) = outlines_of(tmp_path, feature([square(0, 0, 9)], classification=text))
    assert outline.name == name


def test_the_class_as_text_sample_has_two_classes(samples):
    found = read_outlines(samples / "faults/class-as-text.geojson", PLAIN)
    assert [outline.name for outline in found] == ["Stroma", "Tumor"]
