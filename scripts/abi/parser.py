"""Reads the public headers into the model, through the C preprocessor and pycparser.

Only the subset of C that every binding can mirror is accepted.
"""

import os
import re
import subprocess
import tempfile
from pathlib import Path

from pycparser import c_ast, c_parser

from abi.model import INTEGERS, Api, Array, Function, Named, Pointer, Struct, Type

# pycparser cannot read the system's headers, and needs to know only that these are type names.
_STANDARD_HEADERS = {"stddef.h": ["size_t"], "stdint.h": INTEGERS}
_STANDARD_TYPES = [name for names in _STANDARD_HEADERS.values() for name in names]


class UnsupportedDeclarationError(Exception):
    def __init__(self, node: c_ast.Node, expected: str) -> None:
        super().__init__(f"{node.coord}: expected {expected}")


def parse(header: Path) -> Api:
    """Everything that `header` declares, itself or through its includes."""
    api = Api()
    for name, value in re.findall(
        r"^#define (STEPFUSE_\w+) (\S.*)$", _preprocess(header, "-dD"), re.MULTILINE
    ):
        api.macros[name] = int(value, 0)

    previous = None
    for node in c_parser.CParser().parse(_preprocess(header)).ext:
        match node:
            case c_ast.Typedef(name=name) if name in _STANDARD_TYPES:
                pass
            case c_ast.Typedef(type=c_ast.TypeDecl(type=c_ast.Struct() as struct)):
                api.structs[node.name] = Struct(_variables(struct.decls or []))
            case c_ast.Typedef():
                api.typedefs[node.name] = _type(node.type)
            case c_ast.Decl(type=c_ast.Enum(name=None)) if isinstance(previous, c_ast.Typedef):
                api.enums[previous.name] = _enumerators(node.type)
            case c_ast.Decl(type=c_ast.FuncDecl()):
                api.functions[node.name] = _function(node.type)
            case _:
                raise UnsupportedDeclarationError(
                    node, "a typedef, a function, or an anonymous enum straight after its typedef"
                )
        previous = node
    return api


def _preprocess(header: Path, *flags: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        for file, names in _STANDARD_HEADERS.items():
            typedefs = "".join(f"typedef int {name};\n" for name in names)
            Path(folder, file).write_text(f"#pragma once\n{typedefs}")
        command = [os.environ.get("CC", "cc"), "-E", "-std=c99", "-nostdinc", "-I", folder]
        return subprocess.check_output([*command, *flags, header], text=True)


def _function(node: c_ast.FuncDecl) -> Function:
    match node.args:
        case c_ast.ParamList(params=[c_ast.Typename() as only]) if _type(only.type) == Named(
            "void"
        ):
            return Function(_type(node.type), {})
        case c_ast.ParamList():
            return Function(_type(node.type), _variables(node.args.params))
    raise UnsupportedDeclarationError(node, "a parameter list")


def _variables(nodes: list[c_ast.Node]) -> dict[str, Type]:
    variables = {}
    for node in nodes:
        if not isinstance(node, c_ast.Decl) or not node.name or node.bitsize:
            raise UnsupportedDeclarationError(node, "a named parameter or field, not a bit-field")
        variables[node.name] = _type(node.type)
    return variables


def _enumerators(node: c_ast.Enum) -> dict[str, int]:
    return {item.name: _integer(item.value or item) for item in node.values.enumerators}


def _type(node: c_ast.Node) -> Type:
    match node:
        case c_ast.TypeDecl(type=c_ast.IdentifierType(names=names)):
            return Named(" ".join(names), "const" in node.quals)
        case c_ast.PtrDecl():
            return Pointer(_type(node.type), "const" in node.quals)
        case c_ast.ArrayDecl():
            return Array(_type(node.type), _integer(node.dim or node))
    raise UnsupportedDeclarationError(node, "a type name, a pointer or an array")


def _integer(node: c_ast.Node) -> int:
    match node:
        case c_ast.Constant(type="int"):
            return int(node.value, 0)
        case c_ast.UnaryOp(op="-"):
            return -_integer(node.expr)
    raise UnsupportedDeclarationError(node, "an explicit integer")
