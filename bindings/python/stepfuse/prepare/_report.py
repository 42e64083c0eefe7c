"""What the command prints: what became of the records, and samples."""

from collections import Counter
from collections.abc import Iterable, Iterator
from enum import Enum
from itertools import groupby
from pathlib import Path

from stepfuse.prepare._errors import quoted
from stepfuse.prepare._token_file import ID_MASK, TRAINED, Totals, first_documents
from stepfuse.prepare._tokenizer import Tokenizer

_MAX_SHOWN_TOKENS = 4096
_MAX_NAMED_KEYS = 50


class Event(Enum):
    """A row of the report: its label, the noun that it counts, and the rest of its text."""

    CHAT = "read", "chat", ""
    RAW_COMPLETION = "read", "completion", " with no chat template"
    TEXT = "read", "text", ""
    TRUNCATED = "truncated", "record", " to --max-length"
    NO_ROOM = "dropped", "record", " whose prompt fills --max-length"
    MARKED = "dropped", "record", ' marked as not to be trained, by "label", "train" or "weight"'
    FORCED_TOKEN = "dropped", "record", " with text that the tokenizer makes a special token"
    NOTHING_TO_TRAIN = "dropped", "record", " with no reply or text"
    LONG_TEXT = "kept whole", "text", " beyond --max-length, for the trainer to cut"
    DIVIDED = "divided", "chat", " into several documents, as later prompts change earlier turns"
    EMPTY_REPLY = "not trained", "chat", " with an empty reply"
    GREETING = "not trained", "chat", " with an opening reply, which has no prompt"
    UNANSWERED = "left out", "chat", " with messages after the last trained reply"
    SPECIAL_TOKEN = "as text", "record", " with a special token's text"


def row(label: str, text: str) -> str:
    return f"{label:<12}{text}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def totals_row(label: str, totals: Totals) -> str:
    if not totals.documents:
        return row(label, "none")
    documents, tokens = _counted(totals.documents, "document"), _counted(totals.tokens, "token")
    share = totals.trained / totals.tokens
    return row(label, f"{documents}, {tokens}, {totals.trained:,} in the loss ({share:.0%})")


class Report:
    def __init__(self) -> None:
        self.counts: Counter[Event] = Counter()
        self._location = ""
        self._first_locations: dict[Event, str] = {}
        self._keys: Counter[str] = Counter()

    def count(self, event: Event) -> None:
        """Counts an event of the current record."""
        self.counts[event] += 1
        self._first_locations.setdefault(event, self._location)

    def start_record(self, location: str, skipped_keys: Iterable[str]) -> None:
        self._location = location
        names = [quoted(key) for key in sorted(skipped_keys)]
        for name in names:
            if name in self._keys or len(self._keys) < _MAX_NAMED_KEYS:
                self._keys[name] += 1
        if any(name not in self._keys for name in names):
            self._keys["other keys"] += 1

    def rows(self) -> Iterator[str]:
        for label, events in groupby(Event, key=lambda event: event.value[0]):
            happened = [event for event in events if self.counts[event]]
            for event in happened:
                _, noun, remark = event.value
                first = "" if label == "read" else f"; the first is {self._first_locations[event]}"
                yield row(label, _counted(self.counts[event], noun) + remark + first)
            if not happened and label in ("read", "truncated", "dropped"):
                yield row(label, "none")
        for name, count in self._keys.items():
            yield row("passed over", f"{name} in {_counted(count, 'record')}")


def samples(path: Path, count: int, tokenizer: Tokenizer, in_color: bool) -> Iterator[str]:
    """Read back from the file, so that they show what the trainer will get."""
    opening, closing = ("\x1b[32m⟦", "⟧\x1b[0m") if in_color else ("⟦", "⟧")
    for number, (tokens, length) in enumerate(first_documents(path, count, _MAX_SHOWN_TOKENS), 1):
        text = f"--- document {number}: {length:,} tokens, the trained ones in ⟦ ⟧\n"
        for is_trained, run in groupby(map(int, tokens), key=lambda token: token >= TRAINED):
            piece = tokenizer.decode([token & ID_MASK for token in run])
            text += opening + piece + closing if is_trained else piece
        yield text + (" ...\n" if length > len(tokens) else "\n")
