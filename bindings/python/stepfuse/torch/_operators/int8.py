"""Linear layers in INT8: one alone, three on one input, and the three of a SwiGLU MLP."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepfuse.errors import InvalidArgumentError, UnsupportedError
from stepfuse.torch._operators import int8_steps as steps
from stepfuse.torch._operators import raw
from stepfuse.torch._runtime.arguments import HALF_DTYPES, autocast
from stepfuse.torch._runtime.autograd import Gradients, backward_of
from stepfuse.torch._runtime.custom_op import custom_op
from stepfuse.torch._runtime.derivatives import FromStandIns
from stepfuse.torch._runtime.launch import launch


def trains(*weights: Tensor) -> bool:
    """Whether their input must be kept, for a weight's gradient."""
    return torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)


def int8_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, backward_only: bool = False
) -> Tensor:
    """`torch.nn.functional.linear`, with the operands of its products rotated and rounded to INT8.

    Any sizes work. The result has the input's dtype, or autocast's, and the weight may have
    another. Of the input, only an 8-bit copy is kept for the backward pass.

    Args:
        backward_only: leave the forward product to PyTorch, and quantise only for the gradients.
    """
    x = autocast(input)
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:]:
        raise InvalidArgumentError(
            f"input and weight have shapes {list(x.shape)} and {list(weight.shape)}, expected"
            " [..., inputs] and [outputs, inputs]"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise InvalidArgumentError(
            f"bias has shape {list(bias.shape)}, expected {list(weight.shape[:1])}"
        )
    for name, tensor in ("input", x), ("weight", weight), ("bias", bias):
        if tensor is not None and tensor.dtype not in (torch.float32, *HALF_DTYPES):
            raise UnsupportedError(
                f"{name} has dtype {tensor.dtype}, expected float32, bfloat16 or float16"
            )
    return int8_linear_forward(x, weight, bias, backward_only, trains(weight))[0]


@custom_op(returns="y x_transposed x_scale")
def int8_linear_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, backward_only: bool, keep_x: bool
) -> tuple[Tensor, Any, Any]:
    y = steps.empty_rows(x, weight.shape[0])
    return y, *steps.project(x, [(weight, bias, y)], backward_only, keep_x)


@backward_of(int8_linear_forward, gradients="x weight bias", derivative=FromStandIns)
def int8_linear_backward(
    dy: Tensor,
    weight: Tensor,
    x_transposed: Tensor | None,
    x_scale: Tensor | None,
    wanted: Sequence[bool],
) -> Gradients:
    return steps.project_backward([(weight, dy)], x_transposed, x_scale, wanted)


@custom_op(returns="q k v x_transposed x_scale")
def int8_qkv_forward(
    x: Tensor,
    q_weight: Tensor,
    q_bias: Tensor | None,
    k_weight: Tensor,
    k_bias: Tensor | None,
    v_weight: Tensor,
    v_bias: Tensor | None,
    backward_only: bool,
    keep_x: bool,
) -> tuple[Tensor, Tensor, Tensor, Any, Any]:
    """`x` is quantised and kept once, and its gradient is summed by the products themselves."""
    q, k, v = (steps.empty_rows(x, weight.shape[0]) for weight in (q_weight, k_weight, v_weight))
    layers = [(q_weight, q_bias, q), (k_weight, k_bias, k), (v_weight, v_bias, v)]
    return q, k, v, *steps.project(x, layers, backward_only, keep_x)


@backward_of(
    int8_qkv_forward,
    gradients="x q_weight q_bias k_weight k_bias v_weight v_bias",
    derivative=FromStandIns,
)
def int8_qkv_backward(
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    q_weight: Tensor,
    k_weight: Tensor,
    v_weight: Tensor,
    x_transposed: Tensor | None,
    x_scale: Tensor | None,
    wanted: Sequence[bool],
) -> Gradients:
    layers = [(q_weight, dq), (k_weight, dk), (v_weight, dv)]
    return steps.project_backward(layers, x_transposed, x_scale, wanted)


@custom_op(returns="y gate_up x_transposed x_scale")
def int8_mlp_forward(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    backward_only: bool,
    keep_x: bool,
) -> tuple[Tensor, Tensor, Any, Any]:
    """SwiGLU writes INT8 itself. The intermediate size is a whole number of rotated runs."""
    rows, width = steps.as_matrix(x), gate_weight.shape[0]
    gate_up = steps.empty_rows(rows, 2 * width)
    layers = [(gate_weight, None, gate_up[:, :width]), (up_weight, None, gate_up[:, width:])]
    kept = steps.project(rows, layers, backward_only, keep_x)

    product: Tensor | steps.Quantized
    if backward_only:
        product = raw.packed_swiglu_forward.function(gate_up, 1.0, 1.0)
    else:
        product = steps.empty_quantized(gate_up, width, by_row=True, balanced=True)
        launch("int8_swiglu_forward", product._asdict(), gate_up=gate_up)
    y = steps.empty_rows(x, down_weight.shape[0])
    steps.multiply(product, down_weight, None, steps.as_matrix(y))
    return y, gate_up, *kept


@backward_of(
    int8_mlp_forward, gradients="x gate_weight up_weight down_weight", derivative=FromStandIns
)
def int8_mlp_backward(
    dy: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    gate_up: Tensor,
    x_transposed: Tensor | None,
    x_scale: Tensor | None,
    wanted: Sequence[bool],
) -> Gradients:
    for_x, for_gate, for_up, for_down = wanted
    width = gate_weight.shape[0]
    dy8 = steps.quantize(steps.as_matrix(dy), by_row=True, by_column=for_down)
    dproduct = steps.empty_rows(gate_up, width)
    steps.input_gradient(dy8, down_weight, dproduct)

    # One pass gives the gradients of gate and up, and rebuilds the product for the last weight's.
    both = steps.empty_quantized(gate_up, 2 * width, by_row=for_x, by_column=for_gate or for_up)
    *_, y_transposed, y_scale = steps.empty_quantized(gate_up, width, by_column=for_down)
    outputs = both._asdict() | {"y_transposed": y_transposed, "y_scale": y_scale}
    launch("int8_swiglu_backward", outputs, dy=dproduct, gate_up=gate_up)
    del dproduct
    dgate, dup = both.columns(slice(width)), both.columns(slice(width, None))

    dx = None
    if for_x:
        dx = steps.empty_rows(dy, gate_weight.shape[1])
        steps.input_gradient(dgate, gate_weight, dx)
        steps.input_gradient(dup, up_weight, dx, accumulate=True)
    return (
        dx,
        steps.weight_gradient(dgate, x_transposed, x_scale, gate_weight) if for_gate else None,
        steps.weight_gradient(dup, x_transposed, x_scale, up_weight) if for_up else None,
        steps.weight_gradient(dy8, y_transposed, y_scale, down_weight) if for_down else None,
    )
