"""The package against the ABI: its layouts are the recorded ones, and nothing is out of reach."""

import ctypes
import inspect
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import stepfuse
from stepfuse import abi
from stepfuse._call import Call
from stepfuse._operator import Operator

RECORD = (Path(__file__).parents[1] / "abi/record.txt").read_text()
FIELDS = defaultdict(list)
for struct, *field in re.findall(r"^field (\w+)\.(\w+): (.+?), (\d+) bytes at (\d+)", RECORD, re.M):
    FIELDS[struct].append(field)

FUNCTIONS = [
    function for name in stepfuse.__all__ if inspect.isfunction(function := getattr(stepfuse, name))
]
SPECIAL_TYPES = {
    "void": None,
    "void*": ctypes.c_void_p,
    "char*": ctypes.c_char_p,
    "size_t": ctypes.c_size_t,
}


def ctype(name):
    if array := re.fullmatch(r"(\w+)\[(\d+)\]", name):
        return ctype(array[1]) * int(array[2])
    name = name.removeprefix("const ")
    if name in SPECIAL_TYPES:
        return SPECIAL_TYPES[name]
    if name.endswith("*"):
        return ctypes.POINTER(ctype(name[:-1]))
    return getattr(abi, name, None) or getattr(ctypes, "c_" + name.removesuffix("_t"))


def test_structs_are_as_recorded():
    opaque = {"stepfuse_context", "stepfuse_sdpa_plan"}
    assert set(FIELDS) | opaque == set(re.findall(r"^struct (\w+)", RECORD, re.M))
    for name, fields in FIELDS.items():
        struct = getattr(abi, name)
        assert list(struct._fields_) == [(field, ctype(kind)) for field, kind, _, _ in fields]
        for field, _, size, offset in fields:
            member = getattr(struct, field)
            assert (member.size, member.offset) == (int(size), int(offset)), f"{name}.{field}"
        assert ctypes.sizeof(struct) == int(offset) + int(size), name


def test_functions_and_constants_are_as_recorded():
    assert {
        name: tuple(ctype(kind) for kind in [result, *parameters.split(", ")] if kind)
        for name, parameters, result in re.findall(
            r"^function (\w+): \((.*)\) -> (.+)", RECORD, re.M
        )
    } == abi.PROTOTYPES
    constants = dict(re.findall(r"^(?:macro |enum \w+\.)(\w+): (\d+)", RECORD, re.M))
    declared = [name for name in vars(abi) if re.match("STEPFUSE_(?!VERSION)", name)]
    assert {name: str(getattr(abi, name)) for name in declared} == constants


@pytest.fixture
def fields_of(monkeypatch):
    """Calls a function, and gives the operator and fields that it would have run."""
    seen = []

    def run(call, **options):
        seen.append((call._name, call._fields | options))

    monkeypatch.setattr(Call, "run", run)

    def call(function, arguments):
        function(**arguments)
        return seen.pop()

    return call


def distinct_argument(parameter):
    if parameter.name in {"groups", "rotary_dim"}:
        return 4
    if parameter.name == "dtype":
        return "float32"
    if re.search("Array|Output|Scalar", parameter.annotation):
        return np.zeros((2, 2, 2) if parameter.name in {"cos", "sin"} else (2, 2), "float32")
    return object()


def test_every_field_of_every_operator_has_an_argument(fields_of):
    reached = defaultdict(set)
    for function in FUNCTIONS:
        parameters = inspect.signature(function).parameters
        arguments = {name: distinct_argument(parameter) for name, parameter in parameters.items()}
        operator, fields = fields_of(function, arguments)
        struct = f"stepfuse_{operator}_args"
        for name, value in arguments.items():
            # The others shape an allocation or limit the workspace.
            if name == "out" or hasattr(getattr(abi, struct), name):
                (field,) = (field for field in fields if fields[field] is value)
                assert field == name or name == "out", function.__name__
                reached[struct].add(field)

    assert reached == {
        name: {field for field, *_ in fields[1:]} - {"plan"}
        for name, fields in FIELDS.items()
        if name.endswith("_args")
    }


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_defaults_are_the_librarys(fields_of, function):
    parameters = inspect.signature(function).parameters
    arguments = {
        name: distinct_argument(parameter)
        for name, parameter in parameters.items()
        if parameter.default is parameter.empty or name == "weight"
    }
    name, fields = fields_of(function, arguments)
    operator = Operator(name, lambda array: bytes(ctypes.sizeof(abi.stepfuse_tensor)))
    defaults = {field: value for field, value in fields.items() if field not in arguments}
    assert operator.pack(defaults) == operator.pack({})


def test_every_function_is_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/python.md").read_text()
    assert [name for name in stepfuse.__all__ if not re.search(rf"\b{name}\b", manual)] == []
