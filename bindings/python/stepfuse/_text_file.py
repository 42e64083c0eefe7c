"""Reads text files as people save them, a piece at a time."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

from stepfuse._command_line import InputError

CHUNK_CHARACTERS = 1 << 16

_GZIP_MAGIC = b"\x1f\x8b"
# NUL, or what the decoder puts in the place of a byte that it cannot read.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def read_chunks(path: Path, on_bytes: Callable[[int], object] = lambda _: None) -> Iterator[str]:
    """The text, unzipped, with no byte-order mark and with \\n for every kind of line end.

    `on_bytes` is told how many more of the file's bytes have been read.
    """
    line, position = 1, 0
    with ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        try:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MAGIC else file
            is_wide = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            encoding = "utf-16" if is_wide else "utf-8-sig"
            text = stack.enter_context(io.TextIOWrapper(stream, encoding, "surrogateescape"))
            while chunk := text.read(CHUNK_CHARACTERS):
                if fault := _NOT_TEXT.search(chunk):
                    line += chunk.count("\n", 0, fault.start())
                    raise InputError(
                        f"{path}:{line}: the byte {ord(fault[0]) & 0xFF:#04x} is not UTF-8 text; "
                        "save the file as UTF-8"
                    )
                line += chunk.count("\n")
                if file.seekable():
                    on_bytes(file.tell() - position)
                    position = file.tell()
                yield chunk
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path}: damaged gzip data after line {line}: {error}") from error
        except UnicodeError as error:
            raise InputError(f"{path}: damaged UTF-16 text after line {line}: {error}") from error


def chunked(text: str) -> Iterator[str]:
    """As `read_chunks` would give it."""
    for start in range(0, len(text), CHUNK_CHARACTERS):
        yield text[start : start + CHUNK_CHARACTERS]
