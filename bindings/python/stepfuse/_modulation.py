"""The glue of diffusion transformers: modulation.h.

A modulation of x [..., width] has x's first few sizes, then width: beside [batch, tokens, width] it
is [batch, 1, width], [width], [batch, tokens, width] or, unless batch equals tokens,
[batch, width]. Those of one call have one shape.
"""

from __future__ import annotations

from stepfuse._call import Call
from stepfuse._types import Array, MaybeArray, Output


def modulate_forward(
    x: Array, scale: Array | None = None, shift: Array | None = None, *, out: Array | None = None
) -> Array:
    """Returns `y = x * (1 + scale) + shift`. With `shift` alone it is a broadcast add.

    Args:
        x: [..., width].
        scale, shift: x's first few sizes, then width: a row for each sample, as [batch, 1, width].
        out: May be `x`.
    """
    call = Call("modulate_forward", x=x, scale=scale, shift=shift)
    y = call.output("y", out, x)
    call.modulations("x", "scale", "shift")
    call.run()
    return y


def modulate_backward(
    dy: Array,
    x: Array | None,
    scale: Array | None = None,
    shift: Array | None = None,
    *,
    dx: Output = True,
    dscale: Output = True,
    dshift: Output = True,
) -> tuple[MaybeArray, MaybeArray, MaybeArray]:
    """Returns `(dx, dscale, dshift)`.

    Args:
        x: Needed only for `dscale`.
        shift: Gives a new `dshift` its shape and dtype, and is not read.
        dx: May be `dy`.
    """
    call = Call("modulate_backward", dy=dy, x=x, scale=scale)
    gradients = (
        call.optional("dx", dx, dy),
        call.optional("dscale", dscale, scale),
        call.optional("dshift", dshift, call.model("shift", shift)),
    )
    call.modulations("dy", "scale", "dscale", "dshift")
    call.run()
    return gradients


def gated_residual_forward(
    residual: Array, gate: Array, value: Array, *, out: Array | None = None
) -> Array:
    """Returns `y = residual + gate * value`.

    Args:
        residual, value: [..., width].
        gate: Shaped as the `scale` of `modulate_forward`.
        out: May be `residual` or `value`.
    """
    call = Call("gated_residual_forward", residual=residual, gate=gate, value=value)
    y = call.output("y", out, value)
    call.modulations("value", "gate")
    call.run()
    return y


def gated_residual_backward(
    dy: Array, gate: Array, value: Array | None, *, dgate: Output = True, dvalue: Output = True
) -> tuple[MaybeArray, MaybeArray]:
    """Returns `(dgate, dvalue)`. The residual's gradient is `dy` itself.

    Args:
        value: Needed only for `dgate`.
        dvalue: May be `dy`.
    """
    call = Call("gated_residual_backward", dy=dy, gate=gate, value=value)
    gradients = call.optional("dgate", dgate, gate), call.optional("dvalue", dvalue, dy)
    call.modulations("dy", "gate", "dgate")
    call.run()
    return gradients
