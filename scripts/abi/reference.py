"""Writes docs/api.md, and the table of functions in docs/python.md."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from abi import NOTICE, comments
from abi.array_functions import Function
from abi.model import Api
from abi.operators import Family

_GENERATED = f"<!-- {NOTICE} -->"
_INTRODUCTION = """\
# C API reference

`#include <stepfuse.h>` declares everything here. [core.h](#coreh) has the rules that all operators
share. Each operator is listed by the function that runs it, with the fields of its argument struct
after `struct_size`. An option with no default is 0. [extending.md](extending.md#header-comments)
explains the words in the tables, such as `like`, `needs` and `packs`."""


def render(api: Api, families: list[Family]) -> str:
    families = sorted(families, key=lambda family: bool(family.operators))
    contents = [
        (
            f"[{family.name}.h](#{family.name}h)",
            ", ".join(f"[{op.name}](#stepfuse_{op.name})" for op in family.operators),
        )
        for family in families
    ]
    blocks = [_GENERATED, _INTRODUCTION, _table(["Header", "Operators"], contents)]
    blocks += [block for family in families for block in _header(api, family)]
    return "\n\n".join(blocks) + "\n"


def with_function_table(manual: str, functions: list[Function]) -> str:
    """The Python manual, with its table of functions brought up to date."""
    rows = []
    for function in functions:
        needed = [f"{p.name}=" for p in function.keywords if p.default is None]
        parameters = ", ".join([*(p.name for p in function.positional), *needed])
        rows.append((f"`{function.name}({parameters})`", f"`{function.returned()}`"))
    table = _table(["Function", "Returns"], rows)
    return re.sub(rf"{_GENERATED}\n+(\|.*\n)+", lambda _: f"{_GENERATED}\n\n{table}\n", manual)


def _header(api: Api, family: Family) -> Iterator[str]:
    yield f"## {family.name}.h"
    yield from _paragraphs(family.comment)
    # An operator's own struct and functions are all alike, so only other headers list functions.
    names = [*api.typedefs] if family.operators else [*api.typedefs, *api.structs, *api.functions]
    places = {n: found.start() for n in names if (found := comments.declaration(family.text, n))}
    if family.name == "core":
        macros = [(f"`{n}`", str(v), comments.above(family.text, n)) for n, v in api.macros.items()]
        yield _table(["Macro", "Value", "Description"], macros)
    for name in sorted(places, key=places.__getitem__):
        yield from _declaration(api, family, name)
    for operator in family.operators:
        yield f"### stepfuse_{operator.name}"
        yield from _paragraphs(operator.comment)
        yield _fields((f.name, f.type, f.comment) for f in operator.fields.values())


def _declaration(api: Api, family: Family, name: str) -> Iterator[str]:
    yield f"### {name}"
    if function := api.functions.get(name):
        parameters = ", ".join(f"{of} {name}" for name, of in function.parameters.items())
        yield f"```c\n{function.result} {name}({parameters or 'void'});\n```"
    elif name in api.typedefs:
        yield f"```c\ntypedef {api.typedefs[name]} {name};\n```"
    yield from _paragraphs(comments.above(family.text, name))
    if constants := family.enums.get(name):
        rows = [(f"`{n}`", str(api.enums[name][n]), comment) for n, comment in constants.items()]
        yield _table(["Constant", "Value", "Description"], rows)
    if fields := comments.of_fields(family.text, name):
        yield _fields((n, api.structs[name].fields[n], comment) for n, comment in fields.items())


def _fields(fields: Iterable[tuple[str, object, str]]) -> str:
    rows = [(f"`{name}`", f"`{c_type}`", comment) for name, c_type, comment in fields]
    return _table(["Field", "Type", "Description"], rows)


def _paragraphs(comment: str) -> Iterator[str]:
    """Formulas are laid out with runs of spaces, so they go in blocks of plain text."""
    for paragraph in filter(None, comment.split("\n\n")):
        is_formula = "  " in paragraph
        yield f"```text\n{textwrap.dedent(paragraph)}\n```" if is_formula else _escaped(paragraph)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(map(_escaped, row))} |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def _escaped(text: str) -> str:
    return re.sub(r"\||<(?=\w)", r"\\\g<0>", text)
