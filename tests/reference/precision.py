"""What lets one formula serve in bf16 and in float64, and model its own rounding errors.

The `round_` functions mark where a kernel rounds to 16 bits. Outside `simulate` they do nothing.
"""

from contextlib import contextmanager
from dataclasses import dataclass

import torch


def accumulator_dtype(x):
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def upcast(x):
    return x.to(accumulator_dtype(x))


def scaled(x, factor):
    return x * factor if torch.is_tensor(factor) or factor != 1 else x


def straight_through(value, gradient_of):
    return value.detach() + (gradient_of - gradient_of.detach())


def magnitude(x):
    """The absolute value, through which gradients keep their sign."""
    return straight_through(x.abs(), x)


@dataclass
class Simulation:
    dtype: torch.dtype | None = None
    intermediates: bool = False
    # Whether the formula reached a rounding of an intermediate value.
    rounded: bool = False


_simulation = Simulation()


@contextmanager
def simulate(dtype, intermediates):
    """Has float64 formulas round to `dtype` by definition and, if asked, in their intermediates."""
    global _simulation
    _simulation = Simulation(dtype, intermediates)
    try:
        yield _simulation
    finally:
        _simulation = Simulation()


def rounds_intermediates():
    return _simulation.intermediates


def round_by_definition(x):
    return straight_through(x.to(_simulation.dtype).double(), x) if _simulation.dtype else x


def round_value(x):
    if not rounds_intermediates():
        return x
    _simulation.rounded = True
    return round_by_definition(x)


def round_gradient(x):
    if not (rounds_intermediates() and x.requires_grad):
        return x
    _simulation.rounded = True
    x, dtype = x.clone(), _simulation.dtype
    x.register_hook(lambda gradient: gradient.to(dtype).double())
    return x


def round_both(x):
    return round_gradient(round_value(x))
