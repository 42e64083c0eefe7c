"""Multi-token attention: a convolution over causal attention weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfuse._shapes import convolved_length
from stepfuse.errors import InvalidArgumentError
from stepfuse.torch._arguments import as_parameter
from stepfuse.torch._autograd import Gradients, backward_of
from stepfuse.torch._custom_op import custom_op, fields
from stepfuse.torch._launch import empty_as, empty_shaped, launch

Pair = int | Sequence[int]


class _Convolution(NamedTuple):
    weight: Tensor
    sparse: bool
    groups: int
    stride_height: int
    stride_width: int
    padding_height: int
    padding_width: int
    dilation_height: int
    dilation_width: int


@custom_op(returns="y probabilities", options=_Convolution)
def multi_token_attention_forward(
    scores: Tensor, bias: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    conv = _Convolution(*options)
    channels, _, height, _ = conv.weight.shape
    length = convolved_length(
        scores.shape[2], height, conv.stride_height, conv.padding_height, conv.dilation_height
    )
    y, probabilities = scores.new_empty(scores.shape[0], channels, length, length), empty_as(scores)
    outputs = {"y": y, "probabilities": probabilities}
    launch("multi_token_attention_forward", outputs, scores=scores, bias=bias, **conv._asdict())
    return y, probabilities


@backward_of(multi_token_attention_forward, gradients="scores weight bias")
def multi_token_attention_backward(
    dy: Tensor,
    probabilities: Tensor,
    bias_dtype: torch.dtype | None,
    wanted: Sequence[bool],
    *options: Any,
) -> Gradients:
    inputs = fields(_Convolution, options)
    outputs = {
        "dscores": empty_as(probabilities, wanted[0]),
        "dweight": empty_as(inputs["weight"], wanted[1]),
        "dbias": empty_shaped(dy, dy.shape[1:2], bias_dtype, wanted[2]),
    }
    launch("multi_token_attention_backward", outputs, dy=dy, probabilities=probabilities, **inputs)
    return tuple(outputs.values())


def multi_token_attention(
    scores: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    sparse: bool = False,
) -> Tensor:
    """`conv2d(softmax(scores, -1, causal=True), weight, bias, ...).tril()`, in scores' dtype.

    `scores` is [batch, channels, length, length], and the result must be square too. `sparse` takes
    sparsemax in place of softmax. Padding is symmetric, so an output row can read later rows.
    """
    if scores.dim() != 4 or weight.dim() != 4:
        raise InvalidArgumentError(
            f"scores and weight have shapes {list(scores.shape)} and {list(weight.shape)},"
            " expected [batch, channels, length, length]"
            " and [out_channels, channels / groups, height, width]"
        )
    return multi_token_attention_forward(
        scores,
        as_parameter(bias, scores),
        as_parameter(weight, scores),
        sparse,
        groups,
        *as_pair("stride", stride, least=1),
        *as_pair("padding", padding, least=0),
        *as_pair("dilation", dilation, least=1),
    )[0]


def as_pair(name: str, value: Pair, least: int) -> Sequence[int]:
    """For the height and the width."""
    pair = value if isinstance(value, (tuple, list)) else (value, value)
    if len(pair) != 2 or not all(isinstance(size, int) and size >= least for size in pair):
        raise InvalidArgumentError(
            f"{name} is {value!r}, expected one or two integers from {least} up"
        )
    return pair
