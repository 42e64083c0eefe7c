"""Modulations, FlashNorm and ConvRot's quantisation."""

import numpy as np
import pytest

import stepfuse
from array_checks import assert_both_passes, assert_close, assert_equal, exact, host
from reference import norm, quantize


def test_add_rms_norm_takes_modulations(normal, dtype):
    x, weight, projection = (normal(*shape, dtype=dtype) for shape in [(2, 3, 7), (7,), (2, 14)])
    options = {"scale": projection[:, :7], "shift": projection[:, 7:]}
    y, _ = stepfuse.rms_norm_forward(x, weight, **options)
    assert_close(stepfuse.add_rms_norm_forward(x, x, weight, **options)[0], exact(y))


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
