"""The blocks' linear layers in INT8: each alone, or several in one operator."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from stepfuse._shapes import ROTATED_RUN
from stepfuse.hf._forwards import replaces, runs_only_ours
from stepfuse.hf._fusable import are_fusable
from stepfuse.torch._operators.int8 import int8_linear, int8_mlp_forward, int8_qkv_forward, trains
from stepfuse.torch._runtime.arguments import autocast, autocast_dtype
from stepfuse.torch._runtime.bypass import as_in_forward
from stepfuse.torch._runtime.private import in_function_forward

Precision = Literal["int8", "int8-backward"]


def _is_training(layer: nn.Module) -> bool:
    """A reentrant checkpoint's first pass records nothing, but must match its recomputation."""
    return layer.training or torch.is_grad_enabled() or in_function_forward()


def _is_backward_only(layer: Any) -> bool:
    precision: Precision = layer._stepfuse_precision
    return precision == "int8-backward"


def _can_quantize(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Dtypes that PyTorch would refuse to multiply are left for it to refuse."""
    parameters = [weight] if bias is None else [weight, bias]
    return are_fusable(x, *parameters) and (
        all(p.dtype == x.dtype for p in parameters) or autocast_dtype(x) is not None
    )


@replaces("Linear")
def linear_forward(self: Any, input: Tensor) -> Tensor:
    weight, bias = self.weight, self.bias  # a parametrization runs at every read
    if _is_training(self) and _can_quantize(input, weight, bias):
        return int8_linear(input, weight, bias, backward_only=_is_backward_only(self))
    return nn.functional.linear(input, weight, bias)


def _can_share(owner: nn.Module, x: Tensor, layers: tuple[Any, ...]) -> bool:
    """Whether calling the layers would do nothing but run them, all in the same INT8 mode."""
    shares = all(
        type(layer) is nn.Linear
        and _is_training(layer)
        and runs_only_ours(layer, "Linear")
        and _is_backward_only(layer) == _is_backward_only(layers[0])
        and _can_quantize(x, layer.weight, layer.bias)
        for layer in layers
    )
    return as_in_forward(owner, "int8", shares)


def int8_qkv(attention: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """The three projections, or None if their layers must be called."""
    q, k, v = layers = attention.q_proj, attention.k_proj, attention.v_proj
    if not _can_share(attention, x, layers):
        return None
    parameters = q.weight, q.bias, k.weight, k.bias, v.weight, v.bias
    keep_x = trains(q.weight, k.weight, v.weight)
    return int8_qkv_forward(autocast(x), *parameters, _is_backward_only(q), keep_x)[:3]


def int8_mlp(mlp: Any, x: Tensor) -> Tensor | None:
    """The whole MLP, or None if its layers must be called."""
    gate, up, down = layers = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    if not (
        _can_share(mlp, x, layers)
        and all(layer.bias is None for layer in layers)
        and gate.weight.shape[0] % ROTATED_RUN == 0
    ):
        return None
    weights, keep_x = (gate.weight, up.weight, down.weight), trains(gate.weight, up.weight)
    return int8_mlp_forward(autocast(x), *weights, _is_backward_only(gate), keep_x)[0]
