"""Faults in a record, and how they get its place."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stepfuse._command_line import InputError


class RecordError(Exception):
    """A fault in a record, raised where its place is not known."""


class SpecialTokenError(RecordError):
    """The tokenizer cannot be kept from making a special token of some text."""


@contextmanager
def located(place: str) -> Iterator[None]:
    try:
        yield
    except RecordError as error:
        raise InputError(f"{place}: {error}") from error


def quoted(value: Any) -> str:
    """The start of a value, as JSON spells it."""
    return json.dumps(value, ensure_ascii=False, default=str)[:60]


def expect(value: Any, kind: type, name: str, expected: str) -> Any:
    if not isinstance(value, kind):
        raise RecordError(f"{name} must be {expected}, not {quoted(value)}")
    return value
