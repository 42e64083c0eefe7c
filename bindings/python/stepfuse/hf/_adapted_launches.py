"""The outputs and launches of frozen linear layers on one input, with LoRA adapters.

So that it can be replayed, each function takes and gives its tensors in one flat tuple: every
layer's first tensor, then every layer's second, and so on. Any that is not a matrix is contiguous.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfuse.torch._operators.int8_steps import as_matrix, empty_quantized, quantize
from stepfuse.torch._runtime.launch import View, launch
from stepfuse.torch._runtime.outputs import empty_as
from stepfuse.torch._runtime.replay import replayed

Scalings = tuple[float, ...]
Tensors = tuple[Any, ...]


def thin_dtype(x: Tensor, int8: bool) -> torch.dtype:
    """Of the products that are as wide as the rank."""
    return torch.bfloat16 if int8 else x.dtype


def _as_rows(tensor: Tensor | None) -> Tensor | View | None:
    if tensor is None or tensor.dim() == 2:
        return tensor
    width = tensor.shape[-1]
    return tensor, (tensor.numel() // width, width), (width, 1)


def _quantized_rows(x: Tensor) -> Tensors:
    q, scale, *_ = empty_quantized(as_matrix(x), x.shape[-1], by_row=True)
    launch("int8_quantize", {"q": q, "scale": scale}, x=_as_rows(x))
    return q, scale


def _adapter(a: Tensor, b: Tensor, scaling: float) -> dict[str, Any]:
    """A layer with no adapter has empty ones."""
    return {"a": a, "b": b, "scaling": scaling, "unadapted": int(len(a) == 0)}


def _multiply(scalings: Scalings, x: Tensor, q: Tensor | None, scale: Any, *flat: Any) -> None:
    """In INT8 if there is a `q` for x. A weight with no INT8 copy is then quantised here."""
    for i, scaling in enumerate(scalings):
        weight, bias, a, b, projection, weight_q, weight_scale, y, projected = flat[
            i :: len(scalings)
        ]
        outputs = {"y": _as_rows(y), "projected": projected}
        inputs = _adapter(a, b, scaling) | {"bias": bias, "projection": projection}
        if q is None:
            launch("lora_linear_forward", outputs, x=_as_rows(x), weight=weight, **inputs)
            continue
        if weight_q is None:
            weight_q, weight_scale, *_ = quantize(weight, by_row=True, by_column=False)
        inputs |= {"weight_q": weight_q, "weight_scale": weight_scale}
        launch("int8_lora_linear_forward", outputs, q=q, scale=scale, **inputs)


multiply = replayed(_multiply)


class Forward(NamedTuple):
    scalings: Scalings
    x_shape: Sequence[int]
    int8: bool
    multiplies: bool  # or leaves that to a later call of `multiply`


@replayed
def forward(options: Forward, x: Tensor, *flat: Any) -> Tensors:
    """Returns x's `q` and `scale`, and then each layer's `y` and `projected`."""
    scalings, x_shape, int8, multiplies = options
    layers, rows = len(scalings), x.numel() // x.shape[-1]
    q, scale = _quantized_rows(x) if int8 else (None, None)
    outputs = [x.new_empty((*x_shape[:-1], len(weight))) for weight in flat[:layers]]
    for a in flat[2 * layers : 3 * layers]:
        outputs.append(x.new_empty((rows, len(a)), dtype=thin_dtype(x, int8)))
    if multiplies:
        _multiply(scalings, x, q, scale, *flat, *outputs)
    return q, scale, *outputs


class Backward(NamedTuple):
    scalings: Scalings
    x_shape: Sequence[int]
    for_x: bool
    wanted: tuple[bool, ...]  # for each layer's a, b and projection


@replayed
def backward(options: Backward, x: Tensor, x_scale: Tensor | None, *flat: Any) -> Tensors:
    """Returns dx, and then the gradients in `wanted`. It is in INT8 if x has a scale."""
    scalings, x_shape, for_x, wanted = options
    layers, dx = len(scalings), None
    gradients: list[Tensor | None] = [None] * len(wanted)
    for i, scaling in enumerate(scalings):
        dy, weight, a, b, projection, projected, transposed, weight_scale = flat[i::layers]
        if dy is None:
            continue
        for_a, for_b, _ = wanted[i::layers]
        # The layers' shares of dx are summed by the products themselves.
        dsum, dx = dx, dy.new_empty(x_shape) if for_x and dx is None else dx
        da, db = empty_as(a, for_a and projection is None), empty_as(b, for_b)
        dprojection = None if projection is None else projected.new_empty(projection.shape)
        gradients[i::layers] = da, db, dprojection
        outputs = {"dx": _as_rows(dx), "da": da, "db": db, "dprojected": _as_rows(dprojection)}
        inputs = _adapter(a, b, scaling)
        inputs |= {"projected": projected, "dsum": _as_rows(dsum)}
        if x_scale is None:
            inputs |= {"x": _as_rows(x), "weight": weight}
            launch("lora_linear_backward", outputs, dy=_as_rows(dy), **inputs)
            continue
        q, scale = _quantized_rows(dy)
        if transposed is None:
            *_, transposed, weight_scale = quantize(weight, by_row=False, by_column=for_x)
        inputs |= {"x_q": x, "x_scale": x_scale}
        inputs |= {"weight_transposed": transposed, "weight_scale": weight_scale}
        launch("int8_lora_linear_backward", outputs, q=q, scale=scale, **inputs)
    return dx, *gradients
