"""The INT8 linear layer as a module."""

import torch
from torch import Tensor
from torch.types import Device

from stepfuse.torch._operators.int8 import int8_linear


class Int8Linear(torch.nn.Linear):
    """`torch.nn.Linear` on `int8_linear`. Its parameters keep their dtype."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        backward_only: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.backward_only = backward_only

    def forward(self, input: Tensor) -> Tensor:
        return int8_linear(input, self.weight, self.bias, backward_only=self.backward_only)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, backward_only={self.backward_only}"
