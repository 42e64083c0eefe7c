"""What the public headers declare, in a form that bindings can be generated from.

Types print as C spells them. Every mapping keeps the order of the headers.
"""

from __future__ import annotations

from dataclasses import dataclass, field

INTEGERS = [f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)]


@dataclass(frozen=True)
class Named:
    """A built-in type, a typedef or a struct."""

    name: str
    const: bool = False

    def __str__(self) -> str:
        return f"const {self.name}" if self.const else self.name


@dataclass(frozen=True)
class Pointer:
    target: Type
    const: bool = False

    def __str__(self) -> str:
        return f"{self.target}* const" if self.const else f"{self.target}*"


@dataclass(frozen=True)
class Array:
    element: Type
    length: int

    def __str__(self) -> str:
        return f"{self.element}[{self.length}]"


Type = Named | Pointer | Array


@dataclass(frozen=True)
class Function:
    result: Type
    parameters: dict[str, Type]


@dataclass(frozen=True)
class Struct:
    fields: dict[str, Type]

    @property
    def opaque(self) -> bool:
        return not self.fields

    @property
    def growable(self) -> bool:
        return next(iter(self.fields), None) == "struct_size"


@dataclass
class Api:
    macros: dict[str, int] = field(default_factory=dict)
    typedefs: dict[str, Type] = field(default_factory=dict)
    # Keyed by the fixed-width typedef that carries the values.
    enums: dict[str, dict[str, int]] = field(default_factory=dict)
    structs: dict[str, Struct] = field(default_factory=dict)
    functions: dict[str, Function] = field(default_factory=dict)

    def initializer(self, struct: str) -> str:
        """The name of the function that gives a growable struct its defaults."""
        signature = [Pointer(Named(struct)), Named("size_t")]
        for name, function in self.functions.items():
            if name.endswith("_init") and list(function.parameters.values()) == signature:
                return name
        raise LookupError(f"{struct} starts with struct_size but has no _init function")
