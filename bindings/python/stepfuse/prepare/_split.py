"""Keeps documents on disk until their number is known, then splits off the validation set."""

import hashlib
import random
import struct
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import IO, NamedTuple

from stepfuse.prepare._token_file import Document

DEFAULT_FRACTION = 0.05
# Validation runs many times, and more than this would only slow it down.
DEFAULT_MAX_RECORDS = 1000
DEFAULT_MAX_TAIL_TOKENS = 1 << 19

_MIN_TAIL_TOKENS = 64
_PART_TOKENS = 1 << 16
_DIGEST_BYTES = 16
# A document's length, the length of its held-out tail, the digest of its record so far, and
# whether it starts a record.
_ENTRY = struct.Struct(f"<QQ{_DIGEST_BYTES}s?")


class _Record(NamedTuple):
    digest: bytes  # Of its tokens.
    spans: list[tuple[int, int]]  # Each document's start and end.
    tail: int


class Splitter:
    """Holds out a seeded choice of whole records, and the end of each long text file.

    No copy of a held-out record is trained.
    """

    def __init__(self, tokens: IO[bytes], index: IO[bytes], fraction: float | None, seed: int):
        self._tokens, self._index, self._fraction, self._seed = tokens, index, fraction, seed
        self._whole_records = 0
        self._held_out: dict[bytes, int] = {}  # Each one's number, by its digest.
        self._untrained: Collection[bytes] = ()

    @property
    def is_empty(self) -> bool:
        return self._index.tell() == 0

    def add_record(self, documents: Iterable[Document], is_file: bool) -> None:
        digest, is_first = hashlib.blake2b(digest_size=_DIGEST_BYTES), True
        for document in documents:
            length = 0
            for part in document:
                digest.update(part)
                length += self._tokens.write(part) // 4
            if length:
                tail = self._tail(length) if is_file else 0
                self._index.write(_ENTRY.pack(length, tail, digest.digest(), is_first))
                self._whole_records += is_first and not tail
                is_first = False

    def digests(self) -> set[bytes]:
        return {record.digest for record in self._records()}

    def split(self, held_out_elsewhere: set[bytes]) -> int:
        """Call it after the last record. Returns how many are dropped as copies."""
        self._held_out = self._choose()
        self._untrained = held_out_elsewhere.union(self._held_out)
        untrained = sum(record.digest in self._untrained for record in self._records())
        return untrained - len(self._held_out)

    def documents(self, validation: bool) -> Iterator[Document]:
        for number, (digest, spans, tail) in enumerate(self._records()):
            if tail:
                [(start, end)] = spans
                yield self._read(end - tail, end) if validation else self._read(start, end - tail)
                continue
            is_held_out = self._held_out.get(digest) == number
            if is_held_out if validation else digest not in self._untrained:
                yield from (self._read(*span) for span in spans)

    def _records(self) -> Iterator[_Record]:
        self._index.seek(0)
        record, start = _Record(b"", [], 0), 0
        while entry := self._index.read(_ENTRY.size):
            length, tail, digest, starts_record = _ENTRY.unpack(entry)
            if starts_record and start:
                yield record
            record = _Record(digest, [] if starts_record else record.spans, tail)
            record.spans.append((start, start + length))
            start += length
        yield record

    def _choose(self) -> dict[bytes, int]:
        """Copies count towards the share, or else a file of many would lose most of its records."""
        room = self._share()
        wanted = min(room, DEFAULT_MAX_RECORDS) if self._fraction is None else room
        if not wanted:
            return {}
        generator = random.Random(self._seed)
        drawn = self._draw(wanted, generator)
        copies = Counter(record.digest for record in self._records() if record.digest in drawn)
        chosen = {}
        for digest in generator.sample(list(drawn), len(drawn)):
            if copies[digest] <= room:
                chosen[digest] = drawn[digest]
                room -= copies[digest]
        rarest = min(copies, key=copies.__getitem__)
        if not chosen and self._fraction and copies[rarest] < self._whole_records:
            chosen[rarest] = drawn[rarest]
        return chosen

    def _draw(self, wanted: int, generator: random.Random) -> dict[bytes, int]:
        """Selection sampling: an exact count, with no list of all records."""
        drawn, records_left = {}, self._whole_records
        for number, record in enumerate(self._records()):
            if not record.tail:
                if generator.random() * records_left < wanted:
                    drawn[record.digest] = number
                    wanted -= 1
                records_left -= 1
        return drawn

    def _share(self) -> int:
        records = self._whole_records
        if self._fraction is None:
            return int(records * DEFAULT_FRACTION)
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
