"""Reads a text file in chunks, gzipped or not, whatever its byte-order mark and line ends."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

from stepfuse._command_line import InputError

CHUNK_SIZE = 1 << 16

# xopen would also guess other formats: it takes text that starts with "BZh" for bzip2, and stops
# without an error at an xz stream that is padded or damaged.
_GZIP_MAGIC = b"\x1f\x8b"
# NUL, or a byte that the decoder could not read and has escaped.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def check_is_text(text: str, path: Path, first_line: int = 1) -> None:
    """Takes text that was decoded with "surrogateescape"."""
    if fault := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, fault.start())
        hint = ', which Excel calls "CSV UTF-8"' if ".csv" in path.name.lower() else ""
        raise InputError(
            f"{path}:{line}: the byte {ord(fault[0]) & 0xFF:#04x} is not UTF-8 text; "
            f"save the file as UTF-8{hint}"
        )


def read_chunks(
    path: Path, on_bytes: Callable[[int], object] = lambda _: None, keep_line_ends: bool = False
) -> Iterator[str]:
    """No chunk is empty or divides a line end, and each line ends in \\n unless the ends are kept.

    `on_bytes` is told of the progress.
    """
    from webencodings import iter_decode  # An optional package, so it is imported on use.

    line, position = 1, 0
    line_ends = io.IncrementalNewlineDecoder(None, translate=not keep_line_ends)
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MAGIC else file
        blocks = iter(lambda: stream.read(CHUNK_SIZE), b"")
        try:
            for text in chain(iter_decode(blocks, "utf-8", "surrogateescape")[0], [""]):
                if chunk := line_ends.decode(text, final=not text):
                    check_is_text(chunk, path, line)
                    line += chunk.count("\n")
                    yield chunk
                if file.seekable():
                    on_bytes(file.tell() - position)
                    position = file.tell()
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path}: damaged gzip data after line {line}: {error}") from error
        except UnicodeError as error:
            raise InputError(f"{path}: damaged UTF-16 text after line {line}: {error}") from error


def chunked(text: str) -> Iterator[str]:
    return (text[start : start + CHUNK_SIZE] for start in range(0, len(text), CHUNK_SIZE))
