"""KL divergence."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

from stepfuse.errors import InvalidArgumentError
from stepfuse.torch._arguments import autocast_dtype, promote, refuse
from stepfuse.torch._autograd import Gradients, backward_of
from stepfuse.torch._custom_op import custom_op, fields
from stepfuse.torch._launch import empty_as, empty_floats, launch

DivergenceReduction = Literal["mean", "batchmean", "sum", "none"]


class _Options(NamedTuple):
    row_mask: Tensor | None
    reduction: str
    log_target: bool


@custom_op(returns="loss", options=_Options)
def kl_div_forward(x: Tensor, target: Tensor, *options: Any) -> Tensor:
    inputs = fields(_Options, options)
    loss = empty_as(x) if inputs["reduction"] == "none" else empty_floats(x, ())
    launch("kl_div_forward", {"loss": loss}, x=x, target=target, **inputs)
    return loss


@backward_of(kl_div_forward, gradients="x target", only_for={"x": "target"})
def kl_div_backward(
    dloss: Tensor, x: Tensor | None, target: Tensor, wanted: Sequence[bool], *options: Any
) -> Gradients:
    inputs = fields(_Options, options)
    inputs["delement_loss" if inputs["reduction"] == "none" else "dloss"] = dloss
    dx, dtarget = empty_as(target, wanted[0]), empty_as(target, wanted[1])
    launch("kl_div_backward", {"dx": dx, "dtarget": dtarget}, target=target, x=x, **inputs)
    return dx, dtarget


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
        return kl_div_forward(input[None], target[None], row_mask, reduction, log_target).squeeze()
    return kl_div_forward(input, target, row_mask, reduction, log_target)
