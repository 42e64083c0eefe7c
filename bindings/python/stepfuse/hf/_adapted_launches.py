"""The launches of frozen linear layers on one input, with LoRA adapters.

Each function takes its tensors in one flat list, so that it can be replayed.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from stepfuse.torch._operators.int8_steps import quantize
from stepfuse.torch._runtime.launch import View, launch
from stepfuse.torch._runtime.replay import replayed


def _as_rows(tensor: Tensor) -> View:
    """Of a contiguous tensor."""
    width = tensor.shape[-1]
    return tensor, (tensor.numel() // width, width), (width, 1)


def _by_layer(scalings: Sequence[float], flat: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    size = len(flat) // max(len(scalings), 1)
    return ((scaling, *flat[i * size : (i + 1) * size]) for i, scaling in enumerate(scalings))


def _adapter(a: Tensor, b: Tensor, scaling: float) -> dict[str, Any]:
    """A layer with no adapter has empty ones."""
    return {"a": a, "b": b, "scaling": scaling, "unadapted": int(len(a) == 0)}


class Forward(NamedTuple):
    scalings: tuple[float, ...]
    quantizes_x: bool


@replayed
def forward(options: Forward, x: Tensor, q: Tensor | None, scale: Any, *flat: Any) -> None:
    """In INT8 if there is a `q` for x. A weight with no INT8 copy is then quantised here."""
    if options.quantizes_x:
        launch("int8_quantize", {"q": q, "scale": scale}, x=x)
    for scaling, *layer in _by_layer(options.scalings, flat):
        weight, bias, a, b, projection, weight_q, weight_scale, y, projected = layer
        outputs = {"y": _as_rows(y), "projected": projected}
        inputs = _adapter(a, b, scaling) | {"bias": bias, "projection": projection}
        if q is None:
            launch("lora_linear_forward", outputs, x=x, weight=weight, **inputs)
            continue
        if weight_q is None:
            weight_q, weight_scale, *_ = quantize(weight, by_row=True, by_column=False)
        inputs |= {"weight_q": weight_q, "weight_scale": weight_scale}
        launch("int8_lora_linear_forward", outputs, q=q, scale=scale, **inputs)


@replayed
def backward(
    scalings: tuple[float, ...], x: Tensor, x_scale: Tensor | None, dx: Tensor | None, *flat: Any
) -> None:
    """In INT8 if x has a scale. The layers' shares of dx are summed by the products themselves."""
    dx_rows, dsum = None if dx is None else _as_rows(dx), None
    for scaling, *layer in _by_layer(scalings, flat):
        dy, weight, a, b, projected, transposed, weight_scale, da, db, dprojected = layer
        outputs = {"dx": dx_rows, "da": da, "db": db, "dprojected": dprojected}
        inputs = _adapter(a, b, scaling)
        inputs |= {"projected": projected, "dsum": dsum}
        dsum = dx_rows
        if x_scale is None:
            launch("lora_linear_backward", outputs, dy=dy, x=x, weight=weight, **inputs)
            continue
        q, scale, *_ = quantize(dy, by_row=True, by_column=False)
        if transposed is None:
            *_, transposed, weight_scale = quantize(weight, by_row=False, by_column=dx is not None)
        inputs |= {"x_q": x, "x_scale": x_scale}
        inputs |= {"weight_transposed": transposed, "weight_scale": weight_scale}
        launch("int8_lora_linear_backward", outputs, q=q, scale=scale, **inputs)
