import shutil

import numpy as np
import pytest

from featstore.errors import FeatstoreError
from featstore.pixels.inputs import gather
from featstore.slides.discovery import SlideSource, find_slides
from tests import synthetic

SCENE = synthetic.tissue(256, 256)


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def ids(*paths):
    return sorted(source.id for source in gather(paths).sources)


def test_ids_are_file_names_as_typed_at_any_depth(tmp_path):
    touch(tmp_path, "a.1.svs", "x/a.2.svs", "x/y/S1.SVS", "é b.ome.tif", "._a.1.svs", "notes.txt")
    (tmp_path / "x/loop").symlink_to(tmp_path)
    assert ids(tmp_path, tmp_path / "a.1.svs") == ["S1", "a.1", "a.2", "é b"]


@pytest.mark.parametrize("other", ["s1.tiff", "more/s1.svs", "more/S1.svs"])
def test_two_files_with_one_id_are_refused(tmp_path, other):
    touch(tmp_path, "s1.svs", other)
    with pytest.raises(FeatstoreError, match=f"s1.svs, .*{other}"):
        ids(tmp_path)


def test_a_slide_of_many_files_is_one_slide(tmp_path):
    synthetic.write_mirax(tmp_path / "m.mrxs", SCENE, 0.5)
    synthetic.write_dicom(tmp_path / "case-1", SCENE, 0.5)
    synthetic.write_dicom(tmp_path / "case-2", SCENE, 0.5)
    synthetic.write_dicom(tmp_path / "mixed", SCENE, 0.5, prefix="a")
    synthetic.write_dicom(tmp_path / "mixed", SCENE, 0.5, prefix="b")
    assert ids(tmp_path) == ["a0000", "b0000", "case-1", "case-2", "m"]
    assert ids(tmp_path / "case-1/0001.dcm", tmp_path / "case-1/0000.dcm") == ["case-1"]


def test_a_folder_without_slides_is_refused(tmp_path):
    with pytest.raises(FeatstoreError, match="no slides in"):
        ids(tmp_path)


def test_a_fingerprint_follows_the_pixels_and_not_the_name(tmp_path):
    for name, scene in (("a", SCENE), ("b", SCENE), ("c", SCENE[::-1])):
        synthetic.write_mirax(tmp_path / f"{name}.mrxs", scene, 0.5)
    a, b, c = (source.fingerprint() for source in find_slides([tmp_path]))
    assert a == b != c


def test_a_large_file_is_sampled_to_its_last_byte(tmp_path):
    (tmp_path / "a").write_bytes(np.random.default_rng(0).bytes(40 << 20))
    shutil.copy(tmp_path / "a", tmp_path / "b")
    a, b = SlideSource("a", tmp_path / "a"), SlideSource("b", tmp_path / "b")
    assert a.fingerprint() == b.fingerprint()
    with b.path.open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"edit")
    assert a.fingerprint() != b.fingerprint()
