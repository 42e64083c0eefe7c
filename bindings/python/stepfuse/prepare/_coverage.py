"""Checks that what a chat says is in what its template renders.

Templates silently drop what they do not know, so each value is searched for in the rendered text.
A short value may be there by chance, so the chat is also rendered with a probe for each value.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from stepfuse.prepare._errors import RecordError
from stepfuse.prepare._json import leaves, mapped
from stepfuse.prepare._keys import ignore_hint
from stepfuse.prepare._messages import END_THINK, REASONING_KEYS, Message
from stepfuse.prepare._records import Chat
from stepfuse.prepare._search import Search
from stepfuse.prepare._template import ChatTemplate
from stepfuse.prepare._tokenizer import ESCAPE
from stepfuse.prepare._turns import RenderedChat, Turn

# Nine letters and digits, which some templates demand of a tool call's id.
_PROBE = re.compile(r"Zq[0-9a-f]{6}Z")
_MAX_REMEMBERED_SHAPES = 1024
_to_json = json.JSONEncoder(ensure_ascii=False).encode
# A template that writes tools in a syntax of its own has its own words for these.
_SCHEMA_KEYWORDS = ("type", "required", "$schema")


class _Scalar(NamedTuple):
    value: Any
    key: str
    name: str


def _with_values(message: Message, is_reply: bool, change: Callable[[str, Any], Any]) -> Message:
    """Maps each value that must be rendered. As in inference, earlier reasoning need not be."""
    fields = dict(message.fields)
    is_history = message.role == "assistant" and not is_reply
    for key, value in fields.items():
        if key == "tool_calls":
            functions = [
                {part: change(key, item) if item != {} else item for part, item in parts}
                for parts in (call["function"].items() for call in value)
            ]
            fields[key] = [c | {"function": f} for c, f in zip(value, functions, strict=True)]
        elif key == "content":
            parts = message.content_parts()
            for index in range(len(parts) - 1 if is_history else 0, len(parts), 2):
                if parts[index].strip():
                    parts[index] = change(key, parts[index])
            fields[key] = "".join(parts)
        elif not (is_history and key in REASONING_KEYS):
            fields[key] = change(key, value)
    return replace(message, fields=fields)


def _scalars(message: Message, is_reply: bool) -> list[_Scalar]:
    if message.is_plain and message.content.strip():
        return [_Scalar(message.content, "content", message.name_of("content"))]
    scalars: list[_Scalar] = []

    def note(key: str, value: Any) -> Any:
        name = message.name_of(key)
        scalars.extend(_Scalar(leaf, key, name) for leaf in leaves(value))
        return value

    _with_values(message, is_reply, note)
    return scalars


def _tool_texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            if key == "properties" and isinstance(item, dict):
                yield from _tool_texts([list(pair) for pair in item.items()])
            elif key not in _SCHEMA_KEYWORDS:
                yield from _tool_texts(item)
    elif isinstance(value, list):
        for item in value:
            yield from _tool_texts(item)
    elif isinstance(value, str):
        yield value


def _remedy(key: str) -> str:
    if key in ("content", "tool_calls"):
        return "change the message, or take another template"
    if key == "tool_call_id":
        return "put the results in the order of their calls"
    return ignore_hint(key)


def _require(search: Search, scalars: Iterable[_Scalar]) -> None:
    """Raises unless the text has every scalar, as it is, trimmed, or quoted as JSON."""
    for value, key, name in scalars:
        plain, text = str(value).strip(), _to_json(value)
        if not search.finds(plain, text[1:-1].strip() if isinstance(value, str) else text):
            shown = plain.replace(ESCAPE, "")[:40]
            cause = f", as it takes its {END_THINK} for reasoning" if END_THINK in plain else ""
            raise RecordError(
                f"the chat template drops or alters {shown!r} in {name}{cause}; {_remedy(key)}"
            )


class Coverage:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._checked_shapes: set[int] = set()

    def checked_turns(self, rendered: RenderedChat) -> Iterator[Turn]:
        chat, text, previous = rendered.chat, "", 0
        history: list[list[_Scalar]] = []
        for index, (prompt, reply) in zip(rendered.replies, rendered.turns(), strict=True):
            self._probe(chat, rendered.excerpt(previous, index))
            history += [_scalars(each, False) for each in chat.messages[len(history) : index]]
            is_appended = bool(text) and prompt.startswith(text)
            search = Search(prompt[len(text) :] if is_appended else prompt)
            if not is_appended:
                tools = _tool_texts(chat.tools)
                _require(search, (_Scalar(each, "tools", '"tools"') for each in tools))
            for scalars in history[previous + 1 if is_appended else 0 :]:
                _require(search, scalars)
            _require(Search(reply), _scalars(chat.messages[index], True))
            yield prompt, reply
            text, previous = prompt + reply, index

    def _probe(self, chat: Chat, messages: list[Message]) -> None:
        """The result depends on the messages' shape alone, so each shape is rendered once."""
        if not all(each.is_plain and each.content.strip() for each in messages):
            self._render_probes(chat, messages)
            return
        # Here the roles alone are the shape, which saves making the probes.
        roles = hash((*(each.role for each in messages), bool(chat.tools), repr(chat.variables)))
        if roles not in self._checked_shapes:
            self._render_probes(chat, messages)
            self._remember(roles)

    def _render_probes(self, chat: Chat, messages: list[Message]) -> None:
        probes: dict[str, tuple[Message, str]] = {}

        def with_probes(message: Message, is_reply: bool) -> Message:
            def probe(key: str, value: Any) -> Any:
                text = f"Zq{len(probes):06x}Z"
                probes[text] = message, key
                if key == "tool_calls" and not isinstance(value, str):
                    return {text: text}
                return mapped(value, lambda _: text, str)

            return _with_values(message, is_reply, probe)

        probed = [with_probes(message, message is messages[-1]) for message in messages]
        calls = [len(message.fields.get("tool_calls", ())) for message in messages]
        fields = [(each.role, each.content, *each.fields) for each in probed]
        shape = hash(repr((fields, calls, len(probes), bool(chat.tools), chat.variables)))
        if shape in self._checked_shapes:
            return
        text = self._template.render(chat, probed)
        if chat.tools and text == self._template.render(replace(chat, tools=None), probed):
            raise RecordError(f'the chat template ignores "tools"; {_remedy("tools")}')
        shown = set(_PROBE.findall(text))
        for probe, (message, key) in probes.items():
            if probe not in shown:
                name = message.name_of(key)
                if key == "content" and message.role not in ("user", "assistant"):
                    name = f'the role "{message.role}" in {message.name}'
                raise RecordError(f"the chat template ignores {name}; {_remedy(key)}")
        self._remember(shape)

    def _remember(self, shape: int) -> None:
        if len(self._checked_shapes) < _MAX_REMEMBERED_SHAPES:
            self._checked_shapes.add(shape)
