"""Comparing NumPy or CuPy results with float64 references."""

import numpy as np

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


def assert_close(actual, expected, precision=None):
    """`precision` is the dtype of the coarsest rounding on the way, if not actual's own."""
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    tolerance = TOLERANCES[np.dtype(precision or actual.dtype).name] * np.abs(expected).max()
    np.testing.assert_allclose(exact(actual), expected, rtol=0, atol=tolerance, equal_nan=False)


def finite_differences(function, inputs, upstream=1.0):
    """The gradients of sum(upstream * function(*inputs)), by central differences."""
    step = 1e-5
    inputs = [exact(array) for array in inputs]
    gradients = [np.empty_like(array) for array in inputs]
    for array, gradient in zip(inputs, gradients, strict=True):
        for index in np.ndindex(array.shape):
            middle = array[index]
            array[index] = middle + step
            above = np.sum(upstream * function(*inputs))
            array[index] = middle - step
            below = np.sum(upstream * function(*inputs))
            array[index] = middle
            gradient[index] = (above - below) / (2 * step)
    return gradients


def assert_gradients(actual, function, inputs, upstream=1.0, precision=None):
    expected = finite_differences(function, inputs, upstream)
    for gradient, array, wanted in zip(actual, inputs, expected, strict=True):
        assert type(gradient) is type(array)
        assert gradient.dtype == array.dtype
        assert_close(gradient, wanted, precision)
