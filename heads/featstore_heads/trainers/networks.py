"""What the torch heads share: arithmetic, layers, and early stopping."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from featstore.errors import FeatstoreError, SettingsError
from featstore.runtime import has_bfloat16, torch_defaults, torch_threads, usable_cores
from featstore_heads.data.bags import Bags
from featstore_heads.metrics import auc
from featstore_heads.trainers.interface import Curve, Tensors
from featstore_heads.trainers.linear import Spread

_CLEAR_GAIN = 0.002
_WARM_UP_EPOCHS = 2  # Adam's first steps move every weight at the full rate, and undo the start


def fast_dtype() -> torch.dtype:
    return torch.bfloat16 if has_bfloat16() else torch.float32


@contextmanager
def training() -> Iterator[None]:
    """Sets torch up for a fit, whatever the caller's settings are."""
    with torch_defaults(), torch_threads(usable_cores()):
        yield


class Dense(nn.Linear):
    """A linear layer that computes in the type of its input."""

    def reset_parameters(self) -> None:
        """Left to `Network.randomise`, so that torch's global generator is not used."""

    def forward(self, rows: Tensor) -> Tensor:
        return nn.functional.linear(rows, self.weight.to(rows.dtype), self.bias.to(rows.dtype))


class Network(nn.Module):
    """`Dense` layers on standardised rows. The first ones are named hidden, and the last output."""

    center: Tensor
    deviation: Tensor
    output: Dense

    def __init__(self, dim: int, width: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("center", torch.zeros(dim))
        self.register_buffer("deviation", torch.ones(dim))

    def standardised(self, rows: np.ndarray) -> Tensor:
        centred = torch.from_numpy(rows).float() - self.center
        return centred.div_(self.deviation).to(fast_dtype())

    def standardise_for(self, train: Bags) -> None:
        spread = Spread(train)
        self.center = torch.tensor(spread.center)
        self.deviation = torch.tensor(spread.deviation(), dtype=torch.float32)

    def randomise(self, seed: int) -> Self:
        """Draw the weights as `nn.Linear` does."""
        generator = torch.Generator().manual_seed(seed)
        for layer in self.children():
            assert isinstance(layer, Dense)
            bound = 1 / math.sqrt(layer.in_features)
            for values in layer.parameters():
                nn.init.uniform_(values, -bound, bound, generator)
        return self

    @torch.no_grad()
    def start_as_linear(self, linear: Tensors) -> None:
        """Make a few units compute the linear head's logits, as `relu(x) - relu(-x)` per class.

        From a random start, a network learns a small cohort by heart before it finds a weak signal.
        """
        classes, width = self.output.weight.shape
        if width < 2 * classes:
            raise SettingsError(f"A network for {classes} classes needs a width of {2 * classes}.")
        slope, units = torch.tensor(linear["weight"]) * self.deviation, 2 * classes
        hidden = (layer for name, layer in self.named_children() if name.startswith("hidden"))
        for depth, layer in enumerate(hidden):
            assert isinstance(layer, Dense)
            layer.weight[:units] = torch.eye(units, width) if depth else torch.cat([slope, -slope])
            layer.bias[:units] = 0
        self.output.weight.zero_()
        self.output.weight[:, :units] = torch.cat([torch.eye(classes), -torch.eye(classes)], dim=1)
        self.output.bias.copy_(torch.tensor(linear["bias"]))

    @classmethod
    @torch_defaults()
    def restored(cls, tensors: Tensors) -> Self:
        """For prediction, from what `EarlyStopping.tensors` gave."""
        classes, width = tensors["output.weight"].shape
        network = cls(len(tensors["center"]), width, classes).requires_grad_(False)
        state = {
            name: torch.tensor(values).to(fast_dtype() if _is_large(name) else torch.float32)
            for name, values in tensors.items()
        }
        network.load_state_dict(state, assign=True)
        return network


def _is_large(name: str) -> bool:
    return name.startswith("hidden") and name.endswith("weight")


def standard_error(validation: Bags) -> float:
    """Roughly the standard error of the fold's slide AUC."""
    return 0.3 * float(np.linalg.norm(validation.weights))


class EarlyStopping:
    """Keeps the network's weights with the best validation AUC. The balanced loss breaks near ties.

    Later epochs must beat the first by `margin`, so that luck alone seldom replaces it.
    """

    def __init__(
        self, network: Network, labels: np.ndarray, logits: Callable[[], Tensor], margin: float
    ) -> None:
        self.network = network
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
    def check(self, x: float, training_loss: float) -> None:
        logs = self._logits().double().log_softmax(dim=1).numpy()
        if not (np.isfinite(logs).all() and math.isfinite(training_loss)):
            self.stale += 1
            return
        area = auc(self._labels, np.exp(logs))
        loss = np.mean([-logs[self._labels == k, k].mean() for k in range(logs.shape[1])])
        merit = area - 0.01 * min(float(loss), 1.0)
        self.stale = 0 if merit > self._merit + _CLEAR_GAIN else self.stale + 1
        self._merit = max(merit, self._merit)
        if merit > self._to_beat:
            self._to_beat = merit + (0 if self._points else self._margin)
            self._chosen = len(self._points)
            for name, values in self.network.state_dict().items():
                self.best.setdefault(name, torch.empty_like(values)).copy_(values)
        self._points.append((x, area, training_loss))

    def tensors(self) -> dict[str, np.ndarray]:
        """The best weights, to save. The large matrices take half the space as float16."""
        return {
            name: (values.half() if _is_large(name) else values).numpy()
            for name, values in self.best.items()
        }

    def curve(self, x_label: str, y_label: str) -> Curve:
        x, areas, losses = (list(column) for column in zip(*self._points, strict=True))
        return Curve(x_label, y_label, x, areas, self._chosen, losses)


def descend(
    losses: Iterable[Tensor],
    stopping: EarlyStopping,
    *,
    rate: float,
    epochs: int,
    epoch_steps: int,
    patience: int,
) -> None:
    """AdamW on the network, until `patience` epochs bring no gain on validation."""
    optimiser = torch.optim.AdamW(stopping.network.parameters(), weight_decay=0.05, fused=True)
    recent = []
    for step, loss in enumerate(losses, start=1):
        optimiser.param_groups[0]["lr"] = rate * min(1, step / (_WARM_UP_EPOCHS * epoch_steps))
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        recent.append(loss.item())
        if step % epoch_steps == 0:
            stopping.check(step, float(np.mean(recent)))
            recent.clear()
        if stopping.stale >= patience or step == epochs * epoch_steps:
            break
    if not stopping.best:
        raise FeatstoreError("The head diverged in its first epochs. Try --head linear.")
