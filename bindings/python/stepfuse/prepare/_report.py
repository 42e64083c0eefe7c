"""What the command prints: what became of the records."""

from collections import Counter
from collections.abc import Iterable, Iterator
from enum import Enum
from itertools import groupby

from stepfuse._command_line import row
from stepfuse.prepare._errors import quoted
from stepfuse.prepare._token_file import Totals

_MAX_NAMED_CAUSES = 5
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
    COPY = "dropped", "record", " with the same tokens as one that is held out"
    UNSUITABLE = "skipped", "unsuitable record", ""
    LONG_TEXT = "kept whole", "text", " beyond --max-length, for the trainer to cut"
    DIVIDED = "divided", "chat", " into several documents, as later prompts change earlier turns"
    EMPTY_REPLY = "not trained", "chat", " with an empty reply"
    GREETING = "not trained", "chat", " with an opening reply, which has no prompt"
    UNANSWERED = "left out", "chat", " with messages after the last trained reply"
    SPECIAL_TOKEN = "as text", "record", " with a special token's text"
    TITLE = "passed over", "row", " above a header"
    REPEATED_HEADER = "passed over", "repeated header", ""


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
        self._first_locations: dict[Event, str] = {}
        self._keys: Counter[str] = Counter()
        self._causes: dict[str, str] = {}  # Why records were skipped, and where first.

    def count(self, event: Event, location: str) -> None:
        self.counts[event] += 1
        self._first_locations.setdefault(event, location)

    def add_unsuitable(self, location: str, cause: str) -> None:
        self.count(Event.UNSUITABLE, location)
        if len(self._causes) < _MAX_NAMED_CAUSES:
            self._causes.setdefault(cause, location)

    def add_record(
        self, location: str, events: Iterable[Event], skipped_keys: Iterable[str]
    ) -> None:
        for event in events:
            self.count(event, location)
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
                location = self._first_locations.get(event)
                first = f"; the first is {location}" if location and label != "read" else ""
                yield row(label, _counted(self.counts[event], noun) + remark + first)
                if event is Event.UNSUITABLE:
                    yield from (row("", f"{at}: {cause}") for cause, at in self._causes.items())
            if not happened and label in ("read", "truncated", "dropped"):
                yield row(label, "none")
        for name, count in self._keys.items():
            yield row("passed over", f"{name} in {_counted(count, 'record')}")
