import numpy as np
import pytest
import safetensors.numpy
import torch
from scipy.special import expit, softmax

from featstore_heads.trainers import networks
from featstore_heads.trainers.attention import Attention
from featstore_heads.trainers.mlp import Mlp
from tests.heads import cohorts


@pytest.mark.parametrize("head", [Mlp(3, width=16), Attention(3, width=16)], ids=lambda h: h.name)
def test_a_network_that_cannot_beat_the_linear_head_is_still_trained(head, tmp_path):
    def draw(rng, rows, label, patient):
        return rng.normal(size=(rows, cohorts.DIM)) + label

    made = cohorts.make(tmp_path, [0, 1] * 5, draw=draw, scales=["10x"])
    assert made.train(tmp_path / "linear").auc["10x"]["slide"] == 1
    result = made.train(tmp_path / "model", head=head)
    files = list(result.model.glob("heads/**/*.safetensors"))
    assert len(files) == 5
    for tensors in map(safetensors.numpy.load_file, files):
        # At the start only the first four units, which carry the linear head, reach the output.
        assert tensors["output.weight"][:, 4:].any()
        assert all(values.any() for name, values in tensors.items() if name.endswith("weight"))
    report = result.report.read_text(encoding="utf-8")
    assert "starts from" in report
    assert "training steps" in report and "(0 to" not in report


def test_saved_tensors_mean_what_the_model_format_says(monkeypatch):
    monkeypatch.setattr(networks, "fast_dtype", lambda: torch.float32)
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(7, 6)).astype(np.float32)
    scaling = {"center": rng.normal(size=6), "deviation": rng.uniform(1, 2, 6)}
    x = (rows - scaling["center"]) / scaling["deviation"]

    def drawn(**shapes):
        weights = {f"{name}.weight": rng.normal(size=shape) for name, shape in shapes.items()}
        return scaling | weights | {f"{n}.bias": rng.normal(size=s[0]) for n, s in shapes.items()}

    def layer(name, values):
        return values @ tensors[f"{name}.weight"].T + tensors[f"{name}.bias"]

    tensors = drawn(hidden1=(4, 6), hidden2=(4, 4), output=(3, 4))
    logits = layer("output", layer("hidden2", layer("hidden1", x).clip(0)).clip(0))
    found = Mlp().load(tensors)(rows)
    np.testing.assert_allclose(found.probabilities, softmax(logits, axis=1), atol=1e-5)

    tensors = drawn(hidden=(4, 6), gates=(8, 4), attention=(1, 4), output=(3, 4))
    hidden = layer("hidden", x).clip(0)
    value, gate = np.split(layer("gates", hidden), 2, axis=1)
    found = Attention().load(tensors)(rows)
    expected = softmax(layer("output", hidden), axis=1)
    np.testing.assert_allclose(found.probabilities, expected, atol=1e-5)
    expected = layer("attention", np.tanh(value) * expit(gate))[:, 0]
    np.testing.assert_allclose(found.attention, expected, atol=1e-5)
