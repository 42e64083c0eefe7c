"""Reads an input file as records: texts and chats."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from stat import S_ISFIFO
from typing import Annotated, Any

from stepfuse._command_line import InputError
from stepfuse._text_file import CHUNK_SIZE, chunked, read_chunks
from stepfuse.prepare._errors import RecordError, located, quoted
from stepfuse.prepare._forms import FORMS, no_form, refuse_bare_messages
from stepfuse.prepare._json import decode_if_string
from stepfuse.prepare._json_stream import JsonStream
from stepfuse.prepare._keys import Keys, take_train_flag
from stepfuse.prepare._messages import Message, TextSchema, pair_tool_results, parse_messages
from stepfuse.prepare._schema import EmptyIsAbsent, Fields, Schema, is_empty

# Data sets often repeat a message under one of these keys.
_REPEATS = {
    "user": ("prompt", "instruction", "question"),
    "assistant": ("completion", "output", "response", "answer"),
}
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*){0,2}\{\s*"')


class _ChatSchema(Schema):
    messages: list[Any] | None = None
    conversations: list[Any] | None = None
    prompt: str | list[Any] = ""
    completion: str | list[Any] = ""
    instruction: str | list[Any] = ""
    output: str | list[Any] = ""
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


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def check_readable(path: Path, file_format: str) -> None:
    if not S_ISFIFO(path.stat().st_mode):  # Closing a pipe would end its writer.
        path.open("rb").close()
    if file_format == "auto" and _suffix(path) in _TABLE_SUFFIXES:
        raise InputError(f"{path}: {_suffix(path)} files are not read; convert it to JSON Lines")


def read_records(
    path: Path, file_format: str, ignored_keys: frozenset[str], on_bytes: Callable[[int], object]
) -> Iterator[tuple[str, Record, set[str]]]:
    """Each record's location, the record, and its skipped keys. A text file is one record."""
    rest, head, start = read_chunks(path, on_bytes), [], ""
    while len(start) < CHUNK_SIZE and (chunk := next(rest, "")):
        head.append(chunk)
        start += chunk
    chunks = chain(head, rest)
    seems_json = _suffix(path) in _JSON_SUFFIXES or _STARTS_AS_JSON.match(start)
    if file_format == "json" or (file_format == "auto" and seems_json):
        for location, value in JsonStream(path, chunks):
            keys = Keys(ignored_keys)
            with located(location):
                record = _parse(value, keys)
            yield location, record, keys.skipped
    else:
        is_blank = len(start) < CHUNK_SIZE and not start.strip()
        yield str(path), Text([] if is_blank else chunks, is_file=True), set()


def _parse(value: Any, keys: Keys) -> Record:
    if isinstance(value, list):
        refuse_bare_messages(value)
    fields = keys.fields(value, "a record")
    forms = [form for form in FORMS if fields.keys() >= set(form)]
    if not forms:
        refuse_bare_messages(value)
        raise no_form(value, fields)
    # Merged tables fill the forms that a record does not have with empty values.
    form = max(forms, key=lambda form: any(not is_empty(fields[key]) for key in form))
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
    return None if train is False else record


def _chat(fields: Fields, form: tuple[str, ...], keys: Keys) -> Chat:
    """Removes the fields that it uses."""
    if form[0] == "instruction" and not is_empty(fields.get("input")):
        alpaca = _AlpacaPrompt.take(fields, "the record")
        fields["instruction"] = "\n\n".join(filter(None, [alpaca.instruction, alpaca.input]))
    # The keys of the other forms stay in `fields`, to be skipped or refused.
    used = {key: fields.pop(key) for key in (*form, "system") if key in fields}
    for key in ("tools", "chat_template_kwargs"):
        if not is_empty(value := fields.pop(key, None)):
            used[key] = decode_if_string(value, quoted(key))
    chat = _ChatSchema.take(used, "the record")
    first, last = getattr(chat, form[0]), getattr(chat, form[-1])
    prompt = parse_messages(first, form[0], "user", keys) if len(form) == 2 else []
    completion = parse_messages(last, form[-1], "assistant", keys)

    replies = [message for message in completion if message.role == "assistant"]
    questions = [message for message in prompt + completion if message.role == "user"]
    for message in questions + [reply for reply in replies if reply.train is not False]:
        for key in _REPEATS[message.role]:
            if fields.get(key) and fields[key] == message.content:
                keys.skipped.add(key)
                del fields[key]
    if chat.system:
        opening = next(iter(prompt + completion), None)
        if opening is None or opening.role != "system":
            prompt.insert(0, Message('"system"', "system", {"content": chat.system}))
        elif opening.content == chat.system:
            keys.skipped.add("system")
        else:
            raise RecordError('"system" differs from the system message beside it; keep one')
    if len(replies) == 1:
        replies[0].take_reasoning(fields)
    pair_tool_results(prompt + completion, keys)

    separator = None
    if isinstance(first, str) and isinstance(last, str):
        # A completion continues its prompt, but an output must not run into its instruction.
        separator = "\n\n" if form[0] == "instruction" and not first.endswith("\n") else ""
    variables = {k: v for k, v in (chat.chat_template_kwargs or {}).items() if v is not None}
    return Chat(prompt + completion, len(prompt), chat.tools or None, variables, separator)
