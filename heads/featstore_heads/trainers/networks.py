"""What the torch heads share: arithmetic, layers, and the choice of a stopping point."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from featstore.errors import SettingsError
from featstore.runtime import has_bfloat16
from featstore_heads.data.bags import Bags
from featstore_heads.metrics import auc
from featstore_heads.trainers.interface import Curve, Job, Tensors
from featstore_heads.trainers.linear import Linear, Spread

Weights = Mapping[str, Tensor]

_CLEAR_GAIN = 0.002


def fast_dtype() -> torch.dtype:
    return torch.bfloat16 if has_bfloat16() else torch.float32


def new_layers(sizes: Mapping[str, tuple[int, int]], seed: int) -> dict[str, Tensor]:
    """Layers of (inputs, outputs), started as `torch.nn.Linear` does but from their own seed."""
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, (inputs, outputs) in sizes.items():
        bound = 1 / math.sqrt(inputs)
        for part, shape in (("weight", (outputs, inputs)), ("bias", (outputs,))):
            values = torch.empty(shape).uniform_(-bound, bound, generator=generator)
            weights[f"{name}.{part}"] = values
    return weights


def layer(weights: Weights, name: str, rows: Tensor) -> Tensor:
    """Apply a linear layer in the arithmetic of `rows`."""
    weight, bias = (weights[f"{name}.{part}"].to(rows.dtype) for part in ("weight", "bias"))
    return torch.nn.functional.linear(rows, weight, bias)


def standardised(rows: np.ndarray, weights: Weights) -> Tensor:
    centred = torch.from_numpy(rows).float() - weights["center"]
    return centred.div_(weights["deviation"]).to(fast_dtype())


def start_as_linear(
    weights: dict[str, Tensor], hidden: Sequence[str], train: Bags, validation: Bags, job: Job
) -> None:
    """Make a network compute the linear head's logits, as `relu(x) - relu(-x)` per class.

    From a random start, a network learns a small cohort by heart before it finds a weak signal.
    """
    classes, width = weights["output.weight"].shape
    if width < 2 * classes:
        raise SettingsError(f"A network for {classes} classes needs a width of {2 * classes}.")
    for values in weights.values():
        values.requires_grad_()
    linear = {k: torch.tensor(v) for k, v in Linear().fit(train, validation, job).tensors.items()}
    weights["center"] = linear["center"]
    weights["deviation"] = torch.tensor(Spread(train).deviation(), dtype=torch.float32)
    slope, carriers = linear["weight"] * weights["deviation"], slice(2 * classes)
    with torch.no_grad():
        for name in hidden:
            passing = torch.cat([slope, -slope]) if name == hidden[0] else torch.eye(width)
            weights[f"{name}.weight"][carriers] = passing[carriers]
            weights[f"{name}.bias"][carriers] = 0
        weights["output.weight"].zero_()
        weights["output.weight"][:, carriers] = torch.eye(classes).repeat(1, 2)
        weights["output.weight"][:, classes : 2 * classes] *= -1
        weights["output.bias"].copy_(linear["bias"])


def _is_large(name: str) -> bool:
    return name.startswith("hidden") and name.endswith("weight")


def to_tensors(weights: Weights) -> dict[str, np.ndarray]:
    """Weights to save. The large matrices take half the space as float16."""
    return {
        name: values.detach().to(torch.float16 if _is_large(name) else torch.float32).numpy()
        for name, values in weights.items()
    }


def from_tensors(tensors: Tensors) -> dict[str, Tensor]:
    return {
        name: torch.tensor(values).to(fast_dtype() if _is_large(name) else torch.float32)
        for name, values in tensors.items()
    }


def standard_error(validation: Bags) -> float:
    """Roughly the standard error of the fold's slide AUC."""
    return 0.3 * float(np.linalg.norm(validation.weights))


class Selection:
    """Keeps the weights with the best validation AUC. The balanced loss settles near ties.

    Later weights must beat the first ones by `margin`, so that luck alone seldom replaces them.
    """

    def __init__(
        self, labels: np.ndarray, logits: Callable[[Weights], Tensor], margin: float
    ) -> None:
        self._margin = margin
        self._to_beat = -math.inf
        self._labels = labels
        self._logits = logits
        self._points: list[tuple[float, float, float]] = []
        self._merit = -math.inf
        self._chosen = 0
        self.best: dict[str, Tensor] = {}
        self.stale = 0
        """Checks since the last clear gain."""

    @torch.no_grad()
    def check(self, x: float, training_loss: float, weights: Weights) -> None:
        logs = self._logits(weights).double().log_softmax(dim=1).numpy()
        if not (np.isfinite(logs).all() and math.isfinite(training_loss)):
            self.stale += 1
            return
        area = auc(self._labels, np.exp(logs))
        loss = np.mean([-logs[self._labels == k, k].mean() for k in range(logs.shape[1])])
        merit = area - 0.01 * min(float(loss), 1.0)
        self.stale = 0 if merit > self._merit + _CLEAR_GAIN else self.stale + 1
        if self._points:  # progress is measured from the first trained weights
            self._merit = max(merit, self._merit)
        if merit > self._to_beat:
            self._to_beat = merit + (0 if self._points else self._margin)
            self._chosen = len(self._points)
            for name, values in weights.items():
                self.best.setdefault(name, torch.empty_like(values)).copy_(values)
        self._points.append((x, area, training_loss))

    def curve(self, x_label: str, y_label: str) -> Curve:
        x, areas, losses = (list(column) for column in zip(*self._points, strict=True))
        return Curve(x_label, y_label, x, areas, self._chosen, losses)


def descend(
    weights: Weights,
    losses: Iterable[Tensor],
    selection: Selection,
    *,
    fallback: Weights,
    rate: float,
    most_steps: int,
    check_every: int,
    patience: int,
) -> None:
    """AdamW on the weights that need gradients, until validation stops improving.

    `fallback` is judged first, as step 0.
    """
    trained = [values for values in weights.values() if values.requires_grad]
    optimiser = torch.optim.AdamW(trained, lr=rate, weight_decay=0.05, fused=True)
    recent = []
    for step, loss in enumerate(losses, start=1):
        if step == 1:
            selection.check(0, loss.item(), fallback)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        recent.append(loss.item())
        if step % check_every == 0 or step == most_steps:
            selection.check(step, float(np.mean(recent)), weights)
            recent.clear()
        if selection.stale >= patience or step == most_steps:
            return
