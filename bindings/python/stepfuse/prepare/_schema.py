"""Checks the types of a JSON object's values with pydantic, and words its errors for users."""

from typing import Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ValidationError
from pydantic_core import PydanticUseDefault

from stepfuse.prepare._errors import RecordError, quoted

Fields = dict[str, Any]
_Self = TypeVar("_Self", bound="Schema")

_JSON_TYPES = {"string_type": "a string", "list_type": "a list", "dict_type": "an object"}


def is_empty(value: Any) -> bool:
    return value in (None, "", [], {})


def _default_if_empty(value: Any) -> Any:
    if is_empty(value):
        raise PydanticUseDefault
    return value


EmptyIsAbsent = BeforeValidator(_default_if_empty)


class Schema(BaseModel, strict=True):
    """Some of an object's keys, with their types. Nothing is coerced."""

    @classmethod
    def take(cls: type[_Self], fields: Fields, name: str) -> _Self:
        """Validates the schema's keys and removes them from `fields`, which errors call `name`."""
        try:
            result = cls.model_validate(fields)
        except ValidationError as failure:
            raise RecordError(_describe(failure, fields, name)) from failure
        for key in vars(result):
            fields.pop(key, None)
        return result


def _describe(failure: ValidationError, fields: Fields, name: str) -> str:
    """The first bad key. A union gives an error for each of its types."""
    key = failure.errors()[0]["loc"][0]
    errors = [error for error in failure.errors() if error["loc"][0] == key]
    if errors[0]["type"] == "missing":
        found = ", ".join(map(quoted, list(fields)[:10])) or "no keys"
        return f'{name} has no "{key}"; it has {found}'
    subject = f'the "{key}" of {name}'
    if items := [error for error in errors if isinstance(error["loc"][-1], int)]:
        subject, errors = f"each item of {subject}", items[:1]
    expected = " or ".join(_JSON_TYPES.get(error["type"], error["msg"]) for error in errors)
    return f"{subject} must be {expected}, not {quoted(errors[0]['input'])}"
