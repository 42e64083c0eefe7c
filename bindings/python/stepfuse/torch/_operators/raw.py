# Generated from the headers by `make bindings`; do not edit.
"""The C operators as `torch.ops.stepfuse`, with the headers' names. docs/api.md describes them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfuse._indices import check_indices, check_targets
from stepfuse._shapes import halved
from stepfuse.torch._runtime import outputs
from stepfuse.torch._runtime.arguments import join_scalar
from stepfuse.torch._runtime.autograd import Gradients, backward_of
from stepfuse.torch._runtime.custom_op import custom_op
from stepfuse.torch._runtime.derivatives import FromEarlyGradients, PassingOn
from stepfuse.torch._runtime.launch import launch
from stepfuse.torch._runtime.outputs import empty_as, empty_shaped
from stepfuse.torch._runtime.replay import may_read


@custom_op(returns="y", replays=True)
def swiglu_forward(
    gate: Tensor, up: Tensor, gate_multiplier: float | None, down_multiplier: float | None
) -> Tensor:
    y = empty_as(gate)
    launch(
        "swiglu_forward",
        {"y": y},
        gate=gate,
        up=up,
        gate_multiplier=gate_multiplier,
        down_multiplier=down_multiplier,
    )
    return y


@backward_of(swiglu_forward, gradients="gate up", replays=True)
def swiglu_backward(
    dy: Tensor,
    gate: Tensor,
    up: Tensor,
    gate_multiplier: float | None,
    down_multiplier: float | None,
    wanted: Sequence[bool],
) -> Gradients:
    dgate = empty_as(gate, wanted[0])
    dup = empty_as(up, wanted[1])
    launch(
        "swiglu_backward",
        {"dgate": dgate, "dup": dup},
        gate=gate,
        dy=dy,
        up=up,
        gate_multiplier=gate_multiplier,
        down_multiplier=down_multiplier,
    )
    return dgate, dup


@custom_op(returns="y", replays=True)
def packed_swiglu_forward(
    gate_up: Tensor, gate_multiplier: float | None, down_multiplier: float | None
) -> Tensor:
    y = gate_up.new_empty((*gate_up.shape[:-1], *halved(gate_up.shape[-1:])))
    launch(
        "swiglu_forward",
        {"y": y},
        gate_up=gate_up,
        gate_multiplier=gate_multiplier,
        down_multiplier=down_multiplier,
    )
    return y


@backward_of(packed_swiglu_forward, gradients="gate_up", replays=True)
def packed_swiglu_backward(
    dy: Tensor, gate_up: Tensor, gate_multiplier: float | None, down_multiplier: float | None
) -> Tensor | None:
    dgate_up = empty_as(gate_up, True)
    launch(
        "swiglu_backward",
        {"dgate_up": dgate_up},
        gate_up=gate_up,
        dy=dy,
        gate_multiplier=gate_multiplier,
        down_multiplier=down_multiplier,
    )
    return dgate_up


@custom_op(returns="y", replays=True)
def geglu_forward(gate: Tensor, up: Tensor, approximate: str) -> Tensor:
    y = empty_as(gate)
    launch("geglu_forward", {"y": y}, gate=gate, up=up, approximate=approximate)
    return y


@backward_of(geglu_forward, gradients="gate up", replays=True)
def geglu_backward(
    dy: Tensor, gate: Tensor, up: Tensor, approximate: str, wanted: Sequence[bool]
) -> Gradients:
    dgate = empty_as(gate, wanted[0])
    dup = empty_as(up, wanted[1])
    launch(
        "geglu_backward",
        {"dgate": dgate, "dup": dup},
        gate=gate,
        dy=dy,
        up=up,
        approximate=approximate,
    )
    return dgate, dup


@custom_op(returns="y", replays=True)
def packed_geglu_forward(gate_up: Tensor, approximate: str) -> Tensor:
    y = gate_up.new_empty((*gate_up.shape[:-1], *halved(gate_up.shape[-1:])))
    launch("geglu_forward", {"y": y}, gate_up=gate_up, approximate=approximate)
    return y


@backward_of(packed_geglu_forward, gradients="gate_up", replays=True)
def packed_geglu_backward(dy: Tensor, gate_up: Tensor, approximate: str) -> Tensor | None:
    dgate_up = empty_as(gate_up, True)
    launch(
        "geglu_backward", {"dgate_up": dgate_up}, gate_up=gate_up, dy=dy, approximate=approximate
    )
    return dgate_up


@custom_op(returns="y probabilities", replays=True)
def multi_token_attention_forward(
    scores: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    sparse: bool,
    groups: int,
    stride_height: int,
    stride_width: int,
    padding_height: int,
    padding_width: int,
    dilation_height: int,
    dilation_width: int,
) -> tuple[Tensor, Tensor]:
    y = outputs.empty_convolved(scores, weight, stride_height, padding_height, dilation_height)
    probabilities = empty_as(scores)
    launch(
        "multi_token_attention_forward",
        {"y": y, "probabilities": probabilities},
        scores=scores,
        weight=weight,
        bias=bias,
        sparse=sparse,
        groups=groups,
        stride_height=stride_height,
        stride_width=stride_width,
        padding_height=padding_height,
        padding_width=padding_width,
        dilation_height=dilation_height,
        dilation_width=dilation_width,
    )
    return y, probabilities


@backward_of(multi_token_attention_forward, gradients="scores weight bias", replays=True)
def multi_token_attention_backward(
    dy: Tensor,
    probabilities: Tensor,
    weight: Tensor,
    bias_shape: Sequence[int] | None,
    bias_dtype: torch.dtype | None,
    sparse: bool,
    groups: int,
    stride_height: int,
    stride_width: int,
    padding_height: int,
    padding_width: int,
    dilation_height: int,
    dilation_width: int,
    wanted: Sequence[bool],
) -> Gradients:
    dscores = empty_as(probabilities, wanted[0])
    dweight = empty_as(weight, wanted[1])
    dbias = empty_shaped(probabilities, bias_shape, bias_dtype, wanted[2])
    launch(
        "multi_token_attention_backward",
        {"dscores": dscores, "dweight": dweight, "dbias": dbias},
        probabilities=probabilities,
        dy=dy,
        weight=weight,
        sparse=sparse,
        groups=groups,
        stride_height=stride_height,
        stride_width=stride_width,
        padding_height=padding_height,
        padding_width=padding_width,
        dilation_height=dilation_height,
        dilation_width=dilation_width,
    )
    return dscores, dweight, dbias


@custom_op(returns="loss", replays=True)
def kl_div_forward(
    x: Tensor, target: Tensor, row_mask: Tensor | None, log_target: bool, reduction: str
) -> Tensor:
    loss = empty_as(x) if reduction == "none" else x.new_empty((), dtype=torch.float32)
    launch(
        "kl_div_forward",
        {"loss": loss},
        x=x,
        target=target,
        row_mask=row_mask,
        log_target=log_target,
        reduction=reduction,
    )
    return loss


@backward_of(kl_div_forward, gradients="x target", only_for={"x": "target"}, replays=True)
def kl_div_backward(
    dloss: Tensor,
    x: Tensor | None,
    target: Tensor,
    row_mask: Tensor | None,
    log_target: bool,
    reduction: str,
    wanted: Sequence[bool],
) -> Gradients:
    dx = empty_as(target, wanted[0])
    dtarget = empty_as(target, wanted[1])
    launch(
        "kl_div_backward",
        {"dx": dx, "dtarget": dtarget},
        target=target,
        x=x,
        row_mask=row_mask,
        log_target=log_target,
        reduction=reduction,
        dloss=None if reduction == "none" else dloss,
        delement_loss=dloss if reduction == "none" else None,
    )
    return dx, dtarget


@custom_op(returns="loss", replays=True)
def jsd_forward(
    x: Tensor, target: Tensor, row_mask: Tensor | None, beta: float | None, reduction: str
) -> Tensor:
    loss = empty_as(x) if reduction == "none" else x.new_empty((), dtype=torch.float32)
    launch(
        "jsd_forward",
        {"loss": loss},
        x=x,
        target=target,
        row_mask=row_mask,
        beta=beta,
        reduction=reduction,
    )
    return loss


@backward_of(jsd_forward, gradients="x target", replays=True)
def jsd_backward(
    dloss: Tensor,
    x: Tensor,
    target: Tensor,
    row_mask: Tensor | None,
    beta: float | None,
    reduction: str,
    wanted: Sequence[bool],
) -> Gradients:
    dx = empty_as(x, wanted[0])
    dtarget = empty_as(target, wanted[1])
    launch(
        "jsd_backward",
        {"dx": dx, "dtarget": dtarget},
        x=x,
        target=target,
        row_mask=row_mask,
        beta=beta,
        reduction=reduction,
        dloss=None if reduction == "none" else dloss,
        delement_loss=dloss if reduction == "none" else None,
    )
    return dx, dtarget


@custom_op(returns="loss", replays=True)
def tvd_forward(x: Tensor, target: Tensor, row_mask: Tensor | None, reduction: str) -> Tensor:
    loss = empty_as(x) if reduction == "none" else x.new_empty((), dtype=torch.float32)
    launch(
        "tvd_forward", {"loss": loss}, x=x, target=target, row_mask=row_mask, reduction=reduction
    )
    return loss


@backward_of(tvd_forward, gradients="x target", replays=True)
def tvd_backward(
    dloss: Tensor,
    x: Tensor,
    target: Tensor,
    row_mask: Tensor | None,
    reduction: str,
    wanted: Sequence[bool],
) -> Gradients:
    dx = empty_as(x, wanted[0])
    dtarget = empty_as(target, wanted[1])
    launch(
        "tvd_backward",
        {"dx": dx, "dtarget": dtarget},
        x=x,
        target=target,
        row_mask=row_mask,
        reduction=reduction,
        dloss=None if reduction == "none" else dloss,
        delement_loss=dloss if reduction == "none" else None,
    )
    return dx, dtarget


@custom_op(returns="loss dx dweight", replays=True)
def linear_jsd_forward(
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    row_mask: Tensor | None,
    beta: float | None,
    temperature: float | None,
    reduction: str,
    requested: Sequence[bool],
    max_workspace_bytes: int | None,
) -> tuple[Tensor, Any, Any]:
    """`requested` says which to make of dx, dweight."""
    loss = x.new_empty(x.shape[:-1] if reduction == "none" else (), dtype=torch.float32)
    dx = empty_as(x, requested[0])
    dweight = empty_as(weight, requested[1])
    launch(
        "linear_jsd_forward",
        {"token_loss" if reduction == "none" else "loss": loss, "dx": dx, "dweight": dweight},
        max_workspace_bytes,
        x=x,
        weight=weight,
        teacher_x=teacher_x,
        teacher_weight=teacher_weight,
        row_mask=row_mask,
        beta=beta,
        temperature=temperature,
        reduction=reduction,
    )
    return loss, dx, dweight


@backward_of(linear_jsd_forward, gradients="x weight", derivative=FromEarlyGradients, replays=True)
def linear_jsd_backward(
    dloss: Tensor,
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    row_mask: Tensor | None,
    beta: float | None,
    temperature: float | None,
    reduction: str,
    max_workspace_bytes: int | None,
    wanted: Sequence[bool],
) -> Gradients:
    dx = empty_as(x, wanted[0])
    dweight = empty_as(weight, wanted[1])
    launch(
        "linear_jsd_backward",
        {"dx": dx, "dweight": dweight},
        max_workspace_bytes,
        x=x,
        weight=weight,
        teacher_x=teacher_x,
        teacher_weight=teacher_weight,
        row_mask=row_mask,
        beta=beta,
        temperature=temperature,
        reduction=reduction,
        dloss=None if reduction == "none" else dloss,
        dtoken_loss=dloss if reduction == "none" else None,
    )
    return dx, dweight


@custom_op(returns="out", replays=True)
def copy_forward(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    launch("copy", {"out": out}, x=x)
    return out


@custom_op(returns="out", replays=True)
def scale_add_forward(
    x: Tensor,
    y: Tensor | None,
    alpha: float,
    alpha_tensor: Tensor | None,
    beta: float,
    beta_tensor: Tensor | None,
    stochastic_rounding: bool,
    seed: int,
    first_index: int,
    dtype: torch.dtype | None,
) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    launch(
        "scale_add",
        {"out": out},
        x=x,
        y=y,
        alpha=join_scalar(alpha, alpha_tensor),
        beta=join_scalar(beta, beta_tensor),
        stochastic_rounding=stochastic_rounding,
        seed=seed,
        first_index=first_index,
    )
    return out


class FillOptions(NamedTuple):
    distribution: str
    shift: float | None
    scale: float | None
    seed: int
    first_index: int


@custom_op(returns="y invalid_count", replays=True)
def embedding_forward(
    ids: Tensor,
    weight: Tensor,
    padding_index: int | None,
    dtype: torch.dtype | None,
    requested: Sequence[bool],
) -> tuple[Tensor, Any]:
    """`requested` says which to make of invalid_count."""
    y = weight.new_empty((*ids.shape, *weight.shape[-1:]), dtype=dtype)
    invalid_count = outputs.zeros(weight, (), dtype=torch.int32) if requested[0] else None
    launch("embedding_forward", {"y": y, "invalid_count": invalid_count}, weight=weight, ids=ids)
    if invalid_count is None and may_read(ids):
        check_indices("stepfuse_embedding_forward: ids", ids, weight.shape[0])
    return y, invalid_count


@backward_of(embedding_forward, gradients="weight", replays=True)
def embedding_backward(
    dy: Tensor,
    ids: Tensor,
    weight_shape: Sequence[int] | None,
    weight_dtype: torch.dtype | None,
    padding_index: int | None,
) -> Tensor | None:
    dweight = empty_shaped(dy, weight_shape, weight_dtype, True)
    launch("embedding_backward", {"dweight": dweight}, dy=dy, ids=ids, padding_index=padding_index)
    return dweight


@custom_op(returns="folded", replays=True)
def flash_norm_fold_forward(
    weight: Tensor, norm_weight: Tensor, weight_offset: float | None
) -> Tensor:
    folded = empty_as(weight)
    launch(
        "flash_norm_fold_forward",
        {"folded": folded},
        weight=weight,
        norm_weight=norm_weight,
        weight_offset=weight_offset,
    )
    return folded


@backward_of(
    flash_norm_fold_forward,
    gradients="weight norm_weight",
    only_for={"weight": "norm_weight"},
    replays=True,
)
def flash_norm_fold_backward(
    dfolded: Tensor,
    weight: Tensor | None,
    norm_weight: Tensor,
    weight_offset: float | None,
    wanted: Sequence[bool],
) -> Gradients:
    dweight = empty_as(dfolded, wanted[0])
    dnorm_weight = empty_as(norm_weight, wanted[1])
    launch(
        "flash_norm_fold_backward",
        {"dweight": dweight, "dnorm_weight": dnorm_weight},
        dfolded=dfolded,
        weight=weight,
        norm_weight=norm_weight,
        weight_offset=weight_offset,
    )
    return dweight, dnorm_weight


@custom_op(returns="y rstd", replays=True)
def flash_norm_linear_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    y = x.new_empty((*x.shape[:-1], *weight.shape[:1]))
    rstd = x.new_empty(x.shape[:-1], dtype=torch.float32)
    launch(
        "flash_norm_linear_forward", {"y": y, "rstd": rstd}, x=x, weight=weight, bias=bias, eps=eps
    )
    return y, rstd


@backward_of(flash_norm_linear_forward, gradients="x weight bias", replays=True)
def flash_norm_linear_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    rstd: Tensor,
    bias_shape: Sequence[int] | None,
    bias_dtype: torch.dtype | None,
    wanted: Sequence[bool],
) -> Gradients:
    dx = empty_as(x, wanted[0])
    dweight = empty_as(weight, wanted[1])
    dbias = empty_shaped(x, bias_shape, bias_dtype, wanted[2])
    launch(
        "flash_norm_linear_backward",
        {"dx": dx, "dweight": dweight, "dbias": dbias},
        x=x,
        dy=dy,
        weight=weight,
        rstd=rstd,
    )
    return dx, dweight, dbias


@custom_op(returns="log_prob entropy prediction invalid_count", replays=True)
def token_log_probs_forward(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    temperature: float | None,
    softcap: float | None,
    ignore_index: int,
    max_kept_tokens: int | None,
    requested: Sequence[bool],
    max_workspace_bytes: int | None,
) -> tuple[Tensor, Any, Any, Any]:
    """`requested` says which to make of entropy, prediction, invalid_count."""
    log_prob = x.new_empty(x.shape[:-1], dtype=torch.float32)
    entropy = x.new_empty(x.shape[:-1], dtype=torch.float32) if requested[0] else None
    prediction = x.new_empty(x.shape[:-1], dtype=torch.int64) if requested[1] else None
    invalid_count = outputs.zeros(x, (), dtype=torch.int32) if requested[2] else None
    launch(
        "token_log_probs_forward",
        {
            "log_prob": log_prob,
            "entropy": entropy,
            "prediction": prediction,
            "invalid_count": invalid_count,
        },
        max_workspace_bytes,
        x=x,
        weight=weight,
        target=target,
        bias=bias,
        temperature=temperature,
        softcap=softcap,
        ignore_index=ignore_index,
        max_kept_tokens=max_kept_tokens,
    )
    if invalid_count is None and may_read(target):
        check_targets(
            "token_log_probs_forward", target, weight.shape[0], ignore_index, max_kept_tokens
        )
    return log_prob, entropy, prediction, invalid_count


@backward_of(token_log_probs_forward, gradients="x weight bias", replays=True)
def token_log_probs_backward(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    dlog_prob: Tensor | None,
    dentropy: Tensor | None,
    temperature: float | None,
    softcap: float | None,
    ignore_index: int,
    max_kept_tokens: int | None,
    max_workspace_bytes: int | None,
    wanted: Sequence[bool],
) -> Gradients:
    dx = empty_as(x, wanted[0])
    dweight = empty_as(weight, wanted[1])
    dbias = empty_as(bias, wanted[2])
    launch(
        "token_log_probs_backward",
        {"dx": dx, "dweight": dweight, "dbias": dbias},
        max_workspace_bytes,
        x=x,
        weight=weight,
        target=target,
        bias=bias,
        dlog_prob=dlog_prob,
        dentropy=dentropy,
        temperature=temperature,
        softcap=softcap,
        ignore_index=ignore_index,
        max_kept_tokens=max_kept_tokens,
    )
    return dx, dweight, dbias


@custom_op(returns="loss z_loss lse prediction invalid_count", replays=True)
def cross_entropy_forward(
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    token_weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float | None,
    z_loss_scale: float | None,
    softcap: float | None,
    reduction: str,
    denominator: float,
    denominator_tensor: Tensor | None,
    requested: Sequence[bool],
) -> tuple[Tensor, Any, Tensor, Any, Any]:
    """`requested` says which to make of z_loss, prediction, invalid_count."""
    loss = logits.new_empty(logits.shape[:-1] if reduction == "none" else (), dtype=torch.float32)
    z_loss = logits.new_empty((), dtype=torch.float32) if requested[0] else None
    lse = logits.new_empty(logits.shape[:-1], dtype=torch.float32)
    prediction = logits.new_empty(logits.shape[:-1], dtype=torch.int64) if requested[1] else None
    invalid_count = outputs.zeros(logits, (), dtype=torch.int32) if requested[2] else None
    launch(
        "cross_entropy_forward",
        {
            "token_loss" if reduction == "none" else "loss": loss,
            "z_loss": z_loss,
            "lse": lse,
            "prediction": prediction,
            "invalid_count": invalid_count,
        },
        logits=logits,
        target=target,
        class_weight=class_weight,
        token_weight=token_weight,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss_scale=z_loss_scale,
        softcap=softcap,
        reduction=reduction,
        denominator=join_scalar(denominator, denominator_tensor),
    )
    if invalid_count is None and may_read(target):
        check_targets("cross_entropy_forward", target, logits.shape[-1], ignore_index, None)
    return loss, z_loss, lse, prediction, invalid_count


@backward_of(cross_entropy_forward, gradients="logits", replays=True)
def cross_entropy_backward(
    dloss: Tensor,
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    token_weight: Tensor | None,
    lse: Tensor,
    ignore_index: int,
    label_smoothing: float | None,
    z_loss_scale: float | None,
    softcap: float | None,
    reduction: str,
    denominator: float,
    denominator_tensor: Tensor | None,
) -> Tensor | None:
    dlogits = empty_as(logits, True)
    launch(
        "cross_entropy_backward",
        {"dlogits": dlogits},
        logits=logits,
        target=target,
        class_weight=class_weight,
        token_weight=token_weight,
        lse=lse,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss_scale=z_loss_scale,
        softcap=softcap,
        reduction=reduction,
        denominator=join_scalar(denominator, denominator_tensor),
        dloss=None if reduction == "none" else dloss,
        dtoken_loss=dloss if reduction == "none" else None,
    )
    return dlogits


@custom_op(returns="loss z_loss prediction invalid_count dx dweight dbias", replays=True)
def linear_cross_entropy_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    token_weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float | None,
    z_loss_scale: float | None,
    softcap: float | None,
    reduction: str,
    denominator: float,
    denominator_tensor: Tensor | None,
    max_kept_tokens: int | None,
    requested: Sequence[bool],
    max_workspace_bytes: int | None,
) -> tuple[Tensor, Any, Any, Any, Any, Any, Any]:
    """`requested` says which to make of z_loss, prediction, invalid_count, dx, dweight, dbias."""
    loss = x.new_empty(x.shape[:-1] if reduction == "none" else (), dtype=torch.float32)
    z_loss = x.new_empty((), dtype=torch.float32) if requested[0] else None
    prediction = x.new_empty(x.shape[:-1], dtype=torch.int64) if requested[1] else None
    invalid_count = outputs.zeros(x, (), dtype=torch.int32) if requested[2] else None
    dx = empty_as(x, requested[3])
    dweight = empty_as(weight, requested[4])
    dbias = empty_as(bias, requested[5])
    launch(
        "linear_cross_entropy_forward",
        {
            "token_loss" if reduction == "none" else "loss": loss,
            "z_loss": z_loss,
            "prediction": prediction,
            "invalid_count": invalid_count,
            "dx": dx,
            "dweight": dweight,
            "dbias": dbias,
        },
        max_workspace_bytes,
        x=x,
        weight=weight,
        bias=bias,
        target=target,
        class_weight=class_weight,
        token_weight=token_weight,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss_scale=z_loss_scale,
        softcap=softcap,
        reduction=reduction,
        denominator=join_scalar(denominator, denominator_tensor),
        max_kept_tokens=max_kept_tokens,
    )
    if invalid_count is None and may_read(target):
        check_targets(
            "linear_cross_entropy_forward", target, weight.shape[0], ignore_index, max_kept_tokens
        )
    return loss, z_loss, prediction, invalid_count, dx, dweight, dbias


@backward_of(
    linear_cross_entropy_forward,
    gradients="x weight bias",
    derivative=FromEarlyGradients,
    replays=True,
)
def linear_cross_entropy_backward(
    dloss: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    token_weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float | None,
    z_loss_scale: float | None,
    softcap: float | None,
    reduction: str,
    denominator: float,
    denominator_tensor: Tensor | None,
    max_kept_tokens: int | None,
    max_workspace_bytes: int | None,
    wanted: Sequence[bool],
) -> Gradients:
    dx = empty_as(x, wanted[0])
    dweight = empty_as(weight, wanted[1])
    dbias = empty_as(bias, wanted[2])
    launch(
        "linear_cross_entropy_backward",
        {"dx": dx, "dweight": dweight, "dbias": dbias},
        max_workspace_bytes,
        x=x,
        weight=weight,
        bias=bias,
        target=target,
        class_weight=class_weight,
        token_weight=token_weight,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss_scale=z_loss_scale,
        softcap=softcap,
        reduction=reduction,
        denominator=join_scalar(denominator, denominator_tensor),
        max_kept_tokens=max_kept_tokens,
        dloss=None if reduction == "none" else dloss,
        dtoken_loss=dloss if reduction == "none" else None,
    )
    return dx, dweight, dbias


@custom_op(returns="out", replays=True)
def matmul_forward(
    a: Tensor,
    b: Tensor,
    addend: Tensor | None,
    alpha: float | None,
    beta: float | None,
    dtype: torch.dtype | None,
) -> Tensor:
    out = a.new_empty((*a.shape[:-1], *b.shape[-1:]), dtype=dtype)
    launch("matmul", {"out": out}, a=a, b=b, addend=addend, alpha=alpha, beta=beta)
    return out


@custom_op(returns="y", replays=True)
def tiled_mlp_forward(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    activation: str,
    tile_rows: int | None,
    max_workspace_bytes: int | None,
) -> Tensor:
    y = empty_as(x)
    launch(
        "tiled_mlp_forward",
        {"y": y},
        max_workspace_bytes,
        x=x,
        gate_weight=gate_weight,
        up_weight=up_weight,
        down_weight=down_weight,
        activation=activation,
        tile_rows=tile_rows,
    )
    return y


@backward_of(tiled_mlp_forward, gradients="x gate_weight up_weight down_weight", replays=True)
def tiled_mlp_backward(
    dy: Tensor,
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    activation: str,
    tile_rows: int | None,
    max_workspace_bytes: int | None,
    wanted: Sequence[bool],
) -> Gradients:
    dx = empty_as(x, wanted[0])
    dgate_weight = empty_as(gate_weight, wanted[1])
    dup_weight = empty_as(up_weight, wanted[2])
    ddown_weight = empty_as(down_weight, wanted[3])
    launch(
        "tiled_mlp_backward",
        {
            "dx": dx,
            "dgate_weight": dgate_weight,
            "dup_weight": dup_weight,
            "ddown_weight": ddown_weight,
        },
        max_workspace_bytes,
        x=x,
        dy=dy,
        gate_weight=gate_weight,
        up_weight=up_weight,
        down_weight=down_weight,
        activation=activation,
        tile_rows=tile_rows,
    )
    return dx, dgate_weight, dup_weight, ddown_weight


@custom_op(returns="y", replays=True)
def modulate_forward(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    y = empty_as(x)
    launch("modulate_forward", {"y": y}, max_workspace_bytes=0, x=x, scale=scale, shift=shift)
    return y


@backward_of(
    modulate_forward,
    gradients="x scale shift",
    only_for={"x": "scale"},
    derivative=PassingOn,
    replays=True,
)
def modulate_backward(
    dy: Tensor,
    x: Tensor | None,
    scale: Tensor | None,
    shift_shape: Sequence[int] | None,
    shift_dtype: torch.dtype | None,
    wanted: Sequence[bool],
) -> Gradients:
    dx = empty_as(dy, wanted[0] and scale is not None)
    dscale = empty_as(scale, wanted[1])
    dshift = empty_shaped(dy, shift_shape, shift_dtype, wanted[2])
    launch(
        "modulate_backward", {"dx": dx, "dscale": dscale, "dshift": dshift}, dy=dy, x=x, scale=scale
    )
    return dx, dscale, dshift


@custom_op(returns="y", replays=True)
def gated_residual_forward(residual: Tensor, gate: Tensor, value: Tensor) -> Tensor:
    y = empty_as(value)
    launch(
        "gated_residual_forward",
        {"y": y},
        max_workspace_bytes=0,
        value=value,
        residual=residual,
        gate=gate,
    )
    return y


@backward_of(
    gated_residual_forward,
    gradients="residual gate value",
    only_for={"value": "gate"},
    derivative=PassingOn,
    replays=True,
)
def gated_residual_backward(
    dy: Tensor, gate: Tensor, value: Tensor | None, wanted: Sequence[bool]
) -> Gradients:
    dresidual = None
    dgate = empty_as(gate, wanted[1])
    dvalue = empty_as(dy, wanted[2])
    launch(
        "gated_residual_backward", {"dgate": dgate, "dvalue": dvalue}, dy=dy, gate=gate, value=value
    )
    return dresidual, dgate, dvalue


@custom_op(returns="y rstd", replays=True)
def rms_norm_forward(
    x: Tensor,
    weight: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    eps: float | None,
    weight_offset: float | None,
    rounding: str,
) -> tuple[Tensor, Tensor]:
    y = empty_as(x)
    rstd = x.new_empty(x.shape[:-1], dtype=torch.float32)
    launch(
        "rms_norm_forward",
        {"y": y, "rstd": rstd},
        max_workspace_bytes=0,
        x=x,
        weight=weight,
        scale=scale,
        shift=shift,
        eps=eps,
        weight_offset=weight_offset,
        rounding=rounding,
    )
    return y, rstd


@backward_of(rms_norm_forward, gradients="x weight scale shift", replays=True)
def rms_norm_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    scale: Tensor | None,
    shift_shape: Sequence[int] | None,
    shift_dtype: torch.dtype | None,
    weight_offset: float | None,
    rounding: str,
    wanted: Sequence[bool],
) -> Gradients:
    dx = empty_as(x, wanted[0])
    dweight = empty_as(weight, wanted[1])
    dscale = empty_as(scale, wanted[2])
    dshift = empty_shaped(x, shift_shape, shift_dtype, wanted[3])
    launch(
        "rms_norm_backward",
        {"dx": dx, "dweight": dweight, "dscale": dscale, "dshift": dshift},
        x=x,
        dy=dy,
        weight=weight,
        rstd=rstd,
        scale=scale,
        weight_offset=weight_offset,
        rounding=rounding,
    )
    return dx, dweight, dscale, dshift


@custom_op(returns="y sum rstd", replays=True)
def add_rms_norm_forward(
    x: Tensor,
    weight: Tensor | None,
    residual: Tensor,
    eps: float | None,
    weight_offset: float | None,
    rounding: str,
) -> tuple[Tensor, Tensor, Tensor]:
    y = empty_as(x)
    sum = empty_as(x)
    rstd = x.new_empty(x.shape[:-1], dtype=torch.float32)
    launch(
        "rms_norm_forward",
        {"y": y, "sum": sum, "rstd": rstd},
        max_workspace_bytes=0,
        x=x,
        weight=weight,
        residual=residual,
        eps=eps,
        weight_offset=weight_offset,
        rounding=rounding,
    )
    return y, sum, rstd


@custom_op(returns="y mean rstd", replays=True)
def layer_norm_forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    eps: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    y = empty_as(x)
    mean = x.new_empty(x.shape[:-1], dtype=torch.float32)
    rstd = x.new_empty(x.shape[:-1], dtype=torch.float32)
    launch(
        "layer_norm_forward",
        {"y": y, "mean": mean, "rstd": rstd},
        max_workspace_bytes=0,
        x=x,
        weight=weight,
        bias=bias,
        scale=scale,
        shift=shift,
        eps=eps,
    )
    return y, mean, rstd


@backward_of(layer_norm_forward, gradients="x weight bias scale shift", replays=True)
def layer_norm_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    shift_shape: Sequence[int] | None,
    shift_dtype: torch.dtype | None,
    wanted: Sequence[bool],
) -> Gradients:
    dx = empty_as(x, wanted[0])
    dweight = empty_as(weight, wanted[1])
    dbias = empty_as(bias, wanted[2])
    dscale = empty_as(scale, wanted[3])
    dshift = empty_shaped(x, shift_shape, shift_dtype, wanted[4])
    launch(
        "layer_norm_backward",
        {"dx": dx, "dweight": dweight, "dbias": dbias, "dscale": dscale, "dshift": dshift},
        x=x,
        dy=dy,
        weight=weight,
        bias=bias,
        scale=scale,
        mean=mean,
        rstd=rstd,
    )
    return dx, dweight, dbias, dscale, dshift


@custom_op(returns="y mean rstd", replays=True)
def group_norm_forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    y = outputs.empty_in_layout_of(x)
    mean = x.new_empty((*x.shape[:1], max(groups, 0)), dtype=torch.float32)
    rstd = x.new_empty((*x.shape[:1], max(groups, 0)), dtype=torch.float32)
    launch(
        "group_norm_forward",
        {"y": y, "mean": mean, "rstd": rstd},
        x=x,
        weight=weight,
        bias=bias,
        groups=groups,
        eps=eps,
    )
    return y, mean, rstd


@backward_of(group_norm_forward, gradients="x weight bias", replays=True)
def group_norm_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    bias_shape: Sequence[int] | None,
    bias_dtype: torch.dtype | None,
    groups: int,
    wanted: Sequence[bool],
) -> Gradients:
    dy = outputs.in_layout_of(x, dy)
    dx = outputs.empty_in_layout_of(x) if wanted[0] else None
    dweight = empty_as(weight, wanted[1])
    dbias = empty_shaped(x, bias_shape, bias_dtype, wanted[2])
    launch(
        "group_norm_backward",
        {"dx": dx, "dweight": dweight, "dbias": dbias},
        x=x,
        dy=dy,
        weight=weight,
        mean=mean,
        rstd=rstd,
        groups=groups,
    )
    return dx, dweight, dbias


@custom_op(returns="out", replays=True)
def sum_squares_forward(x: Tensor) -> Tensor:
    out = x.new_empty((), dtype=torch.float32)
    launch("sum_squares", {"out": out}, x=x)
    return out


@custom_op(returns="norm factor skip", replays=True)
def clip_factor_forward(
    sum_squares: Tensor, grad_scale: float, grad_scale_tensor: Tensor | None, max_norm: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    norm = sum_squares.new_empty((), dtype=torch.float32)
    factor = sum_squares.new_empty((), dtype=torch.float32)
    skip = sum_squares.new_empty((), dtype=torch.int32)
    launch(
        "clip_factor",
        {"norm": norm, "factor": factor, "skip": skip},
        sum_squares=sum_squares,
        grad_scale=join_scalar(grad_scale, grad_scale_tensor),
        max_norm=max_norm,
    )
    return norm, factor, skip


class AdamwOptions(NamedTuple):
    lr: float
    lr_tensor: Tensor | None
    step: float
    step_tensor: Tensor | None
    grad_factor: float
    grad_factor_tensor: Tensor | None
    skip: float
    skip_tensor: Tensor | None
    beta1: float | None
    beta2: float | None
    eps: float | None
    weight_decay: float | None
    seed: int
    first_index: int
    follow_param: bool


@custom_op(returns="q scale", replays=True)
def conv_rot_quantize_forward(x: Tensor) -> tuple[Tensor, Tensor]:
    q = x.new_empty(x.shape, dtype=torch.int8)
    scale = x.new_empty(x.shape[:-1], dtype=torch.float32)
    launch("conv_rot_quantize", {"q": q, "scale": scale}, max_workspace_bytes=0, x=x)
    return q, scale


@custom_op(returns="x", replays=True)
def conv_rot_dequantize_forward(q: Tensor, scale: Tensor, dtype: torch.dtype | None) -> Tensor:
    x = q.new_empty(q.shape, dtype=dtype)
    launch("conv_rot_dequantize", {"x": x}, max_workspace_bytes=0, q=q, scale=scale)
    return x


class RopeTableOptions(NamedTuple):
    theta: float | None
    scaling: str
    factor: float | None
    original_max_position_embeddings: int | None
    low_freq_factor: float | None
    high_freq_factor: float | None
    beta_fast: float | None
    beta_slow: float | None
    attention_factor: float | None
    mscale: float | None
    mscale_all_dim: float | None
    truncate: bool


@custom_op(returns="loss z_loss lse target_sum", replays=True)
def soft_cross_entropy_forward(
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    token_weight: Tensor | None,
    label_smoothing: float | None,
    z_loss_scale: float | None,
    softcap: float | None,
    reduction: str,
    denominator: float,
    denominator_tensor: Tensor | None,
    requested: Sequence[bool],
) -> tuple[Tensor, Any, Tensor, Tensor]:
    """`requested` says which to make of z_loss."""
    loss = logits.new_empty(logits.shape[:-1] if reduction == "none" else (), dtype=torch.float32)
    z_loss = logits.new_empty((), dtype=torch.float32) if requested[0] else None
    lse = logits.new_empty(logits.shape[:-1], dtype=torch.float32)
    target_sum = logits.new_empty(logits.shape[:-1], dtype=torch.float32)
    launch(
        "soft_cross_entropy_forward",
        {
            "token_loss" if reduction == "none" else "loss": loss,
            "z_loss": z_loss,
            "lse": lse,
            "target_sum": target_sum,
        },
        logits=logits,
        target=target,
        class_weight=class_weight,
        token_weight=token_weight,
        label_smoothing=label_smoothing,
        z_loss_scale=z_loss_scale,
        softcap=softcap,
        reduction=reduction,
        denominator=join_scalar(denominator, denominator_tensor),
    )
    return loss, z_loss, lse, target_sum


@backward_of(soft_cross_entropy_forward, gradients="logits target", replays=True)
def soft_cross_entropy_backward(
    dloss: Tensor,
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    token_weight: Tensor | None,
    lse: Tensor,
    target_sum: Tensor,
    label_smoothing: float | None,
    z_loss_scale: float | None,
    softcap: float | None,
    reduction: str,
    denominator: float,
    denominator_tensor: Tensor | None,
    wanted: Sequence[bool],
) -> Gradients:
    dlogits = empty_as(logits, wanted[0])
    dtarget = empty_as(target, wanted[1])
    launch(
        "soft_cross_entropy_backward",
        {"dlogits": dlogits, "dtarget": dtarget},
        logits=logits,
        target=target,
        class_weight=class_weight,
        token_weight=token_weight,
        lse=lse,
        target_sum=target_sum,
        label_smoothing=label_smoothing,
        z_loss_scale=z_loss_scale,
        softcap=softcap,
        reduction=reduction,
        denominator=join_scalar(denominator, denominator_tensor),
        dloss=None if reduction == "none" else dloss,
        dtoken_loss=dloss if reduction == "none" else None,
    )
    return dlogits, dtarget


@custom_op(returns="y", replays=True)
def softmax_forward(x: Tensor, scale: float | None, log: bool, causal: bool) -> Tensor:
    y = empty_as(x)
    launch("softmax_forward", {"y": y}, x=x, scale=scale, log=log, causal=causal)
    return y


@backward_of(softmax_forward, gradients="x", replays=True)
def softmax_backward(
    dy: Tensor, y: Tensor, scale: float | None, log: bool, causal: bool
) -> Tensor | None:
    dx = empty_as(y, True)
    launch("softmax_backward", {"dx": dx}, y=y, dy=dy, scale=scale, log=log, causal=causal)
    return dx


@custom_op(returns="y", replays=True)
def sparsemax_forward(x: Tensor, causal: bool) -> Tensor:
    y = empty_as(x)
    launch("sparsemax_forward", {"y": y}, x=x, causal=causal)
    return y


@backward_of(sparsemax_forward, gradients="x", replays=True)
def sparsemax_backward(dy: Tensor, y: Tensor) -> Tensor | None:
    dx = empty_as(y, True)
    launch("sparsemax_backward", {"dx": dx}, y=y, dy=dy)
    return dx
