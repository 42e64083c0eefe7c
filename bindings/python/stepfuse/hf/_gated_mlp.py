"""The whole MLP as one autograd node, which keeps a third less than its layers would."""

from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from stepfuse.hf._fusable import are_fusable
from stepfuse.hf._operators import gated_formula
from stepfuse.hf._second_order import differentiate, needs_formula
from stepfuse.torch._operators.mlp import swiglu
from stepfuse.torch._runtime.bypass import is_plain_linear
from stepfuse.torch._runtime.launch import launch
from stepfuse.torch._runtime.private import is_plain_eager, may_be_recomputed


def can_join(x: Tensor, *layers: Any) -> bool:
    """Whether to use `GatedMlp`. Compilers and checkpoints choose for themselves what to keep."""
    return (
        is_plain_eager([x])
        and torch.is_grad_enabled()
        and not may_be_recomputed()
        and are_fusable(x)
        and not torch.is_autocast_enabled(x.device.type)
        and all(is_plain_linear(layer) and layer.bias is None for layer in layers)
        and all(layer.weight.requires_grad for layer in layers)
    )


def _formula(x: Tensor, to_gate: Tensor, to_up: Tensor, to_out: Tensor) -> list[Tensor]:
    (product,) = gated_formula("silu", gate=x @ to_gate.T, up=x @ to_up.T)
    return [product @ to_out.T]


class GatedMlp(torch.autograd.Function):
    """SwiGLU's result is not kept: its backward kernel rebuilds it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, to_gate: Tensor, to_up: Tensor, to_out: Tensor) -> Tensor:
        gate, up = nn.functional.linear(x, to_gate), nn.functional.linear(x, to_up)
        ctx.save_for_backward(x, gate, up, to_gate, to_up, to_out)
        return nn.functional.linear(swiglu(gate, up), to_out)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        *activations, to_gate, to_up, to_out = ctx.saved_tensors
        if needs_formula(dout):
            inputs = {"x": activations[0], "to_gate": to_gate, "to_up": to_up, "to_out": to_out}
            wanted = list(compress(inputs, ctx.needs_input_grad))
            return tuple(map(differentiate(_formula, inputs, wanted, (dout,)).get, inputs))
        dout, x, gate, up = (t.reshape(-1, t.shape[-1]) for t in (dout, *activations))
        # These products have the forward pass's dtype, even where backward runs under autocast.
        with torch.autocast(x.device.type, enabled=False):
            dy = y = dout @ to_out
            dgate, dup = torch.empty_like(gate), torch.empty_like(up)
            launch("swiglu_backward", {"dgate": dgate, "dup": dup, "y": y}, dy=dy, gate=gate, up=up)
            dto_out = dout.T @ y
            del dy, y
            dx = None
            if ctx.needs_input_grad[0]:
                dx = (dgate @ to_gate).addmm_(dup, to_up).view(activations[0].shape)
            return dx, dgate.T @ x, dup.T @ x, dto_out
