"""Cross-entropy of logits."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from stepfuse.torch._arguments import refuse
from stepfuse.torch._autograd import backward_of
from stepfuse.torch._custom_op import custom_op
from stepfuse.torch._launch import empty_as, launch
from stepfuse.torch._token_loss import (
    LOSS_RESULTS,
    LossOptions,
    Reduction,
    deliver,
    loss_fields,
    loss_options,
    loss_outputs,
    refuse_invalid_targets,
    upstream_field,
    wanted_reports,
)


@custom_op(returns=LOSS_RESULTS, options=LossOptions)
def cross_entropy_forward(
    logits: Tensor, reports: Sequence[bool], *options: Any
) -> tuple[Tensor | None, ...]:
    inputs = loss_fields(options)
    outputs = loss_outputs(logits, inputs["reduction"], reports)
    launch("cross_entropy_forward", outputs, logits=logits, **inputs)
    refuse_invalid_targets("cross_entropy_forward", inputs, logits.shape[-1], reports)
    return tuple(outputs.values())


@backward_of(cross_entropy_forward, gradients="logits")
def cross_entropy_backward(dloss: Tensor, logits: Tensor, lse: Tensor, *options: Any) -> Tensor:
    inputs = loss_fields(options)
    inputs |= upstream_field(dloss, inputs["reduction"])
    dlogits = empty_as(logits)
    launch("cross_entropy_backward", {"dlogits": dlogits}, logits=logits, lse=lse, **inputs)
    return dlogits


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    *,
    z_loss_scale: float = 0.0,
    softcap: float | None = None,
    token_weight: Tensor | None = None,
    denominator: float | Tensor | None = None,
    z_loss_out: Tensor | None = None,
    prediction_out: Tensor | None = None,
    invalid_count: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.cross_entropy` for class indices, in fp32. Classes are dimension 1.

    A mean over no kept tokens is 0. A target out of range is an `IndexError`. On a GPU, which is
    not waited for, or with `invalid_count`, it makes the loss NaN.

    Args:
        z_loss_scale: adds this times the square of each token's log-sum-exp.
        softcap: takes the logits as `softcap * tanh(input / softcap)`.
        token_weight: multiplies each token's loss, and is not counted in the mean's divisor.
        denominator: replaces the mean's divisor. A tensor is read on the device.
        z_loss_out: receives the part of a reduced loss that `z_loss_scale` added.
        prediction_out: receives each token's likeliest class, or -1 if it is ignored.
        invalid_count: has the number of targets out of range added to it.
    """
    if size_average is not None or reduce is not None:
        refuse("cross_entropy", size_average=size_average is not None, reduce=reduce is not None)
    options = loss_options(
        input,
        target,
        weight,
        token_weight,
        ignore_index,
        reduction,
        label_smoothing,
        z_loss_scale,
        softcap,
        denominator,
    )
    logits = input.movedim(1, -1) if input.dim() > 2 else input
    reports = wanted_reports(target, z_loss_out, prediction_out, invalid_count)
    results = cross_entropy_forward(logits, reports, *options)
    return deliver(results, z_loss_out, prediction_out, invalid_count)
