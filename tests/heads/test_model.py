import json
import shutil
from pathlib import Path

import pytest

import featstore_heads
from featstore_heads import ModelError, model
from tests.heads import cohorts

ARCHIVES = Path(__file__).with_name("archives")


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained.model, tmp_path / "model")


@pytest.mark.parametrize(
    "name", ["model.json", "cohort.json", "reference.safetensors", "heads/5x-r1f3.safetensors"]
)
@pytest.mark.parametrize("harm", ["delete", "cut", "flip"])
def test_a_damaged_model_is_refused(copy, newcomers, name, harm, tmp_path):
    data = bytearray((copy / name).read_bytes())
    data[-9] ^= 1
    (copy / name).write_bytes(data[: len(data) // 2] if harm == "cut" else data)
    if harm == "delete":
        (copy / name).unlink()
    with pytest.raises(ModelError, match=f"{name} is missing or altered|no model at"):
        featstore_heads.score(copy, newcomers.path, out=tmp_path / "s.csv")
    assert not (tmp_path / "s.csv").exists()


def test_a_newer_format_is_refused(copy):
    content = json.loads((copy / "model.json").read_text()) | {"format_version": 99}
    (copy / "model.json").write_text(json.dumps(content))
    with pytest.raises(ModelError, match=r"version 99.*Upgrade"):
        model.Model(copy)


def test_the_heads_work_without_the_files_that_name_patients(copy, trained, newcomers, tmp_path):
    manifest = model.Model(copy).manifest
    files = {name: found for name, found in manifest.files.items() if name != "cohort.json"}
    (copy / "model.json").write_bytes(model.seal(manifest.model_copy(update={"files": files})))
    for path in [path for path in copy.rglob("*.*") if path.name != "model.json"]:
        if path.relative_to(copy).as_posix() not in files:
            path.unlink()
    kept = b"".join(path.read_bytes() for path in copy.rglob("*.*"))
    assert not any(text in kept for text in (b"s000", b"sP0", str(trained.model.parent).encode()))
    bare, whole = (
        featstore_heads.score(folder, newcomers.path, out=tmp_path / "s.csv").rows
        for folder in (copy, trained.model)
    )
    assert bare == [row | {"in_training": "unknown"} for row in whole]


@pytest.mark.parametrize("name", ["out", "out/notes.txt", "out/model.json"])
def test_what_is_not_a_model_is_never_replaced(cohort, name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(ModelError, match="not a featstore model"):
        cohort.train(tmp_path / "out")
    assert (tmp_path / name).read_text() == "{}"


def test_training_again_replaces_the_model_and_keeps_the_users_files(cohort, copy):
    (copy / "notes.txt").write_text("mine")
    cohort.train(copy, scales="10")
    assert (copy / "notes.txt").read_text() == "mine"
    assert not list(copy.glob("heads/5x-*"))


@pytest.mark.parametrize("archive", sorted(ARCHIVES.glob("v*")), ids=lambda path: path.name)
def test_models_of_every_released_format_score_as_they_did(archive, tmp_path):
    made = cohorts.ramps(tmp_path)
    expected = json.loads((archive / "expected.json").read_text())
    assert sorted(expected) == ["attention", "linear", "mlp"]
    for head, probabilities in expected.items():
        rows = featstore_heads.score(archive / head, made.path, out=tmp_path / "s.csv").rows
        assert cohorts.column(rows, "probability") == pytest.approx(probabilities, abs=0.01)
