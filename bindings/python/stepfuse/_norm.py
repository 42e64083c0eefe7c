"""Normalisation: norm.h."""

from __future__ import annotations

from stepfuse._call import Call, shape_of
from stepfuse._types import Array, MaybeArray, Output, Rounding

RMS_EPS = 2.0**-23


def rms_norm_forward(
    x: Array,
    weight: Array | None = None,
    *,
    scale: Array | None = None,
    shift: Array | None = None,
    eps: float = RMS_EPS,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    out: Array | None = None,
    rstd: Output = True,
    amax: Array | None = None,
) -> tuple[Array, MaybeArray]:
    """RMSNorm over the last axis. Returns `(y, rstd)`.

        rstd = 1 / sqrt(mean(x**2) + eps)      y = x * rstd * (weight_offset + weight)

    Args:
        x: [..., width].
        weight: [width].
        scale, shift: Apply `modulate_forward` to the result, in the same pass (AdaLN). The
            backward pass is then `modulated_rms_norm_backward`.
        weight_offset: Gemma has 1.
        rounding: "llama" also rounds `x * rstd` to x's dtype, as Llama and Qwen do.
        out: May be `x`.
        rstd: [...] float32, for the backward pass.
        amax: One float32, to be filled with the largest magnitude in `y`, for `fp8_quantize`.
    """
    call = Call("rms_norm_forward", x=x, weight=weight, scale=scale, shift=shift)
    call.modulations("x", "scale", "shift")
    call.write(amax=amax)
    results = call.output("y", out, x), call.optional("rstd", rstd, x, shape_of(x)[:-1], "float32")
    call.run(eps=eps, weight_offset=weight_offset, rounding=rounding)
    return results


def add_rms_norm_forward(
    x: Array,
    residual: Array,
    weight: Array | None = None,
    *,
    scale: Array | None = None,
    shift: Array | None = None,
    eps: float = RMS_EPS,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    out: Array | None = None,
    sum: Output = True,
    rstd: Output = True,
    amax: Array | None = None,
) -> tuple[Array, MaybeArray, MaybeArray]:
    """`rms_norm_forward` of `sum = x + residual`, in one pass. Returns `(y, sum, rstd)`.

    `sum` may be `x` or `residual`. The backward pass is `rms_norm_backward` with `sum` as its `x`,
    and its `dx` is the gradient of both `x` and `residual`.
    """
    call = Call("rms_norm_forward", x=x, residual=residual, weight=weight, scale=scale, shift=shift)
    call.modulations("x", "scale", "shift")
    call.write(amax=amax)
    results = (
        call.output("y", out, x),
        call.optional("sum", sum, x),
        call.optional("rstd", rstd, x, shape_of(x)[:-1], "float32"),
    )
    call.run(eps=eps, weight_offset=weight_offset, rounding=rounding)
    return results


def rms_norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None = None,
    *,
    rstd: Array,
    dsum: Array | None = None,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    dx: Output = True,
    dweight: Output = True,
    accumulate: bool = False,
) -> tuple[MaybeArray, MaybeArray]:
    """Returns `(dx, dweight)`.

    Args:
        dsum: The gradient that reaches `x` by other paths, which is added to `dx`.
        dx: May be `dy` or `dsum`.
        accumulate: Adds to `dweight`.
    """
    call = Call("rms_norm_backward", dy=dy, x=x, weight=weight, rstd=rstd, dsum=dsum)
    gradients = call.optional("dx", dx, x), call.optional("dweight", dweight, weight)
    call.accumulate(accumulate, "dweight")
    call.run(weight_offset=weight_offset, rounding=rounding)
    return gradients


def modulated_rms_norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None = None,
    *,
    rstd: Array,
    scale: Array | None = None,
    shift: Array | None = None,
    dsum: Array | None = None,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    dx: Output = True,
    dweight: Output = True,
    dscale: Output = True,
    dshift: Output = True,
    accumulate: bool = False,
) -> tuple[MaybeArray, MaybeArray, MaybeArray, MaybeArray]:
    """`rms_norm_backward` after a modulation. Returns `(dx, dweight, dscale, dshift)`.

    Args:
        shift: Gives a new `dshift` its shape and dtype, and is not read.
    """
    call = Call("rms_norm_backward", dy=dy, x=x, weight=weight, rstd=rstd, dsum=dsum, scale=scale)
    gradients = (
        call.optional("dx", dx, x),
        call.optional("dweight", dweight, weight),
        call.optional("dscale", dscale, scale),
        call.optional("dshift", dshift, call.model("shift", shift)),
    )
    call.modulations("x", "scale", "dscale", "dshift")
    call.accumulate(accumulate, "dweight")
    call.run(weight_offset=weight_offset, rounding=rounding)
    return gradients


def group_norm_forward(
    x: Array,
    groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    out: Array | None = None,
    mean: Output = True,
    rstd: Output = True,
) -> tuple[Array, MaybeArray, MaybeArray]:
    """Normalises each sample's equal runs of channels. Returns `(y, mean, rstd)`.

        rstd = 1 / sqrt(var(x) + eps)      y = (x - mean) * rstd * weight + bias

    Args:
        x: [batch, channels, ...], stored with channels first or last. `y` is stored alike.
        weight, bias: [channels].
        out: May be `x`.
        mean, rstd: [batch, groups] float32, for the backward pass.
    """
    call = Call("group_norm_forward", x=x, weight=weight, bias=bias)
    if out is None and _has_channels_last(call["x"]):
        out = _empty_channels_last(call, call["x"])
    per_group = (*shape_of(x)[:1], call.count("groups", groups, least=1))
    results = (
        call.output("y", out, x),
        call.optional("mean", mean, x, per_group, "float32"),
        call.optional("rstd", rstd, x, per_group, "float32"),
    )
    call.run(groups=groups, eps=eps)
    return results


def group_norm_backward(
    dy: Array,
    x: Array,
    groups: int,
    weight: Array | None = None,
    *,
    mean: Array,
    rstd: Array,
    dx: Output = True,
    dweight: Output = True,
    dbias: Output = True,
    accumulate: bool = False,
) -> tuple[MaybeArray, MaybeArray, MaybeArray]:
    """Returns `(dx, dweight, dbias)`.

    Args:
        dx: Stored as `x` is. May be `dy`.
        dbias: A new one has the dtype of `weight`, or else of `x`.
        accumulate: Adds to `dweight` and `dbias`.
    """
    call = Call("group_norm_backward", dy=dy, x=x, weight=weight, mean=mean, rstd=rstd)
    if _has_channels_last(call["x"]):
        if shape_of(dy) == x.shape and not _has_channels_last(call["dy"]):
            call.copy_to("dy", _empty_channels_last(call, call["dy"]))
        if dx is True:
            dx = _empty_channels_last(call, call["x"])
    gradients = (
        call.optional("dx", dx, x),
        call.optional("dweight", dweight, weight),
        call.optional("dbias", dbias, x if weight is None else weight, shape_of(x)[1:2]),
    )
    call.accumulate(accumulate, "dweight", "dbias")
    call.run(groups=groups)
    return gradients


def _has_channels_last(x: Array | None) -> bool:
    """Whether each sample is dense with its channels innermost, and in no other order."""
    if x is None or x.ndim < 3 or x.size == 0:
        return False
    sample = x[0]
    return (
        not sample.flags.c_contiguous
        and sample.transpose(*range(1, sample.ndim), 0).flags.c_contiguous
    )


def _empty_channels_last(call: Call, like: Array) -> Array:
    batch, channels, *positions = like.shape
    stored = call.empty((batch, *positions, channels), like.dtype)
    return stored.transpose(0, like.ndim - 1, *range(1, like.ndim - 1))
