"""The optimizer step, with nothing read on the host: optimizer.h."""

from __future__ import annotations

from stepfuse._call import Call
from stepfuse._types import Array, MaybeArray, Output, Scalar


def sum_squares(x: Array, *, out: Array | None = None, accumulate: bool = False) -> Array:
    """Returns `out = sum(x**2)`, one float32. `accumulate` adds to `out`."""
    call = Call("sum_squares", x=x)
    out = call.output("out", out, x, (), "float32")
    call.accumulate(accumulate, "out")
    call.run()
    return out


def clip_factor(
    sum_squares: Array,
    max_norm: float | None = None,
    *,
    grad_scale: Scalar = 1.0,
    step: Array | None = None,
    norm: Output = True,
    factor: Output = True,
    skip: Output = True,
) -> tuple[MaybeArray, MaybeArray, MaybeArray]:
    """Clips by the gradients' global norm. Returns `(norm, factor, skip)`, for `adamw`.

        norm = grad_scale * sqrt(sum(sum_squares))      skip = norm is not finite
        factor = grad_scale * min(1, max_norm / (norm + 1e-6)), or 0 with skip

    Args:
        sum_squares: float32, of any shape.
        max_norm: None or 0 does not clip.
        grad_scale: The inverse of a loss scale.
        step: One int32 or int64, raised by 1 unless `skip`.
        norm, factor: One float32 each.
        skip: One int32.
    """
    call = Call("clip_factor", sum_squares=sum_squares)
    call.scalars(grad_scale=grad_scale)
    call.write(step=step)
    results = (
        call.optional("norm", norm, sum_squares, (), "float32"),
        call.optional("factor", factor, sum_squares, (), "float32"),
        call.optional("skip", skip, sum_squares, (), "int32"),
    )
    call.run(max_norm=max_norm)
    return results


def adamw(
    param: Array,
    grad: Array,
    exp_avg: Array,
    exp_avg_sq: Array,
    *,
    step: Scalar,
    master: Array | None = None,
    follow_param: bool = False,
    lr: Scalar = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    grad_factor: Scalar = 1.0,
    skip: Scalar = False,
    seed: int = 0,
    first_index: int = 0,
) -> None:
    """One step of `torch.optim.AdamW`, in place. The arrays that it writes are C-contiguous.

    bfloat16 moments, and a bfloat16 `param` with no `master`, are rounded stochastically.

    Args:
        exp_avg, exp_avg_sq: The moments, both float32 or both bfloat16. They start as zeros.
        step: This update's number, from 1.
        master: A float32 weight to update, of which `param` gets a rounded copy. float16 needs it.
        follow_param: Where `param` is not that rounded copy, the update starts from `param`.
        grad_factor: Multiplies `grad`.
        skip: When it is not 0, nothing is written.
        seed, first_index: With `step`, key the rounding noise, as in `fill`.
    """
    call = Call("adamw", grad=grad)
    call.write(param=param, master=master, exp_avg=exp_avg, exp_avg_sq=exp_avg_sq)
    call.scalars(lr=lr, step=step, grad_factor=grad_factor, skip=skip)
    call.run(
        beta1=beta1,
        beta2=beta2,
        eps=eps,
        weight_decay=weight_decay,
        seed=seed,
        first_index=first_index,
        follow_param=follow_param,
    )
