"""Deriving an operator's autograd from the parameter names of its backward function.

@custom_op(returns="y rstd")
def norm_forward(x: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]: ...

@backward_of(norm_forward, gradients="x weight")
def norm_backward(dy: Tensor, x: Tensor, rstd: Tensor, wanted: Sequence[bool]) -> Gradients: ...
"""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter, methodcaller
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from stepfuse.errors import UnsupportedError
from stepfuse.torch._custom_op import CustomOp

AnyOp = CustomOp[Unpack[tuple[Any, ...]], Any]
Gradients = tuple[Tensor | None, ...]

_FACTS: dict[str, Callable[[Tensor], object]] = {
    "shape": attrgetter("shape"),
    "strides": methodcaller("stride"),
    "dtype": attrgetter("dtype"),
}


class Derivative:
    """Saves what a backward operator names, calls it, and routes its results to the inputs."""

    def __init__(
        self,
        forward: AnyOp,
        backward: AnyOp,
        gradients: Sequence[Sequence[str]],
        only_for: Mapping[str, str],
    ) -> None:
        self._name = forward.name
        self._backward = backward
        self._inputs = inputs = list(forward.inputs)
        values = [*inputs, *forward.outputs]
        upstream = [f"d{name}" for name in forward.outputs]

        # Each list pairs a place among the backward operator's arguments with where it comes from.
        self._upstream: list[tuple[int, int]] = []
        self._tensors: list[tuple[int, int]] = []
        self._constants: list[tuple[int, int]] = []
        self._facts: list[tuple[int, int, Callable[[Tensor], object]]] = []
        for place, name in enumerate(backward.inputs):
            if name in upstream:
                self._upstream.append((place, upstream.index(name)))
            elif name in values:
                kind = self._tensors if place in backward.tensor_slots else self._constants
                kind.append((place, values.index(name)))
            elif name != "wanted":
                tensor, _, fact = name.rpartition("_")
                self._facts.append((place, values.index(tensor), _FACTS[fact]))
        self._wanted = [i for i, name in enumerate(backward.inputs) if name == "wanted"]

        self._routes = [(i, inputs.index(n)) for i, names in enumerate(gradients) for n in names]
        self._only_for = [(values.index(a), inputs.index(b)) for a, b in only_for.items()]
        self._fixed_inputs = sorted({*forward.tensor_slots} - {slot for _, slot in self._routes})
        self._fixed_outputs = [i for i, name in enumerate(upstream) if name not in backward.inputs]

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any, *extra: Tensor | None) -> None:
        """`extra` tensors are saved last."""
        needed = ctx.needs_input_grad
        for slot in self._fixed_inputs:
            if needed[slot]:
                raise UnsupportedError(
                    f"stepfuse_{self._name}: {self._inputs[slot]} requires a gradient, but the"
                    " operator has none for it; detach it"
                )
        outputs = output if type(output) is tuple else (output,)
        values = [*inputs, *outputs]

        arguments: list[Any] = [None] * len(self._backward.inputs)
        for place, source in self._constants:
            arguments[place] = values[source]
        for place, source, fact in self._facts:
            if values[source] is not None:
                arguments[place] = fact(values[source])
        ctx.wanted = wanted = [False] * len(self._backward.outputs)
        for result, slot in self._routes:
            wanted[result] |= needed[slot]
        for place in self._wanted:
            arguments[place] = wanted
        for source, slot in self._only_for:
            if not needed[slot]:
                values[source] = None

        ctx.arguments = arguments
        ctx.save_for_backward(*[values[source] for _, source in self._tensors], *extra)
        ctx.set_materialize_grads(False)
        if self._fixed_outputs:
            fixed = [outputs[i] for i in self._fixed_outputs if outputs[i] is not None]
            ctx.mark_non_differentiable(*fixed)

    def backward(self, ctx: Any, *upstream: Tensor | None) -> Gradients:
        if all(gradient is None for gradient in upstream):
            return (None,) * len(self._inputs)
        results = self.compute(ctx, ctx.saved_tensors, upstream)
        needed = ctx.needs_input_grad
        gradients: list[Tensor | None] = [None] * len(self._inputs)
        for result, slot in self._routes:
            if needed[slot]:
                gradients[slot] = results[result]
        return tuple(gradients)

    def compute(self, ctx: Any, saved: Sequence[Tensor | None], upstream: Gradients) -> Gradients:
        arguments = ctx.arguments.copy()
        for (place, _), tensor in zip(self._tensors, saved, strict=False):
            arguments[place] = tensor
        for place, source in self._upstream:
            arguments[place] = upstream[source]
        results = self._backward(*arguments)
        return results if type(results) is tuple else (results,)


def backward_of(
    forward: AnyOp,
    *,
    gradients: str,
    only_for: Mapping[str, str] | None = None,
    derivative: type[Derivative] = Derivative,
) -> Callable[[Callable[..., Any]], AnyOp]:
    """Registers a function as an operator, and as the backward pass of `forward`.

    `gradients` names the input that each of its results belongs to; "a,b" gives one to both. Its
    parameters are filled by name, and `*options` are the forward operator's:

        <input>, <output>                   that value of the forward call
        d<output>                           the output's gradient, or None if it was not used
        <tensor>_shape, _strides, _dtype    that fact, without keeping the tensor
        wanted                              for each result, whether to compute it

    `only_for={"a": "b"}` saves a only when b needs a gradient, and otherwise passes None.
    """
    inputs = [names.split(",") for names in gradients.split()]

    def register(function: Callable[..., Any]) -> AnyOp:
        backward = CustomOp(function, [f"d{names[0]}" for names in inputs], (), forward.options)
        rule = derivative(forward, backward, inputs, only_for or {})
        forward.save, forward.backward = rule.save, rule.backward
        return backward

    return register
