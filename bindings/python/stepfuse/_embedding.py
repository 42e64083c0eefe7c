"""Embedding lookup: embedding.h."""

from __future__ import annotations

from stepfuse._call import Call, shape_of
from stepfuse._types import Array, DType


def embedding_forward(
    ids: Array,
    weight: Array,
    *,
    invalid_count: Array | None = None,
    dtype: DType | None = None,
    out: Array | None = None,
) -> Array:
    """Returns `y = weight[ids]`.

    An id outside [0, vocab) is an error. On a GPU, or with `invalid_count`, it gives a row of NaN.

    Args:
        ids: [...] int32 or int64.
        weight: [vocab, width].
        invalid_count: One int32, to which the number of such ids is added.
        dtype: Of a new `y`. By default it is weight's; a float32 weight can give any float dtype.
    """
    call = Call("embedding_forward", ids=ids, weight=weight)
    y = call.output("y", out, weight, shape_of(ids) + shape_of(weight)[-1:], dtype)
    call.write(invalid_count=invalid_count)
    call.indices("ids", "weight", 0)
    call.run()
    return y


def embedding_backward(
    dy: Array,
    ids: Array,
    weight: Array | None = None,
    *,
    padding_index: int | None = None,
    dweight: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """Returns `dweight`, whose row v sums `dy` where `ids` is v.

    Args:
        weight: Is not read. It gives a new `dweight` its shape and dtype.
        padding_index: An id that adds nothing.
        accumulate: Adds to `dweight`, touching only the rows that `ids` names.
    """
    call = Call("embedding_backward", dy=dy, ids=ids)
    if dweight is None:
        call.check("weight", weight)
    dweight = call.output("dweight", dweight, weight)
    call.accumulate(accumulate, "dweight")
    call.run(padding_index=padding_index)
    return dweight
