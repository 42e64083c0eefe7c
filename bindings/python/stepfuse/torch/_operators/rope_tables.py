"""Reading the tables of interleaved RoPE, whose angles are a a b b (Cohere, FLUX) or a b a b (GLM).

Only the values tell which, so the choice is made on the device. It is made for each row alone, so
that a token's result depends on no other row.
"""

import torch
from torch import Tensor

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def by_channel(
    cos: Tensor, sin: Tensor, positions: Tensor | None, seq: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The rows in use, with a column for each channel, and the tokens' positions among them.

    Arguments that the library will refuse, or not read, are returned as they are.
    """
    if seq == 0 or not _are_tables(cos, sin):
        return cos, sin, positions
    if positions is None:
        tables = torch.stack((cos[..., :seq, :], sin[..., :seq, :]))
    elif _can_index(cos, positions):
        tables, positions = _gather(cos, sin, positions)
    else:
        return cos, sin, positions
    first, second = tables.chunk(2, -1)
    repeated = _differ(tables[..., ::2], tables[..., 1::2]) & ~_differ(first, second)
    cos, sin = torch.where(repeated, first.repeat_interleave(2, -1), tables).unbind()
    return cos, sin, positions


def _are_tables(cos: Tensor, sin: Tensor) -> bool:
    alike = (cos.dtype, cos.device) == (sin.dtype, sin.device)
    return alike and cos.dtype in _FLOATS and cos.numel() > 0 and cos.shape[-1] % 2 == 0


def _can_index(table: Tensor, positions: Tensor) -> bool:
    are_indices = positions.dtype in (torch.int32, torch.int64) and positions.numel() > 0
    return are_indices and positions.device == table.device


def _gather(cos: Tensor, sin: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    rows = positions.clamp(0, cos.shape[-2] - 1).long()
    if cos.dim() > 2 and rows.dim() == 2 and cos.shape[-3] == len(rows):  # a table for each sample
        index = rows[..., None].expand(*cos.shape[:-2], -1, cos.shape[-1])
        tables = [table.gather(-2, index) for table in (cos, sin)]
        places = torch.arange(rows.shape[-1], device=rows.device)
    else:
        # Not index_select, which on the CPU first copies a strided table whole.
        tables = [table[..., rows.flatten(), :] for table in (cos, sin)]
        places = torch.arange(rows.numel(), device=rows.device).view(rows.shape)
    # A position out of range stays so.
    return torch.stack(tables), torch.where(rows == positions, places, -1)


def _differ(a: Tensor, b: Tensor) -> Tensor:
    """For each row, in its cosines or its sines. A NaN is no evidence either way."""
    return ((a < b) | (a > b)).any((0, -1), keepdim=True)
