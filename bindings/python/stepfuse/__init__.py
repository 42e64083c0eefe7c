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
from stepfuse._attention import multi_token_attention_backward, multi_token_attention_forward
from stepfuse._divergence import (
    jsd_backward,
    jsd_forward,
    kl_div_backward,
    kl_div_forward,
    tvd_backward,
    tvd_forward,
)
from stepfuse._elementwise import copy, fill, scale_add
from stepfuse._embedding import embedding_backward, embedding_forward
from stepfuse._flash_norm import (
    flash_norm_fold_backward,
    flash_norm_fold_forward,
    flash_norm_linear_backward,
    flash_norm_linear_forward,
)
from stepfuse._indices import OutOfRangeError
from stepfuse._layer_norm import layer_norm_backward, layer_norm_forward
from stepfuse._library import load_library
from stepfuse._linear_jsd import linear_jsd_backward, linear_jsd_forward
from stepfuse._loss import (
    CrossEntropyResult,
    cross_entropy_backward,
    cross_entropy_forward,
    linear_cross_entropy_backward,
    linear_cross_entropy_forward,
)
from stepfuse._matmul import matmul
from stepfuse._mlp import tiled_mlp_backward, tiled_mlp_forward
from stepfuse._modulation import (
    gated_residual_backward,
    gated_residual_forward,
    modulate_backward,
    modulate_forward,
)
from stepfuse._norm import (
    add_rms_norm_forward,
    group_norm_backward,
    group_norm_forward,
    modulated_rms_norm_backward,
    rms_norm_backward,
    rms_norm_forward,
)
from stepfuse._optimizer import adamw, clip_factor, sum_squares
from stepfuse._quantize import conv_rot_dequantize, conv_rot_quantize
from stepfuse._rope import (
    qk_norm_rope_backward,
    qk_norm_rope_forward,
    rope_backward,
    rope_forward,
    rope_table,
)
from stepfuse._softmax import (
    softmax_backward,
    softmax_forward,
    sparsemax_backward,
    sparsemax_forward,
)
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
from stepfuse._fp8 import (
    abs_max,
    fp8_quantize,
    fp8_swiglu_backward,
    fp8_swiglu_forward,
    scaled_matmul,
)

__all__ = [
    "BackendError",
    "CrossEntropyResult",
    "Error",
    "InvalidArgumentError",
    "LibraryError",
    "OutOfRangeError",
    "UnsupportedError",
    "WorkspaceTooSmallError",
    "abs_max",
    "adamw",
    "add_rms_norm_forward",
    "clip_factor",
    "conv_rot_dequantize",
    "conv_rot_quantize",
    "copy",
    "cross_entropy_backward",
    "cross_entropy_forward",
    "embedding_backward",
    "embedding_forward",
    "fill",
    "flash_norm_fold_backward",
    "flash_norm_fold_forward",
    "flash_norm_linear_backward",
    "flash_norm_linear_forward",
    "fp8_quantize",
    "fp8_swiglu_backward",
    "fp8_swiglu_forward",
    "gated_residual_backward",
    "gated_residual_forward",
    "geglu_backward",
    "geglu_forward",
    "group_norm_backward",
    "group_norm_forward",
    "jsd_backward",
    "jsd_forward",
    "kl_div_backward",
    "kl_div_forward",
    "layer_norm_backward",
    "layer_norm_forward",
    "linear_cross_entropy_backward",
    "linear_cross_entropy_forward",
    "linear_jsd_backward",
    "linear_jsd_forward",
    "load_library",
    "matmul",
    "modulate_backward",
    "modulate_forward",
    "modulated_rms_norm_backward",
    "multi_token_attention_backward",
    "multi_token_attention_forward",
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
    "scaled_matmul",
    "softmax_backward",
    "softmax_forward",
    "sparsemax_backward",
    "sparsemax_forward",
    "sum_squares",
    "swiglu_backward",
    "swiglu_forward",
    "tiled_mlp_backward",
    "tiled_mlp_forward",
    "tvd_backward",
    "tvd_forward",
]
