"""The operators, as the headers' declarations and comments describe them together."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from abi import comments
from abi.fields import TENSOR, Field, MarkingError, parse_field
from abi.model import Api

_ARGS_STRUCT = re.compile(r"^typedef struct stepfuse_(\w+)_args \{$", re.MULTILINE)
_INHERITED = "as in the forward pass"
_PLAN = "plan"


@dataclass(frozen=True)
class Operator:
    name: str
    comment: str
    fields: dict[str, Field]
    # Of a backward operator.
    forward: Operator | None = None
    # Its struct also has `plan`, which is not among the fields.
    planned: bool = False

    @property
    def inputs(self) -> list[Field]:
        return [field for field in self.fields.values() if field.is_input]

    @property
    def outputs(self) -> list[Field]:
        return [field for field in self.fields.values() if field.written]

    @property
    def options(self) -> list[Field]:
        return [field for field in self.fields.values() if field.type != TENSOR]

    @property
    def main_input(self) -> Field:
        """The one whose dtype is T."""
        return min(
            self.inputs, key=lambda f: (f.optional or bool(f.needed_for), f.dtype != "float")
        )

    def leader(self, output: Field) -> Field | None:
        """An earlier output that comes with this one, since each needs the other."""
        earlier = takewhile(lambda field: field.name != output.name, self.outputs)
        return next((f for f in earlier if f.name in output.needs and output.name in f.needs), None)

    def differentiated(self, output: Field) -> Field | None:
        """The forward pass's input whose gradient this output is."""
        inputs = (self.forward or self).inputs
        return next((field for field in inputs if output.name == f"d{field.name}"), None)

    def narrowed(self, without: Collection[str] = (), required: Collection[str] = ()) -> Operator:
        fields = {
            name: replace(field, optional=False) if name in required else field
            for name, field in self.fields.items()
            if name not in without
        }
        return replace(self, fields=fields)

    def forms(self) -> Iterator[tuple[str, Operator]]:
        """By name: the operator, or where a field packs others, its plain and packed forms."""
        packed = [field for field in self.fields.values() if field.packs]
        yield self.name, self.narrowed([field.name for field in packed])
        if packed:
            yield f"packed_{self.name}", self.narrowed([n for field in packed for n in field.packs])


@dataclass(frozen=True)
class Family:
    """One header of include/c_api/stepfuse."""

    name: str
    text: str
    comment: str
    operators: list[Operator]
    # For each enum, the comment on each of its constants.
    enums: dict[str, dict[str, str]]


@dataclass(frozen=True)
class Form:
    """Which operator a binding's function calls, and with which of its fields."""

    operator: str = ""  # for a further function on the same operator
    without: str = ""
    required: str = ""


def forms(operator: Operator, table: Mapping[str, Form]) -> list[tuple[str, Operator]]:
    """By name: the operator's own forms, then those that a binding's table adds."""
    further = [name for name, form in table.items() if form.operator == operator.name]
    return [*operator.forms(), *((name, operator) for name in further)]


def read_families(api: Api, folder: Path) -> list[Family]:
    families = [_family(api, header) for header in sorted(folder.glob("*.h"))]
    found = {f"stepfuse_{op.name}_args" for family in families for op in family.operators}
    if missed := {name for name in api.structs if name.endswith("_args")} - found:
        raise MarkingError(f"no header in {folder} lays out {', '.join(sorted(missed))} as usual")
    return families


def short_names(constants: Iterable[str]) -> dict[str, str]:
    """Each constant without the words that all of its enum begin with."""
    names = list(constants)
    shared = os.path.commonprefix(names).rfind("_") + 1  # noqa: RUF071 (these are not paths)
    return {name: name[shared:] for name in names}


def _family(api: Api, header: Path) -> Family:
    text = header.read_text()
    operators: dict[str, Operator] = {}
    for name in _ARGS_STRUCT.findall(text):
        try:
            operators[name] = _operator(api, text, name, operators)
        except MarkingError as error:
            raise MarkingError(f"{header.name}: stepfuse_{name}: {error}") from None
    enums = {
        name: comments.of_constants(text, constants)
        for name, constants in api.enums.items()
        if re.search(rf"^typedef \w+ {name};", text, re.MULTILINE)
    }
    return Family(header.stem, text, comments.opening(text), list(operators.values()), enums)


def _operator(api: Api, text: str, name: str, above: dict[str, Operator]) -> Operator:
    struct = f"stepfuse_{name}_args"
    forward = above.get(re.sub("_backward$", "_forward", name))
    # A field with no comment of its own takes the first that these have.
    sources = [*([forward] if forward else []), *reversed(above.values())]
    fields = {}
    for field, comment in list(comments.of_fields(text, struct).items())[1:]:
        if field == _PLAN:
            continue
        c_type = api.structs[struct].fields[field]
        if not comment or comment.startswith(_INHERITED):
            known = (op.fields[field] for op in sources if field in op.fields)
            first = next((f.comment for f in known if f.type == c_type and not f.written), "")
            comment = first + comment.removeprefix(_INHERITED)
        fields[field] = parse_field(field, c_type, comment)
    planned = _PLAN in api.structs[struct].fields
    operator = Operator(name, comments.above(text, struct), fields, forward, planned)
    _check(operator)
    return operator


def _check(operator: Operator) -> None:
    if not operator.outputs:
        raise MarkingError('no tensor\'s comment begins with "out"')
    for field in operator.fields.values():
        for other in field.mentions:
            if other not in operator.fields:
                raise MarkingError(f"{field.name}'s comment names {other}, which is not a field")
            if other in field.may_be and not operator.fields[other].is_input:
                raise MarkingError(f"{field.name} may be {other}, which is not an input")
