"""Frozen linear layers on one input, with LoRA adapters, as one autograd node."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stepfuse._shapes import padded
from stepfuse.errors import UnsupportedError
from stepfuse.hf import _adapted_launches as launches
from stepfuse.hf._second_order import differentiate, needs_formula
from stepfuse.torch._operators.int8_steps import Quantized, as_matrix
from stepfuse.torch._runtime.outputs import empty_as
from stepfuse.torch._runtime.private import bare_apply, may_be_recomputed, version_of


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    a: Tensor  # a and b are empty if it has no adapter
    b: Tensor
    projection: Tensor | None  # dropout(x) a^T; a's gradient then comes by way of this
    scaling: float
    int8_copy: Quantized


_TENSORS = Layer._fields.index("scaling")


def run_layers(x: Tensor, layers: Sequence[Layer], int8: bool, is_last: bool) -> Sequence[Tensor]:
    """Each layer's result. `is_last` says that a checkpoint may end with them."""
    postponed: list[Any] | None = [] if is_last and may_be_recomputed() else None
    inputs = [tensor for layer in layers for tensor in layer[:_TENSORS]]
    results: Sequence[Tensor] = _apply((layers, int8, postponed), x, *inputs)
    # A checkpoint stops repeating a block once the last tensor is saved, so it does not get here.
    if postponed:
        launches.forward(*postponed)
    return results


def _formula(scalings: Sequence[float], x: Tensor, **inputs: Any) -> list[Tensor]:
    flat, results = [*inputs.values()], []
    for i, scaling in enumerate(scalings):
        weight, bias, a, b, projection = flat[i * _TENSORS : (i + 1) * _TENSORS]
        y = nn.functional.linear(x, weight, bias)
        if len(a):
            projection = x @ a.to(x.dtype).T if projection is None else projection.to(x.dtype)
            y = y + scaling * projection @ b.to(x.dtype).T
        results.append(y)
    return results


def _versions(tensors: Sequence[Tensor | None]) -> list[int]:
    return [version_of(tensor) for tensor in tensors if tensor is not None]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: Any, x: Tensor, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        layers, int8, postponed = work
        rows = as_matrix(x)
        (count, width), leading = rows.shape, x.shape[:-1]
        q = rows.new_empty((count, *padded([width])), dtype=torch.int8) if int8 else None
        scale = rows.new_empty(count, dtype=torch.float32) if int8 else None
        thin_dtype = torch.bfloat16 if int8 else x.dtype

        results, kept = [], []
        flat: list[Tensor | None] = []
        for weight, bias, a, b, projection, _scaling, copy in layers:
            if projection is not None:
                projection = as_matrix(projection).to(thin_dtype)
            y = rows.new_empty((*leading, weight.shape[0]))
            projected = rows.new_empty((count, a.shape[0]), dtype=thin_dtype)
            flat += weight, bias, a, b, projection, copy.q, copy.scale, y, projected
            results.append(y)
            kept.append(projected if projection is None else projection)

        scalings = tuple(layer.scaling for layer in layers)
        if postponed is None:
            launches.forward(launches.Forward(scalings, int8), rows, q, scale, *flat)
        else:
            if int8:
                launches.forward(launches.Forward((), True), rows, q, scale)
            postponed += launches.Forward(scalings, False), rows, q, scale, *flat

        # Parameters are held and not saved, since a checkpoint spends time on all that is saved.
        ctx.held = [t if type(t) is nn.Parameter else None for t in inputs]
        ctx.versions = _versions(ctx.held)
        ctx.x_shape, ctx.scalings = x.shape, scalings
        ctx.int8_copies = [layer.int8_copy for layer in layers]
        ctx.set_materialize_grads(False)
        # A recomputation never makes the postponed launches, so their thin results are held too.
        ctx.kept, kept = (None, kept) if postponed is None else (kept, [])
        others = [None if type(t) is nn.Parameter else t for t in inputs]
        ctx.save_for_backward(q if int8 else x, scale, *kept, *others)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        x, x_scale, *saved = ctx.saved_tensors
        kept, others = ctx.kept or saved[: len(upstream)], saved[-len(ctx.held) :]
        if _versions(ctx.held) != ctx.versions:
            raise RuntimeError(
                "a LoRA layer's weights were changed in place after its forward pass"
            )
        inputs = [o if held is None else held for held, o in zip(ctx.held, others, strict=True)]
        _, for_x, *wanted = ctx.needs_input_grad
        if needs_formula(*upstream):
            if x_scale is not None:
                raise UnsupportedError("double backward is not supported through an INT8 layer")
            named = {"x": x} | {str(i): tensor for i, tensor in enumerate(inputs)}
            names = list(compress(named, [for_x, *wanted]))
            found = differentiate(partial(_formula, ctx.scalings), named, names, upstream)
            return None, *map(found.get, named)

        dx, scalings = None, []
        flat: list[Tensor | None] = []
        gradients: list[Tensor | None] = []
        for i, dy in enumerate(upstream):
            if dy is None:
                gradients += [None] * _TENSORS
                continue
            own = slice(i * _TENSORS, (i + 1) * _TENSORS)
            weight, _, a, b, projection = inputs[own]
            _, for_bias, for_a, for_b, _ = wanted[own]
            dy, projected = as_matrix(dy), kept[i]
            if for_x and dx is None:
                dx = dy.new_empty(ctx.x_shape)
            da, db = empty_as(a, for_a and projection is None), empty_as(b, for_b)
            dprojected = None if projection is None else torch.empty_like(projected)
            scalings.append(ctx.scalings[i])
            flat += dy, weight, a, b, projected, *ctx.int8_copies[i][3:], da, db, dprojected
            # Autograd converts these two to their tensors' dtypes.
            dbias = dy.sum(0, dtype=torch.float32) if for_bias else None
            dprojection = None if dprojected is None else dprojected.view(projection.shape)
            gradients += None, dbias, da, db, dprojection
        if scalings:
            launches.backward(tuple(scalings), as_matrix(x), x_scale, dx, *flat)
        return None, dx, *gradients


_apply = bare_apply(_Node)
