"""The head for survival and regression: a ridge model of each slide's mean and deviation."""

from collections.abc import Callable
from typing import Any

import numpy as np

from featstore.errors import SettingsError
from featstore_heads.data.bags import Bags, summaries_of
from featstore_heads.data.patients import for_slides, group_by_patient, patient_means
from featstore_heads.data.summaries import DIRECTIONS
from featstore_heads.trainers.interface import (
    Curve,
    Fit,
    InnerFits,
    Job,
    Prediction,
    Predictor,
    SlidePredictor,
    Tensors,
)
from featstore_heads.trainers.losses import Loss
from featstore_heads.trainers.penalised import encoder_standardiser, fit_penalised

HEADS = {"ridge": 2, "linear": 1}
"""How many blocks of a summary each uses: the means and deviations, or the means alone."""


def choose_ridge(head: Any, preset: str | None, epochs: int | None, use: str) -> str:
    if head not in (None, *HEADS):
        raise SettingsError(
            f"The heads for {use} are {' and '.join(HEADS)}, not {head!r}. Leave out --head."
        )
    if preset is not None or epochs is not None:
        raise SettingsError(f"--preset and --epochs do not apply to {use}. Leave them out.")
    return head or "ridge"


class Ridge:
    """Learns from the training and validation folds, with one mean of slides per patient.

    A cross-validation among them picks the strength. Locations get the model of the means alone.
    """

    def __init__(self, loss: Callable[[np.ndarray], Loss], name: str) -> None:
        self.name, self._loss = name, loss

    def fit(self, train: Bags, validation: Bags, job: Job) -> Fit:
        parts, dim = [*train.parts, *validation.parts], train.dim
        bags, reader = [bag for part in parts for bag in part.bags], parts[0].reader
        width = HEADS[self.name] * dim
        summaries = np.stack([own[:width] for own in summaries_of(bags, reader)])
        patients = group_by_patient((bag.patient, bag.value) for bag in bags)
        features = patient_means(summaries, patients)
        loss = self._loss(np.array([bags[own[0]].value for own in patients]))
        model = rows = fit_penalised(features, loss, scaling=encoder_standardiser)
        if width > dim:
            rows = fit_penalised(features[:, :dim], loss, scaling=encoder_standardiser)

        slide = np.zeros((1, 2 * dim + DIRECTIONS + 1))
        slide[:, :width], slide[:, -1] = model.weight, model.bias - model.weight @ model.center
        tensors = {"weight": rows.weight, "bias": rows.bias, "center": rows.center}
        return Fit(
            {name: own.astype(np.float32) for name, own in tensors.items()} | {"slide": slide},
            Curve(
                "Ridge strength (log10)",
                "Held-out loss per patient",
                np.log10(model.strengths).tolist(),
                model.losses.tolist(),
                int(model.losses.argmin()),
            ),
            # Under other region rules the validation slides give only a median and a colour scale,
            # for which the final model will do.
            inner=InnerFits(for_slides(model.held_out, patients), slide),
        )

    def load(self, tensors: Tensors) -> Predictor:
        weight, center, bias = tensors["weight"], tensors["center"], tensors["bias"]
        return SlidePredictor(
            lambda rows: Prediction((rows - center) @ weight.T + bias), tensors["slide"]
        )
