"""What the array functions and the PyTorch operators both work out from the comments."""

import textwrap
from collections.abc import Callable, Iterable

from abi.fields import PADDED, Field, MarkingError
from abi.operators import Operator

FIXED_DTYPES = {
    "F32": "float32",
    "BF16": "bfloat16",
    "I32": "int32",
    "I64": "int64",
    "I8": "int8",
    "U8": "uint8",
}
# These do their work in pieces that fit the workspace, so callers may limit it.
LIMITED_WORKSPACE = ("linear_cross_entropy", "linear_jsd", "tiled_mlp", "token_log_probs")


def keywords(fields: Iterable[Field]) -> list[str]:
    return [f"{field.name}={field.name}" for field in fields]


def call(function: str, *arguments: str) -> str:
    return f"{function}({', '.join(arguments)})"


def block(head: str, lines: Iterable[str]) -> str:
    return f"{head}\n" + textwrap.indent("\n".join(lines), "    ") + "\n"


def takes_dtype(output: Field) -> bool:
    """Whether the caller chooses this output's dtype."""
    decided = (None, "T", "parameter", "index", *FIXED_DTYPES)
    return output.is_result and output.dtype not in decided


def template(operator: Operator, output: Field) -> str | None:
    """The tensor whose shape and dtype a new output has, if there is one.

    For a gradient, that may be an input of the forward pass which this operator does not take.
    """
    own = operator.differentiated(output)
    taken = operator.fields.get(own.name) if own else None
    if taken and not (taken.optional or taken.needed_for):
        return taken.name
    return output.like or (own.name if own else None)


def find_size(operator: Operator, size: str) -> tuple[str, int, int | None] | None:
    """A required input that has this size or "...", and the slice of its shape that holds it."""
    for field in operator.main_input, *operator.inputs:
        if size in field.dims and not field.optional:
            index, count = field.dims.index(size), len(field.dims)
            if "..." not in field.dims[: index + 1] and index < count - 1:
                return field.name, index, index + 1
            return field.name, index if size == "..." else index - count, index + 1 - count or None
    return None


def shape(operator: Operator, output: Field, shape_of: str, option: Callable[[str], str]) -> str:
    """An output's shape as slices of the inputs', so that a wrong rank reaches the library's check.

    `shape_of` is a format that gives an input's shape, and `option` makes a size of an option.
    """

    def sliced(name: str, start: int, stop: int | None) -> str:
        whole = shape_of.format(name)
        return f"{whole}[{start or ''}:{stop or ''}]" if start or stop else whole

    def derived(size: str) -> str:
        if found := find_size(operator, size):
            return sliced(*found)
        if size.startswith(PADDED):
            return f"padded({derived(size.removeprefix(PADDED))})"
        if doubled := find_size(operator, f"2 * {size}"):
            return f"halved({sliced(*doubled)})"
        raise MarkingError(f"stepfuse_{operator.name}: no input gives {output.name} its {size}")

    if output.dims == operator.main_input.dims:
        return shape_of.format(operator.main_input.name)
    parts: list[str] = []
    last = None
    for size in output.dims:
        found = find_size(operator, size)
        if found and last and found[:2] == (last[0], last[2]):  # one slice holds both
            found = found[0], last[1], found[2]
            parts.pop()
        if found:
            parts.append(f"*{sliced(*found)}")
        else:
            parts.append(option(size) if size in operator.fields else f"*{derived(size)}")
        last = found
    if len(parts) == 1:
        return parts[0][1:] if parts[0].startswith("*") else f"({parts[0]},)"
    return f"({', '.join(parts)})"


def index_checks(operator: Operator) -> list[tuple[Field, str, int]]:
    """Each input of a forward pass that holds indices, with the input and axis that it indexes."""
    checks = []
    for field in operator.inputs:
        for size in () if operator.forward else field.below:
            if not (found := find_size(operator, size)):
                raise MarkingError(f"stepfuse_{operator.name}: no input has the size {size}")
            checks.append((field, *found[:2]))
    return checks
