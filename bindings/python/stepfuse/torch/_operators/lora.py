"""A linear layer with a frozen weight and a LoRA adapter."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepfuse.errors import InvalidArgumentError, UnsupportedError
from stepfuse.torch._int8_weight import Int8Weight
from stepfuse.torch._operators.int8_steps import Quantized, as_matrix, empty_rows, quantize
from stepfuse.torch._runtime.arguments import HALF_DTYPES, autocast
from stepfuse.torch._runtime.autograd import Gradients, backward_of
from stepfuse.torch._runtime.custom_op import custom_op
from stepfuse.torch._runtime.derivatives import FromStandIns
from stepfuse.torch._runtime.launch import launch
from stepfuse.torch._runtime.outputs import empty_as


def lora_linear(
    input: Tensor,
    weight: Tensor | Int8Weight,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    scaling: float = 1.0,
) -> Tensor:
    """`linear(input, weight, bias) + scaling * linear(linear(input, a), b)`, on a frozen weight.

    The result has the input's dtype, or autocast's.

    Args:
        weight: [outputs, inputs]. One that requires a gradient is refused. With an `Int8Weight`
            the products run in INT8, and only an 8-bit copy of the input is kept.
        a: [rank, inputs], in any float dtype, which its gradient has too.
        b: [outputs, rank], likewise.
        scaling: PEFT's is `lora_alpha / r`.
    """
    x = autocast(input)
    _check(x, weight.shape, a, b, bias, scaling)
    if isinstance(weight, Int8Weight):
        return int8_lora_linear_forward(x, weight.q, weight.scale, a, b, bias, scaling)[0]
    bias = None if bias is None else autocast(bias)
    return lora_linear_forward(x, autocast(weight), a, b, bias, scaling)[0]


def _check(
    x: Tensor, weight_shape: torch.Size, a: Tensor, b: Tensor, bias: Tensor | None, scaling: object
) -> None:
    """The library sees neither the input's own shape, nor where an INT8 weight's padding starts."""
    if len(weight_shape) != 2 or x.shape[-1:] != weight_shape[1:]:
        raise InvalidArgumentError(
            f"input and weight have shapes {list(x.shape)} and {list(weight_shape)}, expected"
            " [..., inputs] and [outputs, inputs]"
        )
    outputs, inputs = weight_shape
    if a.shape[1:] != (inputs,) or b.shape != (outputs, a.shape[0]):
        raise InvalidArgumentError(
            f"a and b have shapes {list(a.shape)} and {list(b.shape)}, expected"
            f" [rank, {inputs}] and [{outputs}, rank]"
        )
    if bias is not None and bias.shape != (outputs,):
        raise InvalidArgumentError(f"bias has shape {list(bias.shape)}, expected [{outputs}]")
    if x.dtype not in (torch.float32, *HALF_DTYPES):
        raise UnsupportedError(f"input has dtype {x.dtype}, expected float32, bfloat16 or float16")
    if isinstance(scaling, Tensor):
        raise UnsupportedError("scaling is a tensor, expected a number")


@custom_op(returns="y projected")
def lora_linear_forward(
    x: Tensor, weight: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, scaling: float
) -> tuple[Tensor, Tensor]:
    rows = as_matrix(x)
    y, projected = empty_rows(x, b.shape[0]), empty_rows(rows, a.shape[0])
    outputs = {"y": as_matrix(y), "projected": projected}
    launch(
        "lora_linear_forward", outputs, x=rows, weight=weight, a=a, b=b, bias=bias, scaling=scaling
    )
    return y, projected


@backward_of(
    lora_linear_forward,
    gradients="x a b bias",
    only_for={"x": "a", "projected": "b"},
    derivative=FromStandIns,
)
def lora_linear_backward(
    dy: Tensor,
    x: Tensor | None,
    weight: Tensor,
    a: Tensor,
    b: Tensor,
    projected: Tensor | None,
    scaling: float,
    wanted: Sequence[bool],
) -> Gradients:
    rows = as_matrix(dy)
    operands = {"dy": rows, "x": None if x is None else as_matrix(x), "weight": weight}
    gradients = _backward("lora_linear_backward", operands, dy, a, b, projected, scaling, wanted)
    return *gradients, _bias_gradient(rows, wanted)


@custom_op(returns="y projected x_q x_scale")
def int8_lora_linear_forward(
    x: Tensor,
    weight_q: Tensor,
    weight_scale: Tensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    scaling: float,
) -> tuple[Tensor, Tensor, Any, Any]:
    rows = as_matrix(x)
    q, scale, *_ = _quantize_rows(rows)
    y = empty_rows(x, b.shape[0])
    projected = rows.new_empty((rows.shape[0], a.shape[0]), dtype=torch.bfloat16)
    operands: dict[str, Any] = {"q": q, "scale": scale}
    operands |= {"weight_q": weight_q, "weight_scale": weight_scale}
    outputs = {"y": as_matrix(y), "projected": projected}
    launch("int8_lora_linear_forward", outputs, **operands, a=a, b=b, bias=bias, scaling=scaling)
    return y, projected, q, scale


@backward_of(
    int8_lora_linear_forward,
    gradients="x a b bias",
    only_for={"x_q": "a", "x_scale": "a", "projected": "b"},
    derivative=FromStandIns,
)
def int8_lora_linear_backward(
    dy: Tensor,
    x_q: Tensor | None,
    x_scale: Tensor | None,
    weight_q: Tensor,
    weight_scale: Tensor,
    a: Tensor,
    b: Tensor,
    projected: Tensor | None,
    scaling: float,
    wanted: Sequence[bool],
) -> Gradients:
    rows = as_matrix(dy)
    transposed = _transposed(weight_q, weight_scale, a.shape[1]) if wanted[0] else Quantized()
    q, scale, *_ = _quantize_rows(rows) if any(wanted[:3]) else Quantized()
    operands = {"q": q, "scale": scale, "x_q": x_q, "x_scale": x_scale}
    operands["weight_transposed"] = transposed.q_transposed
    operands["weight_scale"] = transposed.scale_transposed
    gradients = _backward(
        "int8_lora_linear_backward", operands, dy, a, b, projected, scaling, wanted
    )
    return *gradients, _bias_gradient(rows, wanted)


def _quantize_rows(x: Tensor) -> Quantized:
    """With no balance, which the weight would have had to take before it was quantised."""
    return quantize(x, by_row=True, by_column=False, balanced=False)


def _transposed(q: Tensor, scale: Tensor, inputs: int) -> Quantized:
    """The weight quantised along its outputs, from its INT8 copy, as lora.h describes."""
    restored = q.new_empty(q.shape, dtype=torch.bfloat16)
    launch("conv_rot_dequantize", {"x": restored}, q=q, scale=scale)
    return quantize(restored[:, :inputs], by_row=False, by_column=True)


def _backward(
    operator: str,
    operands: dict[str, Any],
    dy: Tensor,
    a: Tensor,
    b: Tensor,
    projected: Tensor | None,
    scaling: float,
    wanted: Sequence[bool],
) -> Gradients:
    """The gradients of x, a and b."""
    dx = empty_rows(dy, a.shape[1]) if wanted[0] else None
    da, db = empty_as(a, wanted[1]), empty_as(b, wanted[2])
    if any(wanted[:3]):
        outputs = {"dx": None if dx is None else as_matrix(dx), "da": da, "db": db}
        launch(operator, outputs, **operands, a=a, b=b, projected=projected, scaling=scaling)
    return dx, da, db


def _bias_gradient(dy: Tensor, wanted: Sequence[bool]) -> Tensor | None:
    """Autograd converts it to the bias's dtype."""
    return dy.sum(0, dtype=torch.float32) if wanted[3] else None
