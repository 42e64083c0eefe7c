"""ConvRot256 with INT8 rows, and a linear layer whose three products are in FP8."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stepfuse.errors import InvalidArgumentError
from stepfuse.torch._operators import raw
from stepfuse.torch._runtime.arguments import autocast
from stepfuse.torch._runtime.autograd import Gradients, backward_of
from stepfuse.torch._runtime.custom_op import custom_op
from stepfuse.torch._runtime.launch import launch
from stepfuse.torch._runtime.outputs import empty_as

_VALUES, _GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
_MULTIPLE = 16


def conv_rot_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Rotates each run of 256 columns to spread its outliers, then quantises each row.

    `x` is [..., width], with width a multiple of 256. Returns int8 values of that shape and fp32
    scales [...], which have the same bits on every device and are outside autograd.
    """
    return raw.conv_rot_quantize_forward(x.detach() if x.requires_grad else x)


def conv_rot_dequantize(q: Tensor, scale: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The `x` that `conv_rot_quantize`'s results stand for."""
    return raw.conv_rot_dequantize_forward(q, scale, dtype)


class _Operand:
    """A matrix in FP8. Tensor cores sum only along rows, hence the transposed copy."""

    def __init__(
        self, x: Tensor, dtype: torch.dtype, *, by_row: bool = False, by_column: bool = False
    ) -> None:
        self.by_row = x.new_empty(x.shape, dtype=dtype) if by_row else None
        self.by_column = x.new_empty(x.shape[::-1], dtype=dtype) if by_column else None
        self.scale = x.new_empty((), dtype=torch.float32)
        outputs = {"q": self.by_row, "q_transposed": self.by_column, "scale": self.scale}
        launch("fp8_quantize", outputs, x=x)


@custom_op(returns="y")
def fp8_linear_forward(x: Tensor, weight: Tensor) -> Tensor:
    a, b = _Operand(x, _VALUES, by_row=True), _Operand(weight, _VALUES, by_row=True)
    y = x.new_empty((x.shape[0], weight.shape[0]))
    _multiply(y, a.by_row, a.scale, b.by_row, b.scale)
    return y


@backward_of(fp8_linear_forward, gradients="x weight")
def fp8_linear_backward(dy: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[bool]) -> Gradients:
    dx, dweight = empty_as(x, wanted[0]), empty_as(weight, wanted[1])
    a = _Operand(dy, _GRADIENTS, by_row=wanted[0] or not wanted[1], by_column=wanted[1])
    for out, rows, other in ((dx, a.by_row, weight), (dweight, a.by_column, x)):
        if out is not None:
            b = _Operand(other, _VALUES, by_column=True)
            _multiply(out, rows, a.scale, b.by_column, b.scale)
    return dx, dweight


def _multiply(
    out: Tensor, a: Tensor | None, a_scale: Tensor, b: Tensor | None, b_scale: Tensor
) -> None:
    if a is not None and a.shape[1] == 0:
        out.zero_()
    else:
        launch("scaled_matmul", {"out": out}, a=a, b=b, a_scale=a_scale, b_scale=b_scale)


def fp8_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, with each operand rounded to FP8 under one scale.

    Both of the weight's sizes are multiples of 16. Other numbers of tokens cost a padded copy.
    """
    x = autocast(input)
    if (
        weight.dim() != 2
        or x.shape[-1:] != weight.shape[1:]
        or any(size % _MULTIPLE for size in weight.shape)
    ):
        raise InvalidArgumentError(
            f"input and weight have shapes {list(x.shape)} and {list(weight.shape)}, expected"
            f" [..., inputs] and [outputs, inputs], both multiples of {_MULTIPLE}"
        )
    rows = x.unsqueeze(0).flatten(0, -2)
    tokens = rows.shape[0]
    if tokens % _MULTIPLE:
        rows = torch.nn.functional.pad(rows, (0, 0, 0, -tokens % _MULTIPLE))
    y = fp8_linear_forward(rows, weight)[:tokens].view(*x.shape[:-1], weight.shape[0])
    return y if bias is None else y + bias.to(y.dtype)
