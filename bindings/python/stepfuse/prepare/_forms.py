"""The forms of a record, as sets of keys, and the errors for a value that has none of them."""

from typing import Any

from stepfuse.prepare._errors import RecordError, quoted

FORMS = (
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("text",),
)
FORMS_IN_WORDS = ", or ".join(" and ".join(map(quoted, form)) for form in FORMS)

_OTHER_NAMES = {
    "prompt": ("prompt", "instruction", "question", "query", "problem", "input", "user"),
    "completion": ("completion", "output", "answer", "response", "solution", "target", "assistant"),
}


def refuse_bare_messages(value: Any) -> None:
    """A top-level list is read as an array of records, so `value` may be a single message."""
    if _is_message(value) or _is_chat(value):
        raise RecordError(
            'messages are not records by themselves; wrap each chat as {"messages": [...]}'
        )


def no_form(value: dict[str, Any], fields: dict[str, Any]) -> RecordError:
    """`fields` is the value without its null and ignored keys."""
    notes = {key: " (null)" if item is None else " (ignored)" for key, item in value.items()}
    found = [quoted(key) + ("" if key in fields else notes[key]) for key in list(value)[:20]]
    cause = f"a record needs {FORMS_IN_WORDS}; this one has {', '.join(found) or 'no keys'}"
    remedy = _remedy(fields)
    return RecordError(f"{cause}; {remedy}" if remedy else cause)


def _remedy(fields: dict[str, Any]) -> str | None:
    by_name = {key.lower(): key for key in fields}
    pair = {
        wanted: next((by_name[name] for name in names if name in by_name), None)
        for wanted, names in _OTHER_NAMES.items()
    }
    for key, item in fields.items():
        if _is_chat(item):
            return f'rename {quoted(key)} to "messages"'
    if all(pair.values()):
        changes = [f'{quoted(key)} to "{wanted}"' for wanted, key in pair.items() if key != wanted]
        return f"rename {' and '.join(changes)}"
    for key, item in fields.items():
        if isinstance(item, list) and item and isinstance(item[0], dict | list):
            return (
                f"if {quoted(key)} holds the records, make that list the whole file, "
                "or put each on a line"
            )
    return None


def _is_message(value: Any) -> bool:
    spellings = ({"role", "content"}, {"from", "value"})
    return isinstance(value, dict) and any(value.keys() >= keys for keys in spellings)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(map(_is_message, value))
