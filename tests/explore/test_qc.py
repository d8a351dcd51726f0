import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from featstore import create_store
from featstore.exchange import pack
from featstore.explore import qc
from featstore.explore.quality.check import check_store
from featstore.tables.csv_files import read_csv
from tests import synthetic
from tests.browser import rendered
from tests.explore.lab import ODD, centers, commit
from tests.stores import run


def add(store, name, rows, **notes):
    store.add_slide(name, centers=centers(len(rows), 1), mpp=0.5, features={"10x": rows}, **notes)


def cohort(path, count, shift=lambda number: 0):
    store, rng = create_store(path, encoder="synthetic", dims={"10x": 32}), np.random.default_rng(0)
    for number in range(count):
        rows = 1 + 0.1 * rng.normal(size=32) + rng.normal(size=(40, 32)) + shift(number)
        add(store, f"s{number:02}", rows)
    return store


def flags_in(folder):
    return {row["slide"]: row["flags"] for row in read_csv(folder / "qc.csv") if row["flags"]}


def test_planted_faults_are_flagged_and_sound_slides_are_not(tmp_path):
    store, rng = cohort(tmp_path / "s", 14), np.random.default_rng(1)
    add(store, "copy", store["s03"].features("10x")[::-1] * 1.001)
    add(store, "foreign", rng.normal(size=(40, 32)) + np.arange(32) % 2 * 2)
    add(store, "biopsy", 1 + rng.normal(size=(3, 32)))
    add(store, "speck", 1 + rng.normal(size=(1, 32)))
    store.note_failure("broken", "The file is cut short.")
    (tmp_path / "s/slides/s07/10x/c/0/0").write_bytes(b"")
    for name, strength in {"a": 1, "b": 0.7, "c": 1.3, "d": 1, "pale": 0.25}.items():
        rows = {"10x": 1 + rng.normal(size=(40, 32))}
        picture = synthetic.tissue(60, 60, strength=(strength, strength))
        commit(store, name, rows, centers(40, 1), size=(960, 960), thumbnail=picture)
    found = json.loads(run("qc", tmp_path / "s", "--out", tmp_path / "qc", "--json").stdout)
    expected = {"copy": "duplicate", "s03": "duplicate", "foreign": "outlier", "pale": "faded"}
    assert flags_in(tmp_path / "qc") == expected | {"broken": "failed", "s07": "damaged"}
    assert "s03" in found["flagged"]["copy"]["duplicate"] and found["slides"] == 24
    assert "Stain could not be measured on 17 of 22" in " ".join(found["unmeasured"])


def test_blur_and_ink_come_from_the_stored_quality(tmp_path):
    store, rng = cohort(tmp_path / "s", 1), np.random.default_rng(1)
    faults = {"a": (0, 0), "b": (0, 0), "soft edge": (15, 1), "half": (50, 0), "pen": (0, 8)}
    for name, (blurred, inked) in faults.items():
        quality = np.column_stack([np.ones(100), np.zeros(100), rng.uniform(0.3, 0.45, 100)])
        quality[:blurred, 2], quality[:inked, 1], quality[-1, 2] = 0.18, 0.1, np.nan
        rows = {"10x": 1 + rng.normal(size=(100, 32))}
        commit(store, name, rows, centers(100, 1), size=(960, 960), quality=quality)
    result = qc(store, tmp_path / "qc")
    assert flags_in(tmp_path / "qc") == {"half": "blurred", "pen": "inked"}
    assert result.flags["pen"]["inked"].startswith("8%") and "1 of 6" in result.unmeasured[0]


@pytest.mark.parametrize(("shift", "low", "high"), [(0, 0.25, 0.75), (0.6, 0.95, 1)])
def test_the_site_is_predicted_only_if_the_features_show_it(tmp_path, shift, low, high):
    store = cohort(tmp_path / "s", 40, lambda number: shift * (np.arange(32) % 2 == number % 2))
    sites = pd.DataFrame({"slide": store.slide_ids, "Hospital": ["north", "South"] * 20})
    sites.to_csv(tmp_path / "t.csv", index=False)
    effect = qc(store, tmp_path / "qc", labels=tmp_path / "t.csv").site_effects["site"]
    assert low <= effect.auc <= high and (effect.sites, effect.slides) == (2, 40)


def test_a_patients_other_slides_do_not_give_the_site_away(tmp_path):
    looks = np.random.default_rng(5).normal(size=(24, 32))
    store = cohort(tmp_path / "s", 72, lambda number: looks[number // 3])
    table = pd.DataFrame({"slide": store.slide_ids, "site": np.arange(72) // 36})
    table.to_csv(tmp_path / "slides.csv", index=False)
    table.assign(patient=np.arange(72) // 3).to_csv(tmp_path / "patients.csv", index=False)
    leaky, grouped = (
        qc(store, tmp_path / "qc", labels=tmp_path / name).site_effects["site"].auc
        for name in ("slides.csv", "patients.csv")
    )
    assert leaky > 0.9 and grouped < 0.75


def test_the_page_shows_patches_and_keeps_text_as_text(lab, tmp_path):
    arguments = "--labels", lab / "labels.csv", "--slides", lab / "scans"
    run("qc", lab / "lab.zarr", "--out", tmp_path, *arguments)
    page = rendered(tmp_path / "index.html")
    assert re.findall("<h3>(\\w+)</h3>", page) == ["Site", "diagnosis"]
    assert page.count("<circle") == 24 and "&lt;b&gt;sick&lt;/b&gt; (6)" in page
    assert not re.search(r'<img src="?x"? |<b>', re.sub('title="[^"]*"', "", page))
    assert page.count("data:image/jpeg") > 50 and "enlarged from the thumbnails" not in page
    assert ODD in [row["slide"] for row in read_csv(tmp_path / "qc.csv")]
    run("qc", lab / "lab.zarr", "--out", tmp_path)
    assert "enlarged from the thumbnails" in (tmp_path / "index.html").read_text()


def test_origins_are_sites_and_a_pack_is_checked(lab, tmp_path):
    pack(lab / "lab.zarr", tmp_path / "sent.zip", pseudonymize=True)
    assert len(qc(tmp_path / "sent.zip", tmp_path / "qc").flags) == 12
    store = cohort(tmp_path / "north", 6)
    for number in range(6):
        rows = np.random.default_rng(number).normal(size=(9, 32)) + np.arange(32) % 2
        add(store, f"t{number}", rows, origin="south")
    assert qc(store, tmp_path / "qc").site_effects["site"].auc == 1


@pytest.mark.parametrize("count", [1, 2, 3, 9])
def test_tiny_and_blank_cohorts(tmp_path, count):
    store = create_store(tmp_path / "s", encoder="synthetic", dims={"10x": 1})
    for number in range(count):
        add(store, f"s{number}", np.full((1, 1), number))
    assert len(qc(store, tmp_path / "qc").flags) == count


def test_refusals(lab, tmp_path):
    shutil.copy(lab / "labels.csv", tmp_path / "t.csv")
    (tmp_path / "other.csv").write_text("slide,x\nnone,1\n")
    command = "qc", lab / "lab.zarr", "--out", tmp_path / "qc"
    assert "matches a slide" in run(*command, "--labels", tmp_path / "other.csv", status=1).stderr
    said = run(*command, "--labels", tmp_path / "t.csv", "--target", "diagnose", status=1).stderr
    assert "Near names: diagnosis" in said
    assert "need --labels" in run(*command, "--target", "x", status=2).stderr
    assert not (tmp_path / "qc").exists()


def test_real_features_raise_no_false_alarms(samples, tmp_path):
    store = create_store(tmp_path / "s", encoder="hipt", dims={"10x": 192})
    for name, rows in list(load_file(samples / "tcga/stomach.safetensors").items())[::6]:
        add(store, name, rows)
    assert not any(check_store(store, "10x").flags.values())
