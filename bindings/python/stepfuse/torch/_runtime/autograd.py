"""Deriving an operator's autograd from the parameter names of its backward function. For example:

@custom_op(returns="y rstd")
def norm_forward(x: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]: ...

@backward_of(norm_forward, gradients="x weight")
def norm_backward(dy: Tensor, x: Tensor, rstd: Tensor, wanted: Sequence[bool]) -> Gradients: ...
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

from torch import Tensor
from typing_extensions import Unpack

from stepfuse.errors import UnsupportedError
from stepfuse.torch._runtime.custom_op import CustomOp
from stepfuse.torch._runtime.pickers import Picker, picker

AnyOp = CustomOp[Unpack[tuple[Any, ...]], Any]
Gradients = tuple[Tensor | None, ...]

_FACTS: dict[str, Callable[[Tensor], object]] = {
    "shape": attrgetter("shape"),
    "strides": methodcaller("stride"),
    "dtype": attrgetter("dtype"),
}


class _Plan(NamedTuple):
    """What depends on which inputs need a gradient. Its pickers take a tuple that ends in None."""

    wanted: tuple[bool, ...]
    pick_tensors: Picker
    pick_gradients: Picker


class Derivative:
    """Saves what a backward operator names, calls it, and routes its results to the inputs.

    Names are turned into positions here, once, to keep that work out of every call.
    """

    def __init__(
        self,
        forward: AnyOp,
        backward: AnyOp,
        gradients: Sequence[Sequence[str]],
        only_for: Mapping[str, str],
    ) -> None:
        self._forward, self._backward = forward, backward
        self._gradients, self._only_for = gradients, only_for
        self._plan = cache(self._make_plan)

        values = [*forward.inputs, *forward.outputs]
        upstream = [f"d{name}" for name in forward.outputs]
        kept = [name for name in backward.inputs if name in values]
        self._tensors = [name for name in kept if "Tensor" in backward.inputs[name]]
        constants = [name for name in kept if name not in self._tensors]
        facts = [name for name in backward.inputs if name not in (*kept, *upstream, "wanted")]

        self._pick_constants = picker([values.index(name) for name in constants])
        self._facts = [
            (values.index(tensor), _FACTS[fact])
            for tensor, fact in (name.rsplit("_", 1) for name in facts)
        ]
        self._pick_fixed_outputs = picker(
            [i for i, name in enumerate(upstream) if name not in backward.inputs]
        )
        at_hand = ["wanted", *constants, *facts, *upstream, *self._tensors]
        self._pick_arguments = picker([at_hand.index(name) for name in backward.inputs])

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any, *extra: Tensor | None) -> None:
        """`extra` tensors are saved last."""
        ctx.plan = plan = self._plan(ctx.needs_input_grad)
        values: tuple[Any, ...]
        if type(output) is tuple:
            values = (*inputs, *output, None)
            ctx.mark_non_differentiable(
                *[t for t in self._pick_fixed_outputs(output) if t is not None]
            )
        else:
            values = (*inputs, output, None)
        constants = self._pick_constants(values)
        for source, fact in self._facts:
            constants += (None if values[source] is None else fact(values[source]),)
        ctx.constants = constants
        ctx.save_for_backward(*plan.pick_tensors(values), *extra)
        ctx.set_materialize_grads(False)

    def backward(self, ctx: Any, *upstream: Tensor | None) -> Gradients:
        for gradient in upstream:
            if gradient is not None:
                results = self.compute(ctx, ctx.saved_tensors, upstream)
                plan: _Plan = ctx.plan
                return plan.pick_gradients((*results, None))
        return (None,) * len(self._forward.inputs)

    def compute(self, ctx: Any, saved: Sequence[Tensor | None], upstream: Gradients) -> Gradients:
        arguments = self._pick_arguments((ctx.plan.wanted, *ctx.constants, *upstream, *saved))
        results = self._backward(*arguments)
        return results if type(results) is tuple else (results,)

    def _make_plan(self, needs_input_grad: tuple[bool, ...]) -> _Plan:
        forward = self._forward
        needed = {name for name, yes in zip(forward.inputs, needs_input_grad, strict=False) if yes}
        result_of = {name: i for i, names in enumerate(self._gradients) for name in names}
        if impossible := needed - result_of.keys():
            raise UnsupportedError(
                f"stepfuse_{forward.name}: {min(impossible)} requires a gradient, but the operator"
                " has none for it; detach it"
            )
        values = [*forward.inputs, *forward.outputs]
        dropped = {name for name, user in self._only_for.items() if user not in needed}
        return _Plan(
            wanted=tuple(not needed.isdisjoint(names) for names in self._gradients),
            pick_tensors=picker([-1 if n in dropped else values.index(n) for n in self._tensors]),
            pick_gradients=picker([result_of[n] if n in needed else -1 for n in forward.inputs]),
        )


def backward_of(
    forward: AnyOp,
    *,
    gradients: str,
    only_for: Mapping[str, str] | None = None,
    derivative: type[Derivative] = Derivative,
    replays: bool = False,
) -> Callable[[Callable[..., Any]], AnyOp]:
    """Registers a function as an operator, and as the backward pass of `forward`.

    `gradients` names the input that each of its results belongs to; "a,b" gives one to both. Its
    parameters are filled by name, and `*options` are the forward operator's:

        <input>, <output>                   that value of the forward call
        d<output>                           the output's gradient, or None if it was not used
        <tensor>_shape, _strides, _dtype    that fact, without keeping the tensor
        wanted                              for each result, whether to compute it

    `only_for={"a": "b"}` saves a only when b needs a gradient, and otherwise passes None.
    `replays` is as in `custom_op`.
    """
    inputs = [names.split(",") for names in gradients.split()]

    def register(function: Callable[..., Any]) -> AnyOp:
        results = [f"d{names[0]}" for names in inputs]
        backward = CustomOp(function, results, (), forward.options, replays)
        rule = derivative(forward, backward, inputs, only_for or {})
        forward.save, forward.backward = rule.save, rule.backward
        return backward

    return register
