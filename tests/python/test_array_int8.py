"""The INT8 array functions, against int8.h's definition in NumPy."""

import numpy as np
import pytest

import stepfuse
from array_checks import assert_close, assert_equal, assert_same, exact, host

ml_dtypes = pytest.importorskip("ml_dtypes")
STAGE = np.array([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]]) / 2
EVERYTHING = {"balance": True, "q_transposed": True}


def to_bf16(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float64)


def stages(v, *steps):
    for step in steps:
        v = (STAGE @ v.reshape(-1, 4, step)).reshape(v.shape)
    return v


def rotated(x):
    v = to_bf16(np.pad(x, [(0, 0), (0, -x.shape[1] % 256)]))
    return stages(to_bf16(stages(v, 1, 16)), 4, 64)


def assert_quantizes(q, scale, x):
    """Within what the header allows a back end's order of addition."""
    v = rotated(x)
    expected = np.abs(v).max(axis=1) / 127
    assert (q.dtype, q.shape, scale.dtype) == (np.int8, v.shape, np.float32)
    np.testing.assert_allclose(host(scale), expected, rtol=0.01)
    difference = np.abs(host(q) - np.rint(v / expected[:, None]))
    assert difference.max() <= 1
    assert difference.mean() < 0.02


def assert_quantizes_both_ways(results, x):
    q, scale, balance, q_transposed, scale_transposed = results
    assert_quantizes(q_transposed, scale_transposed, x.T)
    assert_close(balance, np.sqrt(exact(scale_transposed)))
    assert_quantizes(q, scale, to_bf16(x) / exact(balance))


def error(actual, expected):
    return np.linalg.norm(exact(actual) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("shape", [(5, 48), (256, 256), (300, 520)])
def test_quantizing_follows_the_definition(normal, dtype, shape):
    x = normal(*shape, dtype=dtype)
    q, scale, *rest = stepfuse.int8_quantize(x)
    assert rest == [None] * 3
    assert_quantizes(q, scale, exact(x))
    assert_quantizes_both_ways(stepfuse.int8_quantize(x, **EVERYTHING), exact(x))


def test_values_bring_their_scales(normal):
    x = normal(5, 48)
    *rest, q_transposed, scale_transposed = stepfuse.int8_quantize(x, q=False, q_transposed=True)
    assert rest == [None] * 3
    assert_quantizes(q_transposed, scale_transposed, exact(x).T)
    with pytest.raises(stepfuse.InvalidArgumentError, match=r"scale_transposed.*q_transposed"):
        stepfuse.int8_quantize(x, scale_transposed=scale_transposed)


def test_the_norm_quantizes_its_result(normal):
    x, weight = normal(40, 72), normal(72)
    *results, rstd = stepfuse.int8_rms_norm(x, weight, eps=0.5, weight_offset=1, **EVERYTHING)
    expected = (np.mean(exact(x) ** 2, axis=1) + 0.5) ** -0.5
    assert_close(rstd, expected)
    assert_quantizes_both_ways(results, exact(x) * expected[:, None] * (exact(weight) + 1))


def test_swiglu_quantizes_its_result_and_its_gradients(normal):
    gate_up, dy = normal(40, 2 * 136), normal(40, 136)
    gate, up = np.split(exact(gate_up), 2, axis=1)
    sigmoid = 1 / (1 + np.exp(-gate))
    y = gate * sigmoid * up
    assert_quantizes_both_ways(stepfuse.int8_swiglu_forward(gate_up, **EVERYTHING), y)

    *results, y_transposed, y_scale = stepfuse.int8_swiglu_backward(
        dy, gate_up, y_transposed=True, **EVERYTHING
    )
    slopes = [up * sigmoid * (1 + gate * (1 - sigmoid)), gate * sigmoid]
    assert_quantizes_both_ways(results, np.hstack([exact(dy) * slope for slope in slopes]))
    assert_quantizes(y_transposed, y_scale, y.T)


def test_a_product_sums_exactly(xp):
    random = np.random.default_rng(0)
    a, b = (random.integers(-128, 128, (rows, 48)) for rows in (5, 7))
    a_scale, b_scale = (2.0 ** random.integers(-1, 2, rows) for rows in (5, 7))
    bias, addend = (random.integers(-9, 9, shape) for shape in (7, (5, 7)))
    out = stepfuse.int8_matmul(
        *(xp.asarray(x.astype("int8")) for x in (a, b)),
        *(xp.asarray(x.astype("float32")) for x in (a_scale, b_scale, bias, addend)),
    )
    assert_equal(out, np.outer(a_scale, b_scale) * (a @ b.T) + bias + addend)


def test_a_layer_is_close_to_the_exact_one(normal, dtype):
    x, weight, dy, bias = (normal(*s, dtype=dtype) for s in [(40, 72), (24, 72), (40, 24), (24,)])
    q, scale, balance, *kept = stepfuse.int8_quantize(x, **EVERYTHING)
    y = stepfuse.int8_linear_forward(q, scale, balance, weight, bias)
    operands = *stepfuse.int8_quantize(dy, **EVERYTHING), *kept, weight
    dx, dweight = stepfuse.int8_linear_backward(*operands)

    assert y.dtype == dx.dtype == dweight.dtype == dtype
    assert error(y, exact(x) @ exact(weight).T + exact(bias)) < 0.015
    assert error(dx, exact(dy) @ exact(weight)) < 0.015
    assert error(dweight, exact(dy).T @ exact(x)) < 0.015
    assert_same(stepfuse.int8_linear_backward(*operands, dweight=False)[:1], [dx])


def test_a_layer_refuses_a_lost_balance_and_a_weight_of_another_width(normal):
    x, weight = normal(8, 72), normal(24, 72)
    q, scale, balance, *_ = stepfuse.int8_quantize(x, balance=True)
    with pytest.raises(stepfuse.InvalidArgumentError, match="balance is required"):
        stepfuse.int8_linear_forward(q, scale, None, weight)
    with pytest.raises(stepfuse.InvalidArgumentError, match=r"balance has shape \[72\]"):
        stepfuse.int8_linear_forward(q, scale, balance, normal(24, 80))

    y = stepfuse.int8_linear_forward(*stepfuse.int8_quantize(x)[:3], weight, unbalanced=True)
    assert error(y, exact(x) @ exact(weight).T) < 0.015
