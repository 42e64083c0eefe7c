"""The JSON file of a run."""

import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from peers.cases import Case
from peers.plan import STEP_CONTENDERS, Job, Row

# Both of these come with figures.
OK, INACCURATE = "ok", "inaccurate"
OUT_OF_MEMORY = "out of memory"
FAILED = "failed"
REFUSED = "refused"
TIMED_OUT = "timed out"
UNAVAILABLE = "unavailable"
LEARNING_RATE = 3e-5
LORA_ALPHA = 32


def summary(name: str, samples: Sequence[float]) -> Row:
    """The mean, and the range as a share of it.

    A card at its power limit swings between fast and slow steps, which a median would pick among.
    """
    mean = statistics.fmean(samples)
    spread = (max(samples) - min(samples)) / mean
    return {name: mean, f"{name}_spread": spread, f"{name}_samples": list(samples)}


def fault(status: str, reason: str) -> Row:
    return {"status": status, "reason": " ".join(reason.split())[:400]}


class Results:
    def __init__(self, path: Path, run: dict[str, Any]) -> None:
        self.path = path
        self.run = run
        self.rows: list[Row] = []
        path.parent.mkdir(parents=True, exist_ok=True)

    def add(self, job: Job, case: Case, figures: Row) -> Row:
        row: Row = {"contender": job.contender, "operator": case.operator, "case": case.name}
        if job.part in STEP_CONTENDERS:
            row |= {"tokens": case.shape[0], "memory_limit_gib": case.memory_limit_gib}
        self.rows.append(row | figures)
        self.save()
        return self.rows[-1]

    def save(self) -> None:
        """Replaces the file in one move, so that a run can be stopped at any time."""
        partial = self.path.with_name(self.path.name + ".partial")
        text = json.dumps(self.run | {"rows": self.rows}, indent=1, default=str)
        partial.write_text(text + "\n")
        partial.replace(self.path)
