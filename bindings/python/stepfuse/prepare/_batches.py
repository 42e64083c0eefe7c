"""The work of one core: from a batch of rows to what became of each."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from stepfuse._command_line import InputError
from stepfuse.prepare._columns import Columns
from stepfuse.prepare._documents import DocumentMaker
from stepfuse.prepare._errors import RecordError
from stepfuse.prepare._records import Record, parse_record
from stepfuse.prepare._report import Event
from stepfuse.prepare._row import Row
from stepfuse.prepare._token_file import Document

# About a tenth of a second of work, against which handing a batch over costs little.
_BATCH_ROWS = 256
_BATCH_CHARACTERS = 1 << 17


_In = TypeVar("_In")
_Out = TypeVar("_Out")


@dataclass
class Outcome:
    location: str
    documents: list[bytes] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    skipped_keys: set[str] = field(default_factory=set)
    error: str | None = None  # Why the record is unsuitable.


def batched(rows: Iterable[Row]) -> Iterator[list[Row]]:
    batch: list[Row] = []
    size = 0
    try:
        for row in rows:
            batch.append(row)
            size += row.size
            if len(batch) >= _BATCH_ROWS or size >= _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
    except (InputError, OSError):
        yield batch  # So that the first fault is the one that is reported.
        raise
    if batch:
        yield batch


def outcomes(maker: DocumentMaker, columns: Columns, batch: list[Row]) -> list[Outcome]:
    """Each stage takes the whole batch, as its code and tables then stay in the core's caches."""
    results = [Outcome(row.location) for row in batch]

    def parse(outcome: Outcome, row: Row) -> Record:
        record, outcome.skipped_keys = parse_record(row, columns)
        return record

    def render(outcome: Outcome, record: Record) -> Iterator[Document]:
        return maker.documents(record, outcome.events)

    def encode(outcome: Outcome, documents: Iterator[Document]) -> None:
        outcome.documents = [b"".join(document) for document in documents]

    _stage(encode, _stage(render, _stage(parse, zip(results, batch, strict=True))))
    return results


def _stage(
    step: Callable[[Outcome, _In], _Out], items: Iterable[tuple[Outcome, _In]]
) -> list[tuple[Outcome, _Out]]:
    """An unsuitable record gets its error, and goes no further."""
    passed = []
    for outcome, item in items:
        try:
            passed.append((outcome, step(outcome, item)))
        except RecordError as error:
            outcome.error = str(error)
    return passed
