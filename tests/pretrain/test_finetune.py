import numpy as np

from featstore.encoders.device import pick_device
from featstore.encoders.weights import Encoder
from featstore.pixels.inputs import gather
from featstore.pixels.settings import choose_stain
from featstore.pretrain.finetune import Finetuner, FinetuneRecipe, Labelled
from featstore.pretrain.network import Network
from featstore.pretrain.sources import open_sources
from tests import synthetic


def test_the_backbone_trains_with_the_head_and_the_best_epoch_is_kept(tmp_path):
    for n in range(4):
        pixels = synthetic.tissue(224, 448, n, strength=(1, 0.4 + 1.6 * (n % 2)))
        synthetic.write_svs(tmp_path / f"slides/{n}.svs", pixels, 1.0)
    sources = sorted(open_sources(gather(tmp_path / "slides"))[0], key=lambda source: source.id)
    centers = np.array([[112, 112], [336, 112]])
    slides = [Labelled(source, n % 2, centers) for n, source in enumerate(sources)]
    device = pick_device("cpu")
    # Identity blocks, with gains of 1: a real start's batch norm would have fitted statistics.
    start = Network([], None, device, 0).backbone_tensors()
    start = {name: t * 0 if name.endswith("bn3.weight") else t for name, t in start.items()}
    recipe = FinetuneRecipe(epochs=6, batch_size=4, crop=32, learning_rate=0.05)
    stain = choose_stain("none", None)
    finetuner = Finetuner(
        recipe, Encoder("random", start, ""), 2, stain, device, tmp_path / "cache"
    )
    judged = []

    def likes_the_fifth(labels, probabilities):
        judged.append(probabilities)
        return float(len(judged) == 5)

    network = finetuner.fit("10x", slides[:2], slides[2:], likes_the_fifth, seed=0)
    found = np.concatenate([finetuner.predict(network, "10x", slide) for slide in slides[2:]])
    assert found[2:, 1].min() > found[:2, 1].max()
    errors = [abs(np.sort(found[:, 1]) - np.sort(epoch[:, 1])).max() for epoch in judged]
    assert np.argmin(errors) == 4
    assert not network.backbone_tensors()["conv1.weight"].equal(start["conv1.weight"])
