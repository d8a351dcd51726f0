"""Which patches are cut, how they are paired, and how they are augmented."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from torchvision.transforms.v2 import functional as reference

from featstore.encoders.device import pick_device
from featstore.errors import FeatstoreError
from featstore.pixels.inputs import gather
from featstore.pixels.patches import PatchCutter, views_at
from featstore.pixels.settings import choose_stain
from featstore.pixels.survey import survey
from featstore.pretrain.augment import Views, augment, center_crop, draw_views
from featstore.pretrain.batches import Batches
from featstore.pretrain.cache import CachedPatches, PatchCache, reading
from featstore.pretrain.hyperparameters import choose_hyperparameters, schedule_for
from featstore.pretrain.processes import ProcessGroup
from featstore.pretrain.sampling import (
    NONE,
    epoch_batches,
    neighbors_of,
    side_by_side,
    with_neighbors,
)
from featstore.pretrain.sources import Source, open_sources
from tests import synthetic

CPU = pick_device("cpu")


def grid(side, share=1.0, seed=0):
    cells = np.argwhere(np.random.default_rng(seed).random((side, side)) < share)
    return 112 + 224 * cells


def cached(folder, cache, mpp=1, stain="none"):
    scale, cache = f"{10 / mpp:g}x", PatchCache(cache, choose_stain(stain, None), CPU)
    with reading(CPU) as readers:
        filled = [
            cache.fill(source, [scale], 0, lambda s, _: side_by_side(s.centers, mpp, 99), readers)
            for source in open_sources(gather(folder))[0]
        ]
    return CachedPatches([entries[scale] for entries in filled], scale)


@given(st.sampled_from([1, 2, 4]), st.integers(1, 40), st.floats(0.1, 1), st.integers(0, 99))
def test_neighbours_are_one_patch_width_apart_on_one_slide(mpp, cap, share, seed):
    own = [side_by_side(grid(20, share, seed + n), mpp, cap) for n in range(2)]
    slides, centers = np.repeat([0, 1], [len(c) for c in own]), np.concatenate(own)
    apart = np.abs(centers[:, None] - centers).max(axis=2)
    together = slides[:, None] == slides
    adjacent = together & (apart == 224 * mpp)
    assert max(map(len, own)) <= cap
    assert (apart[together & ~np.eye(len(slides), dtype=bool)] >= 224 * mpp).all()

    neighbors = neighbors_of(slides, centers, 224 * mpp)
    for found, expected in zip(neighbors, adjacent, strict=True):
        assert sorted(found[found != NONE]) == np.flatnonzero(expected).tolist()
    rng = np.random.default_rng(seed)
    first, second = np.hsplit(with_neighbors(epoch_batches(len(slides), 8, rng), neighbors, rng), 2)
    assert np.where(adjacent.any(axis=1)[first], adjacent[first, second], first == second).all()


def test_a_cap_keeps_neighbours_from_all_over_a_large_slide():
    centers = side_by_side(grid(120), 1, 144)
    assert len(centers) == 144 and (np.ptp(centers, axis=0) > 60 * 224).all()
    assert (neighbors_of(np.zeros(144, int), centers, 224) != NONE).sum(axis=1).min() >= 3


@given(st.integers(1, 50), st.integers(1, 20))
def test_an_epoch_has_every_patch_and_no_short_batch(count, batch):
    batches = epoch_batches(count, batch, np.random.default_rng(0))
    assert batches.shape[1] == batch and batches.size < count + batch
    assert sorted(batches.ravel()[:count]) == list(range(count))


@pytest.mark.parametrize("mpp", [1, 2, 4])
def test_cached_patches_are_the_pixels_that_extraction_encodes(tmp_path, mpp):
    synthetic.write_svs(tmp_path / "s/a.svs", synthetic.tissue(448, 1120), 1.0)
    patches = cached(tmp_path / "s", tmp_path / "cache", mpp, "vahadane")
    stain, scale = choose_stain("vahadane", None), f"{10 / mpp:g}x"
    ours = center_crop(patches.read(np.arange(len(patches)), CPU))
    with reading(CPU) as readers, patches.entries[0].source.open() as slide:
        cutter = PatchCutter(views_at([scale], stain), CPU, readers)
        for step in cutter.cut(survey(slide, 224, stain), patches.centers):
            assert (ours[step.rows] - step.pixels[scale]).abs().max() <= 0.5
    assert len(patches) == {1: 10, 2: 3, 4: 2}[mpp]


def test_slides_are_decoded_once_and_damage_in_the_cache_is_refused(slides, tmp_path, monkeypatch):
    first = cached(slides, tmp_path)
    monkeypatch.delattr(Source, "open")
    again = cached(slides, tmp_path)
    assert torch.equal(first.read(np.arange(12), CPU), again.read(np.arange(12), CPU))
    with again.entries[0].path.open("r+b") as file:
        file.write(bytes(8))
    with pytest.raises(FeatstoreError, match="damaged"):
        again.read(np.arange(12), CPU)


def test_keys_are_shuffled_out_of_their_queries_groups_and_get_views_of_their_own(slides, tmp_path):
    recipe = choose_hyperparameters(batch_size=32, steps=2, crop=32)
    patches = cached(slides, tmp_path)
    a, b = Batches(patches, recipe, schedule_for(recipe, 12), ProcessGroup(CPU)).starting_at(0)
    groups = {frozenset(group.tolist()) for group in a.key_order.chunk(8)}
    assert groups.isdisjoint(frozenset(group.tolist()) for group in torch.arange(32).chunk(8))
    assert not torch.equal(a.key_order, b.key_order)
    assert (a.queries(slice(None))[a.key_order] != a.keys(slice(None))).flatten(1).any(1).all()
    steps = np.abs(patches.centers[a.patches[:16]] - patches.centers[a.patches[16:]])
    assert (steps.max(axis=1) == 224).all()


def picture():
    return torch.from_numpy(synthetic.tissue(320, 320)).permute(2, 0, 1)[None]


def one_view(shift=(0, 0), angle=0, flips=(1, 1), colours=(1, 1, 1)):
    views = Views(*(np.array([value], float) for value in (shift, angle, flips, colours)))
    return augment(picture(), views, 224)


def test_crops_flips_and_turns_match_other_libraries():
    plain, close = center_crop(picture()).float(), {"atol": 0.05, "rtol": 0}
    torch.testing.assert_close(one_view((48, -48)), picture()[..., :224, 96:].float(), **close)
    torch.testing.assert_close(one_view(flips=(-1, 1)), plain.flip(3), **close)
    torch.testing.assert_close(one_view(flips=(1, -1)), plain.flip(2), **close)
    turned = ndimage.rotate(picture().float().numpy(), 40, (3, 2), reshape=False, order=1)
    expected = center_crop(torch.from_numpy(turned))
    torch.testing.assert_close(one_view(angle=np.radians(40)), expected, **close)


@pytest.mark.parametrize("shift", [(0, 0), (-61.5, 20.25), (128, -128)])
def test_a_small_crop_is_what_scipy_samples_from_the_whole_patch(shift):
    views = Views(*(np.array([value], float) for value in (shift, 0.7, (1, 1), (1, 1, 1))))
    y, x = np.mgrid[:64, :64] - 31.5
    cos, sin = np.cos(0.7), np.sin(0.7)
    places = [sin * x + cos * y + shift[1] + 159.5, cos * x - sin * y + shift[0] + 159.5]
    channels = picture()[0].float().numpy()
    expected = [ndimage.map_coordinates(c, places, order=1, mode="reflect") for c in channels]
    np.testing.assert_allclose(augment(picture(), views, 64)[0], expected, atol=0.05)


@pytest.mark.parametrize("colours", [(1.4, 0.6, 1.2), (0.7, 1.4, 0.6)])
def test_colour_changes_match_torchvision(colours):
    expected = reference.adjust_brightness(center_crop(picture()) / 255, colours[0])
    expected = reference.adjust_saturation(
        reference.adjust_contrast(expected, colours[1]), colours[2]
    )
    torch.testing.assert_close(one_view(colours=colours), 255 * expected, atol=0.1, rtol=0)


def test_each_image_gets_its_own_view_and_no_blank_corner():
    views, _ = draw_views(24, 224, 0.4, np.random.default_rng(0))
    flat = augment(torch.full((24, 3, 320, 320), 100, dtype=torch.uint8), views, 224)
    assert flat.flatten(1).std(dim=1).max() < 0.01
    assert len(flat.flatten(1).mean(dim=1).unique()) == 24
    assert all(len(np.unique(values, axis=0)) > 3 for values in views)
