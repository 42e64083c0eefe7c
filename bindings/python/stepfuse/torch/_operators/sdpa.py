"""Scaled dot-product attention."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stepfuse.errors import InvalidArgumentError, UnsupportedError
from stepfuse.torch._operators.rope import empty_heads
from stepfuse.torch._runtime.arguments import HALF_DTYPES, autocast
from stepfuse.torch._runtime.autograd import Gradients, backward_of
from stepfuse.torch._runtime.custom_op import custom_op, fields
from stepfuse.torch._runtime.launch import launch_planned
from stepfuse.torch._runtime.private import has_values, is_zero_tensor

_MAX_HEAD_DIM = 256
# Of a GPU's memory, for the scores that cuDNN's deterministic backward pass holds.
_MAX_SHARE_FOR_SCORES = 1 / 8


class _Options(NamedTuple):
    offsets: Tensor | None
    scale: float | None
    causal: bool
    window: int | None
    longest: int | None
    tiled: bool


@custom_op(returns="y lse", options=_Options)
def sdpa_forward(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    """On [batch, heads, seq, head_dim]."""
    settings = fields(_Options, options)
    y = _empty_like(q, settings["offsets"])
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
    outputs = _by_token(y=y) | {"lse": lse}
    launch_planned("sdpa_forward", outputs, **_by_token(q=q, k=k, v=v), **settings)
    return y, lse


@backward_of(sdpa_forward, gradients="q k v")
def sdpa_backward(
    dy: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    y: Tensor,
    lse: Tensor,
    wanted: Sequence[bool],
    *options: Any,
) -> Gradients:
    settings = fields(_Options, options)
    offsets = settings["offsets"]
    if torch.are_deterministic_algorithms_enabled():
        settings["deterministic"] = True
        settings["tiled"] |= offsets is not None or _has_huge_scores(q, k)
    if is_zero_tensor(dy):
        dy = torch.zeros_like(y)
    dq, dk, dv = (
        _empty_like(x, offsets) if is_wanted else None
        for x, is_wanted in zip((q, k, v), wanted, strict=True)
    )
    inputs = _by_token(q=q, k=k, v=v, y=y, dy=dy)
    launch_planned("sdpa_backward", _by_token(dq=dq, dk=dk, dv=dv), **inputs, lse=lse, **settings)
    return dq, dk, dv


def _by_token(**heads: Tensor | None) -> dict[str, Tensor]:
    """In the library's order, [batch, seq, heads, head_dim]."""
    return {name: x.transpose(1, 2) for name, x in heads.items() if x is not None}


def _empty_like(heads: Tensor, offsets: Tensor | None) -> Tensor:
    """In the same memory order, except that cuDNN writes packed documents token by token."""
    if offsets is None:
        return empty_heads(heads)
    return torch.empty_permuted(heads.shape, (0, 2, 1, 3), dtype=heads.dtype, device=heads.device)


def _has_huge_scores(q: Tensor, k: Tensor) -> bool:
    if not (q.is_cuda and has_values(q)):
        return False
    memory: int = torch.cuda.get_device_properties(q.device).total_memory
    return prod(q.shape[:-1]) * k.shape[-2] * q.itemsize > _MAX_SHARE_FOR_SCORES * memory


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    window: int | None = None,
    offsets: Tensor | None = None,
    longest: int | None = None,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with windows and packed documents.

    The tensors are [..., heads, seq, head_dim]. A call that the kernels do not take, such as one
    with `attn_mask` or dropout, goes to PyTorch, and may then have none of these arguments.

    Args:
        window: each query sees this many keys, its own included. It needs `is_causal`.
        offsets: int32 or int64, on the query's device, for a batch of one. Document d is the tokens
            from `offsets[d]` up to `offsets[d + 1]`, and sees no other. They run from 0 to seq.
            Wrong ones are an error on the CPU. On a GPU, which is not waited for, they give NaN.
        longest: a bound on the tokens in a document. A tight one saves time and memory.
    """
    query, key, value = autocast(query), autocast(key), autocast(value)
    if obstacle := _obstacle(query, key, value, attn_mask, dropout_p, enable_gqa):
        for name, given in (("window", window), ("offsets", offsets), ("longest", longest)):
            if given is not None:
                raise UnsupportedError(
                    f"stepfuse.torch.scaled_dot_product_attention does not support {name}"
                    f" together with {obstacle}"
                )
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    for name, size in (("window", window), ("longest", longest)):
        # To the library, 0 means none.
        if size is not None and (isinstance(size, bool | Sequence) or size < 1):
            raise InvalidArgumentError(f"{name} is {size}, expected at least 1, or None")
    if not isinstance(offsets, Tensor | None):
        raise InvalidArgumentError(f"offsets is a {type(offsets).__name__}, expected a tensor")
    if scale == 0:  # and this, its default scale
        query, scale = query * 0, 1.0

    options = _Options(offsets, scale, is_causal, window, longest, tiled=False)
    if query.dim() == 4:
        return sdpa_forward(query, key, value, *options)[0]
    y, _ = sdpa_forward(_as_rank_4(query), _as_rank_4(key), _as_rank_4(value), *options)
    return y.view(query.shape)


def _as_rank_4(x: Tensor) -> Tensor:
    return x.flatten(0, -4) if x.dim() > 4 else x[(None,) * (4 - x.dim())]


def _obstacle(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None, dropout_p: float, enable_gqa: bool
) -> str | None:
    """What the kernels do not take, if anything. PyTorch runs such a call, or refuses it."""
    if attn_mask is not None:
        return "attn_mask"
    if dropout_p != 0:
        return "dropout_p"
    if q.is_nested or k.is_nested or v.is_nested:
        return "nested tensors"
    if not (q.is_cuda or q.is_cpu or q.is_meta):
        return f"a query on {q.device}"
    if not q.dtype == k.dtype == v.dtype or q.dtype not in (torch.float32, *HALF_DTYPES):
        return f"dtypes {q.dtype}, {k.dtype} and {v.dtype}"
    if not _have_usual_shapes(q, k, v, enable_gqa):
        return (
            "these shapes: expected a query of [..., heads, seq, head_dim], and a key and a value"
            " of [..., kv_heads, kv_seq, head_dim], with enable_gqa if there are fewer kv_heads"
        )
    if not 0 < q.shape[-1] <= _MAX_HEAD_DIM:
        return f"a head_dim outside 1 to {_MAX_HEAD_DIM}"
    return None


def _have_usual_shapes(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> bool:
    queries, keys = q.shape, k.shape
    if not len(queries) == len(keys) >= 2 or keys != v.shape:
        return False
    if queries[:-3] != keys[:-3] or queries[-1] != keys[-1]:
        return False
    if len(queries) == 2:
        return True
    heads, kv_heads = queries[-3], keys[-3]
    if heads == 0 or kv_heads == 0:
        return False
    # One key head that is broadcast is a single group.
    return heads % kv_heads == 0 if enable_gqa else (kv_heads == heads or kv_heads == 1)
