"""Reads a metrics file of stepfuse-train, also while the trainer writes it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from stepfuse._command_line import InputError

MAX_LINE_CHARACTERS = 1 << 16

Step = dict[str, Any]


class MetricsReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._last_line, self._end = b"", 0

    def new_steps(self) -> Iterator[Step]:
        """The lines since the last call, or all again if a resume has dropped some of those."""
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            if not self._has_last_line(file):
                self._last_line, self._end = b"", 0
            file.seek(self._end)
            while line := file.readline(MAX_LINE_CHARACTERS):
                if not line.endswith(b"\n") and len(line) < MAX_LINE_CHARACTERS:
                    return  # The trainer has not finished it.
                step = _parse(line)
                if step is None and line.strip():
                    raise InputError(f"{self._path}: byte {self._end} starts no step's metrics")
                self._last_line, self._end = line, file.tell()
                if step:
                    yield step

    def _has_last_line(self, file: IO[bytes]) -> bool:
        file.seek(self._end - len(self._last_line))
        return file.read(len(self._last_line)) == self._last_line


def _parse(line: bytes) -> Step | None:
    try:
        step = json.loads(line)
    except (RecursionError, ValueError):
        return None
    return step if isinstance(step, dict) and isinstance(step.get("step"), int) else None
