"""The pieces of an optimizer step, none of which reads a value on the host."""

from typing import Any

import torch
from torch import Tensor

from stepfuse.torch._operators import raw
from stepfuse.torch._runtime.arguments import join_scalar, split_scalar
from stepfuse.torch._runtime.autograd import backward_of
from stepfuse.torch._runtime.custom_op import custom_op, fields
from stepfuse.torch._runtime.launch import launch
from stepfuse.torch._runtime.outputs import empty_as


@backward_of(raw.sum_squares_forward, gradients="x")
def sum_squares_backward(dout: Tensor, x: Tensor) -> Tensor:
    dx = empty_as(x)
    launch("scale_add", {"out": dx}, x=x, alpha=2 * dout)
    return dx


@custom_op(
    mutates="param master exp_avg exp_avg_sq exp_avg_scale exp_avg_sq_scale",
    options=raw.AdamwOptions,
)
def adamw_in_place(
    param: Tensor,
    master: Tensor | None,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    exp_avg_scale: Tensor | None,
    exp_avg_sq_scale: Tensor | None,
    grad: Tensor,
    *options: Any,
) -> None:
    inputs = fields(raw.AdamwOptions, options)
    for name in ("lr", "step", "grad_factor", "skip"):
        inputs[name] = join_scalar(inputs[name], inputs.pop(f"{name}_tensor"))
    state = {"param": param, "master": master, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    scales = {"exp_avg_scale": exp_avg_scale, "exp_avg_sq_scale": exp_avg_sq_scale}
    views = {name: t for name, t in (state | scales).items() if t is not None}
    # For channels last, say, walk them all in the order of its memory. But blocks are row-major.
    if not param.is_contiguous() and views.keys().isdisjoint(scales):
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
    return raw.sum_squares_forward(input)


def clip_factor(
    sum_squares: Tensor, max_norm: float | None = None, *, grad_scale: float | Tensor = 1.0
) -> tuple[Tensor, Tensor, Tensor]:
    """`(norm, factor, skip)` for gradients with these sums of squares, once times `grad_scale`.

    `factor` both scales and clips them. `skip` is 1, and `factor` 0, if the norm is not finite.
    """
    return raw.clip_factor_forward(sum_squares, *split_scalar(grad_scale), max_norm)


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
    exp_avg_scale: Tensor | None = None,
    exp_avg_sq_scale: Tensor | None = None,
) -> None:
    """Update number `step` (from 1) of AdamW, in place and outside autograd, unless `skip` is set.

    bf16 moments, and a bf16 `param` with no fp32 `master`, are rounded stochastically, by a hash of
    `seed`, `step` and `first_index` plus the element's index. With `follow_param`, an element of
    `param` that is not its `master`'s, rounded, is where the update starts. Tensors that do not
    share one dense layout are updated through copies.

    int8 moments need both scales: fp32, with an element for each 128 of `param`. All four start as
    zeros, and `first_index` must be a multiple of 128.
    """
    scalars = (*split_scalar(lr), *split_scalar(step), *split_scalar(grad_factor), 0.0, skip)
    options = (*scalars, *betas, eps, weight_decay, seed, first_index, follow_param)
    with torch.no_grad():
        adamw_in_place(
            param, master, exp_avg, exp_avg_sq, exp_avg_scale, exp_avg_sq_scale, grad, *options
        )
