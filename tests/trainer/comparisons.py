"""How closely two runs must agree, and how to read a run's gradients."""

from collections.abc import Callable

import pytest
import torch

from reference.models import Tensors, assert_as_accurate, relative_error
from reference_model import Problem, weights_of
from trainer_cli import Run, Trajectory, summary_row

Solve = Callable[..., Run]

# Half the gap between neighbouring bf16 values, relative to them, at its widest.
BF16_ROUNDING = 2.0**-8


def assert_matches(actual: Trajectory, expected: Trajectory) -> None:
    """The agreement of two correct fp32 runs."""
    assert actual.losses == pytest.approx(expected.losses, rel=1e-5)
    assert actual.grad_norms == pytest.approx(expected.grad_norms, rel=1e-5)
    assert actual.weights.keys() == expected.weights.keys()
    for name, weight in expected.weights.items():
        assert relative_error(actual.weights[name], weight) <= 1e-4, name


def assert_follows(actual: Trajectory, exact: Trajectory) -> None:
    """The agreement of a bf16 run with an fp32 one. A loss averages many roundings."""
    assert actual.losses == pytest.approx(exact.losses, rel=BF16_ROUNDING / 4)
    assert actual.grad_norms == pytest.approx(exact.grad_norms, rel=4 * BF16_ROUNDING)


def assert_as_close_as_pytorchs_bf16(gradients: Tensors, problem: Problem) -> None:
    assert_as_accurate(gradients, problem.first_bf16_gradients, problem.reference.first_gradients)


def assert_gradients_match(actual: Tensors, expected: Tensors) -> None:
    """The agreement of two correct fp32 gradients."""
    for name, gradient in expected.items():
        assert relative_error(actual[name], gradient) <= 1e-5, name


def assert_same_bits(actual: Tensors, expected: Tensors) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_identical(actual: Trajectory, expected: Trajectory) -> None:
    assert (actual.losses, actual.grad_norms) == (expected.losses, expected.grad_norms)
    assert_same_bits(actual.weights, expected.weights)


def first_gradients(solve: Solve, problem: Problem, **flags: object) -> Tensors:
    """Reads gradients from the weights after one step.

    That step moves a weight by lr g / (|g| + eps). With eps far above |g|, it is -g lr / eps, and
    with lr / eps large too, the starting weight's rounding is lost in it.
    """
    eps, gain = 2.0**10, 2.0**19
    one_step = {"steps": 1, "warmup_steps": 0, "weight_decay": 0, "max_grad_norm": 0}
    run = solve(problem, lr=gain * eps, adam_eps=eps, **one_step, **flags)
    ratios = {
        name: (start.double() - run.weights[name].double()) / (gain * eps)
        for name, start in weights_of(problem.model).items()
    }
    return {name: eps * ratio / (1 - ratio.abs()) for name, ratio in ratios.items()}


def assert_gpu_attention_is_fused(run: Run, device: str) -> None:
    attention = summary_row(run.log, "attention")
    if device == "cpu":
        assert attention == "tiled"
    elif "this build has no cuDNN" not in attention:
        assert attention.startswith("cuDNN"), attention
        # Only --deterministic may need a tiled backward pass.
        assert "tiled, which" not in attention or "deterministic" in attention, attention
