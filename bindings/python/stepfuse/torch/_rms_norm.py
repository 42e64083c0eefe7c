"""RMSNorm, alone and after a residual add."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

from stepfuse.errors import InvalidArgumentError
from stepfuse.torch._arguments import as_parameter, promote
from stepfuse.torch._autograd import Gradients, backward_of
from stepfuse.torch._custom_op import custom_op, fields
from stepfuse.torch._launch import empty_as, empty_floats, launch

Rounding = Literal["once", "llama"]


class _Gain(NamedTuple):
    weight: Tensor | None
    weight_offset: float
    rounding: str


@custom_op(returns="y rstd", options=_Gain)
def rms_norm_forward(x: Tensor, eps: float | None, *gain: Any) -> tuple[Tensor, Tensor]:
    y, rstd = empty_as(x), empty_floats(x, x.shape[:-1])
    launch(
        "rms_norm_forward",
        {"y": y, "rstd": rstd},
        max_workspace_bytes=0,
        x=x,
        eps=eps,
        **fields(_Gain, gain),
    )
    return y, rstd


@backward_of(rms_norm_forward, gradients="x weight")
def rms_norm_backward(
    dy: Tensor, x: Tensor, rstd: Tensor, wanted: Sequence[bool], *gain: Any
) -> Gradients:
    return _gradients(wanted, x=x, dy=dy, rstd=rstd, **fields(_Gain, gain))


@custom_op(returns="y total rstd", options=_Gain)
def add_rms_norm_forward(
    x: Tensor, residual: Tensor, eps: float | None, *gain: Any
) -> tuple[Tensor, Tensor, Tensor]:
    y, total, rstd = empty_as(x), empty_as(x), empty_floats(x, x.shape[:-1])
    outputs = {"y": y, "sum": total, "rstd": rstd}
    launch(
        "rms_norm_forward",
        outputs,
        max_workspace_bytes=0,
        x=x,
        residual=residual,
        eps=eps,
        **fields(_Gain, gain),
    )
    return y, total, rstd


@backward_of(add_rms_norm_forward, gradients="x,residual weight")
def add_rms_norm_backward(
    dy: Tensor | None,
    dtotal: Tensor | None,
    total: Tensor,
    rstd: Tensor,
    wanted: Sequence[bool],
    *gain: Any,
) -> Gradients:
    if dy is None:
        return dtotal.clone() if dtotal is not None and wanted[0] else None, None
    return _gradients(wanted, x=total, dy=dy, dsum=dtotal, rstd=rstd, **fields(_Gain, gain))


def _gradients(wanted: Sequence[bool], **inputs: Any) -> Gradients:
    dx, dweight = empty_as(inputs["x"], wanted[0]), empty_as(inputs["weight"], wanted[1])
    launch("rms_norm_backward", {"dx": dx, "dweight": dweight}, **inputs)
    return dx, dweight


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
) -> Tensor:
    """`torch.nn.functional.rms_norm`, with a gain of `weight_offset + weight`.

    `rounding="llama"` rounds the normalised value before the gain, as Llama and Qwen do in
    transformers. `eps` defaults to 2^-23.
    """
    x, weight = _as_rows(input, normalized_shape, weight)
    y = rms_norm_forward(x, eps, weight, weight_offset, rounding)[0]
    return y if x is input else y.view(input.shape)


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
) -> tuple[Tensor, Tensor]:
    """`rms_norm(input + residual, ...)` and that sum, in one pass. The two have one shape."""
    if residual.shape != input.shape:
        raise InvalidArgumentError(
            f"residual has shape {list(residual.shape)}, expected input's {list(input.shape)}"
        )
    if residual.dtype != input.dtype:  # an fp32 stream beside a 16-bit branch, under autocast
        input, residual = promote(input, residual)
    x, weight = _as_rows(input, normalized_shape, weight)
    if x is not input:
        residual = residual.reshape(x.shape)
    y, total, _ = add_rms_norm_forward(x, residual, eps, weight, weight_offset, rounding)
    return (y, total) if x is input else (y.view(input.shape), total.view(input.shape))


def _as_rows(
    input: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The input and the weight, with the normalised dimensions merged into one."""
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape:
        raise InvalidArgumentError(
            f"normalized_shape is {list(shape)}, expected the end of input's {list(input.shape)}"
        )
    weight = as_parameter(weight, input)
    if len(shape) == 1:
        return input, weight
    if weight is not None and weight.shape != shape:
        raise InvalidArgumentError(f"weight has shape {list(weight.shape)}, expected {list(shape)}")
    return input.flatten(-len(shape)), None if weight is None else weight.flatten()
