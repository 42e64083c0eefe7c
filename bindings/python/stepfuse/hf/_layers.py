"""Forward methods for the norms, the MLP and attention."""

from typing import Any

import torch
from torch import Tensor

from stepfuse.hf import _operators
from stepfuse.hf._forwards import Forward, replaces, runs_only_ours
from stepfuse.hf._fusable import are_fusable
from stepfuse.hf._gated_mlp import GatedMlp, can_join
from stepfuse.hf._linear import int8_mlp, int8_qkv
from stepfuse.hf._releases import update_cache
from stepfuse.hf._stock import FAMILIES, has_stock_rotation, is_plain_silu
from stepfuse.torch._runtime.bypass import as_in_forward

_MAX_NORMED_HEAD_DIM = 512


def _keeps_dtype(factor: Tensor, x: Tensor) -> bool:
    """transformers promotes a product to the factor's dtype, unless autocast undoes that."""
    return factor.dtype == x.dtype or (
        factor.dtype == torch.float32 and torch.is_autocast_enabled(x.device.type)
    )


def _can_normalize(x: Tensor, weight: Tensor) -> bool:
    return are_fusable(x, weight) and weight.shape == x.shape[-1:] and _keeps_dtype(weight, x)


@replaces("RMSNorm")
def norm_forward(self: Any, hidden_states: Tensor) -> Any:
    weight = self.weight
    if not _can_normalize(hidden_states, weight):
        return type(self).forward(self, hidden_states)
    return _operators.rms_norm(hidden_states, weight, self.variance_epsilon)


@replaces("MLP")
def mlp_forward(self: Any, x: Tensor) -> Any:
    if not as_in_forward(self, "silu", is_plain_silu(self.act_fn)):
        return type(self).forward(self, x)
    if (y := int8_mlp(self, x)) is not None:
        return y
    layers = self.gate_proj, self.up_proj, self.down_proj
    if can_join(x, *layers):
        return GatedMlp.apply(x, *(layer.weight for layer in layers))  # type: ignore[no-untyped-call]
    gate, up = self.gate_proj(x), self.up_proj(x)
    if are_fusable(gate, up) and gate.shape == up.shape:
        product = _operators.swiglu(gate, up)
    else:
        product = self.act_fn(gate) * up
    del gate, up  # without autograd, they need not outlast the product
    return self.down_proj(product)


def _can_absorb_norms(attention: Any) -> bool:
    q_norm, k_norm = attention.q_norm, attention.k_norm
    return (
        runs_only_ours(q_norm, "RMSNorm")
        and runs_only_ours(k_norm, "RMSNorm")
        and q_norm.variance_epsilon == k_norm.variance_epsilon
        and attention.head_dim <= _MAX_NORMED_HEAD_DIM
    )


def _can_rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    return (
        are_fusable(q, k, cos, sin)
        and q.dim() == 4
        and (q.dtype, cos.dtype, cos.shape) == (k.dtype, sin.dtype, sin.shape)
        and cos.shape[1:] == (q.shape[1], q.shape[3])
        and cos.shape[0] in (1, q.shape[0])
        and _keeps_dtype(cos, q)
        and not (cos.requires_grad or sin.requires_grad)
    )


def _rotated_heads(attention: Any, x: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """q, k and v, each [batch, heads, seq, head_dim]."""
    family, shape = attention._stepfuse_family, (*x.shape[:-1], -1, attention.head_dim)
    has_norms = family == "Qwen3"
    absorbs = has_norms and as_in_forward(attention, "norms", _can_absorb_norms(attention))

    # Hooks see the modules in transformers' order.
    qkv = int8_qkv(attention, x)
    q = (qkv[0] if qkv else attention.q_proj(x)).view(shape)
    q = attention.q_norm(q) if has_norms and not absorbs else q
    k = (qkv[1] if qkv else attention.k_proj(x)).view(shape)
    k = attention.k_norm(k) if has_norms and not absorbs else k
    v = (qkv[2] if qkv else attention.v_proj(x)).view(shape).transpose(1, 2)

    fuses = has_stock_rotation(family) and _can_rotate(q, k, cos, sin)
    if absorbs:
        q_norm, k_norm = attention.q_norm, attention.k_norm
        q_weight, k_weight, eps = q_norm.weight, k_norm.weight, q_norm.variance_epsilon
        if fuses and _can_normalize(q, q_weight) and _can_normalize(k, k_weight):
            q, k = q.transpose(1, 2), k.transpose(1, 2)
            return [*_operators.qk_norm_rope(q, k, cos, sin, q_weight, k_weight, eps), v]
        q, k, fuses = q_norm(q), k_norm(k), False
    rotate = _operators.rope if fuses else FAMILIES[family].apply_rotary_pos_emb
    return [*rotate(q.transpose(1, 2), k.transpose(1, 2), cos, sin), v]


@replaces("Attention")
def attention_forward(
    self: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor | None = None,
    cache: Any = None,
    *,
    past_key_values: Any = None,
    **kwargs: Any,
) -> Any:
    """transformers rotates through a module-level function, which no one model can replace."""
    q, k, v = _rotated_heads(self, hidden_states, *position_embeddings)
    cache = past_key_values if cache is None else cache
    if cache is not None:
        k, v = update_cache(cache, k, v, self.layer_idx, kwargs)

    if self._stepfuse_family != "Llama":
        kwargs["sliding_window"] = self.sliding_window
    source = FAMILIES[self._stepfuse_family]
    attend: Forward = source.ALL_ATTENTION_FUNCTIONS.get_interface(
        self.config._attn_implementation, source.eager_attention_forward
    )
    dropout = self.attention_dropout if self.training else 0.0
    heads, weights = attend(
        self, q, k, v, attention_mask, dropout=dropout, scaling=self.scaling, **kwargs
    )
    return self.o_proj(heads.reshape(*hidden_states.shape[:-1], -1).contiguous()), weights
