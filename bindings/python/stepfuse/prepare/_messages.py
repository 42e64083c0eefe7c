"""Parses a chat's messages, in OpenAI's or ShareGPT's format."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from stepfuse.prepare._errors import RecordError, quoted
from stepfuse.prepare._json import decode_if_string
from stepfuse.prepare._keys import Keys, take_train_flag
from stepfuse.prepare._schema import EmptyIsAbsent, Fields, Schema, is_empty

MAX_MESSAGES = 10_000
# A reply's content may hold its reasoning, between these tags.
THINK, END_THINK = "<think>", "</think>"

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}


class _MessageSchema(Schema):
    role: str
    content: str | list[Fields]
    tool_calls: Annotated[list[Fields] | None, EmptyIsAbsent] = None


class TextSchema(Schema):
    text: str


class _Function(Schema):
    name: str
    arguments: Any = ""


class _Reasoning(Schema):
    reasoning_content: Annotated[str, EmptyIsAbsent] = ""
    reasoning: Annotated[str, EmptyIsAbsent] = ""
    thinking: Annotated[str, EmptyIsAbsent] = ""


REASONING_KEYS = tuple(_Reasoning.model_fields)


@dataclass
class Message:
    name: str  # For error messages.
    role: str
    fields: Fields  # The template must render these. "content" is always one.
    metadata: Fields = field(default_factory=dict)  # The template may leave these out.
    train: bool | None = None
    starts_in_reasoning: bool = False  # Its prompt ends with <think>.

    @property
    def content(self) -> str:
        return str(self.fields["content"])

    @property
    def is_plain(self) -> bool:
        """Whether it is one text and nothing more. Most are, and take shorter ways."""
        has_more = len(self.fields) > 1 or self.metadata or self.starts_in_reasoning
        return not has_more and THINK not in self.fields["content"]

    def content_parts(self) -> list[str]:
        """Texts at even indices, and the reasoning's tags at odd ones. Any other tag is text."""
        space, opening, rest = self.content.partition(THINK)
        if self.role == "assistant" and opening and not space.strip():
            parts = [space, opening]
        elif self.starts_in_reasoning:
            parts, rest = [], self.content
        else:
            return [self.content]
        return parts + (list(rest.partition(END_THINK)) if END_THINK in rest else [rest])

    def name_of(self, key: str) -> str:
        is_string = key == "content" and not self.name.startswith("message")
        return self.name if is_string else f"the {quoted(key)} of {self.name}"

    def take_reasoning(self, fields: Fields) -> None:
        """Moves reasoning out of `fields` and into the message, under the first key that had it."""
        if fields.keys().isdisjoint(REASONING_KEYS):
            return
        for key, text in _Reasoning.take(fields, self.name):
            kept = next((each for each in REASONING_KEYS if each in self.fields), key)
            if text.strip() and self.fields.setdefault(kept, text) != text:
                raise RecordError(f'{self.name_of(key)} differs from its "{kept}"; keep one')


def parse_messages(value: str | list[Any], key: str, role: str, keys: Keys) -> list[Message]:
    """The messages under a record's `key`. A string is one message with the given role."""
    if isinstance(value, str):
        return [Message(f'"{key}"', role, {"content": value})]
    _check_count(len(value), key)
    return [_message(item, f'message {n} of "{key}"', keys) for n, item in enumerate(value, 1)]


def parse_history(pairs: list[Any]) -> list[Message]:
    """Alpaca's earlier turns, each an instruction and its output."""
    for pair in pairs:
        if not (isinstance(pair, list) and list(map(type, pair)) == [str, str]):
            raise RecordError(f'each item of "history" must be two strings, not {quoted(pair)}')
    _check_count(2 * len(pairs), "history")
    return [
        Message(f'turn {number} of "history"', role, {"content": content})
        for number, pair in enumerate(pairs, 1)
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _check_count(count: int, key: str) -> None:
    if count > MAX_MESSAGES:
        raise RecordError(
            f'"{key}" has {count:,} messages, and may have {MAX_MESSAGES:,}; divide the chat'
        )


def pair_tool_results(messages: list[Message], keys: Keys) -> None:
    """A result's id and name become metadata if its position tells which call it answers."""
    calls: list[Fields] = []
    for message in messages:
        if message.role == "assistant":
            calls = message.fields.get("tool_calls", [])[::-1]
        elif message.role in ("tool", "ipython"):
            call = calls.pop() if calls else {"function": {}}
            implied = {"tool_call_id": call.get("id"), "name": call["function"].get("name")}
            for key, value in implied.items():
                if key in message.fields and value in (None, message.fields[key]):
                    message.metadata[key] = message.fields.pop(key)
                    keys.skipped.add(key)


def _message(value: Any, name: str, keys: Keys) -> Message:
    match value:  # Most messages are this plain, and need none of the checks below.
        case {"role": "system" | "user" | "assistant" as role, "content": str(content), **more} if (
            not more
        ):
            return Message(name, role, {"content": content})
    fields = keys.fields(value, name, never_ignored=("role", "content", *_SHAREGPT_KEYS))
    aliases = {}
    if fields.keys() >= _SHAREGPT_KEYS.keys() and not fields.keys() & {"role", "content"}:
        fields = {_SHAREGPT_KEYS.get(key, key): item for key, item in fields.items()}
        aliases = _SHAREGPT_ROLES
        if str(fields["role"]).strip().lower() == "function_call" and "tool_calls" not in fields:
            calls = decode_if_string(fields.pop("content"), f'the "value" of {name}')
            fields["tool_calls"] = calls if isinstance(calls, list) else [calls]
    if "role" in fields and fields.get("tool_calls"):
        fields.setdefault("content", "")
    given = _MessageSchema.take(fields, name)
    role = aliases.get(given.role.strip().lower(), given.role.strip().lower())
    if role not in _ROLES:
        expected = ", ".join(_ROLES)
        raise RecordError(f"{name} has the role {quoted(given.role)}; expected one of {expected}")
    for key in ("train", "label", "tool_calls"):
        if role != "assistant" and value.get(key) and key not in keys.ignored:
            raise RecordError(f'{name} has "{key}", which only an assistant\'s message can have')
    train = take_train_flag(fields, name)
    content, thinking = _content(given.content, f'the "content" of {name}', keys)
    fields = {key: item for key, item in fields.items() if not is_empty(item)}
    if "function_call" in fields:
        raise RecordError(f'{name} has a "function_call"; give it as one of "tool_calls"')
    message = Message(name, role, {"content": content}, train=train)
    if given.tool_calls:
        calls = [_tool_call(call, f"a tool call in {name}", keys) for call in given.tool_calls]
        message.fields["tool_calls"] = calls
    if "tool_call_id" in fields:  # Unlike other ids, it is not metadata.
        message.fields["tool_call_id"] = fields.pop("tool_call_id")
    message.metadata = keys.take_metadata(fields)
    message.take_reasoning(fields)
    if thinking:
        message.take_reasoning({"thinking": thinking})
    message.fields.update(fields)  # The coverage check refuses those that the template ignores.
    return message


def _tool_call(value: Fields, name: str, keys: Keys) -> Fields:
    """The name and arguments may be under "function", as OpenAI has them, or in the call itself."""
    never_ignored = ("type", "id", "function", "name", "arguments")
    call = keys.fields(value, name, never_ignored)
    kind = call.pop("type", "function")
    fields = keys.fields(call.pop("function"), name, never_ignored) if "function" in call else call
    function = dict(_Function.take(fields, name))
    arguments = {} if function["arguments"] == "" else function["arguments"]
    function["arguments"] = decode_if_string(arguments, f'"arguments" of {name}')
    if fields is not call:
        keys.refuse_unused(fields, name)
    return {"type": kind, **keys.refuse_unused(call, name), "function": function}


def _content(value: str | list[Fields], name: str, keys: Keys) -> tuple[str, str]:
    """The text and the reasoning of a string, or of a list of content parts."""
    if isinstance(value, str):
        return value, ""
    texts: list[str] = []
    thoughts: list[str] = []
    for item in value:
        part = keys.fields(item, name, never_ignored=("type", "text"))
        kind = part.pop("type", "text")
        if kind in ("thinking", "reasoning"):
            if kind in keys.ignored:
                keys.skipped.add(kind)
                continue
            if any(texts):
                raise RecordError(f'{name} has a "{kind}" part after its text; put it first')
            part.pop("signature", None)  # Some APIs sign the reasoning.
        elif kind != "text":
            raise RecordError(f"{name} has a part of type {quoted(kind)}; only text is read")
        source = {"text": part.pop(kind)} if kind in part else part
        text = TextSchema.take(source, f"a part of {name}").text
        (texts if kind == "text" else thoughts).append(text)
        keys.refuse_unused(part, f"a part of {name}")
    return "".join(texts), "".join(thoughts)
