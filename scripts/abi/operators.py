"""What only the headers' comments say of each operator: its outputs, in-place forms and prose."""

import re
from dataclasses import dataclass
from pathlib import Path

from abi.model import Api, Named, Type

TENSOR = Named("stepfuse_tensor")

_COMMENT = r"/\*(?:(?!\*/).)*\*/"
_ARGS_STRUCT = re.compile(
    rf"(?:(?P<comment>{_COMMENT})\n)?typedef struct stepfuse_(?P<name>\w+)_args {{\n"
    rf"(?P<body>.*?)\n}} stepfuse_(?P=name)_args;",
    re.DOTALL,
)
# A field's comment stands above it or follows it on its line.
_FIELD = re.compile(
    rf"(?P<above>{_COMMENT})?\s*\w+ (?P<name>\w+); *(?P<beside>{_COMMENT})?", re.DOTALL
)
_ENUMERATOR = re.compile(rf"(STEPFUSE_\w+) = -?\d+,? *({_COMMENT})", re.DOTALL)
# The two markings that stepfuse/core.h defines under "Aliasing".
_OUTPUT = re.compile(r"(optional )?(in and )?out($|[ ,;:])")
_MAY_BE = re.compile(r"may be (\w+(?:(?:,| or) \w+)*? or \w+|\w+)")


class MarkingError(Exception):
    pass


@dataclass(frozen=True)
class Field:
    name: str
    type: Type
    comment: str

    @property
    def written(self) -> bool:
        return self.type == TENSOR and _OUTPUT.match(self.comment) is not None

    @property
    def may_be(self) -> list[str]:
        """The inputs whose very view this output may share."""
        listed = _MAY_BE.search(self.comment) if self.written else None
        return re.split(", | or ", listed[1]) if listed else []


@dataclass(frozen=True)
class Operator:
    name: str
    comment: str
    fields: list[Field]


@dataclass(frozen=True)
class Family:
    """One header of include/c_api/stepfuse."""

    name: str
    comment: str
    operators: list[Operator]
    # For each enum, the comment on each of its constants.
    enums: dict[str, dict[str, str]]


def read_families(api: Api, folder: Path) -> list[Family]:
    families = [_family(api, header) for header in sorted(folder.glob("*.h"))]
    found = {f"stepfuse_{op.name}_args" for family in families for op in family.operators}
    if missed := {name for name in api.structs if name.endswith("_args")} - found:
        raise MarkingError(f"no header in {folder} lays out {', '.join(sorted(missed))} as usual")
    return families


def _family(api: Api, header: Path) -> Family:
    text = header.read_text()
    opening = re.match(_COMMENT, text, re.DOTALL)
    comments = {name: _one_line(comment) for name, comment in _ENUMERATOR.findall(text)}
    return Family(
        name=header.stem,
        comment=_prose(opening[0] if opening else ""),
        operators=[_operator(api, struct) for struct in _ARGS_STRUCT.finditer(text)],
        enums={
            name: {constant: comments.get(constant, "") for constant in constants}
            for name, constants in api.enums.items()
            if re.search(rf"^typedef \w+ {name};", text, re.MULTILINE)
        },
    )


def _operator(api: Api, struct: re.Match[str]) -> Operator:
    name = struct["name"]
    comments = {
        field["name"]: _one_line(field["above"] or field["beside"] or "")
        for field in _FIELD.finditer(struct["body"])
    }
    fields = [
        Field(field, c_type, comments[field])
        for field, c_type in api.structs[f"stepfuse_{name}_args"].fields.items()
        if field != "struct_size"
    ]
    if not any(field.written for field in fields):
        raise MarkingError(f'stepfuse_{name} has no tensor whose comment begins with "out"')
    inputs = {field.name for field in fields if field.type == TENSOR and not field.written}
    for field in fields:
        if unknown := [other for other in field.may_be if other not in inputs]:
            raise MarkingError(f"stepfuse_{name}: {field.name} may be {unknown[0]}, not an input")
    return Operator(name, _prose(struct["comment"] or ""), fields)


def _prose(comment: str) -> str:
    """A comment's text, with its line breaks and indentation."""
    return re.sub(r"^ \* ?", "", " *" + comment[2:-2], flags=re.MULTILINE).rstrip()


def _one_line(comment: str) -> str:
    return " ".join(re.sub(r"\n *\*", " ", comment[2:-2]).split())
