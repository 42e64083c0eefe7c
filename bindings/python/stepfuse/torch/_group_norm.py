"""Group norm."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stepfuse.torch._arguments import as_parameter
from stepfuse.torch._autograd import Gradients, backward_of
from stepfuse.torch._custom_op import custom_op
from stepfuse.torch._launch import empty_as, empty_floats, launch


@custom_op(returns="y mean rstd")
def group_norm_forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    y = _empty_in_layout_of(x)
    statistics = (*x.shape[:1], max(groups, 0))
    mean, rstd = empty_floats(x, statistics), empty_floats(x, statistics)
    outputs = {"y": y, "mean": mean, "rstd": rstd}
    launch("group_norm_forward", outputs, x=x, weight=weight, bias=bias, groups=groups, eps=eps)
    return y, mean, rstd


@backward_of(group_norm_forward, gradients="x weight bias")
def group_norm_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    groups: int,
    bias_dtype: torch.dtype | None,
    wanted: Sequence[bool],
) -> Gradients:
    if _is_channels_last(x) and not _is_channels_last(dy):
        dy = _empty_in_layout_of(x).copy_(dy)
    dx = _empty_in_layout_of(x) if wanted[0] else None
    dweight = empty_as(weight, wanted[1])
    dbias = x.new_empty(x.shape[1], dtype=bias_dtype) if wanted[2] else None
    outputs = {"dx": dx, "dweight": dweight, "dbias": dbias}
    launch(
        "group_norm_backward",
        outputs,
        x=x,
        dy=dy,
        weight=weight,
        mean=mean,
        rstd=rstd,
        groups=groups,
    )
    return dx, dweight, dbias


def _is_channels_last(x: Tensor) -> bool:
    """Whether each sample is dense with its channels innermost, and not also the other way."""
    if x.is_contiguous() or x.dim() < 3:
        return False
    sample = x[:1]
    return not sample.is_contiguous() and sample.movedim(1, -1).is_contiguous()


def _empty_in_layout_of(x: Tensor) -> Tensor:
    if not _is_channels_last(x):
        return empty_as(x)
    order = (0, *range(2, x.dim()), 1)
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.group_norm`. A channels-last input gives a channels-last result."""
    weight, bias = as_parameter(weight, input), as_parameter(bias, input)
    return group_norm_forward(input, weight, bias, num_groups, eps)[0]
