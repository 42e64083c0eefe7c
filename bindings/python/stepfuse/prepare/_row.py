"""What every reader of records yields."""

from typing import Any, NamedTuple

MAX_RECORD_CHARACTERS = 1 << 24
TOO_LONG = (
    f"a record may have at most {MAX_RECORD_CHARACTERS:,} characters; "
    "give longer text as a plain text file"
)


class Row(NamedTuple):
    location: str  # For messages.
    value: Any  # As JSON would hold it, or a RecordError if the reader can go on after it.
    size: int = 0  # About its length in characters.
    has_text_cells: bool = False  # As in CSV, where lists and booleans are written as text.
