"""Finds the records of JSON Lines, or of a JSON array, without holding the whole file.

The standard library decodes each record. ijson would not do: it refuses the NaN that Python
writes, its C back end turns a lone surrogate into other text, and its Python back end can buffer
the whole file.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from stepfuse._command_line import InputError
from stepfuse.prepare._errors import RecordError, located
from stepfuse.prepare._json import decode_at
from stepfuse.prepare._row import MAX_RECORD_CHARACTERS, TOO_LONG, Row

# Concatenating files leaves their byte-order marks between records.
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
# The later lines of an indented record start with a space or a closing bracket.
_NEXT_RECORD = re.compile(r"\n[^\s\]}]")
# An error this close to the buffer's end may only mean that a number or an escape is incomplete.
_LONGEST_CUT_TOKEN = 16


class JsonStream:
    def __init__(self, path: Path, chunks: Iterator[str]) -> None:
        self._path, self._chunks = path, chunks
        self._text, self._position, self._line = "", 0, 1

    def __iter__(self) -> Iterator[Row]:
        while first := self._peek():
            if first == "[":
                yield from self._array()
                continue
            location = self._location()
            try:
                yield self._row(location)
            except RecordError as error:
                yield Row(location, error)
                self._skip_record()

    def _array(self) -> Iterator[Row]:
        """Nothing tells where a broken record ends here, so it cannot be skipped."""
        self._advance(self._position + 1)
        count = 0
        while (following := self._peek()) != "]":
            if not following:
                raise InputError(f"{self._location()}: the file ends before the array's closing ]")
            count += 1
            location = f"{self._location()}: record {count}"  # The array may be all on one line.
            with located(location):
                row = self._row(location)
            yield row
            if self._peek() == ",":
                self._advance(self._position + 1)
            elif self._peek() not in ("]", ""):
                raise InputError(f"{self._location()}: expected , or ] after record {count}")
        self._advance(self._position + 1)

    def _row(self, location: str) -> Row:
        while True:
            try:
                value, end = decode_at(self._text, self._position)
            except json.JSONDecodeError as error:
                is_near_end = error.pos >= len(self._text) - _LONGEST_CUT_TOKEN
                may_continue = is_near_end or error.msg.startswith("Unterminated string")
                if not (may_continue and self._read_more()):
                    raise RecordError(f"invalid JSON: {self._describe(error)}") from error
            else:
                row = Row(location, value, end - self._position)
                self._advance(end)
                return row

    def _skip_record(self) -> None:
        while not (found := _NEXT_RECORD.search(self._text, self._position)):
            self._advance(len(self._text) - 1)  # It may be the line end before the next record.
            if not self._read_more():
                self._advance(len(self._text))
                return
        self._advance(found.start())

    def _describe(self, error: json.JSONDecodeError) -> str:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        line = self._line + self._text.count("\n", self._position, error.pos)
        before = self._text[max(self._position, error.pos - 30) : error.pos]
        where = f"after {before!r}" if before else f"at {self._text[error.pos :][:30]!r}"
        return f"{cause} {where}" + (f", on line {line}" if line != self._line else "")

    def _location(self) -> str:
        return f"{self._path}:{self._line}"

    def _peek(self) -> str:
        """Skips white space, and gives the next character, or none at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Doubles the unread text, so that a long record is parsed only a few times."""
        unread = self._text[self._position :]
        if len(unread) >= MAX_RECORD_CHARACTERS:
            raise RecordError(TOO_LONG)
        pieces, size = [unread], len(unread)
        for chunk in self._chunks:
            pieces.append(chunk)
            size += len(chunk)
            if size >= min(2 * len(unread), MAX_RECORD_CHARACTERS):
                break
        if size == len(unread):
            return False
        self._text, self._position = "".join(pieces), 0
        return True
