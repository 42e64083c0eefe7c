"""Gated activations, on separate or packed inputs, and the tiled MLP."""

from torch import Tensor

from stepfuse._types import Activation, Approximation
from stepfuse.errors import InvalidArgumentError
from stepfuse.torch._operators import raw
from stepfuse.torch._runtime.arguments import autocast, promote


def swiglu(
    gate: Tensor, up: Tensor, *, gate_multiplier: float = 1.0, down_multiplier: float = 1.0
) -> Tensor:
    """`silu(gate_multiplier * gate) * up * down_multiplier`, for two tensors of one shape."""
    return raw.swiglu_forward(*promote(gate, up), gate_multiplier, down_multiplier)


def packed_swiglu(
    gate_up: Tensor, *, gate_multiplier: float = 1.0, down_multiplier: float = 1.0
) -> Tensor:
    """`swiglu(*gate_up.chunk(2, dim=-1))`, with the gradient written packed as well."""
    return raw.packed_swiglu_forward(_packed(gate_up), gate_multiplier, down_multiplier)


def geglu(gate: Tensor, up: Tensor, *, approximate: Approximation = "none") -> Tensor:
    """`gelu(gate, approximate=approximate) * up`, for two tensors of one shape."""
    return raw.geglu_forward(*promote(gate, up), approximate)


def packed_geglu(gate_up: Tensor, *, approximate: Approximation = "none") -> Tensor:
    """`geglu(*gate_up.chunk(2, dim=-1))`, with the gradient written packed as well."""
    return raw.packed_geglu_forward(_packed(gate_up), approximate)


def tiled_mlp(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    *,
    activation: Activation = "silu",
    tile_rows: int | None = None,
    max_workspace_bytes: int | None = None,
) -> Tensor:
    """`down(activation(gate(x)) * up(x))`, some rows at a time, from [out, in] weights.

    Nothing of the intermediate width is kept: the backward pass makes gate and up again.

    Args:
        tile_rows: the most rows to take at a time. 16-bit weight gradients are rounded once a tile,
            so their backward pass has at most 8 tiles, whatever this says.
        max_workspace_bytes: a limit on scratch memory, which makes the tiles smaller.
    """
    x, weights = autocast(x), (autocast(gate_weight), autocast(up_weight), autocast(down_weight))
    return raw.tiled_mlp_forward(x, *weights, activation, tile_rows, max_workspace_bytes)


def _packed(gate_up: Tensor) -> Tensor:
    if gate_up.dim() == 0:
        raise InvalidArgumentError("gate_up has no dimensions, expected [..., 2 * width]")
    return gate_up
