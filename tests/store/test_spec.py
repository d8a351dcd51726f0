"""The pages on the format and on Python access, held against real stores."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import xxhash

from featstore.exchange import pack
from featstore.store.schema import json_schema
from tests.released.make import ROWS, features, make_store

DOCS = Path(__file__).parents[2] / "docs"
SPEC = (DOCS / "store-format.md").read_text("utf-8")
SCHEMA = json.loads((DOCS / "store-format.schema.json").read_text("utf-8"))


def example(page):
    return re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spec")
    pack(make_store(folder / "cohort.zarr"), folder / "cohort.zip")
    return folder


def test_the_plain_zarr_example_reads_a_folder_and_a_zip_without_featstore(folder):
    program = example(SPEC) + (
        "import json, sys\n"
        "read = lambda path: {s: rows.tolist() for s, _, rows in read_slides(path, '10x')}\n"
        "print(json.dumps([read('cohort.zarr'), read('cohort.zip')]))\n"
        "assert 'featstore' not in sys.modules"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=folder)
    assert json.loads(printed) == [{slide: features(slide, "10x").tolist() for slide in ROWS}] * 2


def test_the_python_example_runs(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    names = {}
    exec(example((DOCS / "exchange.md").read_text("utf-8")), names)
    rows = np.concatenate([features(slide, "10x") for slide in ROWS])
    np.testing.assert_allclose(names["mean"], rows.mean(axis=0, dtype=float), rtol=1e-5)
    assert len(capsys.readouterr().out.splitlines()) == len(ROWS)


def test_the_schema_is_that_of_the_code():
    assert json_schema() == SCHEMA, (
        "python -m featstore.store.schema > docs/store-format.schema.json"
    )


def test_the_spec_names_every_field():
    fields = {name for kind in SCHEMA["$defs"].values() for name in kind["properties"]}
    assert not {name for name in fields if not re.search(rf"[`.]{name}`", SPEC)}


@pytest.mark.parametrize(
    ("pattern", "kind"),
    [
        ("zarr.json", "Header"),
        ("slides/*/zarr.json", "SlideRecord"),
        ("outlines/*/outlines.json", "Outlines"),
        ("failures/*/zarr.json", "Failure"),
    ],
)
def test_documents_follow_the_schema_and_the_checksum_rule(folder, pattern, kind):
    validator = jsonschema.Draft202012Validator(SCHEMA | {"anyOf": [{"$ref": f"#/$defs/{kind}"}]})
    paths = list((folder / "cohort.zarr").glob(pattern))
    assert paths and not validator.is_valid({})
    for path in paths:
        attributes = json.loads(path.read_text())["attributes"]
        validator.validate(attributes["featstore"])
        text = json.dumps(attributes["featstore"], sort_keys=True, separators=(",", ":"))
        assert xxhash.xxh3_128_hexdigest(text.encode()) == attributes["checksum"]
