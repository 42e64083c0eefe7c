"""The operators for PyTorch, named and called as in `torch.nn.functional` and `torch.nn`."""

from stepfuse.torch._cross_entropy import cross_entropy
from stepfuse.torch._embedding import embedding
from stepfuse.torch._group_norm import group_norm
from stepfuse.torch._kl_div import kl_div
from stepfuse.torch._linear_cross_entropy import linear_cross_entropy
from stepfuse.torch._matmul import matmul
from stepfuse.torch._rms_norm import add_rms_norm, rms_norm
from stepfuse.torch._rope import qk_norm_rope, rope
from stepfuse.torch._rope_table import rope_table
from stepfuse.torch._softmax import log_softmax, softmax
from stepfuse.torch._swiglu import packed_swiglu, swiglu

__all__ = [
    "add_rms_norm",
    "cross_entropy",
    "embedding",
    "group_norm",
    "kl_div",
    "linear_cross_entropy",
    "log_softmax",
    "matmul",
    "packed_swiglu",
    "qk_norm_rope",
    "rms_norm",
    "rope",
    "rope_table",
    "softmax",
    "swiglu",
]
