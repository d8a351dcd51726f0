"""A slide is known by its features, and no other slide is taken for it."""

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

import featstore
from featstore.identity.copies import find_copies, same_rows, similar_pairs
from featstore.identity.groups import connected
from featstore.identity.keys import Keys
from featstore.store.sketch import sketch, tokens
from tests.stores import centers


def noisy(rows, share, seed=0):
    rows = rows.astype(np.float32)
    noise = np.random.default_rng(seed).normal(size=rows.shape)
    return (rows + share * np.sqrt((rows**2).mean()) * noise).astype(np.float16)


def copies(tmp_path, *labs):
    """The groups that `find_copies` makes of some stores' bags of rows."""
    slides = []
    for number, bags in enumerate(labs):
        dims = {"10x": bags[0].shape[1]}
        store = featstore.create_store(tmp_path / str(number), encoder="mine", dims=dims)
        for at, rows in enumerate(bags):
            place = {"centers": centers(len(rows)), "mpp": 1}
            slides.append(store.add_slide(str(at), features={"10x": rows}, **place))
    return find_copies(slides, ["10x"], Keys())


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_a_copy_may_be_rounded_shuffled_and_lack_rows(tmp_path, rng):
    rows = np.abs(rng.normal(size=(300, 256)))
    others = [noisy(rows, 0.02), rng.permutation(rows), noisy(rows[:200], 0.005)]
    assert copies(tmp_path, [rows], others) == [0, 0, 0, 0]


def test_equal_means_or_equal_differences_make_no_copy(tmp_path, rng):
    rows, other = rng.normal(size=(2, 40, 64))
    same_mean = other - other.mean(axis=0) + rows.mean(axis=0)
    half = np.vstack([rows[:20], other[:20]])
    assert copies(tmp_path, [rows], [same_mean, rows + 0.3, 1.2 * rows, half]) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("rows", [1, 2, 5, 60])
def test_near_blank_slides_stay_apart(tmp_path, rng, rows):
    blank, tint = np.abs(rng.normal(size=(2, 128)))
    bags = [
        blank + 0.002 * rng.normal(size=(rows, 128)) + 0.004 * rng.random((rows, 1)) * tint
        for _ in range(12)
    ]
    assert copies(tmp_path, bags) == list(range(12))


def test_real_slides_match_their_own_second_encoding_and_no_other_slide(samples):
    files = sorted((samples / "tcga").glob("*.safetensors"))
    bags = [rows for file in files for rows in safetensors.numpy.load_file(file).values()]
    both = bags + [noisy(rows, 0.014) for rows in bags]  # a cosine of 0.9999
    sketches, own = list(map(sketch, both)), [(at, at + len(bags)) for at in range(len(bags))]
    assert [(a, b) for a, b in similar_pairs(sketches, 2) if same_rows(both[a], both[b])] == own
    assert similar_pairs(sketches, 8) == own  # as a model matches, without the rows


def test_the_sketch_of_stored_models_never_changes():
    rows = np.sin(np.arange(20 * 32.0).reshape(20, 32) ** 2).astype(np.float16)
    assert tokens(sketch(rows))[:3].tolist() == [393212737, 4284712365, 3861102839]
    assert tokens(sketch(rows[:1]))[:3].tolist() == [3889487380, 1819370271, 2319278962]


def test_tokens_that_many_slides_share_propose_no_pairs(rng):
    common = sketch(rng.normal(size=(9, 16)).astype(np.float16))
    assert len(similar_pairs([common] * 5, 2)) == 10
    assert similar_pairs([common] * 500, 2) == []


@given(st.lists(st.sets(st.integers(0, 20), max_size=3), min_size=1, max_size=25))
def test_groups_are_scipys_connected_components(tags):
    labels = connected_components(np.array([[bool(a & b) for a in tags] for b in tags]))[1].tolist()
    assert connected(tags) == [labels.index(label) for label in labels]
