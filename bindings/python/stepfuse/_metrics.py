"""Reads a metrics file of stepfuse-train, whole or while the trainer writes it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from stepfuse._command_line import InputError
from stepfuse._text_file import read_chunks

Step = dict[str, Any]

_MAX_LINE_CHARACTERS = 1 << 16
_NUMBERS = ("loss", "val_loss", "initial_val_loss", "grad_norm", "lr", "tokens_per_s")


class _NotJsonError(InputError):
    """Forgiven in the last line, which a live or killed run leaves unfinished."""


def read_steps(path: Path) -> Iterator[Step]:
    """Takes any text file that `read_chunks` does, and so also a pipe."""
    broken = None
    for number, line in enumerate(_lines(path), 1):
        if not line.strip() and len(line) <= _MAX_LINE_CHARACTERS:
            continue
        if broken:
            raise broken
        try:
            yield _parse(line, f"{path}:{number}")
        except _NotJsonError as error:
            broken = error


class MetricsReader:
    """Follows a file that grows."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._last_line, self._end, self._line_count = b"", 0, 0

    def new_steps(self) -> Iterator[Step]:
        """The lines since the last call, or all again if a resume has dropped some of those."""
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            if not self._has_last_line(file):
                self._last_line, self._end, self._line_count = b"", 0, 0
            file.seek(self._end)
            while line := file.readline(_MAX_LINE_CHARACTERS + 1):
                if not line.endswith(b"\n") and len(line) <= _MAX_LINE_CHARACTERS:
                    return  # The trainer has not finished it.
                location = f"{self._path}:{self._line_count + 1}"
                step = _parse(line, location) if line.strip() else None
                self._last_line, self._end = line, file.tell()
                self._line_count += 1
                if step:
                    yield step

    def _has_last_line(self, file: IO[bytes]) -> bool:
        file.seek(self._end - len(self._last_line))
        return file.read(len(self._last_line)) == self._last_line


def _lines(path: Path) -> Iterator[str]:
    rest = ""
    for chunk in read_chunks(path):
        *whole, rest = (rest + chunk).split("\n")
        yield from whole
        if len(rest) > _MAX_LINE_CHARACTERS:
            break  # It will be refused.
    yield rest


def _parse(line: str | bytes, location: str) -> Step:
    if len(line) > _MAX_LINE_CHARACTERS:
        raise InputError(f"{location}: a line may have at most {_MAX_LINE_CHARACTERS:,} characters")
    try:
        step = json.loads(line)
    except json.JSONDecodeError as error:
        raise _NotJsonError(f"{location}: invalid JSON: {error.msg}") from error
    except RecursionError as error:
        raise InputError(f"{location}: the JSON is nested too deeply") from error
    except ValueError as error:
        raise InputError(f"{location}: {error}") from error
    if not (isinstance(step, dict) and type(step.get("step")) is int and abs(step["step"]) < 2**63):
        raise InputError(
            f'{location}: expected an object with a "step", as stepfuse-train --metrics writes'
        )
    for key in _NUMBERS:
        if not isinstance(step.get(key), int | float | None):
            raise InputError(f'{location}: "{key}" is {json.dumps(step[key])[:40]}, not a number')
    return step
