"""Replayed launches give what the function itself would."""

import pytest
import torch

from stepfuse import InvalidArgumentError
from stepfuse.torch._runtime.launch import launch
from stepfuse.torch._runtime.replay import replayed


@pytest.fixture
def runs():
    return []


@pytest.fixture
def combine(runs):
    """out = 2 factor x + y, by way of a temporary."""

    @replayed
    def function(factor, x, y, out):
        runs.append(factor)
        doubled = torch.empty_like(x, memory_format=torch.contiguous_format)
        launch("scale_add", {"out": doubled}, x=x, alpha=2.0)
        launch("scale_add", {"out": out}, x=doubled, y=y, alpha=factor)

    def checked(factor, x, y):
        out = torch.empty(x.shape, device=x.device)
        function(factor, x, y, out)
        torch.testing.assert_close(out, 2 * factor * x + (0 if y is None else y))

    return checked


def test_the_function_runs_once_for_each_layout_and_option(combine, runs, device):
    for _ in range(3):
        for factor, rows, has_y in [
            (1.0, 4, True),
            (3.0, 4, True),
            (1.0, 6, True),
            (1.0, 4, False),
        ]:
            x, y = torch.randn(2, rows, 8, device=device)
            combine(factor, x, y if has_y else None)
    assert len(runs) == 4


def test_one_tensor_given_twice_is_not_taken_for_the_rule(combine):
    x, y = torch.randn(2, 4, 8)
    combine(1.0, x, x)
    combine(1.0, x, y)
    combine(1.0, y, y)


def test_unaligned_tensors_are_not_replayed(combine, runs):
    for _ in range(2):
        combine(1.0, torch.randn(33)[1:].view(4, 8), None)
    assert len(runs) == 2


def test_a_function_that_leaves_work_to_pytorch_is_run_every_time():
    @replayed
    def function(_, x, out):
        launch("scale_add", {"out": out}, x=x + 1)

    for x in torch.randn(2, 4, 8):
        function(None, x, out := torch.empty(4, 8))
        assert torch.equal(out, x + 1)


def test_a_replay_is_checked_as_any_call_is():
    @replayed
    def function(_, x, out):
        launch("scale_add", {"out": out}, x=x)

    function(None, torch.randn(4, 8), torch.empty(4, 8))
    memory = torch.randn(5, 8)
    with pytest.raises(InvalidArgumentError, match="overlap"):
        function(None, memory[:4], memory[1:])
