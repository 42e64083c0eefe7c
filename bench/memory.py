"""Runs stepfuse-train within memory budgets, and reports its speed and what it held.

Flags that are not listed here go to stepfuse-train, in every case.
"""

import argparse
import json
import shlex
import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from report import table
from trainer_run import GIB, RunError, count, parse_with_trainer_flags, rate, train

PUBLISHED_CASES = (
    "4096 22 --lora-rank 16",
    "4096 14 --lora-rank 16 --int8",
    "4096 49 --optimizer-state int8",
    "32768 23 --lora-rank 16 --int8",
    "131072 78 --lora-rank 16 --int8",
)
MOST_TIMED_STEPS = 12
MOST_WARM_UP_STEPS = 3


@dataclass(frozen=True)
class Case:
    tokens: int
    budget_gib: float
    flags: list[str]


def case(text: str) -> Case:
    tokens, budget_gib, *flags = shlex.split(text)
    return Case(count(tokens), rate(budget_gib), flags)


def timed_steps(tokens: int, timed_tokens: int) -> range:
    """A long step gets fewer repeats, and the longest no warm-up."""
    repeats = max(1, min(timed_tokens // tokens, MOST_TIMED_STEPS))
    warm_up = min(repeats // 2, MOST_WARM_UP_STEPS)
    return range(warm_up, warm_up + repeats)


def measure(options: argparse.Namespace, case: Case, extra: Sequence[str]) -> dict[str, Any]:
    flags = {"--seq-len": case.tokens, "--batch-size": 1}
    budget = {"--memory-budget": f"{int(case.budget_gib * 1024)}MiB"}
    timed = timed_steps(case.tokens, options.timed_tokens)
    try:
        run = train(options, flags | budget, [*case.flags, *extra], timed)
    except RunError as error:
        print(error.stderr.strip() or error, file=sys.stderr)
        status = "out of memory" if error.out_of_memory else "failed"
        return {"status": status, "reason": error.stderr or str(error)}
    samples = [step["step_ms"] for step in run.steps]
    return {
        "status": "ok",
        "warm_up": timed.start,
        "ms": statistics.fmean(samples),
        "ms_samples": samples,
        **{key: max(step[key] for step in run.steps) for key in ("peak_bytes", "device_bytes")},
        **{heading: run.line(heading) for heading in ("device", "recompute")},
        "command": run.command,
        "output": run.summary,
    }


def cells(row: dict[str, Any]) -> list[str]:
    given = [f"{row['tokens']:,}", shlex.join(row["flags"]), f"{row['budget_gib']:g}"]
    if row["status"] != "ok":
        return [*given, row["status"], *[""] * 5]
    return [
        *given,
        f"{row['ms']:,.1f}",
        f"{len(row['ms_samples'])} after {row['warm_up']}",
        f"{row['tokens'] / row['ms'] * 1e3:,.0f}",
        *(f"{row[key] / GIB:.2f}" for key in ("peak_bytes", "device_bytes")),
        row["recompute"],
    ]


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--model", default="qwen3-8b", help="a preset or a Hugging Face folder")
    add(
        "--case",
        type=case,
        action="append",
        metavar="'TOKENS GIB [FLAG...]'",
        help=f"may be repeated; by default {', '.join(map(repr, PUBLISHED_CASES))}",
    )
    add("--timed-tokens", type=count, default=65536, help="about how many to time in each case")
    add("--output", type=Path, required=True, help="the JSON to write, after every case")
    return parse_with_trainer_flags(parser)


def main() -> int:
    """Fails if any case did, or did not fit."""
    options, extra = parse_arguments()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    rows = []
    for each in options.case or map(case, PUBLISHED_CASES):
        rows.append(asdict(each) | measure(options, each, extra))
        text = json.dumps({"model": options.model, "rows": rows}, indent=1)
        options.output.write_text(text + "\n")
    headings = ["Tokens", "Flags", "Budget GiB", "ms", "Steps timed", "Tokens/s", "Plan GiB"]
    print(table([*headings, "Driver's count GiB", "Recompute"], map(cells, rows)))
    return int(any(row["status"] != "ok" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
