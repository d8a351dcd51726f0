"""What the torch heads share: arithmetic, layers, and the choice of a stopping point."""

import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from featstore_heads.evaluation.metrics import auc
from featstore_heads.trainers.interface import Curve, Job, Tensors

Weights = Mapping[str, Tensor]

_CLEAR_GAIN = 0.002


def fast_dtype() -> torch.dtype:
    """bfloat16 where the CPU multiplies it natively. Emulated, it is slower than float32."""
    native = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    has_it = any(getattr(torch.cpu, check, bool)() for check in native)
    return torch.bfloat16 if has_it and torch.backends.mkldnn.is_available() else torch.float32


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


class Selection:
    """Keeps the weights with the best validation AUC. The balanced loss settles near ties."""

    def __init__(self, labels: np.ndarray, logits: Callable[[Weights], Tensor]) -> None:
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
        if merit > self._merit:
            self._merit, self._chosen = merit, len(self._points)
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
    job: Job,
    *,
    rate: float,
    most_steps: int,
    check_every: int,
    patience: int,
) -> None:
    """AdamW on the weights that need gradients, until validation stops improving."""
    trained = [values for values in weights.values() if values.requires_grad]
    optimiser = torch.optim.AdamW(trained, lr=rate, weight_decay=0.05, fused=True)
    recent = []
    for step, loss in enumerate(losses, start=1):
        if step == 1:
            selection.check(0, loss.item(), weights)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        recent.append(loss.item())
        if step % check_every == 0 or step == most_steps:
            selection.check(step, float(np.mean(recent)), weights)
            job.progress(step / most_steps)
            recent.clear()
        if selection.stale >= patience or step == most_steps:
            return
