"""Writes the format of docs/token-files.md."""

import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import numpy as np
import numpy.typing as npt

Tokens = npt.NDArray[np.uint32]
Document = Iterable[bytes]  # Tokens in parts, since one may be larger than memory.

MAGIC = b"SFTOKENS"
TRAINED = 1 << 31
ID_MASK = TRAINED - 1

_VERSION = 1
_HEADER = struct.Struct("<8sIIQQQIII12x")
_TOKEN = struct.Struct("<I")
_START = struct.Struct("<Q")
_BLOCK_BYTES = 1 << 16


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
            for block in _blocks(documents, written, starts, total):
                file.write(block)
                checksum = zlib.crc32(block, checksum)
                tokens = np.frombuffer(block, "<u4")
                total.trained += int(np.count_nonzero(tokens >= TRAINED))
                largest_id = int((tokens & ID_MASK).max(initial=largest_id))
            written += total.tokens
        starts.write(_START.pack(written))
        starts.seek(0)
        while data := starts.read(_BLOCK_BYTES):
            file.write(data)
            checksum = zlib.crc32(data, checksum)
        file.seek(0)
        counts = (total.documents for total in totals)
        fields = (MAGIC, _VERSION, largest_id, *counts, written, *tokenizer, checksum)
        file.write(_HEADER.pack(*fields))
    return totals


def _blocks(
    documents: Iterable[Document], offset: int, starts: IO[bytes], total: Totals
) -> Iterator[bytearray]:
    """Joins short documents, for NumPy to take many at once. Counts them and notes their starts."""
    block = bytearray()
    for document in documents:
        starts.write(_START.pack(offset + total.tokens))
        total.documents += 1
        for part in _with_first_untrained(document):
            block += part
            total.tokens += len(part) // _TOKEN.size
            if len(block) >= _BLOCK_BYTES:
                yield block
                block = bytearray()
    yield block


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


def document_lengths(path: Path) -> npt.NDArray[np.int64]:
    with path.open("rb") as file:
        _, _, _, _, _, tokens, *_ = _HEADER.unpack(file.read(_HEADER.size))
    return np.diff(np.fromfile(path, "<i8", offset=_HEADER.size + 4 * tokens))


def _with_first_untrained(document: Document) -> Iterator[bytes]:
    """Nothing predicts a document's first token."""
    parts = iter(document)
    first = next(parts)
    yield _TOKEN.pack(_TOKEN.unpack_from(first)[0] & ID_MASK) + first[_TOKEN.size :]
    yield from parts
