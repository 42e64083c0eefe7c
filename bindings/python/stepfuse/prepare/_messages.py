"""How a JSON value becomes a chat's message."""

from dataclasses import dataclass, field
from typing import Any

from stepfuse.prepare._errors import RecordError, expect, quoted
from stepfuse.prepare._json import unwrapped
from stepfuse.prepare._keys import Keys, is_empty, take_mark

MAX_MESSAGES = 10_000
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# A reply's content may hold its reasoning, between these tags.
THINK, END_THINK = "<think>", "</think>"

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass
class Message:
    name: str  # As errors call it.
    role: str
    said: dict[str, Any]  # What the template must show. There is always a "content".
    bookkeeping: dict[str, Any] = field(default_factory=dict)  # What it may.
    mark: bool | None = None
    starts_in_reasoning: bool = False  # Its prompt ends with the opening tag.

    @property
    def is_blank(self) -> bool:
        return len(self.said) == 1 and not self.said["content"].strip()

    def content_parts(self) -> list[str]:
        """Texts, with the tags of the reasoning between them. Anywhere else, a tag is text."""
        content: str = self.said["content"]
        space, opening, rest = content.partition(THINK)
        if self.role == "assistant" and opening and not space.strip():
            parts = [space, opening]
        elif self.starts_in_reasoning:
            parts, rest = [], content
        else:
            return [content]
        return parts + (list(rest.partition(END_THINK)) if END_THINK in rest else [rest])

    def name_of(self, key: str) -> str:
        is_string = key == "content" and not self.name.startswith("message")
        return self.name if is_string else f"the {quoted(key)} of {self.name}"


def parse_messages(value: Any, name: str, keys: Keys) -> list[Message]:
    items = expect(value, list, name, "a list of messages")
    if len(items) > MAX_MESSAGES:
        raise RecordError(
            f"{name} has {len(items):,} messages, and may have {MAX_MESSAGES:,}; divide the chat"
        )
    numbered = enumerate(items, 1)
    return [_message(item, f"message {number} of {name}", keys) for number, item in numbered]


def pair_tool_results(messages: list[Message], keys: Keys) -> None:
    """A result's id and name say nothing more where its position gives its call."""
    calls: list[dict[str, Any]] = []
    for message in messages:
        if message.role == "assistant":
            calls = message.said.get("tool_calls", [])[::-1]
        elif message.role in ("tool", "ipython"):
            call = calls.pop() if calls else {"function": {}}
            for key, own in (
                ("tool_call_id", call.get("id")),
                ("name", call["function"].get("name")),
            ):
                if key in message.said and own in (None, message.said[key]):
                    message.bookkeeping[key] = message.said.pop(key)
                    keys.passed_over.add(key)


def _message(value: Any, name: str, keys: Keys) -> Message:
    fields = keys.fields(value, name, needed=("role", "content", *_SHAREGPT_KEYS))
    aliases = {}
    if fields.keys() >= _SHAREGPT_KEYS.keys() and not fields.keys() & {"role", "content"}:
        fields = {_SHAREGPT_KEYS.get(key, key): item for key, item in fields.items()}
        aliases = _SHAREGPT_ROLES
    for key in ("role",) if fields.get("tool_calls") else ("role", "content"):
        if key not in fields:
            found = ", ".join(map(quoted, list(fields)[:10])) or "no keys"
            raise RecordError(f'{name} has no "{key}"; it has {found}')
    given = expect(fields.pop("role"), str, f'the "role" of {name}', "a string")
    role = aliases.get(given.strip().lower(), given.strip().lower())
    if role not in _ROLES:
        expected = ", ".join(_ROLES)
        raise RecordError(f"{name} has the role {quoted(given)}; expected one of {expected}")
    if role != "assistant":
        for key in ("train", "label", "tool_calls"):
            if fields.get(key):
                raise RecordError(
                    f'{name} has "{key}", which only an assistant\'s message can have'
                )
    mark = take_mark(fields, name)
    content, thinking = _content(fields.pop("content", ""), f'the "content" of {name}', keys)
    fields = {key: item for key, item in fields.items() if not is_empty(item)}
    if "function_call" in fields:
        raise RecordError(f'{name} has a "function_call"; give it as one of "tool_calls"')
    said: dict[str, Any] = {"content": content}
    if "tool_calls" in fields:
        calls = expect(fields.pop("tool_calls"), list, f'the "tool_calls" of {name}', "a list")
        said["tool_calls"] = [_tool_call(call, f"a tool call in {name}", keys) for call in calls]
    if "tool_call_id" in fields:
        said["tool_call_id"] = fields.pop("tool_call_id")
    message = Message(name, role, said, keys.take_bookkeeping(fields), mark)
    take_reasoning(fields, message)
    take_reasoning({"thinking": thinking}, message)
    said.update(fields)  # Whether the template knows them is for the rendered text to say.
    return message


def take_reasoning(fields: dict[str, Any], message: Message) -> None:
    """Moves it into the message, which keeps one key for it."""
    for key in REASONING_KEYS:
        if is_empty(value := fields.pop(key, None)):
            continue
        name = message.name_of(key)
        own = next((each for each in REASONING_KEYS if each in message.said), key)
        if expect(value, str, name, "a string").strip():
            if message.said.get(own, value) != value:
                raise RecordError(f'{name} differs from its "{own}"; keep one')
            message.said[own] = value


def _tool_call(value: Any, name: str, keys: Keys) -> dict[str, Any]:
    needed = ("type", "id", "function", "name", "arguments")
    call = keys.fields(value, name, needed)
    kind = call.pop("type", "function")
    is_nested = "function" in call
    function = keys.fields(call.pop("function"), name, needed) if is_nested else call
    called = expect(function.pop("name", None), str, f'the "name" of {name}', "a string")
    given = function.pop("arguments", "")
    arguments = {} if given == "" else unwrapped(given, f'"arguments" of {name}')
    if is_nested:
        keys.finish(function, name)
    function = {"name": called, "arguments": arguments}
    return {"type": kind, **keys.finish(call, name), "function": function}


def _content(value: Any, name: str, keys: Keys) -> tuple[str, str]:
    """Its text, and its reasoning."""
    if isinstance(value, str):
        return value, ""
    texts: list[str] = []
    thoughts: list[str] = []
    for item in expect(value, list, name, "a string or a list of text parts"):
        part = keys.fields(item, f"a part of {name}", needed=("type", "text"))
        kind = part.pop("type", "text")
        if kind in ("thinking", "reasoning"):
            if kind in keys.ignored:
                keys.passed_over.add(kind)
                continue
            if any(texts):
                raise RecordError(f'{name} has a "{kind}" part after its text; put it first')
            part.pop("signature", None)  # An API's seal on the reasoning.
        elif kind != "text":
            raise RecordError(f"{name} has a part of type {quoted(kind)}; only text is read")
        key = kind if kind in part else "text"
        text = expect(part.pop(key, None), str, f'a "{key}" in {name}', "a string")
        (texts if kind == "text" else thoughts).append(text)
        keys.finish(part, f"a part of {name}")
    return "".join(texts), "".join(thoughts)
