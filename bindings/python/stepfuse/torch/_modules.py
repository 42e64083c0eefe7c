"""Module forms. Those that PyTorch has subclass its own, so they have its state-dict keys."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from stepfuse.torch._bypass import is_plain_linear
from stepfuse.torch._cross_entropy import cross_entropy
from stepfuse.torch._embedding import embedding
from stepfuse.torch._geglu import Approximation, geglu, packed_geglu
from stepfuse.torch._group_norm import group_norm
from stepfuse.torch._kl_div import DivergenceReduction, kl_div
from stepfuse.torch._linear_cross_entropy import linear_cross_entropy
from stepfuse.torch._rms_norm import Rounding, add_rms_norm, rms_norm
from stepfuse.torch._softmax import log_softmax, softmax
from stepfuse.torch._swiglu import packed_swiglu, swiglu
from stepfuse.torch._token_loss import Reduction

_Device = torch.device | str | int | None


class _RMSNormBase(nn.RMSNorm):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: _Device = None,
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

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(
            x,
            self.normalized_shape,
            self.weight,
            self.eps,
            weight_offset=self.weight_offset,
            rounding=self.rounding,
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


class KLDivLoss(nn.KLDivLoss):
    """`torch.nn.KLDivLoss` on `kl_div`."""

    def forward(self, input: Tensor, target: Tensor, *, row_mask: Tensor | None = None) -> Tensor:
        reduction = cast(DivergenceReduction, self.reduction)
        return kl_div(
            input, target, reduction=reduction, log_target=self.log_target, row_mask=row_mask
        )


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss`. A call also takes `cross_entropy`'s other keywords."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        *,
        z_loss_scale: float = 0.0,
        softcap: float | None = None,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        self.z_loss_scale = z_loss_scale
        self.softcap = softcap

    def forward(self, input: Tensor, target: Tensor, **extras: Any) -> Tensor:
        return cross_entropy(input, target, **_loss_options(self), **extras)


class LinearCrossEntropyLoss(nn.Module):
    """A head, `linear`, and its loss. A call also takes `linear_cross_entropy`'s other keywords.

    A head that has an adapter or a hook is called, so all its logits are held at once.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        device: _Device = None,
        dtype: torch.dtype | None = None,
        reduction: Reduction = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = -100,
        label_smoothing: float = 0.0,
        z_loss_scale: float = 0.0,
        softcap: float | None = None,
    ) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, num_classes, bias, device, dtype)
        self.register_buffer("weight", weight)
        self.reduction = reduction
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.z_loss_scale = z_loss_scale
        self.softcap = softcap

    def forward(self, input: Tensor, target: Tensor, **extras: Any) -> Tensor:
        head, options = self.linear, _loss_options(self)
        if is_plain_linear(head):
            return linear_cross_entropy(
                input, head.weight, target, linear_bias=head.bias, **options, **extras
            )
        for limit in ("max_kept_tokens", "max_workspace_bytes"):
            extras.pop(limit, None)
        if self.ignore_index is None:
            del options["ignore_index"]
        logits = head(input)
        logits = logits.movedim(-1, 1) if logits.dim() > 2 else logits
        return cross_entropy(logits, target, **options, **extras)


def _loss_options(loss: nn.Module) -> dict[str, Any]:
    names = ("weight", "reduction", "ignore_index", "label_smoothing", "z_loss_scale", "softcap")
    return {name: getattr(loss, name) for name in names}
