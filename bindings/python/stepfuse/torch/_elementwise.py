"""Copying, scaling and adding, and filling."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from stepfuse.torch._arguments import join_scalar, split_scalar
from stepfuse.torch._autograd import Gradients, backward_of
from stepfuse.torch._custom_op import custom_op, fields
from stepfuse.torch._launch import launch


@custom_op(returns="out")
def copy_forward(x: Tensor, dtype: torch.dtype) -> Tensor:
    return _computed("copy", x, dtype)


@backward_of(copy_forward, gradients="x")
def copy_backward(dout: Tensor, x_dtype: torch.dtype) -> Tensor:
    return _computed("copy", dout, x_dtype)


class _Scales(NamedTuple):
    alpha: float
    alpha_tensor: Tensor | None
    beta: float
    beta_tensor: Tensor | None


@custom_op(returns="out", options=_Scales)
def scale_add_forward(
    x: Tensor,
    y: Tensor | None,
    dtype: torch.dtype,
    stochastic_rounding: bool,
    seed: int,
    first_index: int,
    *scales: Any,
) -> Tensor:
    return _computed(
        "scale_add",
        x,
        dtype,
        y=y,
        alpha=join_scalar(*scales[:2]),
        beta=join_scalar(*scales[2:]),
        stochastic_rounding=stochastic_rounding,
        seed=seed,
        first_index=first_index,
    )


@backward_of(scale_add_forward, gradients="x y")
def scale_add_backward(
    dout: Tensor,
    x_dtype: torch.dtype,
    y_dtype: torch.dtype | None,
    wanted: Sequence[bool],
    *scales: Any,
) -> Gradients:
    alpha, beta = join_scalar(*scales[:2]), join_scalar(*scales[2:])
    return (
        _computed("scale_add", dout, x_dtype, alpha=alpha) if wanted[0] else None,
        _computed("scale_add", dout, y_dtype, alpha=beta) if wanted[1] else None,
    )


class _Draw(NamedTuple):
    distribution: str
    shift: float
    scale: float
    seed: int
    first_index: int


@custom_op(mutates="tensor", options=_Draw)
def fill_in_place(tensor: Tensor, *options: Any) -> None:
    launch("fill", {"out": tensor} | fields(_Draw, options))


def _computed(name: str, x: Tensor, dtype: torch.dtype | None, **inputs: Any) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    launch(name, {"out": out}, x=x, **inputs)
    return out


def copy(input: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous copy, in another float dtype if one is given."""
    return copy_forward(input, input.dtype if dtype is None else dtype)


def scale_add(
    input: Tensor,
    other: Tensor | None = None,
    *,
    alpha: float | Tensor = 1.0,
    beta: float | Tensor = 1.0,
    dtype: torch.dtype | None = None,
    stochastic_rounding: bool = False,
    seed: int = 0,
    first_index: int = 0,
) -> Tensor:
    """`alpha * input + beta * other`, rounded once to `dtype`, which defaults to `input`'s.

    `stochastic_rounding` (to bf16) has no bias, so small terms add up. Its noise is a hash of
    `seed` and `first_index` plus the element's index: change `seed` from step to step.
    """
    if other is not None and other.shape != input.shape:
        input, other = torch.broadcast_tensors(input, other)  # type: ignore[no-untyped-call]
    dtype = input.dtype if dtype is None else dtype
    scales = (*split_scalar(alpha), *split_scalar(beta))
    return scale_add_forward(input, other, dtype, stochastic_rounding, seed, first_index, *scales)


def fill_(
    tensor: Tensor,
    distribution: Literal["constant", "uniform", "normal"] = "constant",
    *,
    shift: float = 0.0,
    scale: float = 1.0,
    seed: int = 0,
    first_index: int = 0,
) -> Tensor:
    """Sets `tensor` to `shift + scale * draw`, outside autograd as `torch.nn.init` does.

    The draw is a hash of `seed` and `first_index` plus the element's index, so a tensor gets the
    same values whole or in shards. PyTorch's generators play no part.
    """
    with torch.no_grad():
        fill_in_place(tensor, distribution, shift, scale, seed, first_index)
    return tensor
