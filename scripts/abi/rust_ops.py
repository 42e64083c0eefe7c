"""Writes the safe Rust crate's `ops` module: each header as calls of the macros in macros.rs."""

import re
import textwrap
from collections.abc import Iterable, Iterator

from abi.fields import TENSOR, Field
from abi.operators import Family, Operator, short_names
from abi.rust_sys import GENERATED, identifier, rust_type

_SHARED_RULES = "core"
_PLAIN_KINDS = {"stepfuse_scalar": "scalar", "stepfuse_flag": "flag"}
_NUMBERS = ("double", "int64_t", "uint64_t")


def render(families: list[Family]) -> dict[str, str]:
    """The text of each file of the module, by its name."""
    rules = next(family for family in families if family.name == _SHARED_RULES)
    modules = [family for family in families if family.operators]
    enum_paths = {
        name: f"super::{family.name}::{type_name(name)}"
        for family in modules
        for name in family.enums
    }
    files = {f"{family.name}.rs": _file(_module(family, enum_paths)) for family in modules}
    return {"mod.rs": _file(_index(rules, modules)), **files}


def type_name(c_name: str) -> str:
    return "".join(word.capitalize() for word in c_name.removeprefix("stepfuse_").split("_"))


def variant_names(constants: Iterable[str]) -> dict[str, str]:
    return {constant: type_name(name) for constant, name in short_names(constants).items()}


def _file(lines: Iterable[str]) -> str:
    return "\n".join([GENERATED, "", *lines, ""])


def _index(rules: Family, modules: list[Family]) -> Iterator[str]:
    yield "//! The operators, a module for each C header. A method of [`Context`](crate::Context)"
    yield "//! starts a call to each. These are the rules of `stepfuse/core.h`, which all share:"
    yield from _verbatim("//!", rules.comment)
    yield ""
    yield from (f"pub mod {family.name};" for family in modules)


def _module(family: Family, enum_paths: dict[str, str]) -> Iterator[str]:
    yield f"//! The operators of `stepfuse/{family.name}.h`."
    yield from _verbatim("//!", family.comment)
    for name, comments in family.enums.items():
        yield from _macro_call("choice", _choice(name, comments))
    for operator in family.operators:
        yield from _macro_call("operator", _operator(operator, enum_paths))


def _macro_call(macro: str, lines: Iterable[str]) -> Iterator[str]:
    yield f"\n{macro}! {{"
    yield textwrap.indent("\n".join(lines), "    ")
    yield "}"


def _choice(name: str, comments: dict[str, str]) -> Iterator[str]:
    yield f"/// The values of `{name}`."
    yield f"enum {type_name(name)};"
    for constant, variant in variant_names(comments).items():
        yield from _summary(f"`{constant}`", comments[constant])
        yield f"{variant} = {constant};"


def _operator(operator: Operator, enum_paths: dict[str, str]) -> Iterator[str]:
    c_name = f"stepfuse_{operator.name}"
    yield f"/// A call to `{c_name}`."
    yield from _verbatim("///", operator.comment)
    yield f"struct {type_name(c_name)}({c_name}_args);"
    yield f"fn {identifier(operator.name)}({c_name}_init, {c_name}_workspace, {c_name});"
    yield ""
    for field in operator.fields.values():
        yield from _summary(f"`{field.name}`", field.comment)
        yield f"{_setter(operator, field, enum_paths)};"
        for other in field.may_be:
            yield f"/// Gives one view as both `{other}` and `{field.name}`, which replaces it."
            yield (
                f"in_place {field.name}_overwriting_{other}"
                f"({identifier(field.name)}, {identifier(other)});"
            )
    if operator.planned:
        yield "/// `plan`: from [`make_plan`](Self::make_plan). A GPU needs one, or `tiled`."
        yield f"plan plan({c_name}_plan);"


def _setter(operator: Operator, field: Field, enum_paths: dict[str, str]) -> str:
    name, c_type = identifier(field.name), str(field.type)
    if field.type == TENSOR:
        return f"{'output' if field.written else 'input'} {name}()"
    if c_type in _PLAIN_KINDS:
        return f"{_PLAIN_KINDS[c_type]} {name}()"
    if c_type in enum_paths:
        return f"choice {name}({enum_paths[c_type]})"
    if c_type in _NUMBERS:
        return f"number {name}({rust_type(field.type)})"
    raise ValueError(f"stepfuse_{operator.name}: {field.name} is {c_type}, which has no safe form")


def _summary(subject: str, comment: str) -> Iterator[str]:
    escaped = re.sub(r"[\[\]*<>]", r"\\\g<0>", comment.removesuffix("."))
    sentence = f"{subject}: {escaped}." if comment else f"{subject}."
    yield from (f"/// {line}" for line in textwrap.wrap(sentence, 92))


def _verbatim(marker: str, comment: str) -> Iterator[str]:
    """Formulas and shapes are not Markdown, so they go in a block of plain text."""
    if comment:
        for line in ["", "```text", *comment.splitlines(), "```"]:
            yield f"{marker} {line}".rstrip()
