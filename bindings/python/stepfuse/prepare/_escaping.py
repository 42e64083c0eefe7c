"""Escapes special tokens' text in the data, and refuses what the tokenizer would lose."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from decimal import Decimal
from itertools import chain, pairwise
from typing import Any

from stepfuse.prepare._errors import RecordError
from stepfuse.prepare._json import mapped
from stepfuse.prepare._messages import Message
from stepfuse.prepare._records import Chat
from stepfuse.prepare._tokenizer import ESCAPE, Tokenizer


class Escaper:
    """For one record. `mode` is that of --special-tokens."""

    def __init__(self, tokenizer: Tokenizer, mode: str | None) -> None:
        self._tokenizer, self._mode = tokenizer, mode
        self.has_escaped = False

    def chat(self, chat: Chat) -> Chat:
        messages = [self._message(message) for message in chat.messages]
        if not (self.has_escaped or chat.tools or chat.variables):
            return chat
        return replace(
            chat,
            messages=messages,
            tools=self._value(chat.tools, '"tools"'),
            variables=self._value(chat.variables, '"chat_template_kwargs"'),
        )

    def stream(
        self, chunks: Iterable[str], name: str, opening: str | None, closing: str | None
    ) -> Iterator[str]:
        """Escapes text that no template wraps, where a special token may be deliberate.

        `opening` at the start and `closing` at the end stay tokens: they would be added anyway.
        """
        pending, line, is_start = "", 1, True
        for chunk, following in pairwise(chain(chunks, [None])):
            pending += chunk or ""
            # The next chunk may complete a token.
            held = 0 if following is None else self._tokenizer.longest_special_token
            end = max(len(pending) - held, 0)
            self._check_characters(pending[:end], name, line)
            starts = []
            for match in self._tokenizer.special_tokens.finditer(pending):
                opens = is_start and match.start() == 0 and match[0] == opening
                closes = match.end() == len(pending) and match[0] == closing
                if match.start() >= end or opens or closes or self._mode == "tokens":
                    continue
                if self._mode is None:
                    line += pending.count("\n", 0, match.start())
                    raise RecordError(
                        f"{name} holds {match[0]} on its line {line}, which may be meant as that "
                        "token or as text; give --special-tokens tokens or --special-tokens text"
                    )
                starts.append(match.start())
            if end:
                yield self._escaped(pending[:end], starts)
                line += pending.count("\n", 0, end)
                pending, is_start = pending[end:], False

    def _message(self, message: Message) -> Message:
        if message.is_plain and self._is_safe(message.content):
            return message
        fields = {}
        for key, value in message.fields.items():
            name = message.name_of(key)
            if key == "content":
                parts = message.content_parts()
                parts[::2] = [self._string(part, name) for part in parts[::2]]
                fields[key] = "".join(parts)
            else:
                fields[key] = self._value(value, name)
        metadata = mapped(message.metadata, self._without_special_tokens, str)
        return replace(message, fields=fields, metadata=metadata)

    def _is_safe(self, text: str) -> bool:
        tokenizer = self._tokenizer
        return (
            not tokenizer.special_tokens.search(text) and tokenizer.first_unwritable(text) is None
        )

    def _value(self, value: Any, name: str) -> Any:
        def change(scalar: Any) -> Any:
            if isinstance(scalar, Decimal):
                raise RecordError(
                    f"{name} has the number {str(scalar)[:40]}, which the chat template would "
                    "round; give it as a string"
                )
            if not isinstance(scalar, str | int | float | None):
                raise RecordError(
                    f"{name} has the {type(scalar).__name__} value {str(scalar)[:40]}, which JSON "
                    "cannot hold; store it as a string"
                )
            return self._string(scalar, name) if isinstance(scalar, str) else scalar

        return mapped(value, change, change)

    def _string(self, text: str, name: str) -> str:
        self._check_characters(text, name, 1)
        escaped: str = self._without_special_tokens(text)
        if escaped != text and (match := self._tokenizer.special_tokens.search(escaped)):
            raise RecordError(f"{name} holds {match[0]}, which can only be that special token")
        return escaped

    def _without_special_tokens(self, scalar: Any) -> Any:
        if self._mode == "tokens" or not isinstance(scalar, str):
            return scalar
        matches = self._tokenizer.special_tokens.finditer(scalar)
        return self._escaped(scalar, [match.start() for match in matches])

    def _escaped(self, text: str, starts: list[int]) -> str:
        self.has_escaped |= bool(starts)
        cuts = [0, *(start + 1 for start in starts), len(text)]
        return ESCAPE.join(text[start:end] for start, end in pairwise(cuts))

    def _check_characters(self, text: str, name: str, line: int) -> None:
        if (position := self._tokenizer.first_unwritable(text)) is None:
            return
        code, line = ord(text[position]), line + text.count("\n", 0, position)
        if 0xD800 <= code <= 0xDFFF:
            raise RecordError(f"{name}: \\u{code:x} is half of a surrogate pair, not a character")
        raise RecordError(
            f"{name} holds U+{code:04X} {text[position]!r} on its line {line}, which the "
            "tokenizer cannot write; remove or replace it"
        )
