"""Runs stepfuse-train for a benchmark, and reads its summary and its metrics."""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

GIB = 2**30
BUILT_TRAINER = Path(__file__).resolve().parents[1] / "build/bin/stepfuse-train"


class RunError(Exception):
    """The trainer gave no figures. The message is a short reason, and `stderr` the trainer's."""

    def __init__(self, reason: str, stderr: str = "") -> None:
        super().__init__(reason)
        self.stderr = stderr
        self.out_of_memory = bool(re.search("does not fit|out of memory", stderr))


@dataclass(frozen=True)
class Run:
    command: list[str]
    summary: str
    # The metrics of the timed steps.
    steps: list[dict[str, Any]]

    def read(self, pattern: str) -> str:
        match = re.search(pattern, self.summary, re.MULTILINE)
        if not match:
            raise RunError(f"the trainer's summary has nothing like {pattern!r}")
        return match[1]

    def line(self, heading: str) -> str:
        return self.read(rf"^{heading} +(.*)$")

    def median(self, key: str) -> float:
        return float(statistics.median(step[key] for step in self.steps))

    @property
    def peak_gib(self) -> float:
        return float(self.steps[-1]["peak_bytes"] / GIB)


def train(
    options: argparse.Namespace,
    flags: Mapping[str, object],
    extra: Sequence[str],
    timed: range,
    timeout: float | None = None,
) -> Run:
    """`timed` counts steps from 0. The run ends with them, unless `flags` sets --steps."""
    flags = {"--model": options.model, "--device": options.device, "--steps": timed.stop, **flags}
    words = [str(word) for flag in flags.items() for word in flag]
    command = [str(options.trainer.resolve()), *words, *extra]
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder) / "metrics.jsonl"
        result = subprocess.run(
            [*command, "--metrics", metrics], capture_output=True, text=True, timeout=timeout
        )
        if result.returncode != 0:
            raise RunError(f"failed with status {result.returncode}", result.stderr)
        lines = metrics.read_text().splitlines() if metrics.exists() else []
    steps = [json.loads(line) for line in lines[timed.start : timed.stop]]
    if len(steps) < len(timed):
        raise RunError("stopped early")
    if any(step["skipped"] for step in steps):
        raise RunError("updates were skipped, so the steps are not whole")
    return Run(command, result.stdout, steps)


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def counts(text: str) -> list[int]:
    return [count(word) for word in text.split(",")]


def rate(text: str) -> float:
    if not float(text) > 0:
        raise ValueError(text)
    return float(text)


def parse_with_trainer_flags(
    parser: argparse.ArgumentParser,
) -> tuple[argparse.Namespace, list[str]]:
    """Adds --trainer and --device. Also returns the flags that are left for the trainer."""
    parser.add_argument("--trainer", type=Path, default=BUILT_TRAINER)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options, extra = parser.parse_known_args()
    if not options.trainer.is_file():
        parser.error(f"there is no {options.trainer}; run `make`, or give --trainer")
    return options, extra
