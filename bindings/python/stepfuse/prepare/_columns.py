"""Tells which key each of a record's own names stands for."""

from collections.abc import Collection, Iterable
from typing import Any

from stepfuse.prepare._errors import RecordError, quoted
from stepfuse.prepare._forms import FORMS, KEYS
from stepfuse.prepare._keys import ignore_hint
from stepfuse.prepare._schema import is_empty

_SPELLINGS = {key: key for key in KEYS} | {
    "conversation": "conversations",
    "system_prompt": "system",
    "system prompt": "system",
}


def folded(name: str) -> str:
    return name.strip().lower()


class Columns:
    """Applies --columns and --ignore-keys to names in any letter case."""

    def __init__(self, mapped: Iterable[tuple[str, str]], ignored: Iterable[str]) -> None:
        self.mapped = dict(mapped)
        self.ignored = frozenset(ignored)

    def keys(self, names: Collection[str]) -> dict[str, str]:
        """The key of each name that is not ignored. A name that stands for none is its own."""
        keys = {}
        for name in names:
            if name not in self.ignored and folded(name) not in self.ignored:
                key = _SPELLINGS.get(folded(name), name)
                keys[name] = name if key in names and key not in self.mapped else key
        for key, column in self.mapped.items():
            alike = (name for name in names if folded(name) == folded(column))
            keys.update(dict.fromkeys([column] if column in names else alike, key))
        return keys

    def forms(self, keys: Collection[str]) -> list[tuple[str, ...]]:
        """Those that the keys fit, the preferred first. A mapped key says which one is meant."""
        forms = [form for form in FORMS if form[0] in keys and form[-1] in keys]
        return [form for form in forms if self.mapped.keys() & form] or forms

    def fields(self, value: dict[str, Any], skipped: set[str]) -> dict[str, Any]:
        """The record by its keys, without nulls. Its ignored names are added to `skipped`."""
        given = {name: item for name, item in value.items() if item is not None}
        keys = self.keys(given)
        skipped.update(given.keys() - keys)
        fields: dict[str, Any] = {}
        for name, key in keys.items():
            if is_empty(fields.get(key)):
                fields[key] = given[name]
            elif not is_empty(given[name]):
                rivals = [each for each in keys if keys[each] == key]
                raise RecordError(
                    f"{' and '.join(map(quoted, rivals))} both stand for {quoted(key)}; "
                    + ignore_hint(key if key in rivals else name)
                )
        return fields
