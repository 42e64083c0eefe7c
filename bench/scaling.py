"""Reports training speed, model FLOPs utilisation and memory for several rank counts and lengths.

Flags that are not listed here go to stepfuse-train.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from report import table

# The hidden size and the width of all query heads. The trainer's summary gives the rest.
WIDTHS = {
    "tiny": (128, 128),
    "qwen3-0.6b": (1024, 2048),
    "qwen3-1.7b": (2048, 2048),
    "qwen3-4b": (2560, 4096),
    "qwen3-8b": (4096, 4096),
}
# Dense bf16, by a part of the device's name. The first match counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
}
DTYPE_BYTES = {"fp32": 4, "bf16": 2}
GIB = 2**30


class RunError(Exception):
    """The trainer gave no figures, for the reason that is the message."""


class OutOfMemoryError(RunError):
    pass


@dataclass(frozen=True)
class Unit:
    name: str
    count: int
    parameters: int
    # Forward and backward, with causal attention as half of a square. Recompute is left out.
    flops_per_token: int
    gathers: int


@dataclass(frozen=True)
class Point:
    ranks: int
    seq_len: int
    summary: str
    step_ms: float
    tokens_per_s: float
    peak_bytes: int

    def read(self, pattern: str) -> str:
        match = re.search(pattern, self.summary, re.MULTILINE)
        if not match:
            raise RunError(f"the trainer's summary has nothing like {pattern!r}")
        return match[1]

    def units(self, model: str) -> list[Unit]:
        hidden, query_width = WIDTHS[model]
        layers = int(self.read(r"(\d+) layers"))
        matrix = int(self.read(r"vocabulary (\d+)")) * hidden
        tables = 1 if "(tied)" in self.summary else 2
        block = (int(self.read(r"(\d+) parameters")) - tables * matrix - hidden) // layers
        gathers = 1 if "kept for the backward pass" in self.summary else 2
        return [
            Unit("embedding", 1, matrix, 0, gathers=1),
            Unit("block", layers, block, 6 * (block + query_width * self.seq_len), gathers),
            Unit("head", 1, matrix + hidden, 6 * matrix, gathers=1),
        ]

    def flops_per_token(self, model: str) -> int:
        return sum(unit.count * unit.flops_per_token for unit in self.units(model))


def measure(options: argparse.Namespace, extra: Sequence[str], ranks: int, seq_len: int) -> Point:
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder) / "metrics.jsonl"
        flags = {
            "--model": options.model,
            "--device": options.device,
            "--project-ranks" if options.project_ranks and ranks > 1 else "--ranks": ranks,
            "--seq-len": seq_len,
            "--grad-accum": options.grad_accum,
            "--steps": options.untimed_steps + options.steps,
            "--metrics": metrics,
        }
        command = [options.trainer, *(str(word) for flag in flags.items() for word in flag), *extra]
        if options.share_gpu:
            command.append("--share-gpu")
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            sys.stderr.write(result.stderr)
            if re.search("does not fit|out of memory", result.stderr):
                raise OutOfMemoryError("out of memory")
            raise RunError(f"failed with status {result.returncode}")
        steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    timed = steps[options.untimed_steps :]
    if len(timed) < options.steps:
        raise RunError("stopped early")
    if any(step["skipped"] for step in timed):
        raise RunError("updates were skipped, so the steps are not whole")
    return Point(
        ranks,
        seq_len,
        result.stdout,
        step_ms=statistics.median(step["step_ms"] for step in timed),
        tokens_per_s=statistics.median(step["tokens_per_s"] for step in timed),
        peak_bytes=timed[-1]["peak_bytes"],
    )


def kind_of(options: argparse.Namespace, ranks: int) -> str:
    if ranks > 1 and options.project_ranks:
        return "projection"
    return "shared GPU" if ranks > 1 and options.share_gpu else "measured"


def speed_cells(options: argparse.Namespace, point: Point) -> list[str]:
    device = point.read(r"^device +(.*)$")
    known_peak = next((tflops for name, tflops in PEAK_TFLOPS.items() if name in device), None)
    peak = options.peak_tflops or known_peak
    per_gpu = point.tokens_per_s / (1 if options.share_gpu else point.ranks)
    tflops = per_gpu * point.flops_per_token(options.model) / 1e12
    return [
        f"{point.step_ms:,.1f}",
        f"{per_gpu:,.0f}",
        f"{point.tokens_per_s:,.0f}",
        f"{tflops / peak:.1%}" if peak else "needs --peak-tflops",
        f"{point.peak_bytes / GIB:.2f}",
        point.read(r"optimizer state (\w+)"),
        point.read(r"^recompute +(.*)$"),
    ]


def link_rows(options: argparse.Namespace, point: Point) -> Iterator[list[str]]:
    """What a rank receives for each unit in a step, beside the unit's share of the step's time."""
    weight_bytes = DTYPE_BYTES[point.read(r"^precision +weights (\w+)")]
    gradient_bytes = DTYPE_BYTES[point.read(r"^precision .*reduction (\w+)")]
    ms_per_flop = point.step_ms / point.flops_per_token(options.model)

    def row(name: str, received: float, compute_ms: float) -> list[str]:
        link_ms = received / (options.link_speed * 1e6)
        figures = [f"{figure:,.2f}" for figure in (received / 1e6, link_ms, compute_ms)]
        verdict = "yes" if link_ms <= compute_ms else "no"
        return [str(point.ranks), f"{point.seq_len:,}", "projection", name, *figures, verdict]

    total = 0.0
    for unit in point.units(options.model):
        foreign = unit.parameters * (point.ranks - 1) / point.ranks
        element_bytes = unit.gathers * weight_bytes + gradient_bytes
        received = options.grad_accum * foreign * element_bytes
        total += unit.count * received
        name = unit.name if unit.count == 1 else f"each of {unit.count} {unit.name}s"
        yield row(name, received, unit.flops_per_token * ms_per_flop)
    yield row("whole step", total, point.step_ms)


def print_notes(options: argparse.Namespace, points: Sequence[Point]) -> None:
    if points:
        device = points[0].read(r"^device +(.*)$")
        print(f"\n{options.model} on {device}: medians of {options.steps} steps.")
    if options.share_gpu:
        print("Shared GPU: all ranks took turns on one GPU. This says nothing of multi-GPU speed.")
    if not options.project_ranks:
        return
    print(
        "Projection: one rank's share ran on one device, with local copies in place of the "
        "collectives. These are not multi-GPU measurements.\n\n"
        f"Projected traffic at a stated {options.link_speed:g} GB/s into each rank:\n"
    )
    headings = ["Ranks", "Tokens", "Kind", "Unit", "MB", "Link ms", "Compute ms", "Link keeps up"]
    rows = (row for point in points if point.ranks > 1 for row in link_rows(options, point))
    print(*table(headings, rows), sep="\n")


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


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--trainer", default=str(Path(__file__).resolve().parents[1] / "build/bin/stepfuse-train"))
    add("--model", choices=WIDTHS, default="qwen3-8b")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--ranks", type=counts, default=[1], help="rank counts to run, as in 1,2,4,8")
    mode.add_argument("--project-ranks", type=counts, help="rank counts to project from one GPU")
    add("--share-gpu", action="store_true", help="put all ranks on one GPU")
    add("--seq-len", type=counts, default=[4096, 8192], help="lengths, as in 4096,8192")
    add("--grad-accum", type=count, default=1)
    add("--steps", type=count, default=5, help="steps to time")
    add("--untimed-steps", type=count, default=2, help="steps to take first")
    add("--peak-tflops", type=rate, help="one GPU's dense bf16 peak; known for A100, H100 and H200")
    add("--link-speed", type=rate, default=50, help="GB/s into each rank, for projections")
    options, extra = parser.parse_known_args()
    if options.share_gpu and options.project_ranks:
        parser.error("--share-gpu needs real ranks, not --project-ranks")
    if not Path(options.trainer).is_file():
        parser.error(f"there is no {options.trainer}; run `make`, or give --trainer")
    return options, extra


def main() -> int:
    options, extra = parse_arguments()
    headings = ["Ranks", "Tokens", "Kind", "Step ms", "Tokens/s per GPU", "Tokens/s", "MFU"]
    headings += ["Peak GiB per rank", "Optimizer state", "Recompute"]
    points: list[Point] = []
    faults: list[RunError] = []

    def rows() -> Iterator[list[str]]:
        for ranks in options.project_ranks or options.ranks:
            for seq_len in options.seq_len:
                cells = [str(ranks), f"{seq_len:,}", kind_of(options, ranks)]
                try:
                    points.append(measure(options, extra, ranks, seq_len))
                    cells += speed_cells(options, points[-1])
                except RunError as fault:
                    faults.append(fault)
                    cells.append(str(fault))
                yield cells + [""] * (len(headings) - len(cells))

    for line in table(headings, rows()):
        print(line, flush=True)
    print_notes(options, points)
    return 0 if all(isinstance(fault, OutOfMemoryError) for fault in faults) else 1


if __name__ == "__main__":
    sys.exit(main())
