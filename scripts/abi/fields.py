"""The grammar of a field's comment, which docs/extending.md describes."""

import re
from dataclasses import dataclass
from typing import Any

from abi.model import Named, Type

TENSOR = Named("stepfuse_tensor")
SCALAR = Named("stepfuse_scalar")
FLAG = Named("stepfuse_flag")
ANY_DTYPE = "of any dtype"
PADDED = "padded "

_DTYPE = "float|index|parameter|T|FP8|F32|BF16|F16|I32|I64|I8|U8"
_SIZE = rf"(?:\.\.\.|(?:{PADDED})?(?:2 \* )?\w+|\w+ / \w+)"
_NAMES = r"\w+(?:(?:, | or | and )\w+)*"
_HEAD = re.compile(
    r"(?:(?P<optional>optional),? )?(?:(?P<updated>in and )?(?P<written>out),? )?"
    rf"(?:like (?P<like>\w+)|(?P<modulation>modulation)|(?:one|\[(?P<dims>{_SIZE}(?:, {_SIZE})*)\])"
    rf" (?P<dtype>{ANY_DTYPE}|(?:{_DTYPE})(?: or (?:{_DTYPE}))*))"
)
# Each is keyed by the attribute of Field that gets the names in it.
_TENSOR_CLAUSES = {
    "may_be": rf"may be ({_NAMES})",
    "needs": rf"needs ({_NAMES})",
    "needed_for": r"needed only for (\w+)",
    "packs": rf"packs ({_NAMES})",
    "below": r"below (\w+)",
    "unreduced_like": r"with NONE, like (\w+)",
    "only_with": r"(NONE) only",
    "not_with": r"not with (NONE)",
}
_DEFAULT = re.compile(r"default (-?\d[\d.e-]*|2\^-\d+|[A-Z][A-Z\d_]*)(, which means .+)?")


class MarkingError(Exception):
    """A header's comments do not say what the bindings need."""


@dataclass(frozen=True)
class Field:
    name: str
    type: Type
    comment: str
    # Of a tensor. Its form is `like` another, a `modulation`, or else `dims` and `dtype`.
    optional: bool = False
    written: bool = False
    updated: bool = False
    like: str | None = None
    modulation: bool = False
    dims: tuple[str, ...] = ()
    dtype: str | None = None
    may_be: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    needed_for: tuple[str, ...] = ()
    packs: tuple[str, ...] = ()
    below: tuple[str, ...] = ()
    unreduced_like: tuple[str, ...] = ()
    only_with: tuple[str, ...] = ()
    not_with: tuple[str, ...] = ()
    # Of an option. A default that stands for something other than its value is None.
    default: str | None = "0"
    adds_to: tuple[str, ...] = ()
    excludes: tuple[str, ...] = ()

    @property
    def is_input(self) -> bool:
        return self.type == TENSOR and not self.written

    @property
    def is_result(self) -> bool:
        """An output that is not read first, so that a binding can allocate it."""
        return self.written and not self.updated

    @property
    def mentions(self) -> list[str]:
        """The other fields that the comment names."""
        like = [self.like] if self.like else []
        clauses = self.needs + self.needed_for + self.packs + self.unreduced_like + self.adds_to
        return [*like, *self.may_be, *clauses]


def parse_field(name: str, c_type: Type, comment: str) -> Field:
    return (_tensor if c_type == TENSOR else _option)(name, c_type, comment)


def _tensor(name: str, c_type: Type, comment: str) -> Field:
    first, *rest = comment.partition(": ")[0].split("; ")
    if not (head := _HEAD.fullmatch(first)):
        raise MarkingError(
            f'{name} begins "{first}", expected any of "optional" and "out" or "in and out", then'
            ' "like FIELD", "[SIZES] DTYPE", "one DTYPE" or "modulation"'
        )
    return Field(
        name,
        c_type,
        comment,
        optional=bool(head["optional"]),
        written=bool(head["written"]),
        updated=bool(head["updated"]),
        like=head["like"],
        modulation=bool(head["modulation"]),
        dims=tuple(head["dims"].split(", ")) if head["dims"] else (),
        dtype=head["dtype"],
        **dict(_clause(name, text) for text in rest),
    )


def _clause(name: str, text: str) -> tuple[str, Any]:
    for attribute, pattern in _TENSOR_CLAUSES.items():
        if clause := re.fullmatch(pattern, text):
            return attribute, _names(clause[1])
    raise MarkingError(f'{name} has the unknown clause "{text}"; free prose goes after a colon')


def _option(name: str, c_type: Type, comment: str) -> Field:
    facts: dict[str, Any] = {}
    for clause in re.split("[;:] ", comment):
        if default := _DEFAULT.fullmatch(clause):
            facts["default"] = None if default[2] else default[1]
        elif "default" in clause.lower():
            raise MarkingError(f'{name} has "{clause}", expected "default VALUE[, which means ..]"')
        elif adds := re.fullmatch(f"add to ({_NAMES})", clause):
            facts["adds_to"] = _names(adds[1])
        elif refused := re.fullmatch(r"not ([A-Z][A-Z\d_]*)", clause):
            facts["excludes"] = (refused[1],)
    if name == "accumulate" and "adds_to" not in facts:
        raise MarkingError(f'{name} has "{comment}", expected "add to" and the outputs')
    return Field(name, c_type, comment, **facts)


def _names(listed: str) -> tuple[str, ...]:
    return tuple(re.split(", | or | and ", listed))
