"""The losses' edge cases, and how the linear loss spends its work and memory."""

import math
import re
import weakref

import pytest
import torch
import torch.nn.functional as F

import stepfuse
import stepfuse.torch as sf
from reference import CASES
from reference.inputs import Maker
from torch_accuracy import check, gradients, upstream_for
from torch_recording import library_calls


def _through_identity_head(logits, target, **options):
    head = torch.eye(logits.shape[-1], dtype=logits.dtype, device=logits.device)
    return sf.linear_cross_entropy(logits, head, target, **options)


both_losses = pytest.mark.parametrize("loss", [sf.cross_entropy, _through_identity_head])


def _zeros(device, *shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=device, requires_grad=True)


@both_losses
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_everything_ignored(loss, reduction, device):
    logits = Maker(device).normal(3, 8)
    result = loss(logits, torch.full((3,), -100, device=device), reduction=reduction)
    result.sum().backward()
    assert not result.any()
    assert not logits.grad.any()


@both_losses
@pytest.mark.parametrize("label", [8, -1, 2**32 + 1])
def test_label_out_of_range(loss, label, device):
    count = torch.full((), 5, device=device)
    target = torch.tensor([0, label], device=device)
    assert loss(_zeros(device, 2, 8), target, invalid_count=count).isnan()
    assert count == 6


@both_losses
@pytest.mark.parametrize("label", [8, -1, 2**32 + 1])
def test_a_label_out_of_range_is_pytorchs_error_on_the_cpu(loss, label):
    logits, target = _zeros("cpu", 3, 8), torch.tensor([-100, 7, label])
    for function in (loss, torch.compile(loss, backend="aot_eager"), F.cross_entropy):
        with pytest.raises(IndexError, match=f"{label}.* is out of bounds"):
            function(logits, target)
    assert loss(logits[1:], target[1:], ignore_index=label).isfinite()


@both_losses
def test_a_label_out_of_range_is_not_waited_for_on_a_gpu(loss, cuda):
    assert loss(_zeros(cuda, 2, 8), torch.tensor([0, 8], device=cuda)).isnan()


@pytest.mark.parametrize("index", [8, -1])
def test_an_id_or_position_out_of_range_is_an_error_on_the_cpu(index):
    indices, table, heads = torch.tensor([7, index]), torch.ones(8, 4), torch.ones(1, 2, 4)
    with pytest.raises(IndexError, match=f"ids holds {index},"):
        sf.embedding(indices, table)
    for rope in (sf.rope, sf.qk_norm_rope):
        with pytest.raises(IndexError, match=f"positions holds {index},"):
            rope(heads, heads, table, table, positions=indices)


def test_id_out_of_range(device):
    count = torch.zeros((), dtype=torch.int32, device=device)
    ids = torch.tensor([0, 8, -1, 2**32 + 1], device=device)
    rows = sf.embedding(ids, _zeros(device, 8, 4), invalid_count=count)
    assert rows.isnan().all(-1).tolist() == [False, True, True, True]
    assert count == 3


@both_losses
def test_a_denominator_of_zero_gives_zero(loss, device):
    assert loss(_zeros(device, 2, 8), torch.tensor([0, 1], device=device), denominator=0) == 0


@both_losses
def test_reports(loss, device):
    make = Maker(device)
    logits, target = make.normal(6, 8), make.indices(8, 6, ignored=-100)
    z_loss, prediction = torch.empty((), device=device), torch.empty_like(target)
    loss(logits, target, z_loss_scale=0.1, z_loss_out=z_loss, prediction_out=prediction)
    kept = target != -100
    torch.testing.assert_close(z_loss, 0.1 * logits.logsumexp(-1)[kept].square().mean())
    assert torch.equal(prediction, logits.argmax(-1).where(kept, -1))
    assert not z_loss.requires_grad


@pytest.mark.parametrize("vocab", [1, 7, 50257])
def test_ragged_vocabulary(vocab, device):
    logits = _zeros(device, 2, vocab)
    loss = sf.cross_entropy(logits, torch.tensor([0, vocab - 1], device=device))
    loss.backward()
    assert loss.item() == pytest.approx(math.log(vocab), rel=1e-6, abs=1e-7)
    assert (logits.grad.double().sum(-1).abs() < 1e-5).all()


@both_losses
def test_a_confident_bf16_gradient_is_not_rounded_away(loss, device):
    logits = Maker(device, torch.bfloat16).put(torch.tensor([[8.0, 0]]))
    loss(logits, torch.tensor([0], device=device)).backward()
    assert logits.grad[0, 0].item() == pytest.approx(-3.3535e-4, rel=0.01)


@pytest.mark.parametrize("label", [0, 75968, 151935])
def test_one_finite_logit(label, device):
    logits = torch.full((1, 151936), -torch.inf, device=device)
    logits[0, label] = 3
    loss = sf.cross_entropy(logits.requires_grad_(), torch.tensor([label], device=device))
    loss.backward()
    assert loss == 0
    assert not logits.grad.any()
    assert torch.equal(sf.softmax(logits, -1), logits.isfinite().float())


@pytest.mark.parametrize("log_target", [False, True])
def test_zero_times_log_zero(log_target, device):
    x = Maker(device).put(torch.tensor([0, -torch.inf]))
    target = x.detach() if log_target else x.detach().exp()
    loss = sf.kl_div(x, target, reduction="sum", log_target=log_target)
    loss.backward()
    assert (loss.item(), x.grad.tolist()) == (0, [-1, 0])


def test_fp16_gradients_wait_for_the_loss_scale(device):
    tokens = 16384 if device == "cuda" else 8192
    weight = _zeros(device, 4096, 8, dtype=torch.float16)
    x = torch.ones(tokens, 8, dtype=torch.float16, device=device)
    loss = sf.linear_cross_entropy(x, weight, torch.zeros(tokens, dtype=torch.int64, device=device))
    (loss * 1024).backward()
    assert (weight.grad[1:] == 0.25).all()


def test_the_least_workspace_does_not_stall_bf16_sums(device):
    weight = _zeros(device, 8, 8, dtype=torch.bfloat16)
    x = torch.ones(65536, 8, dtype=torch.bfloat16, device=device)
    target = torch.zeros(65536, dtype=torch.int64, device=device)
    with pytest.raises(stepfuse.WorkspaceTooSmallError) as refusal:
        sf.linear_cross_entropy(x, weight, target, reduction="sum", max_workspace_bytes=16)
    least = int(re.search(r"at least (\d+)", str(refusal.value))[1])
    with library_calls() as calls:
        loss = sf.linear_cross_entropy(
            x, weight, target, reduction="sum", max_workspace_bytes=least
        )
    loss.backward()
    assert calls[0][2] == least
    assert weight.grad[:, 0].tolist() == [-57344] + [8192] * 7


def test_more_kept_tokens_than_the_bound(device):
    inputs = CASES["linear_cross_entropy-sum"].inputs(Maker(device))
    count = torch.zeros((), dtype=torch.int32, device=device)
    assert sf.linear_cross_entropy(*inputs, max_kept_tokens=2, invalid_count=count).isnan()
    kept = (inputs[2] != -100).sum().item()
    assert count == kept - 2
    with pytest.raises(ValueError, match=f"max_kept_tokens is 2, but {kept} are kept"):
        sf.linear_cross_entropy(*(x.cpu() for x in inputs), max_kept_tokens=2)


def _steps(calls):
    """Each call's last word, with the gradients that it wrote."""
    wrote = {"dx", "dweight", "dbias"}
    return [(name.rpartition("_")[2], given & wrote) for name, given, _ in calls]


linear_losses = pytest.mark.parametrize("name", ["linear_cross_entropy", "linear_jsd"])


@linear_losses
@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_a_reduced_loss_makes_only_the_wanted_gradients_in_one_pass(name, frozen):
    inputs = CASES[f"{name}-sum"].inputs(Maker("cpu"))
    inputs = [x.detach() if i == frozen else x for i, x in enumerate(inputs)]
    wanted = {field for i, field in enumerate(["dx", "dweight"]) if i != frozen}
    with library_calls() as calls:
        getattr(sf, name)(*inputs).backward()
    assert _steps(calls) == [("forward", wanted)] + [("add", set())] * len(wanted)


@linear_losses
def test_no_gradient_work_without_gradients(name):
    inputs = CASES[f"{name}-sum"].inputs(Maker("cpu"))
    with library_calls() as calls, torch.no_grad():
        getattr(sf, name)(*inputs)
    assert _steps(calls) == [("forward", set())]


@linear_losses
@pytest.mark.parametrize(("dtype", "reduction"), [(torch.float16, "sum"), (torch.float32, "none")])
def test_the_two_call_form(name, dtype, reduction):
    inputs = CASES[f"{name}-sum"].inputs(Maker("cpu", dtype))
    with library_calls() as calls:
        getattr(sf, name)(*inputs, reduction=reduction).sum().backward()
    assert _steps(calls) == [("forward", set()), ("backward", {"dx", "dweight"})]


@pytest.mark.parametrize("retain", [False, True])
def test_the_weight_gradient_is_never_held_twice(retain, device):
    x, weight, target = CASES["linear_cross_entropy-sum"].inputs(Maker(device))
    loss = sf.linear_cross_entropy(x, weight, target)
    early = weakref.ref(loss.grad_fn.saved_tensors[-2].untyped_storage())
    (loss / 3).backward(retain_graph=retain)
    assert weight.grad.untyped_storage() is early()


def test_a_second_backward_survives_writes_to_the_first_gradients(device):
    case = CASES["linear_cross_entropy"]

    def used_once(*inputs):
        loss = case.ours(*inputs)
        for gradient in gradients([loss], inputs, upstream_for([loss]), retain_graph=True):
            gradient.zero_()
        return loss

    check(case, case.inputs(Maker(device)), function=used_once)


@pytest.mark.parametrize("soft", [False, True], ids=["indices", "probabilities"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("classes", [7, 40000])
def test_cross_entropy_of_rows_far_from_zero(classes, dtype, soft, device):
    """As where a mask has filled a whole row. Its log-sum-exp has no digits left for the sum."""
    generator = torch.Generator().manual_seed(0)
    offsets = torch.tensor([[0], [1e4], [-1e9], [torch.finfo(dtype).min]])
    logits = (torch.randn(4, classes, generator=generator) + offsets).to(dtype)
    target = torch.tensor([1, 2, 3, 4])
    if soft:
        target = torch.randn(4, classes, generator=generator).softmax(1)

    def results(function, logits, target):
        inputs = [logits.clone().requires_grad_(), target.clone().requires_grad_(soft)]
        loss = function(*inputs, reduction="none", label_smoothing=0.1)
        gradients = torch.autograd.grad(loss.sum(), inputs[: 1 + soft])
        return [each.detach().cpu().double() for each in (loss, *gradients)]

    ours = results(sf.cross_entropy, logits.to(device), target.to(device))
    centred = logits.double() - logits.double().amax(1, keepdim=True)
    exact = results(F.cross_entropy, centred, target.double() if soft else target)
    tolerances = [1e-5, 1e-5 if dtype == torch.float32 else 2**-8, 1e-5]
    for got, wanted, tolerance in zip(ours, exact, tolerances, strict=False):
        errors = (got - wanted).view(4, -1).norm(dim=1) / wanted.view(4, -1).norm(dim=1)
        assert errors.max() < tolerance


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_linear_cross_entropy_of_rows_far_from_zero(reduction, device):
    x, head = torch.ones(4, 8, device=device), torch.zeros(8, 8, device=device)
    bias = torch.full((8,), -1e9, device=device, requires_grad=True)
    target = torch.arange(4, device=device)
    sf.linear_cross_entropy(x, head, target, linear_bias=bias, reduction=reduction).sum().backward()
    assert bias.grad.tolist() == pytest.approx([-0.5] * 4 + [0.5] * 4)
