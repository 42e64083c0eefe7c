"""Writes the raw PyTorch operators: each allocates its outputs and launches one C operator."""

from collections.abc import Iterable, Iterator

from abi import python_code as code
from abi.fields import FLAG, SCALAR, TENSOR, Field
from abi.operators import Family, Operator, forms
from abi.rust_ops import type_name
from abi.torch_table import DEPARTURES, NO_WORKSPACE, NOT_GENERATED, OPTIONS_ONLY, Departure

_PREAMBLE = '''\
"""The C operators as `torch.ops.stepfuse`, with the headers' names. docs/api.md describes them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfuse._indices import check_indices, check_targets
from stepfuse._shapes import halved, padded
from stepfuse.torch._runtime import outputs
from stepfuse.torch._runtime.arguments import join_scalar
from stepfuse.torch._runtime.autograd import Gradients, backward_of
from stepfuse.torch._runtime.custom_op import custom_op
from stepfuse.torch._runtime.derivatives import FromEarlyGradients, PassingOn
from stepfuse.torch._runtime.launch import launch
from stepfuse.torch._runtime.outputs import empty_as, empty_shaped
from stepfuse.torch._runtime.replay import may_read
'''
# Autograd supplies the upstream gradient, and does its own accumulating.
_AUTOGRADS = ("dloss", "accumulate")


def render(families: list[Family]) -> str:
    operators = {operator.name: operator for family in families for operator in family.operators}
    backwards = {
        name.replace("_backward", "_forward"): form
        for operator in operators.values()
        for name, form in operator.forms()
        if operator.forward
    }
    sources = [_PREAMBLE]
    for operator in operators.values():
        if operator.name in OPTIONS_ONLY:
            head = f"class {type_name(operator.name)}Options(NamedTuple):"
            sources.append(code.block(head, _parameters(operator.options)))
        elif not operator.forward and operator.name not in NOT_GENERATED:
            for name, form in forms(operator, DEPARTURES):
                backward = backwards.get(name, backwards.get(form.name))
                sources += _Pair(name, form, backward).sources()
    return "\n".join(sources)


class _Pair:
    """A forward operator, and its backward operator if it has one."""

    def __init__(self, name: str, forward: Operator, backward: Operator | None) -> None:
        self._rule = rule = DEPARTURES.get(name, Departure())
        self._stem = name.removesuffix("_forward")
        self._forward = forward.narrowed(
            [*rule.without.split(), *_AUTOGRADS], rule.required.split()
        )
        self._backward = backward.narrowed(_AUTOGRADS) if backward else None
        self._limit = ["max_workspace_bytes: int | None"] * name.startswith(code.LIMITED_WORKSPACE)
        # Whichever of `loss` and `token_loss` the reduction calls for is the result `loss`.
        self._results = [field for field in self._forward.outputs if field.name != "token_loss"]
        # Optional outputs that the backward pass does not read are made only on request.
        self._on_request = [
            field.name
            for field in self._results
            if field.optional and backward and field.name != "loss"
            if field.name not in (saved.name for saved in backward.inputs)
        ]

    def sources(self) -> Iterator[str]:
        yield self._forward_source()
        if self._backward and not self._rule.own_backward:
            yield self._backward_source(self._backward)

    def _forward_source(self) -> str:
        forward, names = self._forward, [field.name for field in self._results]
        later = self._backward.options if self._backward else []
        parameters = [
            *_parameters([*forward.inputs, *forward.options]),
            *_parameters(field for field in later if field.name not in forward.fields),
            *["dtype: torch.dtype | None"] * any(map(code.takes_dtype, self._results)),
            *["requested: Sequence[bool]"] * bool(self._on_request),
            *self._limit,
        ]
        body = [f"{field.name} = {self._result(field)}" for field in self._results]
        keys = {name: repr(name) for name in names}
        if "token_loss" in forward.fields:
            keys["loss"] = '"token_loss" if reduction == "none" else "loss"'
        body.append(self._launch(forward, keys, forward.inputs))
        for field, table, axis in code.index_checks(forward):
            body.append(self._index_check(field.name, f"{table}.shape[{axis}]"))
        if self._on_request:
            body.insert(
                0, f'"""`requested` says which to make of {", ".join(self._on_request)}."""'
            )
        types = ["Any" if name in self._on_request else "Tensor" for name in names]
        result = f"tuple[{', '.join(types)}]" if len(types) > 1 else types[0]
        decorator = f"@custom_op(returns={' '.join(names)!r}, replays=True)"
        head = f"{decorator}\ndef {self._stem}_forward({', '.join(parameters)}) -> {result}:"
        return code.block(head, [*body, f"return {', '.join(names)}"])

    def _result(self, field: Field) -> str:
        forward, main = self._forward, self._forward.main_input.name
        wanted = (
            field.name in self._on_request and f"requested[{self._on_request.index(field.name)}]"
        )
        if field.name in self._rule.special:
            return self._rule.special[field.name]
        if like := code.template(forward, field):
            return code.call("empty_as", like, *([wanted] if wanted else []))
        shape = code.shape(forward, field, "{}.shape", "max({}, 0)".format)
        if field.name == "loss" and (tokens := forward.fields.get("token_loss")):
            shape = f'{code.shape(forward, tokens, "{}.shape", str)} if reduction == "none" else ()'
        fixed = code.FIXED_DTYPES.get("I64" if field.dtype == "index" else str(field.dtype))
        dtype = [f"dtype=torch.{fixed}"] if fixed else ["dtype=dtype"] * code.takes_dtype(field)
        new = code.call(f"{main}.new_empty", shape, *dtype)
        if field.updated:
            new = code.call("outputs.zeros", main, shape, *dtype)
        if shape == f"{main}.shape" and not dtype:
            new = f"empty_as({main})"
        if field.unreduced_like:
            return f'empty_as({field.unreduced_like[0]}) if reduction == "none" else {new}'
        return f"{new} if {wanted} else None" if wanted else new

    def _index_check(self, indices: str, count: str) -> str:
        name, fields = self._forward.name, self._forward.fields
        check = f'check_indices("stepfuse_{name}: {indices}", {indices}, {count})'
        if "ignore_index" in fields:
            most = "max_kept_tokens" if "max_kept_tokens" in fields else "None"
            check = f"check_targets({name!r}, {indices}, {count}, ignore_index, {most})"
        uncounted = "invalid_count is None and " * ("invalid_count" in fields)
        return f"if {uncounted}may_read({indices}):\n    {check}"

    def _backward_source(self, backward: Operator) -> str:
        forward, rule = self._forward, self._rule
        upstream = [f"d{field.name}" for field in self._results]
        inputs = [field for field in backward.inputs if field.name in (*forward.fields, *upstream)]
        # The forward pass's inputs that have a gradient, and the output that each one's is.
        gradients: dict[str, Field | None] = {rule.passes_on: None} if rule.passes_on else {}
        for output in backward.outputs:
            if (own := backward.differentiated(output)) and own.name in forward.fields:
                gradients[own.name] = output

        parameters = [*["dloss: Tensor"] * ("dloss" in upstream), *_parameters(inputs)]
        body = [f"{f.name} = {rule.special[f.name]}" for f in inputs if f.name in rule.special]
        for index, (name, gradient) in enumerate(gradients.items()):
            wanted = f"wanted[{index}]" if len(gradients) > 1 else "True"
            like = code.template(backward, gradient) if gradient else None
            value = f"empty_as({like}, {wanted})" if like else "None"
            if like and like not in backward.fields:  # the input itself need not be kept
                parameters += [
                    f"{like}_shape: Sequence[int] | None",
                    f"{like}_dtype: torch.dtype | None",
                ]
                main = backward.main_input.name
                value = f"empty_shaped({main}, {like}_shape, {like}_dtype, {wanted})"
            body.append(f"d{name} = {rule.special.get(f'd{name}', value)}")
        parameters += [*_parameters(backward.options), *self._limit]
        parameters += ["wanted: Sequence[bool]"] * (len(gradients) > 1)

        losses = []
        for field in backward.inputs:
            if field.only_with:  # with no reduction, dloss has a gradient for each loss
                losses.append('dloss=None if reduction == "none" else dloss')
                losses.append(f'{field.name}=dloss if reduction == "none" else None')
        keys = {field.name: repr(field.name) for field in gradients.values() if field}
        body.append(self._launch(backward, keys, inputs, *losses))
        result = "Gradients" if len(gradients) > 1 else "Tensor | None"
        head = f"def {self._stem}_backward({', '.join(parameters)}) -> {result}:"
        returned = ", ".join(f"d{name}" for name in gradients)
        return code.block(
            f"{self._pairing(gradients, inputs)}\n{head}", [*body, f"return {returned}"]
        )

    def _pairing(self, gradients: Iterable[str], inputs: list[Field]) -> str:
        arguments = [f"{self._stem}_forward", f"gradients={' '.join(gradients)!r}"]
        if only_for := {field.name: user[1:] for field in inputs for user in field.needed_for}:
            arguments.append(f"only_for={only_for}")
        if self._rule.passes_on:
            arguments.append("derivative=PassingOn")
        elif any(map(self._forward.differentiated, self._results)):
            arguments.append("derivative=FromEarlyGradients")
        return code.call("@backward_of", *arguments, "replays=True")

    def _launch(self, op: Operator, keys: dict[str, str], inputs: list[Field], *more: str) -> str:
        """The main input goes first, since the first one decides the device."""
        written = ", ".join(f"{key}: {name}" for name, key in keys.items())
        arguments = [repr(op.name), f"{{{written}}}"]
        if self._limit or op.name in NO_WORKSPACE:
            arguments.append("max_workspace_bytes" if self._limit else "max_workspace_bytes=0")
        arguments += code.keywords(sorted(inputs, key=lambda field: field != op.main_input))
        for field in op.options:
            name = field.name
            value = f"join_scalar({name}, {name}_tensor)" if field.type == SCALAR else name
            arguments.append(f"{name}={value}")
        return code.call("launch", *arguments, *more)


def _parameters(fields: Iterable[Field]) -> Iterator[str]:
    """With types that a schema has. None leaves a number at the library's default."""
    for field in fields:
        name, c_type = field.name, str(field.type)
        if field.type == TENSOR:
            yield f"{name}: Tensor{' | None' * bool(field.optional or field.needed_for)}"
        elif field.type == SCALAR:
            yield from (f"{name}: float", f"{name}_tensor: Tensor | None")
        elif field.type == FLAG:
            yield f"{name}: bool"
        elif c_type.endswith("int64_t"):
            yield f"{name}: int{' | None' * (field.default is None)}"
        else:
            yield f"{name}: {'float | None' if c_type == 'double' else 'str'}"
