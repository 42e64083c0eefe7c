"""The FP8 linear layer as a module."""

import torch
from torch import Tensor

from stepfuse.torch._operators.quantize import fp8_linear


class FP8Linear(torch.nn.Linear):
    """`torch.nn.Linear` on `fp8_linear`. Its parameters keep their dtype."""

    def forward(self, input: Tensor) -> Tensor:
        return fp8_linear(input, self.weight, self.bias)
