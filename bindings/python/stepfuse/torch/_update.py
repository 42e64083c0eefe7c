"""The pieces of an optimizer step, none of which reads a value on the host."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfuse.torch._arguments import join_scalar, split_scalar
from stepfuse.torch._autograd import backward_of
from stepfuse.torch._custom_op import custom_op, fields
from stepfuse.torch._launch import empty_as, empty_floats, launch


@custom_op(returns="out")
def sum_squares_forward(x: Tensor) -> Tensor:
    out = empty_floats(x, ())
    launch("sum_squares", {"out": out}, x=x)
    return out


@backward_of(sum_squares_forward, gradients="x")
def sum_squares_backward(dout: Tensor, x: Tensor) -> Tensor:
    dx = empty_as(x)
    launch("scale_add", {"out": dx}, x=x, alpha=2 * dout)
    return dx


@custom_op(returns="norm factor skip")
def clip_factor_forward(
    sums: Tensor, max_norm: float | None, grad_scale: float, grad_scale_tensor: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    norm, factor = empty_floats(sums, ()), empty_floats(sums, ())
    skip = sums.new_empty((), dtype=torch.int32)
    launch(
        "clip_factor",
        {"norm": norm, "factor": factor, "skip": skip},
        sum_squares=sums,
        max_norm=max_norm,
        grad_scale=join_scalar(grad_scale, grad_scale_tensor),
    )
    return norm, factor, skip


class _AdamWOptions(NamedTuple):
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    seed: int
    first_index: int
    follow_param: bool
    lr: float
    lr_tensor: Tensor | None
    step: float
    step_tensor: Tensor | None
    grad_factor: float
    grad_factor_tensor: Tensor | None
    skip: Tensor | None


@custom_op(mutates="param master exp_avg exp_avg_sq", options=_AdamWOptions)
def adamw_in_place(
    param: Tensor,
    master: Tensor | None,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    grad: Tensor,
    *options: Any,
) -> None:
    inputs = fields(_AdamWOptions, options)
    for name in ("lr", "step", "grad_factor"):
        inputs[name] = join_scalar(inputs[name], inputs.pop(f"{name}_tensor"))
    state = {"param": param, "master": master, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    views = {name: t for name, t in state.items() if t is not None}
    if not param.is_contiguous():  # channels last, say: walk them all in the order of its memory
        order = param.dim_order()
        views = {name: t.permute(order) for name, t in views.items()}
        grad = grad.permute(order)
    dense = {name: t.contiguous() for name, t in views.items()}
    launch("adamw", dense, grad=grad, **inputs)
    for name, view in views.items():
        if dense[name] is not view:
            view.copy_(dense[name])


def sum_squares(input: Tensor) -> Tensor:
    """The sum of the squares of all the elements, as an fp32 scalar."""
    return sum_squares_forward(input)


def clip_factor(
    sum_squares: Tensor, max_norm: float | None = None, *, grad_scale: float | Tensor = 1.0
) -> tuple[Tensor, Tensor, Tensor]:
    """`(norm, factor, skip)` for gradients with these sums of squares, once times `grad_scale`.

    `factor` both scales and clips them. `skip` is 1, and `factor` 0, if the norm is not finite.
    """
    return clip_factor_forward(sum_squares, max_norm, *split_scalar(grad_scale))


def adamw_(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: float | Tensor,
    *,
    lr: float | Tensor = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    master: Tensor | None = None,
    follow_param: bool = False,
    grad_factor: float | Tensor = 1.0,
    skip: Tensor | None = None,
    seed: int = 0,
    first_index: int = 0,
) -> None:
    """Update number `step` (from 1) of AdamW, in place and outside autograd, unless `skip` is set.

    bf16 moments, and a bf16 `param` with no fp32 `master`, are rounded stochastically, by a hash of
    `seed`, `step` and `first_index` plus the element's index. With `follow_param`, an element of
    `param` that is not its `master`'s, rounded, is where the update starts. Tensors that do not
    share one dense layout are updated through copies.
    """
    scalars = (*split_scalar(lr), *split_scalar(step), *split_scalar(grad_factor), skip)
    options = (*betas, eps, weight_decay, seed, first_index, follow_param, *scalars)
    with torch.no_grad():
        adamw_in_place(param, master, exp_avg, exp_avg_sq, grad, *options)
