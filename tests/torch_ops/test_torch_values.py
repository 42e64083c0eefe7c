"""Results and gradients against PyTorch in float64, in every dtype and layout."""

import pytest
import torch

import stepfuse.torch as sf
from reference import CASES
from reference.attention import log_softmax
from reference.case import as_tuple
from reference.inputs import Maker
from torch_accuracy import assert_elements_close, check, gradients, upstream_for
from torch_cases import all_cases, all_dtypes, plain_cases


@all_cases
@all_dtypes
def test_matches_float64(case, dtype, device):
    check(case, case.inputs(Maker(device, dtype)), dtype)


@plain_cases
@all_dtypes
def test_the_bounds_catch_a_gradient_that_is_slightly_off(case, dtype):
    error = 1e-3 if dtype == torch.float32 else 0.05

    def planted(*inputs):
        outputs = as_tuple(case.ours(*inputs))
        outputs[0].register_hook(lambda gradient: gradient * (1 + error))
        return tuple(y.clone() for y in outputs)

    with pytest.raises(AssertionError, match="gradient"):
        check(case, case.inputs(Maker("cpu", dtype)), dtype, planted)


def _every_second(x):
    return torch.stack([x, x], -1)[..., 0]


def _transposed(x):
    return x.mT.contiguous().mT if x.dim() > 1 else x


def _unaligned(x):
    return torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape)


def _padded_rows(x):
    return torch.cat([x, x], -1)[..., : x.shape[-1]] if x.dim() else x


def _one_value(x):
    return x.flatten()[0].expand(x.shape)


def _one_row(x):
    return x[(0,) * (x.dim() - 1)].expand(x.shape)


LAYOUTS = [_every_second, _transposed, _unaligned, _padded_rows]


@plain_cases
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_input_layout(case, layout, device):
    inputs = case.inputs(Maker(device, torch.bfloat16))
    inputs = [layout(x.detach()).requires_grad_(x.requires_grad) for x in inputs]
    check(case, inputs, torch.bfloat16)


@plain_cases
@pytest.mark.parametrize("layout", [*LAYOUTS, _one_value, _one_row])
def test_any_gradient_layout(case, layout, device):
    check(case, case.inputs(Maker(device)), upstream=lambda y: [*map(layout, upstream_for(y))])


def test_negated_view():
    case = CASES["rms_norm"]
    check(case, [torch._neg_view(x) for x in case.inputs(Maker("cpu"))])


@plain_cases
def test_no_rows(case, device):
    inputs = case.inputs(Maker(device, rows=0))
    outputs = as_tuple(case.ours(*inputs))
    for result in (*outputs, *gradients(outputs, inputs, upstream_for(outputs))):
        assert not result.any()


@pytest.mark.parametrize("name", ["rope", "qk_norm_rope"])
@pytest.mark.parametrize("by_token", [True, False])
def test_heads_keep_their_layout(name, by_token, device):
    q, k, *rest = CASES[name].inputs(Maker(device))
    if not by_token:
        q, k = (x.detach().contiguous().requires_grad_() for x in (q, k))
    q_out, k_out, dq, dk, *_ = check(CASES[name], [q, k, *rest])
    assert q_out.stride() == dq.stride() == q.stride()
    assert k_out.stride() == dk.stride() == k.stride()


def test_heads_of_one_sequence(device):
    inputs = [x[0] for x in CASES["rope"].inputs(Maker(device))]
    check(CASES["rope"], inputs)


def test_group_norm_keeps_channels_last(device):
    case = CASES["group_norm-channels-last"]
    inputs = case.inputs(Maker(device))
    y, dx, *_ = check(case, inputs)
    assert y.stride() == dx.stride() == inputs[0].stride()


def test_llama_rounding_is_not_rounding_once(device):
    x, weight = CASES["rms_norm"].inputs(Maker(device, torch.bfloat16))
    llama = sf.rms_norm(x, 24, weight, rounding="llama")
    assert torch.equal(llama, sf.rms_norm(x, 24) * weight)
    assert not torch.equal(llama, sf.rms_norm(x, 24, weight))


def test_causal_log_softmax_hides_later_keys(device):
    x = Maker(device).normal(3, 5)
    expected = log_softmax(x.double(), causal=True).float()
    torch.testing.assert_close(sf.log_softmax(x, causal=True), expected)


def test_softmax_takes_dtype_and_scalars(device):
    x = Maker(device, torch.bfloat16).normal(3, 5)
    torch.testing.assert_close(sf.softmax(x, 0, dtype=torch.float32), x.double().softmax(0).float())
    assert sf.softmax(x, 0).is_contiguous()
    assert sf.softmax(x[0, 0], 0).tolist() == 1


def test_kl_div_broadcasts_its_target(device):
    case = CASES["kl_div"]
    x, target = case.inputs(Maker(device))
    check(case, [x, target[0].detach().expand_as(x)], function=lambda x, t: case.ours(x, t[0]))


@pytest.mark.parametrize(
    "options",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 2.0, "high_freq_factor": 5.0},
        {
            "rope_type": "yarn",
            "factor": 4.0,
            "beta_fast": 16.0,
            "beta_slow": 2.0,
            "truncate": False,
        },
        {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.5},
        {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.5},
    ],
    ids=lambda options: options["rope_type"],
)
def test_scaled_rope_tables_match_transformers(options, device):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    options = dict(options)
    if options["rope_type"] != "linear":
        options["original_max_position_embeddings"] = 512
    parameters = options | {"rope_theta": 5e4}
    config = LlamaConfig(head_dim=32, max_position_embeddings=2048, rope_parameters=parameters)
    scaling = options.pop("rope_type")
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[scaling](config)
    positions = torch.arange(0, 2048, 37)
    angles = (positions[:, None] * frequencies.double()).tile(2)

    tables = sf.rope_table(positions.to(device), 32, theta=5e4, scaling=scaling, **options)
    bound = amplitude * (1e-6 + positions[:, None] * 2**-22)  # their frequencies are fp32
    for table, expected in zip(tables, (angles.cos(), angles.sin()), strict=True):
        assert ((table.cpu() - amplitude * expected).abs() <= bound).all()


@all_dtypes
def test_rope_tables_hold_at_far_positions(dtype, device):
    positions = torch.tensor([[0, 1, 4095], [65537, 100003, 131071]])
    frequencies = 1e6 ** (-torch.arange(0, 128, 2, dtype=torch.float64) / 128)
    angles = (positions[..., None] * frequencies).tile(2)
    cos, sin = sf.rope_table(positions.to(device), 128, theta=1e6, dtype=dtype)
    assert cos.dtype == sin.dtype == dtype
    assert_elements_close(cos, angles.cos(), angles.cos().abs())
    assert_elements_close(sin, angles.sin(), angles.sin().abs())
