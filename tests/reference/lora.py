"""A linear layer with a frozen weight and a LoRA adapter."""

import torch
import torch.nn.functional as F

from reference.case import Case
from reference.inputs import ROWS, normal
from reference.precision import round_both, round_gradient, round_value, scaled


def lora_linear(input, weight, a, b, bias=None, *, scaling=1.0):
    projected = round_both(F.linear(round_gradient(input), round_value(a)))
    update = round_value(F.linear(projected, round_value(scaled(b, scaling)), bias))
    return F.linear(input, weight) + update


def _layer(label="", *, leading=(2, ROWS), adapter_dtype=None, **options):
    """The update is as large as the weight's product."""
    return Case(
        lora_linear,
        label,
        input=normal(*leading, 24),
        weight=normal(20, 24, scale=0.25, grad=False),
        a=normal(4, 24, scale=0.25, dtype=adapter_dtype),
        b=normal(20, 4, scale=0.5, dtype=adapter_dtype),
        **options,
    )


PLAIN = [_layer(bias=normal(20, grad=False), scaling=1.7)]

VARIANTS = [
    _layer("fp32-parameters", adapter_dtype=torch.float32, scaling=0.3),
    _layer("trained-bias", bias=normal(20)),
    _layer("one-row", leading=()),
]
