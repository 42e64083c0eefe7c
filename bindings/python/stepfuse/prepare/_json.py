"""JSON that is read with no loss, and to a limited depth."""

import json
import sys
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

from stepfuse.prepare._errors import RecordError, quoted

MAX_DEPTH = 64

_DOUBLE_DIGITS = 17


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if value != result[key]:
                raise RecordError(f"the key {quoted(key)} has two values; keep one")
    return result


def _number(text: str) -> float | Decimal:
    """A Decimal stands for a number that a float would change."""
    exact = Decimal(text)
    fits = abs(exact.adjusted()) < sys.float_info.max_10_exp
    digits = "".join(map(str, exact.as_tuple().digits)).rstrip("0")
    return float(text) if fits and len(digits) <= _DOUBLE_DIGITS else exact


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_number)


def _children(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else value


def within_depth(parse: Callable[[], Any]) -> Any:
    """What `parse` returns. Templates and our own code recurse into it."""
    try:
        value = parse()
        level = [value]
        for _ in range(MAX_DEPTH + 1):
            containers = [each for each in level if isinstance(each, dict | list)]
            if not containers:
                return value
            level = [child for each in containers for child in _children(each)]
    except RecursionError:
        pass
    raise RecordError(f"JSON may be nested at most {MAX_DEPTH} deep")


def decode_at(text: str, position: int) -> tuple[Any, int]:
    """The value that starts at `position`, and where it ends."""
    end = position

    def parse() -> Any:
        nonlocal end
        try:
            value, end = _DECODER.raw_decode(text, position)
        except json.JSONDecodeError:
            raise
        except (ArithmeticError, ValueError) as error:
            raise RecordError("a number is too large to read; give it as a string") from error
        return value

    return within_depth(parse), end


def unwrapped(value: Any, name: str) -> Any:
    """OpenAI's format holds some JSON in strings, which a template would quote a second time."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    try:
        value, end = decode_at(text, 0)
        if end < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
    except json.JSONDecodeError as error:
        raise RecordError(f"{name} is a string of invalid JSON: {error}") from error
    except RecordError as error:
        raise RecordError(f"{name}: {error}") from error
    return value


def leaves(value: Any) -> Iterator[Any]:
    """Keys and scalars, in the order in which they are written."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield key
            yield from leaves(item)
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def mapped(value: Any, change: Callable[[Any], Any], change_key: Callable[[str], str]) -> Any:
    """A copy with its scalars and its keys changed."""
    if isinstance(value, dict):
        return {change_key(key): mapped(item, change, change_key) for key, item in value.items()}
    if isinstance(value, list):
        return [mapped(item, change, change_key) for item in value]
    return change(value)
