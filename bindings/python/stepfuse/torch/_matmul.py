"""Matrix products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stepfuse.errors import InvalidArgumentError
from stepfuse.torch._arguments import autocast
from stepfuse.torch._autograd import Gradients, backward_of
from stepfuse.torch._custom_op import custom_op
from stepfuse.torch._launch import launch


@custom_op(returns="out")
def matmul_forward(
    a: Tensor, b: Tensor, addend: Tensor | None, alpha: float, beta: float, dtype: torch.dtype
) -> Tensor:
    out = a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=dtype)
    launch("matmul", {"out": out}, a=a, b=b, addend=addend, alpha=alpha, beta=beta)
    return out


@backward_of(matmul_forward, gradients="a b addend", only_for={"a": "b", "b": "a"})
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

    `dtype=torch.float32` keeps the sums of 16-bit factors unrounded. `addend` broadcasts to the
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
    out = matmul_forward(a, b, addend, alpha, beta, dtype)
    return out if out.shape == shape else out.view(shape)
