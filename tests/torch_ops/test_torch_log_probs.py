"""What is special to `token_log_probs`: its optional results, its work and its use in a loss."""

import math

import pytest
import torch
import torch.nn.functional as F

import stepfuse
import stepfuse.torch as sf
from reference import CASES, loss
from reference.inputs import Maker
from torch_accuracy import check, upstream_for
from torch_recording import library_calls

PLAIN, WITH_ENTROPY = CASES["token_log_probs-alone"], CASES["token_log_probs"]


@pytest.mark.parametrize("with_entropy", [False, True])
def test_the_prediction_comes_last(with_entropy, device):
    x, weight, target = PLAIN.inputs(Maker(device))
    options = {"return_entropy": with_entropy, "return_prediction": True}
    log_prob, *entropy, prediction = sf.token_log_probs(x, weight, target, **options)
    assert torch.equal(log_prob, sf.token_log_probs(x, weight, target))
    assert [y.requires_grad for y in entropy] == [True] * with_entropy
    assert torch.equal(prediction, F.linear(x, weight).argmax(-1).where(target != -100, -1))


@pytest.mark.parametrize(("used", "field"), [(0, "dlog_prob"), (1, "dentropy")])
def test_an_unused_result_costs_nothing(used, field, device):
    def upstream(outputs):
        return [dy if i == used else None for i, dy in enumerate(upstream_for(outputs))]

    with library_calls() as calls:
        check(WITH_ENTROPY, WITH_ENTROPY.inputs(Maker(device)), upstream=upstream)
    assert calls[-1][1] & {"dlog_prob", "dentropy"} == {field}


def test_a_frozen_head_gets_no_gradient_work():
    x, weight, target = PLAIN.inputs(Maker("cpu"))
    with library_calls() as calls:
        sf.token_log_probs(x, weight.detach(), target).sum().backward()
    made = [given & {"entropy", "prediction", "dx", "dweight"} for _, given, _ in calls]
    assert made == [set(), {"dx"}]


@pytest.mark.parametrize("training", [False, True])
def test_nothing_but_the_inputs_is_saved(training):
    inputs, saved = WITH_ENTROPY.inputs(Maker("cpu")), set()
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.add(t.data_ptr()), lambda t: t)
    with hooks, torch.set_grad_enabled(training):
        WITH_ENTROPY.ours(*inputs)
    assert saved == {x.data_ptr() for x in inputs if training}


def test_the_workspace_can_be_far_smaller_than_the_logits(device):
    make, limit = Maker(device), 200_000
    inputs = [make.normal(300, 16), make.normal(2000, 16), make.indices(2000, 300, ignored=-100)]
    case = PLAIN.variant(return_entropy=True, temperature=2.0)

    def limited(*tensors):
        return case.variant(max_workspace_bytes=limit).ours(*tensors)

    with library_calls() as calls:
        check(case, inputs, function=limited)
    assert [size for _, _, size in calls] == [limit, limit]


def test_a_bias_of_minus_infinity_leaves_a_distribution_over_the_rest(device):
    make = Maker(device)
    x, weight, target = make.normal(6, 16), make.normal(20, 16), make.indices(5, 6)
    bias = torch.zeros(20, device=device).index_fill(
        0, torch.arange(5, 20, device=device), -math.inf
    )

    def results(weight_rows, **options):
        outputs = sf.token_log_probs(x, weight_rows, target, return_entropy=True, **options)
        return *outputs, *torch.autograd.grad(sum(outputs).sum(), (x, weight))

    expected = results(weight[:5])
    torch.testing.assert_close(results(weight, linear_bias=bias), expected, rtol=1e-5, atol=1e-5)


def test_a_nan_reaches_its_own_token_alone(device):
    make = Maker(device)
    x, weight, target = make.normal(3, 16).detach(), make.normal(20, 16), make.indices(20, 3)
    x[1, 5] = math.nan
    outputs = sf.token_log_probs(x.requires_grad_(), weight, target, return_entropy=True)
    sum(outputs).sum().backward()
    for result in (*outputs, x.grad[:, 0]):
        assert result.isnan().tolist() == [False, True, False]


@pytest.mark.parametrize("temperature", [0.0, -1.0, math.inf, math.nan])
def test_a_bad_temperature_is_refused(temperature):
    with pytest.raises(stepfuse.InvalidArgumentError, match="temperature is"):
        sf.token_log_probs(*PLAIN.inputs(Maker("cpu")), temperature=temperature)


def test_a_target_out_of_range(device):
    x, weight = torch.ones(2, 8, device=device), torch.ones(4, 8, device=device)
    target, count = torch.tensor([0, 4], device=device), torch.full((), 5, device=device)
    log_prob = sf.token_log_probs(x, weight, target, invalid_count=count)
    assert (log_prob.isnan().tolist(), count) == ([False, True], 6)
    with pytest.raises(IndexError, match="target holds 4,"):
        sf.token_log_probs(x.cpu(), weight.cpu(), target.cpu())


@pytest.mark.parametrize("compiled", [False, True])
def test_a_grpo_loss_on_shifted_tokens_that_writes_to_the_results(compiled, device):
    make = Maker(device)
    hidden, weight = make.normal(4, 7, 16), make.normal(37, 16, scale=0.5)
    labels, advantage = make.indices(37, 4, 7, ignored=-100), make.normal(4, 1).detach()

    def grpo(token_log_probs):
        log_prob, entropy = token_log_probs(
            hidden[:, :-1], weight, labels[:, 1:], temperature=0.7, return_entropy=True
        )
        ratio = log_prob.sub_(log_prob.detach().clone()).exp()
        return -(ratio * advantage + entropy.mul_(0.1)).mean()

    ours = torch.compile(grpo, fullgraph=True, backend="aot_eager") if compiled else grpo
    losses = ours(sf.token_log_probs), grpo(loss.token_log_probs)
    actual, expected = ((y, *torch.autograd.grad(y, (hidden, weight))) for y in losses)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)
