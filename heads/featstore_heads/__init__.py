"""Heads that train from stores on a CPU. docs/training.md is the guide."""

from featstore.errors import ModelError
from featstore_heads.data.bags import Bags
from featstore_heads.evaluation.screen import ScreenResult
from featstore_heads.scoring.job import ScoreResult, score
from featstore_heads.trainers.interface import Fit, Head, Job, Prediction
from featstore_heads.training.finishing import TrainResult
from featstore_heads.training.job import train

__all__ = [
    "Bags",
    "Fit",
    "Head",
    "Job",
    "ModelError",
    "Prediction",
    "ScoreResult",
    "ScreenResult",
    "TrainResult",
    "score",
    "train",
]
