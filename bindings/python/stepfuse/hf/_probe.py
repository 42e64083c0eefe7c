"""Showing that two functions are equal, by running them on a few rows of random numbers.

That shows it only of smooth functions: a clamp, a branch on a value or a dropout could hide from
any sample. So a function that uses any other operator than those named here is equal to nothing.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from stepfuse.torch._runtime.private import bare_copy, recording_operators

_ARITHMETIC = "add sub rsub mul div neg pow sqrt rsqrt reciprocal sum mean mm linalg_vector_norm"
_ACTIVATIONS = "silu gelu tanh erf sigmoid"
_MOVES = (
    "_to_copy clone alias detach view _unsafe_view expand unsqueeze squeeze transpose t permute"
    " slice select split split_with_sizes unbind cat stack flip"
)
_SMOOTH = frozenset(f"{_ARITHMETIC} {_ACTIVATIONS} {_MOVES}".split())

Function = Callable[..., Any]


class MismatchError(Exception):
    """Says why a module cannot be replaced."""


def outside_checkpoints() -> AbstractContextManager[None]:
    """A checkpoint around this does not take what is saved in it for its own."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


@contextmanager
def probing() -> Iterator[None]:
    """Random numbers then repeat, and the caller's own generator and modes are left as they are."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        outside_checkpoints(),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32)


def forward_with(module: nn.Module, training: bool, **attributes: Any) -> Function:
    """The class's forward method, with these in place of the module's tensors and children."""
    kind = type_before_parametrizations(module)
    stand_in = bare_copy(module, kind)
    vars(stand_in).update(attributes, training=training)
    return lambda *args: type(module).forward(stand_in, *args)


def stub_linear(inputs: int, outputs: int) -> Function:
    """A linear layer of these sizes and of low rank, so that it costs little."""
    down, up = random(inputs, 8) / inputs**0.5, random(8, outputs) / 8**0.5
    return lambda x: x @ down.to(x.dtype) @ up.to(x.dtype)


def _as_list(results: Any) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)


class Sample:
    """A function's results for some inputs, and the gradients of the first `trained` inputs."""

    def __init__(self, function: Function, inputs: Sequence[Tensor], trained: int = 1) -> None:
        self._inputs, self._trained = inputs, trained
        self._upstream: list[Tensor] = []
        used: set[str] = set()

        def recorded(*args: Tensor) -> Any:
            with recording_operators(used):
                return function(*args)

        try:
            self.values = self._run(recorded)
        except Exception as error:
            raise MismatchError(f"it raised {type(error).__name__} on a sample input") from error
        if rough := used - _SMOOTH:
            raise MismatchError(f"it uses {min(rough)}, so no sample can show what it computes")

    def _run(self, function: Function) -> list[Tensor]:
        inputs = [x.clone().requires_grad_(i < self._trained) for i, x in enumerate(self._inputs)]
        results = _as_list(function(*inputs))
        if not self._trained:
            return results
        self._upstream = self._upstream or [torch.randn_like(y) for y in results]
        return [*results, *torch.autograd.grad(results, inputs[: self._trained], self._upstream)]

    def distance(self, function: Function) -> float:
        """The largest relative error of any row."""
        try:
            values = self._run(function)
        except (RuntimeError, ValueError):  # as where the shapes do not fit
            return float("inf")
        if [(x.shape, x.dtype) for x in values] != [(x.shape, x.dtype) for x in self.values]:
            return float("inf")
        errors = [
            ((x.double() - y.double()).norm(dim=-1) / y.double().norm(dim=-1)).max()
            for x, y in zip(values, self.values, strict=True)
        ]
        return torch.stack(errors).nan_to_num(nan=float("inf")).max().item()

    def equals(self, function: Function) -> bool:
        """To within fp32's rounding. GELU and its tanh form are ten times further apart."""
        return self.distance(function) < 1e-5
