"""Looks for many values in one text, without reading all of it for each."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

_WORD = re.compile(r"\w+")
# How much a template may put between two values that follow each other.
_NEAR = 256
# Up to here, reading the whole text is quicker than making an index of it.
_SCANS_BEFORE_INDEX = 64


class Search:
    def __init__(self, text: str) -> None:
        self._text, self._position = text, 0
        self._found_far: set[tuple[str, ...]] = set()

    def finds(self, *spellings: str) -> bool:
        """Whether the text has one of them. Most values are just after the one before."""
        for each in spellings:
            if self._find(each, self._position, self._position + len(each) + _NEAR):
                return True
        if spellings not in self._found_far:
            if not self._find_far(spellings):
                return False
            self._found_far.add(spellings)
        return True

    def _find_far(self, spellings: tuple[str, ...]) -> bool:
        if len(self._found_far) >= _SCANS_BEFORE_INDEX:
            for each in spellings:
                if any(self._find(each, start, start + len(each)) for start in self._starts(each)):
                    return True
        # The index lacks a value that is only part of a word.
        return any(self._find(each, 0, len(self._text)) for each in spellings)

    def _find(self, value: str, start: int, end: int) -> bool:
        position = self._text.find(value, start, end)
        if position >= 0:
            self._position = position + len(value)
        return position >= 0

    def _starts(self, value: str) -> Iterator[int]:
        """Where the value may start, going by its rarest word."""
        words = ((self._index.get(word[0], []), word.start()) for word in _WORD.finditer(value))
        positions, offset = min(words, key=lambda word: len(word[0]), default=([], 0))
        return (position - offset for position in positions if position >= offset)

    @cached_property
    def _index(self) -> dict[str, list[int]]:
        index = defaultdict(list)
        for word in _WORD.finditer(self._text):
            index[word[0]].append(word.start())
        return index
