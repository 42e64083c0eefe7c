"""Turns records into documents: tokens, each marked as trained or not."""

from argparse import Namespace
from collections.abc import Iterable, Iterator

import numpy as np

from stepfuse._text_file import chunked
from stepfuse.prepare._coverage import Coverage
from stepfuse.prepare._errors import RecordError, quoted
from stepfuse.prepare._escaping import Escaper
from stepfuse.prepare._keys import ignore_hint
from stepfuse.prepare._records import Chat, Record, Text
from stepfuse.prepare._report import Event, Report
from stepfuse.prepare._template import ChatTemplate
from stepfuse.prepare._token_file import ID_MASK, TRAINED, Document, Tokens
from stepfuse.prepare._tokenizer import SpecialTokenError, Tokenizer, TurnEncoder
from stepfuse.prepare._turns import RenderedChat

EncodedTurn = tuple[Tokens, Tokens]  # A prompt and its reply.


def _with_loss_bit(ids: list[int] | Tokens, trained: bool) -> Tokens:
    tokens: Tokens = np.array(ids, "<u4") | np.uint32(TRAINED if trained else 0)
    return tokens


class DocumentMaker:
    def __init__(self, tokenizer: Tokenizer, report: Report, options: Namespace) -> None:
        self._tokenizer, self._report, self._options = tokenizer, report, options
        self._template = ChatTemplate(tokenizer, dict(options.template_variable))
        self._coverage = Coverage(self._template)
        self._max_length: int = options.max_length
        self._raw_completions = options.raw_completions or not self._template.exists
        self._bos, self._eos = tokenizer.pretrained.bos_token, tokenizer.pretrained.eos_token

    def documents(self, record: Record) -> Iterator[Document]:
        """The documents are lazy: read each to its end before taking the next."""
        documents = self._documents(record)
        is_file = isinstance(record, Text) and record.is_file
        if is_file or not self._tokenizer.may_force_special_tokens:
            return documents
        try:  # All at once, so that no part of a dropped record is written.
            return iter([list(document) for document in documents])
        except SpecialTokenError:
            self._report.count(Event.FORCED_TOKEN)
            return iter([])

    def _documents(self, record: Record) -> Iterator[Document]:
        escaper = Escaper(self._tokenizer, self._options.special_tokens)
        if record is None:
            self._report.count(Event.MARKED)
        elif isinstance(record, Text):
            self._report.count(Event.TEXT)
            name = "the file" if record.is_file else '"text"'
            yield self._text(escaper.stream(record.chunks, name, self._bos, self._eos))
        elif record.raw_separator is not None and self._raw_completions:
            self._report.count(Event.RAW_COMPLETION)
            yield from self._merge_turns(self._raw_turns(record, escaper))
        else:
            self._report.count(Event.CHAT)
            yield from self._merge_turns(self._chat_turns(record, escaper))
        if escaper.has_escaped:
            self._report.count(Event.SPECIAL_TOKEN)

    def _text(self, chunks: Iterable[str]) -> Iterator[Tokens]:
        length = 0
        for ids in self._text_ids(chunks):
            tokens = _with_loss_bit(ids, trained=True)
            if length <= self._max_length < length + len(tokens):
                if self._options.truncate_text:
                    self._report.count(Event.TRUNCATED)
                    yield tokens[: self._max_length - length]
                    return
                self._report.count(Event.LONG_TEXT)
            length += len(tokens)
            yield tokens
        if length == 0:
            self._report.count(Event.NOTHING_TO_TRAIN)

    def _text_ids(self, chunks: Iterable[str]) -> Iterator[list[int]]:
        parts = self._tokenizer.encode_stream(chunks)
        last = next(parts, [])
        if not last or not (self._tokenizer.missing_end(last) or len(last) > 1):
            return  # Empty, or an end token alone.
        yield self._tokenizer.with_start(last)
        for last in parts:
            yield last
        yield self._tokenizer.missing_end(last)

    def _raw_turns(self, chat: Chat, escaper: Escaper) -> Iterator[EncodedTurn]:
        *system, question, answer = chat.messages
        others = {"system": system, "tools": chat.tools, "chat_template_kwargs": chat.variables}
        for key, value in (others | answer.fields).items():
            if value and key != "content":
                raise RecordError(f"{quoted(key)} needs a chat template; {ignore_hint(key)}")
        if not answer.content and not answer.train:
            return
        prompt = escaper.stream(chunked(question.content), question.name, self._bos, None)
        reply = escaper.stream(chunked(answer.content), answer.name, None, self._eos)
        encoder = TurnEncoder(self._tokenizer, self._max_length)
        prompt_ids, reply_ids = encoder.encode(
            "".join([*prompt, chat.raw_separator or ""]), "".join(reply)
        )
        # If the reply is too long to be encoded in full, truncation removes this end token.
        end = np.array(self._tokenizer.missing_end(reply_ids[-1:].tolist()), "<u4")
        start = np.array(self._tokenizer.with_start(prompt_ids.tolist()), "<u4")
        yield start, np.concatenate([reply_ids, end])

    def _chat_turns(self, chat: Chat, escaper: Escaper) -> Iterator[EncodedTurn]:
        self._template.check_supports(chat)
        if replies := self._replies(chat):
            chat = self._template.with_open_reasoning(chat)
            rendered = RenderedChat(self._template, escaper.chat(chat), replies)
            encoder = TurnEncoder(self._tokenizer, self._max_length)
            for prompt, reply in self._coverage.checked_turns(rendered):
                yield encoder.encode(prompt, reply)

    def _replies(self, chat: Chat) -> list[int]:
        """The indices of the messages to train on."""
        replies, events = [], set()
        for index, message in enumerate(chat.messages):
            if index < chat.prompt_length or message.role != "assistant" or message.train is False:
                continue
            if index == 0:
                events.add(Event.GREETING)
            elif len(message.fields) == 1 and not message.content.strip() and not message.train:
                events.add(Event.EMPTY_REPLY)  # It would teach the model to say nothing.
            else:
                replies.append(index)
        if replies and replies[-1] < len(chat.messages) - 1:
            events.add(Event.UNANSWERED)
        for event in events:
            self._report.count(event)
        return replies

    def _merge_turns(self, turns: Iterable[EncodedTurn]) -> Iterator[Document]:
        """Turns share a document for as long as each prompt continues the turn before it.

        Where a template rewrites the history, as Qwen3's does, a new document starts. Either way,
        every reply is trained after exactly the tokens that inference would put before it.
        """
        document = _with_loss_bit([], False)
        finished, is_truncated = 0, False
        for prompt, reply in turns:
            room = self._max_length - len(prompt)
            is_truncated |= len(reply) > room
            if room <= 0:
                break
            tokens = np.concatenate([prompt, _with_loss_bit(reply[:room], True)])
            if np.array_equal(prompt[: len(document)], document & ID_MASK):
                tokens[: len(document)] = document
            elif len(document) > 1:
                finished += 1
                yield [document]
            document = tokens
        if len(document) > 1:
            finished += 1
            yield [document]
        if not finished:
            self._report.count(Event.NO_ROOM if is_truncated else Event.NOTHING_TO_TRAIN)
        elif is_truncated:
            self._report.count(Event.TRUNCATED)
        if finished > 1:
            self._report.count(Event.DIVIDED)
