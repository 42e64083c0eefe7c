"""Keeps documents on disk until their number is known, then splits off the validation set."""

import random
import struct
from collections.abc import Iterable, Iterator
from typing import IO

from stepfuse.prepare._token_file import Document

DEFAULT_FRACTION = 0.05
# Validation runs many times, and more than this would only slow it down.
DEFAULT_MAX_RECORDS = 1000
DEFAULT_MAX_TAIL_TOKENS = 1 << 19

_MIN_TAIL_TOKENS = 64
_PART_TOKENS = 1 << 16
# A document's length, the length of its held-out tail, and whether it starts a record.
_ENTRY = struct.Struct("<QQ?")


class Splitter:
    """Holds out a seeded choice of whole records, and the end of each long text file."""

    def __init__(self, tokens: IO[bytes], index: IO[bytes], fraction: float | None, seed: int):
        self._tokens, self._index, self._fraction, self._seed = tokens, index, fraction, seed
        self._whole_records = 0

    @property
    def is_empty(self) -> bool:
        return self._index.tell() == 0

    def add_record(self, documents: Iterable[Document], is_file: bool) -> None:
        is_first = True
        for document in documents:
            length = sum(self._tokens.write(part) for part in document) // 4
            if length:
                tail = self._tail(length) if is_file else 0
                self._index.write(_ENTRY.pack(length, tail, is_first))
                self._whole_records += is_first and not tail
                is_first = False

    def documents(self, validation: bool) -> Iterator[Document]:
        # Selection sampling: an exact count, with no list of the chosen.
        generator = random.Random(self._seed)
        records_left, wanted = self._whole_records, self._held_out_records()
        start, is_held_out = 0, False
        self._index.seek(0)
        while entry := self._index.read(_ENTRY.size):
            length, tail, starts_record = _ENTRY.unpack(entry)
            end = start + length
            if tail:
                yield self._read(end - tail, end) if validation else self._read(start, end - tail)
            else:
                if starts_record:
                    is_held_out = generator.random() * records_left < wanted
                    records_left -= 1
                    wanted -= is_held_out
                if is_held_out == validation:
                    yield self._read(start, end)
            start = end

    def _held_out_records(self) -> int:
        records = self._whole_records
        if self._fraction is None:
            return min(int(records * DEFAULT_FRACTION), DEFAULT_MAX_RECORDS)
        if self._fraction == 0 or records == 0:
            return 0
        return min(max(round(records * self._fraction), 1), records - 1)

    def _tail(self, length: int) -> int:
        if self._fraction is None:
            tail = min(int(length * DEFAULT_FRACTION), DEFAULT_MAX_TAIL_TOKENS)
        else:
            tail = min(int(length * self._fraction), length - 2)
        return tail if tail >= _MIN_TAIL_TOKENS else 0

    def _read(self, start: int, end: int) -> Document:
        self._tokens.seek(4 * start)
        for position in range(start, end, _PART_TOKENS):
            yield self._tokens.read(4 * min(_PART_TOKENS, end - position))
