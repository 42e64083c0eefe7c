"""Comparing NumPy or CuPy results with float64 references."""

from functools import partial

import numpy as np
import torch

# As a share of the largest expected value: two ulps for 16 bits. The library's own tests hold it
# to its accuracy bar; these tell a right argument from a wrong one.
TOLERANCES = {"float32": 1e-5, "float16": 2.0**-9, "bfloat16": 2.0**-6}


def host(array):
    return array if isinstance(array, np.ndarray) else array.get()


def exact(array):
    return None if array is None else host(array).astype(np.float64)


def assert_equal(actual, expected):
    np.testing.assert_array_equal(exact(actual), exact(expected), strict=True)
    assert not np.isnan(exact(actual)).any()


def assert_same(actual, expected):
    for array, wanted in zip(actual, expected, strict=True):
        assert_equal(array, wanted)


def assert_close(actual, expected, precision=None):
    """`precision` is the dtype of the coarsest rounding on the way, if not actual's own."""
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    tolerance = TOLERANCES[np.dtype(precision or actual.dtype).name] * np.abs(expected).max()
    np.testing.assert_allclose(exact(actual), expected, rtol=0, atol=tolerance, equal_nan=False)


def tensor(value):
    """An array as a CPU tensor, in float64 if it holds real numbers. Other values pass through."""
    if not hasattr(value, "strides"):
        return value
    return torch.tensor(host(value).copy() if value.dtype.kind in "bic" else exact(value))


def with_options(reference, **options):
    return partial(reference, **{name: tensor(value) for name, value in options.items()})


def evaluate(reference, *arguments, **options):
    return with_options(reference, **options)(*map(tensor, arguments)).numpy()


def assert_gradients(actual, formula, inputs, upstream=1.0, precision=None):
    """`actual` must be the gradients of sum(upstream * formula(*inputs))."""
    leaves = [tensor(array).requires_grad_() for array in inputs]
    expected = torch.autograd.grad((tensor(upstream) * formula(*leaves)).sum(), leaves)
    for gradient, array, wanted in zip(actual, inputs, expected, strict=True):
        assert type(gradient) is type(array)
        assert gradient.dtype == array.dtype
        assert_close(gradient, wanted, precision)


def assert_both_passes(formula, inputs, y, dy, gradients, precision=None):
    assert_close(y, evaluate(formula, *inputs), precision)
    assert_gradients(gradients, formula, inputs, dy, precision)
