"""Norms, embedding and matmul, where test_array_cases.py does not reach."""

from functools import partial

import numpy as np
import pytest
import torch

import stepfuse
from array_checks import (
    assert_both_passes,
    assert_close,
    assert_equal,
    assert_gradients,
    evaluate,
    exact,
    host,
    tensor,
)
from reference import norm
from reference.tensor import embedding, matmul


def test_rstd_includes_eps(normal, dtype):
    x = normal(2, 3, 7, dtype=dtype)
    _, rstd = stepfuse.rms_norm_forward(x, normal(7), eps=0.1, weight_offset=1)
    assert_close(rstd, (np.mean(exact(x) ** 2, axis=-1) + 0.1) ** -0.5)


def test_llama_rounding_rounds_before_the_weight(normal):
    x, weight = normal(4, 64, dtype="float16"), normal(64, dtype="float16")
    normed, _ = stepfuse.rms_norm_forward(x)
    y, _ = stepfuse.rms_norm_forward(x, weight, rounding="llama")
    assert_equal(y, host(normed) * host(weight))
    assert (host(y) != host(stepfuse.rms_norm_forward(x, weight)[0])).any()


def test_add_rms_norm(normal, dtype):
    x, residual, dy, dsum = (normal(3, 7, dtype=dtype) for _ in range(4))
    weight = normal(7, dtype=dtype)

    def formula(x, residual, weight):
        return torch.stack(norm.add_rms_norm(x, residual, [7], weight))

    y, total, rstd = stepfuse.add_rms_norm_forward(x, residual, weight)
    expected = evaluate(formula, x, residual, weight)
    assert_close(y, expected[0])
    assert_close(total, expected[1])
    dx, dweight = stepfuse.rms_norm_backward(dy, total, weight, rstd=rstd, dsum=dsum)
    upstream = np.stack([exact(dy), exact(dsum)])
    assert_gradients((dx, dx, dweight), formula, (x, residual, weight), upstream)


@pytest.mark.parametrize("dy_layout", ["first", "last"])
@pytest.mark.parametrize("x_layout", ["first", "last", "neither"])
def test_group_norm(normal, dtype, x_layout, dy_layout):
    layouts = {
        "first": lambda: normal(2, 4, 3, 2, dtype=dtype),
        "last": lambda: normal(2, 3, 2, 4, dtype=dtype).transpose(0, 3, 1, 2),
        "neither": lambda: normal(2, 4, 2, 3, dtype=dtype).transpose(0, 1, 3, 2),
    }
    x, dy = layouts[x_layout](), layouts[dy_layout]()
    weight, bias = normal(4, dtype=dtype), normal(4, dtype=dtype)

    def formula(x, weight, bias):
        return norm.group_norm(x, 2, weight, bias, eps=0.1)

    y, mean, rstd = stepfuse.group_norm_forward(x, 2, weight, bias, eps=0.1)
    gradients = stepfuse.group_norm_backward(dy, x, 2, weight, mean=mean, rstd=rstd)
    assert_both_passes(formula, (x, weight, bias), y, dy, gradients)
    if x_layout != "neither":
        assert y.strides == gradients[0].strides == x.strides


@pytest.mark.parametrize("index", ["int32", "int64"])
def test_embedding(xp, normal, dtype, index):
    ids = np.array([[4, 0, 4], [2, 1, 4]], index)
    weight, dy = normal(5, 3, dtype=dtype), normal(2, 3, 3, dtype=dtype)
    assert_equal(stepfuse.embedding_forward(xp.asarray(ids), weight), exact(weight)[ids])
    dweight = stepfuse.embedding_backward(dy, xp.asarray(ids), weight, padding_index=2)
    assert_gradients([dweight], partial(embedding, tensor(ids), padding_idx=2), [weight], dy)


def test_an_invalid_id_is_an_error_on_the_cpu():
    with pytest.raises(IndexError, match="ids holds 5,"):
        stepfuse.embedding_forward(np.array([4, 5]), np.ones((5, 3), "float32"))


def test_embedding_counts_invalid_ids(xp, normal):
    count = xp.asarray(np.array(10, "int32"))
    ids = xp.asarray(np.array([0, 5, -1]))
    y = stepfuse.embedding_forward(ids, normal(5, 3), invalid_count=count, dtype="float16")
    assert y.dtype == "float16"
    assert np.isnan(host(y)).all(axis=1).tolist() == [False, True, True]
    assert int(count) == 12


def test_matmul(normal, dtype):
    a, b, dout = (normal(*shape, dtype=dtype) for shape in [(3, 4), (4, 5), (3, 5)])
    da = stepfuse.matmul(dout, b, transpose_b=True)
    db = stepfuse.matmul(a, dout, transpose_a=True)
    assert_both_passes(matmul, (a, b), stepfuse.matmul(a, b), dout, (da, db))


def test_matmul_broadcasts_as_numpy_does(normal, dtype):
    a, b, bias = normal(2, 1, 3, 4, dtype=dtype), normal(6, 4, 5, dtype=dtype), normal(5)
    out = stepfuse.matmul(a, b, bias, alpha=2, beta=-3, dtype="float32")
    assert out.dtype == "float32"
    assert_close(out, evaluate(matmul, a, b, bias, alpha=2, beta=-3))


def test_matmul_accumulates_in_place(normal):
    a, b, total = normal(4, 3).T, normal(4, 5), normal(3, 5)
    expected = exact(total) + exact(a) @ exact(b)
    assert stepfuse.matmul(a, b, total, out=total) is total
    assert_close(total, expected)
