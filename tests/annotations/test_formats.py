import json
import math
import random

import numpy as np
import pytest
from shapely.geometry import shape

from featstore.annotations import AnnotationError, markup, read_outlines, reading, shapes
from featstore.store import Geometry
from tests.annotations.files import aperio, asap, feature, ndpa, qupath, region, square

SLIDE = {"mpp": (0.5, 0.5), "size": (2000, 1000)}
BIG, SMALL = square(0, 0, 100), square(10, 10, 20)


@pytest.fixture
def read(tmp_path):
    """Each class's shape in a file with this content."""

    def run(content, **geometry):
        path = tmp_path / "drawn"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        outlines = read_outlines(path, Geometry(**SLIDE | geometry))
        return {outline.name: shape(outline.geometry) for outline in outlines}

    return run


def areas(found):
    assert all(area.is_valid for area in found.values())
    return {name: pytest.approx(area.area, rel=1e-3) for name, area in found.items()}


@pytest.mark.parametrize("wrap", [qupath, lambda one: json.dumps([one]), json.dumps])
def test_qupath_as_a_collection_a_list_or_one_feature(read, wrap):
    two_parts = feature([[BIG, SMALL], [square(200, 0, 10)]], kind="MultiPolygon")
    assert areas(read(wrap(two_parts))) == {"Tumor": 10_000 - 400 + 100}


def test_qupath_points_lines_and_detections_are_not_regions(read):
    far = [square(500, 500, 50)]
    mixed = qupath(
        feature([BIG]),
        feature([5, 5], kind="Point"),
        feature(far[0], kind="LineString"),
        *(feature(far, objectType=kind) for kind in ("cell", "detection", "tile")),
        feature(far, objectType=None, object_type="detection"),
        feature(far, objectType=None) | {"id": "PathCellObject"},
    )
    assert areas(read(mixed)) == {"Tumor": 10_000}


def test_qupath_classes_come_from_the_classification_then_the_name(read):
    child = feature([SMALL], "Nested")
    found = read(
        qupath(
            feature([BIG], "tumor", childObjects=[child]),
            feature([square(50, 0, 100)], "Tumor "),
            feature([SMALL], classification={"names": ["Tumor", "Positive"]}),
            feature([SMALL], classification=None) | {"properties": {"name": "Margin"}},
            feature([SMALL], classification=None),
            feature([SMALL], "Tissue"),
        )
    )
    names = ["Margin", "Nested", "Tissue outline", "Tumor", "Tumor: Positive", "unclassified"]
    assert list(found) == names
    assert found["Tumor"].area == 15_000


def test_only_qupath_measures_from_the_bounds_origin(read):
    origin = {"bounds_origin": (300, 40)}
    assert read(qupath(feature([BIG])), **origin)["Tumor"].bounds == (300, 40, 400, 140)
    assert read(asap(("Tumor", "Polygon", BIG)), **origin)["Tumor"].bounds == (0, 0, 100, 100)


@pytest.mark.parametrize("order", [1, -1])
def test_aperio_negative_regions_are_cut_out_of_their_layer_in_any_order(read, order):
    regions = [region(BIG), region(SMALL, negative=1)][::order]
    found = read(aperio(("Tumor", *regions), ("Stroma", region(BIG))))
    assert areas(found) == {"Stroma": 10_000, "Tumor": 9_600}


def test_an_aperio_layer_of_only_negative_regions_is_cut_out_of_all(read):
    found = read(aperio(("Folds", region(SMALL, negative=1)), ("Tumor", region(BIG))))
    assert areas(found) == {"Tumor": 9_600}


def test_aperio_two_vertices_make_an_ellipse_or_a_rectangle_but_not_a_ruler(read):
    corners = [[300, 200], [100, 100]]
    found = read(aperio(*((f"type {kind}", region(corners, kind)) for kind in range(5))))
    assert areas(found) == {"type 1": 20_000, "type 2": math.pi * 100 * 50}
    assert found["type 2"].bounds == pytest.approx((100, 100, 300, 200))


def test_aperio_layers_without_names_stay_apart(read):
    layers = ("", region(BIG)), ("", region(SMALL), region(BIG, text="Invasive"))
    assert list(read(aperio(*layers))) == ["Invasive", "Layer 1", "Layer 2"]


def test_an_aperio_outline_drawn_in_several_strokes_is_one_area(read):
    angles = np.linspace(0, 2 * np.pi, 360, endpoint=False)
    circle = 500 + 400 * np.column_stack([np.cos(angles), np.sin(angles)])
    strokes = circle[:120], circle[240:], circle[120:240][::-1]
    assert areas(read(aperio(("Tumor", *map(region, strokes))))) == {"Tumor": math.pi * 400**2}


def test_an_aperio_shape_drawn_twice_is_not_taken_for_two_strokes(read):
    twice = aperio(("Tumor", region(BIG), region(square(5, 0, 100))))
    assert areas(read(twice)) == {"Tumor": 10_500}


@pytest.mark.parametrize(("group", "hole"), [("Tumor", "Exclusion"), ("_0", "_2"), ("x", "holes")])
def test_asap_exclusion_groups_are_cut_out(read, group, hole):
    found = read(asap((hole, "Polygon", SMALL), (group, "Spline", BIG)))
    assert areas(found) == {"Tumor" if group == "_0" else group: 9_600}


def test_an_asap_exclusion_inside_a_group_is_cut_out_of_that_group_only(read):
    drawn = ("a", "Polygon", BIG), ("b", "Polygon", BIG), ("Exclude", "Polygon", SMALL)
    found = read(asap(*drawn, groups='<Group Name="Exclude" PartOfGroup="a"/>'))
    assert areas(found) == {"a": 9_600, "b": 10_000}


def test_asap_decimal_commas_are_read_and_point_sets_are_not_areas(read):
    points = [("0", "0"), ("10,5", "0"), ("10,5", "20,0"), ("0", "20")]
    found = read(asap(("None", "Rectangle", points), ("Cells", "PointSet", BIG)))
    assert areas(found) == {"unclassified": 210}


def test_ndpa_is_placed_with_the_slides_offset(read):
    slide = {"center_offset_nm": (3_000_000, -1_000_000), "mpp": (0.5, 0.25)}
    corners = square(3_000_000, -1_050_000, 50_000)
    points = "".join(f"<point><x>{x}</x><y>{y}</y></point>" for x, y in corners)
    outline = f"<closed>1</closed><pointlist>{points}</pointlist>"
    assert read(ndpa("freehand", outline), **slide)["Tumor"].bounds == (1000, 300, 1100, 500)
    assert read(ndpa("freehand", outline.replace(">1<", ">0<")), **slide) == {}
    circle = ndpa("circle", "<x>3000000</x><y>-1000000</y><radius>10000</radius>")
    assert read(circle, **slide)["Tumor"].bounds == pytest.approx((980, 460, 1020, 540))
    with pytest.raises(AnnotationError, match="centre of the glass"):
        read(circle)


def test_a_self_crossing_polygon_keeps_both_lobes(read):
    bow_tie = [[0, 0], [100, 100], [100, 0], [0, 100]]
    assert areas(read(qupath(feature([bow_tie])))) == {"Tumor": 5_000}


def test_a_pen_that_goes_round_twice_leaves_no_hole(read):
    assert areas(read(aperio(("Tumor", region([*BIG, [0, 0], *SMALL, [10, 10]]))))) == {
        "Tumor": 10_000
    }


def test_shapes_without_an_area_are_passed_over(read):
    flat = [[0, 0], [5, 5], [9, 9]]
    assert read(qupath(feature([flat]), feature([]), feature([[[1, 1]]]))) == {}
    assert read(aperio(("Tumor", region([]), region([[1, 1]], kind=2)))) == {}


def test_the_order_of_shapes_does_not_change_the_outlines(read):
    rng = random.Random(0)
    drawn = [feature([[[rng.uniform(0, 99) for _ in "xy"] for _ in range(3)]]) for _ in range(30)]
    assert read(qupath(*drawn))["Tumor"].wkb == read(qupath(*drawn[::-1]))["Tumor"].wkb


@pytest.mark.parametrize("text", [qupath(feature([BIG], "Tumör")), asap(("Tumör", "Polygon", BIG))])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encoding_and_leading_lines_do_not_matter(read, text, encoding):
    assert areas(read(f"\r\n{text}".encode(encoding))) == {"Tumör": 10_000}


def test_the_case_of_xml_names_does_not_matter(read):
    assert areas(read(aperio(("Tumor", region(BIG))).upper())) == {"TUMOR": 10_000}


def test_a_shape_may_cross_the_edge_but_not_lie_off_the_slide(read):
    assert areas(read(qupath(feature([square(-50, -50, 100)])))) == {"Tumor": 10_000}
    with pytest.raises(AnnotationError, match=r"off the slide \(1 of 2: Stroma\).*2000 × 1000"):
        read(qupath(feature([BIG]), feature([square(0, 1500, 10)], "Stroma")))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("x,y\n1,2", "not QuPath GeoJSON"),
        ("<svg/>", "not QuPath GeoJSON"),
        ('<Annotations><Region><V X="1" Y="1"/></Region></Annotations>', "not QuPath GeoJSON"),
        (qupath(feature([BIG]))[:-9], "not valid JSON"),
        ('{"scanner": "x"}', "object 1 is not a GeoJSON feature"),
        (qupath(feature([BIG]), feature(BIG)), "object 2 is not a GeoJSON feature"),
        (qupath(feature([[*BIG, [math.nan, 0]]])), "not a position"),
        (aperio(("a", region([["nan", 0], *BIG]), region(BIG), region(BIG))), "not a position"),
        (aperio(("a", region([["left", 0], *BIG]))), "'left' where a coordinate"),
        (aperio(("a", region(BIG)))[:-9], "not valid XML"),
        ('<!DOCTYPE a [<!ENTITY e "Tumor">]>' + aperio(("&e;", region(BIG))), "entities"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(read, content, cause):
    with pytest.raises(AnnotationError, match=f"drawn: .*{cause}"):
        read(content)


@pytest.mark.parametrize(
    ("module", "unit"),
    [
        (reading, "bytes"),
        (markup, "vertices"),
        (shapes, "vertices"),
        (shapes, "shapes"),
        (shapes, "classes"),
    ],
)
def test_a_file_past_a_limit_is_refused(read, monkeypatch, module, unit):
    monkeypatch.setattr(module, f"MAX_{unit.upper()}", 1)
    with pytest.raises(AnnotationError, match=f"more than 1 {unit}"):
        read(asap(("a", "Polygon", BIG), ("b", "Polygon", BIG)))


@pytest.mark.parametrize(
    ("name", "classes"),
    [
        ("CMU-1-Small-Region.xml", {"Layer 1": 460_627.5}),  # the area that the file states
        ("CMU-1_segmentation.xml", {"benign": 1_045_867, "malignant": 2_274_165}),
        ("dlup_qupath05.geojson", {"I": 117_310.5, "UT": 51_687.5}),
        ("histoqc_geojson_example.json", {"Invborder": 1_545_939_628, "Tumor": 2_265_677_914}),
        ("histoqc_holed.geojson", {"unclassified": 7_827_735}),
        ("lazyslide_annotations_mixed.ndpa", {"Tumor": 200 * 400}),
        ("luna_test_cell_detections.geojson", {}),
        ("pylmd_annotated_regions.geojson", {"Region1": 357_668.5, "region2": 153_446}),
        ("wsidicom_qupath-ellipse.json", {"ellipse": 45_350.5}),
        ("wsidicom_qupath-line.json", {}),
    ],
)
def test_real_files(read, samples, name, classes):
    content = (samples / "annotations" / name).read_bytes()
    assert areas(read(content, size=(200_000, 200_000), center_offset_nm=(0, 0))) == classes
