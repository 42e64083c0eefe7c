"""A frozen weight that is kept in INT8."""

import torch
from torch import Tensor, nn

from stepfuse.errors import InvalidArgumentError, UnsupportedError
from stepfuse.torch._operators import int8_steps as steps
from stepfuse.torch._operators.quantize import conv_rot_dequantize


class Int8Weight(nn.Module):
    """An `[outputs, inputs]` weight for `lora_linear`, rotated and quantised once.

    It keeps a byte for each element, in rows padded to a multiple of 256, and no reference to the
    original. It moves between devices and is saved as any module is, and a cast leaves it alone.
    """

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        if weight.dim() != 2:
            raise InvalidArgumentError(
                f"weight has shape {list(weight.shape)}, expected [outputs, inputs]"
            )
        if weight.requires_grad:
            raise UnsupportedError(
                "weight requires a gradient, but an Int8Weight is frozen; detach it"
            )
        self.shape = weight.shape
        q, scale = steps.quantize(weight, by_row=True, by_column=False, balanced=False)[:2]
        assert q is not None
        assert scale is not None
        # Not buffers, which DDP broadcasts at every step. As integers, the scales escape `half()`.
        self.q = nn.Parameter(q, requires_grad=False)
        self.scale_bits = nn.Parameter(scale.view(torch.int32), requires_grad=False)
        # Empty. Its shape makes `load_state_dict` refuse another width, which the padding may hide.
        self.register_buffer("unpadded", q.new_empty(0, weight.shape[1]))

    @property
    def scale(self) -> Tensor:
        """Each row's, in fp32."""
        return self.scale_bits.view(torch.float32)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weight that this stands for."""
        return conv_rot_dequantize(self.q, self.scale, dtype)[:, : self.shape[1]].contiguous()

    def extra_repr(self) -> str:
        return f"shape={list(self.shape)}"
