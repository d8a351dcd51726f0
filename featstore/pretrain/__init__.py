"""Training encoders on pixels: MoCo without labels, and the Finetune baseline with them."""

from featstore.pretrain.job import pretrain
from featstore.pretrain.loop import TrainingProgress
from featstore.pretrain.run import PretrainResult

__all__ = ["PretrainResult", "TrainingProgress", "pretrain"]
