"""Adaptive norms, modulation, FlashNorm, the tiled MLP, sparsemax, attention and quantisation."""

from functools import partial, reduce

import numpy as np
import pytest

import array_formulas as formulas
import stepfuse
from array_checks import assert_close, assert_equal, assert_gradients, exact, host


def modulations(normal, dtype):
    """Scale and shift as the halves of one projection."""
    projection = normal(2, 14, dtype=dtype)
    return projection[:, :7], projection[:, 7:]


def test_layer_norm(normal, dtype):
    x, dy = normal(2, 3, 7, dtype=dtype), normal(2, 3, 7, dtype=dtype)
    weight, bias, (scale, shift) = normal(7), normal(7), modulations(normal, dtype)
    inputs, options = (x, weight, bias, scale, shift), {"scale": scale, "shift": shift}

    def formula(x, weight, bias, scale, shift):
        normed = formulas.rms_norm(x - x.mean(-1, keepdims=True), weight, eps=0.1)
        return formulas.modulate(normed + bias, scale, shift)

    y, mean, rstd = stepfuse.layer_norm_forward(x, weight, bias, eps=0.1, **options)
    assert_close(y, formula(*map(exact, inputs)))
    gradients = stepfuse.layer_norm_backward(dy, x, weight, bias, mean=mean, rstd=rstd, **options)
    assert_gradients(gradients, formula, inputs, exact(dy))
    assert stepfuse.layer_norm_backward(dy, x, mean=mean, rstd=rstd)[1:] == (None,) * 4


def test_modulated_rms_norm(normal, dtype):
    x, dy = normal(2, 3, 7, dtype=dtype), normal(2, 3, 7, dtype=dtype)
    weight, (scale, shift) = normal(7, dtype=dtype), modulations(normal, dtype)
    inputs, options = (x, weight, scale, shift), {"scale": scale, "shift": shift}

    def formula(x, weight, scale, shift):
        return formulas.modulate(formulas.rms_norm(x, weight), scale, shift)

    y, rstd = stepfuse.rms_norm_forward(x, weight, **options)
    assert_close(y, formula(*map(exact, inputs)))
    assert_close(stepfuse.add_rms_norm_forward(x, x, weight, **options)[0], exact(y))
    gradients = stepfuse.modulated_rms_norm_backward(dy, x, weight, rstd=rstd, **options)
    assert_gradients(gradients, formula, inputs, exact(dy))


def test_modulate(normal, dtype):
    x, dy = normal(2, 3, 7, dtype=dtype), normal(2, 3, 7, dtype=dtype)
    inputs = x, *modulations(normal, dtype)
    assert_close(stepfuse.modulate_forward(*inputs), formulas.modulate(*map(exact, inputs)))
    assert_gradients(stepfuse.modulate_backward(dy, *inputs), formulas.modulate, inputs, exact(dy))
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

    def formula(gate, value):
        return exact(residual) + gate[:, None] * value

    y = stepfuse.gated_residual_forward(residual, gate, value)
    assert_close(y, formula(exact(gate), exact(value)))
    gradients = stepfuse.gated_residual_backward(dy, gate, value)
    assert_gradients(gradients, formula, (gate, value), exact(dy))


def test_flash_norm(normal, dtype):
    x, weight, dy = (normal(*shape, dtype=dtype) for shape in [(2, 3, 7), (5, 7), (2, 3, 5)])
    inputs = x, weight, gain, bias = x, weight, normal(7), normal(5)

    def formula(x, weight, gain, bias):
        return formulas.rms_norm(x, gain, eps=0.1, weight_offset=1) @ weight.T + bias

    folded = stepfuse.flash_norm_fold_forward(weight, gain, weight_offset=1)
    y, rstd = stepfuse.flash_norm_linear_forward(x, folded, bias, eps=0.1)
    assert_close(y, formula(*map(exact, inputs)))
    dx, dfolded, dbias = stepfuse.flash_norm_linear_backward(dy, x, folded, bias, rstd=rstd)
    unfolded = stepfuse.flash_norm_fold_backward(dfolded, weight, gain, weight_offset=1)
    assert_gradients((dx, *unfolded, dbias), formula, inputs, exact(dy), precision=dtype)


@pytest.mark.parametrize(
    ("activation", "gated"),
    [
        ("silu", formulas.swiglu),
        ("gelu", partial(formulas.geglu, approximate="none")),
        ("gelu_tanh", partial(formulas.geglu, approximate="tanh")),
    ],
)
def test_tiled_mlp(normal, dtype, activation, gated):
    shapes = [(2, 3, 4), (2, 3, 4), (5, 4), (5, 4), (4, 5)]
    dy, *inputs = (normal(*shape, dtype=dtype) for shape in shapes)
    options = {"activation": activation, "tile_rows": 4}

    def formula(x, to_gate, to_up, to_out):
        return gated(x @ to_gate.T, x @ to_up.T) @ to_out.T

    assert_close(stepfuse.tiled_mlp_forward(*inputs, **options), formula(*map(exact, inputs)))
    gradients = stepfuse.tiled_mlp_backward(dy, *inputs, **options)
    assert_gradients(gradients, formula, inputs, exact(dy))


@pytest.mark.parametrize("causal", [False, True])
def test_sparsemax(normal, dtype, causal):
    x, dy = normal(2, 3, 5, dtype=dtype), normal(2, 3, 5, dtype=dtype)

    def formula(x):
        return formulas.sparsemax(np.where(np.tri(3, 5, 2, dtype=bool) | (not causal), x, -np.inf))

    y = stepfuse.sparsemax_forward(x, causal=causal)
    assert_close(y, formula(exact(x)))
    assert_gradients([stepfuse.sparsemax_backward(dy, y)], formula, [x], exact(dy))


@pytest.mark.parametrize("sparse", [False, True])
def test_multi_token_attention(normal, dtype, sparse):
    shapes = [(1, 2, 3, 3), (1, 2, 5, 5), (2, 1, 3, 2), (2,)]
    dy, *inputs = (normal(*shape, dtype=dtype) for shape in shapes)
    options = {"groups": 2, "stride_height": 2, "padding_height": 1, "dilation_width": 2}

    def formula(scores, weight, bias):
        seen = np.where(np.tri(5, dtype=bool), scores, -np.inf)
        p = formulas.sparsemax(seen) if sparse else np.exp(formulas.log_softmax(seen))
        padded = np.pad(p, [(0, 0), (0, 0), (1, 1), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
        y = np.einsum("bcijhw,chw->bcij", windows[:, :, ::2, :, :, ::2], weight[:, 0])
        return np.tril(y + bias[:, None, None])

    y, saved = stepfuse.multi_token_attention_forward(*inputs, sparse=sparse, **options)
    assert_close(y, formula(*map(exact, inputs)))
    gradients = stepfuse.multi_token_attention_backward(
        dy, saved, *inputs[1:], sparse=sparse, **options
    )
    assert_gradients(gradients, formula, inputs, exact(dy))
    with pytest.raises(stepfuse.InvalidArgumentError, match="stride_height is 0"):
        stepfuse.multi_token_attention_forward(*inputs, stride_height=0)


def test_conv_rot(xp, dtype):
    rotation = reduce(np.kron, [0.5 - np.eye(4)[::-1]] * 4)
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
