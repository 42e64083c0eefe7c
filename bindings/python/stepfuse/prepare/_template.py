"""A model's chat template, and the form in which it takes a message."""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from stepfuse._command_line import InputError
from stepfuse.prepare._errors import RecordError, quoted
from stepfuse.prepare._messages import REASONING_KEYS, Message
from stepfuse.prepare._records import Chat
from stepfuse.prepare._tokenizer import Tokenizer

# Content that no template has of its own, and that none alters.
_PROBE = "StepfuseProbe"
_QUESTION = {"role": "user", "content": "Hello"}


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, variables: dict[str, Any]) -> None:
        self._tokenizer, self._variables = tokenizer, variables
        self._source = tokenizer.pretrained.chat_template
        self._words = frozenset(re.findall(r"\w+", str(self._source).replace("\\n", " ")))
        if name := self._first_unknown(variables):
            raise InputError(f"--template-variable: the chat template has no {name}")

    @property
    def exists(self) -> bool:
        return bool(self._source)

    def check_serves(self, chat: Chat) -> None:
        if not self.exists:
            raise RecordError(
                "the model has no chat template; take its instruction-tuned version, "
                "or put a chat_template.jinja in its folder"
            )
        if (name := self._first_unknown(chat.variables)) is not None:
            raise RecordError(
                f'the chat template has no {quoted(name)}; remove it from "chat_template_kwargs"'
            )

    def render(self, chat: Chat, messages: list[Message], as_prompt: bool = False) -> str:
        """The messages, with the chat's tools and variables."""
        given = [self._given(message) for message in messages]
        return self._render(given, chat.tools, chat.variables, as_prompt)

    @cached_property
    def after_end_of_turn(self) -> str:
        """What the template puts after the token that ends a reply, such as a line end."""
        probe = [_QUESTION, {"role": "assistant", "content": _PROBE}]
        _, found, closing = self._render(probe, None, {}).rpartition(_PROBE)
        end = self._tokenizer.special_tokens.search(closing)
        if not found or not end:
            raise RecordError(
                "the chat template does not end a reply with a special token, "
                "so the model could not learn to stop"
            )
        return closing[end.end() :]

    @cached_property
    def _takes_arguments_as_json(self) -> bool:
        """Given an object, such a template fails or prints it in Python's syntax."""

        def rendered(arguments: Any) -> str:
            function = {"name": "f", "arguments": arguments}
            call = {"type": "function", "id": "123456789", "function": function}
            reply = {"role": "assistant", "content": "", "tool_calls": [call]}
            try:
                return self._render([_QUESTION, reply], None, {})
            except RecordError:
                return ""

        arguments = {_PROBE: 1}
        text = json.dumps(arguments)
        return text not in rendered(arguments) and text in rendered(text)

    def _first_unknown(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if name not in self._words), None)

    def _given(self, message: Message) -> dict[str, Any]:
        given = {"role": message.role, **message.said, **message.bookkeeping}
        for key in message.said.keys() & REASONING_KEYS:  # Each template knows one of the names.
            given |= dict.fromkeys(REASONING_KEYS, message.said[key])
        if "tool_calls" in given and self._takes_arguments_as_json:
            given["tool_calls"] = [_with_json_arguments(call) for call in given["tool_calls"]]
        return given

    def _render(
        self,
        messages: list[dict[str, Any]],
        tools: list[Any] | None,
        variables: dict[str, Any],
        as_prompt: bool = False,
    ) -> str:
        try:
            text: str = self._tokenizer.pretrained.apply_chat_template(
                messages,
                tools,
                add_generation_prompt=as_prompt,
                tokenize=False,
                **self._variables | variables,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise RecordError(f"the chat template failed: {error}") from error
        return text


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
