"""The operators for PyTorch, named and called as in `torch.nn.functional` and `torch.nn`."""

from stepfuse.torch._adamw import AdamW
from stepfuse.torch._fp8 import FP8Linear
from stepfuse.torch._int8 import Int8Linear
from stepfuse.torch._int8_weight import Int8Weight
from stepfuse.torch._loss_modules import (
    CrossEntropyLoss,
    JSDLoss,
    KLDivLoss,
    LinearCrossEntropyLoss,
    LinearJSDLoss,
    TVDLoss,
)
from stepfuse.torch._modules import (
    AddRMSNorm,
    Embedding,
    GeGLU,
    GroupNorm,
    LayerNorm,
    LogSoftmax,
    MultiTokenAttention,
    RMSNorm,
    Softmax,
    Sparsemax,
    SwiGLU,
    TiledMLP,
)
from stepfuse.torch._operators.attention import (
    log_softmax,
    multi_token_attention,
    softmax,
    sparsemax,
)
from stepfuse.torch._operators.int8 import int8_linear
from stepfuse.torch._operators.log_probs import token_log_probs
from stepfuse.torch._operators.lora import lora_linear
from stepfuse.torch._operators.loss import (
    cross_entropy,
    jsd,
    kl_div,
    linear_cross_entropy,
    linear_jsd,
    tvd,
)
from stepfuse.torch._operators.mlp import geglu, packed_geglu, packed_swiglu, swiglu, tiled_mlp
from stepfuse.torch._operators.norm import (
    add_rms_norm,
    flash_norm_fold,
    flash_norm_linear,
    gated_residual,
    group_norm,
    layer_norm,
    modulate,
    rms_norm,
)
from stepfuse.torch._operators.optimizer import adamw_, clip_factor, sum_squares
from stepfuse.torch._operators.quantize import conv_rot_dequantize, conv_rot_quantize, fp8_linear
from stepfuse.torch._operators.rope import complex_rope, rope, rope_table
from stepfuse.torch._operators.rope_norm import qk_norm_rope
from stepfuse.torch._operators.sdpa import scaled_dot_product_attention
from stepfuse.torch._operators.tensor import copy, embedding, fill_, matmul, scale_add
from stepfuse.torch._operators.tensor_lists import concat, split

__all__ = [
    "AdamW",
    "AddRMSNorm",
    "CrossEntropyLoss",
    "Embedding",
    "FP8Linear",
    "GeGLU",
    "GroupNorm",
    "Int8Linear",
    "Int8Weight",
    "JSDLoss",
    "KLDivLoss",
    "LayerNorm",
    "LinearCrossEntropyLoss",
    "LinearJSDLoss",
    "LogSoftmax",
    "MultiTokenAttention",
    "RMSNorm",
    "Softmax",
    "Sparsemax",
    "SwiGLU",
    "TVDLoss",
    "TiledMLP",
    "adamw_",
    "add_rms_norm",
    "clip_factor",
    "complex_rope",
    "concat",
    "conv_rot_dequantize",
    "conv_rot_quantize",
    "copy",
    "cross_entropy",
    "embedding",
    "fill_",
    "flash_norm_fold",
    "flash_norm_linear",
    "fp8_linear",
    "gated_residual",
    "geglu",
    "group_norm",
    "int8_linear",
    "jsd",
    "kl_div",
    "layer_norm",
    "linear_cross_entropy",
    "linear_jsd",
    "log_softmax",
    "lora_linear",
    "matmul",
    "modulate",
    "multi_token_attention",
    "packed_geglu",
    "packed_swiglu",
    "qk_norm_rope",
    "rms_norm",
    "rope",
    "rope_table",
    "scale_add",
    "scaled_dot_product_attention",
    "softmax",
    "sparsemax",
    "split",
    "sum_squares",
    "swiglu",
    "tiled_mlp",
    "token_log_probs",
    "tvd",
]
