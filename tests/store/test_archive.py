import multiprocessing
import shutil
import zipfile

import pytest

import featstore
from featstore.errors import StoreError
from featstore.exchange import pack
from tests.stores import TUMOR, content, make_store, run


@pytest.fixture
def packed(tmp_path):
    store = make_store(tmp_path / "s", {"a": 1, "é ü/..": 2})
    store.set_outlines("a", [TUMOR])
    return pack(store, tmp_path / "p.zip").file


def rezip(source, target, rename, method=zipfile.ZIP_DEFLATED, extra=()):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", method) as new:
        for name in old.namelist():
            if renamed := rename(name):
                new.writestr(renamed, old.read(name))
        for name, data in extra:
            new.writestr(name, data)
    return target


def test_a_pack_opens_unzipped_and_zipped_again_by_hand(packed, tmp_path):
    shutil.unpack_archive(packed, tmp_path / "deep/er")
    again = shutil.make_archive(tmp_path / "again", "zip", tmp_path, "deep")
    mac = [("__MACOSX/x/._zarr.json", "x"), ("x/slides/.DS_Store", "x"), ("README.txt", "hello")]
    for copy in (
        tmp_path / "deep/er",
        again,
        rezip(packed, tmp_path / "mac.zip", lambda name: f"x/{name}", extra=mac),
        rezip(packed, tmp_path / "windows.zip", lambda name: f"x/{name}".replace("/", "\\")),
    ):
        assert content(copy) == content(packed)
        assert featstore.verify(copy).ok


@pytest.mark.parametrize("lost", ["slides/a/", "outlines/a/"])
def test_the_loss_of_a_whole_folder_of_a_pack_is_noticed(packed, tmp_path, lost):
    copy = rezip(packed, tmp_path / "c.zip", lambda name: not name.startswith(lost) and name)
    assert list(featstore.verify(copy).damaged) == ["a"]


def test_a_flipped_bit_or_a_cut_anywhere_in_a_zip_is_caught_or_harmless(packed, tmp_path):
    data, whole, copy, caught = packed.read_bytes(), content(packed), tmp_path / "c.zip", 0
    flips = (
        data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
        for at in range(0, len(data), 29)
    )
    for harmed in [*flips, *(data[:at] for at in range(0, len(data), 997))]:
        copy.write_bytes(harmed)
        try:
            passed = featstore.verify(copy).ok
        except StoreError:
            passed = False
        caught += not passed
        assert not passed or content(copy) == whole
    assert caught > len(data) // 29 // 2


def test_a_zip_is_never_changed_and_only_pack_makes_one(packed, tmp_path):
    before = packed.read_bytes()
    with pytest.raises(StoreError, match=r"only read.*featstore merge"):
        featstore.open_store(packed).set_outlines("a", [])
    assert "only read" in run("merge", tmp_path / "s", "--into", packed, status=1).stderr
    assert "Only `featstore pack`" in run("merge", packed, "--into", "no.zip", status=1).stderr
    assert packed.read_bytes() == before


def test_names_in_a_zip_lead_nowhere(packed, tmp_path):
    extra = [("../../out.txt", "x"), (f"{tmp_path}/abs.txt", "x"), ("slides/../../b/zarr.json", "")]
    copy = rezip(packed, tmp_path / "c.zip", lambda name: name, extra=extra)
    before = set(tmp_path.iterdir())
    run("merge", copy, "--into", tmp_path / "in/side")
    assert set(tmp_path.iterdir()) - before == {tmp_path / "in"}
    assert [path.name for path in (tmp_path / "in").iterdir()] == ["side"]


def test_a_zip_that_would_inflate_absurdly_is_refused_unread(packed):
    with zipfile.ZipFile(packed, "a") as archive:
        archive.writestr("slides/b/zarr.json", b"0")
        archive.filelist[-1].file_size = 2**40
    with pytest.raises(StoreError, match="claims to hold"):
        featstore.open_store(packed)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_processes_read_one_zip_side_by_side(packed):
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("no fork on this system")
    slide = featstore.open_store(packed)["a"]

    def read():
        for _ in range(300):
            slide.check_arrays()

    readers = [multiprocessing.get_context("fork").Process(target=read) for _ in range(2)]
    for reader in readers:
        reader.start()
    read()
    for reader in readers:
        reader.join()
    assert [reader.exitcode for reader in readers] == [0, 0]
