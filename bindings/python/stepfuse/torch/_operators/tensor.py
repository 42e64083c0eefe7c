"""Copying, scaling and adding, filling, embedding lookup and matrix products."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from stepfuse.errors import InvalidArgumentError
from stepfuse.torch._operators import raw
from stepfuse.torch._runtime.arguments import (
    autocast,
    check_report,
    join_scalar,
    refuse,
    split_scalar,
)
from stepfuse.torch._runtime.autograd import Gradients, backward_of
from stepfuse.torch._runtime.custom_op import custom_op, fields
from stepfuse.torch._runtime.launch import launch


@backward_of(raw.copy_forward, gradients="x")
def copy_backward(dout: Tensor, x_dtype: torch.dtype) -> Tensor:
    dx = dout.new_empty(dout.shape, dtype=x_dtype)
    launch("copy", {"out": dx}, x=dout)
    return dx


def copy(input: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous copy, in another float dtype if one is given."""
    return raw.copy_forward(input, dtype)


@backward_of(raw.scale_add_forward, gradients="x y")
def scale_add_backward(
    dout: Tensor,
    x_dtype: torch.dtype,
    y_dtype: torch.dtype | None,
    alpha: float,
    alpha_tensor: Tensor | None,
    beta: float,
    beta_tensor: Tensor | None,
    wanted: Sequence[bool],
) -> Gradients:
    def scaled(scale: float | Tensor, dtype: torch.dtype | None) -> Tensor:
        out = dout.new_empty(dout.shape, dtype=dtype)
        launch("scale_add", {"out": out}, x=dout, alpha=scale)
        return out

    dx = scaled(join_scalar(alpha, alpha_tensor), x_dtype) if wanted[0] else None
    return dx, scaled(join_scalar(beta, beta_tensor), y_dtype) if wanted[1] else None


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
    scales = (*split_scalar(alpha), *split_scalar(beta))
    return raw.scale_add_forward(
        input, other, *scales, stochastic_rounding, seed, first_index, dtype
    )


@custom_op(mutates="tensor", options=raw.FillOptions)
def fill_in_place(tensor: Tensor, *options: Any) -> None:
    launch("fill", {"out": tensor} | fields(raw.FillOptions, options))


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
    y, count = raw.embedding_forward(input, weight, padding_idx, dtype, (counts_invalid,))
    if invalid_count is not None:
        invalid_count.add_(count)
    return y


@backward_of(raw.matmul_forward, gradients="a b addend", only_for={"a": "b", "b": "a"})
def matmul_backward(
    dout: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    b_strides: Sequence[int],
    a_dtype: torch.dtype,
    alpha: float,
    beta: float,
    wanted: Sequence[bool],
) -> Gradients:
    daddend = dout * beta if wanted[2] else None
    dout = dout.to(a_dtype)
    da = db = None
    if wanted[0] and b is not None:
        da = dout.new_empty((*dout.shape[:-1], b.shape[-2]))
        launch("matmul", {"out": da}, a=dout, b=b, transpose_b=True, alpha=alpha)
    if wanted[1] and a is not None:
        shape = (*a.shape[:-2], a.shape[-1], dout.shape[-1])
        if b_strides[-1] == 1:
            db = dout.new_empty(shape)
            launch("matmul", {"out": db}, a=a, b=dout, transpose_a=True, alpha=alpha)
        else:  # a transposed weight, whose gradient autograd would otherwise copy into its layout
            order = (*range(a.dim() - 2), a.dim() - 1, a.dim() - 2)
            db = torch.empty_permuted(shape, order, dtype=a.dtype, device=a.device)
            launch("matmul", {"out": db.mT}, a=dout, b=a, transpose_a=True, alpha=alpha)
    return da, db, daddend


def matmul(
    input: Tensor,
    other: Tensor,
    *,
    addend: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`alpha * torch.matmul(input, other) + beta * addend`, summed in fp32 and never in TF32.

    `dtype=torch.float32` keeps the sums of 16-bit operands unrounded. `addend` broadcasts to the
    result and is taken in its dtype.
    """
    a, b = autocast(input), autocast(other)
    if a.dim() == 0 or b.dim() == 0 or a.shape[-1] != b.shape[max(b.dim() - 2, 0)]:
        raise InvalidArgumentError(
            f"input and other have shapes {list(a.shape)} and {list(b.shape)},"
            " which do not multiply"
        )
    rows = a.shape[-2:-1]
    columns = b.shape[-1:] if b.dim() > 1 else ()
    batch = a.shape[:-2]
    if b.dim() > 2:
        batch = torch.broadcast_shapes(batch, b.shape[:-2])  # type: ignore[no-untyped-call]
    shape = (*batch, *rows, *columns)

    a = a if rows else a.unsqueeze(0)
    b = b if columns else b.unsqueeze(1)
    if b.dim() == 2:  # one product of all the rows, so that b's gradient is summed inside it
        a = a.flatten(0, -2)
    else:
        a, b = a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)
    dtype = a.dtype if dtype is None else dtype
    if addend is not None:
        addend = addend.to(dtype).expand(shape).reshape(*a.shape[:-1], b.shape[-1])
    out = raw.matmul_forward(a, b, addend, alpha, beta, dtype)
    return out if out.shape == shape else out.view(shape)
