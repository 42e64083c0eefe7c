"""Finds the input files, tells their formats, and reads each with its reader."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from stat import S_ISFIFO

from stepfuse._command_line import InputError, require_packages
from stepfuse._text_file import CHUNK_SIZE, read_chunks
from stepfuse.prepare._columns import Columns
from stepfuse.prepare._csv import read_csv
from stepfuse.prepare._json_stream import JsonStream
from stepfuse.prepare._records import Text
from stepfuse.prepare._report import Report
from stepfuse.prepare._row import Row

_FORMATS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
}
_UNREAD_SUFFIXES = (".arrow", ".feather", ".ods", ".xls", ".xlsx")
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*){0,2}\{\s*"')
_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)


def input_files(inputs: Iterable[Path], file_format: str) -> list[Path]:
    """Each folder stands for its shards. Raises for a file that cannot be read."""
    paths = [path for each in inputs for path in (_shards(each) if each.is_dir() else [each])]
    for path in paths:
        if not S_ISFIFO(path.stat().st_mode):  # Closing a pipe would end its writer.
            path.open("rb").close()
        if file_format == "auto" and _suffix(path) in _UNREAD_SUFFIXES:
            raise InputError(f"{path}: {_suffix(path)} is not read; save it as CSV or Parquet")
        if _format(path, file_format) == "parquet":
            require_packages("pyarrow", extra="prepare")
    return paths


def read_rows(
    path: Path,
    file_format: str,
    columns: Columns,
    report: Report,
    on_bytes: Callable[[int], object],
) -> Iterator[Row]:
    """A plain text file is one row, whose value is a `Text` that reads it."""
    file_format = _format(path, file_format)
    if file_format == "parquet":
        from stepfuse.prepare._parquet import read_parquet  # pyarrow is slow to import.

        return read_parquet(path, columns, on_bytes)
    if file_format == "csv":
        return read_csv(path, columns, report, on_bytes)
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


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _format(path: Path, given: str) -> str:
    return _FORMATS.get(_suffix(path), given) if given == "auto" else given


def _shards(folder: Path) -> list[Path]:
    found = (p for p in folder.rglob("*") if _format(p, "auto") == "parquet" and not p.is_dir())
    # Spark and the hub's client keep their own files under such names.
    names = sorted(
        name
        for name in (path.relative_to(folder) for path in found)
        if not any(part.startswith((".", "_")) for part in name.parts)
    )
    if not names:
        raise InputError(f"{folder}: the folder has no Parquet file; name the files to read")
    held_out = [name for name in names if _HELD_OUT.search(str(name))]
    if 0 < len(held_out) < len(names):
        raise InputError(
            f"{folder}: {held_out[0]} seems to be of a held-out split; name the files to train on"
        )
    return [folder / name for name in names]
