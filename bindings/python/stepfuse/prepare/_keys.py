"""Accounts for a record's keys: each is used, is passed over and counted, or is refused."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from stepfuse.prepare._errors import RecordError, expect, quoted

# Keys that say where a record is from, or how it is filed. Any other might be meant for the model.
_BOOKKEEPING = re.compile(
    r"(.*[_ .-])?(id|uid|uuid|hash|timestamp)"
    r"|((api|data|dataset|format|model|schema)[_ .-])?version"
    r"|((row|sample|original)_)?(idx|index)|(source_)?url|(token|word)_count"
    r"|(data_?)?source|dataset|subset|origin|author|license|model|meta|metadata"
    r"|file|file_?name|(file_?)?path|date|(created|updated)(_at)?|lang|language"
    r"|category|domain|tags?|topic|__index_level_0__|parallel_tool_calls",
    re.IGNORECASE,
)
# A "source" may also be the text to be translated or summed up.
_SENTENCE_END = re.compile(r"\s\w+\s+\w+[.?!](\s|$)|[\n\u3002]")
_MARKS = ("weight", "train", "label")


def is_empty(value: Any) -> bool:
    return value in (None, "", [], {})


def _is_bookkeeping(key: str, value: Any) -> bool:
    if key.lower() == "source" and isinstance(value, str) and _SENTENCE_END.search(value.strip()):
        return False
    return bool(_BOOKKEEPING.fullmatch(key)) or (key, value) == ("split", "train")


def advice(keys: Collection[str]) -> str:
    return f"to train without, give --ignore-keys {','.join(keys)[:200]}"


def take_mark(fields: dict[str, Any], name: str) -> bool | None:
    """Whether the fields say to train on what they belong to, if they say."""
    marks = {key: fields.pop(key) for key in _MARKS if not is_empty(fields.get(key))}
    for key, value in marks.items():
        # A label of 0 may as well be a class.
        if value not in (0, 1) or (key == "label" and not isinstance(value, bool)):
            expected = "true or false" if key == "label" else "0 or 1"
            raise RecordError(
                f'the "{key}" of {name} must be {expected}, not {quoted(value)}; {advice([key])}'
            )
    if len(set(marks.values())) > 1:
        raise RecordError(f"the {' and '.join(map(quoted, marks))} of {name} disagree; keep one")
    return all(marks.values()) if marks else None


@dataclass
class Keys:
    ignored: frozenset[str]
    passed_over: set[str] = field(default_factory=set)

    def fields(self, value: Any, name: str, needed: Collection[str] = ()) -> dict[str, Any]:
        """Without ignored keys, or the nulls that a table saved as JSON has for absent ones."""
        items = expect(value, dict, name, "an object").items()
        fields = {key: item for key, item in items if item is not None}
        for key in self.ignored.intersection(fields).difference(needed):
            self.passed_over.add(key)
            del fields[key]
        return fields

    def take_bookkeeping(self, fields: dict[str, Any]) -> dict[str, Any]:
        keys = [key for key, value in fields.items() if _is_bookkeeping(key, value)]
        self.passed_over.update(keys)
        return {key: fields.pop(key) for key in keys}

    def finish(self, fields: dict[str, Any], name: str) -> dict[str, Any]:
        """Refuses what is left of the fields, but for the bookkeeping, which it returns."""
        bookkeeping = self.take_bookkeeping(fields)
        if unused := [key for key, value in fields.items() if not is_empty(value)]:
            names = ", ".join(map(quoted, unused[:10]))
            raise RecordError(f"{name} has {names}, which would not be used; {advice(unused[:10])}")
        return bookkeeping
