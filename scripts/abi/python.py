"""Writes the ctypes declarations, stepfuse/abi.py."""

from collections.abc import Iterator

from abi import NOTICE
from abi.layout import CTYPES_NAMES
from abi.model import Api, Array, Named, Pointer, Type

_PREAMBLE = '''\
"""The C ABI as ctypes declarations, under the names of the headers, which are the reference."""

# fmt: off
# ruff: noqa
from __future__ import annotations

import ctypes
from typing import Any
'''


def render(api: Api) -> str:
    return "\n".join([f"# {NOTICE}", _PREAMBLE, *_declarations(api), ""])


def _declarations(api: Api) -> Iterator[str]:
    for name, value in api.macros.items():
        yield f"{name} = {value}"
    yield ""
    for name, target in api.typedefs.items():
        yield f"{name} = {_ctype(target)}"

    for values in api.enums.values():
        yield ""
        yield from (f"{constant} = {value}" for constant, value in values.items())

    for name, struct in api.structs.items():
        yield f"\n\nclass {name}(ctypes.Structure):"
        if struct.opaque:
            yield "    pass"
            continue
        yield "    _fields_ = ("
        yield from (f'        ("{field}", {_ctype(of)}),' for field, of in struct.fields.items())
        yield "    )"

    yield "\n\n# For each struct, the constants that each of its enum fields may hold."
    yield "ENUM_FIELDS: dict[str, dict[str, tuple[str, ...]]] = {"
    for name, struct in api.structs.items():
        fields = {
            field: tuple(api.enums[str(of)])
            for field, of in struct.fields.items()
            if str(of) in api.enums
        }
        if fields:
            yield f"    {name!r}: {fields!r},"
    yield "}"

    yield "\n# Each function's result type, then its parameters' types."
    yield "PROTOTYPES: dict[str, tuple[Any, ...]] = {"
    for name, function in api.functions.items():
        types = ", ".join(map(_ctype, [function.result, *function.parameters.values()]))
        yield f'    "{name}": ({types},),'
    yield "}"


def _ctype(of: Type) -> str:
    match of:
        case Array():
            return f"{_ctype(of.element)} * {of.length}"
        case Pointer(target=Named(name="void" | "char" as name)):
            return f"ctypes.c_{name}_p"
        case Pointer():
            return f"ctypes.POINTER({_ctype(of.target)})"
        case Named(name="void"):
            return "None"
    return f"ctypes.{CTYPES_NAMES[of.name]}" if of.name in CTYPES_NAMES else of.name
