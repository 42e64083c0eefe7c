"""The kinds of record, and how a file or a JSON value becomes one."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from stat import S_ISFIFO
from typing import Any

from stepfuse._command_line import InputError
from stepfuse._text_file import CHUNK_CHARACTERS, chunked, read_chunks
from stepfuse.prepare._errors import RecordError, expect, located, quoted
from stepfuse.prepare._forms import FORMS, no_form, refuse_bare_messages
from stepfuse.prepare._json import unwrapped
from stepfuse.prepare._json_stream import JsonStream
from stepfuse.prepare._keys import Keys, is_empty, take_mark
from stepfuse.prepare._messages import Message, pair_tool_results, parse_messages, take_reasoning

# Data sets often repeat a message under one of these keys.
_REPEATS = {
    "user": ("prompt", "instruction", "question"),
    "assistant": ("completion", "output", "response", "answer"),
}
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*){0,2}\{\s*"')


@dataclass
class Text:
    chunks: Iterable[str]
    is_file: bool = False


@dataclass
class Chat:
    messages: list[Message]
    context: int  # This many at the start are only read.
    tools: list[Any] | None
    variables: dict[str, Any]
    is_pair: bool  # Given as two strings, which can be joined with no template.
    separator: str  # What then goes between them.


class Excluded:
    """A record that is marked as not to be trained."""


Record = Text | Chat | Excluded


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def check_readable(path: Path, file_format: str) -> None:
    if not S_ISFIFO(path.stat().st_mode):  # Closing a pipe would end its writer.
        path.open("rb").close()
    if file_format == "auto" and _suffix(path) in _TABLE_SUFFIXES:
        raise InputError(f"{path}: {_suffix(path)} files are not read; convert it to JSON Lines")


def read_records(
    path: Path, file_format: str, ignored_keys: frozenset[str], on_bytes: Callable[[int], object]
) -> Iterator[tuple[str, Record, Keys]]:
    """Each record, between its place and what became of its keys. A text file is one record."""
    rest = read_chunks(path, on_bytes)
    start = next(rest, "")
    chunks = chain([start], rest)
    seems_json = _suffix(path) in _JSON_SUFFIXES or _STARTS_AS_JSON.match(start)
    if file_format == "json" or (file_format == "auto" and seems_json):
        for place, value in JsonStream(path, chunks):
            keys = Keys(ignored_keys)
            with located(place):
                record = _parse(value, keys)
            yield place, record, keys
    else:
        is_blank = len(start) < CHUNK_CHARACTERS and not start.strip()
        yield str(path), Text([] if is_blank else chunks, is_file=True), Keys(ignored_keys)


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
        text = expect(fields.pop("text"), str, '"text"', "a string")
        record = Text(chunked(text if text.strip() else ""))
        # A text's label is its class, not a verdict on it.
        keys.finish({"label": fields.pop("label", None)}, 'a record with "text"')
    else:
        record = _chat(fields, form, keys)
    mark = take_mark(fields, "the record")
    keys.finish(fields, f"a record with {' and '.join(map(quoted, form))}")
    if mark and isinstance(record, Chat):
        for message in record.messages:
            message.mark = message.mark is not False
    return Excluded() if mark is False else record


def _chat(fields: dict[str, Any], form: tuple[str, ...], keys: Keys) -> Chat:
    """Takes the fields that it uses."""
    if form[0] == "instruction" and not is_empty(fields.get("input")):
        parts = [expect(fields.pop(key), str, f'"{key}"', "a string") for key in (form[0], "input")]
        fields["instruction"] = "\n\n".join(filter(None, parts))
    is_pair = len(form) == 2 and all(isinstance(fields[key], str) for key in form)
    if len(form) == 1:
        context, rest = [], parse_messages(fields.pop(form[0]), quoted(form[0]), keys)
    else:
        context = _turns(fields.pop(form[0]), quoted(form[0]), "user", keys)
        rest = _turns(fields.pop(form[1]), quoted(form[1]), "assistant", keys)
    replies = [message for message in rest if message.role == "assistant"]
    questions = [message for message in context + rest if message.role == "user"]
    for message in questions + [reply for reply in replies if reply.mark is not False]:
        for key in _REPEATS[message.role]:
            if fields.get(key) and fields[key] == message.said["content"]:
                keys.passed_over.add(key)
                del fields[key]
    if not is_empty(system := fields.pop("system", None)):
        content = expect(system, str, '"system"', "a string")
        first = next(iter(context + rest), None)
        if first is None or first.role != "system":
            context.insert(0, Message('"system"', "system", {"content": content}))
        elif first.said["content"] == content:
            keys.passed_over.add("system")
        else:
            raise RecordError('"system" differs from the system message beside it; keep one')
    if len(replies) == 1:
        take_reasoning(fields, replies[0])
    pair_tool_results(context + rest, keys)
    tools = _container(fields, "tools", list, "a list")
    variables = _container(fields, "chat_template_kwargs", dict, "an object")
    # A completion goes on from its prompt, but an output would run into its instruction.
    runs_on = is_pair and form[0] == "instruction" and context[-1].said["content"][-1:] != "\n"
    return Chat(
        context + rest,
        len(context),
        [expect(tool, dict, "a tool", "an object") for tool in tools] or None,
        {name: value for name, value in variables.items() if value is not None},
        is_pair,
        "\n\n" if runs_on else "",
    )


def _container(fields: dict[str, Any], key: str, kind: type, expected: str) -> Any:
    given = fields.pop(key, None)
    value = None if is_empty(given) else unwrapped(given, quoted(key))
    return kind() if value is None else expect(value, kind, quoted(key), expected)


def _turns(value: Any, name: str, role: str, keys: Keys) -> list[Message]:
    if isinstance(value, str):
        return [Message(name, role, {"content": value})]
    return parse_messages(expect(value, list, name, "a string or a list of messages"), name, keys)
