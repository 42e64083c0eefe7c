"""The generated surface of the safe crate, against the library itself."""

import pytest

pytest.importorskip("pycparser", reason="needs pycparser: run `scripts/setup.sh abi`")

from abi import FAMILY_HEADERS, HEADER
from abi.fields import TENSOR
from abi.operators import read_families
from abi.parser import parse
from abi.rust_ops import type_name, variant_names
from abi.rust_sys import identifier, rust_type
from cargo_runner import cargo, write_program
from valid_calls import refusal, valid_call

API = parse(HEADER)
FAMILIES = read_families(API, FAMILY_HEADERS)
OPERATORS = {operator.name: operator for family in FAMILIES for operator in family.operators}


def test_finds_every_operator():
    queries = {name for name in API.functions if name.endswith("_workspace")}
    assert {f"stepfuse_{name}_workspace" for name in OPERATORS} == queries


@pytest.mark.parametrize("name", OPERATORS)
def test_the_headers_mark_exactly_the_tensors_that_the_library_writes(name):
    """Safe code could otherwise have a shared slice written. Only an output may not broadcast."""
    call = valid_call(OPERATORS[name])
    for field in OPERATORS[name].fields.values():
        if field.type == TENSOR:
            error = refusal(name, call | {field.name: ("f32", (2,), (0,))})
            overlaps = f"{field.name} has shape [2] and strides [0], so its elements overlap"
            assert str(error).endswith(overlaps) == field.written, f"{field.name}: {error}"


def setter_checks(field):
    """Each of the field's setters as (name, argument, what must then hold of `raw`)."""
    name, c_type = identifier(field.name), str(field.type)
    if field.type == TENSOR:
        yield name, "&mut view" if field.written else "&view", f"raw.{name}.data == data"
        for other in field.may_be:
            both = f"raw.{name}.data == data && raw.{identifier(other)}.data == data"
            yield f"{field.name}_overwriting_{other}", "&mut view", both
    elif c_type == "stepfuse_scalar":
        yield name, "77.0", f"raw.{name}.value == 77.0"
        yield name, "&view", f"raw.{name}.tensor.data == data"
    elif c_type == "stepfuse_flag":
        yield name, "true", f"raw.{name} == 1"
        yield name, "false", f"raw.{name} == 0"
    elif c_type in API.enums:
        for constant, variant in variant_names(API.enums[c_type]).items():
            value = API.enums[c_type][constant]
            yield name, f"{type_name(c_type)}::{variant}", f"raw.{name} == {value}"
    else:
        yield name, f"77{rust_type(field.type)}", f"raw.{name} == 77{rust_type(field.type)}"


def exercise(operator):
    """Rust that sets each field in turn, then runs a valid call."""
    start = f"cpu.{identifier(operator.name)}()"
    yield f"fn {operator.name}_works(cpu: &Context<Cpu>) -> Result<()> {{"
    yield "let mut view = zeros::<f32>(&[3]); let data = view.as_mut_ptr();"
    for field in operator.fields.values():
        for setter, argument, condition in setter_checks(field):
            yield f"let raw = *{start}.{setter}({argument}).as_raw();"
            yield f'assert!({condition}, "{operator.name}.{setter}");'
    tensors = "".join(
        f".{identifier(field)}(zeros::<{dtype}>(&{list(shape)}))"
        for field, (dtype, shape) in valid_call(operator).items()
    )
    yield f"{start}{tensors}.run()?;"
    yield f'println!("{operator.name}"); Ok(()) }}'


def test_rust_sets_every_field_and_runs_every_operator(tmp_path):
    lines = [
        "use stepfuse::*;",
        *(f"use stepfuse::ops::{family.name}::*;" for family in FAMILIES if family.operators),
        "fn zeros<T: Element>(shape: &[usize]) -> TensorMut<'static> {",
        "TensorMut::new(vec![T::default(); shape.iter().product()].leak(), shape).unwrap() }",
        *(line for operator in OPERATORS.values() for line in exercise(operator)),
        "fn main() -> Result<()> { let cpu = Context::cpu()?;",
        *(f"{name}_works(&cpu)?;" for name in OPERATORS),
        "Ok(()) }",
    ]
    program = write_program(tmp_path, "every-operator", "\n".join(lines))
    assert cargo("run", program).stdout.split() == list(OPERATORS)
