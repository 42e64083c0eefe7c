"""Fused LLM-training kernels for NumPy and CuPy arrays. `stepfuse.torch` has them for PyTorch.

Each function runs on its arrays' device, and on a GPU, on CuPy's current stream. An output that is
not given is allocated. An optional one takes an array to write, True to allocate it, or False to
skip it, and is then returned as None. A backward function takes its forward function's options.
"""

from stepfuse import abi
from stepfuse._activation import (
    geglu_backward,
    geglu_forward,
    packed_geglu_backward,
    packed_geglu_forward,
    packed_swiglu_backward,
    packed_swiglu_forward,
    swiglu_backward,
    swiglu_forward,
)
from stepfuse._divergence import kl_div_backward, kl_div_forward
from stepfuse._elementwise import copy, fill, scale_add
from stepfuse._embedding import embedding_backward, embedding_forward
from stepfuse._library import load_library
from stepfuse._loss import (
    CrossEntropyResult,
    cross_entropy_backward,
    cross_entropy_forward,
    linear_cross_entropy_backward,
    linear_cross_entropy_forward,
)
from stepfuse._matmul import matmul
from stepfuse._norm import (
    add_rms_norm_forward,
    group_norm_backward,
    group_norm_forward,
    rms_norm_backward,
    rms_norm_forward,
)
from stepfuse._optimizer import adamw, clip_factor, sum_squares
from stepfuse._rope import (
    qk_norm_rope_backward,
    qk_norm_rope_forward,
    rope_backward,
    rope_forward,
    rope_table,
)
from stepfuse._softmax import softmax_backward, softmax_forward
from stepfuse.errors import (
    BackendError,
    Error,
    InvalidArgumentError,
    LibraryError,
    UnsupportedError,
    WorkspaceTooSmallError,
)

__version__ = (
    f"{abi.STEPFUSE_VERSION_MAJOR}.{abi.STEPFUSE_VERSION_MINOR}.{abi.STEPFUSE_VERSION_PATCH}"
)

__all__ = [
    "BackendError",
    "CrossEntropyResult",
    "Error",
    "InvalidArgumentError",
    "LibraryError",
    "UnsupportedError",
    "WorkspaceTooSmallError",
    "adamw",
    "add_rms_norm_forward",
    "clip_factor",
    "copy",
    "cross_entropy_backward",
    "cross_entropy_forward",
    "embedding_backward",
    "embedding_forward",
    "fill",
    "geglu_backward",
    "geglu_forward",
    "group_norm_backward",
    "group_norm_forward",
    "kl_div_backward",
    "kl_div_forward",
    "linear_cross_entropy_backward",
    "linear_cross_entropy_forward",
    "load_library",
    "matmul",
    "packed_geglu_backward",
    "packed_geglu_forward",
    "packed_swiglu_backward",
    "packed_swiglu_forward",
    "qk_norm_rope_backward",
    "qk_norm_rope_forward",
    "rms_norm_backward",
    "rms_norm_forward",
    "rope_backward",
    "rope_forward",
    "rope_table",
    "scale_add",
    "softmax_backward",
    "softmax_forward",
    "sum_squares",
    "swiglu_backward",
    "swiglu_forward",
]
