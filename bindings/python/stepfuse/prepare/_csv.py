"""Reads CSV and TSV as spreadsheets save them. Every cell stays text.

The separator is the one that gives a header with a record's keys, so nothing is guessed from the
cells. pyarrow would not do: it tells no line numbers once a cell holds a line end.
"""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from stepfuse._command_line import InputError
from stepfuse._text_file import read_chunks
from stepfuse.prepare._columns import Columns, folded
from stepfuse.prepare._errors import RecordError, quoted
from stepfuse.prepare._forms import no_form
from stepfuse.prepare._report import Event, Report
from stepfuse.prepare._row import MAX_RECORD_CHARACTERS, TOO_LONG, Row

MAX_HEADER_LINE = 100
MAX_COLUMNS = 16_384  # As in Excel.

_SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'"?sep=([^"\r\n])', re.IGNORECASE)
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)")
_HEAD_CHARACTERS = 1 << 20
_INDEX_COLUMN = "Unnamed: 0"  # What pandas calls the row numbers that it writes under no name.


class _Header(NamedTuple):
    line: int
    names: list[str]
    separator: str
    is_spaced: bool  # A space follows each separator.

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


class _Cells(NamedTuple):
    line: int  # The row's first.
    cells: list[str]
    written: list[str]  # Its lines.


def read_csv(
    path: Path,
    usual_separator: str,
    quotes: str | None,
    columns: Columns,
    report: Report,
    on_bytes: Callable[[int], object],
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    lines = _lines(path, read_chunks(path, on_bytes, keep_line_ends=True))
    head: list[str] = []
    for line in islice(lines, MAX_HEADER_LINE):
        head.append(line)
        if sum(map(len, head)) > _HEAD_CHARACTERS:
            break
    starts = [line[:_HEAD_CHARACTERS] for line in head]
    if not (header := _header(path, starts, usual_separator, quotes, columns)):
        return
    keys = columns.keys(set(header.names))
    form = columns.forms(keys.values())[0]
    needed = [index for index, name in enumerate(header.names) if keys.get(name) in form]
    repeated = list(map(folded, header.names))
    rows = _rows(path, chain(head, lines), header, quotes)
    if quotes is None and header.separator == "\t" and '"' not in head[header.line - 1]:
        rows = _with_clear_quotes(path, rows, header, needed[-1])
    for number, cells, written in rows:
        location = f"{path}:{number}"
        if number == header.line or not any(map(str.strip, cells)):
            continue
        if number < header.line:
            if len(needed) > 1 and all(i < len(cells) and cells[i].strip() for i in needed):
                cause = f"this may be a title or a record, as the header is on line {header.line}"
                yield Row(location, RecordError(f"{cause}; delete it, or move it below"))
            elif not _SEPARATOR_LINE.match(cells[0] + header.separator):
                report.count(Event.TITLE, location)
        elif header.width > 1 and [folded(cell.strip('\ufeff"')) for cell in cells] == repeated:
            report.count(Event.REPEATED_HEADER, location)
        else:
            size = sum(map(len, written))
            yield Row(location, _record(cells, header, needed[-1]), size, has_text_cells=True)


def _lines(path: Path, chunks: Iterable[str]) -> Iterator[str]:
    """With their line ends. str.splitlines would also split at a form feed and the like."""
    pieces: list[str] = []
    number = 1
    for chunk in chunks:
        end = max(chunk.rfind("\n"), chunk.rfind("\r")) + 1
        if end:
            lines = _LINE.findall("".join([*pieces, chunk[:end]]))
            yield from lines
            pieces, number = [], number + len(lines)
        pieces.append(chunk[end:])
        if sum(map(len, pieces)) > MAX_RECORD_CHARACTERS:
            raise InputError(f"{path}:{number}: {TOO_LONG}")
    if last := "".join(pieces):
        yield last


def _header(
    path: Path, head: list[str], usual: str, quotes: str | None, columns: Columns
) -> _Header | None:
    """The first row that has a record's keys, or None if the file is blank."""
    declared = _SEPARATOR_LINE.match(head[0]) if head else None
    separators = declared[1] if declared else dict.fromkeys(usual + _SEPARATORS)
    rows = [
        row for each in separators for row in _possible_headers(head, each, quotes) if row.width
    ]
    fitting = [row for row in rows if columns.forms(columns.keys(set(row.names)).values())]
    if not fitting:
        if not (rows := [row for row in rows if not declared or row.line > 1]):
            return None
        row = min(rows, key=lambda row: (row.width == 1, row.line, -row.width))
        names = dict.fromkeys(filter(None, row.names), "")
        cause = no_form(names, names.keys() - columns.keys(names), columns.mapped)
        raise InputError(f"{path}:{row.line}: no row is a header: {cause}")
    header = min(fitting, key=lambda row: (row.width == 1, row.line, -row.width))
    first = min(fitting, key=lambda row: row.line)
    if first.line < header.line and not _is_title(path, first, header, head, columns):
        header = first
    seen = set()
    for name in filter(None, header.names):
        if name in seen and columns.keys([name]):
            raise InputError(f"{path}:{header.line}: two columns are named {quoted(name)}")
        seen.add(name)
    return header


def _is_title(path: Path, lone: _Header, wide: _Header, head: list[str], columns: Columns) -> bool:
    """A lone key is a title, such as "Conversations", or the header above a row that mimics one."""
    if columns.forms(columns.keys(set(lone.names)).values())[0] != ("text",):
        return not any(line.lstrip('" ').startswith("[") for line in head[lone.line : wide.line])
    if any(wide.separator in line for line in head[wide.line :]):
        raise InputError(
            f"{path}:{wide.line}: this may be the header, or a row under that of line {lone.line}; "
            f"delete line {lone.line} if it is a title, or else put this row in quotes"
        )
    return False


def _reader(lines: Iterable[str], quotes: str | None, **dialect: Any) -> Any:
    if quotes == "text":
        return csv.reader(lines, quoting=csv.QUOTE_NONE, **dialect)
    return csv.reader(lines, **dialect)


def _possible_headers(head: list[str], separator: str, quotes: str | None) -> Iterator[_Header]:
    reader = _reader(head, quotes, delimiter=separator, skipinitialspace=True)
    line = 1
    for cells in reader:
        text = head[line - 1]
        is_spaced = len(cells) > 1 and text.count(separator + " ") >= len(cells) - 1
        yield _Header(line, [cell.strip() for cell in cells[:MAX_COLUMNS]], separator, is_spaced)
        line = reader.line_num + 1


def _rows(
    path: Path, lines: Iterable[str], header: _Header, quotes: str | None
) -> Iterator[_Cells]:
    number, size = 1, 0
    written: list[str] = []

    def measured() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line)
            if size > MAX_RECORD_CHARACTERS:
                raise InputError(f"{path}:{number}: a quote is not closed, or else {TOO_LONG}")
            written.append(line)
            yield line

    # Without `strict`, a quote that is never closed would silently take in the rows after it.
    reader = _reader(
        measured(),
        quotes,
        delimiter=header.separator,
        skipinitialspace=header.is_spaced,
        strict=True,
    )
    try:
        for cells in reader:
            yield _Cells(number, cells, written)
            number, size, written = reader.line_num + 1, 0, []
    except csv.Error as error:
        raise InputError(
            f"{path}:{number}: a cell starts with a quote but does not end with one; "
            "put the whole cell in quotes, and double those inside it, or give --quotes text"
        ) from error


def _with_clear_quotes(
    path: Path, rows: Iterable[_Cells], header: _Header, last_needed: int
) -> Iterator[_Cells]:
    """Spreadsheets quote a TSV's cells, but many programs just join them with tabs."""
    kinds = set()  # For each row with a quote, whether that starts a cell.
    for row in rows:
        if row.line > header.line and any('"' in line for line in row.written):
            plain = [line.rstrip("\r\n").split("\t") for line in row.written if line.strip()]
            is_quoted = plain != [row.cells] and any(c.lstrip().startswith('"') for c in plain[0])
            kinds.add(is_quoted)
            fits_plain = all(last_needed < len(cells) <= len(header.names) for cells in plain)
            has_doubled_quotes = any('"' in cell for cell in row.cells)
            if len(kinds) > 1 or (is_quoted and fits_plain and not has_doubled_quotes):
                raise InputError(
                    f"{path}:{row.line}: this file's quotes may be part of its text, or may "
                    "enclose cells as a spreadsheet's do; give --quotes text or --quotes csv"
                )
        yield row


def _record(cells: list[str], header: _Header, last_needed: int) -> dict[str, str] | RecordError:
    """Empty cells at a row's end may be left out, unless the record needs them."""
    if len(cells) <= last_needed:
        name = quoted(header.names[last_needed])
        return RecordError(f"the row ends before its {name}; put a cell with a line end in quotes")
    record = {}
    for index, cell in enumerate(cells):
        if name := header.names[index] if index < len(header.names) else "":
            record[name] = cell
        elif index == 0 and cell.isdigit():
            record[_INDEX_COLUMN] = cell
        elif cell.strip():
            return RecordError(
                f"cell {index + 1}, {quoted(cell)}, has no name in the header on line "
                f"{header.line}; name it, or put a cell with {header.separator!r} in quotes"
            )
    return record
