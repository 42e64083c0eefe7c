"""Recognising and running a function that rotates q and k, in any of RoPE's conventions."""

from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from stepfuse.hf import _operators
from stepfuse.hf._fusable import are_fusable, fits_factor
from stepfuse.hf._operators import Pairing
from stepfuse.hf._premises import Premises, reachable
from stepfuse.hf._probe import MismatchError, Sample, random

_PAIRINGS = (
    Pairing("half", "own"),
    Pairing("half", "shared"),
    Pairing("interleaved", "own"),
    Pairing("interleaved", "first half"),
    Pairing("interleaved", "shared"),
)


class Rotation(NamedTuple):
    pairing: Pairing
    may_be_partial: bool  # channels beyond the tables pass through
    promotes: bool
    premises: Premises


def _matches(function: Any, pairing: Pairing, head_dim: int, rotary_dim: int) -> bool:
    """The tables are random too, so that no symmetry of theirs is relied on."""
    tables = random(2, 2, 5, rotary_dim // pairing.channels_per_column)
    heads = [random(2, count, 5, head_dim) for count in (4, 3)]
    try:
        sample = Sample(function, [*heads, *tables], trained=2)
    except MismatchError:
        return False
    return sample.equals(partial(_operators.rope, pairing))


def recognize_rotation(home: ModuleType, name: str) -> Rotation | None:
    function = getattr(home, name)
    if isinstance(function, nn.Module):  # no hook is to see the sample
        function = function.forward
    for pairing in _PAIRINGS:
        if _matches(function, pairing, 16, 16) and _matches(function, pairing, 24, 24):
            q, table = (
                random(1, 1, 1, 16).bfloat16(),
                random(1, 1, 16 // pairing.channels_per_column),
            )
            promotes = function(q, q, table, table)[0].dtype != q.dtype
            premises = Premises(object, reachable((home, name), object))
            return Rotation(pairing, _matches(function, pairing, 24, 8), promotes, premises)
    return None


def can_rotate(rotation: Rotation, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """For q and k of [batch, heads, seq, head_dim]."""
    if not (are_fusable(q, k, cos, sin) and (q.dim(), k.dim(), cos.dim()) == (4, 4, 3)):
        return False
    batch, _, seq, head_dim = q.shape
    rotary_dim = cos.shape[2] * rotation.pairing.channels_per_column
    return (
        (q.dtype, cos.dtype, cos.shape) == (k.dtype, sin.dtype, sin.shape)
        and (k.shape[0], k.shape[2], k.shape[3], cos.shape[1]) == (batch, seq, head_dim, seq)
        and cos.shape[0] in (1, batch)
        and rotary_dim % 2 == 0
        and (rotary_dim == head_dim or (rotation.may_be_partial and rotary_dim < head_dim))
        and fits_factor(q, cos, rotation.promotes)
        and not (cos.requires_grad or sin.requires_grad)
    )
