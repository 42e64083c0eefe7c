"""Rotary position embedding, on tables and heads as each model has them."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from stepfuse._indices import check_indices
from stepfuse._types import (
    RopeStyle,
)
from stepfuse.errors import InvalidArgumentError
from stepfuse.torch._operators import raw
from stepfuse.torch._operators.rope_tables import by_channel
from stepfuse.torch._runtime.autograd import Gradients, backward_of
from stepfuse.torch._runtime.custom_op import custom_op, fields
from stepfuse.torch._runtime.launch import View, launch
from stepfuse.torch._runtime.outputs import empty_as
from stepfuse.torch._runtime.private import has_values
from stepfuse.torch._runtime.replay import may_read

Layout = Literal["bhsd", "bshd"]


_SWAP_HEADS_AND_SEQ = {3: itemgetter(1, 0, 2), 4: itemgetter(0, 2, 1, 3)}  # by rank
_SECTIONS = ("time_pairs", "height_pairs", "width_pairs")


class _Rotation(NamedTuple):
    cos: Tensor
    sin: Tensor
    positions: Tensor | None
    style: str
    columns: str
    sections: Sequence[int] | None


@custom_op(returns="q_out k_out", options=_Rotation, replays=True)
def rope_forward(q: Tensor, k: Tensor, layout: str, *options: Any) -> tuple[Tensor, Tensor]:
    q_out, k_out, heads = empty_heads(q), empty_heads(k), by_token(q, layout)
    launch(
        "rope_forward",
        {"q_out": by_token(q_out, layout), "k_out": by_token(k_out, layout)},
        max_workspace_bytes=0,
        q=heads,
        k=by_token(k, layout),
        **_rotation_fields(options, heads),
    )
    check_positions("rope_forward", *options[:3])
    return q_out, k_out


@backward_of(rope_forward, gradients="q k", replays=True)
def rope_backward(
    dq_out: Tensor | None,
    dk_out: Tensor | None,
    q_out_strides: Sequence[int],
    k_out_strides: Sequence[int],
    layout: str,
    wanted: Sequence[bool],
    *options: Any,
) -> Gradients:
    dq = dk = None
    inputs: dict[str, Any] = {}
    outputs = {}
    if wanted[0] and dq_out is not None:
        dq = dq_out.new_empty_strided(dq_out.shape, q_out_strides)
        inputs["dq_out"], outputs["dq"] = by_token(dq_out, layout), by_token(dq, layout)
    if wanted[1] and dk_out is not None:
        dk = dk_out.new_empty_strided(dk_out.shape, k_out_strides)
        inputs["dk_out"], outputs["dk"] = by_token(dk_out, layout), by_token(dk, layout)
    if outputs:
        inputs |= _rotation_fields(options, outputs.get("dq") or outputs["dk"])
        launch("rope_backward", outputs, max_workspace_bytes=0, **inputs)
    return dq, dk


def by_token(heads: Tensor, layout: str = "bhsd") -> View:
    """In the library's order, [batch, seq, heads, head_dim], and copied only if it must be."""
    strides = heads.stride()
    if strides[-1] != 1:
        heads = heads.contiguous()
        strides = heads.stride()
    if layout == "bshd":
        return heads, heads.shape, strides
    reorder = _SWAP_HEADS_AND_SEQ[len(strides)]
    return heads, reorder(heads.shape), reorder(strides)


def empty_heads(like: Tensor) -> Tensor:
    """Dense, with its dimensions in the same order in memory, if the library can write that."""
    heads = torch.empty_like(like)
    return heads if heads.stride(-1) == 1 else empty_as(like)


def check_positions(name: str, cos: Tensor, sin: Tensor, positions: Tensor | None) -> None:
    if positions is not None and may_read(positions):
        check_indices(f"stepfuse_{name}: positions", positions, cos.shape[-2])


def columns_of(style: str, full_width: bool | None) -> str:
    """What the tables' columns stand for, as `with_tables` takes it."""
    if full_width is None:
        return "either" if style == "interleaved" else "channel"
    return "channel" if full_width else "repeated"


def with_tables(inputs: dict[str, Any], heads: View) -> dict[str, Any]:
    """Sets rotary_dim from the tables, whose `columns` are one for each "pair" or each "channel".

    Or they are "repeated": a column for each pair, and then the same again. With "either", the
    values choose between the last two. That happens here, so that autograd saves no copy.
    """
    cos, sin, columns = inputs["cos"], inputs["sin"], inputs.pop("columns")
    shape = tuple(cos.shape)
    if len(shape) < 2 or shape[-1] == 0 or sin.shape != shape:
        raise InvalidArgumentError(
            f"cos and sin have shapes {list(cos.shape)} and {list(sin.shape)},"
            " expected [1 or batch, rows, rotary_dim] for both"
        )
    inputs["rotary_dim"] = 2 * shape[-1] if columns == "pair" else shape[-1]
    if columns == "either" and has_values(cos):
        in_use = by_channel(cos, sin, inputs["positions"], seq=heads[1][-3])
        inputs["cos"], inputs["sin"], inputs["positions"] = in_use
    if columns in ("channel", "either"):
        inputs["full_width"] = True
    elif columns == "repeated":
        half = (*shape[:-1], shape[-1] // 2)
        inputs["cos"], inputs["sin"] = (cos, half, cos.stride()), (sin, half, sin.stride())
    return inputs


def _rotation_fields(options: Sequence[Any], heads: View) -> dict[str, Any]:
    inputs = fields(_Rotation, options)
    if sections := inputs.pop("sections"):
        inputs.update(zip(_SECTIONS, sections, strict=True))
    return with_tables(inputs, heads)


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    positions: Tensor | None = None,
    style: RopeStyle = "half",
    layout: Layout = "bhsd",
    full_width: bool | None = None,
    mrope_section: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotates q and k, which are [batch, heads, seq, head_dim] and may differ in head count.

    `cos` and `sin` are [1 or batch, rows, rotary_dim] or [rows, rotary_dim], and the result is
    transformers' `q * cos + rotate_half(q) * sin`. Channels from rotary_dim on pass through. Token
    s takes row s, or row `positions[batch, s]`. Results and gradients are laid out in memory as q
    and k are.

    Args:
        style: "interleaved" pairs channels 2i and 2i + 1. A row of the tables whose halves are
            equal, and whose neighbouring columns are not, then gives column i to pair i, as in GLM.
        layout: "bshd" for heads that are [batch, seq, heads, head_dim].
        full_width: True if each channel has its own column, and False if the second half repeats
            the first and need not be read. Either spares "interleaved" a look at the tables.
        mrope_section: Qwen2-VL's counts of pairs for time, height and width. The tables are then
            [3, 1 or batch, rows, rotary_dim], and each section reads its own plane.
    """
    check_ranks(q, k, layout)
    if mrope_section is not None and len(mrope_section) != len(_SECTIONS):
        raise InvalidArgumentError(f"mrope_section is {list(mrope_section)}, expected three counts")
    columns = columns_of(style, full_width)
    return rope_forward(q, k, layout, cos, sin, positions, style, columns, mrope_section)


def complex_rope(
    q: Tensor,
    k: Tensor,
    freqs_cis: Tensor,
    *,
    positions: Tensor | None = None,
    layout: Layout = "bshd",
) -> tuple[Tensor, Tensor]:
    """Llama 4's `rope`: multiplies channels 2i and 2i + 1, as a complex number, by column i.

    q and k are [batch, seq, heads, head_dim]. `freqs_cis` is complex64, and [rows, rotary_dim / 2]
    or [1 or batch, rows, rotary_dim / 2].
    """
    check_ranks(q, k, layout)
    if freqs_cis.dtype != torch.complex64:
        raise InvalidArgumentError(f"freqs_cis has dtype {freqs_cis.dtype}, expected complex64")
    cos, sin = torch.view_as_real(freqs_cis.resolve_conj()).unbind(-1)
    return rope_forward(q, k, layout, cos, sin, positions, "interleaved", "pair", None)


def check_ranks(q: Tensor, k: Tensor, layout: str = "bhsd") -> None:
    if layout not in ("bhsd", "bshd"):
        raise InvalidArgumentError(f"layout is {layout!r}, expected bhsd or bshd")
    if q.dim() not in (3, 4) or k.dim() not in (3, 4):
        middle = "heads, seq" if layout == "bhsd" else "seq, heads"
        raise InvalidArgumentError(
            f"q and k have shapes {list(q.shape)} and {list(k.shape)},"
            f" expected [batch, {middle}, head_dim]"
        )


@custom_op(returns="cos sin", options=raw.RopeTableOptions)
def rope_table_forward(
    positions: Tensor, rotary_dim: int, dtype: torch.dtype, *options: Any
) -> tuple[Tensor, Tensor]:
    cos = positions.new_empty((*positions.shape, rotary_dim), dtype=dtype)
    sin = torch.empty_like(cos)
    for cos_half, sin_half in zip(cos.chunk(2, -1), sin.chunk(2, -1), strict=True):
        outputs = {"cos": cos_half, "sin": sin_half}
        launch("rope_table", outputs, positions=positions, **fields(raw.RopeTableOptions, options))
    return cos, sin


def rope_table(
    positions: Tensor,
    rotary_dim: int,
    *,
    dtype: torch.dtype = torch.float32,
    theta: float = 10000.0,
    scaling: Literal["default", "linear", "llama3", "yarn"] = "default",
    factor: float = 1.0,
    original_max_position_embeddings: int | None = None,
    low_freq_factor: float = 1.0,
    high_freq_factor: float = 4.0,
    beta_fast: float = 32.0,
    beta_slow: float = 1.0,
    attention_factor: float | None = None,
    mscale: float | None = None,
    mscale_all_dim: float | None = None,
    truncate: bool = True,
) -> tuple[Tensor, Tensor]:
    """`cos` and `sin` for `rope`, each [*positions.shape, rotary_dim], from float64 angles.

    `scaling` is transformers' `rope_type`, and the options after it are that config's keys.
    """
    if rotary_dim <= 0 or rotary_dim % 2:
        raise InvalidArgumentError(f"rotary_dim is {rotary_dim}, expected a positive even number")
    return rope_table_forward(
        positions,
        rotary_dim,
        dtype,
        theta,
        scaling,
        factor,
        original_max_position_embeddings,
        low_freq_factor,
        high_freq_factor,
        beta_fast,
        beta_slow,
        attention_factor,
        mscale,
        mscale_all_dim,
        truncate,
    )
