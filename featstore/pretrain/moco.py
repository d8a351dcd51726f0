"""Momentum contrast: the queue, the loss and one step. MoCo v1, v2 and the neighbour method."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from featstore.encoders.resnet50.network import WIDTH
from featstore.pretrain.hyperparameters import WEIGHT_DECAY, Method, Schedule, norm_groups
from featstore.pretrain.network import Network, Optimiser, images_per_pass
from featstore.pretrain.processes import ProcessGroup
from featstore.pretrain.sampling import NONE

KEY_WIDTH = 128
MEASURES = ("loss", "accuracy", "spread")


class MocoBatch(NamedTuple):
    """One step, as one process sees it.

    `patches` (B,) numbers the whole batch, and `related` (B, R) lists for each patch those that
    are no negatives of it. `key_order` (B,) is the order in which the keys are encoded. `queries`
    and `keys` give the augmented pixels of a slice of this process's share of each.
    """

    patches: Tensor
    related: Tensor
    key_order: Tensor
    queries: Callable[[slice], Tensor]
    keys: Callable[[slice], Tensor]


def projection_widths(method: Method) -> list[int]:
    return [KEY_WIDTH] if method == "mocov1" else [WIDTH, KEY_WIDTH]


class Queue:
    """The latest keys, each with the number of the patch that it came from."""

    def __init__(self, size: int, patches: int, device: torch.device) -> None:
        self.keys = torch.zeros(size, KEY_WIDTH, device=device)
        self.owners = torch.full((size,), NONE, device=device)
        self.pushed = torch.zeros((), dtype=torch.int64)
        self._patches = patches

    def push(self, keys: Tensor, owners: Tensor) -> None:
        size = len(self.keys)
        places = (int(self.pushed) + torch.arange(len(keys), device=keys.device)) % size
        self.keys[places[-size:]] = keys[-size:]
        self.owners[places[-size:]] = owners[-size:]
        self.pushed += len(keys)

    def negatives_of(self, related: Tensor) -> Tensor:
        """(N, size) bool: the places that are filled, and not by a query's (N, R) patches."""
        usable = torch.ones(
            len(related), self._patches + 1, dtype=torch.bool, device=related.device
        )
        usable.scatter_(1, related - NONE, False)
        usable[:, 0] = False
        return usable[:, self.owners - NONE]


def contrast(
    queries: Tensor, positives: Tensor, queue: Tensor, usable: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """Per query, the InfoNCE loss and whether the positive beats every negative.

    `queries` is (N, D), `positives` (N, P, D) and `queue` (K, D), all of unit length. Both results
    are means over a query's P positives, each set against the `usable` (N, K) negatives alone.
    """
    positive = (positives * queries[:, None]).sum(dim=2) / temperature
    # A finite stand-in for minus infinity, whose gradient is not NaN when no negative is usable.
    negative = (queries @ queue.T / temperature).masked_fill(~usable, -1e4)
    loss = functional.softplus(negative.logsumexp(dim=1, keepdim=True) - positive)
    hits = positive > negative.amax(dim=1, keepdim=True)
    return loss.mean(dim=1), hits.float().mean(dim=1)


def spread(embeddings: Tensor) -> Tensor:
    """Of unit vectors: 0 when they are all the same, and 1 when they fill the sphere evenly."""
    return embeddings.std(dim=0).mean() * math.sqrt(embeddings.shape[1])


class Moco:
    """Queries and keys are normalised in different groups of the batch.

    Otherwise a query could know its key by their group's statistics, and learn nothing of tissue.
    """

    def __init__(
        self, network: Network, schedule: Schedule, crop: int, processes: ProcessGroup
    ) -> None:
        group = schedule.batch // norm_groups(schedule.batch, processes.size)
        network.train().split_norms(group)
        self.query = network
        self.key = copy.deepcopy(network).requires_grad_(False)
        self.queue = Queue(schedule.queue_size, schedule.patches, processes.device.torch)
        self.optimiser = Optimiser(network, schedule.descent, WEIGHT_DECAY[schedule.descent])
        self._schedule, self._team = schedule, processes
        size = max(1, images_per_pass(processes.device, crop) // group) * group
        starts = range(0, schedule.batch // processes.size, size)
        self.passes = [slice(start, start + size) for start in starts]

    def step(self, batch: MocoBatch, rate: float) -> Tensor:
        """Learn from one batch. Returns its `MEASURES`, still on the device."""
        processes, count = self._team, len(batch.patches)
        with torch.no_grad():
            torch._foreach_lerp_(
                list(self.key.parameters()),
                list(self.query.parameters()),
                1 - self._schedule.key_momentum,
            )
            ours = torch.cat([self.key(batch.keys(part)) for part in self.passes])
            keys = functional.normalize(processes.gather(ours))[batch.key_order.argsort()]
        kinds = [keys, keys.roll(count // 2, 0)] if self._schedule.method == "neighbor" else [keys]
        positives = torch.stack(kinds, dim=1)[processes.share(count)]
        if self._schedule.fresh_negatives:
            self.queue.push(keys, batch.patches)
        usable = self.queue.negatives_of(batch.related[processes.share(count)])

        # No query's loss depends on another group, so each pass frees its memory before the next.
        seen = []
        for part in self.passes:
            queries = functional.normalize(self.query(batch.queries(part)))
            loss, hits = contrast(
                queries, positives[part], self.queue.keys, usable[part], self._schedule.temperature
            )
            self.optimiser.backward(loss.sum() / count)
            seen.append(torch.column_stack([loss, hits, queries]).detach())
        processes.add_up([p.grad for p in self.query.parameters() if p.grad is not None])
        self.optimiser.step(rate)
        if not self._schedule.fresh_negatives:
            self.queue.push(keys, batch.patches)
        rows = processes.gather(torch.cat(seen))
        return torch.cat([rows[:, :2].mean(dim=0), spread(rows[:, 2:])[None]])

    def state(self) -> dict[str, Tensor]:
        """The tensors that change in training, not copies of them."""
        parts: dict[str, list[Any]] = {
            "query": list(self.query.parameters()),
            "key": list(self.key.parameters()),
            "optimiser": self.optimiser.state(),
            "queue": [self.queue.keys, self.queue.owners, self.queue.pushed],
        }
        return {f"{name}.{n}": t.detach() for name, own in parts.items() for n, t in enumerate(own)}


def related_patches(patches: np.ndarray, neighbors: np.ndarray, method: Method) -> np.ndarray:
    """(B, R): each patch itself, and its neighbours where the method takes them for positives."""
    own = patches[:, None]
    return np.hstack([own, neighbors[patches]]) if method == "neighbor" else own
