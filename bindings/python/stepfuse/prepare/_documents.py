"""Turns records into documents: tokens, each marked as trained or not."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice, starmap

import numpy as np

from stepfuse._text_file import chunked
from stepfuse.prepare._coverage import Coverage
from stepfuse.prepare._errors import RecordError, quoted
from stepfuse.prepare._escaping import Escaper
from stepfuse.prepare._keys import ignore_hint
from stepfuse.prepare._options import Options
from stepfuse.prepare._records import Chat, Record, Text
from stepfuse.prepare._report import Event
from stepfuse.prepare._template import ChatTemplate
from stepfuse.prepare._token_file import TRAINED, Document, Tokens
from stepfuse.prepare._tokenizer import SpecialTokenError, Tokenizer, TurnEncoder, starts_with
from stepfuse.prepare._turns import RenderedChat, Turn

EncodedTurn = tuple[Tokens, Tokens]  # A prompt and its reply.

_TRAINED = np.uint32(TRAINED)
_EARLY_TURNS = 4


def _with_loss_bit(ids: list[int] | Tokens) -> Tokens:
    tokens: Tokens = np.asarray(ids, "<u4") | _TRAINED
    return tokens


def _started(turns: Iterator[Turn]) -> Iterator[Turn]:
    """Renders the first turns now. An error waits for its turn, which truncation may leave out."""
    first: list[Turn] = []
    try:
        first.extend(islice(turns, _EARLY_TURNS))
    except RecordError as error:
        turns = _raising(error)
    return chain(first, turns)


def _raising(error: RecordError) -> Iterator[Turn]:
    yield from ()
    raise error


class DocumentMaker:
    def __init__(self, tokenizer: Tokenizer, options: Options) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._template = ChatTemplate(tokenizer, dict(options.template_variable))
        self._coverage = Coverage(self._template)
        self._max_length = options.max_length
        self._raw_completions = options.raw_completions or not self._template.exists
        self._bos, self._eos = tokenizer.pretrained.bos_token, tokenizer.pretrained.eos_token

    def documents(self, record: Record, events: list[Event]) -> Iterator[Document]:
        """Renders a chat's first turns. The rest is lazy: read each document before the next.

        What becomes of the record is added to `events` meanwhile.
        """
        escaper = Escaper(self._tokenizer, self._options.special_tokens)
        documents: Iterable[Document] = []
        if record is None:
            events.append(Event.MARKED)
        elif isinstance(record, Text):
            events.append(Event.TEXT)
            name = "the file" if record.is_file else '"text"'
            chunks = escaper.stream(record.chunks, name, self._bos, self._eos)
            documents = [self._text(chunks, events)]
        elif record.raw_separator is not None and self._raw_completions:
            events.append(Event.RAW_COMPLETION)
            documents = self._merge_turns(self._raw_turns(record, escaper), events)
        else:
            events.append(Event.CHAT)
            documents = self._merge_turns(self._chat_turns(record, escaper, events), events)
        is_file = isinstance(record, Text) and record.is_file
        return self._checked(documents, escaper, is_file, events)

    def _checked(
        self, documents: Iterable[Document], escaper: Escaper, is_file: bool, events: list[Event]
    ) -> Iterator[Document]:
        if self._tokenizer.may_force_special_tokens and not is_file:
            try:  # All at once, so that no part of a dropped record is written.
                documents = [list(document) for document in documents]
            except SpecialTokenError:
                events.append(Event.FORCED_TOKEN)
                return
        yield from documents
        if escaper.has_escaped:
            events.append(Event.SPECIAL_TOKEN)

    def _text(self, chunks: Iterable[str], events: list[Event]) -> Document:
        length = 0
        for ids in self._text_ids(chunks):
            tokens = _with_loss_bit(ids)
            if length <= self._max_length < length + len(tokens):
                if self._options.truncate_text:
                    events.append(Event.TRUNCATED)
                    yield tokens[: self._max_length - length].tobytes()
                    return
                events.append(Event.LONG_TEXT)
            length += len(tokens)
            yield tokens.tobytes()
        if length == 0:
            events.append(Event.NOTHING_TO_TRAIN)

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

    def _chat_turns(
        self, chat: Chat, escaper: Escaper, events: list[Event]
    ) -> Iterable[EncodedTurn]:
        self._template.check_supports(chat)
        if not (replies := self._replies(chat, events)):
            return []
        chat = self._template.with_open_reasoning(chat)
        rendered = RenderedChat(self._template, escaper.chat(chat), replies)
        turns = _started(self._coverage.checked_turns(rendered))
        return starmap(TurnEncoder(self._tokenizer, self._max_length).encode, turns)

    def _replies(self, chat: Chat, events: list[Event]) -> list[int]:
        """The indices of the messages to train on."""
        replies, noted = [], set()
        for index, message in enumerate(chat.messages):
            if index < chat.prompt_length or message.role != "assistant" or message.train is False:
                continue
            if index == 0:
                noted.add(Event.GREETING)
            elif len(message.fields) == 1 and not message.content.strip() and not message.train:
                noted.add(Event.EMPTY_REPLY)  # It would teach the model to say nothing.
            else:
                replies.append(index)
        if replies and replies[-1] < len(chat.messages) - 1:
            noted.add(Event.UNANSWERED)
        events.extend(noted)
        return replies

    def _merge_turns(self, turns: Iterable[EncodedTurn], events: list[Event]) -> Iterator[Document]:
        """Turns share a document for as long as each prompt continues the turn before it.

        Where a template rewrites the history, as Qwen3's does, a new document starts. Either way,
        every reply is trained after exactly the tokens that inference would put before it.
        """
        document = np.empty(0, "<u4")
        finished, is_truncated = 0, False
        for prompt, reply in turns:
            room = self._max_length - len(prompt)
            is_truncated |= len(reply) > room
            if room <= 0:
                break
            tokens = np.concatenate([prompt, _with_loss_bit(reply[:room])])
            if starts_with(prompt, document & ~_TRAINED):
                tokens[: len(document)] = document
            elif len(document) > 1:
                finished += 1
                yield [document.tobytes()]
            document = tokens
        if len(document) > 1:
            finished += 1
            yield [document.tobytes()]
        if not finished:
            events.append(Event.NO_ROOM if is_truncated else Event.NOTHING_TO_TRAIN)
        elif is_truncated:
            events.append(Event.TRUNCATED)
        if finished > 1:
            events.append(Event.DIVIDED)
