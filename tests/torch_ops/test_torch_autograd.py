"""What autograd, autocast and checkpointing expect of every operator."""

import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import stepfuse
import stepfuse.torch as sf
from reference import CASES, PLAIN
from reference.case import as_tuple
from reference.inputs import Maker
from torch_accuracy import assert_same, check, gradients, run, upstream_for
from torch_cases import plain_cases
from torch_recording import library_calls, pytorch_work


@plain_cases
def test_each_gradient_alone(case, device):
    trainable = [i for i, x in enumerate(case.inputs(Maker(device))) if x.requires_grad]
    for kept in trainable:
        inputs = [x if i == kept else x.detach() for i, x in enumerate(case.inputs(Maker(device)))]
        check(case, inputs)


@pytest.mark.parametrize("name", ["add_rms_norm", "rope", "qk_norm_rope"])
@pytest.mark.parametrize("used", [0, 1])
def test_an_unused_output_costs_nothing(name, used, device):
    def upstream(outputs):
        return [dy if i == used else None for i, dy in enumerate(upstream_for(outputs))]

    # `check` wants None, not zeros, for the gradients that only the other output has.
    check(CASES[name], CASES[name].inputs(Maker(device)), upstream=upstream)


@plain_cases
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(case, mode, device):
    inputs = case.inputs(Maker(device))
    expected = as_tuple(case.ours(*inputs))
    with mode():
        outputs = as_tuple(case.ours(*inputs))
    assert not any(y.requires_grad for y in outputs)
    torch.testing.assert_close(outputs, expected, rtol=1e-6, atol=0)


@plain_cases
def test_a_retained_graph_gives_the_same_gradients_and_overwrites_nothing(case, device):
    inputs = case.inputs(Maker(device))
    outputs = as_tuple(case.ours(*inputs))
    upstream = upstream_for(outputs)
    before = [t.detach().clone() for t in (*inputs, *outputs, *upstream)]
    first = gradients(outputs, inputs, upstream, retain_graph=True)
    kept = [gradient.clone() for gradient in first]
    second = gradients(outputs, inputs, upstream)
    assert_same([*inputs, *outputs, *upstream, *first], [*before, *kept])
    if case.name.startswith("linear_"):  # whose second pass is another algorithm
        torch.testing.assert_close(second, first, rtol=1e-5, atol=1e-5)
    else:
        assert_same(second, first)


@plain_cases
def test_the_usual_path_launches_nothing_from_pytorch(case):
    inputs = case.inputs(Maker("cpu", torch.bfloat16))
    upstream = upstream_for(as_tuple(case.ours(*inputs)))
    work = pytorch_work(lambda: gradients(as_tuple(case.ours(*inputs)), inputs, upstream))
    assert work == [] or case.name == "sum_squares"  # whose backward doubles a scalar


def test_only_a_refused_layout_is_copied():
    x = Maker("cpu").normal(5, 48)
    assert pytorch_work(lambda: sf.swiglu(x[:, :24], x[:, 24:])) == []
    assert pytorch_work(lambda: sf.swiglu(x[:, :24], x[:, ::2])) == ["copy_"]


@pytest.mark.parametrize(
    "name",
    [
        "softmax",
        "rope",
        "kl_div",
        "embedding",
        "matmul",
        "modulate",
        "gated_residual",
        "flash_norm_fold",
        "sparsemax",
        "multi_token_attention",
        "concat",
        "split",
    ],
)
def test_an_input_that_backward_does_not_read_is_not_kept(name):
    first, *rest = CASES[name].inputs(Maker("cpu"))
    x = first.clone()
    storage = weakref.ref(x.untyped_storage())
    outputs = as_tuple(CASES[name].ours(x, *(t.detach() for t in rest)))
    del x
    assert storage() is None
    assert outputs[0].requires_grad


def _selective(policy):
    contexts = partial(create_selective_checkpoint_contexts, lambda *args, **kwargs: policy)
    return {"use_reentrant": False, "context_fn": contexts}


@plain_cases
@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": False},
        {"use_reentrant": True},
        _selective(CheckpointPolicy.MUST_SAVE),
        _selective(CheckpointPolicy.PREFER_RECOMPUTE),
    ],
    ids=["non-reentrant", "reentrant", "selective-save", "selective-recompute"],
)
def test_checkpointing(case, options, device):
    inputs = case.inputs(Maker(device))
    expected = run(case.ours, inputs)
    outputs = as_tuple(checkpoint(case.ours, *inputs, **options))
    torch.autograd.backward(outputs, upstream_for(outputs))
    assert_same([x.grad for x in inputs if x.requires_grad], expected[len(outputs) :])


@pytest.mark.parametrize("case", [c for c in PLAIN if c.name not in ("concat", "split")], ids=str)
def test_double_backward_is_refused(case):
    inputs = case.inputs(Maker("cpu"))
    outputs = as_tuple(case.ours(*inputs))
    upstream = [dy.requires_grad_() for dy in upstream_for(outputs)]
    first = gradients(outputs, inputs, upstream, create_graph=True)
    with pytest.raises(stepfuse.UnsupportedError, match="double backward"):
        first[0].sum().backward()


def test_a_tangent_is_not_dropped_silently():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        sf.softmax(forward_ad.make_dual(torch.ones(3), torch.ones(3)))


def test_a_result_can_be_written_in_place():
    x, weight = CASES["rms_norm"].inputs(Maker("cpu"))
    (doubled,) = torch.autograd.grad(sf.rms_norm(x, 24, weight).mul_(2).sum(), weight)
    (plain,) = torch.autograd.grad(sf.rms_norm(x, 24, weight).sum(), weight)
    assert torch.equal(doubled, 2 * plain)


def test_writing_a_saved_input_is_noticed():
    x, weight = CASES["rms_norm"].inputs(Maker("cpu"))
    y = sf.rms_norm(x, 24, weight)
    sf.fill_(weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(
    "name",
    [
        "rms_norm-fp32-weight",
        "group_norm-fp32-parameters",
        "linear_cross_entropy-fp32-parameters",
        "layer_norm-fp32-parameters",
        "modulate-fp32-parameters",
        "multi_token_attention-fp32-parameters",
        "linear_jsd-fp32-parameters",
        "token_log_probs-fp32-parameters",
        "lora_linear-fp32-parameters",
    ],
)
def test_autocast_takes_fp32_weights_as_they_are(name, device):
    case = CASES[name]
    inputs = case.inputs(Maker(device, torch.bfloat16))
    expected = run(case.ours, inputs)
    with torch.autocast(device, torch.bfloat16):
        assert_same(run(case.ours, inputs), expected)
        if device == "cpu":
            assert pytorch_work(lambda: case.ours(*inputs)) == []


@pytest.mark.parametrize(
    "name",
    [
        "matmul",
        "linear_cross_entropy-sum",
        "tiled_mlp",
        "flash_norm_linear",
        "linear_jsd",
        "token_log_probs-alone",
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_narrows_products(name, dtype, device):
    case = CASES[name]
    narrow = case.inputs(Maker(device, dtype))
    wide = [x.detach().float().requires_grad_() if x.requires_grad else x for x in narrow]
    with torch.autocast(device, dtype), library_calls() as calls:
        result = case.ours(*wide)
    torch.testing.assert_close(result, case.ours(*narrow), rtol=1e-5, atol=0)
    assert len(calls) == 1
    assert all(g.dtype == torch.float32 for g in gradients([result], wide, upstream_for([result])))


def test_autocast_result_dtypes_are_pytorchs(device):
    make = Maker(device, torch.bfloat16)
    x, wide, target = make.normal(4, 8), make.normal(4, 8, dtype=torch.float32), make.indices(4, 4)
    with torch.autocast(device, torch.bfloat16):
        for call in (
            lambda f: f.softmax(x, -1),
            lambda f: f.log_softmax(x, -1),
            lambda f: f.cross_entropy(x, target),
            lambda f: f.kl_div(x, x, reduction="none", log_target=True),
            lambda f: f.kl_div(x, wide, reduction="sum", log_target=True),
            lambda f: f.embedding(target, wide),
        ):
            assert call(sf).dtype == call(F).dtype
        assert sf.swiglu(x, wide).dtype == (F.silu(x) * wide).dtype
        assert sf.add_rms_norm(x, wide, 8)[1].dtype == (x + wide).dtype
        assert sf.gated_residual(wide, x, x).dtype == (wide + x * x).dtype


def test_a_16_bit_weight_beside_fp32_activations(device):
    case = CASES["rms_norm"]
    make = Maker(device)
    y, _, dweight = check(case, [make.normal(3, 24), make.normal(24, dtype=torch.bfloat16)])
    assert (y.dtype, dweight.dtype) == (torch.float32, torch.bfloat16)


def test_an_upstream_gradient_that_autograd_knows_to_be_zero(device):
    x = torch.randn(2, 8, device=device, requires_grad=True)
    torch.sgn(sf.rms_norm(x, (8,))).sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))
