"""Gated attention pooling over a slide's rows (Ilse, Tomczak and Welling, 2018)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from featstore.runtime import torch_defaults
from featstore_heads.data.bags import Bags
from featstore_heads.trainers import networks
from featstore_heads.trainers.blend import blend_of_means
from featstore_heads.trainers.interface import Fit, Job, Prediction, Predictor, Tensors
from featstore_heads.trainers.networks import Dense, EarlyStopping, Network

_BAGS_PER_STEP = 8
_VALIDATION_ROWS = 32_768


class AttentionNetwork(Network):
    def __init__(self, dim: int, width: int, classes: int) -> None:
        super().__init__(dim, width, classes)
        self.hidden = Dense(dim, width)
        self.gates = Dense(width, 2 * width)
        self.attention = Dense(width, 1)
        self.output = Dense(width, classes)

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's (N, K) class logits and (N,) attention logit.

        The classifier is linear, so pooling these logits equals classifying the pooled vector.
        """
        hidden = self.hidden(rows).relu_()
        value, gate = self.gates(hidden).chunk(2, dim=1)
        attention = self.attention((value.tanh() * gate.sigmoid()).float())
        return self.output(hidden.float()), attention[:, 0]

    def bag_logits(self, pieces: Sequence[Tensor], sizes: list[int]) -> Tensor:
        """(B, K) logits of bags whose rows follow each other through `pieces`."""
        outputs = zip(*map(self, pieces), strict=True)
        logits, attention = (torch.cat(output).split(sizes) for output in outputs)
        return torch.stack([a.softmax(dim=0) @ z for z, a in zip(logits, attention, strict=True)])

    @torch_defaults()
    def predict(self, rows: np.ndarray) -> Prediction:
        logits, attention = self(self.standardised(rows))
        return Prediction(logits.softmax(dim=1).numpy(), attention.numpy())


@dataclass(frozen=True)
class Attention:
    """Starts as a linear model of slides' means, and trains on `bag_rows` of balanced slides.

    Predictions pool all of a slide's rows. An epoch is `epoch_steps` batches of eight slides.
    """

    epochs: int = 40
    width: int = 128
    bag_rows: int = 512
    rate: float = 1e-3
    epoch_steps: int = 8
    patience: int = 12

    name = "attention"

    @networks.training()
    def fit(self, train: Bags, validation: Bags, job: Job) -> Fit:
        network = AttentionNetwork(train.dim, self.width, train.classes).randomise(job.seed)
        network.standardise_for(train)
        network.start_as_linear(blend_of_means(train, validation))
        numbers = validation.spread(_VALIDATION_ROWS)
        rows, starts = validation.take(numbers), range(0, len(numbers), 2048)
        pieces = [network.standardised(rows[start : start + 2048]) for start in starts]
        counts = np.bincount(validation.owners(numbers)).tolist()
        stopping = EarlyStopping(
            network,
            validation.labels,
            lambda: network.bag_logits(pieces, counts),
            networks.standard_error(validation),
        )
        networks.descend(
            self._losses(network, train, np.random.default_rng(job.seed)),
            stopping,
            rate=self.rate,
            epochs=self.epochs,
            epoch_steps=self.epoch_steps,
            patience=self.patience,
        )
        return Fit(stopping.tensors(), stopping.curve("Training step", "Validation slide AUC"))

    def _losses(
        self, network: AttentionNetwork, train: Bags, rng: np.random.Generator
    ) -> Iterator[Tensor]:
        while True:
            chosen = rng.choice(len(train), _BAGS_PER_STEP, p=train.weights)
            numbers = [train.draw_from(bag, self.bag_rows, rng) for bag in chosen]
            rows = network.standardised(train.take(np.concatenate(numbers)))
            logits = network.bag_logits([rows], [len(bag) for bag in numbers])
            yield cross_entropy(logits, torch.from_numpy(train.labels[chosen]))

    def load(self, tensors: Tensors) -> Predictor:
        return AttentionNetwork.restored(tensors).predict
