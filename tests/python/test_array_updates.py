"""The element-by-element operators and the optimizer step."""

import numpy as np
import pytest
import torch

import stepfuse
from array_checks import assert_close, assert_equal, exact, host, tensor


def zeros(xp, shape, dtype="float32"):
    return xp.asarray(np.zeros(shape, dtype))


def test_copy_rounds_to_the_dtype(normal, dtype):
    x = normal(3, 5).T
    out = stepfuse.copy(x, dtype=dtype)
    assert out.dtype == dtype
    assert_equal(out, host(x).astype(dtype))


def test_copy_broadcasts_into_a_view(xp):
    whole = zeros(xp, (2, 4), "int64")
    stepfuse.copy(xp.asarray(np.array([7, 9])), out=whole[:, ::2])
    assert host(whole).tolist() == [[7, 0, 9, 0]] * 2


def test_scale_add(normal, dtype):
    x, y, alpha = normal(3, 1, dtype=dtype), normal(5), normal()
    out = stepfuse.scale_add(x, y, alpha=alpha, beta=-2)
    assert out.dtype == dtype
    assert_close(out, exact(alpha) * exact(x) - 2 * exact(y))
    assert_close(stepfuse.scale_add(x, alpha=3, dtype="float32"), 3 * exact(x))


def test_stochastic_rounding_has_no_bias(xp, bfloat16):
    x = xp.asarray(np.full(10_000, 1 + 2.0**-9, "float32"))
    out = exact(stepfuse.scale_add(x, dtype=bfloat16, stochastic_rounding=True, seed=1))
    assert set(out) == {1, 1 + 2.0**-7}
    assert np.mean(out > 1) == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(
    ("distribution", "mean", "deviation"),
    [("constant", 3, 0), ("uniform", 4, 2 / 12**0.5), ("normal", 3, 2)],
)
def test_fill(xp, distribution, mean, deviation):
    options = {"shift": 3, "scale": 2, "seed": 2**64 - 1}
    whole = stepfuse.fill(zeros(xp, 40_000), distribution, **options)
    assert exact(whole).mean() == pytest.approx(mean, abs=0.05)
    assert exact(whole).std() == pytest.approx(deviation, abs=0.05)
    piece = stepfuse.fill(zeros(xp, 10), distribution, first_index=7, **options)
    assert_equal(piece, whole[7:17])


def test_sum_squares(normal, dtype):
    x, more = normal(3, 5, dtype=dtype), normal(7)
    total = stepfuse.sum_squares(x)
    assert_close(total, np.sum(exact(x) ** 2))
    stepfuse.sum_squares(more, out=total, accumulate=True)
    assert_close(total, np.sum(exact(x) ** 2) + np.sum(exact(more) ** 2))


@pytest.mark.parametrize(
    ("squares", "max_norm", "expected"),
    [(64, None, [5, 0.5, 0, 1]), (64, 2, [5, 0.2, 0, 1]), (np.inf, 2, [np.inf, 0, 1, 0])],
)
def test_clip_factor(xp, squares, max_norm, expected):
    step, sums = zeros(xp, (), "int64"), xp.asarray(np.array([36, squares], "float32"))
    results = stepfuse.clip_factor(sums, max_norm, grad_scale=0.5, step=step)
    assert [float(value) for value in (*results, step)] == pytest.approx(expected, rel=1e-5)


def test_adamw(xp, normal, dtype):
    master = normal(3, 5)
    param = xp.asarray(host(master).astype(dtype))
    moments = zeros(xp, (3, 5)), zeros(xp, (3, 5))
    lr, p = xp.asarray(np.array(0.125, "float32")), tensor(master)
    options = {"beta1": 0.8, "beta2": 0.9, "eps": 0.01, "weight_decay": 0.2, "grad_factor": 0.5}
    theirs = torch.optim.AdamW([p], 0.125, betas=(0.8, 0.9), eps=0.01, weight_decay=0.2)
    for step in 1, 2, 3:
        grad = normal(3, 5, dtype=dtype)
        stepfuse.adamw(param, grad, *moments, master=master, step=step, lr=lr, **options)
        p.grad = 0.5 * tensor(grad)
        theirs.step()
    m, v = theirs.state[p]["exp_avg"], theirs.state[p]["exp_avg_sq"]
    for actual, expected in zip((master, *moments), (p, m, v), strict=True):
        assert_close(actual, expected)
    assert_equal(param, host(master).astype(dtype))


def test_a_gradient_that_overflowed_changes_nothing(xp, normal):
    param, step = normal(4), zeros(xp, (), "int32")
    grad, before = xp.asarray(np.array([1, np.inf, 1, 1], "float32")), exact(param)
    _, factor, skip = stepfuse.clip_factor(stepfuse.sum_squares(grad), 1, step=step)
    stepfuse.adamw(
        param, grad, zeros(xp, 4), zeros(xp, 4), step=step, grad_factor=factor, skip=skip
    )
    assert_equal(param, before)
    assert int(step) == 0


def test_adamw_with_int8_moments(xp, normal):
    param, grad = zeros(xp, 200), normal(200)
    codes = [zeros(xp, 200, "int8") for _ in range(2)]
    scales = {"exp_avg_scale": zeros(xp, 2), "exp_avg_sq_scale": zeros(xp, 2)}
    for step in (1, 2):
        stepfuse.adamw(param, grad, *codes, step=step, lr=1, weight_decay=0, **scales)
    assert exact(param) == pytest.approx(-2 * np.sign(exact(grad)), abs=0.05)
