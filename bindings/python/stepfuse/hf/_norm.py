"""Recognising and running RMSNorm, in any of its conventions."""

import inspect
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stepfuse.hf import _operators
from stepfuse.hf._forwards import Patch, count, replacement_of_one_input
from stepfuse.hf._fusable import are_fusable, fits_factor
from stepfuse.hf._operators import Normalization
from stepfuse.hf._premises import Premises
from stepfuse.hf._probe import MismatchError, Sample, forward_with, random
from stepfuse.torch._runtime.private import tensor_names


class Norm(NamedTuple):
    weight_name: str | None
    normalization: Normalization
    promotes: bool


def may_be_norm(module: nn.Module) -> bool:
    """Whether it has no children, and at most one tensor, which is a vector."""
    names = tensor_names(module)
    return (
        all(name == "parametrizations" for name, _ in module.named_children())
        and len(names) <= 1
        and all(getattr(module, name).dim() == 1 for name in names)
        and len(inspect.signature(type(module).forward).parameters) == 2
    )


def recognize_norm(module: nn.Module) -> Patch:
    if not may_be_norm(module):
        raise MismatchError("it is not a plain RMSNorm, with one input and at most one weight")
    names, premises = tensor_names(module), Premises.of_result(module)
    # ZeRO-3 leaves weights empty.
    own_width = getattr(module, names[0]).numel() if names else 0

    def theirs(training: bool, x: Tensor, *weights: Tensor) -> Any:
        return forward_with(module, training, **dict(zip(names, weights, strict=True)))(x)

    def ours(normalization: Normalization) -> Any:
        return lambda x, weight=None: _operators.rms_norm(x, weight, normalization)

    def inputs(*shape: int) -> list[Tensor]:
        """Rows of many sizes tell one epsilon from another."""
        *leading, width = shape
        sizes = torch.logspace(-5, 5, 6, dtype=torch.float32)[:, None]
        x = random(*leading, 6, own_width or width) * sizes
        return [x, *(random(x.shape[-1]) for _ in names)]

    cases = {(96,): False, (2, 80): True, (2, 3, 56): False}
    samples = [
        Sample(partial(theirs, training), inputs(*shape), 1 + len(names))
        for shape, training in cases.items()
    ]
    constants = [
        c for *_, f in premises.code if inspect.isfunction(f) for c in f.__code__.co_consts
    ]
    numbers = {n for n in (*premises.settings.values(), *constants) if type(n) is float}
    candidates = [
        Normalization(eps, offset, "once")
        for eps, offset in product([*sorted(n for n in numbers if 0 < n < 1), 0.0], (0.0, 1.0))
    ]
    found = next((n for n in candidates if all(s.equals(ours(n)) for s in samples)), None)
    if found is None:
        raise MismatchError("it does not compute an RMSNorm")

    x, *weights = inputs(2, 96)
    x = random(*x.shape).bfloat16()
    Sample(partial(theirs, False), [t.half() for t in (x, *weights)], trained=0)  # it may clamp
    rounded = Sample(partial(theirs, False), [x, *(w.bfloat16() for w in weights)], trained=0)
    as_llama = found._replace(rounding="llama")
    if 2 * rounded.distance(ours(as_llama)) < rounded.distance(ours(found)):
        found = as_llama
    if rounded.distance(ours(found)) > 2**-6:
        raise MismatchError("in bf16 it does not compute an RMSNorm")
    promotes = Sample(partial(theirs, False), [x, *weights], trained=0).values[0].dtype != x.dtype
    return Patch(norm_forward, Norm(names[0] if names else None, found, promotes), premises)


def weight_of(norm: Any) -> Any:
    name = norm._stepfuse.plan.weight_name
    return None if name is None else getattr(norm, name)


def can_normalize(norm: Any, x: Tensor, weight: Tensor | None) -> bool:
    if weight is None:
        return are_fusable(x) and x.dim() > 0
    fits = weight.shape == x.shape[-1:] and fits_factor(x, weight, norm._stepfuse.plan.promotes)
    return are_fusable(x, weight) and fits


@replacement_of_one_input
def norm_forward(self: Any, x: Tensor) -> Any:
    weight = weight_of(self)  # a parametrization runs at every read
    if not can_normalize(self, x, weight):
        return NotImplemented
    count(self._stepfuse.calls, "rms_norm")
    return _operators.rms_norm(x, weight, self._stepfuse.plan.normalization)
