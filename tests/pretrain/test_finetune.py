import numpy as np
import pytest

from featstore.encoders.device import pick_device
from featstore.encoders.resnet50.encoder import ResNet50
from featstore.pixels.inputs import gather
from featstore.pixels.settings import choose_stain
from featstore.pretrain.finetune import Finetuner, FinetuneSettings, Labelled
from featstore.pretrain.network import Network
from featstore.pretrain.sources import open_sources
from featstore.runtime import has_bfloat16
from tests import synthetic


@pytest.mark.parametrize("precision", ["float32", "auto"], ids=["float32", "bfloat16"])
def test_the_backbone_learns_with_the_head_and_the_best_epoch_is_kept(tmp_path, precision):
    if precision == "auto" and not has_bfloat16():
        pytest.skip("this CPU has no bfloat16")
    for n in range(4):
        pixels = synthetic.tissue(224, 448, n, strength=(1, 0.4 + 1.6 * (n % 2)))
        synthetic.write_svs(tmp_path / f"slides/{n}.svs", pixels, 1.0)
    sources = sorted(open_sources(gather(tmp_path / "slides"))[0], key=lambda source: source.id)
    centers = np.array([[112, 112], [336, 112]])
    slides = [Labelled(source, n % 2, centers) for n, source in enumerate(sources)]
    device = pick_device("cpu")
    # Residual blocks that start as the identity learn in a few steps.
    start = Network([], None, device, 0).backbone_tensors()
    start = {name: t * 0 if name.endswith("bn3.weight") else t for name, t in start.items()}
    recipe = FinetuneSettings(
        epochs=8, batch_size=4, crop=32, learning_rate=0.05, precision=precision
    )
    stain = choose_stain("none", None)
    finetuner = Finetuner(
        recipe,
        ResNet50(name="random", tensors=start, digest=""),
        2,
        stain,
        device,
        tmp_path / "cache",
    )
    judged = []

    def prefers_the_sixth(labels, probabilities):
        judged.append(probabilities)
        return float(len(judged) == 6)

    network = finetuner.fit("10x", slides[:2], slides[2:], prefers_the_sixth, seed=0)
    found = np.concatenate([finetuner.predict(network, "10x", slide) for slide in slides[2:]])
    assert found[2:, 1].min() - found[:2, 1].max() > 0.2
    errors = [abs(np.sort(found[:, 1]) - np.sort(epoch[:, 1])).max() for epoch in judged]
    assert np.argmin(errors) == 5
    assert not network.backbone_tensors()["conv1.weight"].equal(start["conv1.weight"])
