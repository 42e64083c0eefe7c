"""Writes the NumPy and CuPy functions, and the package's list of exports."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace

from abi import python_code as code
from abi.array_table import DEPARTURES, Departure
from abi.fields import ANY_DTYPE, SCALAR, Field
from abi.model import Api
from abi.operators import Family, Operator, forms, short_names

_PREAMBLE = '''\
"""The operators as functions of NumPy and CuPy arrays."""

# ruff: noqa: E501
from __future__ import annotations

from typing import Literal

from stepfuse import _special_outputs as special
from stepfuse._call import Call
from stepfuse._shapes import halved, padded, shape_of
from stepfuse._special_outputs import CrossEntropyResult
from stepfuse._types import Array, DType, MaybeArray, Output, Scalar
'''
_PACKAGE = '''\
"""Fused LLM-training kernels for NumPy and CuPy arrays. `stepfuse.torch` has them for PyTorch.

Each function runs on its arrays' device, and on a GPU, on CuPy's current stream. An output that is
not given is allocated. An optional one takes an array to write, True to allocate it, or False to
skip it, and is then returned as None. A backward function takes its forward function's options.

The functions' help is the C headers' text. There, T is the main input's dtype, and a "parameter" is
T or float32. A constant such as MEAN is the string "mean".
"""

from stepfuse import abi as abi
'''
_OTHER_EXPORTS = {
    "_indices": ["OutOfRangeError"],
    "_library": ["load_library"],
    "_special_outputs": ["CrossEntropyResult"],
    "errors": [
        *("BackendError", "Error", "InvalidArgumentError", "LibraryError", "UnsupportedError"),
        "WorkspaceTooSmallError",
    ],
}
_OPTION_TYPES = {"stepfuse_flag": "bool", "stepfuse_scalar": "Scalar", "double": "float"}
# Optional inputs that PyTorch and NumPy users expect to give by position.
_POSITIONAL = ("weight", "bias", "addend")


@dataclass(frozen=True)
class Parameter:
    name: str
    annotation: str
    default: str | None
    comment: str

    def __str__(self) -> str:
        default = "" if self.default is None else f" = {self.default}"
        return f"{self.name}: {self.annotation}{default}"


def read_functions(api: Api, families: list[Family]) -> list["Function"]:
    return [
        Function(api, family, name, form)
        for family in families
        for operator in family.operators
        for name, form in forms(operator, DEPARTURES)
    ]


def render(functions: list["Function"]) -> str:
    return "\n".join([_PREAMBLE, *(function.source() for function in functions)])


def render_package(api: Api, functions: list["Function"]) -> str:
    exports = _OTHER_EXPORTS | {"_functions": [function.name for function in functions]}
    imports = [f"from stepfuse.{module} import {', '.join(exports[module])}" for module in exports]
    version = ".".join(
        str(api.macros[f"STEPFUSE_VERSION_{n}"]) for n in ("MAJOR", "MINOR", "PATCH")
    )
    names = sorted(name for names in exports.values() for name in names)
    return "\n".join([_PACKAGE, *imports, f'__version__ = "{version}"', f"__all__ = {names}"])


class Function:
    """One public function: its parameters, its results and its source."""

    def __init__(self, api: Api, family: Family, name: str, operator: Operator) -> None:
        self.name, self._api, self._family = name, api, family
        self._rule = rule = DEPARTURES.get(name, Departure())
        self._operator = operator = operator.narrowed(rule.without.split(), rule.required.split())

        # A backward pass rebuilds the forward pass's y only when it is given an array for it.
        unreturned = [*rule.unreturned.split(), *(["y"] if operator.forward else [])]
        self.results = [f for f in operator.outputs if f.is_result and f.name not in unreturned]
        self._allocated = [f for f in self.results if f.name not in rule.required.split()]
        is_forward = operator.name.endswith("_forward")
        sole = self.results[0].name if len(self.results) == 1 and is_forward else "y"
        self._out = rule.out or (sole if is_forward else "")
        # Inputs of the forward pass that the library does not take, but which a gradient is like.
        self._templates = [
            replace(own, optional=True, comment=f"gives a new {field.name} its shape and dtype")
            for field in self.results
            if (own := operator.differentiated(field))
            and code.template(operator, field) == own.name
            and own.name not in (*operator.fields, *rule.without.split())
        ]
        self.positional, self.keywords = self._signature()

    def source(self) -> str:
        parameters = [*self.positional, *(["*"] if self.keywords else []), *self.keywords]
        head = f"def {self.name}({', '.join(map(str, parameters))}) -> {self._result_type()}:"
        return code.block(head, [self._docstring(), *self._body()])

    def returned(self) -> str:
        """The results, for people to read."""
        names = ", ".join(field.name for field in self.results)
        return self._rule.result_class or names or "None"

    def _signature(self) -> tuple[list[Parameter], list[Parameter]]:
        operator, rule = self._operator, self._rule
        fields = sorted([*operator.fields.values(), *self._templates], key=self._rank)
        parameters = {field.name: self._parameter(field) for field in fields}
        extra = {name: Parameter(name, "int", None, "") for name in rule.sizes.split()}
        if any(map(code.takes_dtype, self._allocated)):
            extra["dtype"] = self._dtype()
        place = sum(self._rank(field) < 3 for field in fields)
        listed = list(parameters.items())
        parameters = dict([*listed[:place], *extra.items(), *listed[place:]])
        if operator.name.startswith(code.LIMITED_WORKSPACE):
            name, comment = "max_workspace_bytes", "a limit on scratch. Less means smaller pieces"
            parameters[name] = Parameter(name, "int | None", "None", comment)

        inputs = [f for f in (*operator.inputs, *self._templates) if not self._is_statistic(f)]
        count = max((i + 1 for i, f in enumerate(inputs) if not f.optional), default=0)
        names = rule.positional.split() or [
            *(field.name for field in inputs[:count]),
            *(field.name for field in inputs[count:] if field.name in _POSITIONAL),
            *(name for name in extra if extra[name].default is None),
        ]
        positional = [parameters.pop(name) for name in names]
        needed = max(i + 1 for i, p in enumerate(positional) if p.default is None)
        positional[:needed] = [replace(p, default=None) for p in positional[:needed]]
        leading = [parameters.pop(name) for name in rule.leading.split()]
        return positional, [*leading, *parameters.values()]

    def _is_statistic(self, field: Field) -> bool:
        """Whether the forward pass saved it in fp32, as it does rstd."""
        saved = self._operator.forward.fields.get(field.name) if self._operator.forward else None
        return saved is not None and saved.written and field.dtype == "F32"

    def _rank(self, field: Field) -> int:
        """Statistics come first, then inputs, options, outputs with their upstream, accumulate."""
        if field.adds_to:
            return 4
        if field.written or field.name == "dloss" or field.only_with:
            return 3
        return 0 if self._is_statistic(field) else 1 if field.is_input else 2

    def _can_be_skipped(self, field: Field) -> bool:
        is_chosen = field.optional and not self._operator.leader(field)
        return field in self.results and is_chosen and len(self.results) > 1

    def _parameter(self, field: Field) -> Parameter:
        required = field.name in self._rule.required.split()
        default: str | None
        if self._can_be_skipped(field):
            annotation, default = "Output", str(field.name not in self._rule.off.split())
        elif field.optional or (field.is_result and not required):
            annotation, default = "Array | None", "None"
        elif field.is_input or field.written:
            annotation, default = "Array | None" if field.needed_for else "Array", None
        else:
            annotation, default = self._option(field)
            default = None if required else self._rule.defaults.get(field.name, default)
        name = "out" if field.name == self._out else field.name
        return Parameter(name, annotation, default, field.comment)

    def _option(self, field: Field) -> tuple[str, str]:
        value, c_type = field.default, str(field.type)
        if constants := self._api.enums.get(c_type):
            names = {constants[constant]: name for constant, name in short_names(constants).items()}
            choices = [name.lower() for name in names.values() if name not in field.excludes]
            return f"Literal{choices}", repr((names[0] if value == "0" else str(value)).lower())
        annotation = _OPTION_TYPES.get(c_type, "int")
        if value is None:
            return f"{annotation} | None", "None"
        if "^" in value:
            return annotation, value.replace("^", ".0**")
        return annotation, repr({"bool": bool, "int": int}.get(annotation, float)(float(value)))

    def _dtype(self) -> Parameter:
        main, comment = self._operator.main_input, "of a new result"
        if any(field.dtype == "FP8" for field in self.results):
            return Parameter("dtype", "DType", None, "ml_dtypes' float8_e4m3fn or float8_e5m2")
        if "dtype" in self._rule.defaults:
            return Parameter("dtype", "DType", self._rule.defaults["dtype"], comment)
        if main.dtype in ("float", ANY_DTYPE):
            return Parameter("dtype", "DType | None", "None", f"{comment}; default {main.name}'s")
        return Parameter("dtype", "DType", '"float32"', comment)

    def _result_type(self) -> str:
        fields = self._operator.fields
        types = [
            "MaybeArray" if f.optional or fields[f.like or f.name].optional else "Array"
            for f in self.results
        ]
        if len(types) > 1:
            return self._rule.result_class or f"tuple[{', '.join(types)}]"
        return "Array" if types else "None"

    def _docstring(self) -> str:
        # A header of one operator may give the formula in its opening comment.
        shared = self._family.comment if "\n\n" in self._family.comment else ""
        summary = f"Runs `stepfuse_{self._operator.name}`, and returns `{self.returned()}`."
        arguments = [
            textwrap.fill(f"{p.name}: {p.comment}", 92, subsequent_indent="    ")
            for p in (*self.positional, *self.keywords)
            if p.comment
        ]
        paragraphs = [
            summary,
            self._operator.comment,
            "" if self._operator.forward else shared,
            "Args:\n" + textwrap.indent("\n".join(arguments), "    "),
        ]
        return '"""' + "\n\n".join(filter(None, paragraphs)) + '\n"""'

    def _body(self) -> Iterator[str]:
        operator, rule = self._operator, self._rule
        yield "call = " + code.call("Call", repr(operator.name), *code.keywords(operator.inputs))
        if scalars := [field for field in operator.options if field.type == SCALAR]:
            yield code.call("call.scalars", *code.keywords(scalars))
        special = {name: names for names in rule.special for name in names.split(", ")}
        if given := [
            f for f in operator.outputs if f not in self._allocated and f.name not in special
        ]:
            yield code.call("call.write", *code.keywords(given))
        for field in self._allocated:
            if field.name not in special:
                yield f"{field.name} = {self._allocation(field)}"
            elif (names := special[field.name]).split(", ")[0] == field.name:
                yield f"{names} = special.{rule.special[names]}"

        if modulations := [repr(f.name) for f in operator.fields.values() if f.modulation]:
            yield code.call("call.modulations", repr(operator.main_input.name), *modulations)
        for field, table, axis in code.index_checks(operator):
            yield f"call.indices({field.name!r}, {table!r}, {axis})"
        for field in operator.options:
            if field.adds_to:
                yield code.call("call.accumulate", field.name, *map(repr, field.adds_to))
        options = code.keywords(f for f in operator.options if f not in scalars and not f.adds_to)
        if operator.name.startswith(code.LIMITED_WORKSPACE):
            options.append("max_workspace_bytes=max_workspace_bytes")
        yield code.call("call.run", *options)
        if rule.result_class:
            yield "return " + code.call(rule.result_class, *code.keywords(self.results))
        elif self.results:
            yield f"return {self.returned()}"

    def _allocation(self, field: Field) -> str:
        operator = self._operator
        method = "call.optional" if self._can_be_skipped(field) else "call.output"
        head = repr(field.name), "out" if field.name == self._out else field.name
        if like := code.template(operator, field):
            is_taken = like in operator.fields
            return code.call(method, *head, like if is_taken else f"call.model({like!r}, {like})")
        like = (operator.leader(field) or operator.main_input).name
        if field.unreduced_like:
            return code.call("call.loss", *head, *field.unreduced_like, "reduction")
        if field.dtype == "index":
            return code.call(method, *head, next(f.name for f in operator.inputs if f.below))
        shape = code.shape(
            operator, field, "shape_of({})", "call.count({0!r}, {0}, least=1)".format
        )
        changes = [] if shape == f"shape_of({like})" else [shape]
        if dtype := code.FIXED_DTYPES.get(str(field.dtype)):
            changes.append(f"dtype={dtype!r}")
        return code.call(method, *head, like, *changes, *["dtype=dtype"] * code.takes_dtype(field))
