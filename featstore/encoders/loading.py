"""From what the user names to encoders."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from featstore.encoders.checkpoints import SUFFIXES
from featstore.encoders.encoder import Encoder
from featstore.encoders.resnet50.weights import ResNetChoice, load_resnets

EncoderChoice = ResNetChoice


def load_encoders(choice: EncoderChoice, scales: Sequence[str]) -> Mapping[str, Encoder]:
    """An encoder for each scale. Scales that share weights share the object."""
    return load_resnets(choice, scales)


def short_name(choice: EncoderChoice) -> str:
    """For a feature set: the last part of a hub name or a path, without a file's extension."""
    name = (
        Path(next(iter(choice.values())) if isinstance(choice, Mapping) else choice).resolve().name
    )
    stem = re.sub(f"({'|'.join(map(re.escape, SUFFIXES))})$", "", name)
    return re.sub(r"[^A-Za-z0-9._-]+", "_", stem).strip("._-")[:64] or "encoder"
