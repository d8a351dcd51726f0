"""One key serves many packs, and gives each slide one pseudonym."""

from concurrent.futures import ThreadPoolExecutor

import featstore
from featstore.exchange import pack
from tests.heads.cohorts import read_csv
from tests.stores import make_store


def names(store, file, key):
    return featstore.open_store(pack(store, file, pseudonymize=True, key=key).file).slide_ids


def test_packs_made_at_once_are_all_in_the_key(tmp_path):
    stores = [make_store(tmp_path / f"s{n}", {f"a{n}": n}, rows=3000) for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        sent = pool.map(lambda s: names(s, f"{s.location}.zip", tmp_path / "key.csv")[0], stores)
    assert set(sent) == {row["slide_pseudonym"] for row in read_csv(tmp_path / "key.csv")}


def test_a_pseudonym_follows_the_slide_and_not_its_id(tmp_path):
    first, other, again, renamed = (
        names(make_store(tmp_path / str(n), seeds), tmp_path / f"{n}.zip", tmp_path / "key.csv")
        for n, seeds in enumerate([{"a": 1}, {"a": 2}, {"a": 1}, {"b": 1}])
    )
    assert first == again == renamed != other


def test_a_key_without_fingerprints_is_continued_by_id_and_patient(tmp_path):
    key = tmp_path / "key.csv"
    key.write_text(
        "slide,slide_pseudonym,patient,patient_pseudonym,origin\n"
        "a,S-00000000000a,P1,P-000000000001,\nb,S-00000000000b,P2,P-000000000002,\n"
    )
    store = make_store(tmp_path / "s", {"a": 1, "b": 2}, patients={"a": "P1", "b": "P3"})
    sent = names(store, tmp_path / "s.zip", key)
    assert "S-00000000000a" in sent and "S-00000000000b" not in sent
    assert len({row["slide_pseudonym"] for row in read_csv(key)}) == 3
