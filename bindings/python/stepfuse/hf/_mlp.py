"""Recognising and running a gated MLP: down(activation(gate(x)) * up(x))."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import permutations, product
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor, nn

from stepfuse._types import Activation
from stepfuse.hf import _operators
from stepfuse.hf._forwards import Patch, count, replacement_of_one_input
from stepfuse.hf._fusable import are_fusable
from stepfuse.hf._gated_mlp import GatedMlp, can_join
from stepfuse.hf._linear import int8_mlp, linear_children
from stepfuse.hf._lora import call_layers
from stepfuse.hf._premises import Premises
from stepfuse.hf._probe import Function, MismatchError, Sample, forward_with, random, stub_linear
from stepfuse.torch._runtime.arguments import HALF_DTYPES
from stepfuse.torch._runtime.bypass import as_in_forward, calls_only_forward
from stepfuse.torch._runtime.private import tensor_names


class Mlp(NamedTuple):
    """Children go by their names."""

    first: tuple[str, ...]  # gate and up, or one layer that makes both
    gate_leads: bool  # in the result of that one layer
    down: str
    activation: Activation
    activation_modules: tuple[tuple[str, Premises], ...] = ()
    lora: bool = True


def may_be_gated_mlp(module: nn.Module) -> bool:
    """Whether it has linear layers of the right sizes, and no weights besides."""
    others = [child for child in module.children() if child not in linear_children(module).values()]
    return any(_layouts(module)) and not any(
        tensor_names(each) for each in (module, *(m for child in others for m in child.modules()))
    )


def _layouts(module: nn.Module) -> Iterator[tuple[tuple[str, ...], bool, str]]:
    layers = linear_children(module)
    if len(layers) not in (2, 3):
        return
    for *first, down in permutations(layers):
        width = layers[down].in_features * (2 if len(first) == 1 else 1)
        shapes = {(layers[name].in_features, layers[name].out_features) for name in first}
        if len(shapes) == 1 and shapes.pop()[1] == width:
            yield tuple(first), True, down
            if len(first) == 1:
                yield tuple(first), False, down


def recognize_mlp(module: nn.Module, lora: bool) -> Patch:
    if not may_be_gated_mlp(module):
        raise MismatchError("it is not a plain gated MLP, with two or three linear layers")
    layers = linear_children(module)
    stubs = {name: stub_linear(m.in_features, m.out_features) for name, m in layers.items()}
    others = {name: child for name, child in module.named_children() if name not in layers}

    def theirs(training: bool, linear_layers: dict[str, Function] = stubs) -> Function:
        activations = {name: forward_with(child, training) for name, child in others.items()}
        return forward_with(module, training, **linear_layers, **activations)

    def ours(plan: Mlp, x: Tensor) -> Any:
        return stubs[plan.down](_gated(plan, [stubs[name](x) for name in plan.first]))

    first, *_ = next(_layouts(module))
    x = 2 * random(2, 3, layers[first[0]].in_features)
    samples = [Sample(theirs(training), [x]) for training in (False, True)]
    watched = tuple((name, Premises.of_result(child)) for name, child in others.items())
    for (first, gate_leads, down), activation in product(_layouts(module), get_args(Activation)):
        plan = Mlp(first, gate_leads, down, activation, watched, lora)
        if all(sample.equals(partial(ours, plan)) for sample in samples):
            _check_half_precision(partial(theirs, True), stubs, x)
            return Patch(mlp_forward, plan, Premises.of_result(module))
    raise MismatchError("it computes neither SwiGLU nor GeGLU")


def _check_half_precision(
    theirs: Callable[[dict[str, Function]], Function], stubs: dict[str, Function], x: Tensor
) -> None:
    """Some modules guard against overflow there, by a clamp or by working in fp32."""
    seen = set()

    def watched(stub: Function, x: Tensor) -> Any:
        seen.add((x.dtype, torch.is_autocast_enabled("cpu")))
        return stub(x)

    forward = theirs({name: partial(watched, stub) for name, stub in stubs.items()})
    for dtype, autocast in product(HALF_DTYPES, (False, True)):
        seen.clear()
        with torch.autocast("cpu", dtype, enabled=autocast):
            (y,) = Sample(forward, [x.to(dtype)], trained=0).values
        if seen != {(dtype, autocast)} or y.dtype != dtype:
            raise MismatchError("it changes the precision of its layers")


def _gated(plan: Mlp, results: Sequence[Tensor]) -> Tensor:
    if len(results) == 1 and not plan.gate_leads:
        results = list(reversed(results[0].chunk(2, -1)))
    return _operators.gated(plan.activation, *results)


def _has_plain_activation(mlp: Any) -> bool:
    for name, premises in mlp._stepfuse.plan.activation_modules:
        child = getattr(mlp, name)
        is_plain = isinstance(child, nn.Module) and "forward" not in child.__dict__
        if not (is_plain and premises.hold(child) and calls_only_forward(child)):
            return False
    return True


@replacement_of_one_input
def mlp_forward(self: Any, x: Tensor) -> Any:
    plan, calls = self._stepfuse.plan, self._stepfuse.calls
    if not (are_fusable(x) and as_in_forward(self, "activation", _has_plain_activation, self)):
        return NotImplemented
    count(calls, "swiglu")
    first, down = [getattr(self, name) for name in plan.first], getattr(self, plan.down)
    if plan.activation == "silu" and len(first) == 2:
        if (y := int8_mlp(self, x, (*first, down))) is not None:
            return y
        if can_join(x, *first, down):
            return GatedMlp.apply(x, *(layer.weight for layer in (*first, down)))  # type: ignore[no-untyped-call]
    gated = _gated(plan, call_layers(self, first, x))
    # A checkpoint has no need to repeat the last product.
    return call_layers(self, [down], gated, is_last=True)[0]
