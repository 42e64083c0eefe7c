import numpy as np
import pytest

import stepfuse

ml_dtypes = pytest.importorskip("ml_dtypes")
FORMATS = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


@pytest.mark.parametrize("dtype", FORMATS)
def test_quantizing_rounds_as_ml_dtypes_does(dtype):
    x = np.random.default_rng(0).normal(size=(5, 48)).astype("float32") ** 5
    amax = stepfuse.abs_max(x)
    assert amax == np.abs(x).max()
    q, q_transposed, scale = stepfuse.fp8_quantize(x, dtype, amax=amax, q_transposed=True)
    assert q.tobytes() == q_transposed.T.tobytes() == (x / scale).astype(dtype).tobytes()


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_product_reads_every_code(dtype):
    a = np.zeros((256, 16), dtype)
    a[:, 0] = np.arange(256, dtype="uint8").view(dtype)
    b, half = np.ones((16, 16), FORMATS[0]), np.array(0.5, "float32")
    out = stepfuse.scaled_matmul(a, b, half, half)
    np.testing.assert_array_equal(out[:, 3], a[:, 0].astype("float32") / 4)


def test_a_norm_hands_over_its_maximum():
    x, amax = np.random.default_rng(0).normal(size=(5, 48)).astype("float32"), np.zeros((), "f4")
    y, _ = stepfuse.rms_norm_forward(x, amax=amax)
    assert amax == np.abs(y).max()


def test_swiglu_gives_what_quantizing_its_results_would():
    gate_up = np.random.default_rng(0).normal(size=(5, 48)).astype("float32")
    dy, (values, gradients) = gate_up[::-1, :24].copy(), FORMATS
    y, _, scale = stepfuse.fp8_swiglu_forward(gate_up, values)
    plain = stepfuse.swiglu_forward(*np.split(gate_up, 2, axis=1))
    assert y.tobytes() == stepfuse.fp8_quantize(plain, values)[0].tobytes()

    rebuilt = np.zeros((24, 5), values)
    q, _, _ = stepfuse.fp8_swiglu_backward(
        dy, gate_up, gradients, y_scale=scale, y_transposed=rebuilt
    )
    plain = np.hstack(stepfuse.swiglu_backward(dy, *np.split(gate_up, 2, axis=1))[:2])
    assert q.tobytes() == stepfuse.fp8_quantize(plain, gradients)[0].tobytes()
    assert rebuilt.T.tobytes() == y.tobytes()
