"""Reads a text file in chunks, whatever its compression, byte-order mark and line ends."""

import io
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

from stepfuse._command_line import InputError

PACKAGES = ("webencodings", "xopen")  # Optional, so they are imported on use.
CHUNK_SIZE = 1 << 16

# NUL, or a byte that the decoder could not read and has escaped.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def check_is_text(text: str, path: Path, first_line: int = 1) -> None:
    """Takes text that was decoded with "surrogateescape"."""
    if fault := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, fault.start())
        raise InputError(
            f"{path}:{line}: the byte {ord(fault[0]) & 0xFF:#04x} is not UTF-8 text; "
            "save the file as UTF-8"
        )


def read_chunks(path: Path, on_bytes: Callable[[int], object] = lambda _: None) -> Iterator[str]:
    """No chunk is empty, and each line ends in \\n. `on_bytes` is told of the progress."""
    from webencodings import iter_decode
    from xopen import xopen

    def blocks() -> Iterator[bytes]:
        try:
            with xopen(unnamed, "rb", threads=0) as stream:
                while block := stream.read(CHUNK_SIZE):
                    yield block
        except Exception as error:  # Each decompressor has its own exception types.
            raise InputError(f"{path}: damaged data after line {line}: {error}") from error

    line, position = 1, 0
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    # Given a name, xopen would trust its suffix over the file's content.
    with path.open("rb") as file, open(file.fileno(), "rb", closefd=False) as unnamed:
        try:
            for text in chain(iter_decode(blocks(), "utf-8", "surrogateescape")[0], [""]):
                if chunk := line_ends.decode(text, final=not text):
                    check_is_text(chunk, path, line)
                    line += chunk.count("\n")
                    yield chunk
                if file.seekable():
                    on_bytes(file.raw.tell() - position)
                    position = file.raw.tell()
        except UnicodeError as error:
            raise InputError(f"{path}: damaged UTF-16 text after line {line}: {error}") from error


def chunked(text: str) -> Iterator[str]:
    return (text[start : start + CHUNK_SIZE] for start in range(0, len(text), CHUNK_SIZE))
