"""FP8 matrix products: fp8.h."""

from __future__ import annotations

from stepfuse._call import Call, shape_of
from stepfuse._types import Array, DType, MaybeArray, Output


def abs_max(x: Array, *, amax: Array | None = None) -> Array:
    """Returns the largest magnitude in `x`, as one float32."""
    call = Call("abs_max", x=x)
    amax = call.output("amax", amax, x, (), "float32")
    call.run()
    return amax


def _results(
    call: Call,
    like: Array,
    shape: tuple[int, ...],
    dtype: DType,
    q: Output,
    q_transposed: Output,
    scale: Array | None,
) -> tuple[MaybeArray, MaybeArray, Array]:
    return (
        call.optional("q", q, like, shape, dtype),
        call.optional("q_transposed", q_transposed, like, shape[::-1], dtype),
        call.output("scale", scale, like, (), "float32"),
    )


def fp8_quantize(
    x: Array,
    dtype: DType,
    *,
    amax: Array | None = None,
    guess: Array | None = None,
    q: Output = True,
    q_transposed: Output = False,
    scale: Array | None = None,
) -> tuple[MaybeArray, MaybeArray, Array]:
    """Returns `(q, q_transposed, scale)`, where `q * scale` is near `x`.

    Args:
        x: [rows, width].
        dtype: Of new results: ml_dtypes' `float8_e4m3fn` or `float8_e5m2`.
        amax: The largest magnitude in `x`, if it is known. Larger ones may saturate.
        guess: Without `amax`, an earlier scale. If it is still right, a GPU reads `x` only once.
        scale: May be `guess`.
    """
    call = Call("fp8_quantize", x=x, amax=amax, guess=guess)
    results = _results(call, x, tuple(shape_of(x)), dtype, q, q_transposed, scale)
    call.run()
    return results


def fp8_swiglu_forward(
    gate_up: Array,
    dtype: DType,
    *,
    guess: Array | None = None,
    q: Output = True,
    q_transposed: Output = False,
    scale: Array | None = None,
) -> tuple[MaybeArray, MaybeArray, Array]:
    """`fp8_quantize` of `y = silu(gate) * up`, where `gate_up` is [rows, 2 * width]."""
    call = Call("fp8_swiglu_forward", gate_up=gate_up, guess=guess)
    shape = (*shape_of(gate_up)[:-1], *(size // 2 for size in shape_of(gate_up)[-1:]))
    results = _results(call, gate_up, shape, dtype, q, q_transposed, scale)
    call.run()
    return results


def fp8_swiglu_backward(
    dy: Array,
    gate_up: Array,
    dtype: DType,
    *,
    guess: Array | None = None,
    y_scale: Array | None = None,
    q: Output = True,
    q_transposed: Output = False,
    scale: Array | None = None,
    y_transposed: Array | None = None,
) -> tuple[MaybeArray, MaybeArray, Array]:
    """`fp8_quantize` of the gradient of `gate_up`.

    Args:
        y_scale: The forward pass's scale, for `y_transposed`.
        y_transposed: [width, rows] in FP8, to be filled with the forward pass's result.
    """
    call = Call("fp8_swiglu_backward", dy=dy, gate_up=gate_up, guess=guess, y_scale=y_scale)
    results = _results(call, gate_up, tuple(shape_of(gate_up)), dtype, q, q_transposed, scale)
    call.write(y_transposed=y_transposed)
    call.run()
    return results


def scaled_matmul(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    addend: Array | None = None,
    *,
    fast_sums: bool = False,
    dtype: DType = "float32",
    out: Array | None = None,
) -> Array:
    """Returns `out = a_scale * b_scale * a @ b.T + addend`.

    Args:
        a, b: [m, k] and [n, k] in FP8, with n and k multiples of 16.
        fast_sums: Lets a GPU keep fewer bits all through each sum.
        dtype: Of a new `out`.
        out: May be `addend`, to accumulate.
    """
    call = Call("scaled_matmul", a=a, b=b, a_scale=a_scale, b_scale=b_scale, addend=addend)
    out = call.output("out", out, a, (*shape_of(a)[:1], *shape_of(b)[:1]), dtype)
    call.run(fast_sums=fast_sums)
    return out
