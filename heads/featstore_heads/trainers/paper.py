"""The MLP with its published recipe: plain SGD on every row, unscaled and unweighted."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from featstore.errors import FeatstoreError
from featstore_heads.bags import Bags
from featstore_heads.trainers import networks
from featstore_heads.trainers.interface import Fit, Job, Predictor, Tensors
from featstore_heads.trainers.mlp import BATCH, load_network, new_network, patch_selection

RATE = 0.001
MOMENTUM = 0.9
WARM_UP_STEPS = 20

_LAYERS = ("hidden1", "hidden2", "output")
_UPDATE_ROWS = 512  # of a matrix at a time, so that its three copies meet in cache


def learning_rate(step: int, steps: int) -> float:
    """Linear warm-up, then cosine annealing. `step` counts from 0."""
    if step < WARM_UP_STEPS:
        return RATE * (step + 1) / WARM_UP_STEPS
    return RATE * (1 + math.cos(math.pi * (step - WARM_UP_STEPS) / (steps - WARM_UP_STEPS))) / 2


class MomentumSgd:
    """The step of `torch.optim.SGD` on the cross-entropy, without autograd's copies.

    The weights stay float32. Each gradient is added to its momentum inside the matrix product,
    which for the hidden layers runs in `dtype`.
    """

    def __init__(self, weights: dict[str, Tensor], dtype: torch.dtype) -> None:
        self._weights = [weights[f"{name}.weight"] for name in _LAYERS]
        self._biases = [weights[f"{name}.bias"] for name in _LAYERS]
        self._fast = [*(weight.to(dtype) for weight in self._weights[:2]), self._weights[2]]
        self._momenta = [torch.zeros_like(weight) for weight in self._fast]
        self._bias_momenta = [torch.zeros_like(bias) for bias in self._biases]

    def step(self, rows: Tensor, labels: Tensor, rate: float) -> float:
        """Learn from one batch, and return its loss."""
        inputs: list[Tensor] = []
        for weight, bias in zip(self._fast, self._biases, strict=True):
            inputs.append((rows.relu_() if inputs else rows).to(weight.dtype))
            rows = torch.addmm(bias.to(weight.dtype), inputs[-1], weight.T)
        logs, truth = rows.log_softmax(dim=1), (torch.arange(len(labels)), labels)
        slope = logs.exp()
        slope[truth] -= 1
        slope /= len(labels)
        for index in (2, 1, 0):
            self._momenta[index].addmm_(slope.T, inputs[index], beta=MOMENTUM)
            self._bias_momenta[index].mul_(MOMENTUM).add_(slope.float().sum(dim=0))
            if index:
                slope = (slope @ self._fast[index]).mul_(inputs[index].sign())
                slope = slope.to(self._fast[index - 1].dtype)
            self._update(index, rate)
        return -logs[truth].mean().item()

    def _update(self, index: int, rate: float) -> None:
        self._biases[index].sub_(self._bias_momenta[index], alpha=rate)
        copies = self._weights[index], self._momenta[index], self._fast[index]
        for weight, momentum, fast in zip(*(c.split(_UPDATE_ROWS) for c in copies), strict=True):
            weight.sub_(momentum, alpha=rate)
            if fast.dtype != weight.dtype:
                fast.copy_(weight)


@dataclass(frozen=True)
class PaperMlp:
    """Runs every epoch, and keeps the one with the best validation patch AUC."""

    epochs: int = 100
    width: int = 2048

    name = "mlp"

    def fit(self, train: Bags, validation: Bags, job: Job) -> Fit:
        weights = new_network(train.dim, self.width, train.classes, job.seed)
        optimiser = MomentumSgd(weights, networks.fast_dtype())
        selection = patch_selection(validation, weights, margin=0)
        rng, count = np.random.default_rng(job.seed), int(train.sizes.sum())
        step, steps = 0, self.epochs * math.ceil(count / BATCH)
        for epoch in range(1, self.epochs + 1):
            total = 0.0
            for rows, labels in train.batches(rng.permutation(count), BATCH):
                batch = torch.from_numpy(rows), torch.from_numpy(labels)
                total += len(rows) * optimiser.step(*batch, learning_rate(step, steps))
                step += 1
                job.progress(step / steps)
            selection.check(epoch, total / count, weights)
            if not selection.best:
                raise FeatstoreError(
                    "The paper's recipe diverged: it does not scale its input, and these features "
                    "are too large for its learning rate. Leave out --preset paper."
                )
        curve = selection.curve("Epoch", "Validation patch AUC")
        return Fit(networks.to_tensors(selection.best), curve)

    def load(self, tensors: Tensors) -> Predictor:
        return load_network(tensors)
