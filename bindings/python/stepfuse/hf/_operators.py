"""The fused operators that a patched model calls, each with its formula.

Float defaults are spelt out: torch.compile(dynamic=True) makes one symbol of a default, which then
cannot be shared between checkpointed layers.
"""

from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

import stepfuse.torch as fused
from stepfuse._types import Activation, RopeStyle, Rounding
from stepfuse.hf._fusable import are_fusable
from stepfuse.hf._second_order import back_with
from stepfuse.torch._operators import raw
from stepfuse.torch._operators.rope import rope_forward
from stepfuse.torch._operators.rope_norm import qk_norm_rope_forward


class Normalization(NamedTuple):
    eps: float
    weight_offset: float
    rounding: Rounding


class Pairing(NamedTuple):
    """Which channels RoPE pairs, and where their angles are."""

    style: RopeStyle
    # Each channel has a column, or each pair has: in the first half, or in a table of half width.
    columns: Literal["own", "first half", "shared"]

    @property
    def channels_per_column(self) -> int:
        return 2 if self.columns == "shared" else 1


def _normalized(how: Normalization, x: Tensor, weight: Tensor | None) -> Tensor:
    gain = None if weight is None else weight.float() + how.weight_offset
    return nn.functional.rms_norm(x.float(), x.shape[-1:], gain, how.eps)


def _norm_formula(how: Normalization, x: Tensor, weight: Tensor | None, **_: Any) -> list[Tensor]:
    return [_normalized(how, x, weight).to(x.dtype)]


def rms_norm(x: Tensor, weight: Tensor | None, how: Normalization) -> Tensor:
    y = fused.rms_norm(
        x, x.shape[-1:], weight, how.eps, weight_offset=how.weight_offset, rounding=how.rounding
    )
    back_with(partial(_norm_formula, how), raw.rms_norm_forward, y)
    return y


def gated_formula(activation: Activation, **inputs: Tensor) -> list[Tensor]:
    gate, up = inputs["gate_up"].chunk(2, -1) if len(inputs) == 1 else inputs.values()
    if activation == "silu":
        return [nn.functional.silu(gate) * up]
    return [nn.functional.gelu(gate, approximate="none" if activation == "gelu" else "tanh") * up]


def gated(activation: Activation, *inputs: Tensor) -> Tensor:
    """Of gate and up, or of one tensor that holds both."""
    names = ("gate_up",) if len(inputs) == 1 else ("gate", "up")
    if not are_fusable(*inputs) or (inputs[0].shape, inputs[0].dtype) != (
        inputs[-1].shape,
        inputs[-1].dtype,
    ):
        return gated_formula(activation, **dict(zip(names, inputs, strict=True)))[0]
    operator: Any
    if activation == "silu":
        operator = raw.packed_swiglu_forward if len(inputs) == 1 else raw.swiglu_forward
        y: Tensor = operator(*inputs, 1.0, 1.0)
    else:
        operator = raw.packed_geglu_forward if len(inputs) == 1 else raw.geglu_forward
        y = operator(*inputs, "none" if activation == "gelu" else "tanh")
    back_with(partial(gated_formula, activation), operator, y)
    return y


def _rotated(pairing: Pairing, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The tables are as the kernels take them."""
    rotated, passed = heads[..., : cos.shape[-1]], heads[..., cos.shape[-1] :]
    if pairing.style == "half":
        first, second = rotated.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    else:
        turned = torch.stack([-rotated[..., 1::2], rotated[..., ::2]], -1).flatten(-2)
        if pairing.columns != "own":
            cos, sin = (table.chunk(2, -1)[0].repeat_interleave(2, -1) for table in (cos, sin))
    return torch.cat([rotated * cos[:, None] + turned * sin[:, None], passed], -1)


def _table_options(pairing: Pairing, cos: Tensor, sin: Tensor) -> dict[str, Any]:
    if pairing.columns == "shared":
        cos, sin = torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)
    return {"cos": cos, "sin": sin, "style": pairing.style, "full_width": pairing.columns == "own"}


def _rope_formula(pairing: Pairing, cos: Tensor, sin: Tensor, **saved: Tensor) -> list[Tensor]:
    return [_rotated(pairing, saved[name], cos, sin).to(saved[name].dtype) for name in "qk"]


def rope(pairing: Pairing, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    q, k = fused.rope(q, k, **_table_options(pairing, cos, sin))
    back_with(partial(_rope_formula, pairing), rope_forward, q)
    return q, k


def _qk_norm_rope_formula(
    pairing: Pairing, how: Normalization, cos: Tensor, sin: Tensor, **saved: Tensor
) -> list[Tensor]:
    sides = [(saved[name], saved[f"{name}_weight"]) for name in "qk"]
    return [_rotated(pairing, _normalized(how, x, w), cos, sin).to(x.dtype) for x, w in sides]


def qk_norm_rope(
    pairing: Pairing,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    how: Normalization,
) -> tuple[Tensor, Tensor]:
    # Under autocast, transformers does not round between the norm and the rotation.
    is_promoted = q_weight is not None and q_weight.dtype != q.dtype
    q, k = fused.qk_norm_rope(
        q,
        k,
        q_weight=q_weight,
        k_weight=k_weight,
        eps=how.eps,
        weight_offset=how.weight_offset,
        rounding="once" if is_promoted else how.rounding,
        **_table_options(pairing, cos, sin),
    )
    back_with(partial(_qk_norm_rope_formula, pairing, how), qk_norm_rope_forward, q)
    return q, k


def _loss_formula(options: dict[str, Any], logits: Tensor, **_: Any) -> list[Tensor]:
    target, ignored, cap = options["target"], options["ignore_index"], options["softcap"]
    logits = logits.float() if cap is None else cap * torch.tanh(logits.float() / cap)
    total = nn.functional.cross_entropy(logits, target, ignore_index=ignored, reduction="sum")
    is_sum = options["reduction"] == "sum"
    return [total if is_sum else total / (target != ignored).sum().clamp(min=1)]


def cross_entropy(logits: Tensor, **options: Any) -> Tensor:
    loss = fused.cross_entropy(logits, **options)
    back_with(partial(_loss_formula, options), raw.cross_entropy_forward, loss)
    return loss


def _head_formula(
    options: dict[str, Any], x: Tensor, weight: Tensor, bias: Tensor | None, **_: Any
) -> list[Tensor]:
    bias = None if bias is None else bias.to(x.dtype)
    return _loss_formula(options, nn.functional.linear(x, weight.to(x.dtype), bias))


def linear_cross_entropy(x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
    loss = fused.linear_cross_entropy(x, weight, linear_bias=bias, **options)
    back_with(partial(_head_formula, options), raw.linear_cross_entropy_forward, loss)
    return loss
