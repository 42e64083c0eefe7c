"""Norms, with the modulations of diffusion transformers, and FlashNorm."""

from collections.abc import Sequence

from torch import Tensor

from stepfuse._types import Rounding
from stepfuse.errors import InvalidArgumentError
from stepfuse.torch._operators import raw
from stepfuse.torch._operators.norm_arguments import as_modulations, as_row, as_rows
from stepfuse.torch._runtime.arguments import as_parameter, autocast, promote
from stepfuse.torch._runtime.autograd import Gradients, backward_of
from stepfuse.torch._runtime.launch import launch
from stepfuse.torch._runtime.outputs import empty_as


@backward_of(raw.add_rms_norm_forward, gradients="x,residual weight", replays=True)
def add_rms_norm_backward(
    dy: Tensor | None,
    dsum: Tensor | None,
    sum: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    weight_offset: float,
    rounding: str,
    wanted: Sequence[bool],
) -> Gradients:
    if dy is None:
        return dsum.clone() if dsum is not None and wanted[0] else None, None
    dx, dweight = empty_as(sum, wanted[0]), empty_as(weight, wanted[1])
    launch(
        "rms_norm_backward",
        {"dx": dx, "dweight": dweight},
        x=sum,
        dy=dy,
        dsum=dsum,
        weight=weight,
        rstd=rstd,
        weight_offset=weight_offset,
        rounding=rounding,
    )
    return dx, dweight


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    scale: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.rms_norm`, with a gain of `weight_offset + weight`.

    `rounding="llama"` rounds the normalised value before the gain, as Llama and Qwen do in
    transformers. `eps` defaults to 2^-23. `scale` and `shift` apply `modulate` in the same pass.
    """
    x, shape = as_rows(input, normalized_shape)
    weight = as_row("weight", weight, x, shape)
    if scale is not None or shift is not None:
        scale, shift = as_modulations(x, shape, scale=scale, shift=shift)
    y = raw.rms_norm_forward(x, weight, scale, shift, eps, weight_offset, rounding)[0]
    return y if x is input else y.view(input.shape)


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
) -> tuple[Tensor, Tensor]:
    """`rms_norm(input + residual, ...)` and that sum, in one pass. The two have one shape."""
    if residual.shape != input.shape:
        raise InvalidArgumentError(
            f"residual has shape {list(residual.shape)}, expected input's {list(input.shape)}"
        )
    if residual.dtype != input.dtype:  # an fp32 stream beside a 16-bit branch, under autocast
        input, residual = promote(input, residual)
    x, shape = as_rows(input, normalized_shape)
    weight = as_row("weight", weight, x, shape)
    if x is not input:
        residual = residual.reshape(x.shape)
    y, total, _ = raw.add_rms_norm_forward(x, weight, residual, eps, weight_offset, rounding)
    return (y, total) if x is input else (y.view(input.shape), total.view(input.shape))


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.layer_norm`, and in the same pass `modulate(y, scale, shift)`: AdaLN."""
    x, shape = as_rows(input, normalized_shape)
    weight, bias = as_row("weight", weight, x, shape), as_row("bias", bias, x, shape)
    if scale is not None or shift is not None:
        scale, shift = as_modulations(x, shape, scale=scale, shift=shift)
    y = raw.layer_norm_forward(x, weight, bias, scale, shift, eps)[0]
    return y if x is input else y.view(input.shape)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.group_norm`. A channels-last input gives a channels-last result."""
    weight, bias = as_parameter(weight, input), as_parameter(bias, input)
    return raw.group_norm_forward(input, weight, bias, num_groups, eps)[0]


def modulate(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    """`x * (1 + scale) + shift`, in x's dtype. With no `scale` it is a broadcast add.

    A modulation's sizes, but for the last, line up with x's first ones, and any may be 1. Beside
    [batch, tokens, width] it is [batch, 1, width], [1, tokens, width], [width], x's own shape or,
    unless batch equals tokens, [batch, width]. The chunks of one projection are not copied.
    """
    return raw.modulate_forward(x, *as_modulations(x, x.shape[-1:], scale=scale, shift=shift))


def gated_residual(residual: Tensor, gate: Tensor, value: Tensor) -> Tensor:
    """`residual + gate * value`. The gate is shaped as in `modulate`, the other two alike."""
    if residual.shape != value.shape:
        raise InvalidArgumentError(
            f"residual has shape {list(residual.shape)}, expected value's {list(value.shape)}"
        )
    residual, value = promote(residual, value)
    (gate,) = as_modulations(value, value.shape[-1:], gate=gate)
    return raw.gated_residual_forward(residual, gate, value)


def flash_norm_fold(norm_weight: Tensor, weight: Tensor, *, weight_offset: float = 0.0) -> Tensor:
    """`weight * (weight_offset + norm_weight)`: a norm's gain, in the [out, in] weight after it."""
    return raw.flash_norm_fold_forward(weight, as_parameter(norm_weight, weight), weight_offset)


def flash_norm_linear(
    x: Tensor,
    norm_weight: Tensor | None,
    weight: Tensor,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
) -> Tensor:
    """`linear(rms_norm(x, x.shape[-1], norm_weight, eps), weight, bias)`, scaling after the GEMM.

    A `norm_weight` is folded into `weight` at each call. While the two stay the same, fold them
    once with `flash_norm_fold` and pass None. `eps` defaults to 2^-23.
    """
    if norm_weight is not None:
        weight = flash_norm_fold(norm_weight, weight, weight_offset=weight_offset)
    x = autocast(x)
    return raw.flash_norm_linear_forward(x, autocast(weight), as_parameter(bias, x), eps)[0]
