"""The record of the ABI: a flat list of facts that compiled callers rely on.

A change is compatible exactly when every recorded fact still holds. So the size of a struct that
may grow is not a fact, and neither is the name of a parameter or the library's version.
"""

import ctypes
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from abi.layout import mirror
from abi.model import Api, Named

Facts = dict[str, str]

_PREAMBLE = "# The C ABI. Lines are only ever added, by `make abi-record`.\n"


def describe(api: Api, library: Path) -> Facts:
    """The facts of the headers, with the defaults that `library` gives."""
    facts = {}
    for name, value in api.macros.items():
        if not name.startswith("STEPFUSE_VERSION_"):
            facts[f"macro {name}"] = str(value)
    for name, c_type in api.typedefs.items():
        facts[f"typedef {name}"] = str(c_type)
    for name, enumerators in api.enums.items():
        for enumerator, value in enumerators.items():
            facts[f"enum {name}.{enumerator}"] = str(value)
    for name, function in api.functions.items():
        parameters = ", ".join(map(str, function.parameters.values()))
        facts[f"function {name}"] = f"({parameters}) -> {function.result}"
    loaded = ctypes.CDLL(str(library.resolve()))
    for name in api.structs:
        facts.update(_struct_facts(api, name, loaded))
    return facts


def breaks(recorded: Facts, current: Facts) -> list[str]:
    """The recorded facts that no longer hold."""
    return [
        f"{subject}: was {fact}; now {current.get(subject, 'removed')}"
        for subject, fact in recorded.items()
        if current.get(subject) != fact
    ]


def additions(recorded: Facts, current: Facts) -> list[str]:
    return [f"{subject}: {fact}" for subject, fact in current.items() if subject not in recorded]


def read(path: Path) -> Facts:
    lines = path.read_text().splitlines()
    return dict(line.split(": ", 1) for line in lines if not line.startswith("#"))


def write(path: Path, facts: Facts) -> None:
    path.write_text(_PREAMBLE + "".join(f"{subject}: {fact}\n" for subject, fact in facts.items()))


def _struct_facts(api: Api, name: str, library: ctypes.CDLL) -> Iterator[tuple[str, str]]:
    struct = api.structs[name]
    if struct.opaque:
        yield f"struct {name}", "opaque"
        return
    layout = mirror(api, Named(name))
    yield f"struct {name}", "growable" if struct.growable else f"{ctypes.sizeof(layout)} bytes"
    defaults = _initialized(layout, library[api.initializer(name)]) if struct.growable else None
    for field, c_type in struct.fields.items():
        place = getattr(layout, field)
        fact = f"{c_type}, {place.size} bytes at {place.offset}"
        if defaults is not None and field != "struct_size":
            fact += f", default {_plain(getattr(defaults, field))}"
        yield f"field {name}.{field}", fact


def _initialized(layout: Any, initializer: Any) -> Any:
    size = ctypes.sizeof(layout)
    # Not zeros, so that a field which the function forgets shows up.
    value = layout.from_buffer_copy(b"\xa5" * size)
    status = initializer(ctypes.byref(value), ctypes.c_size_t(size))
    if status != 0 or value.struct_size != size:
        raise RuntimeError(
            f"{initializer.__name__} gave status {status} and struct_size {value.struct_size} "
            f"for {size} bytes"
        )
    return value


def _plain(value: Any) -> object:
    """A ctypes value as Python data, with all that is zero left out or shortened to 0."""
    if isinstance(value, ctypes.Structure):
        fields = {name: _plain(getattr(value, name)) for name, *_ in value._fields_}
        return {name: item for name, item in fields.items() if item} or 0
    if isinstance(value, ctypes.Array):
        items = [_plain(item) for item in value]
        return items if any(items) else 0
    return value or 0
