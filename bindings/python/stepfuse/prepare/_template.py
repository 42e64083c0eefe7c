"""Renders messages with a model's chat template, in the form that the template expects."""

import inspect
import json
from dataclasses import replace
from functools import cached_property
from typing import Any

from stepfuse.prepare._errors import RecordError, located
from stepfuse.prepare._messages import END_THINK, REASONING_KEYS, THINK, Message
from stepfuse.prepare._records import Chat
from stepfuse.prepare._tokenizer import Tokenizer
from stepfuse.prepare._variables import Variables

# Content that no template has of its own, and that none alters.
_PROBE = "StepfuseProbe"
_QUESTION = {"role": "user", "content": "Hello"}
# What transformers gives a template, beside the arguments of apply_chat_template.
_GIVEN_NAMES = ("messages", "raise_exception", "strftime_now")


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, variables: dict[str, Any]) -> None:
        self._tokenizer, self._variables = tokenizer, variables
        self._source = tokenizer.pretrained.chat_template
        if variables:
            with located("--template-variable"):
                self._known_variables.check(variables)

    @property
    def exists(self) -> bool:
        return bool(self._source)

    def check_supports(self, chat: Chat) -> None:
        if not self.exists:
            raise RecordError(
                "the model has no chat template; take its instruction-tuned version, "
                "or put a chat_template.jinja in its folder"
            )
        if chat.variables:
            try:
                self._known_variables.check(chat.variables)
            except RecordError as error:
                raise RecordError(f'"chat_template_kwargs": {error}') from error

    def with_open_reasoning(self, chat: Chat) -> Chat:
        """If the template's prompt ends with <think>, marks the replies that close it."""

        def closes(message: Message) -> bool:
            return message.role == "assistant" and END_THINK in message.content

        if not any(map(closes, chat.messages)):
            return chat
        prompt = self._render([_QUESTION], chat.tools, chat.variables, as_prompt=True)
        if not prompt.rstrip().endswith(THINK):
            return chat
        messages = [replace(each, starts_in_reasoning=closes(each)) for each in chat.messages]
        return replace(chat, messages=messages)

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
        """Whether a tool call's arguments must be a string of JSON, not an object."""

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

    @cached_property
    def _known_variables(self) -> Variables:
        sources = self._source.values() if isinstance(self._source, dict) else [self._source or ""]
        arguments = inspect.signature(self._tokenizer.pretrained.apply_chat_template).parameters
        return Variables(sources, {*_GIVEN_NAMES, *arguments} - {"documents"})

    def _given(self, message: Message) -> dict[str, Any]:
        given = {"role": message.role, **message.fields, **message.metadata}
        for key in message.fields.keys() & REASONING_KEYS:  # Templates differ in the key they read.
            given |= dict.fromkeys(REASONING_KEYS, message.fields[key])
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
