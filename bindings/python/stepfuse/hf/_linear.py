"""The blocks' linear layers in INT8: each alone, or several in one operator."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from stepfuse._shapes import ROTATED_RUN
from stepfuse.hf import _int8_base
from stepfuse.hf._forwards import Patch, count, replacement_of_one_input, runs_only
from stepfuse.hf._fusable import are_fusable
from stepfuse.hf._premises import Premises
from stepfuse.hf._probe import MismatchError
from stepfuse.torch._operators.int8 import int8_linear, int8_mlp_forward, int8_qkv_forward, trains
from stepfuse.torch._runtime.arguments import autocast, autocast_dtype
from stepfuse.torch._runtime.bypass import TORCH, as_in_forward, is_stock
from stepfuse.torch._runtime.private import has_stock_linear, in_function_forward

Precision = Literal["int8", "int8-backward"]


def linear_children(module: nn.Module) -> dict[str, Any]:
    """Those that have a linear layer's sizes, as adapters and quantised layers do too."""
    return {
        name: child
        for name, child in module.named_children()
        if all(type(getattr(child, size, None)) is int for size in ("in_features", "out_features"))
    }


def premises_of_linear(layer: nn.Module) -> Premises:
    """Raises unless it runs PyTorch's own code."""
    kind = type(layer)
    if kind.forward is not nn.Linear.forward:
        raise MismatchError(f"its class, {kind.__name__}, has a forward method of its own")
    if not (is_stock(kind.forward, TORCH, "Linear.forward") and has_stock_linear()):
        raise MismatchError("something else has replaced PyTorch's linear layer")
    return Premises(kind, [(None, "forward"), (nn.functional, "linear")])


def recognize_linear(layer: nn.Module, precision: Precision) -> Patch:
    return Patch(linear_forward, precision, premises_of_linear(layer))


def is_training(layer: nn.Module) -> bool:
    """A reentrant checkpoint's first pass records nothing, but must match its recomputation."""
    return layer.training or torch.is_grad_enabled() or in_function_forward()


def _is_backward_only(layer: Any) -> bool:
    precision: Precision = layer._stepfuse.plan
    return precision == "int8-backward"


def fits_weight(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Dtypes that PyTorch would refuse to multiply are left for it to refuse."""
    parameters = [weight] if bias is None else [weight, bias]
    return are_fusable(x, *parameters) and (
        all(p.dtype == x.dtype for p in parameters) or autocast_dtype(x) is not None
    )


@replacement_of_one_input
def linear_forward(self: Any, input: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        _int8_base.forget(self)  # any adapter has been merged or removed
    weight, bias = self.weight, self.bias  # a parametrization runs at every read
    if is_training(self) and fits_weight(input, weight, bias):
        count(self._stepfuse.calls, "linear")
        return int8_linear(input, weight, bias, backward_only=_is_backward_only(self))
    return nn.functional.linear(input, weight, bias)


def _can_share(owner: nn.Module, x: Tensor, layers: Sequence[Any]) -> bool:
    """Whether calling the layers would do nothing but run them, all in the same INT8 mode."""
    return as_in_forward(owner, "int8", _run_alike, x, layers)


def _run_alike(x: Tensor, layers: Sequence[Any]) -> bool:
    return all(
        type(layer) is nn.Linear
        and is_training(layer)
        and runs_only(layer, linear_forward)
        and _is_backward_only(layer) == _is_backward_only(layers[0])
        and fits_weight(x, layer.weight, layer.bias)
        for layer in layers
    )


def int8_qkv(attention: Any, x: Tensor, layers: Sequence[Any]) -> Sequence[Tensor] | None:
    """The three projections, or None if their layers must be called."""
    if len(layers) != 3 or not _can_share(attention, x, layers):
        return None
    count(attention._stepfuse.calls, "linear", 3)
    q, k, v = layers
    parameters = q.weight, q.bias, k.weight, k.bias, v.weight, v.bias
    keep_x = trains(q.weight, k.weight, v.weight)
    return int8_qkv_forward(autocast(x), *parameters, _is_backward_only(q), keep_x)[:3]


def int8_mlp(mlp: Any, x: Tensor, layers: Sequence[Any]) -> Tensor | None:
    """The whole MLP, or None if its layers must be called."""
    gate, up, down = layers
    if not (
        _can_share(mlp, x, layers)
        and all(layer.bias is None for layer in layers)
        and gate.weight.shape[0] % ROTATED_RUN == 0
    ):
        return None
    count(mlp._stepfuse.calls, "linear", 3)
    weights, keep_x = (gate.weight, up.weight, down.weight), trains(gate.weight, up.weight)
    return int8_mlp_forward(autocast(x), *weights, _is_backward_only(gate), keep_x)[0]
