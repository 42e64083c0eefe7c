"""AdamW's 8-bit moments, in the form that `optimizer.h` specifies.

The operator does each step's arithmetic. The conversions here serve only to load saved state.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from stepfuse import abi
from stepfuse.torch._shards import is_distributed, is_split_by_rows, local, placed_like

BLOCK_SIZE = abi.STEPFUSE_ADAMW_BLOCK_SIZE
# The codes have names of their own, so that no other optimizer takes them for moments.
NAMES = ("exp_avg_code", "exp_avg_sq_code", "exp_avg_scale", "exp_avg_sq_scale")
_LARGEST_V = 1.875 * 2.0**127


def are_in(state: Mapping[str, object]) -> bool:
    return NAMES[0] in state


def _blocks_in_a_row(param: Tensor) -> int:
    """0 unless the rows of dimension 0 are whole blocks."""
    blocks, rest = divmod(param.shape[1:].numel(), BLOCK_SIZE)
    return 0 if rest else blocks


def can_hold(param: Tensor) -> bool:
    """No block may span two ranks, at this number of them or at any that resumes the run."""
    return not is_distributed(param) or (is_split_by_rows(param) and _blocks_in_a_row(param) > 0)


def scale_shape(param: Tensor) -> tuple[int, ...]:
    """With the parameter's rows where possible, so that a checkpoint can shard both alike."""
    if blocks := _blocks_in_a_row(param):
        return (param.shape[0], blocks)
    return (-(-param.numel() // BLOCK_SIZE),)


def zeros(param: Tensor) -> dict[str, Tensor]:
    own = local(param)
    codes = [
        torch.zeros_like(param, dtype=torch.int8, memory_format=torch.contiguous_format)
        for _ in range(2)
    ]
    scales = [
        placed_like(param, own.new_zeros(scale_shape(own), dtype=torch.float32)) for _ in range(2)
    ]
    return dict(zip(NAMES, codes + scales, strict=True))


def _in_blocks(tensor: Tensor) -> Tensor:
    flat = tensor.flatten().float()
    return pad(flat, (0, -len(flat) % BLOCK_SIZE)).view(-1, BLOCK_SIZE)


def _value_of_v(code: Tensor, scale: Tensor) -> Tensor:
    octave = (code / 8).floor()
    return scale * octave.exp2() * (1 + code / 8 - octave)


def decoded(m_code: Tensor, v_code: Tensor, m_scale: Tensor, v_scale: Tensor) -> dict[str, Tensor]:
    """Flat fp32 moments."""
    v = _value_of_v(_in_blocks(v_code), v_scale.reshape(-1, 1))
    m = m_scale.reshape(-1, 1) * _in_blocks(m_code) * v.sqrt()
    return {"exp_avg": m.flatten()[: m_code.numel()], "exp_avg_sq": v.flatten()[: m_code.numel()]}


def encoded(exp_avg: Tensor, exp_avg_sq: Tensor) -> dict[str, Tensor]:
    """Flat codes and scales. This rounds only once, so it rounds to nearest."""
    m, v = _in_blocks(exp_avg), _in_blocks(exp_avg_sq)
    largest = v.amax(1, keepdim=True).clamp(min=2.0**-95)
    # 16 / 15 carries a value beyond an octave's last code into the next octave.
    v_scale = (torch.frexp(largest * (16 / 15)).exponent - 16.0).exp2()
    v_scale = v_scale.where(largest < _LARGEST_V, torch.nan)
    mantissa, exponent = torch.frexp((v / v_scale).clamp(min=2.0**-16))
    v_code = (8 * (exponent - 2 + 2 * mantissa)).round()
    ratio = m / _value_of_v(v_code, v_scale).sqrt()
    m_scale = ratio.abs().amax(1, keepdim=True).clamp(min=2.0**-100) / 127
    codes = [
        code.nan_to_num().flatten()[: exp_avg.numel()].to(torch.int8)
        for code in ((ratio / m_scale).round(), v_code)
    ]
    return dict(zip(NAMES, [*codes, m_scale.flatten(), v_scale.flatten()], strict=True))
