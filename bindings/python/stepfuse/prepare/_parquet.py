"""Reads Parquet, a few rows at a time, as the values that JSON would hold."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stepfuse._command_line import InputError
from stepfuse.prepare._columns import Columns
from stepfuse.prepare._errors import RecordError, quoted
from stepfuse.prepare._forms import FORM_KEYS
from stepfuse.prepare._json import MAX_DEPTH, decode_if_string, unique_keys
from stepfuse.prepare._row import MAX_RECORD_CHARACTERS, Row

_BATCH_ROWS = 64
# Without a buffer, pyarrow reads a column's whole row group, which may be all of the file.
_BUFFER_BYTES = 1 << 16

_Converter = Callable[[Any], Any]


def read_parquet(path: Path, columns: Columns, on_bytes: Callable[[int], object]) -> Iterator[Row]:
    number = 0
    try:
        with pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            names = file.schema_arrow.names
            if len(set(names)) < len(names):
                raise RecordError("two columns have the same name")
            keys = columns.keys(set(names))
            converters = {
                field.name: _column_converter(field, keys[field.name])
                for field in file.schema_arrow
                if field.name in keys
            }
            # An ignored column, which may hold images, is not read. It is only counted.
            unread = {name: True for name in names if name not in keys}
            share = path.stat().st_size / max(file.metadata.num_rows, 1)
            for batch in file.iter_batches(
                _BATCH_ROWS, columns=list(converters), use_threads=False
            ):
                on_bytes(int(share * (number + len(batch))) - int(share * number))
                for value, size in _values(batch, converters, unread):
                    number += 1
                    yield Row(f"{path}: row {number}", value, size)
    except RecordError as error:
        raise InputError(f"{path}: {error}") from error
    except (pa.ArrowException, OSError, UnicodeError) as error:
        where = f" after row {number}" if number else ""
        raise InputError(f"{path}: cannot be read as Parquet{where}: {error}") from error


def _values(
    batch: Any, converters: dict[str, _Converter], unread: dict[str, bool]
) -> Iterator[tuple[Any, int]]:
    """Each row's record or error, and about its size. Rows are taken singly if one is at fault."""
    size = batch.nbytes
    try:
        if size > MAX_RECORD_CHARACTERS:
            raise RecordError(f"a row may have at most {MAX_RECORD_CHARACTERS:,} bytes")
        records: list[dict[str, Any]] = [dict(unread) for _ in range(len(batch))]
        for name, convert in converters.items():
            for record, cell in zip(records, _cells(batch, name), strict=True):
                record[name] = convert(cell)
    except RecordError as error:
        if len(batch) == 1:
            yield error, 0
        else:
            for index in range(len(batch)):
                yield from _values(batch.slice(index, 1), converters, unread)
    else:
        yield from ((record, size // len(batch)) for record in records)


def _cells(batch: Any, name: str) -> list[Any]:
    try:
        return list(batch.column(name).to_pylist())
    except (OverflowError, ValueError) as error:  # Text that is not UTF-8, or a date out of range.
        raise RecordError(f"cannot read the column {quoted(name)}: {error}") from error


def _column_converter(field: Any, key: str) -> _Converter:
    kind = field.type
    has_one_spelling = pa.types.is_integer(kind) or pa.types.is_decimal(kind) or kind == pa.date32()
    if has_one_spelling and key in FORM_KEYS:  # As with a column of sums' answers.
        spell = "{:f}".format if pa.types.is_decimal(kind) else str
        return lambda value: None if value is None else spell(value)
    return _converter(kind, quoted(field.name), 1)


def _converter(kind: Any, name: str, depth: int) -> _Converter:
    """From pyarrow's value of a type to JSON's. Other values stay, to be refused if trained."""
    if depth > MAX_DEPTH:
        raise RecordError(f"the column {name} may be nested at most {MAX_DEPTH} deep")
    convert: _Converter
    if pa.types.is_struct(kind):
        # A struct has every key that any row has, with nulls for those that this row lacks.
        fields = {field.name: _converter(field.type, name, depth + 1) for field in kind}

        def convert(value: Any) -> Any:
            return {key: fields[key](item) for key, item in value.items() if item is not None}
    elif pa.types.is_map(kind):
        of_item = _converter(kind.item_type, name, depth + 1)

        def convert(value: Any) -> Any:
            return unique_keys([(str(key), of_item(item)) for key, item in value])
    elif pa.types.is_nested(kind):
        of_item = _converter(kind.value_type, name, depth + 1)

        def convert(value: Any) -> Any:
            return list(map(of_item, value))
    elif getattr(kind, "extension_name", None) == "arrow.json":

        def convert(value: Any) -> Any:
            return decode_if_string(value, name)
    elif kind == pa.float32():

        def convert(value: Any) -> Any:
            return float(str(np.float32(value)))  # 0.1, not 0.10000000149011612.
    else:
        return lambda value: value
    return lambda value: None if value is None else convert(value)
