import json

import numpy as np
import pytest
from PIL import Image

from featstore_heads import score
from featstore_heads.report import heatmap
from tests.heads import cohorts

WHITE, AMBER = (247, 247, 247), (255, 224, 130)


def legend(text):
    return heatmap.sheet({"a": Image.new("RGB", (900, 10))}, {}, text).tobytes()


def test_letters_are_drawn_and_other_characters_are_spelled_out():
    assert len({legend(text) for text in ("ö", "ä", "Ж", "И", r"\xf6", r"\u0416")}) == 6
    assert legend("a\r\0\n胃") == legend(r"a\r\x00\n\u80c3")


def test_white_is_at_the_centre():
    found = heatmap.colours(np.array([0, 0.6, 1]), 0.6)
    assert found.tolist() == [[33, 102, 172], [*WHITE], [178, 24, 43]]


def test_a_heatmap_turns_red_at_the_threshold_and_warns_of_an_unlike_slide(tmp_path):
    def faint(rng, rows, label, patient):
        return rng.normal(size=(rows, cohorts.DIM)) + 0.3 * label

    def far(rng, rows, label, patient):
        return faint(rng, rows, 0, patient) + 30 * patient

    cohort = cohorts.make(tmp_path, [0, 0, 1] * 8, draw=faint, seed=3)
    model = cohort.train(tmp_path / "m", folds=3).model
    new = cohorts.make(tmp_path, [0, 0], draw=far, name="n", seed=1, rows=200, ids=["a\r", "\0b"])
    rows = score(model, new.path, out=tmp_path / "o.csv", heatmaps=tmp_path / "o").rows
    rows = {row["slide"]: row for row in rows}
    for slide, stem, unlike in (("a\r", "a%0D", False), ("\0b", "%00b", True)):
        picture = np.asarray(Image.open(tmp_path / f"o/{stem}.png")).astype(int)
        tiles = json.loads((tmp_path / f"o/{stem}.geojson").read_text())["features"]
        assert rows[slide]["unlike_training"] == unlike == (tuple(picture[0, 0]) == AMBER)
        assert ("unlike_training" in tiles[0]["properties"]["measurements"]) == unlike
        threshold, bar = rows[slide]["threshold"], picture[-20, 22:182]
        assert bar.sum(axis=1).argmax() / 159 == pytest.approx(threshold, abs=0.01)

    tiles = json.loads((tmp_path / "o/a%0D.geojson").read_text())["features"]
    chances = np.array([t["properties"]["measurements"]["probability of 1"] for t in tiles])
    red = np.array([t["properties"]["color"][0] > t["properties"]["color"][2] for t in tiles])
    clear = abs(chances - threshold) > 0.002
    assert (red == (chances > threshold))[clear].all()
    assert (red != (chances > 0.5))[clear].any()
