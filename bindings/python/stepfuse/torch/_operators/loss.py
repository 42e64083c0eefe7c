"""Cross-entropy and the divergences, of logits or fused with the linear layer that makes them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from stepfuse._types import DivergenceReduction, Reduction, TokenReduction
from stepfuse.errors import InvalidArgumentError
from stepfuse.torch._operators import raw
from stepfuse.torch._operators.loss_arguments import (
    LossOptions,
    as_head,
    check_probabilities,
    deliver,
    early_gradients,
    kept_rows,
    loss_options,
    refuse_one_hot,
    refuse_probabilities,
    wanted_reports,
)
from stepfuse.torch._runtime.arguments import (
    as_parameter,
    autocast,
    autocast_dtype,
    check_tensors,
    promote,
    refuse,
)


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
    """`torch.nn.functional.cross_entropy`, in fp32. Classes are dimension 1.

    A mean over no kept tokens is 0. A class index out of range is an `IndexError`. On a GPU, which
    is not waited for, or with `invalid_count`, it makes the loss NaN.

    A floating `target` of `input`'s shape holds class probabilities, and may require a gradient.
    A mean is then over all tokens, whatever `weight` holds, and a probability of 0 adds 0 even at a
    logit of -inf. `prediction_out`, `invalid_count` and an `ignore_index` from 0 up are refused.

    Args:
        z_loss_scale: adds this times the square of each token's log-sum-exp.
        softcap: takes the logits as `softcap * tanh(input / softcap)`.
        token_weight: multiplies each token's loss, and is not counted in the mean's divisor. A
            weight of 0 does not hide a NaN or an infinity in its token.
        denominator: replaces the mean's divisor, and 0 gives 0. A tensor is read on the device.
        z_loss_out: one float, which receives the part of the loss that `z_loss_scale` added. Not
            with `reduction="none"`.
        prediction_out: like `target`; receives each token's likeliest class, or -1 if ignored.
        invalid_count: one integer, which has the number of targets out of range added to it.
    """
    if size_average is not None or reduce is not None:
        refuse("cross_entropy", size_average=size_average is not None, reduce=reduce is not None)
    try:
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
        if target.is_floating_point():
            refuse(
                "cross_entropy with class probabilities",
                prediction_out=prediction_out is not None,
                invalid_count=invalid_count is not None,
            )
            return _soft_cross_entropy(input, options, z_loss_out)
        logits = input.movedim(1, -1) if input.dim() > 2 else input
        reports = wanted_reports(target, z_loss_out, prediction_out, invalid_count)
        loss, z_loss, _lse, *rest = raw.cross_entropy_forward(logits, *options, reports)
        return deliver((loss, z_loss, *rest), z_loss_out, prediction_out, invalid_count)
    except Exception:
        check_tensors(
            {"input": input, "target": target},
            weight=weight,
            token_weight=token_weight,
            z_loss_out=z_loss_out,
            prediction_out=prediction_out,
            invalid_count=invalid_count,
        )
        refuse_one_hot(input, target)
        raise


def _soft_cross_entropy(input: Tensor, options: LossOptions, z_loss_out: Tensor | None) -> Tensor:
    target, weight, token_weight, ignore_index = options[:4]
    check_probabilities(input, target, ignore_index)
    if target.dtype != input.dtype:
        target = target.float()
    if input.dim() > 2:
        input, target = input.movedim(1, -1), target.movedim(1, -1)
    reports = wanted_reports(target, z_loss_out, None, None)[:1]
    results = raw.soft_cross_entropy_forward(
        input, target, weight, token_weight, *options[4:], reports
    )
    return deliver(results, z_loss_out, None, None)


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

    `input` is [..., hidden], and `target` is [...] and holds class indices. The other arguments are
    `cross_entropy`'s, and:

    Args:
        max_kept_tokens: a bound on the targets that are not ignored, so that no GEMM work goes to
            the rest. Any more are an error. On a GPU, or with `invalid_count`, they make the loss
            NaN instead.
        max_workspace_bytes: a limit on scratch memory, which sets the size of the pieces.
    """
    try:
        refuse_probabilities(target)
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
        results = raw.linear_cross_entropy_forward(
            input,
            linear_weight,
            linear_bias,
            *options,
            max_kept_tokens,
            reports + early,
            max_workspace_bytes,
        )
        return deliver(results, z_loss_out, prediction_out, invalid_count)
    except Exception:
        check_tensors(
            {"input": input, "linear_weight": linear_weight, "target": target},
            linear_bias=linear_bias,
            weight=weight,
            token_weight=token_weight,
            z_loss_out=z_loss_out,
            prediction_out=prediction_out,
            invalid_count=invalid_count,
        )
        raise


def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: None = None,
    reduce: None = None,
    reduction: DivergenceReduction = "mean",
    log_target: bool = False,
    *,
    row_mask: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.kl_div`. A reduced loss is fp32, and a zero target always adds 0.

    `target` broadcasts to `input`. Rows (along the last dimension) whose `row_mask` is false are
    neither read nor counted in a mean.
    """
    if size_average is not None or reduce is not None:
        refuse("kl_div", size_average=size_average is not None, reduce=reduce is not None)
    return _between(raw.kl_div_forward, input, target, row_mask, reduction, log_target)


def jsd(
    input: Tensor,
    target: Tensor,
    *,
    beta: float = 0.5,
    reduction: DivergenceReduction = "batchmean",
    row_mask: Tensor | None = None,
    labels: Tensor | None = None,
    ignore_index: int = -100,
) -> Tensor:
    """The generalised Jensen-Shannon divergence: `beta * KL(P, M) + (1 - beta) * KL(Q, M)`.

    `input` is log Q, the student's, `target` is log P, and M is `beta * P + (1 - beta) * Q`. At
    beta 0 the loss is KL(P, Q), and at beta 1, KL(Q, P). The rest is as in `kl_div`, but
    "batchmean" divides by the rows kept at any rank. `labels` stands for a `row_mask` of
    `labels != ignore_index`.
    """
    row_mask = kept_rows(row_mask, labels, ignore_index)
    return _between(raw.jsd_forward, input, target, row_mask, reduction, beta)


def tvd(
    input: Tensor,
    target: Tensor,
    *,
    reduction: DivergenceReduction = "batchmean",
    row_mask: Tensor | None = None,
    labels: Tensor | None = None,
    ignore_index: int = -100,
) -> Tensor:
    """Total variation distance between probabilities, `abs(input - target) / 2`, as in `jsd`."""
    row_mask = kept_rows(row_mask, labels, ignore_index)
    return _between(raw.tvd_forward, input, target, row_mask, reduction)


def _between(
    op: Callable[..., Tensor],
    input: Tensor,
    target: Tensor,
    row_mask: Tensor | None,
    reduction: str,
    *rest: Any,
) -> Tensor:
    if reduction == "none" and autocast_dtype(input) is not None:
        input = input.float()
    input, target = promote(input, target)
    if target.shape != input.shape:
        sizes = zip(target.shape[::-1], input.shape[::-1], strict=False)
        if target.dim() > input.dim() or any(own != 1 and own != full for own, full in sizes):
            raise InvalidArgumentError(
                f"target has shape {list(target.shape)},"
                f" which does not broadcast to input's {list(input.shape)}"
            )
        target = target.expand(input.shape)
    if input.dim() == 0:
        return _between(op, input[None], target[None], row_mask, reduction, *rest).squeeze()
    return op(input, target, row_mask, *rest, reduction)


def linear_jsd(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    beta: float = 0.5,
    temperature: float = 1.0,
    reduction: TokenReduction = "batchmean",
    row_mask: Tensor | None = None,
    labels: Tensor | None = None,
    ignore_index: int = -100,
    max_workspace_bytes: int | None = None,
) -> Tensor:
    """`jsd` between two models' `log_softmax(linear(input, weight) / temperature)`, in pieces.

    The inputs are [..., hidden] and the weights [vocab, hidden], where each model has its own
    hidden size. The teacher's tensors must not require a gradient. There is no factor of
    `temperature**2`. The other arguments are `jsd`'s, and:

    Args:
        reduction: "batchmean" divides by the tokens kept, at any rank; "none" gives each token's.
        max_workspace_bytes: a limit on scratch memory, which sets the size of the pieces.
    """
    input, linear_weight = autocast(input), as_head(linear_weight)
    return raw.linear_jsd_forward(
        input,
        linear_weight,
        autocast(teacher_input),
        as_head(teacher_weight),
        kept_rows(row_mask, labels, ignore_index),
        beta,
        temperature,
        reduction,
        early_gradients(reduction, input, linear_weight),
        max_workspace_bytes,
    )[0]
