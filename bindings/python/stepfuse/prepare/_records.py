"""Turns a row of any form into a record: a text or a chat."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from stepfuse._text_file import chunked
from stepfuse.prepare._columns import Columns, folded
from stepfuse.prepare._errors import RecordError, quoted
from stepfuse.prepare._forms import TRAIN_FLAGS, is_chat, no_form, refuse_bare_messages
from stepfuse.prepare._json import decode_if_string
from stepfuse.prepare._keys import Keys, take_train_flag
from stepfuse.prepare._messages import (
    Message,
    TextSchema,
    pair_tool_results,
    parse_history,
    parse_messages,
)
from stepfuse.prepare._row import Row
from stepfuse.prepare._schema import EmptyIsAbsent, Fields, Schema, is_empty

# Data sets often repeat a message under one of these keys.
_REPEATS = {
    "user": ("prompt", "instruction", "question"),
    "assistant": ("completion", "output", "response", "answer"),
}
_FLAG_CELLS = {"true": True, "false": False, "1": 1, "0": 0, "1.0": 1, "0.0": 0}


class _Settings(Schema):
    system: Annotated[str, EmptyIsAbsent] = ""
    tools: list[Fields] | None = None
    chat_template_kwargs: Fields | None = None


class _AlpacaPrompt(Schema):
    instruction: str
    input: str


@dataclass
class Text:
    chunks: Iterable[str]
    is_file: bool = False


@dataclass
class Chat:
    messages: list[Message]
    prompt_length: int  # This many messages at the start are never trained.
    tools: list[Fields] | None
    variables: Fields
    raw_separator: str | None  # If it was given as two strings, what joins them with no template.


Record = Text | Chat | None  # None is a record that is marked as not to be trained.


def parse_record(row: Row, columns: Columns) -> tuple[Record, set[str]]:
    """The record, and the keys that were passed over."""
    value, keys = row.value, Keys(columns.ignored)
    if isinstance(value, RecordError):
        raise value
    if not isinstance(value, dict):
        refuse_bare_messages(value)
        raise RecordError(f"a record must be an object, not {quoted(value)}")
    fields = columns.fields(value, keys.skipped)
    if not (forms := columns.forms(fields)):
        refuse_bare_messages(value)
        raise RecordError(no_form(value, keys.skipped, columns.mapped))
    # Merged tables fill the forms that a record does not have with empty values.
    form = max(forms, key=lambda form: any(not is_empty(fields[key]) for key in form))
    if row.has_text_cells:
        _decode_cells(fields, form)
    record: Record
    if form == ("text",):
        text = TextSchema.take(fields, "the record").text
        record = Text(chunked(text if text.strip() else ""))
        # A text's label is its class, not whether to train on it.
        keys.refuse_unused({"label": fields.pop("label", None)}, 'a record with "text"')
    else:
        record = _chat(fields, form, keys)
    train = take_train_flag(fields, "the record")
    keys.refuse_unused(fields, f"a record with {' and '.join(map(quoted, form))}")
    if train and isinstance(record, Chat):
        for message in record.messages:
            message.train = message.train is not False
    return None if train is False else record, keys.skipped


def _decode_cells(fields: Fields, form: tuple[str, ...]) -> None:
    """Only marks and messages. One cell of messages beside one of text may be meant as text."""
    for key in fields.keys() & TRAIN_FLAGS:
        fields[key] = _FLAG_CELLS.get(folded(fields[key]), fields[key])
    if len(form) == 1:
        return
    has_input = form[0] == "instruction" and fields.get("input")
    if fields[form[1]].strip() and not (fields[form[0]].strip() or has_input):
        raise RecordError(f"the {quoted(form[0])} is empty, as under a merged cell; fill it in")
    if all(fields[key].startswith("[") for key in form):
        with suppress(RecordError):
            lists = {key: decode_if_string(fields[key], key) for key in form}
            if all(map(is_chat, lists.values())):
                fields.update(lists)


def _take_messages(fields: Fields, key: str) -> list[Any]:
    value = fields.pop(key)
    if isinstance(value, str) and value.lstrip().startswith("["):  # As a table's cell holds them.
        value = decode_if_string(value, quoted(key))
    if not isinstance(value, list):
        raise RecordError(f'the "{key}" of the record must be a list, not {quoted(value)}')
    return value


def _take_turn(fields: Fields, key: str) -> str | list[Any]:
    if not isinstance(value := fields.pop(key), str | list):
        raise RecordError(
            f'the "{key}" of the record must be a string or a list, not {quoted(value)}'
        )
    return value


def _take_settings(fields: Fields, is_sharegpt: bool) -> _Settings:
    for key in ("tools", "chat_template_kwargs"):
        if not is_empty(value := fields.pop(key, None)):
            fields[key] = decode_if_string(value, quoted(key))
    settings = _Settings.take(fields, "the record")
    if is_sharegpt and settings.tools:  # It lists bare functions, where templates expect OpenAI's.
        settings.tools = [
            tool if "type" in tool or "function" in tool else {"type": "function", "function": tool}
            for tool in settings.tools
        ]
    return settings


def _skip_repeats(fields: Fields, messages: list[Message], keys: Keys) -> None:
    """Passes over the keys that only repeat one of the messages."""
    for message in messages:
        for key in _REPEATS[message.role]:
            if fields.get(key) and fields[key] == message.content:
                keys.skipped.add(key)
                del fields[key]


def _chat(fields: Fields, form: tuple[str, ...], keys: Keys) -> Chat:
    """Removes the fields that it uses."""
    # Alpaca's "text" is its other columns in a template of its own.
    if form[0] == "instruction" and isinstance(text := fields.get("text"), str) and text:
        parts = (fields.get(key) or "" for key in (*form, "input"))
        if all(isinstance(part, str) and part.strip() in text for part in parts):
            keys.skipped.add("text")
            del fields["text"]
    if form[0] == "instruction" and not is_empty(fields.get("input")):
        alpaca = _AlpacaPrompt.take(fields, "the record")
        fields["instruction"] = "\n\n".join(filter(None, [alpaca.instruction, alpaca.input]))
    # The keys of the other forms stay in `fields`, to be skipped or refused.
    chat = _take_settings(fields, is_sharegpt=form == ("conversations",))
    separator = None
    if len(form) == 1:
        prompt = []
        completion = parse_messages(_take_messages(fields, form[0]), form[0], "assistant", keys)
    else:
        first, last = _take_turn(fields, form[0]), _take_turn(fields, form[1])
        prompt = parse_messages(first, form[0], "user", keys)
        completion = parse_messages(last, form[1], "assistant", keys)
        if isinstance(first, str) and isinstance(last, str):
            # A completion continues its prompt, but an answer must not run into its question.
            separator = "" if form[1] == "completion" or first.endswith("\n") else "\n\n"
    replies = [message for message in completion if message.role == "assistant"]
    questions = [message for message in prompt + completion if message.role == "user"]
    _skip_repeats(fields, questions + [each for each in replies if each.train is not False], keys)
    if len(replies) == 1:
        replies[0].take_reasoning(fields)
    has_history = separator is not None and not is_empty(fields.get("history"))
    if has_history and (history := parse_history(_take_messages(fields, "history"))):
        prompt, completion, separator = [], history + prompt + completion, None
    if chat.system:
        opening = next(iter(prompt + completion), None)
        if opening is None or opening.role != "system":
            prompt.insert(0, Message('"system"', "system", {"content": chat.system}))
        elif opening.content == chat.system:
            keys.skipped.add("system")
        else:
            raise RecordError('"system" differs from the system message beside it; keep one')
    pair_tool_results(prompt + completion, keys)
    variables = {k: v for k, v in (chat.chat_template_kwargs or {}).items() if v is not None}
    return Chat(prompt + completion, len(prompt), chat.tools or None, variables, separator)
