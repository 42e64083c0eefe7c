"""Bringing the losses' arguments to the form of the raw operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepfuse.errors import InvalidArgumentError, UnsupportedError
from stepfuse.torch._runtime.arguments import as_parameter, autocast, check_report, split_scalar

_Optional = Tensor | None
LossOptions = tuple[
    Tensor, _Optional, _Optional, int, float, float, float | None, str, float, _Optional
]


def loss_options(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    token_weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    z_loss_scale: float,
    softcap: float | None,
    denominator: float | Tensor | None,
) -> LossOptions:
    """What the cross-entropy operators take, from `target` to `denominator`."""
    if reduction not in ("mean", "sum", "none"):
        raise InvalidArgumentError(f"reduction is {reduction!r}, expected mean, sum or none")
    if denominator is None:
        denominator = 0.0
    elif not isinstance(denominator, Tensor) and (torch.compiler.is_compiling() or not denominator):
        # The library reads the number 0 as "not given", and a graph would fix any number for good.
        denominator = input.new_ones((), dtype=torch.float32) * denominator
    return (
        target,
        as_parameter(weight, input),
        token_weight,
        ignore_index,
        label_smoothing,
        z_loss_scale,
        softcap,
        reduction,
        *split_scalar(denominator),
    )


def refuse_probabilities(target: Tensor) -> None:
    """For a loss that is fused with its head."""
    if target.is_floating_point():
        raise UnsupportedError(
            f"target has dtype {target.dtype}, but linear_cross_entropy takes only class indices."
            " For class probabilities, give the logits to cross_entropy"
        )


def check_probabilities(input: Tensor, target: Tensor, ignore_index: int) -> None:
    if target.shape != input.shape:
        raise InvalidArgumentError(
            f"target has shape {list(target.shape)} and dtype {target.dtype}, expected class"
            f" indices of an integer dtype, or class probabilities of shape {list(input.shape)}"
        )
    if ignore_index >= 0:
        raise InvalidArgumentError(
            f"ignore_index is {ignore_index}, but class probabilities have no index to ignore."
            " Give those tokens a token_weight of 0, and for a mean pass the number of the others"
            " as denominator. A weight of 0 does not hide a NaN or an infinity in its token"
        )


def refuse_one_hot(input: Tensor, target: Tensor) -> None:
    """For after a failure, to spare valid calls."""
    if target.shape == input.shape and not target.is_floating_point():
        raise InvalidArgumentError(
            f"target has input's shape and dtype {target.dtype}, but class probabilities must be"
            " floating. Pass target.float(), or class indices"
        ) from None


def wanted_reports(
    target: Tensor,
    z_loss_out: Tensor | None,
    prediction_out: Tensor | None,
    invalid_count: Tensor | None,
) -> tuple[bool, ...]:
    if z_loss_out is None and prediction_out is None and invalid_count is None:
        return False, False, False
    return (
        check_report("z_loss_out", z_loss_out, target, (), whole=False),
        check_report("prediction_out", prediction_out, target, target.shape),
        check_report("invalid_count", invalid_count, target, ()),
    )


def deliver(
    results: Sequence[Any],
    z_loss_out: Tensor | None,
    prediction_out: Tensor | None,
    invalid_count: Tensor | None,
) -> Tensor:
    """Returns the loss, having put the reports in the caller's tensors.

    `results` start with the loss and the three reports. The operators do not write these
    themselves, since one that mutates cannot have a derivative.
    """
    if z_loss_out is not None:
        z_loss_out.copy_(results[1])
    if prediction_out is not None:
        prediction_out.copy_(results[2])
    if invalid_count is not None:
        invalid_count.add_(results[3])
    loss: Tensor = results[0]
    return loss


def kept_rows(row_mask: Tensor | None, labels: Tensor | None, ignore_index: int) -> Tensor | None:
    """The library's row mask, from either way of giving it."""
    if labels is None:
        return row_mask
    if row_mask is not None:
        raise InvalidArgumentError("row_mask and labels are both given, expected at most one")
    return labels != ignore_index


def as_head(weight: Tensor) -> Tensor:
    """As `autocast`, but the library rounds an fp32 weight itself."""
    return weight if weight.dtype == torch.float32 else autocast(weight)


def early_gradients(reduction: str, input: Tensor, *parameters: Tensor | None) -> tuple[bool, ...]:
    """Which of these tensors' gradients the forward pass should make."""
    # fp16 gradients would underflow without the loss scale, which arrives only in backward.
    one_pass = torch.is_grad_enabled() and reduction != "none" and input.dtype != torch.float16
    return tuple(one_pass and t is not None and t.requires_grad for t in (input, *parameters))
