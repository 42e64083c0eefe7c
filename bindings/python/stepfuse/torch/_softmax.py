"""Softmax and log-softmax."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfuse.errors import InvalidArgumentError
from stepfuse.torch._arguments import autocast_dtype
from stepfuse.torch._autograd import backward_of
from stepfuse.torch._custom_op import custom_op, fields
from stepfuse.torch._launch import empty_as, launch


class _Options(NamedTuple):
    scale: float
    log: bool
    causal: bool


@custom_op(returns="y", options=_Options)
def softmax_forward(x: Tensor, *options: Any) -> Tensor:
    y = empty_as(x)
    launch("softmax_forward", {"y": y}, x=x, **fields(_Options, options))
    return y


@backward_of(softmax_forward, gradients="x")
def softmax_backward(dy: Tensor, y: Tensor, *options: Any) -> Tensor:
    dx = empty_as(y)
    launch("softmax_backward", {"dx": dx}, y=y, dy=dy, **fields(_Options, options))
    return dx


def softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: torch.dtype | None = None,
    *,
    scale: float = 1.0,
    causal: bool = False,
) -> Tensor:
    """`torch.nn.functional.softmax` of `scale * input`.

    With `causal`, the input is [..., queries, keys] and the last query sees every key.
    """
    return _along(input, dim, dtype, scale, False, causal)


def log_softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: torch.dtype | None = None,
    *,
    scale: float = 1.0,
    causal: bool = False,
) -> Tensor:
    """`torch.nn.functional.log_softmax`, with the extras of `softmax`."""
    return _along(input, dim, dtype, scale, True, causal)


def _along(
    x: Tensor, dim: int | None, dtype: torch.dtype | None, scale: float, log: bool, causal: bool
) -> Tensor:
    rank = x.dim()
    if rank == 0:
        return _along(x.unsqueeze(0), dim, dtype, scale, log, causal).squeeze(0)
    if dim is None:
        if rank > 2:  # PyTorch's deprecated guess is not the last dimension here
            raise InvalidArgumentError(f"dim is None, but is needed for an input of rank {rank}")
        dim = -1
    if not -rank <= dim < rank:
        raise InvalidArgumentError(f"dim is {dim}, expected {-rank} to {rank - 1}")
    if dtype is not None:
        x = x.to(dtype)
    elif x.is_cuda and autocast_dtype(x) is not None:
        x = x.float()

    if dim in (-1, rank - 1):
        return softmax_forward(x, scale, log, causal)
    if causal:
        raise InvalidArgumentError(f"dim is {dim}, but causal needs the last dimension")
    y = softmax_forward(x.movedim(dim, -1), scale, log, causal).movedim(-1, dim)
    return y.contiguous() if x.is_contiguous() else y
