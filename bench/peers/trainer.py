"""Times stepfuse-train."""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path

from peers.cases import Case
from peers.plan import FP8_TRAINER, MODELS, Row, step_counts
from peers.results import (
    FAILED,
    LEARNING_RATE,
    OK,
    OUT_OF_MEMORY,
    TIMED_OUT,
    UNAVAILABLE,
    fault,
    summary,
)


def _command(options: argparse.Namespace, case: Case) -> list[str]:
    flags = {
        "--model": options.model,
        "--device": options.device,
        "--ranks": options.ranks,
        "--seq-len": case.shape[0],
        "--batch-size": 1,
        "--dtype": "bf16",
        "--optimizer-state": "bf16",
        "--lr": LEARNING_RATE,
        "--steps": sum(step_counts(options, case)),
    }
    if case.memory_limit_gib:
        flags["--memory-budget"] = f"{int(case.memory_limit_gib * 1024)}MiB"
    words = [str(word) for flag in flags.items() for word in flag]
    return [str(options.trainer.resolve()), *words, *options.trainer_flags]


def measure(options: argparse.Namespace, contender: str, case: Case) -> Row:
    command = _command(options, case) + (["--fp8"] if contender == FP8_TRAINER else [])
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder) / "metrics.jsonl"
        try:
            result = subprocess.run(
                [*command, "--metrics", str(metrics)],
                capture_output=True,
                text=True,
                timeout=options.timeout,
                check=False,
            )
        except subprocess.TimeoutExpired:
            return fault(TIMED_OUT, "it needs a longer --timeout")
        except OSError as error:
            return fault(FAILED, str(error))
        if result.returncode != 0 and "--fp8 needs a GPU" in result.stderr:
            return fault(UNAVAILABLE, result.stderr)
        if result.returncode != 0:
            too_large = re.search("does not fit|out of memory", result.stderr)
            reason = result.stderr or f"it ended with status {result.returncode}"
            return fault(OUT_OF_MEMORY if too_large else FAILED, reason)
        lines = metrics.read_text().splitlines() if metrics.exists() else []

    warm_up, repeats = step_counts(options, case)
    steps = [json.loads(line) for line in lines[warm_up:]]
    if len(steps) < repeats or any(step["skipped"] for step in steps):
        return fault(FAILED, "steps were left out, or their updates were skipped")
    recompute = re.search(r"^recompute +(.*)$", result.stdout, re.MULTILINE)
    return {
        "status": OK,
        "layers": MODELS[options.model].layers,
        "recompute": recompute[1] if recompute else "unknown",
        **{key: steps[-1][key] for key in ("loss", "peak_bytes", "device_bytes")},
        **summary("ms", [step["step_ms"] for step in steps]),
        "command": command,
        "output": result.stdout,
    }
