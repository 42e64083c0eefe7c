"""PEFT's set-ups are what the report says they are."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from peers.cases import Case
from peers.plan import parse_arguments
from peers.step import Step, trained_parameters

CASE = Case("lora", (8,))


def step_of(contender):
    flags = "--device cpu --model tiny --lora-rank 4 --warm-up 1 --repeats 1"
    return Step(contender, parse_arguments(flags.split()))


@pytest.fixture
def compiler(monkeypatch):
    """Counts graphs, and refuses a break in one."""
    counter = CompileCounter()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    torch.compiler.reset()
    return counter


@pytest.mark.parametrize(
    ("contender", "dtype", "recompute"),
    [("peft-trl", torch.float32, "every block"), ("peft-compile", torch.bfloat16, "none")],
)
def test_only_the_adapters_of_seven_layers_are_trained(compiler, contender, dtype, recompute):
    step = step_of(contender)
    assert step.measure(CASE)["recompute"] == recompute
    model, optimizer = step.trained
    adapters = trained_parameters(model)
    assert len(adapters) == len(optimizer.state) == step.sizes.layers * 7 * 2
    assert {(min(adapter.shape), adapter.dtype) for adapter in adapters} == {(4, dtype)}
    # B starts at zero.
    assert all(adapter.any() for adapter in adapters)


def test_preparing_compiles_all_that_the_step_runs(compiler):
    step = step_of("peft-compile")
    step.prepare(CASE)
    # The first block, the other blocks and the loss.
    assert compiler.frame_count == 3
    step.measure(CASE)
    assert compiler.frame_count == 3
