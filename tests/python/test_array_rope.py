"""RoPE, with and without the per-head norm, and its tables."""

import numpy as np
import pytest

import stepfuse
from array_checks import assert_both_passes, assert_close, evaluate, exact, tensor
from reference import norm, rope
from stepfuse._arrays import address_of

POSITIONS = np.array([[4, 0, 2], [1, 1, 3]])


def rotating(cos, sin, style="half", full_width=False):
    """The reference for one array of heads. The tables have a row for each token."""
    tables = [tensor(table).tile(1 if full_width else 2) for table in (cos, sin)]
    return lambda x: rope.rope(x, x, *tables, style, "bshd", full_width=full_width)[0]


@pytest.fixture(params=["plain", "every option"])
def rotation(request, xp, normal):
    """The tables, the options, and the formula that they make."""
    plain = request.param == "plain"
    cos, sin = (normal(5, 3 if plain else 2) for _ in range(2))
    options = {"positions": xp.asarray(POSITIONS), "style": "interleaved", "rotary_dim": 4}
    options, rows = ({}, np.arange(3)) if plain else (options, POSITIONS)
    rotate = rotating(exact(cos)[rows], exact(sin)[rows], options.get("style", "half"))
    return (cos, sin), options, rotate


def heads(normal, dtype):
    """q and k as slices of one packed array."""
    packed = normal(2, 3, 4, 6, dtype=dtype)
    return packed[:, :, :2], packed[:, :, 2:3]


def test_rope(normal, dtype, rotation):
    tables, options, rotate = rotation
    inputs, upstream = heads(normal, dtype), heads(normal, dtype)
    results = stepfuse.rope_forward(*inputs, *tables, **options)
    gradients = stepfuse.rope_backward(*upstream, *tables, **options)
    for x, y, dy, dx in zip(inputs, results, upstream, gradients, strict=True):
        assert_both_passes(rotate, [x], y, dy, [dx])


def test_qk_norm_rope(normal, dtype, rotation):
    tables, options, rotate = rotation
    options |= {"eps": 0.1, "weight_offset": 1}
    inputs, upstream = heads(normal, dtype), heads(normal, dtype)
    weights = normal(6, dtype=dtype), normal(6)

    def formula(x, weight):
        return rotate(norm.rms_norm_of_rows(x, weight, eps=0.1, weight_offset=1))

    results = stepfuse.qk_norm_rope_forward(*inputs, *weights, *tables, **options)
    gradients = stepfuse.qk_norm_rope_backward(*upstream, *inputs, *weights, *tables, **options)
    for i, pair in enumerate(zip(inputs, weights, strict=True)):
        assert_both_passes(formula, pair, results[i], upstream[i], gradients[i::2])


def test_k_is_optional(normal, rotation):
    tables, options, rotate = rotation
    q = normal(2, 3, 2, 6)
    q_out, k_out = stepfuse.rope_forward(q, None, *tables, **options)
    assert_close(q_out, evaluate(rotate, q))
    q_normed, k_normed = stepfuse.qk_norm_rope_forward(q, None, None, None, *tables, **options)
    assert_close(q_normed, rotate(norm.rms_norm_of_rows(tensor(q))))
    assert k_out is k_normed is stepfuse.rope_backward(q, None, *tables, **options)[1] is None


@pytest.mark.parametrize("kind", ["sections", "complex", "full width"])
def test_other_models_tables_are_not_copied(normal, launches, kind):
    q, dq_out = normal(2, 3, 2, 12), normal(2, 3, 2, 12)
    if kind == "sections":
        tables = normal(3, 2, 3, 6), normal(3, 2, 3, 6)
        options = {"time_pairs": 1, "height_pairs": 3, "width_pairs": 2}
        angles = [np.choose([0, 1, 1, 1, 2, 2], exact(table)) for table in tables]
    elif kind == "complex":
        table = normal(3, 12).view("complex64")
        tables, options = (table.real, table.imag), {"style": "interleaved"}
        angles = [exact(table) for table in tables]
    else:
        tables = [normal(3, 6).repeat(2, -1) for _ in range(2)]
        options = {"style": "interleaved", "full_width": True}
        angles = [exact(table)[:, ::2] for table in tables]

    q_out, _ = stepfuse.rope_forward(q, None, *tables, **options)
    dq, _ = stepfuse.rope_backward(dq_out, None, *tables, **options)
    assert_both_passes(rotating(*angles, options.get("style", "half")), [q], q_out, dq_out, [dq])
    assert [launch.args.sin.data for launch in launches] == [address_of(tables[1])] * 2


def test_each_channel_reads_its_own_column_of_a_full_width_table(normal):
    q, dq_out, cos, sin = normal(3, 2, 8), normal(3, 2, 8), normal(3, 8), normal(3, 8)

    def formula(heads):
        return rotating(cos, sin, full_width=True)(norm.rms_norm_of_rows(heads))

    rest = None, None, None, cos, sin
    with pytest.raises(stepfuse.InvalidArgumentError, match="cos has shape"):
        stepfuse.qk_norm_rope_forward(q, *rest)
    q_out, _ = stepfuse.qk_norm_rope_forward(q, *rest, full_width=True)
    gradients = stepfuse.qk_norm_rope_backward(dq_out, None, q, *rest, full_width=True)
    assert_both_passes(formula, [q], q_out, dq_out, gradients[:1])


def test_a_position_outside_the_table_is_an_error_on_the_cpu():
    q, table = np.ones((2, 1, 4), "float32"), np.ones((5, 2), "float32")
    with pytest.raises(IndexError, match="positions holds 5,"):
        stepfuse.rope_forward(q, None, table, table, positions=np.array([4, 5]), q_out=q)
    with pytest.raises(IndexError, match="positions holds -1,"):
        stepfuse.qk_norm_rope_forward(q, *[None] * 3, table, table, positions=np.array([0, -1]))
    assert (q == 1).all()


FREQUENCIES = 500.0 ** -(np.arange(8) / 8)
TURNS = 256 * FREQUENCIES / (2 * np.pi)  # in the original context of 256 positions
YARN_RAMP = np.interp(
    np.log([2 * np.pi * 16, 2 * np.pi * 2]) - np.log(256), [-np.log(500), 0], [8, 0]
)


@pytest.mark.parametrize(
    ("options", "slowdown", "amplitude"),
    [
        ({}, 1, 1),
        ({"scaling": "linear"}, 1 / 4, 1),
        (
            {"scaling": "llama3", "low_freq_factor": 2, "high_freq_factor": 10},
            np.interp(TURNS, [2, 10], [1 / 4, 1]),
            1,
        ),
        (
            {"scaling": "yarn", "beta_fast": 16, "beta_slow": 2, "truncate": False},
            np.interp(np.arange(8), YARN_RAMP, [1, 1 / 4]),
            1 + 0.1 * np.log(4),
        ),
    ],
    ids=["default", "linear", "llama3", "yarn"],
)
def test_rope_table(xp, dtype, options, slowdown, amplitude):
    positions = np.array([[0, 1, 2], [77, 4095, 131071]])
    if options:
        options = options | {"factor": 4, "original_max_position_embeddings": 256}
    cos, sin = stepfuse.rope_table(xp.asarray(positions), 16, theta=500, dtype=dtype, **options)
    angles = positions[..., None] * FREQUENCIES * slowdown
    assert cos.dtype == sin.dtype == dtype
    assert_close(cos, amplitude * np.cos(angles))
    assert_close(sin, amplitude * np.sin(angles))
