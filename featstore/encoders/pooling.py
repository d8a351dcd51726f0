"""From a model's tokens or feature map to one vector a patch."""

import torch
from torch import Tensor

from featstore.errors import SettingsError
from featstore.store.space import Pooling


def pool(features: Tensor, pooling: Pooling, prefix: int) -> Tensor:
    """(N, tokens, D) or (N, D, H, W) to (N, D).

    The first `prefix` tokens are the class token and any registers, which stay out of the mean.
    """
    if features.ndim == 4:
        features, prefix = features.flatten(2).mT, 0
    if features.ndim != 3 or pooling == "model" or (pooling != "mean" and not prefix):
        way_out = "mean" if features.ndim == 3 else "model"
        raise SettingsError(
            f"This encoder has no output for --pooling {pooling}. Use --pooling {way_out}."
        )
    if pooling == "cls":
        return features[:, 0]
    mean = features[:, prefix:].mean(1, dtype=torch.float32)
    return mean if pooling == "mean" else torch.cat([features[:, 0].float(), mean], 1)
