"""Training encoders on pixels: MoCo without labels, and the Finetune baseline with them."""

from featstore.pretrain.job import PretrainResult, pretrain
from featstore.pretrain.loop import Progress

__all__ = ["PretrainResult", "Progress", "pretrain"]
