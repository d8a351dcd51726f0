"""The settings of a pretraining run. docs/pretraining.md says where each default comes from."""

import math
from typing import Any, Literal

from pydantic import ConfigDict, Field

from featstore.encoders.resnet50.weights import DEFAULT_ENCODER
from featstore.errors import SettingsError
from featstore.units import PATCH_PX
from featstore.validated import Frozen, checked

Method = Literal["neighbor", "mocov2", "mocov1"]
Precision = Literal["auto", "float32"]
Descent = Literal["sgd", "adamw"]

RANDOM = "random"
MAX_PATCHES = 144
JITTER = 0.2
"""The most by which brightness, contrast and saturation change."""
SGD_MOMENTUM = 0.9
WEIGHT_DECAY = {"sgd": 1e-4, "adamw": 0.05}

_QUEUE = 65_536
_KEY_MOMENTUM = 0.999
_SGD_RATE_PER_QUERY = 0.03 / 256
_ADAMW_RATE_AT_64 = 2.5e-4
_WARM_UP = 0.05


class Options(Frozen):
    """Settings that a user types, so that a misspelt name is refused."""

    model_config = ConfigDict(extra="forbid")


class Hyperparameters(Options):
    """What was asked for. `None` is settled per scale, once its patches are counted."""

    method: Method = "neighbor"
    preset: Literal["paper"] | None = None
    epochs: int | None = Field(default=None, ge=0)
    steps: int | None = Field(default=None, ge=0)
    batch_size: int = Field(default=128, ge=1)
    max_patches: int = Field(default=MAX_PATCHES, ge=1)
    crop: int = Field(default=PATCH_PX, ge=32, le=PATCH_PX)
    learning_rate: float | None = Field(default=None, gt=0)
    queue_size: int | None = Field(default=None, ge=1)
    key_momentum: float | None = Field(default=None, ge=0, le=1)
    precision: Precision = "auto"
    seed: int = Field(default=0, ge=0, lt=2**63)

    @property
    def default_init(self) -> str:
        return RANDOM if self.preset else DEFAULT_ENCODER

    @property
    def jitter(self) -> float:
        """The paper gives no strength, so its preset has MoCo's."""
        return 0.4 if self.preset else JITTER


class Schedule(Frozen):
    """A recipe's numbers for one scale."""

    method: Method
    descent: Descent
    patches: int
    batch: int
    steps: int
    warm_up_steps: int
    learning_rate: float
    temperature: float
    queue_size: int
    fresh_negatives: bool
    """Whether a batch's keys join the queue before its loss is taken, rather than after."""
    key_momentum: float

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.patches / self.batch)

    def rate(self, step: int) -> float:
        """The learning rate of a step, counted from 0."""
        peak = self.learning_rate * warm_up(step, self.warm_up_steps)
        if self.method == "mocov1":
            return peak * 0.1 ** sum(step >= share * self.steps for share in (0.6, 0.8))
        return peak * cosine_decay(step, self.steps)


def warm_up(step: int, steps: int) -> float:
    return min(1, (step + 1) / (steps + 1))


def cosine_decay(step: int, steps: int) -> float:
    return (1 + math.cos(math.pi * step / steps)) / 2


def choose_hyperparameters(**options: Any) -> Hyperparameters:
    """Options that are `None` take their defaults."""
    recipe = checked(Hyperparameters, **{k: v for k, v in options.items() if v is not None})
    if recipe.epochs is not None and recipe.steps is not None:
        raise SettingsError("--epochs and --steps both set the run's length. Give one of them.")
    return recipe


def whole_batch(size: int, processes: int) -> int:
    """The next size that gives every process pairs of patches, and two batch-norm groups in all."""
    return max(4, math.ceil(size / (2 * processes)) * 2 * processes)


def norm_groups(batch: int, processes: int) -> int:
    """Into how many equal groups, of two patches or more, a `whole_batch` is split."""
    counts = range(processes, batch // 2 + 1, processes)
    fitting = (count for count in counts if count > 1 and batch % count == 0)
    wanted = 8 if batch >= 128 else batch // 32  # the noise of small groups slows learning
    return min(fitting, key=lambda count: abs(count - wanted))


def schedule_for(recipe: Hyperparameters, patches: int, processes: int = 1) -> Schedule:
    batch, paper = whole_batch(recipe.batch_size, processes), recipe.preset == "paper"
    steps = recipe.steps
    if steps is None:
        epochs = (100 if paper else 20) if recipe.epochs is None else recipe.epochs
        steps = epochs * math.ceil(patches / batch)
    momentum = recipe.key_momentum
    if momentum is None:
        # The published 0.999 forgets the start in 1,000 steps, which a short run does not have.
        momentum = _KEY_MOMENTUM if paper else min(_KEY_MOMENTUM, 1 - 1 / max(steps / 10, 100))
    # In a short run, queries learn to tell the queue's keys by their age and not by their tissue.
    # So the queue is kept short, and the batch's own keys are among the negatives.
    fresh = max(batch, min(patches, batch * max(2, steps // 500)))
    rate = _SGD_RATE_PER_QUERY * batch if paper else _ADAMW_RATE_AT_64 * math.sqrt(batch / 64)
    return Schedule(
        method=recipe.method,
        descent="sgd" if paper else "adamw",
        patches=patches,
        batch=batch,
        steps=steps,
        warm_up_steps=0 if paper else int(_WARM_UP * steps),
        learning_rate=recipe.learning_rate or rate,
        temperature=0.07 if recipe.method == "mocov1" else 0.2,
        queue_size=recipe.queue_size or (_QUEUE if paper else min(_QUEUE, fresh)),
        fresh_negatives=not paper,
        key_momentum=momentum,
    )
