from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.linear_model import Lasso

from featstore.errors import FeatstoreError
from featstore.stain.apply import Repainter
from featstore.stain.fit import DEFAULT_TARGET, MAX_GAIN, fit_slide, fit_target, stain_vectors
from featstore.stain.reference import StainToolsNormaliser
from featstore.stain.unmix import unmix, unmixing
from featstore.store.records import StainFit
from tests import synthetic

PICTURES = [
    "kather_Ref.png",
    "monuseg_TCGA-KB-A93J-01A-01-TS1.png",
    "monuseg_TCGA-RD-A8N9-01A-01-TS1.png",
    "tcga-green-pen.png",
    "torchstain_source.png",
    "torchstain_target.png",
    "wsi-blue-pen.png",
]


def repaint(rgb, fit, target=DEFAULT_TARGET):
    image = torch.tensor(rgb).permute(2, 0, 1)
    return Repainter(fit, target, torch.device("cpu"))(image).permute(1, 2, 0).numpy()


def degrees(a, b):
    return np.degrees(np.arccos((a * b).sum(axis=1).clip(max=1)))


@given(st.tuples(*[st.floats(0, 4)] * 3), st.sampled_from([0.01, 0.1]))
def test_concentrations_are_those_of_a_non_negative_lasso(density, penalty):
    lasso = Lasso(penalty / 3, fit_intercept=False, positive=True, tol=1e-12, max_iter=10**5)
    expected = lasso.fit(synthetic.STAINS.T, density).coef_
    got = unmix(np.array(density)[:, None], unmixing(synthetic.STAINS, penalty))
    np.testing.assert_allclose(got[:, 0], expected, atol=1e-5)


def test_a_known_mixture_is_recovered_haematoxylin_first_and_glass_stays_white():
    scene = synthetic.tissue(400, 400)
    fit = fit_slide(scene.reshape(-1, 3), DEFAULT_TARGET)
    assert fit.fallback is None
    assert degrees(stain_vectors(fit.stains), synthetic.STAINS).max() < 3
    assert fit.stains.strength == pytest.approx((1.6, 1.0), rel=0.1)
    assert fit == fit_slide(scene.reshape(-1, 3), DEFAULT_TARGET)
    assert (repaint(synthetic.glass(4, 4, (255, 255, 255)), fit) == 255).all()


def test_the_amount_of_glass_does_not_change_the_fit():
    pixels = synthetic.tissue(300, 300).reshape(-1, 3)
    padded = np.concatenate([pixels, synthetic.glass(900, 900).reshape(-1, 3)])
    assert fit_slide(padded, DEFAULT_TARGET) == fit_slide(pixels, DEFAULT_TARGET)


def test_two_stainings_of_one_scene_are_brought_together():
    scenes = [synthetic.tissue(300, 300, strength=s) for s in ((0.7, 1.4), (1.3, 0.8))]
    a, b = (repaint(s, fit_slide(s.reshape(-1, 3), DEFAULT_TARGET)).astype(int) for s in scenes)
    assert np.abs(scenes[0].astype(int) - scenes[1]).mean() > 20
    assert np.abs(a - b).mean() < 4


@pytest.mark.parametrize(
    ("strength", "fallback"), [((0, 1), "one stain only"), ((0.03, 0.05), "nearly white")]
)
def test_a_slide_without_two_stains_falls_back_and_gains_no_nuclei(strength, fallback):
    scene = synthetic.tissue(300, 300, strength=strength)
    fit = fit_slide(scene.reshape(-1, 3), DEFAULT_TARGET)
    assert fallback in fit.fallback
    assert max(fit.gain) <= MAX_GAIN
    assert repaint(scene, fit)[..., 0].min() > 170  # haematoxylin would take the red out


@pytest.mark.parametrize("name", PICTURES)
def test_vectors_and_pixels_agree_with_staintools(samples, name, monkeypatch):
    staintools, spams = pytest.importorskip("staintools"), pytest.importorskip("spams")
    # StainTools learns for one second, so its result would depend on the machine's load.
    monkeypatch.setattr(spams, "trainDL", partial(spams.trainDL, iter=4000, numThreads=1))
    rgb = np.array(Image.open(samples / "stain" / name).convert("RGB"))
    ours = fit_target(samples / "stain" / name, with_glass=True)
    theirs = staintools.VahadaneStainExtractor.get_stain_matrix(rgb.copy())
    assert degrees(stain_vectors(ours), theirs).max() < 1.5

    def fitted_already(image):  # the normaliser would spend as long on the same fit
        np.testing.assert_array_equal(image, rgb)
        return theirs

    monkeypatch.setattr(staintools.VahadaneStainExtractor, "get_stain_matrix", fitted_already)
    gain = np.divide(DEFAULT_TARGET.strength, ours.strength)
    got = repaint(rgb, StainFit(stains=ours, gain=gain.tolist()))
    expected = StainToolsNormaliser(DEFAULT_TARGET)(
        torch.tensor(rgb).permute(2, 0, 1)[None].float()
    )
    assert np.abs(got - expected[0].permute(1, 2, 0).numpy()).mean() < 4


def test_the_built_in_target_is_the_fit_of_its_picture(samples):
    fitted = fit_target(samples / "stain/kather_Ref.png")
    assert fitted.numbers() == pytest.approx(DEFAULT_TARGET.numbers(), abs=1e-3)


def test_staintools_leaves_a_patch_of_glass_as_it_is():
    pytest.importorskip("staintools")
    glass = torch.full((1, 3, 32, 32), 250.0)
    assert torch.equal(StainToolsNormaliser(DEFAULT_TARGET)(glass), glass)


def test_a_target_without_tissue_is_refused(tmp_path):
    Image.fromarray(synthetic.glass(64, 64)).save(tmp_path / "glass.png")
    with pytest.raises(FeatstoreError, match=r"glass\.png does not show two stains"):
        fit_target(tmp_path / "glass.png")
