"""Gated activations: activation.h."""

from __future__ import annotations

from typing import Literal

from stepfuse._call import Call, shape_of
from stepfuse._types import Array, MaybeArray, Output

Approximation = Literal["none", "tanh"]


def swiglu_forward(
    gate: Array,
    up: Array,
    *,
    gate_multiplier: float = 1.0,
    down_multiplier: float = 1.0,
    out: Array | None = None,
) -> Array:
    """Returns `y = silu(gate_multiplier * gate) * up * down_multiplier`.

    `gate` and `up` are both [..., width]. `out` may be either.
    """
    call = Call("swiglu_forward", gate=gate, up=up)
    y = call.output("y", out, gate)
    call.run(gate_multiplier=gate_multiplier, down_multiplier=down_multiplier)
    return y


def swiglu_backward(
    dy: Array,
    gate: Array,
    up: Array,
    *,
    gate_multiplier: float = 1.0,
    down_multiplier: float = 1.0,
    dgate: Output = True,
    dup: Output = True,
    y: Array | None = None,
) -> tuple[MaybeArray, MaybeArray]:
    """Returns `(dgate, dup)`. Each may be its own input, or `dy`.

    Args:
        y: Receives the forward result again, so that it need not be kept. May be `dy`.
    """
    call = Call("swiglu_backward", dy=dy, gate=gate, up=up)
    gradients = call.optional("dgate", dgate, gate), call.optional("dup", dup, up)
    call.write(y=y)
    call.run(gate_multiplier=gate_multiplier, down_multiplier=down_multiplier)
    return gradients


def packed_swiglu_forward(
    gate_up: Array,
    *,
    gate_multiplier: float = 1.0,
    down_multiplier: float = 1.0,
    out: Array | None = None,
) -> Array:
    """`swiglu_forward` of one [..., 2 * width] array that holds gate, then up."""
    call = Call("swiglu_forward", gate_up=gate_up)
    y = _half_as_wide(call, out, gate_up)
    call.run(gate_multiplier=gate_multiplier, down_multiplier=down_multiplier)
    return y


def packed_swiglu_backward(
    dy: Array,
    gate_up: Array,
    *,
    gate_multiplier: float = 1.0,
    down_multiplier: float = 1.0,
    dgate_up: Array | None = None,
    y: Array | None = None,
) -> Array:
    """Returns `dgate_up`, which may be `gate_up`. `y` is as in `swiglu_backward`."""
    call = Call("swiglu_backward", dy=dy, gate_up=gate_up)
    dgate_up = call.output("dgate_up", dgate_up, gate_up)
    call.write(y=y)
    call.run(gate_multiplier=gate_multiplier, down_multiplier=down_multiplier)
    return dgate_up


def geglu_forward(
    gate: Array, up: Array, *, approximate: Approximation = "none", out: Array | None = None
) -> Array:
    """Returns `y = gelu(gate) * up`. The arrays are as in `swiglu_forward`."""
    call = Call("geglu_forward", gate=gate, up=up)
    y = call.output("y", out, gate)
    call.run(approximate=approximate)
    return y


def geglu_backward(
    dy: Array,
    gate: Array,
    up: Array,
    *,
    approximate: Approximation = "none",
    dgate: Output = True,
    dup: Output = True,
    y: Array | None = None,
) -> tuple[MaybeArray, MaybeArray]:
    """Returns `(dgate, dup)`. The arrays are as in `swiglu_backward`."""
    call = Call("geglu_backward", dy=dy, gate=gate, up=up)
    gradients = call.optional("dgate", dgate, gate), call.optional("dup", dup, up)
    call.write(y=y)
    call.run(approximate=approximate)
    return gradients


def packed_geglu_forward(
    gate_up: Array, *, approximate: Approximation = "none", out: Array | None = None
) -> Array:
    """`geglu_forward` of one [..., 2 * width] array that holds gate, then up."""
    call = Call("geglu_forward", gate_up=gate_up)
    y = _half_as_wide(call, out, gate_up)
    call.run(approximate=approximate)
    return y


def packed_geglu_backward(
    dy: Array,
    gate_up: Array,
    *,
    approximate: Approximation = "none",
    dgate_up: Array | None = None,
    y: Array | None = None,
) -> Array:
    """Returns `dgate_up`, which may be `gate_up`. `y` is as in `swiglu_backward`."""
    call = Call("geglu_backward", dy=dy, gate_up=gate_up)
    dgate_up = call.output("dgate_up", dgate_up, gate_up)
    call.write(y=y)
    call.run(approximate=approximate)
    return dgate_up


def _half_as_wide(call: Call, out: Array | None, gate_up: Array) -> Array:
    *rows, packed_width = shape_of(gate_up) or (0,)
    return call.output("y", out, gate_up, (*rows, packed_width // 2))
