"""The layers as modules. Those that PyTorch has subclass its own, for its state-dict keys."""

from collections.abc import Sequence
from typing import get_args

import torch
from torch import Tensor, nn
from torch.types import Device

from stepfuse._types import Activation, Approximation, Rounding
from stepfuse.errors import InvalidArgumentError
from stepfuse.torch._operators.attention import (
    Pair,
    as_pair,
    log_softmax,
    multi_token_attention,
    softmax,
    sparsemax,
)
from stepfuse.torch._operators.mlp import geglu, packed_geglu, packed_swiglu, swiglu, tiled_mlp
from stepfuse.torch._operators.norm import add_rms_norm, group_norm, layer_norm, rms_norm
from stepfuse.torch._operators.tensor import embedding
from stepfuse.torch._runtime.bypass import is_plain_linear


class _RMSNormBase(nn.RMSNorm):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        weight_offset: float = 0.0,
        rounding: Rounding = "once",
    ) -> None:
        self.weight_offset = weight_offset  # the base class calls reset_parameters
        self.rounding: Rounding = rounding
        shape = [normalized_shape] if isinstance(normalized_shape, int) else [*normalized_shape]
        super().__init__(shape, eps, elementwise_affine, device, dtype)

    def reset_parameters(self) -> None:
        """Makes the gain 1."""
        if self.elementwise_affine:
            nn.init.constant_(self.weight, 1 - self.weight_offset)

    def extra_repr(self) -> str:
        own = f"weight_offset={self.weight_offset}, rounding={self.rounding}"
        return f"{super().extra_repr()}, {own}"


class RMSNorm(_RMSNormBase):
    """`torch.nn.RMSNorm`, with the extras of `rms_norm`."""

    def forward(
        self, x: Tensor, *, scale: Tensor | None = None, shift: Tensor | None = None
    ) -> Tensor:
        return rms_norm(
            x,
            self.normalized_shape,
            self.weight,
            self.eps,
            weight_offset=self.weight_offset,
            rounding=self.rounding,
            scale=scale,
            shift=shift,
        )


class AddRMSNorm(_RMSNormBase):
    """`RMSNorm` of `x + residual`. Returns that and the sum."""

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return add_rms_norm(
            x,
            residual,
            self.normalized_shape,
            self.weight,
            self.eps,
            weight_offset=self.weight_offset,
            rounding=self.rounding,
        )


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm`. A call also takes `layer_norm`'s `scale` and `shift`."""

    def forward(
        self, input: Tensor, *, scale: Tensor | None = None, shift: Tensor | None = None
    ) -> Tensor:
        return layer_norm(
            input, self.normalized_shape, self.weight, self.bias, self.eps, scale=scale, shift=shift
        )


class GroupNorm(nn.GroupNorm):
    """`torch.nn.GroupNorm` on `group_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class SwiGLU(nn.Module):
    """`swiglu` of two tensors, or `packed_swiglu` of one."""

    def __init__(self, *, gate_multiplier: float = 1.0, down_multiplier: float = 1.0) -> None:
        super().__init__()
        self.gate_multiplier = gate_multiplier
        self.down_multiplier = down_multiplier

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        options = {"gate_multiplier": self.gate_multiplier, "down_multiplier": self.down_multiplier}
        return packed_swiglu(gate, **options) if up is None else swiglu(gate, up, **options)


class GeGLU(nn.Module):
    """`geglu` of two tensors, or `packed_geglu` of one."""

    def __init__(self, *, approximate: Approximation = "none") -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        if up is None:
            return packed_geglu(gate, approximate=self.approximate)
        return geglu(gate, up, approximate=self.approximate)


class Softmax(nn.Softmax):
    """`torch.nn.Softmax` on `softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return softmax(input, self.dim)


class LogSoftmax(nn.LogSoftmax):
    """`torch.nn.LogSoftmax` on `log_softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return log_softmax(input, self.dim)


class Sparsemax(nn.Module):
    """`sparsemax` along one dimension."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        return sparsemax(input, self.dim)


class Embedding(nn.Embedding):
    """`torch.nn.Embedding` on `embedding`."""

    def forward(self, input: Tensor) -> Tensor:
        return embedding(
            input,
            self.weight,
            self.padding_idx,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.sparse,
        )


class TiledMLP(nn.Module):
    """A gated MLP on `tiled_mlp`, with the layers and state-dict keys of transformers' Llama.

    If a layer has an adapter or a hook, the layers are called, and keep what they always do.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: Activation = "silu",
        tile_rows: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if activation not in get_args(Activation):
            choices = ", ".join(get_args(Activation))
            raise InvalidArgumentError(f"activation is {activation!r}, expected one of {choices}")
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, False, device, dtype)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, False, device, dtype)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, False, device, dtype)
        self.activation: Activation = activation
        self.tile_rows = tile_rows

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = layers = self.gate_proj, self.up_proj, self.down_proj
        if all(is_plain_linear(layer) and layer.bias is None for layer in layers):
            weights = gate.weight, up.weight, down.weight
            return tiled_mlp(x, *weights, activation=self.activation, tile_rows=self.tile_rows)
        if self.activation == "silu":
            hidden = swiglu(gate(x), up(x))
        else:
            approximate: Approximation = "none" if self.activation == "gelu" else "tanh"
            hidden = geglu(gate(x), up(x), approximate=approximate)
        y: Tensor = down(hidden)
        return y


class MultiTokenAttention(nn.Module):
    """`multi_token_attention`, with the arguments and keys of `nn.Conv2d`. The bias starts at 0."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        sparse: bool = False,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise InvalidArgumentError(
                f"groups is {groups}, expected a divisor of {in_channels} and {out_channels}"
            )
        shape = (out_channels, in_channels // groups, *as_pair("kernel_size", kernel_size, least=1))
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(out_channels)) if bias else None
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.groups, self.sparse = groups, sparse
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, a=5**0.5)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, scores: Tensor) -> Tensor:
        options = self.stride, self.padding, self.dilation, self.groups, self.sparse
        return multi_token_attention(scores, self.weight, self.bias, *options)
