"""Reads an input file with the reader of its format."""

import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

from stepfuse._command_line import InputError
from stepfuse._text_file import CHUNK_SIZE, read_chunks
from stepfuse.prepare._columns import Columns
from stepfuse.prepare._csv import read_csv
from stepfuse.prepare._files import format_of
from stepfuse.prepare._json_stream import JsonStream
from stepfuse.prepare._options import Options
from stepfuse.prepare._records import Text
from stepfuse.prepare._report import Report
from stepfuse.prepare._row import Row

_STARTS_AS_JSON = re.compile(r'\s*(\[\s*){0,2}\{\s*"')


def read_rows(
    path: Path,
    options: Options,
    columns: Columns,
    report: Report,
    on_bytes: Callable[[int], object],
) -> Iterator[Row]:
    """A plain text file is one row, whose value is a `Text` that reads it."""
    file_format = format_of(path, options.format)
    if file_format == "parquet":
        from stepfuse.prepare._parquet import read_parquet  # pyarrow is slow to import.

        return read_parquet(path, columns, on_bytes)
    if file_format in ("csv", "tsv"):
        usual_separator = "\t" if file_format == "tsv" else ","
        return read_csv(path, usual_separator, options.quotes, columns, report, on_bytes)
    rest, head, start = read_chunks(path, on_bytes), [], ""
    while len(start) < CHUNK_SIZE and (chunk := next(rest, "")):
        head.append(chunk)
        start += chunk
    chunks = chain(head, rest)
    if file_format == "json" or (file_format == "auto" and _STARTS_AS_JSON.match(start)):
        return iter(JsonStream(path, chunks))
    if columns.mapped:
        raise InputError(f"{path}: plain text has no --columns; for a table, give --format csv")
    is_blank = len(start) < CHUNK_SIZE and not start.strip()
    return iter([Row(str(path), Text([] if is_blank else chunks, is_file=True))])
