"""Errors in a record, and how they get its file and line."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stepfuse._command_line import InputError

_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


class RecordError(Exception):
    """Bad input, found by code that does not know its file and line. `located` adds them."""


@contextmanager
def located(location: str) -> Iterator[None]:
    try:
        yield
    except RecordError as error:
        raise InputError(f"{location}: {error}") from error


def quoted(value: Any) -> str:
    """The start of a value as JSON, for an error message."""
    return _ENCODER.encode(value)[:60]
