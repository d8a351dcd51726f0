"""Classifier heads that train from stores on a CPU. docs/training.md is the guide."""

from featstore_heads.bags import Bags
from featstore_heads.model import ModelError
from featstore_heads.scoring import ScoreResult, score
from featstore_heads.trainers.interface import Fit, Head, Job, Prediction
from featstore_heads.training import TrainResult, train

__all__ = [
    "Bags",
    "Fit",
    "Head",
    "Job",
    "ModelError",
    "Prediction",
    "ScoreResult",
    "TrainResult",
    "score",
    "train",
]
