"""Rotary position embedding: rope.h."""

from __future__ import annotations

from typing import Literal

from stepfuse._call import Call
from stepfuse._norm import RMS_EPS
from stepfuse._types import Array, DType, MaybeArray, Output, RopeStyle, Rounding


def rope_forward(
    q: Array,
    k: Array | None,
    cos: Array,
    sin: Array,
    *,
    positions: Array | None = None,
    style: RopeStyle = "half",
    rotary_dim: int | None = None,
    time_pairs: int = 0,
    height_pairs: int = 0,
    width_pairs: int = 0,
    full_width: bool = False,
    q_out: Array | None = None,
    k_out: Array | None = None,
) -> tuple[Array, MaybeArray]:
    """Turns each pair of channels by its angle. Returns `(q_out, k_out)`.

    Args:
        q, k: [batch, seq, heads, head_dim] or [seq, heads, head_dim], each with its own heads.
        cos, sin: [rows, rotary_dim / 2] or [1 or batch, rows, rotary_dim / 2]: see `rope_table`.
            A complex table's `.real` and `.imag` serve with no copy (Llama 4).
        positions: [seq] or [1 or batch, seq]: each token's row. By default token s reads row s.
        style: Pair i is channels (i, i + rotary_dim / 2), or if "interleaved", (2i, 2i + 1).
        rotary_dim: Channels from this one on pass through. By default it is head_dim.
        time_pairs, height_pairs, width_pairs: M-RoPE's sections (Qwen2-VL). The tables are then
            [3, 1 or batch, rows, columns], and each section reads its own plane.
        full_width: The tables have rotary_dim columns, and each channel reads its own, as in
            transformers and FLUX.
        q_out, k_out: May be `q` and `k`.
    """
    call = Call("rope_forward", q=q, k=k, cos=cos, sin=sin, positions=positions)
    results = call.output("q_out", q_out, q), call.output("k_out", k_out, k)
    call.indices("positions", "cos", -2)
    call.run(
        style=style,
        rotary_dim=rotary_dim,
        time_pairs=time_pairs,
        height_pairs=height_pairs,
        width_pairs=width_pairs,
        full_width=full_width,
    )
    return results


def rope_backward(
    dq_out: Array | None,
    dk_out: Array | None,
    cos: Array,
    sin: Array,
    *,
    positions: Array | None = None,
    style: RopeStyle = "half",
    rotary_dim: int | None = None,
    time_pairs: int = 0,
    height_pairs: int = 0,
    width_pairs: int = 0,
    full_width: bool = False,
    dq: Output = True,
    dk: Output = True,
) -> tuple[MaybeArray, MaybeArray]:
    """Returns `(dq, dk)`, which may be `dq_out` and `dk_out`."""
    call = Call(
        "rope_backward", dq_out=dq_out, dk_out=dk_out, cos=cos, sin=sin, positions=positions
    )
    gradients = call.optional("dq", dq, dq_out), call.optional("dk", dk, dk_out)
    call.run(
        style=style,
        rotary_dim=rotary_dim,
        time_pairs=time_pairs,
        height_pairs=height_pairs,
        width_pairs=width_pairs,
        full_width=full_width,
    )
    return gradients


def qk_norm_rope_forward(
    q: Array,
    k: Array | None,
    q_weight: Array | None,
    k_weight: Array | None,
    cos: Array,
    sin: Array,
    *,
    positions: Array | None = None,
    style: RopeStyle = "half",
    rotary_dim: int | None = None,
    eps: float = RMS_EPS,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    full_width: bool = False,
    q_out: Array | None = None,
    k_out: Array | None = None,
) -> tuple[Array, MaybeArray]:
    """`rms_norm_forward` of each head, then `rope_forward`, in one pass. Returns `(q_out, k_out)`.

    The weights are [head_dim], and head_dim is at most 512.
    """
    call = Call(
        "qk_norm_rope_forward",
        q=q,
        k=k,
        q_weight=q_weight,
        k_weight=k_weight,
        cos=cos,
        sin=sin,
        positions=positions,
    )
    results = call.output("q_out", q_out, q), call.output("k_out", k_out, k)
    call.indices("positions", "cos", -2)
    call.run(
        style=style,
        rotary_dim=rotary_dim,
        eps=eps,
        weight_offset=weight_offset,
        rounding=rounding,
        full_width=full_width,
    )
    return results


def qk_norm_rope_backward(
    dq_out: Array,
    dk_out: Array | None,
    q: Array,
    k: Array | None,
    q_weight: Array | None,
    k_weight: Array | None,
    cos: Array,
    sin: Array,
    *,
    positions: Array | None = None,
    style: RopeStyle = "half",
    rotary_dim: int | None = None,
    eps: float = RMS_EPS,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    full_width: bool = False,
    dq: Output = True,
    dk: Output = True,
    dq_weight: Output = True,
    dk_weight: Output = True,
    accumulate: bool = False,
) -> tuple[MaybeArray, MaybeArray, MaybeArray, MaybeArray]:
    """Returns `(dq, dk, dq_weight, dk_weight)`.

    Args:
        dq, dk: May be `dq_out` and `dk_out`.
        accumulate: Adds to `dq_weight` and `dk_weight`.
    """
    call = Call(
        "qk_norm_rope_backward",
        dq_out=dq_out,
        dk_out=dk_out,
        q=q,
        k=k,
        q_weight=q_weight,
        k_weight=k_weight,
        cos=cos,
        sin=sin,
        positions=positions,
    )
    gradients = (
        call.optional("dq", dq, q),
        call.optional("dk", dk, k),
        call.optional("dq_weight", dq_weight, q_weight),
        call.optional("dk_weight", dk_weight, k_weight),
    )
    call.accumulate(accumulate, "dq_weight", "dk_weight")
    call.run(
        style=style,
        rotary_dim=rotary_dim,
        eps=eps,
        weight_offset=weight_offset,
        rounding=rounding,
        full_width=full_width,
    )
    return gradients


def rope_table(
    positions: Array,
    rotary_dim: int,
    *,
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
    dtype: DType = "float32",
    cos: Array | None = None,
    sin: Array | None = None,
) -> tuple[Array, Array]:
    """Returns `(cos, sin)`, each [..., rotary_dim / 2], from angles made in float64.

    Pair i at position p has the angle `p * theta**(-2 * i / rotary_dim)`, before scaling.

    Args:
        positions: [...] int32 or int64, such as `arange(seq)`.
        scaling: The `rope_type` of transformers, whose config keys name the options after it.
        dtype: Of new tables.
    """
    call = Call("rope_table", positions=positions)
    call.check("positions", positions)
    shape = (*positions.shape, call.count("rotary_dim", rotary_dim, multiple_of=2) // 2)
    tables = (
        call.output("cos", cos, positions, shape, dtype),
        call.output("sin", sin, positions, shape, dtype),
    )
    if tables[0].shape != shape:  # the library has no rotary_dim but the tables' width
        raise call.error("cos", f"has shape {list(tables[0].shape)}, expected {list(shape)}")
    call.run(
        theta=theta,
        scaling=scaling,
        factor=factor,
        original_max_position_embeddings=original_max_position_embeddings,
        low_freq_factor=low_freq_factor,
        high_freq_factor=high_freq_factor,
        beta_fast=beta_fast,
        beta_slow=beta_slow,
        attention_factor=attention_factor,
        mscale=mscale,
        mscale_all_dim=mscale_all_dim,
        truncate=truncate,
    )
    return tables
