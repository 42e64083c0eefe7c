"""A linear layer and cross-entropy together, never holding all the logits."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from stepfuse.torch._arguments import as_parameter, autocast
from stepfuse.torch._autograd import Gradients, backward_of
from stepfuse.torch._custom_op import custom_op
from stepfuse.torch._launch import empty_as, launch
from stepfuse.torch._linear_loss import FromEarlyGradients, as_head, early_gradients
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


@custom_op(returns=f"{LOSS_RESULTS} early_dx early_dweight early_dbias", options=LossOptions)
def linear_cross_entropy_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    max_kept_tokens: int | None,
    max_workspace_bytes: int | None,
    reports: Sequence[bool],
    early: Sequence[bool],
    *options: Any,
) -> tuple[Tensor | None, ...]:
    """`early` picks gradients to make now, for an upstream gradient of 1. Autograd owns them."""
    inputs = loss_fields(options)
    outputs = loss_outputs(x, inputs["reduction"], reports) | _gradients(x, weight, bias, early)
    launch(
        "linear_cross_entropy_forward",
        outputs,
        max_workspace_bytes,
        x=x,
        weight=weight,
        bias=bias,
        max_kept_tokens=max_kept_tokens,
        **inputs,
    )
    refuse_invalid_targets(
        "linear_cross_entropy_forward", inputs, weight.shape[0], reports, max_kept_tokens
    )
    return tuple(outputs.values())


@backward_of(linear_cross_entropy_forward, gradients="x weight bias", derivative=FromEarlyGradients)
def linear_cross_entropy_backward(
    dloss: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lse: Tensor,
    max_kept_tokens: int | None,
    max_workspace_bytes: int | None,
    wanted: Sequence[bool],
    *options: Any,
) -> Gradients:
    inputs = loss_fields(options)
    outputs = _gradients(x, weight, bias, wanted)
    launch(
        "linear_cross_entropy_backward",
        outputs,
        max_workspace_bytes,
        x=x,
        weight=weight,
        bias=bias,
        lse=lse,
        max_kept_tokens=max_kept_tokens,
        **inputs,
        **upstream_field(dloss, inputs["reduction"]),
    )
    return tuple(outputs.values())


def _gradients(
    x: Tensor, weight: Tensor, bias: Tensor | None, wanted: Sequence[bool]
) -> dict[str, Tensor | None]:
    return {
        "dx": empty_as(x, wanted[0]),
        "dweight": empty_as(weight, wanted[1]),
        "dbias": empty_as(bias, wanted[2]),
    }


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss_scale: float = 0.0,
    softcap: float | None = None,
    token_weight: Tensor | None = None,
    denominator: float | Tensor | None = None,
    max_kept_tokens: int | None = None,
    max_workspace_bytes: int | None = None,
    z_loss_out: Tensor | None = None,
    prediction_out: Tensor | None = None,
    invalid_count: Tensor | None = None,
) -> Tensor:
    """`cross_entropy` of `linear(input, linear_weight, linear_bias)`, a piece at a time.

    `input` is [..., hidden] and `target` is [...]. The other arguments are `cross_entropy`'s, and:

    Args:
        max_kept_tokens: a bound on the targets that are not ignored, so that no GEMM work goes to
            the rest. Any more count as out of range.
        max_workspace_bytes: a limit on scratch memory, which sets the size of the pieces.
    """
    input, linear_weight = autocast(input), as_head(linear_weight)
    linear_bias = as_parameter(linear_bias, input)
    options = loss_options(
        input,
        target,
        weight,
        token_weight,
        -100 if ignore_index is None else ignore_index,
        reduction,
        label_smoothing,
        z_loss_scale,
        softcap,
        denominator,
    )
    early = early_gradients(reduction, input, linear_weight, linear_bias)
    reports = wanted_reports(target, z_loss_out, prediction_out, invalid_count)
    results = linear_cross_entropy_forward(
        input,
        linear_weight,
        linear_bias,
        max_kept_tokens,
        max_workspace_bytes,
        reports,
        early,
        *options,
    )
    return deliver(results, z_loss_out, prediction_out, invalid_count)
