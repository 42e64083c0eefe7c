"""The LoRA array functions, on a float weight and on an INT8 one."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import stepfuse
from array_checks import assert_both_passes, assert_close, assert_same, exact

ROWS, INPUTS, OUTPUTS, RANK = 40, 200, 180, 4
# Three layers, of which the second has no adapter.
OPTIONS = {"scaling": 0.7, "second_start": 90, "third_start": 141, "unadapted": 2}


def stacked(x, weight, a, b):
    first, third = (x @ part.T for part in a.chunk(2))
    updates = [first @ b[:90].T, x.new_zeros(len(x), 51), third @ b[90:].T]
    return x @ weight.T + 0.7 * torch.cat(updates, 1)


@pytest.fixture
def draw(normal):
    """x, the weight, fp32 adapters and dy."""

    def layer(dtype="float32"):
        x, dy = (normal(ROWS, width, dtype=dtype) for width in (INPUTS, OUTPUTS))
        weight = normal(OUTPUTS, INPUTS, dtype=dtype)
        return x, weight, normal(2 * RANK, INPUTS), normal(OUTPUTS - 51, RANK), dy

    return layer


def test_stacked_layers_with_fp32_adapters(draw, dtype):
    x, weight, a, b, dy = draw(dtype)
    y, projected = stepfuse.lora_linear_forward(x, weight, a, b, **OPTIONS)
    results = stepfuse.lora_linear_backward(dy, x, weight, a, b, projected, **OPTIONS)[:3]
    assert y.dtype == projected.dtype == dtype
    frozen = torch.tensor(exact(weight))
    assert_both_passes(lambda x, a, b: stacked(x, frozen, a, b), [x, a, b], y, dy, results, dtype)


def test_the_inputs_gradient_needs_no_input(draw):
    x, weight, a, b, dy = draw()
    expected, *_ = stepfuse.lora_linear_backward(dy, x, weight, a, b, None, db=False, **OPTIONS)
    operands = dy, None, weight, a, b, None
    dx, *rest = stepfuse.lora_linear_backward(*operands, da=False, db=False, **OPTIONS)
    assert_same([dx], [expected])
    assert rest == [None] * 3
    with pytest.raises(stepfuse.InvalidArgumentError, match=r"da .* x"):
        stepfuse.lora_linear_backward(*operands, db=False, **OPTIONS)


def test_gradients_accumulate(draw):
    x, weight, a, b, dy = draw()
    _, projected = stepfuse.lora_linear_forward(x, weight, a, b, **OPTIONS)
    operands = dy, x, weight, a, b, projected
    _, da, db, _ = stepfuse.lora_linear_backward(*operands, **OPTIONS)
    doubled = [2 * exact(da), 2 * exact(db)]
    stepfuse.lora_linear_backward(*operands, dx=False, da=da, db=db, accumulate=True, **OPTIONS)
    assert_close(da, doubled[0])
    assert_close(db, doubled[1])


@pytest.mark.parametrize("chosen", [{}, {"dtype": "float32"}], ids=["default", "float32"])
def test_an_int8_layer_is_close_to_the_exact_one(draw, bfloat16, chosen):
    x, weight, a, b, dy = draw()
    y, projected = stepfuse.lora_linear_forward(x, weight, a, b, **OPTIONS)
    expected = y, *stepfuse.lora_linear_backward(dy, x, weight, a, b, projected, **OPTIONS)[:3]

    x8, weight8, dy8 = (stepfuse.int8_quantize(matrix)[:2] for matrix in (x, weight, dy))
    restored = stepfuse.conv_rot_dequantize(*weight8)[:, :INPUTS]
    transposed = stepfuse.int8_quantize(restored, q=False, q_transposed=True)[3:]
    y, projected = stepfuse.int8_lora_linear_forward(*x8, *weight8, a, b, **OPTIONS, **chosen)
    operands = *dy8, *x8, *transposed, a, b, projected
    dx, da, db, _ = stepfuse.int8_lora_linear_backward(*operands, **OPTIONS, **chosen)

    assert y.dtype == dx.dtype == chosen.get("dtype", bfloat16)
    assert (projected.dtype, da.dtype, db.dtype) == (bfloat16, np.float32, np.float32)
    for actual, wanted in zip((y, dx, da, db), expected, strict=True):
        # Three roundings to INT8, of 0.8% each, and a few to bf16.
        assert np.linalg.norm(exact(actual) - exact(wanted)) < 0.015 * np.linalg.norm(exact(wanted))


_WITHOUT_IMPORTING_BF16 = """
import sys, numpy, stepfuse
{}
x = numpy.ones((2, 2), "float32")
x8 = stepfuse.int8_quantize(x)[:2]
try:
    print(stepfuse.int8_lora_linear_forward(*x8, *x8, x, x)[1].dtype)
except stepfuse.UnsupportedError as error:
    print(error)
"""


@pytest.mark.usefixtures("bfloat16")
@pytest.mark.parametrize(
    ("setup", "output"),
    [("", "bfloat16"), ("sys.modules['ml_dtypes'] = None", "`pip install ml_dtypes`")],
    ids=["installed", "missing"],
)
def test_a_new_bf16_result_finds_ml_dtypes_or_asks_for_it(setup, output):
    command = [sys.executable, "-c", _WITHOUT_IMPORTING_BF16.format(setup)]
    assert subprocess.check_output(command, text=True).strip().endswith(output)
