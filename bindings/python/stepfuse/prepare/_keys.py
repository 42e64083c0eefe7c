"""Accounts for a record's keys: each is used, is skipped and counted, or is refused."""

import re
import shlex
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from stepfuse.prepare._errors import RecordError, quoted
from stepfuse.prepare._forms import TRAIN_FLAGS
from stepfuse.prepare._schema import Fields, is_empty

# Keys that say where a record is from, or how it is filed. Any other might be meant for the model.
_METADATA = re.compile(
    r"(.*[_ .-])?(id|uid|uuid|hash|timestamp)"
    r"|((api|data|dataset|format|model|schema)[_ .-])?version"
    r"|((row|sample|original)_)?(idx|index)|(source_)?url|(token|word)_count"
    r"|(data_?)?source|dataset|subset|origin|author|license|model|meta|metadata"
    r"|file|file_?name|(file_?)?path|date|(created|updated)(_at)?|lang|language"
    r"|category|domain|tags?|topic|__index_level_0__|unnamed: 0"
    r"|parallel_tool_calls",
    re.IGNORECASE,
)
# A "source" that holds a sentence may be the text to translate or summarise.
_SENTENCE_END = re.compile(r"\s\w+\s+\w+[.?!](\s|$)|[\n\u3002]")


def ignore_hint(*keys: str) -> str:
    return f"to train without, give --ignore-keys {shlex.quote(','.join(keys)[:200])}"


def take_train_flag(fields: Fields, name: str) -> bool | None:
    """Whether "weight", "train" or "label" says to train on the object, or None if none is set."""
    if fields.keys().isdisjoint(TRAIN_FLAGS):
        return None
    flags = {key: fields.pop(key) for key in TRAIN_FLAGS if not is_empty(fields.get(key))}
    for key, value in flags.items():
        # A numeric label could be a class.
        if value not in (0, 1) or (key == "label" and not isinstance(value, bool)):
            expected = "true or false" if key == "label" else "0 or 1"
            raise RecordError(
                f'the "{key}" of {name} must be {expected}, not {quoted(value)}; {ignore_hint(key)}'
            )
    if len(set(flags.values())) > 1:
        raise RecordError(f"the {' and '.join(map(quoted, flags))} of {name} disagree; keep one")
    return all(flags.values()) if flags else None


def _is_metadata(key: str, value: Any) -> bool:
    if key.lower() == "source" and isinstance(value, str) and _SENTENCE_END.search(value.strip()):
        return False
    return bool(_METADATA.fullmatch(key)) or (key, value) == ("split", "train")


@dataclass
class Keys:
    """The keys of --ignore-keys, and those that were skipped in one record."""

    ignored: frozenset[str]
    skipped: set[str] = field(default_factory=set)

    def fields(self, value: Any, name: str, never_ignored: Collection[str] = ()) -> Fields:
        """An object without its ignored keys and its nulls, which tables have for absent keys."""
        if not isinstance(value, dict):
            raise RecordError(f"{name} must be an object, not {quoted(value)}")
        fields = {key: item for key, item in value.items() if item is not None}
        for key in self.ignored.intersection(fields).difference(never_ignored):
            self.skipped.add(key)
            del fields[key]
        return fields

    def take_metadata(self, fields: Fields) -> Fields:
        keys = [key for key, value in fields.items() if _is_metadata(key, value)]
        self.skipped.update(keys)
        return {key: fields.pop(key) for key in keys}

    def refuse_unused(self, fields: Fields, name: str) -> Fields:
        """Only metadata may be left in `fields`. Returns it."""
        metadata = self.take_metadata(fields)
        if unused := [key for key, value in fields.items() if not is_empty(value)][:10]:
            names = ", ".join(map(quoted, unused))
            raise RecordError(
                f"{name} has {names}, which would not be used; {ignore_hint(*unused)}"
            )
        return metadata
