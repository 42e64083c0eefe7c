"""The forms of a record, as sets of keys, and the errors for a value that has none of them."""

import shlex
from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any

from stepfuse.prepare._errors import RecordError, quoted

# A record that fits several has the first.
FORMS: tuple[tuple[str, ...], ...] = (
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("query", "response"),
    ("problem", "solution"),
    ("input", "output"),
    ("text",),
)
FORM_KEYS = tuple(dict.fromkeys(chain(*FORMS)))
TRAIN_FLAGS = ("weight", "train", "label")
KEYS = (
    *FORM_KEYS,
    *("system", "history", "tools", "chat_template_kwargs"),
    *("reasoning_content", "reasoning", "thinking"),
    *TRAIN_FLAGS,
    "split",
)
FORMS_IN_WORDS = (
    '"messages", "conversations", "text", or a pair such as "prompt" and "completion", '
    '"instruction" and "output", or "question" and "answer"'
)

_LIKELY_NAMES = {
    "prompt": ("prompt", "instruction", "question", "query", "problem", "input", "user"),
    "completion": ("completion", "output", "answer", "response", "solution", "target", "assistant"),
}


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(map(_is_message, value))


def refuse_bare_messages(value: Any) -> None:
    """A top-level list is read as an array of records, so `value` may be a single message."""
    if _is_message(value) or is_chat(value):
        raise RecordError(
            'messages are not records by themselves; wrap each chat as {"messages": [...]}'
        )


def no_form(value: dict[str, Any], ignored: Collection[str], mapped: Mapping[str, str]) -> str:
    """What is wrong with a record, or with a table's names, and what to do about it."""
    notes = {name: " (null)" for name, item in value.items() if item is None}
    notes |= dict.fromkeys(ignored, " (ignored)")
    found = [quoted(name) + notes.get(name, "") for name in list(value)[:20]]
    cause = f"a record needs {FORMS_IN_WORDS}; this one has {', '.join(found) or 'no keys'}"
    names = {name.strip().lower() for name in value}
    if absent := [column for column in mapped.values() if column.lower() not in names]:
        return f"{cause}, but not the {quoted(absent[0])} of --columns"
    return f"{cause}; {_remedy({k: item for k, item in value.items() if k not in notes})}"


def _remedy(fields: dict[str, Any]) -> str:
    for name, item in fields.items():
        if is_chat(item):
            return f"give --columns {shlex.quote(f'messages={name[:60]}')}"
    by_name = {name.lower(): name for name in fields}
    pair = {
        key: next((by_name[name] for name in names if name in by_name), "NAME")
        for key, names in _LIKELY_NAMES.items()
    }
    for name, item in fields.items():
        if isinstance(item, list) and item and isinstance(item[0], dict | list):
            return (
                f"if {quoted(name)} holds the records, make that list the whole file, "
                "or put each on a line"
            )
    return f"for other names, give --columns {','.join(map('='.join, pair.items()))}"


def _is_message(value: Any) -> bool:
    spellings = ({"role", "content"}, {"from", "value"})
    return isinstance(value, dict) and any(value.keys() >= keys for keys in spellings)
