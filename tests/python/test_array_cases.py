"""Every case of an operator whose backward pass takes `dy` and then the forward pass's inputs."""

import inspect
from functools import partial

import pytest
import torch

import stepfuse
from array_checks import assert_both_passes
from reference import CASES
from reference.case import as_tuple
from reference.inputs import Maker


def passes(case):
    names = (f"{case.operator.__name__}_{name}" for name in ("forward", "backward"))
    return [getattr(stepfuse, name, lambda: None) for name in names]


def positional(function):
    return inspect.getfullargspec(function).args


def is_simple(case):
    forward, backward = passes(case)
    same_names = case.arguments.keys() <= inspect.signature(forward).parameters.keys()
    return same_names and positional(backward)[1:] == positional(forward)


SIMPLE = [case for case in CASES.values() if is_simple(case)]


def test_the_simple_operators_are_found():
    found = {case.operator.__name__ for case in SIMPLE}
    assert found >= {"swiglu", "packed_swiglu", "geglu", "packed_geglu", "tiled_mlp", "modulate"}


@pytest.mark.parametrize("case", SIMPLE, ids=str)
def test_matches_the_reference(xp, normal, dtype, case):
    def array(x):
        """float64 stands for the dtype under test, since PyTorch cannot hand bf16 to NumPy."""
        return xp.asarray(x.detach().numpy().astype(dtype if x.dtype == torch.float64 else "f4"))

    inputs = [array(x) for x in case.inputs(Maker("cpu", torch.float64))]
    arguments = case.arguments | dict(zip(case.tensor_names, inputs, strict=True))
    forward, backward = (partial(function, **arguments) for function in passes(case))
    y = forward()
    dy = normal(*y.shape, dtype=dtype)
    by_name = dict(zip(positional(forward.func), as_tuple(backward(dy)), strict=False))
    assert_both_passes(case.reference, inputs, y, dy, [by_name[name] for name in case.tensor_names])
