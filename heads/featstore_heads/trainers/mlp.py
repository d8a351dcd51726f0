"""The paper's three-layer MLP, with a training recipe that takes seconds."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from featstore_heads.data.bags import Bags
from featstore_heads.trainers import networks
from featstore_heads.trainers.interface import Fit, Job, Prediction, Predictor, Tensors
from featstore_heads.trainers.networks import Selection, Weights, layer, standardised

BATCH = 256
_VALIDATION_ROWS = 4096
_MARGIN = 0.5  # patches tell more than slides do


def new_network(dim: int, width: int, classes: int, seed: int) -> dict[str, Tensor]:
    """Three layers, and an input scaling that changes nothing."""
    sizes = {"hidden1": (dim, width), "hidden2": (width, width), "output": (width, classes)}
    scaling = {"center": torch.zeros(dim), "deviation": torch.ones(dim)}
    return networks.new_layers(sizes, seed) | scaling


def logits(weights: Weights, rows: Tensor) -> Tensor:
    hidden = layer(weights, "hidden1", rows).relu_()
    hidden = layer(weights, "hidden2", hidden).relu_()
    return layer(weights, "output", hidden.float())  # bfloat16 logits would tie


def patch_selection(validation: Bags, scaling: Weights, margin: float) -> Selection:
    """Judges weights by the patch AUC of a fixed sample of the validation fold."""
    numbers = validation.spread(_VALIDATION_ROWS)
    pieces = standardised(validation.take(numbers), scaling).split(1024)
    labels = validation.labels[validation.owners(numbers)]
    return Selection(
        labels, lambda weights: torch.cat([logits(weights, p) for p in pieces]), margin
    )


def load_network(tensors: Tensors) -> Predictor:
    weights = networks.from_tensors(tensors)
    return lambda rows: Prediction(logits(weights, standardised(rows, weights)).softmax(1).numpy())


@dataclass(frozen=True)
class Mlp:
    """Starts as the linear head, then learns what is left with AdamW on balanced batches.

    An epoch here is at most `epoch_steps` batches, whatever the size of the store.
    """

    epochs: int = 40
    width: int = 2048
    rate: float = 3e-4
    epoch_steps: int = 16
    patience: int = 3

    name = "mlp"

    def fit(self, train: Bags, validation: Bags, job: Job) -> Fit:
        weights = new_network(train.dim, self.width, train.classes, job.seed)
        networks.start_as_linear(weights, ["hidden1", "hidden2"], train, validation, job)
        steps = int(np.clip(train.sizes.sum() // BATCH, 2, self.epoch_steps))
        numbers = train.draw(self.epochs * steps * BATCH, np.random.default_rng(job.seed))
        losses = (
            cross_entropy(logits(weights, standardised(rows, weights)), torch.from_numpy(labels))
            for rows, labels in train.batches(numbers, BATCH)
        )
        selection = patch_selection(
            validation, weights, _MARGIN * networks.standard_error(validation)
        )
        networks.descend(
            weights,
            losses,
            selection,
            fallback=weights,
            rate=self.rate,
            most_steps=self.epochs * steps,
            check_every=steps,
            patience=self.patience,
        )
        curve = selection.curve("Training step", "Validation patch AUC")
        return Fit(networks.to_tensors(selection.best), curve)

    def load(self, tensors: Tensors) -> Predictor:
        return load_network(tensors)
