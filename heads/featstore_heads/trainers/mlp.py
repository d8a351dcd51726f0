"""The paper's three-layer MLP, with a training recipe that takes seconds."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from featstore.runtime import torch_defaults
from featstore_heads.data.bags import Bags
from featstore_heads.trainers import networks
from featstore_heads.trainers.interface import Fit, Job, Prediction, Predictor, Tensors
from featstore_heads.trainers.linear import Linear
from featstore_heads.trainers.networks import Dense, EarlyStopping, Network

BATCH = 256
_VALIDATION_ROWS = 4096
_MARGIN = 0.5  # in standard errors of the slide AUC; the patch AUC is less noisy


class MlpNetwork(Network):
    def __init__(self, dim: int, width: int, classes: int) -> None:
        super().__init__(dim, width, classes)
        self.hidden1 = Dense(dim, width)
        self.hidden2 = Dense(width, width)
        self.output = Dense(width, classes)

    def forward(self, rows: Tensor) -> Tensor:
        hidden = self.hidden2(self.hidden1(rows).relu_()).relu_()
        return self.output(hidden.float())  # bfloat16 logits would tie

    @torch_defaults()
    def predict(self, rows: np.ndarray) -> Prediction:
        return Prediction(self(self.standardised(rows)).softmax(dim=1).numpy())


def stopping_by_patch_auc(network: MlpNetwork, validation: Bags, margin: float) -> EarlyStopping:
    """Judges the network on a fixed sample of the validation fold's rows."""
    numbers = validation.spread(_VALIDATION_ROWS)
    pieces = network.standardised(validation.take(numbers)).split(1024)
    labels = validation.labels[validation.owners(numbers)]
    return EarlyStopping(network, labels, lambda: torch.cat([network(p) for p in pieces]), margin)


@dataclass(frozen=True)
class Mlp:
    """Starts from the linear head's solution, and trains with AdamW on balanced batches.

    An epoch here is at most `epoch_steps` batches, whatever the size of the store.
    """

    epochs: int = 40
    width: int = 2048
    rate: float = 3e-4
    epoch_steps: int = 16
    patience: int = 3

    name = "mlp"

    @networks.training()
    def fit(self, train: Bags, validation: Bags, job: Job) -> Fit:
        network = MlpNetwork(train.dim, self.width, train.classes).randomise(job.seed)
        network.standardise_for(train)
        network.start_as_linear(Linear().fit(train, validation, job).tensors)
        steps = int(np.clip(train.sizes.sum() // BATCH, 2, self.epoch_steps))
        numbers = train.draw(self.epochs * steps * BATCH, np.random.default_rng(job.seed))
        losses = (
            cross_entropy(network(network.standardised(rows)), torch.from_numpy(labels))
            for rows, labels in train.batches(numbers, BATCH)
        )
        margin = _MARGIN * networks.standard_error(validation)
        stopping = stopping_by_patch_auc(network, validation, margin)
        networks.descend(
            losses,
            stopping,
            rate=self.rate,
            epochs=self.epochs,
            epoch_steps=steps,
            patience=self.patience,
        )
        return Fit(stopping.tensors(), stopping.curve("Training step", "Validation patch AUC"))

    def load(self, tensors: Tensors) -> Predictor:
        return MlpNetwork.restored(tensors).predict
