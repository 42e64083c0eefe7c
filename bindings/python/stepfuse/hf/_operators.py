"""The fused operators that a patched model calls, each with its formula.

Float defaults are spelt out: torch.compile(dynamic=True) makes one symbol of a default, which then
cannot be shared between checkpointed layers.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import stepfuse.torch as fused
from stepfuse.hf._second_order import back_with
from stepfuse.torch._operators.raw import (
    cross_entropy_forward,
    linear_cross_entropy_forward,
    rms_norm_forward,
    swiglu_forward,
)
from stepfuse.torch._operators.rope import rope_forward
from stepfuse.torch._operators.rope_norm import qk_norm_rope_forward


def _normalized(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return nn.functional.rms_norm(x.float(), weight.shape, weight.float(), eps)


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    return heads * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]


def _norm_formula(eps: float, x: Tensor, weight: Tensor, **_: Any) -> list[Tensor]:
    return [_normalized(x, weight, eps).to(x.dtype)]


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    y = fused.rms_norm(x, weight.shape, weight, eps, weight_offset=0.0, rounding="llama")
    back_with(partial(_norm_formula, eps), rms_norm_forward, y)
    return y


def swiglu_formula(gate: Tensor, up: Tensor) -> list[Tensor]:
    return [nn.functional.silu(gate) * up]


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    y = fused.swiglu(gate, up, gate_multiplier=1.0, down_multiplier=1.0)
    back_with(swiglu_formula, swiglu_forward, y)
    return y


def _rope_formula(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, **_: Any) -> list[Tensor]:
    return [_rotated(heads, cos, sin).to(heads.dtype) for heads in (q, k)]


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    q, k = fused.rope(q, k, cos, sin)
    back_with(_rope_formula, rope_forward, q)
    return q, k


def _qk_norm_rope_formula(eps: float, cos: Tensor, sin: Tensor, **saved: Tensor) -> list[Tensor]:
    sides = [(saved[name], saved[f"{name}_weight"]) for name in "qk"]
    return [_rotated(_normalized(x, weight, eps), cos, sin).to(x.dtype) for x, weight in sides]


def qk_norm_rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    # Under autocast, transformers does not round between the norm and the rotation.
    rounding: Any = "llama" if q_weight.dtype == q.dtype else "once"
    q, k = fused.qk_norm_rope(
        q, k, cos, sin, q_weight, k_weight, eps, weight_offset=0.0, rounding=rounding
    )
    back_with(partial(_qk_norm_rope_formula, eps), qk_norm_rope_forward, q)
    return q, k


def _loss_formula(options: dict[str, Any], logits: Tensor, **_: Any) -> list[Tensor]:
    target, ignored, count = options["target"], options["ignore_index"], options["denominator"]
    total = nn.functional.cross_entropy(
        logits.float(), target, ignore_index=ignored, reduction="sum"
    )
    return [total / ((target != ignored).sum().clamp(min=1) if count is None else count)]


def cross_entropy(logits: Tensor, **options: Any) -> Tensor:
    loss = fused.cross_entropy(logits, **options)
    back_with(partial(_loss_formula, options), cross_entropy_forward, loss)
    return loss


def _head_formula(
    options: dict[str, Any], x: Tensor, weight: Tensor, bias: Tensor | None, **_: Any
) -> list[Tensor]:
    bias = None if bias is None else bias.to(x.dtype)
    return _loss_formula(options, nn.functional.linear(x, weight.to(x.dtype), bias))


def linear_cross_entropy(x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
    loss = fused.linear_cross_entropy(x, weight, linear_bias=bias, **options)
    back_with(partial(_head_formula, options), linear_cross_entropy_forward, loss)
    return loss
