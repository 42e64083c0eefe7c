"""The glue of diffusion transformers: modulation and the gated residual."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepfuse.errors import InvalidArgumentError
from stepfuse.torch._arguments import promote
from stepfuse.torch._autograd import Derivative, Gradients, backward_of
from stepfuse.torch._custom_op import custom_op
from stepfuse.torch._launch import empty_as, empty_shaped, launch
from stepfuse.torch._norm_arguments import as_modulations


class _PassingOn(Derivative):
    """An operator may not return its input, so a first gradient of None stands for dy itself."""

    def compute(self, ctx: Any, saved: Sequence[Tensor | None], upstream: Gradients) -> Gradients:
        first, *rest = super().compute(ctx, saved, upstream)
        return upstream[0] if first is None else first, *rest


@custom_op(returns="y")
def modulate_forward(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    y = empty_as(x)
    launch("modulate_forward", {"y": y}, max_workspace_bytes=0, x=x, scale=scale, shift=shift)
    return y


@backward_of(
    modulate_forward, gradients="x scale shift", only_for={"x": "scale"}, derivative=_PassingOn
)
def modulate_backward(
    dy: Tensor,
    x: Tensor | None,
    scale: Tensor | None,
    shift_shape: Sequence[int] | None,
    shift_dtype: torch.dtype | None,
    wanted: Sequence[bool],
) -> Gradients:
    outputs = {
        "dx": empty_as(dy, wanted[0] and scale is not None),
        "dscale": empty_as(scale, wanted[1]),
        "dshift": empty_shaped(dy, shift_shape, shift_dtype, wanted[2]),
    }
    launch("modulate_backward", outputs, dy=dy, x=x, scale=scale)
    return tuple(outputs.values())


@custom_op(returns="y")
def gated_residual_forward(residual: Tensor, gate: Tensor, value: Tensor) -> Tensor:
    y = empty_as(value)
    launch(
        "gated_residual_forward",
        {"y": y},
        max_workspace_bytes=0,
        residual=residual,
        gate=gate,
        value=value,
    )
    return y


@backward_of(
    gated_residual_forward,
    gradients="residual gate value",
    only_for={"value": "gate"},
    derivative=_PassingOn,
)
def gated_residual_backward(
    dy: Tensor, gate: Tensor, value: Tensor | None, wanted: Sequence[bool]
) -> Gradients:
    dgate, dvalue = empty_as(gate, wanted[1]), empty_as(dy, wanted[2])
    outputs = {"dgate": dgate, "dvalue": dvalue}
    launch("gated_residual_backward", outputs, dy=dy, gate=gate, value=value)
    return None, dgate, dvalue


def modulate(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    """`x * (1 + scale) + shift`, in x's dtype. With no `scale` it is a broadcast add.

    A modulation's sizes, but for the last, line up with x's first ones, and any may be 1. Beside
    [batch, tokens, width] it is [batch, 1, width], [1, tokens, width], [width], x's own shape or,
    unless batch equals tokens, [batch, width]. The chunks of one projection are not copied.
    """
    return modulate_forward(x, *as_modulations(x, x.shape[-1:], scale=scale, shift=shift))


def gated_residual(residual: Tensor, gate: Tensor, value: Tensor) -> Tensor:
    """`residual + gate * value`. The gate is shaped as in `modulate`, the other two alike."""
    if residual.shape != value.shape:
        raise InvalidArgumentError(
            f"residual has shape {list(residual.shape)}, expected value's {list(value.shape)}"
        )
    residual, value = promote(residual, value)
    (gate,) = as_modulations(value, value.shape[-1:], gate=gate)
    return gated_residual_forward(residual, gate, value)
