"""GeGLU, on separate or packed inputs."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from stepfuse.torch._arguments import promote
from stepfuse.torch._autograd import Gradients, backward_of
from stepfuse.torch._custom_op import custom_op
from stepfuse.torch._launch import empty_as, launch
from stepfuse.torch._swiglu import empty_half

Approximation = Literal["none", "tanh"]


@custom_op(returns="y")
def geglu_forward(gate: Tensor, up: Tensor, approximate: str) -> Tensor:
    y = empty_as(gate)
    launch("geglu_forward", {"y": y}, gate=gate, up=up, approximate=approximate)
    return y


@backward_of(geglu_forward, gradients="gate up")
def geglu_backward(
    dy: Tensor, gate: Tensor, up: Tensor, approximate: str, wanted: Sequence[bool]
) -> Gradients:
    dgate, dup = empty_as(gate, wanted[0]), empty_as(up, wanted[1])
    outputs = {"dgate": dgate, "dup": dup}
    launch("geglu_backward", outputs, dy=dy, gate=gate, up=up, approximate=approximate)
    return dgate, dup


@custom_op(returns="y")
def packed_geglu_forward(gate_up: Tensor, approximate: str) -> Tensor:
    y = empty_half(gate_up)
    launch("geglu_forward", {"y": y}, gate_up=gate_up, approximate=approximate)
    return y


@backward_of(packed_geglu_forward, gradients="gate_up")
def packed_geglu_backward(dy: Tensor, gate_up: Tensor, approximate: str) -> Tensor:
    dgate_up = empty_as(gate_up)
    launch(
        "geglu_backward", {"dgate_up": dgate_up}, dy=dy, gate_up=gate_up, approximate=approximate
    )
    return dgate_up


def geglu(gate: Tensor, up: Tensor, *, approximate: Approximation = "none") -> Tensor:
    """`gelu(gate, approximate=approximate) * up`, for two tensors of one shape."""
    return geglu_forward(*promote(gate, up), approximate)


def packed_geglu(gate_up: Tensor, *, approximate: Approximation = "none") -> Tensor:
    """`geglu(*gate_up.chunk(2, dim=-1))`, with the gradient written packed as well."""
    return packed_geglu_forward(gate_up, approximate)
