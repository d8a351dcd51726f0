"""The MLP with its published recipe: plain SGD on every row, unscaled and unweighted."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from featstore.errors import FeatstoreError
from featstore_heads.data.bags import Bags
from featstore_heads.trainers import networks
from featstore_heads.trainers.interface import Fit, Job, Predictor, Tensors
from featstore_heads.trainers.mlp import BATCH, MlpNetwork, stopping_by_patch_auc

RATE = 0.001
MOMENTUM = 0.9
WARM_UP_STEPS = 20

_LAYERS = ("hidden1", "hidden2", "output")


def learning_rate(step: int, steps: int) -> float:
    """Linear warm-up, then cosine annealing. `step` counts from 0."""
    if step < WARM_UP_STEPS:
        return RATE * (step + 1) / WARM_UP_STEPS
    return RATE * (1 + math.cos(math.pi * (step - WARM_UP_STEPS) / (steps - WARM_UP_STEPS))) / 2


class MomentumSgd:
    """The step of `torch.optim.SGD` on the cross-entropy, without autograd's copies.

    It is written by hand because this preset has a speed target: see docs/head-speed.md.
    The weights stay float32. Each gradient is added to its momentum inside the matrix product,
    which for the hidden layers runs in `dtype`. Every large result has a buffer of its own, since
    memory that is taken afresh in each step costs a page fault per 4 kB.
    """

    def __init__(self, weights: dict[str, Tensor], dtype: torch.dtype) -> None:
        self._weights = [weights[f"{name}.weight"] for name in _LAYERS]
        self._biases = [weights[f"{name}.bias"] for name in _LAYERS]
        self._fast = [*(weight.to(dtype) for weight in self._weights[:2]), self._weights[2]]
        self._momenta = [torch.zeros_like(weight) for weight in self._fast]
        self._bias_momenta = [torch.zeros_like(bias) for bias in self._biases]
        width, dim = self._weights[0].shape
        self._buffers = [torch.empty(BATCH, n, dtype=dtype) for n in (dim, *[width] * 4)]
        self._wide = torch.empty(BATCH * max(dim, width))

    def step(self, rows: Tensor, labels: Tensor, rate: float) -> float:
        """Learn from a batch of at most `BATCH` rows, and return its loss."""
        given, first, second, first_slope, second_slope = (b[: len(rows)] for b in self._buffers)
        hidden1, hidden2, output = self._fast
        bias1, bias2 = (bias.to(given.dtype) for bias in self._biases[:2])
        torch.addmm(bias1, given.copy_(self._widened(rows)), hidden1.T, out=first).relu_()
        torch.addmm(bias2, first, hidden2.T, out=second).relu_()
        wide = self._widened(second)
        logs = torch.addmm(self._biases[2], wide, output.T).log_softmax(dim=1)
        slope, truth = logs.exp(), (torch.arange(len(labels)), labels)
        slope[truth] -= 1
        slope /= len(labels)

        self._gather(2, slope, wide)
        torch.mm(slope.to(given.dtype), output.to(given.dtype), out=second_slope)
        self._gather(1, second_slope.mul_(second.sign_()), first)
        torch.mm(second_slope, hidden2, out=first_slope)
        self._update(1, rate)  # while its weights are still in cache
        self._gather(0, first_slope.mul_(first.sign_()), given)
        self._update(0, rate)
        self._update(2, rate)
        return -logs[truth].mean().item()

    def _widened(self, values: Tensor) -> Tensor:
        """As float32, until the next call."""
        if values.dtype == torch.float32:
            return values
        return self._wide[: values.numel()].view(values.shape).copy_(values)

    def _gather(self, index: int, slope: Tensor, inputs: Tensor) -> None:
        """Add a layer's gradients to its momenta."""
        self._momenta[index].addmm_(slope.T, inputs, beta=MOMENTUM)
        self._bias_momenta[index].mul_(MOMENTUM).add_(self._widened(slope).sum(dim=0))

    def _update(self, index: int, rate: float) -> None:
        self._biases[index].sub_(self._bias_momenta[index], alpha=rate)
        copies = self._weights[index], self._momenta[index], self._fast[index]
        # A few rows at a time, so that a matrix's three copies meet in cache.
        for weight, momentum, fast in zip(*(c.split(BATCH) for c in copies), strict=True):
            weight.sub_(self._widened(momentum), alpha=rate)
            if fast.dtype != weight.dtype:
                fast.copy_(weight)


@dataclass(frozen=True)
class PaperMlp:
    """Runs every epoch, and keeps the one with the best validation patch AUC."""

    epochs: int = 100
    width: int = 2048

    name = "mlp"

    @networks.training()
    def fit(self, train: Bags, validation: Bags, job: Job) -> Fit:
        network = MlpNetwork(train.dim, self.width, train.classes).randomise(job.seed)
        optimiser = MomentumSgd(network.state_dict(), networks.fast_dtype())
        stopping = stopping_by_patch_auc(network, validation, margin=0)
        rng, count = np.random.default_rng(job.seed), int(train.sizes.sum())
        step, steps = 0, self.epochs * math.ceil(count / BATCH)
        for epoch in range(1, self.epochs + 1):
            total = 0.0
            for rows, labels in train.batches(rng.permutation(count), BATCH):
                batch = torch.from_numpy(rows), torch.from_numpy(labels)
                total += len(rows) * optimiser.step(*batch, learning_rate(step, steps))
                step += 1
                job.progress(step / steps)
            stopping.check(epoch, total / count)
            if not stopping.best:
                raise FeatstoreError(
                    "The paper's recipe diverged: it does not scale its input, and these features "
                    "are too large for its learning rate. Leave out --preset paper."
                )
        return Fit(stopping.tensors(), stopping.curve("Epoch", "Validation patch AUC"))

    def load(self, tensors: Tensors) -> Predictor:
        return MlpNetwork.restored(tensors).predict
