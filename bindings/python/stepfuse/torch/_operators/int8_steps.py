"""The launches that INT8 layers are made of. docs/int8.md has the recipe."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfuse._shapes import padded
from stepfuse.torch._runtime.launch import launch
from stepfuse.torch._runtime.outputs import empty_as
from stepfuse.torch._runtime.private import has_values


class Quantized(NamedTuple):
    """A matrix in INT8, by the names of int8.h. A layout that no product reads is None."""

    q: Tensor | None = None
    scale: Tensor | None = None
    balance: Tensor | None = None
    q_transposed: Tensor | None = None
    scale_transposed: Tensor | None = None

    def by_row(self) -> dict[str, Any]:
        unbalanced = self.balance is None
        return {"q": self.q, "scale": self.scale, "balance": self.balance, "unbalanced": unbalanced}

    def columns(self, part: slice) -> "Quantized":
        """The part must start and end on whole runs of the rotation."""
        q = None if self.q is None else self.q[:, part]
        return Quantized(q, self.scale, *(None if t is None else t[part] for t in self[2:]))


def as_matrix(x: Tensor) -> Tensor:
    rank = x.dim()
    return x if rank == 2 else x.unsqueeze(0) if rank == 1 else x.flatten(0, -2)


def empty_rows(like: Tensor, width: int) -> Tensor:
    return like.new_empty((*like.shape[:-1], width))


def empty_quantized(
    like: Tensor,
    width: int,
    *,
    by_row: bool = False,
    by_column: bool = False,
    balanced: bool = False,
) -> Quantized:
    """For a matrix that has as many rows as `like`."""
    rows = like.shape[0]
    q = scale = balance = q_transposed = scale_transposed = None
    if by_row:
        q = like.new_empty((rows, *padded([width])), dtype=torch.int8)
        scale = like.new_empty(rows, dtype=torch.float32)
        balance = like.new_empty(width, dtype=torch.float32) if balanced else None
    if by_column:
        q_transposed = like.new_empty((width, *padded([rows])), dtype=torch.int8)
        scale_transposed = like.new_empty(width, dtype=torch.float32)
    return Quantized(q, scale, balance, q_transposed, scale_transposed)


def quantize(x: Tensor, *, by_row: bool, by_column: bool, balanced: bool = False) -> Quantized:
    result = empty_quantized(x, x.shape[1], by_row=by_row, by_column=by_column, balanced=balanced)
    if by_row or by_column:
        launch("int8_quantize", result._asdict(), x=x)
    return result


def multiply(x: Quantized | Tensor, weight: Tensor, bias: Tensor | None, y: Tensor) -> None:
    """Writes `x weight^T + bias` to `y`. An `x` that is not quantised gets PyTorch's product."""
    if isinstance(x, Quantized):
        launch("int8_linear_forward", {"y": y}, **x.by_row(), weight=weight, bias=bias)
    elif not has_values(x):
        return
    elif bias is None:
        torch.mm(x, weight.to(x.dtype).T, out=y)
    else:
        torch.addmm(bias.to(x.dtype), x, weight.to(x.dtype).T, out=y)


def project(
    x: Tensor,
    layers: Sequence[tuple[Tensor, Tensor | None, Tensor]],
    backward_only: bool,
    keep_x: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """Runs each (weight, bias, y) on one quantised `x`. Returns x_transposed and x_scale."""
    x = as_matrix(x)
    x8 = quantize(x, by_row=not backward_only, by_column=keep_x, balanced=True)
    for weight, bias, y in layers:
        multiply(x if backward_only else x8, weight, bias, as_matrix(y))
    return x8.q_transposed, x8.scale_transposed


def input_gradient(dy: Quantized, weight: Tensor, dx: Tensor, *, accumulate: bool = False) -> None:
    dx = as_matrix(dx)
    dsum = dx if accumulate else None
    launch("int8_linear_backward", {"dx": dx}, **dy.by_row(), weight=weight, dsum=dsum)


def weight_gradient(
    dy: Quantized, x_transposed: Tensor | None, x_scale: Tensor | None, weight: Tensor
) -> Tensor:
    dweight = empty_as(weight)
    a, a_scale = dy.q_transposed, dy.scale_transposed
    launch("int8_matmul", {"out": dweight}, a=a, a_scale=a_scale, b=x_transposed, b_scale=x_scale)
    return dweight


def project_backward(
    layers: Sequence[tuple[Tensor, Tensor | None]],
    x_transposed: Tensor | None,
    x_scale: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """From each layer's (weight, dy): the gradient of x, then of each weight and bias in turn."""
    dx: Tensor | None = None
    gradients: list[Tensor | None] = []
    for (weight, dy), for_weight, for_bias in zip(layers, wanted[1::2], wanted[2::2], strict=True):
        if dy is None:
            gradients += [None, None]
            continue
        rows = as_matrix(dy)
        dy8 = quantize(rows, by_row=wanted[0], by_column=for_weight)
        if wanted[0]:
            accumulate = dx is not None
            dx = empty_rows(dy, weight.shape[1]) if dx is None else dx
            input_gradient(dy8, weight, dx, accumulate=accumulate)
        gradients += [
            weight_gradient(dy8, x_transposed, x_scale, weight) if for_weight else None,
            # Autograd converts it to the bias's dtype.
            rows.sum(0, dtype=torch.float32) if for_bias else None,
        ]
    return dx, *gradients
