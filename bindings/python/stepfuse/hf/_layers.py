"""Forward methods for the norms, the MLP and attention."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import eager_attention_forward

import stepfuse.torch as fused
from stepfuse.hf._forwards import Forward, is_patched, runs_only_ours
from stepfuse.hf._gated_mlp import GatedMlp, can_join
from stepfuse.hf._releases import update_cache
from stepfuse.torch._bypass import is_plain

SILU_CLASSES = (nn.SiLU, SiLUActivation)


def _keeps_dtype(norm: Any, x: Tensor) -> bool:
    """transformers' norm promotes its result to the weight's dtype, unless autocast undoes that."""
    return norm.weight.dtype == x.dtype or (
        norm.weight.dtype == torch.float32 and torch.is_autocast_enabled(x.device.type)
    )


def norm_forward(self: Any, hidden_states: Tensor) -> Any:
    if not is_patched(self) or not _keeps_dtype(self, hidden_states):
        return type(self).forward(self, hidden_states)
    return fused.rms_norm(
        hidden_states, self.weight.shape, self.weight, self.variance_epsilon, rounding="llama"
    )


def mlp_forward(self: Any, x: Tensor) -> Any:
    if not is_patched(self) or not is_plain(self.act_fn, *SILU_CLASSES):
        return type(self).forward(self, x)
    layers = self.gate_proj, self.up_proj, self.down_proj
    if can_join(x, *layers):
        return GatedMlp.apply(x, *(layer.weight for layer in layers))  # type: ignore[no-untyped-call]
    return self.down_proj(fused.swiglu(self.gate_proj(x), self.up_proj(x)))


def _can_absorb(norm: nn.Module, heads: Tensor) -> bool:
    """Asked at each call, since adapters and sharding wrap modules after they are patched."""
    return runs_only_ours(norm) and _keeps_dtype(norm, heads)


def _rotate(
    attention: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    """From [batch, seq, heads, head_dim] to rotated [batch, heads, seq, head_dim]."""
    if hasattr(attention, "q_norm"):
        q_norm, k_norm = attention.q_norm, attention.k_norm
        if (
            _can_absorb(q_norm, q)
            and _can_absorb(k_norm, k)
            and q_norm.variance_epsilon == k_norm.variance_epsilon
        ):
            return fused.qk_norm_rope(
                q.transpose(1, 2),
                k.transpose(1, 2),
                cos,
                sin,
                q_norm.weight,
                k_norm.weight,
                q_norm.variance_epsilon,
                # Under autocast, transformers does not round between the norm and the rotation.
                rounding="llama" if q_norm.weight.dtype == q.dtype else "once",
            )
        q, k = q_norm(q), k_norm(k)
    return fused.rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)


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
    cache = past_key_values if cache is None else cache
    if not is_patched(self):
        return type(self).forward(
            self, hidden_states, position_embeddings, attention_mask, cache, **kwargs
        )
    q, k, v = (
        projection(hidden_states).unflatten(-1, (-1, self.head_dim))
        for projection in (self.q_proj, self.k_proj, self.v_proj)
    )
    q, k = _rotate(self, q, k, *position_embeddings)
    v = v.transpose(1, 2)
    if cache is not None:
        k, v = update_cache(cache, k, v, self.layer_idx, kwargs)

    if hasattr(self, "sliding_window"):
        kwargs["sliding_window"] = self.sliding_window
    # The other families' eager attention is generated from Llama's.
    attend: Forward = ALL_ATTENTION_FUNCTIONS.get_interface(
        self.config._attn_implementation, eager_attention_forward
    )
    dropout = self.attention_dropout if self.training else 0.0
    heads, weights = attend(
        self, q, k, v, attention_mask, dropout=dropout, scaling=self.scaling, **kwargs
    )
    return self.o_proj(heads.flatten(-2)), weights
