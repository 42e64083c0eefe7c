"""LayerNorm, plain or adaptive: norm.h."""

from __future__ import annotations

from stepfuse._call import Call, shape_of
from stepfuse._types import Array, MaybeArray, Output


def layer_norm_forward(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    scale: Array | None = None,
    shift: Array | None = None,
    eps: float = 1e-5,
    out: Array | None = None,
    mean: Output = True,
    rstd: Output = True,
) -> tuple[Array, MaybeArray, MaybeArray]:
    """LayerNorm over the last axis. Returns `(y, mean, rstd)`.

        rstd = 1 / sqrt(var(x) + eps)      y = (x - mean) * rstd * weight + bias

    Args:
        x: [..., width].
        weight, bias: [width].
        scale, shift: Apply `modulate_forward` to the result, in the same pass (AdaLN).
        out: May be `x`.
        mean, rstd: [...] float32, for the backward pass.
    """
    call = Call("layer_norm_forward", x=x, weight=weight, bias=bias, scale=scale, shift=shift)
    call.modulations("x", "scale", "shift")
    results = (
        call.output("y", out, x),
        call.optional("mean", mean, x, shape_of(x)[:-1], "float32"),
        call.optional("rstd", rstd, x, shape_of(x)[:-1], "float32"),
    )
    call.run(eps=eps)
    return results


def layer_norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    mean: Array,
    rstd: Array,
    scale: Array | None = None,
    shift: Array | None = None,
    dx: Output = True,
    dweight: Output = True,
    dbias: Output = True,
    dscale: Output = True,
    dshift: Output = True,
    accumulate: bool = False,
) -> tuple[MaybeArray, MaybeArray, MaybeArray, MaybeArray, MaybeArray]:
    """Returns `(dx, dweight, dbias, dscale, dshift)`.

    Args:
        shift: Gives a new `dshift` its shape and dtype, and is not read.
        dx: May be `dy`.
        accumulate: Adds to `dweight` and `dbias`.
    """
    call = Call(
        "layer_norm_backward",
        dy=dy,
        x=x,
        weight=weight,
        bias=bias,
        scale=scale,
        mean=mean,
        rstd=rstd,
    )
    gradients = (
        call.optional("dx", dx, x),
        call.optional("dweight", dweight, weight),
        call.optional("dbias", dbias, bias),
        call.optional("dscale", dscale, scale),
        call.optional("dshift", dshift, call.model("shift", shift)),
    )
    call.modulations("x", "scale", "dscale", "dshift")
    call.accumulate(accumulate, "dweight", "dbias")
    call.run()
    return gradients
