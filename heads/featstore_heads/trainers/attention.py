"""Gated attention pooling over a slide's rows (Ilse, Tomczak and Welling, 2018)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from featstore_heads.data.bags import Bags
from featstore_heads.trainers import networks
from featstore_heads.trainers.interface import Fit, Job, Prediction, Predictor, Tensors
from featstore_heads.trainers.networks import Selection, Weights, layer, standardised

_BAGS_PER_STEP = 8
_VALIDATION_ROWS = 32_768


def row_outputs(weights: Weights, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's (N, K) class logits and (N,) attention logit.

    The classifier is linear, so pooling these logits equals classifying the pooled vector.
    """
    hidden = layer(weights, "hidden", rows).relu_()
    value, gate = layer(weights, "gates", hidden).chunk(2, dim=1)
    attention = layer(weights, "attention", (value.tanh() * gate.sigmoid()).float())
    return layer(weights, "output", hidden.float()), attention[:, 0]


def bag_logits(weights: Weights, pieces: Sequence[Tensor], sizes: list[int]) -> Tensor:
    """(B, K) logits of bags whose rows follow each other through `pieces`."""
    outputs = zip(*(row_outputs(weights, piece) for piece in pieces), strict=True)
    logits, attention = (torch.cat(output).split(sizes) for output in outputs)
    return torch.stack([a.softmax(dim=0) @ z for z, a in zip(logits, attention, strict=True)])


@dataclass(frozen=True)
class Attention:
    """Trains on balanced slides, `bag_rows` fresh rows of each, and has to beat the linear head.

    Predictions pool all of a slide's rows. An epoch is `epoch_steps` batches of eight slides.
    """

    epochs: int = 40
    width: int = 128
    bag_rows: int = 512
    rate: float = 1e-3
    epoch_steps: int = 8
    patience: int = 12

    name = "attention"

    def fit(self, train: Bags, validation: Bags, job: Job) -> Fit:
        sizes = {
            "hidden": (train.dim, self.width),
            "gates": (self.width, 2 * self.width),
            "attention": (self.width, 1),
            "output": (self.width, train.classes),
        }
        weights = networks.new_layers(sizes, job.seed)
        mean_pooling = {name: torch.zeros_like(values) for name, values in weights.items()}
        networks.start_as_linear(mean_pooling, ["hidden"], train, validation, job)
        # Not a start to train from: where it errs on rare rows, attention learns to avoid them.
        weights = {name: values.requires_grad_() for name, values in weights.items()}
        weights |= {name: mean_pooling[name] for name in ("center", "deviation")}

        numbers = validation.spread(_VALIDATION_ROWS)
        rows, starts = validation.take(numbers), range(0, len(numbers), 2048)
        pieces = [standardised(rows[start : start + 2048], weights) for start in starts]
        counts = np.bincount(validation.owners(numbers)).tolist()
        selection = Selection(
            validation.labels,
            lambda w: bag_logits(w, pieces, counts),
            networks.standard_error(validation),
        )
        networks.descend(
            weights,
            self._losses(weights, train, np.random.default_rng(job.seed)),
            selection,
            fallback=mean_pooling,
            rate=self.rate,
            most_steps=self.epochs * self.epoch_steps,
            check_every=self.epoch_steps,
            patience=self.patience,
        )
        curve = selection.curve("Training step", "Validation slide AUC")
        return Fit(networks.to_tensors(selection.best), curve)

    def _losses(self, weights: Weights, train: Bags, rng: np.random.Generator) -> Iterator[Tensor]:
        while True:
            chosen = rng.choice(len(train), _BAGS_PER_STEP, p=train.weights)
            numbers = [train.draw_from(bag, self.bag_rows, rng) for bag in chosen]
            rows = standardised(train.take(np.concatenate(numbers)), weights)
            logits = bag_logits(weights, [rows], [len(bag) for bag in numbers])
            yield cross_entropy(logits, torch.from_numpy(train.labels[chosen]))

    def load(self, tensors: Tensors) -> Predictor:
        weights = networks.from_tensors(tensors)

        def predictor(rows: np.ndarray) -> Prediction:
            logits, attention = row_outputs(weights, standardised(rows, weights))
            return Prediction(logits.softmax(dim=1).numpy(), attention.numpy())

        return predictor
