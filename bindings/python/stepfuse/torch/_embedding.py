"""Embedding lookup, with a backward pass that repeats bit for bit."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepfuse._indices import check_indices
from stepfuse.errors import InvalidArgumentError
from stepfuse.torch._arguments import check_report, new_counter, refuse
from stepfuse.torch._autograd import backward_of
from stepfuse.torch._custom_op import custom_op
from stepfuse.torch._launch import is_readable, launch


@custom_op(returns="y invalid_count")
def embedding_forward(
    weight: Tensor,
    ids: Tensor,
    padding_index: int | None,
    dtype: torch.dtype | None,
    counts_invalid: bool,
) -> tuple[Tensor, Any]:
    y = weight.new_empty((*ids.shape, weight.shape[1]), dtype=dtype)
    count = new_counter(weight, counts_invalid)
    launch("embedding_forward", {"y": y, "invalid_count": count}, weight=weight, ids=ids)
    if not counts_invalid and is_readable(ids):
        check_indices("stepfuse_embedding_forward: ids", ids, weight.shape[0])
    return y, count


@backward_of(embedding_forward, gradients="weight")
def embedding_backward(
    dy: Tensor,
    ids: Tensor,
    padding_index: int | None,
    weight_shape: Sequence[int],
    weight_dtype: torch.dtype,
) -> Tensor:
    dweight = dy.new_empty(weight_shape, dtype=weight_dtype)
    launch("embedding_backward", {"dweight": dweight}, dy=dy, ids=ids, padding_index=padding_index)
    return dweight


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    *,
    dtype: torch.dtype | None = None,
    invalid_count: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.embedding`. `dtype` rounds the rows of an fp32 table as they are read.

    An id out of range is an `IndexError`. On a GPU, which is not waited for, or with
    `invalid_count`, which counts such ids, it gives a row of NaN.
    """
    refuse(
        "embedding",
        max_norm=max_norm is not None,
        scale_grad_by_freq=scale_grad_by_freq,
        sparse=sparse,
    )
    if weight.dim() != 2:
        raise InvalidArgumentError(
            f"weight has shape {list(weight.shape)}, expected [vocab, width]"
        )
    if padding_idx is not None:
        vocab = weight.shape[0]
        if not -vocab <= padding_idx < vocab:
            raise InvalidArgumentError(
                f"padding_idx is {padding_idx}, expected {-vocab} to {vocab - 1}"
            )
        padding_idx %= vocab
    counts_invalid = check_report("invalid_count", invalid_count, weight, ())
    y, count = embedding_forward(weight, input, padding_idx, dtype, counts_invalid)
    if invalid_count is not None:
        invalid_count.add_(count)
    return y
