"""Adaptive norms, modulation, FlashNorm, sparsemax, attention and quantisation."""

from functools import partial

import numpy as np
import pytest

import stepfuse
from array_checks import (
    assert_both_passes,
    assert_close,
    assert_equal,
    exact,
    host,
    tensor,
)
from reference import attention, norm, quantize


def modulations(normal, dtype):
    """Scale and shift as the halves of one projection."""
    projection = normal(2, 14, dtype=dtype)
    return projection[:, :7], projection[:, 7:]


def test_layer_norm(normal, dtype):
    x, dy = normal(2, 3, 7, dtype=dtype), normal(2, 3, 7, dtype=dtype)
    weight, bias, (scale, shift) = normal(7), normal(7), modulations(normal, dtype)
    inputs, options = (x, weight, bias, scale, shift), {"scale": scale, "shift": shift}

    def formula(x, weight, bias, scale, shift):
        return norm.layer_norm(x, [7], weight, bias, eps=0.1, scale=scale, shift=shift)

    y, mean, rstd = stepfuse.layer_norm_forward(x, weight, bias, eps=0.1, **options)
    gradients = stepfuse.layer_norm_backward(dy, x, weight, bias, mean=mean, rstd=rstd, **options)
    assert_both_passes(formula, inputs, y, dy, gradients)
    assert stepfuse.layer_norm_backward(dy, x, mean=mean, rstd=rstd)[1:] == (None,) * 4


def test_modulated_rms_norm(normal, dtype):
    x, dy = normal(2, 3, 7, dtype=dtype), normal(2, 3, 7, dtype=dtype)
    weight, (scale, shift) = normal(7, dtype=dtype), modulations(normal, dtype)
    inputs, options = (x, weight, scale, shift), {"scale": scale, "shift": shift}

    def formula(x, weight, scale, shift):
        return norm.rms_norm(x, [7], weight, scale=scale, shift=shift)

    y, rstd = stepfuse.rms_norm_forward(x, weight, **options)
    assert_close(stepfuse.add_rms_norm_forward(x, x, weight, **options)[0], exact(y))
    gradients = stepfuse.modulated_rms_norm_backward(dy, x, weight, rstd=rstd, **options)
    assert_both_passes(formula, inputs, y, dy, gradients)


def test_modulate(normal, dtype):
    x, dy = normal(2, 3, 7, dtype=dtype), normal(2, 3, 7, dtype=dtype)
    inputs = x, *modulations(normal, dtype)
    y = stepfuse.modulate_forward(*inputs)
    assert_both_passes(norm.modulate, inputs, y, dy, stepfuse.modulate_backward(dy, *inputs))
    with pytest.raises(stepfuse.InvalidArgumentError, match="shift has type float"):
        stepfuse.modulate_backward(dy, x, shift=1.0)


MODULATED = {
    "modulate": lambda x, m: [stepfuse.modulate_forward(x, m)],
    "modulate backward": lambda x, m: stepfuse.modulate_backward(x, x, m, m),
    "shift backward": lambda x, m: stepfuse.modulate_backward(x, None, shift=m)[2:],
    "gate": lambda x, m: [stepfuse.gated_residual_forward(x, m, x)],
    "gate backward": lambda x, m: stepfuse.gated_residual_backward(x, m, x),
    "rms": lambda x, m: stepfuse.rms_norm_forward(x, shift=m)[:1],
    "add rms": lambda x, m: stepfuse.add_rms_norm_forward(x, x, scale=m)[:2],
    "rms backward": lambda x, m: stepfuse.modulated_rms_norm_backward(
        x, x, rstd=x[..., 0].copy(), scale=m
    )[::2],
    "layer": lambda x, m: stepfuse.layer_norm_forward(x, scale=m, shift=m)[:1],
    "layer backward": lambda x, m: stepfuse.layer_norm_backward(
        x, x, mean=x[..., 0].copy(), rstd=x[..., 1].copy(), scale=m, shift=m
    )[3:],
}


@pytest.mark.parametrize("function", MODULATED.values(), ids=MODULATED)
def test_where_batch_equals_tokens_a_modulation_must_say_which(normal, function):
    x, modulation = normal(3, 3, 7), normal(3, 7)
    with pytest.raises(stepfuse.InvalidArgumentError, match=r"ambiguous .* \[3, 1, 7\]"):
        function(x, modulation)
    # The same rows, in a shape that leaves no doubt.
    expected = function(x[:, :, None], modulation)
    for result, wanted in zip(function(x, modulation[:, None]), expected, strict=True):
        assert result.shape in [(3, 3, 7), (3, 1, 7)]
        assert_equal(result.reshape(wanted.shape), wanted)


def test_gated_residual(normal, dtype):
    residual, value, dy = (normal(2, 3, 7, dtype=dtype) for _ in range(3))
    gate, _ = modulations(normal, dtype)
    y = stepfuse.gated_residual_forward(residual, gate, value)
    gradients = stepfuse.gated_residual_backward(dy, gate, value)
    formula = partial(norm.gated_residual, tensor(residual))
    assert_both_passes(formula, (gate, value), y, dy, gradients)


def test_flash_norm(normal, dtype):
    x, weight, dy = (normal(*shape, dtype=dtype) for shape in [(2, 3, 7), (5, 7), (2, 3, 5)])
    inputs = x, weight, gain, bias = x, weight, normal(7), normal(5)

    def formula(x, weight, gain, bias):
        return norm.flash_norm_linear(x, gain, weight, 0.1, bias, weight_offset=1)

    folded = stepfuse.flash_norm_fold_forward(weight, gain, weight_offset=1)
    y, rstd = stepfuse.flash_norm_linear_forward(x, folded, bias, eps=0.1)
    dx, dfolded, dbias = stepfuse.flash_norm_linear_backward(dy, x, folded, bias, rstd=rstd)
    unfolded = stepfuse.flash_norm_fold_backward(dfolded, weight, gain, weight_offset=1)
    assert_both_passes(formula, inputs, y, dy, (dx, *unfolded, dbias), precision=dtype)


@pytest.mark.parametrize("causal", [False, True])
def test_sparsemax(normal, dtype, causal):
    x, dy = normal(2, 3, 5, dtype=dtype), normal(2, 3, 5, dtype=dtype)
    y = stepfuse.sparsemax_forward(x, causal=causal)
    dx = stepfuse.sparsemax_backward(dy, y)
    assert_both_passes(partial(attention.sparsemax, causal=causal), [x], y, dy, [dx])


@pytest.mark.parametrize("sparse", [False, True])
def test_multi_token_attention(normal, dtype, sparse):
    shapes = [(1, 2, 3, 3), (1, 2, 5, 5), (2, 1, 3, 2), (2,)]
    dy, *inputs = (normal(*shape, dtype=dtype) for shape in shapes)
    options = {"groups": 2, "stride_height": 2, "padding_height": 1, "dilation_width": 2}
    convolution = {"groups": 2, "stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}
    formula = partial(attention.multi_token_attention, sparse=sparse, **convolution)
    y, saved = stepfuse.multi_token_attention_forward(*inputs, sparse=sparse, **options)
    gradients = stepfuse.multi_token_attention_backward(
        dy, saved, *inputs[1:], sparse=sparse, **options
    )
    assert_both_passes(formula, inputs, y, dy, gradients)
    with pytest.raises(stepfuse.InvalidArgumentError, match="stride_height is 0"):
        stepfuse.multi_token_attention_forward(*inputs, stride_height=0)


def test_conv_rot(xp, dtype):
    rotation = quantize.ROTATION.numpy()
    values = np.zeros((2, 256))
    values[:, [3, 77, 200]] = [[127, -64, 2], [-127, 31, 100]]
    x = xp.asarray((values @ rotation * [[1], [4]]).astype(dtype))
    assert_equal(x, values @ rotation * [[1], [4]])

    q, scale = stepfuse.conv_rot_quantize(x)
    assert (q.dtype, host(q).tolist()) == ("int8", values.tolist())
    assert_close(scale, [1, 4])
    restored = stepfuse.conv_rot_dequantize(q, scale, dtype=dtype)
    assert restored.dtype == dtype
    assert_close(restored, exact(x))
