"""Decodes JSON to a limited depth, without dropping a duplicate key or rounding a number."""

import json
import sys
from collections.abc import Callable, Iterator
from decimal import Decimal
from itertools import chain
from typing import Any

from stepfuse.prepare._errors import RecordError, quoted

MAX_DEPTH = 64  # Templates, and the functions below, recurse into a value.

_TOO_DEEP = f"JSON may be nested at most {MAX_DEPTH} deep"
_DOUBLE_DIGITS = 17


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if value != result[key]:
                raise RecordError(f"the key {quoted(key)} has two values; keep one")
    return result


def _number(text: str) -> float | Decimal:
    """A number that a float would round stays a Decimal, and is refused if it is to be trained."""
    exact = Decimal(text)
    fits = abs(exact.adjusted()) < sys.float_info.max_10_exp
    digits = "".join(map(str, exact.as_tuple().digits)).rstrip("0")
    return float(text) if fits and len(digits) <= _DOUBLE_DIGITS else exact


_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys, parse_float=_number)


def decode_at(text: str, position: int, decoder: json.JSONDecoder = _DECODER) -> tuple[Any, int]:
    """The value that starts at `position`, and where it ends."""
    try:
        value, end = decoder.raw_decode(text, position)
    except json.JSONDecodeError:
        raise
    except RecursionError as error:
        raise RecordError(_TOO_DEEP) from error
    except (ArithmeticError, ValueError) as error:
        raise RecordError("a number is too large to read; give it as a string") from error
    if text.count("[", position, end) + text.count("{", position, end) <= MAX_DEPTH:
        return value, end
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        children = [x.values() if type(x) is dict else x for x in level if type(x) in (dict, list)]
        if not children:
            return value, end
        level = list(chain.from_iterable(children))
    raise RecordError(_TOO_DEEP)


def decode(text: str, decoder: json.JSONDecoder = _DECODER) -> Any:
    value, end = decode_at(text, len(text) - len(text.lstrip()), decoder)
    if text[end:].strip():
        raise json.JSONDecodeError("Extra data", text, end)
    return value


def decode_if_string(value: Any, name: str) -> Any:
    """OpenAI's format holds some JSON in strings, which a template would quote again."""
    if not isinstance(value, str):
        return value
    try:
        return decode(value)
    except json.JSONDecodeError as error:
        is_python = value[error.pos : error.pos + 1] == "'"  # As pandas writes a list to CSV.
        hint = "; it has Python's quotes, so write it with json.dumps" if is_python else ""
        raise RecordError(f"{name} is a string of invalid JSON: {error}{hint}") from error
    except RecordError as error:
        raise RecordError(f"{name}: {error}") from error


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
