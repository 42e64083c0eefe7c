"""The operators for PyTorch, named and called as in `torch.nn.functional` and `torch.nn`."""

from stepfuse.torch._adamw import AdamW
from stepfuse.torch._cross_entropy import cross_entropy
from stepfuse.torch._elementwise import copy, fill_, scale_add
from stepfuse.torch._embedding import embedding
from stepfuse.torch._geglu import geglu, packed_geglu
from stepfuse.torch._group_norm import group_norm
from stepfuse.torch._kl_div import kl_div
from stepfuse.torch._linear_cross_entropy import linear_cross_entropy
from stepfuse.torch._matmul import matmul
from stepfuse.torch._modules import (
    AddRMSNorm,
    CrossEntropyLoss,
    Embedding,
    GeGLU,
    GroupNorm,
    KLDivLoss,
    LinearCrossEntropyLoss,
    LogSoftmax,
    RMSNorm,
    Softmax,
    SwiGLU,
)
from stepfuse.torch._rms_norm import add_rms_norm, rms_norm
from stepfuse.torch._rope import qk_norm_rope, rope
from stepfuse.torch._rope_table import rope_table
from stepfuse.torch._softmax import log_softmax, softmax
from stepfuse.torch._swiglu import packed_swiglu, swiglu
from stepfuse.torch._update import adamw_, clip_factor, sum_squares

__all__ = [
    "AdamW",
    "AddRMSNorm",
    "CrossEntropyLoss",
    "Embedding",
    "GeGLU",
    "GroupNorm",
    "KLDivLoss",
    "LinearCrossEntropyLoss",
    "LogSoftmax",
    "RMSNorm",
    "Softmax",
    "SwiGLU",
    "adamw_",
    "add_rms_norm",
    "clip_factor",
    "copy",
    "cross_entropy",
    "embedding",
    "fill_",
    "geglu",
    "group_norm",
    "kl_div",
    "linear_cross_entropy",
    "log_softmax",
    "matmul",
    "packed_geglu",
    "packed_swiglu",
    "qk_norm_rope",
    "rms_norm",
    "rope",
    "rope_table",
    "scale_add",
    "softmax",
    "sum_squares",
    "swiglu",
]
