"""The trainer against transformers, and against itself where a flag must change nothing."""

import pytest

from comparisons import (
    BF16_ROUNDING,
    assert_as_close_as_pytorchs_bf16,
    assert_follows,
    assert_gpu_attention_is_fused,
    assert_gradients_match,
    assert_identical,
    assert_matches,
    first_gradients,
)
from reference_model import LEARNING_RATES, MAX_GRAD_NORM
from trainer_cli import PRECISIONS, summary_row, train


def test_fp32_matches_transformers(solve, problem, device):
    run = solve(problem, device=device)
    assert [step["lr"] for step in run.metrics] == pytest.approx(LEARNING_RATES)
    assert max(run.grad_norms) > MAX_GRAD_NORM
    assert_matches(run, problem.reference)


@pytest.mark.parametrize("problem", ["untied", "tied", "packed"], indirect=True)
def test_every_fp32_gradient_matches(solve, problem, device):
    gradients = first_gradients(solve, problem, device=device)
    assert_gradients_match(gradients, problem.reference.first_gradients)


def test_accumulation_matches_one_batch(solve, problem, device):
    run = solve(problem, device=device, batch_size=1, grad_accum=4, poison_memory=True)
    assert_matches(run, problem.reference)


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param({}, id="one-batch"),
        pytest.param({"batch_size": 2, "grad_accum": 2, "grad_accum_dtype": "fp32"}, id="fp32-sum"),
        pytest.param({"batch_size": 1, "grad_accum": 4, "grad_accum_dtype": "bf16"}, id="bf16-sum"),
    ],
)
def test_every_bf16_gradient_is_about_as_close_as_pytorchs(solve, tied, device, flags):
    gradients = first_gradients(
        solve, tied, device=device, dtype="bf16", poison_memory=True, **flags
    )
    assert_as_close_as_pytorchs_bf16(gradients, tied)


@pytest.mark.parametrize("state", ["fp32", "bf16", "int8"])
def test_bf16_follows_fp32(solve, untied, device, state):
    run = solve(untied, device=device, dtype="bf16", optimizer_state=state)
    expected = untied.reference
    assert f"optimizer state {state}" in summary_row(run.log, "precision")
    assert_gpu_attention_is_fused(run, device)
    assert_follows(run, expected)
    # The loss falls by far more than the tolerance.
    assert expected.losses[-1] < expected.losses[0] * (1 - 10 * BF16_ROUNDING)


def test_check_attention_changes_no_result(solve, untied, device):
    flags = {"device": device, "dtype": "bf16", "deterministic": True, "steps": 1}
    checked = solve(untied, check_attention=True, **flags)
    assert_gpu_attention_is_fused(checked, device)
    assert_identical(checked, solve(untied, **flags))


def test_bf16_takes_a_length_that_fills_no_tile(solve, untied, device):
    flags = {"seq_len": 77, "batch_size": 3, "steps": 2, "poison_memory": True}
    exact = solve(untied, device="cpu", **flags)
    run = solve(untied, device=device, dtype="bf16", **flags)
    assert_follows(run, exact)


@pytest.mark.parametrize(
    ("dtype", "recompute"),
    [("fp32", level) for level in ("none", "mlp", "all", "attention")]
    + [("bf16", level) for level in ("all", "attention")],
)
def test_recompute_and_poisoned_memory_change_no_bit(solve, tied, device, dtype, recompute):
    flags = {"device": device, "dtype": dtype, "deterministic": True}
    run = solve(tied, **flags, recompute=recompute, poison_memory=True)
    assert_identical(run, solve(tied, **flags))


@pytest.mark.parametrize("precision", [None, *PRECISIONS])
def test_keeping_norms_changes_no_bit(device, precision):
    flags = {"model": "tiny", "device": device, "dtype": "bf16", "deterministic": True}
    flags |= {"seq_len": 32, "batch_size": 2, "steps": 3} | ({precision: True} if precision else {})
    keeping = train(poison_memory=True, **flags)
    rebuilding = train(recompute="none", **flags)
    assert "keep their norms" in summary_row(keeping.log, "recompute")
    assert summary_row(rebuilding.log, "recompute") == "none"
    assert_identical(keeping, rebuilding)
