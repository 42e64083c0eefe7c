"""Frozen linear layers on one input, with LoRA adapters, as one autograd node."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stepfuse.errors import UnsupportedError
from stepfuse.hf import _adapted_launches as launches
from stepfuse.hf._second_order import differentiate, needs_formula
from stepfuse.torch._operators.int8_steps import Quantized, as_matrix
from stepfuse.torch._runtime.private import bare_apply, keeps_graph, may_be_recomputed, version_of

_HELD_BYTES = 512 << 10  # the most of one node's thin results that outlast a checkpoint


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    a: Tensor  # a and b are empty if it has no adapter
    b: Tensor
    projection: Tensor | None  # dropout(x) a^T; a's gradient then comes by way of this
    scaling: float
    int8_copy: Quantized


def run_layers(x: Tensor, layers: Sequence[Layer], int8: bool, is_last: bool) -> Sequence[Tensor]:
    """Each layer's result. `is_last` says that a checkpoint may end with them."""
    postponed: list[Any] | None = [] if is_last and may_be_recomputed() else None
    weights, biases, a, b, projections, scalings, copies = zip(*layers, strict=True)
    work = scalings, tuple(zip(*copies, strict=True)), int8, postponed
    results: Sequence[Tensor] = _apply(work, x, *weights, *biases, *a, *b, *projections)
    # A checkpoint stops repeating a block once the last tensor is saved, so it does not get here.
    if postponed:
        launches.multiply(*postponed)
    return results


def _formula(scalings: Sequence[float], x: Tensor, **inputs: Any) -> list[Tensor]:
    flat, results = [*inputs.values()], []
    for i, scaling in enumerate(scalings):
        weight, bias, a, b, projection = flat[i :: len(scalings)]
        y = nn.functional.linear(x, weight, bias)
        if len(a):
            projection = x @ a.to(x.dtype).T if projection is None else projection.to(x.dtype)
            y = y + scaling * projection @ b.to(x.dtype).T
        results.append(y)
    return results


def _versions(tensors: Sequence[Tensor | None]) -> list[int]:
    return [version_of(tensor) for tensor in tensors if tensor is not None]


def _viewable(tensor: Any) -> Any:
    """As the launches take it. A view that PyTorch makes costs as much as a launch."""
    return tensor if tensor is None or tensor.is_contiguous() else as_matrix(tensor)


class _Node(torch.autograd.Function):
    """Its inputs after x are each layer's weight, then each layer's bias, and so on."""

    @staticmethod
    def forward(ctx: Any, work: Any, x: Tensor, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        scalings, (weights_q, weight_scales, _, *ctx.transposed), int8, postponed = work
        layers, rows, thin_dtype = len(scalings), _viewable(x), launches.thin_dtype(x, int8)
        given = [p if p is None else as_matrix(p).to(thin_dtype) for p in inputs[-layers:]]
        flat = *inputs[:-layers], *given, *weights_q, *weight_scales
        options = launches.Forward(scalings, x.shape, int8, postponed is None)
        q, scale, *outputs = launches.forward(options, rows, *flat)
        if postponed is not None:
            postponed += scalings, rows, q, scale, *flat, *outputs
        projected = [
            own if p is None else p for p, own in zip(given, outputs[layers:], strict=True)
        ]

        # A checkpoint spends time on all that is saved, so parameters and small tensors are held.
        ctx.held = [t if type(t) is nn.Parameter else None for t in inputs]
        ctx.versions = _versions(ctx.held)
        ctx.options = options
        ctx.set_materialize_grads(False)
        # A recomputation never makes the postponed launches, so their results must be held.
        holds = postponed is not None or sum([p.nbytes for p in projected]) <= _HELD_BYTES
        ctx.thin, thin = ([scale, *projected], []) if holds else (None, [scale, *projected])
        others = [None if type(t) is nn.Parameter else t for t in inputs]
        ctx.save_for_backward(q if int8 else x, *thin, *others)
        return tuple(outputs[:layers])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        layers, (scalings, x_shape, _, _) = len(upstream), ctx.options
        (x_scale, *projected), others = ctx.thin or saved[: 1 + layers], saved[-len(ctx.held) :]
        if not keeps_graph():
            ctx.thin = None
        if _versions(ctx.held) != ctx.versions:
            raise RuntimeError(
                "a LoRA layer's weights were changed in place after its forward pass"
            )
        inputs = [o if held is None else held for held, o in zip(ctx.held, others, strict=True)]
        for_x, wanted = ctx.needs_input_grad[1], ctx.needs_input_grad[2:]
        if needs_formula(*upstream):
            if x_scale is not None:
                raise UnsupportedError("double backward is not supported through an INT8 layer")
            named = {"x": x} | {str(i): tensor for i, tensor in enumerate(inputs)}
            names = list(compress(named, [for_x, *wanted]))
            found = differentiate(partial(_formula, scalings), named, names, upstream)
            return None, *map(found.get, named)

        options = launches.Backward(scalings, x_shape, for_x, wanted[2 * layers :])
        flat = *map(_viewable, upstream), *inputs[:layers], *inputs[2 * layers :], *projected
        dx, *gradients = launches.backward(
            options, _viewable(x), x_scale, *flat, *chain(*ctx.transposed)
        )
        # Autograd converts the gradients of biases and projections to their tensors' dtypes.
        dbiases = [
            as_matrix(dy).sum(0, dtype=torch.float32) if for_bias and dy is not None else None
            for dy, for_bias in zip(upstream, wanted[layers:], strict=False)
        ]
        return None, dx, *[None] * layers, *dbiases, *gradients


_apply = bare_apply(_Node)
