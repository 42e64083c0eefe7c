"""The reference cases of the operators that have one result and take its gradient, `dy`."""

import inspect

import numpy as np
import pytest
import torch

import stepfuse
from array_checks import assert_both_passes, assert_close, exact
from reference import CASES
from reference.case import as_tuple
from reference.inputs import Maker


def parameters(function):
    return inspect.signature(function).parameters


def takes_dy(name):
    backward = getattr(stepfuse, f"{name.removeprefix('log_')}_backward", None)
    return backward is not None and "dy" in parameters(backward)


OPERATORS = set(filter(takes_dy, (case.operator.__name__ for case in CASES.values())))
# Their array functions differ more from PyTorch's, and have tests of their own.
OPERATORS -= {"embedding", "flash_norm_linear", "group_norm", "lora_linear"}


def passes(case):
    name = case.operator.__name__.removeprefix("log_")
    modulated = name == "rms_norm" and case.arguments.keys() & {"scale", "shift"}
    backward = f"modulated_{name}_backward" if modulated else f"{name}_backward"
    return getattr(stepfuse, f"{name}_forward"), getattr(stepfuse, backward)


def array_name(name):
    return "x" if name == "input" else name


def array_arguments(case):
    """A case's arguments, which are PyTorch's, as the array functions take them."""
    arguments = {"log": True} if case.operator.__name__ == "log_softmax" else {}
    for name, value in case.arguments.items():
        last_axis = (name, value) == ("dim", -1) or (name == "normalized_shape" and len(value) == 1)
        if name in ("stride", "padding", "dilation"):
            height, width = (value, value) if isinstance(value, int) else value
            arguments |= {f"{name}_height": height, f"{name}_width": width}
        elif value is not None and not last_axis:
            arguments[array_name(name)] = value
    return arguments


ARRAY_CASES = [
    case
    for case in CASES.values()
    if case.operator.__name__ in OPERATORS
    and array_arguments(case).keys() <= parameters(passes(case)[0]).keys()
]


def test_every_operator_has_a_case():
    assert {case.operator.__name__ for case in ARRAY_CASES} == OPERATORS


@pytest.mark.parametrize("copies", [1, 2], ids=["dense", "half of each row"])
@pytest.mark.parametrize("case", ARRAY_CASES, ids=str)
def test_matches_the_reference(xp, normal, dtype, case, copies):
    def array(x):
        """float64 stands for the dtype under test, since PyTorch cannot hand bf16 to NumPy."""
        values = x.detach().numpy().astype(dtype if x.dtype == torch.float64 else "f4")
        return xp.asarray(np.tile(values, copies))[..., : x.shape[-1]]

    forward, backward = passes(case)
    tensors = zip(case.tensor_names, case.inputs(Maker("cpu", torch.float64)), strict=True)
    inputs = {array_name(name): array(x) for name, x in tensors}
    arguments = array_arguments(case) | inputs
    y, *saved = as_tuple(forward(**arguments))
    assert y.dtype == dtype

    # The backward pass takes what it needs of the forward pass's arguments and results, by name.
    saved_names = [name for name, p in parameters(forward).items() if p.annotation == "Output"]
    arguments |= dict(zip(saved_names, saved, strict=True))
    # A softmax reads y. A gated activation writes it again.
    arguments["y"] = y if "max" in forward.__name__ else normal(*y.shape, dtype=dtype)
    dy, taken = normal(*y.shape, dtype=dtype), parameters(backward)
    results = as_tuple(backward(dy, **{k: v for k, v in arguments.items() if k in taken}))
    if "y" in taken:
        assert_close(arguments["y"], exact(y))

    names = [name[1:] for name in taken if name in {f"d{each}" for each in parameters(forward)}]
    gradients = {"residual": dy} | dict(zip(names, results, strict=True))
    assert all(gradients[name] is None for name in names if name not in inputs)
    # Saved probabilities are rounded, which limits even an fp32 weight's gradient.
    precision = dtype if "probabilities" in saved_names else None
    actual = [gradients[name] for name in inputs]
    assert_both_passes(case.reference, list(inputs.values()), y, dy, actual, precision)
