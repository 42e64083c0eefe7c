"""Allocating an operator's outputs."""

from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor

from stepfuse._shapes import convolved_length
from stepfuse.torch._runtime.launch import forbid_replay


@overload
def empty_as(like: Tensor) -> Tensor: ...
@overload
def empty_as(like: Tensor | None, wanted: bool) -> Tensor | None: ...
def empty_as(like: Tensor | None, wanted: bool = True) -> Tensor | None:
    """A contiguous output of `like`'s shape and dtype, or None if it is absent or not wanted."""
    if like is None or not wanted:
        return None
    return torch.empty_like(like, memory_format=torch.contiguous_format)


def empty_shaped(
    like: Tensor, shape: Sequence[int] | None, dtype: torch.dtype | None, wanted: bool
) -> Tensor | None:
    """The gradient of a tensor that was not kept, on `like`'s device, or None as in `empty_as`."""
    return like.new_empty(shape, dtype=dtype) if wanted and shape is not None else None


def zeros(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """An output that the operator adds to, on `like`'s device."""
    forbid_replay()
    return like.new_zeros(shape, dtype=dtype)


def empty_convolved(
    scores: Tensor, weight: Tensor, stride: int, padding: int, dilation: int
) -> Tensor:
    """Multi-token attention's result, which is square, so the heights decide its size."""
    length = convolved_length(scores.shape[2], weight.shape[2], stride, padding, dilation)
    return scores.new_empty(scores.shape[0], weight.shape[0], length, length)


def empty_in_layout_of(x: Tensor) -> Tensor:
    """With channels first or last, as x has them."""
    if not _is_channels_last(x):
        return empty_as(x)
    order = (0, *range(2, x.dim()), 1)
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)


def in_layout_of(x: Tensor, other: Tensor) -> Tensor:
    """`other`, or a copy of it where only x has its channels last."""
    if _is_channels_last(x) and not _is_channels_last(other):
        return empty_in_layout_of(x).copy_(other)
    return other


def _is_channels_last(x: Tensor) -> bool:
    """Whether each sample is dense with its channels innermost, and not also the other way."""
    if x.is_contiguous() or x.dim() < 3:
        return False
    sample = x[:1]
    return not sample.is_contiguous() and sample.movedim(1, -1).is_contiguous()
