"""The CUDA branches on fake tensors, which check devices, shapes and types but hold no values."""

from concurrent.futures import Future
from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn import functional

from featstore.encoders import device as devices
from featstore.encoders.embedder import Embedder
from featstore.encoders.encoder import Arithmetic
from featstore.encoders.resnet50 import network as resnet
from featstore.encoders.resnet50.weights import DEFAULT_ENCODER, load_resnets
from featstore.extract.tiling import plan_tiles
from featstore.pixels import patches
from featstore.pixels.settings import choose_stain
from featstore.pixels.survey import survey
from featstore.pretrain import network as networks
from featstore.pretrain.batches import Batches
from featstore.pretrain.hyperparameters import Hyperparameters, schedule_for
from featstore.pretrain.moco import Moco
from featstore.pretrain.processes import ProcessGroup
from featstore.slides.slide import open_slide
from tests import synthetic

pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build")
GPU = devices.Device(torch.device("cuda", 1), 2, 2, 64, (torch.float16, torch.bfloat16))


@pytest.fixture
def fake(monkeypatch):
    """The mode of fake tensors. The calls that need a driver have stand-ins."""

    def add_relu(x, weight, onto, alpha, bias, *geometry):
        return (functional.conv2d(x, weight, bias, *geometry) + alpha * onto).relu()

    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", add_relu)
    monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda x, w, *a: add_relu(x, w, 0, 0, *a))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(FakeTensor, "numpy", lambda tensor: np.ones(tensor.shape, np.float32))
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
    monkeypatch.setattr(torch.cuda, "stream", lambda _: nullcontext())
    monkeypatch.setattr(torch.cuda, "default_stream", Mock())
    monkeypatch.setattr(devices, "_stream_of", Mock())
    return FakeTensorMode(allow_non_fake_inputs=True)


class InThisThread:
    """An executor, since the mode belongs to a thread."""

    map = staticmethod(map)

    def submit(self, call, *arguments, **options):
        future = Future()
        future.set_result(call(*arguments, **options))
        return future

    def shutdown(self, **_):
        pass


@pytest.mark.parametrize("resamples", [True, False])
def test_patches_are_cut_on_the_gpu(fake, monkeypatch, tmp_path, resamples):
    monkeypatch.setattr(patches, "resamples_well", lambda _: resamples)
    stain = choose_stain("vahadane", None)
    with open_slide(synthetic.write_svs(tmp_path / "a.svs", synthetic.tissue(500, 1300), 0.8)) as s:
        seen = survey(s, 224, stain)
        with fake:
            cutter = patches.PatchCutter(
                patches.views_at(["2.5x", "5x", "10x"], stain), GPU, InThisThread()
            )
            pixels = patches.joined(cutter.cut(seen, seen.centers))
    found = {(part.shape, part.dtype, part.device) for part in pixels.values()}
    assert found == {((len(seen.centers), 3, 224, 224), torch.float32, GPU.torch)}


@pytest.mark.parametrize("trouble", [None, "fails", "loses"])
def test_fused_kernels_are_kept_unless_they_fail_or_lose(fake, monkeypatch, trouble):
    monkeypatch.setattr("featstore.encoders.embedder.thread_pool", lambda *_: InThisThread())
    seconds = iter([[2.0 if trouble == "loses" else 0.5], [1.0]])
    monkeypatch.setattr("timeit.repeat", lambda *_, **__: next(seconds))
    failure = RuntimeError("unable to find an engine") if trouble == "fails" else None
    fused = Mock(wraps=torch.cudnn_convolution_relu, side_effect=failure)
    monkeypatch.setattr(torch, "cudnn_convolution_relu", fused)
    first_block = [next(resnet.bottlenecks())]
    encoders, rows = load_resnets(DEFAULT_ENCODER, ["10x"]), []
    monkeypatch.setattr(resnet, "bottlenecks", lambda: first_block)
    with fake, Embedder(encoders, GPU) as embedder:
        pixels = torch.empty(5, 3, 224, 224, device=GPU.torch)
        embedder.check({"10x": pixels})
        fused.reset_mock()
        embedder.submit("10x", pixels, rows.append).result()
    assert (rows[0].shape, embedder.arithmetic("10x")) == ((5, 256), "float16")
    assert fused.called == (trouble is None)


def test_dense_tiles_stay_on_the_gpu(fake):
    encoder = load_resnets(DEFAULT_ENCODER, ["10x"])["10x"].as_dense()
    with fake:
        stages = encoder.stages(GPU.torch, Arithmetic(torch.float16))[:3]
        tiles = plan_tiles(stages, np.array([[0, 0, 224, 224]]), 224)
        found = [t.run(torch.empty(3, *t.pixels.shape, device=GPU.torch)) for t in tiles]
    assert len(tiles) > 1 and [own.shape for own in found[-1]] == [(1, 64), (1, 256)]


@pytest.mark.filterwarnings("ignore:CUDA is not available")
def test_a_step_of_pretraining_stays_on_the_gpu(fake, monkeypatch):
    def backward(optimiser, loss):  # autograd's threads need a driver
        assert (loss.device, loss.dtype, loss.shape) == (GPU.torch, torch.float32, ())
        for parameter in optimiser._parameters:
            parameter.grad = torch.zeros_like(parameter)

    class Cached:
        def __len__(self):
            return 8

        def neighbors(self):
            return (np.arange(8)[:, None] + np.arange(1, 9)) % 8

        def read(self, numbers, device):
            return torch.empty(len(numbers), 3, 320, 320, dtype=torch.uint8)

    def moved(network, device, **layout):  # `Module.to` cannot swap fake parameters
        state = {name: value.to(device) for name, value in network.state_dict().items()}
        network.load_state_dict(state, assign=True)

    # torch would copy the storage of a fake tensor, which writes to memory that is not its own.
    monkeypatch.setattr(FakeTensor, "__deepcopy__", lambda tensor, _: tensor.detach().clone())
    monkeypatch.setattr(networks.Network, "to", moved)
    monkeypatch.setattr(networks.Optimiser, "backward", backward)
    monkeypatch.setattr("featstore.pretrain.batches.read_ahead", map)
    recipe, processes = Hyperparameters(steps=1, batch_size=8), ProcessGroup(GPU)
    schedule = schedule_for(recipe, 8)
    with fake, torch.no_grad():
        network = networks.Network([2048, 128], None, GPU, 0)
        moco = Moco(network, schedule, recipe.crop, processes)
        moco.queue.pushed = torch.tensor(0)  # a fake tensor made thus keeps its value
        (batch,) = Batches(Cached(), recipe, schedule, processes).starting_at(0)
        measures = moco.step(batch, 0.1)
    assert (measures.shape, measures.device) == ((3,), GPU.torch)
