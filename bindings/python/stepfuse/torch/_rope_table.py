"""RoPE's tables."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from stepfuse.errors import InvalidArgumentError
from stepfuse.torch._custom_op import custom_op, fields
from stepfuse.torch._launch import launch


class _Frequencies(NamedTuple):
    theta: float
    scaling: str
    factor: float
    original_max_position_embeddings: int | None
    low_freq_factor: float
    high_freq_factor: float
    beta_fast: float
    beta_slow: float
    attention_factor: float | None
    mscale: float | None
    mscale_all_dim: float | None
    truncate: bool


@custom_op(returns="cos sin", options=_Frequencies)
def rope_table_forward(
    positions: Tensor, rotary_dim: int, dtype: torch.dtype, *options: Any
) -> tuple[Tensor, Tensor]:
    cos = positions.new_empty((*positions.shape, rotary_dim), dtype=dtype)
    sin = torch.empty_like(cos)
    for cos_half, sin_half in zip(cos.chunk(2, -1), sin.chunk(2, -1), strict=True):
        outputs = {"cos": cos_half, "sin": sin_half}
        launch("rope_table", outputs, positions=positions, **fields(_Frequencies, options))
    return cos, sin


def rope_table(
    positions: Tensor,
    rotary_dim: int,
    *,
    dtype: torch.dtype = torch.float32,
    theta: float = 10000.0,
    scaling: Literal["default", "linear", "llama3", "yarn"] = "default",
    factor: float = 1.0,
    original_max_position_embeddings: int | None = None,
    low_freq_factor: float = 1.0,
    high_freq_factor: float = 4.0,
    beta_fast: float = 32.0,
    beta_slow: float = 1.0,
    attention_factor: float | None = None,
    mscale: float | None = None,
    mscale_all_dim: float | None = None,
    truncate: bool = True,
) -> tuple[Tensor, Tensor]:
    """`cos` and `sin` for `rope`, each [*positions.shape, rotary_dim], from float64 angles.

    `scaling` is transformers' `rope_type`, and the options after it are that config's keys.
    """
    if rotary_dim <= 0 or rotary_dim % 2:
        raise InvalidArgumentError(f"rotary_dim is {rotary_dim}, expected a positive even number")
    return rope_table_forward(
        positions,
        rotary_dim,
        dtype,
        theta,
        scaling,
        factor,
        original_max_position_embeddings,
        low_freq_factor,
        high_freq_factor,
        beta_fast,
        beta_slow,
        attention_factor,
        mscale,
        mscale_all_dim,
        truncate,
    )
