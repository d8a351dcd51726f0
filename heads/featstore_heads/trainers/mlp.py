"""The paper's three-layer MLP, with a training recipe that takes seconds."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from featstore.errors import SettingsError
from featstore_heads.bags import Bags
from featstore_heads.trainers import networks
from featstore_heads.trainers.interface import Fit, Job, Prediction, Predictor, Tensors
from featstore_heads.trainers.linear import Linear, Spread
from featstore_heads.trainers.networks import Selection, Weights, layer, standardised

BATCH = 256
_VALIDATION_ROWS = 4096


def new_network(dim: int, width: int, classes: int, seed: int) -> dict[str, Tensor]:
    """Three layers, and an input scaling that changes nothing."""
    sizes = {"hidden1": (dim, width), "hidden2": (width, width), "output": (width, classes)}
    scaling = {"center": torch.zeros(dim), "deviation": torch.ones(dim)}
    return networks.new_layers(sizes, seed) | scaling


def logits(weights: Weights, rows: Tensor) -> Tensor:
    hidden = layer(weights, "hidden1", rows).relu_()
    hidden = layer(weights, "hidden2", hidden).relu_()
    return layer(weights, "output", hidden.float())  # bfloat16 logits would tie


def patch_selection(validation: Bags, scaling: Weights) -> Selection:
    """Judges weights by the patch AUC of a fixed sample of the validation fold."""
    numbers = validation.spread(_VALIDATION_ROWS)
    pieces = standardised(validation.take(numbers), scaling).split(1024)
    labels = validation.labels[validation.owners(numbers)]
    return Selection(labels, lambda weights: torch.cat([logits(weights, p) for p in pieces]))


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
    patience: int = 4

    name = "mlp"

    def fit(self, train: Bags, validation: Bags, job: Job) -> Fit:
        if self.width < 2 * train.classes:
            raise SettingsError(f"An MLP for {train.classes} classes needs a greater width.")
        weights = new_network(train.dim, self.width, train.classes, job.seed)
        linear = Linear().fit(train, validation, job).tensors
        _start_as(weights, linear, Spread(train).deviation())
        for name, values in weights.items():
            values.requires_grad_("." in name)

        steps = int(np.clip(train.sizes.sum() // BATCH, 2, self.epoch_steps))
        numbers = train.draw(self.epochs * steps * BATCH, np.random.default_rng(job.seed))
        losses = (
            cross_entropy(logits(weights, standardised(rows, weights)), torch.from_numpy(labels))
            for rows, labels in train.batches(numbers, BATCH)
        )
        selection = patch_selection(validation, weights)
        networks.descend(
            weights,
            losses,
            selection,
            job,
            rate=self.rate,
            most_steps=self.epochs * steps,
            check_every=steps,
            patience=self.patience,
        )
        curve = selection.curve("Training step", "Validation patch AUC")
        return Fit(networks.to_tensors(selection.best), curve)

    def load(self, tensors: Tensors) -> Predictor:
        return load_network(tensors)


def _start_as(weights: dict[str, Tensor], linear: Tensors, deviation: np.ndarray) -> None:
    """Make the network compute the linear head's logits, as `relu(x) - relu(-x)` per class."""
    weights["center"] = torch.from_numpy(linear["center"])
    weights["deviation"] = torch.from_numpy(deviation).float()
    slope = torch.from_numpy(linear["weight"]) * weights["deviation"]
    classes = len(slope)
    carriers = slice(2 * classes)
    weights["hidden1.weight"][carriers] = torch.cat([slope, -slope])
    weights["hidden2.weight"][carriers] = torch.eye(2 * classes, len(weights["hidden1.bias"]))
    weights["hidden1.bias"][carriers] = weights["hidden2.bias"][carriers] = 0
    weights["output.weight"].zero_()
    weights["output.weight"][:, carriers] = torch.cat([torch.eye(classes), -torch.eye(classes)], 1)
    weights["output.bias"] = torch.tensor(linear["bias"])
