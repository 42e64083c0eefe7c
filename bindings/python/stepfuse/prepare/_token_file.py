"""Writes the format of docs/token-files.md."""

import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

Tokens = npt.NDArray[np.uint32]
Document = Iterable[Tokens]  # In parts, since one may be larger than memory.

MAGIC = b"SFTOKENS"
TRAINED = 1 << 31
ID_MASK = TRAINED - 1

_VERSION = 1
_HEADER = struct.Struct("<8sIIQQQIII12x")
_START = struct.Struct("<Q")
_COPY_BYTES = 1 << 16


class TokenizerIdentity(NamedTuple):
    """Checksums that let the trainer refuse a file from another tokenizer."""

    file_checksum: int
    vocabulary_checksum: int


@dataclass
class Totals:
    documents: int = 0
    tokens: int = 0
    trained: int = 0


def write_token_file(
    path: Path,
    training: Iterable[Document],
    validation: Iterable[Document],
    tokenizer: TokenizerIdentity,
) -> tuple[Totals, Totals]:
    totals = Totals(), Totals()
    written = largest_id = checksum = 0
    with path.open("wb") as file, TemporaryFile(dir=path.parent) as starts:
        file.seek(_HEADER.size)
        for documents, total in zip((training, validation), totals, strict=True):
            for document in documents:
                starts.write(_START.pack(written))
                total.documents += 1
                for tokens in _with_first_untrained(document):
                    file.write(data := tokens.tobytes())
                    checksum = zlib.crc32(data, checksum)
                    written += len(tokens)
                    total.tokens += len(tokens)
                    total.trained += int(np.count_nonzero(tokens >= TRAINED))
                    largest_id = max(largest_id, int((tokens & ID_MASK).max()))
        starts.write(_START.pack(written))
        starts.seek(0)
        while data := starts.read(_COPY_BYTES):
            file.write(data)
            checksum = zlib.crc32(data, checksum)
        file.seek(0)
        counts = (total.documents for total in totals)
        fields = (MAGIC, _VERSION, largest_id, *counts, written, *tokenizer, checksum)
        file.write(_HEADER.pack(*fields))
    return totals


def is_token_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def first_documents(path: Path, count: int, max_tokens: int) -> Iterator[tuple[Tokens, int]]:
    """The start of each of the file's first documents, and the document's whole length."""
    with path.open("rb") as file:
        _, _, _, training, validation, tokens, *_ = _HEADER.unpack(file.read(_HEADER.size))
        for index in range(min(count, training + validation)):
            file.seek(_HEADER.size + 4 * tokens + _START.size * index)
            (start,), (end,) = _START.iter_unpack(file.read(2 * _START.size))
            file.seek(_HEADER.size + 4 * start)
            yield np.frombuffer(file.read(4 * min(end - start, max_tokens)), "<u4"), end - start


def _with_first_untrained(document: Document) -> Iterator[Tokens]:
    """Nothing predicts a document's first token."""
    parts = iter(document)
    first = next(parts).copy()
    first[0] &= ID_MASK
    yield first
    yield from parts
