"""A per-head RMSNorm and rotary position embedding in one pass, in transformers' shapes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from stepfuse._types import RopeStyle, Rounding
from stepfuse.torch._operators.rope import (
    by_token,
    check_positions,
    check_ranks,
    columns_of,
    empty_heads,
    with_tables,
)
from stepfuse.torch._runtime.arguments import (
    as_parameter,
)
from stepfuse.torch._runtime.autograd import Gradients, backward_of
from stepfuse.torch._runtime.custom_op import custom_op, fields
from stepfuse.torch._runtime.launch import launch
from stepfuse.torch._runtime.outputs import empty_as


class _NormAndRotation(NamedTuple):
    cos: Tensor
    sin: Tensor
    positions: Tensor | None
    style: str
    columns: str
    eps: float | None
    weight_offset: float
    rounding: str


@custom_op(returns="q_out k_out", options=_NormAndRotation, replays=True)
def qk_norm_rope_forward(
    q: Tensor, k: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    q_out, k_out, heads = empty_heads(q), empty_heads(k), by_token(q)
    launch(
        "qk_norm_rope_forward",
        {"q_out": by_token(q_out), "k_out": by_token(k_out)},
        max_workspace_bytes=0,
        q=heads,
        k=by_token(k),
        q_weight=q_weight,
        k_weight=k_weight,
        **with_tables(fields(_NormAndRotation, options), heads),
    )
    check_positions("qk_norm_rope_forward", *options[:3])
    return q_out, k_out


@backward_of(qk_norm_rope_forward, gradients="q k q_weight k_weight", replays=True)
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
        gradients[side] = dx = empty_heads(x) if wanted[side] else None
        gradients[side + 2] = dweight = empty_as(weight, wanted[side + 2])
        name = "k" if inputs else "q"  # the library needs a q, so a lone k takes its place
        inputs |= {name: by_token(x), f"d{name}_out": by_token(dy), f"{name}_weight": weight}
        outputs[f"d{name}"] = None if dx is None else by_token(dx)
        outputs[f"d{name}_weight"] = dweight
    if outputs:
        rotation = with_tables(fields(_NormAndRotation, options), inputs["q"])
        launch("qk_norm_rope_backward", outputs, **inputs, **rotation)
    return tuple(gradients)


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
    style: RopeStyle = "half",
    full_width: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm` over each head and then `rope`, in one pass. head_dim is at most 512."""
    check_ranks(q, k)
    q_weight, k_weight = as_parameter(q_weight, q), as_parameter(k_weight, k)
    columns = columns_of(style, full_width)
    return qk_norm_rope_forward(
        q, k, q_weight, k_weight, cos, sin, positions, style, columns, eps, weight_offset, rounding
    )
