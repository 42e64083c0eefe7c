"""Element-by-element operators: elementwise.h."""

from __future__ import annotations

from typing import Literal

from stepfuse._call import Call, common_shape, shape_of
from stepfuse._types import Array, DType, Scalar


def copy(x: Array, *, dtype: DType | None = None, out: Array | None = None) -> Array:
    """Returns `out = x`: bit for bit at the same dtype, and rounded between two float dtypes.

    Args:
        dtype: Of a new `out`. By default it is x's.
        out: `x` is broadcast to it.
    """
    call = Call("copy", x=x)
    out = call.output("out", out, x, dtype=dtype)
    call.broadcast("x", shape_of(out))
    call.run()
    return out


def scale_add(
    x: Array,
    y: Array | None = None,
    *,
    alpha: Scalar = 1.0,
    beta: Scalar = 1.0,
    stochastic_rounding: bool = False,
    seed: int = 0,
    first_index: int = 0,
    dtype: DType | None = None,
    out: Array | None = None,
) -> Array:
    """Returns `out = alpha * x + beta * y`. They broadcast, and each has its own float dtype.

    Args:
        stochastic_rounding: Rounds to a bfloat16 `out` without bias, so that small terms add up.
        seed, first_index: Key the rounding noise, as in `fill`.
        dtype: Of a new `out`. By default it is x's.
        out: May be `x` or `y`.
    """
    call = Call("scale_add", x=x, y=y)
    call.scalars(alpha=alpha, beta=beta)
    out = call.output("out", out, x, common_shape(shape_of(x), shape_of(y)), dtype)
    for field in "x", "y":
        call.broadcast(field, shape_of(out))
    call.run(stochastic_rounding=stochastic_rounding, seed=seed, first_index=first_index)
    return out


def fill(
    out: Array,
    distribution: Literal["constant", "uniform", "normal"] = "constant",
    *,
    shift: float = 0.0,
    scale: float = 1.0,
    seed: int = 0,
    first_index: int = 0,
) -> Array:
    """Sets `out = shift + scale * draw`, and returns it.

    Args:
        distribution: The draw is 0, uniform in [0, 1), or standard normal.
        seed, first_index: Element i's draw depends on `seed` and `first_index + i` alone.
    """
    call = Call("fill")
    call.write(out=out)
    call.run(
        distribution=distribution, shift=shift, scale=scale, seed=seed, first_index=first_index
    )
    return out
