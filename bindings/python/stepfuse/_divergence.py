"""Divergences between distributions: divergence.h."""

from __future__ import annotations

from typing import Literal

from stepfuse._call import Call
from stepfuse._types import Array, MaybeArray, Output, Reduction, Scalar


def kl_div_forward(
    x: Array,
    target: Array,
    *,
    row_mask: Array | None = None,
    log_target: bool = False,
    reduction: Reduction | Literal["batchmean"] = "mean",
    out: Array | None = None,
) -> Array:
    """KL divergence: `target * (log(target) - x)`, and 0 where `target` is 0.

    Returns the loss as a 0-d float32 array, or with reduction "none", like `x`.

    Args:
        x: [..., width] log-probabilities.
        target: Probabilities, like `x`, or with `log_target`, their logarithms.
        row_mask: [...] bool or integer. A row with 0 is not read or counted.
        reduction: "mean" divides the sum by the number of elements, "batchmean" by `len(x)`.
        out: With "none", may be `x` or `target`.
    """
    call = Call("kl_div_forward", x=x, target=target, row_mask=row_mask)
    if reduction == "none":
        loss = call.output("loss", out, x)
    else:
        loss = call.output("loss", out, x, (), "float32")
    call.run(log_target=log_target, reduction=reduction)
    return loss


def kl_div_backward(
    x: Array | None,
    target: Array,
    *,
    row_mask: Array | None = None,
    log_target: bool = False,
    reduction: Reduction | Literal["batchmean"] = "mean",
    dloss: Scalar = 1.0,
    delement_loss: Array | None = None,
    dx: Output = True,
    dtarget: Output = False,
) -> tuple[MaybeArray, MaybeArray]:
    """Returns `(dx, dtarget)`, the gradients of `dloss * loss`.

    Args:
        x: Needed only for `dtarget`.
        delement_loss: With reduction "none", each element's upstream gradient.
        dx, dtarget: Each may be its own input, or `delement_loss`.
    """
    call = Call(
        "kl_div_backward", x=x, target=target, row_mask=row_mask, delement_loss=delement_loss
    )
    call.scalars(dloss=dloss)
    gradients = call.optional("dx", dx, target), call.optional("dtarget", dtarget, target)
    call.run(log_target=log_target, reduction=reduction)
    return gradients
