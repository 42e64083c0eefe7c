"""SwiGLU, on separate or packed inputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from stepfuse.errors import InvalidArgumentError
from stepfuse.torch._arguments import promote
from stepfuse.torch._autograd import Gradients, backward_of
from stepfuse.torch._custom_op import custom_op, fields
from stepfuse.torch._launch import empty_as, launch


class _Multipliers(NamedTuple):
    gate_multiplier: float
    down_multiplier: float


def empty_half(gate_up: Tensor) -> Tensor:
    if gate_up.dim() == 0:
        raise InvalidArgumentError("gate_up has no dimensions, expected [..., 2 * width]")
    return gate_up.new_empty((*gate_up.shape[:-1], gate_up.shape[-1] // 2))


@custom_op(returns="y", options=_Multipliers)
def swiglu_forward(gate: Tensor, up: Tensor, *options: Any) -> Tensor:
    y = empty_as(gate)
    launch("swiglu_forward", {"y": y}, gate=gate, up=up, **fields(_Multipliers, options))
    return y


@backward_of(swiglu_forward, gradients="gate up")
def swiglu_backward(
    dy: Tensor, gate: Tensor, up: Tensor, wanted: Sequence[bool], *options: Any
) -> Gradients:
    dgate, dup = empty_as(gate, wanted[0]), empty_as(up, wanted[1])
    outputs = {"dgate": dgate, "dup": dup}
    launch("swiglu_backward", outputs, dy=dy, gate=gate, up=up, **fields(_Multipliers, options))
    return dgate, dup


@custom_op(returns="y", options=_Multipliers)
def packed_swiglu_forward(gate_up: Tensor, *options: Any) -> Tensor:
    y = empty_half(gate_up)
    launch("swiglu_forward", {"y": y}, gate_up=gate_up, **fields(_Multipliers, options))
    return y


@backward_of(packed_swiglu_forward, gradients="gate_up")
def packed_swiglu_backward(dy: Tensor, gate_up: Tensor, *options: Any) -> Tensor:
    dgate_up = empty_as(gate_up)
    outputs = {"dgate_up": dgate_up}
    launch("swiglu_backward", outputs, dy=dy, gate_up=gate_up, **fields(_Multipliers, options))
    return dgate_up


def swiglu(
    gate: Tensor, up: Tensor, *, gate_multiplier: float = 1.0, down_multiplier: float = 1.0
) -> Tensor:
    """`silu(gate_multiplier * gate) * up * down_multiplier`, for two tensors of one shape."""
    return swiglu_forward(*promote(gate, up), gate_multiplier, down_multiplier)


def packed_swiglu(
    gate_up: Tensor, *, gate_multiplier: float = 1.0, down_multiplier: float = 1.0
) -> Tensor:
    """`swiglu(*gate_up.chunk(2, dim=-1))`, with the gradient written packed as well."""
    return packed_swiglu_forward(gate_up, gate_multiplier, down_multiplier)
