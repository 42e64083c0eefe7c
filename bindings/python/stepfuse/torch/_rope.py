"""Rotary position embedding, alone and after a per-head RMSNorm, in transformers' shapes."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from stepfuse.errors import InvalidArgumentError
from stepfuse.torch._arguments import as_parameter
from stepfuse.torch._autograd import Gradients, backward_of
from stepfuse.torch._custom_op import custom_op, fields
from stepfuse.torch._launch import View, empty_as, launch
from stepfuse.torch._rms_norm import Rounding

Style = Literal["half", "interleaved"]

_SWAP_HEADS_AND_SEQ = {3: itemgetter(1, 0, 2), 4: itemgetter(0, 2, 1, 3)}  # by rank


class _Rotation(NamedTuple):
    cos: Tensor
    sin: Tensor
    positions: Tensor | None
    style: str


class _NormAndRotation(NamedTuple):
    cos: Tensor
    sin: Tensor
    positions: Tensor | None
    style: str
    eps: float | None
    weight_offset: float
    rounding: str


@custom_op(returns="q_out k_out", options=_Rotation)
def rope_forward(q: Tensor, k: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    q_out, k_out = _empty_heads(q), _empty_heads(k)
    outputs = {"q_out": _by_token(q_out), "k_out": _by_token(k_out)}
    rotation = _rotation_fields(_Rotation, options)
    launch(
        "rope_forward", outputs, max_workspace_bytes=0, q=_by_token(q), k=_by_token(k), **rotation
    )
    return q_out, k_out


@backward_of(rope_forward, gradients="q k")
def rope_backward(
    dq_out: Tensor | None,
    dk_out: Tensor | None,
    q_out_strides: Sequence[int],
    k_out_strides: Sequence[int],
    wanted: Sequence[bool],
    *options: Any,
) -> Gradients:
    dq = dk = None
    inputs: dict[str, Any] = {}
    outputs = {}
    if wanted[0] and dq_out is not None:
        dq = dq_out.new_empty_strided(dq_out.shape, q_out_strides)
        inputs["dq_out"], outputs["dq"] = _by_token(dq_out), _by_token(dq)
    if wanted[1] and dk_out is not None:
        dk = dk_out.new_empty_strided(dk_out.shape, k_out_strides)
        inputs["dk_out"], outputs["dk"] = _by_token(dk_out), _by_token(dk)
    if outputs:
        launch(
            "rope_backward",
            outputs,
            max_workspace_bytes=0,
            **inputs,
            **_rotation_fields(_Rotation, options),
        )
    return dq, dk


@custom_op(returns="q_out k_out", options=_NormAndRotation)
def qk_norm_rope_forward(
    q: Tensor, k: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    q_out, k_out = _empty_heads(q), _empty_heads(k)
    launch(
        "qk_norm_rope_forward",
        {"q_out": _by_token(q_out), "k_out": _by_token(k_out)},
        max_workspace_bytes=0,
        q=_by_token(q),
        k=_by_token(k),
        q_weight=q_weight,
        k_weight=k_weight,
        **_rotation_fields(_NormAndRotation, options),
    )
    return q_out, k_out


@backward_of(qk_norm_rope_forward, gradients="q k q_weight k_weight")
def qk_norm_rope_backward(
    dq_out: Tensor | None,
    dk_out: Tensor | None,
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    wanted: Sequence[bool],
    *options: Any,
) -> Gradients:
    gradients: list[Tensor | None] = [None] * 4
    inputs: dict[str, Any] = {}
    outputs: dict[str, Any] = {}
    for side, (dy, x, weight) in enumerate(((dq_out, q, q_weight), (dk_out, k, k_weight))):
        if dy is None or not (wanted[side] or wanted[side + 2]):
            continue
        gradients[side] = dx = _empty_heads(x) if wanted[side] else None
        gradients[side + 2] = dweight = empty_as(weight, wanted[side + 2])
        name = "k" if inputs else "q"  # the library needs a q, so a lone k takes its place
        inputs |= {name: _by_token(x), f"d{name}_out": _by_token(dy), f"{name}_weight": weight}
        outputs[f"d{name}"] = None if dx is None else _by_token(dx)
        outputs[f"d{name}_weight"] = dweight
    if outputs:
        rotation = _rotation_fields(_NormAndRotation, options)
        launch("qk_norm_rope_backward", outputs, **inputs, **rotation)
    return tuple(gradients)


def _by_token(heads: Tensor) -> View:
    """In the library's order, [batch, seq, heads, head_dim], and copied only if it must be."""
    strides = heads.stride()
    if strides[-1] != 1:
        heads = heads.contiguous()
        strides = heads.stride()
    reorder = _SWAP_HEADS_AND_SEQ[len(strides)]
    return heads, reorder(heads.shape), reorder(strides)


def _empty_heads(like: Tensor) -> Tensor:
    """Dense, with its dimensions in the same order in memory, if the library can write that."""
    heads = torch.empty_like(like)
    return heads if heads.stride(-1) == 1 else empty_as(like)


def _rotation_fields(options: type, values: Sequence[Any]) -> dict[str, Any]:
    result = fields(options, values)
    cos, sin = result["cos"], result["sin"]
    shape = tuple(cos.shape)
    if len(shape) < 2 or shape[-1] == 0 or sin.shape != shape:
        raise InvalidArgumentError(
            f"cos and sin have shapes {list(cos.shape)} and {list(sin.shape)},"
            " expected [1 or batch, rows, rotary_dim] for both"
        )
    half = (*shape[:-1], shape[-1] // 2)
    result["rotary_dim"] = shape[-1]
    result["cos"], result["sin"] = (cos, half, cos.stride()), (sin, half, sin.stride())
    return result


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    positions: Tensor | None = None,
    style: Style = "half",
) -> tuple[Tensor, Tensor]:
    """Rotates q and k, which are [batch, heads, seq, head_dim] and may differ in head count.

    `cos` and `sin` are [1 or batch, rows, rotary_dim] or [rows, rotary_dim], with their two halves
    equal: only the first is read. Channels from rotary_dim on pass through. Token s takes row s, or
    row `positions[batch, s]`. Results and gradients are laid out in memory as q and k are.
    """
    _check_ranks(q, k)
    return rope_forward(q, k, cos, sin, positions, style)


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    positions: Tensor | None = None,
    style: Style = "half",
) -> tuple[Tensor, Tensor]:
    """`rms_norm` over each head and then `rope`, in one pass. head_dim is at most 512."""
    _check_ranks(q, k)
    q_weight, k_weight = as_parameter(q_weight, q), as_parameter(k_weight, k)
    return qk_norm_rope_forward(
        q, k, q_weight, k_weight, cos, sin, positions, style, eps, weight_offset, rounding
    )


def _check_ranks(q: Tensor, k: Tensor) -> None:
    if q.dim() not in (3, 4) or k.dim() not in (3, 4):
        raise InvalidArgumentError(
            f"q and k have shapes {list(q.shape)} and {list(k.shape)},"
            " expected [batch, heads, seq, head_dim]"
        )
