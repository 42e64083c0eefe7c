"""Mirrors a run's metrics in a TensorBoard event file."""

import math
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stepfuse._metrics import Step

# Marks our own files, which are the only ones that we replace.
_SUFFIX = ".stepfuse"
# In these, null is a value that was not finite. In the others it is one that is not known.
_MEASURED = ("loss", "val_loss", "grad_norm")


class EventFile:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()  # tensorboardX would take "s3:" for a bucket.
        self._writer: Any = None
        self._step = 0
        self._origin = 0.0  # The time at which elapsed_s was 0.

    def write(self, steps: Iterable[Step]) -> None:
        """A step that is no later than the one before starts the file again."""
        for step in steps:
            if self._writer is None or step["step"] <= self._step:
                self._start()
            self._step = step["step"]
            scalars = {key: value for key, value in step.items() if key != "step"}
            if "initial_val_loss" in scalars:
                self._add(0, {"val_loss": scalars.pop("initial_val_loss")})
            self._add(self._step, scalars)
        if self._writer is not None:
            self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _start(self) -> None:
        # SummaryWriter would write from a thread, where an error is lost and blocks its queue.
        from tensorboardX.event_file_writer import EventsWriter

        self.close()
        self._folder.mkdir(parents=True, exist_ok=True)
        for earlier in self._folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
            earlier.unlink()
        self._writer = EventsWriter(str(self._folder / "events"), _SUFFIX)
        self._origin = time.time()
        # A TensorBoard that is running drops what it has read from the earlier file.
        self._event(step=0, wall_time=self._origin, session_log={"status": "START"})

    def _add(self, step: int, scalars: Step) -> None:
        scalars = scalars | {key: math.nan for key in _MEASURED if scalars.get(key, 0) is None}
        numbers = {key: value for key, value in scalars.items() if isinstance(value, int | float)}
        values = [{"tag": key, "simple_value": float(value)} for key, value in numbers.items()]
        wall_time = self._origin + numbers.get("elapsed_s", 0)
        self._event(step=step, wall_time=wall_time, summary={"value": values})

    def _event(self, **fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._writer.write_event(Event(**fields))
