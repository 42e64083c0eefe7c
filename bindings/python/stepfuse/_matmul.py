"""Matrix products: matmul.h."""

from __future__ import annotations

from stepfuse._call import Call, common_shape, shape_of
from stepfuse._types import Array, DType


def matmul(
    a: Array,
    b: Array,
    addend: Array | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1.0,
    beta: float = 1.0,
    dtype: DType | None = None,
    out: Array | None = None,
) -> Array:
    """Returns `out = alpha * a @ b + beta * addend`, summed in full float32.

    The backward pass is `da = matmul(dout, b, transpose_b=True)` and
    `db = matmul(a, dout, transpose_a=True)`, each summed over any axes that were broadcast.

    Args:
        a: [..., m, k], or with `transpose_a`, [..., k, m].
        b: [..., k, n], or with `transpose_b`, [..., n, k]. The leading axes broadcast.
        addend: Of out's dtype, and broadcast to its shape.
        dtype: Of a new `out`: a's, which is the default, or float32.
        out: May be `addend`, to accumulate.
    """
    call = Call("matmul", a=a, b=b, addend=addend)
    shape = None
    if min(len(shape_of(a)), len(shape_of(b))) >= 2:
        batch = common_shape(a.shape[:-2], b.shape[:-2])
        shape = (*batch, a.shape[-1 if transpose_a else -2], b.shape[-2 if transpose_b else -1])
        call.broadcast("a", batch + a.shape[-2:])
        call.broadcast("b", batch + b.shape[-2:])
        call.broadcast("addend", shape)
    out = call.output("out", out, a, shape, dtype)
    call.run(transpose_a=transpose_a, transpose_b=transpose_b, alpha=alpha, beta=beta)
    return out
