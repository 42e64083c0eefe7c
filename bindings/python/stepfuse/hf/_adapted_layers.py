"""Frozen linear layers on one input, with LoRA adapters, as one autograd node."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stepfuse.errors import UnsupportedError
from stepfuse.hf._second_order import differentiate, needs_formula
from stepfuse.torch._operators.int8_steps import Quantized, as_matrix, empty_rows, quantize
from stepfuse.torch._runtime.launch import launch
from stepfuse.torch._runtime.outputs import empty_as
from stepfuse.torch._runtime.private import may_be_recomputed


class Tensors(NamedTuple):
    """One layer's. It may have no adapter."""

    weight: Tensor
    bias: Tensor | None
    a: Any = None
    b: Any = None
    projection: Tensor | None = None  # dropout(x) a^T; a's gradient then comes by way of this


class Layer(NamedTuple):
    tensors: Tensors
    scaling: float = 0.0
    int8_copy: Quantized | None = None


def run_layers(x: Tensor, layers: Sequence[Layer], int8: bool, is_last: bool) -> list[Tensor]:
    """Each layer's result. `is_last` says that a checkpoint may end with them."""
    work = _Work(layers, int8, is_last and may_be_recomputed())
    results = _Node.apply(work, x, *(t for layer in layers for t in layer.tensors))  # type: ignore[no-untyped-call]
    # A checkpoint stops repeating a block once the last tensor is saved, so it does not get here.
    if work.is_late:
        work.multiply([y.data for y in results])
    return list(results)


class _Work:
    """The forward pass."""

    def __init__(self, layers: Sequence[Layer], int8: bool, is_late: bool) -> None:
        self.layers, self.int8, self.is_late = layers, int8, is_late

    def prepare(self, rows: Tensor) -> list[Tensor | None]:
        """Returns what the backward pass needs of x, and then each adapter's `projected`."""
        self.x: tuple[Any, Any]
        self.x = quantize(rows, by_row=True, by_column=False)[:2] if self.int8 else (rows, None)
        dtype = torch.bfloat16 if self.int8 else rows.dtype
        self.given: list[Tensor | None] = []
        self.projected: list[Tensor | None] = []
        kept: list[Tensor | None] = []
        for _, _, a, _, given in (layer.tensors for layer in self.layers):
            if given is None and a is not None and self.is_late:
                given = rows @ a.to(rows.dtype).T
            given = None if given is None else as_matrix(given).to(dtype)
            projected = (
                None if a is None else rows.new_empty((rows.shape[0], a.shape[0]), dtype=dtype)
            )
            self.given.append(given)
            self.projected.append(projected)
            kept.append(projected if given is None else given)
        return [*self.x, *kept]

    @torch.no_grad()
    def multiply(self, results: Sequence[Tensor]) -> None:
        x, scale = self.x
        operands: dict[str, Any]
        for layer, result, given, projected in zip(
            self.layers, results, self.given, self.projected, strict=True
        ):
            width = result.shape[-1]
            y = result, (x.shape[0], width), (width, 1)
            weight, bias, a, b, _ = layer.tensors
            outputs = {"y": y, "projected": projected}
            adapter = {"a": a, "b": b, "projection": given, "scaling": layer.scaling, "bias": bias}
            if self.int8:
                w = layer.int8_copy or quantize(weight, by_row=True, by_column=False)
                if a is None:
                    operands = {"a": x, "a_scale": scale, "b": w.q, "b_scale": w.scale}
                    launch("int8_matmul", {"out": y}, **operands, bias=bias)
                else:
                    operands = {"q": x, "scale": scale, "weight_q": w.q, "weight_scale": w.scale}
                    launch("int8_lora_linear_forward", outputs, **operands, **adapter)
            elif a is not None:
                launch("lora_linear_forward", outputs, x=x, weight=weight, **adapter)
            elif bias is None:
                torch.mm(x, weight.T, out=as_matrix(result))
            else:
                torch.addmm(bias, x, weight.T, out=as_matrix(result))


def _by_layer(flat: Sequence[Any]) -> list[Tensors]:
    size = len(Tensors._fields)
    return [Tensors(*flat[first : first + size]) for first in range(0, len(flat), size)]


def _formula(scalings: list[float], x: Tensor, **flat: Any) -> list[Tensor]:
    results = []
    for (weight, bias, a, b, given), scaling in zip(
        _by_layer([*flat.values()]), scalings, strict=True
    ):
        y = nn.functional.linear(x, weight, bias)
        if a is not None:
            y = (
                y
                + scaling
                * (x @ a.to(x.dtype).T if given is None else given.to(x.dtype))
                @ b.to(x.dtype).T
            )
        results.append(y)
    return results


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: _Work, x: Tensor, *flat: Tensor | None) -> tuple[Tensor, ...]:
        values, scale, *projected = work.prepare(as_matrix(x))
        results = tuple(empty_rows(x, layer.tensors.weight.shape[0]) for layer in work.layers)
        if not work.is_late:
            work.multiply(results)
        ctx.int8, ctx.x_shape = work.int8, x.shape
        ctx.scalings = [layer.scaling for layer in work.layers]
        ctx.int8_copies = [layer.int8_copy for layer in work.layers]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(values if work.int8 else x, scale, *projected, *flat)
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        x, x_scale, *saved = ctx.saved_tensors
        projected, flat = saved[: len(upstream)], saved[len(upstream) :]
        if needs_formula(*upstream):
            if ctx.int8:
                raise UnsupportedError(
                    "an INT8 layer has no second derivative: double backward is not supported"
                )
            inputs = {"x": x} | {str(i): tensor for i, tensor in enumerate(flat)}
            names = list(compress(inputs, ctx.needs_input_grad[1:]))
            found = differentiate(partial(_formula, ctx.scalings), inputs, names, upstream)
            return None, *map(found.get, inputs)

        x = as_matrix(x)
        dx: Tensor | None = None
        gradients: list[Tensor | None] = []
        for i, (tensors, wanted) in enumerate(
            zip(_by_layer(flat), _by_layer(ctx.needs_input_grad[2:]), strict=True)
        ):
            if (dy := upstream[i]) is None:
                gradients += [None] * len(tensors)
                continue
            dy, dsum = as_matrix(dy), dx
            if ctx.needs_input_grad[1] and dx is None:
                dx = empty_rows(dy, ctx.x_shape[-1])
            layer = Layer(tensors, ctx.scalings[i], ctx.int8_copies[i])
            gradients += _backward(layer, wanted, dy, x, x_scale, projected[i], dx, dsum)
        return None, None if dx is None else dx.view(ctx.x_shape), *gradients


def _backward(
    layer: Layer,
    wanted: Tensors,
    dy: Tensor,
    x: Tensor,
    x_scale: Tensor | None,
    projected: Any,
    dx: Tensor | None,
    dsum: Tensor | None,
) -> list[Tensor | None]:
    """Writes dx, and returns the gradients of the layer's tensors. Only INT8 has `x_scale`."""
    weight, _, a, b, given = layer.tensors
    da, db = empty_as(a, bool(wanted.a) and given is None), empty_as(b, bool(wanted.b))
    dprojected = None if given is None else torch.empty_like(projected)
    outputs = {"dx": dx, "da": da, "db": db, "dprojected": dprojected}
    adapter = {"a": a, "b": b, "projected": projected, "scaling": layer.scaling, "dsum": dsum}
    if x_scale is not None:
        q, scale, *_ = quantize(dy, by_row=True, by_column=False)
        copy = layer.int8_copy or quantize(weight, by_row=False, by_column=dx is not None)
        w, w_scale = copy.q_transposed, copy.scale_transposed
        if a is not None:
            operands: dict[str, Any] = {
                "x_q": x,
                "x_scale": x_scale,
                "weight_transposed": w,
                "weight_scale": w_scale,
            }
            launch("int8_lora_linear_backward", outputs, q=q, scale=scale, **operands, **adapter)
        elif dx is not None:
            launch(
                "int8_matmul", {"out": dx}, a=q, a_scale=scale, b=w, b_scale=w_scale, addend=dsum
            )
    elif a is not None:
        launch("lora_linear_backward", outputs, dy=dy, x=x, weight=weight, **adapter)
    elif dx is not None:
        dx.addmm_(dy, weight, beta=0 if dsum is None else 1)
    # Autograd converts these two to their tensors' dtypes.
    dbias = dy.sum(0, dtype=torch.float32) if wanted.bias else None
    dgiven = None if given is None or dprojected is None else dprojected.view(given.shape)
    return [None, dbias, da, db, dgiven]
