"""Reports training speed, model FLOPs utilisation and memory for several rank counts and lengths.

Flags that are not listed here go to stepfuse-train.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from report import table
from trainer_run import Run, RunError, count, counts, parse_with_trainer_flags, rate, train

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
    run: Run

    def units(self, model: str) -> list[Unit]:
        hidden, query_width = WIDTHS[model]
        layers = int(self.run.read(r"(\d+) layers"))
        matrix = int(self.run.read(r"vocabulary (\d+)")) * hidden
        tables = 1 if "(tied)" in self.run.summary else 2
        block = (int(self.run.read(r"(\d+) parameters")) - tables * matrix - hidden) // layers
        gathers = 1 if "kept for the backward pass" in self.run.summary else 2
        return [
            Unit("embedding", 1, matrix, 0, gathers=1),
            Unit("block", layers, block, 6 * (block + query_width * self.seq_len), gathers),
            Unit("head", 1, matrix + hidden, 6 * matrix, gathers=1),
        ]

    def flops_per_token(self, model: str) -> int:
        return sum(unit.count * unit.flops_per_token for unit in self.units(model))


def measure(options: argparse.Namespace, extra: Sequence[str], ranks: int, seq_len: int) -> Point:
    flags = {
        "--project-ranks" if options.project_ranks and ranks > 1 else "--ranks": ranks,
        "--seq-len": seq_len,
        "--grad-accum": options.grad_accum,
    }
    extra = [*extra, "--share-gpu"] if options.share_gpu else extra
    timed = range(options.untimed_steps, options.untimed_steps + options.steps)
    return Point(ranks, seq_len, train(options, flags, extra, timed))


def kind_of(options: argparse.Namespace, ranks: int) -> str:
    if ranks > 1 and options.project_ranks:
        return "projection"
    return "shared GPU" if ranks > 1 and options.share_gpu else "measured"


def speed_cells(options: argparse.Namespace, point: Point) -> list[str]:
    device = point.run.line("device")
    known_peak = next((tflops for name, tflops in PEAK_TFLOPS.items() if name in device), None)
    peak = options.peak_tflops or known_peak
    per_gpu = point.run.median("tokens_per_s") / (1 if options.share_gpu else point.ranks)
    tflops = per_gpu * point.flops_per_token(options.model) / 1e12
    return [
        f"{point.run.median('step_ms'):,.1f}",
        f"{per_gpu:,.0f}",
        f"{point.run.median('tokens_per_s'):,.0f}",
        f"{tflops / peak:.1%}" if peak else "needs --peak-tflops",
        f"{point.run.peak_gib:.2f}",
        point.run.read(r"optimizer state (\w+)"),
        point.run.line("recompute"),
    ]


def link_rows(options: argparse.Namespace, point: Point) -> Iterator[list[str]]:
    """What a rank receives for each unit in a step, beside the unit's share of the step's time."""
    weight_bytes = DTYPE_BYTES[point.run.read(r"^precision +weights (\w+)")]
    gradient_bytes = DTYPE_BYTES[point.run.read(r"^precision .*reduction (\w+)")]
    ms_per_flop = point.run.median("step_ms") / point.flops_per_token(options.model)

    def row(name: str, received: float, compute_ms: float) -> list[str]:
        link_ms = received / (options.link_speed * 1e6)
        figures = [f"{figure:,.2f}" for figure in (received / 1e6, link_ms, compute_ms)]
        keeps_up = "yes" if link_ms <= compute_ms else "no"
        return [str(point.ranks), f"{point.seq_len:,}", "projection", name, *figures, keeps_up]

    total = 0.0
    for unit in point.units(options.model):
        remote = unit.parameters * (point.ranks - 1) / point.ranks
        element_bytes = unit.gathers * weight_bytes + gradient_bytes
        received = options.grad_accum * remote * element_bytes
        total += unit.count * received
        name = unit.name if unit.count == 1 else f"each of {unit.count} {unit.name}s"
        yield row(name, received, unit.flops_per_token * ms_per_flop)
    yield row("whole step", total, point.run.median("step_ms"))


def print_notes(options: argparse.Namespace, points: Sequence[Point]) -> None:
    if points:
        device = points[0].run.line("device")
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
    print(table(headings, rows))


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--model", choices=WIDTHS, default="qwen3-8b")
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
    options, extra = parse_with_trainer_flags(parser)
    if options.share_gpu and options.project_ranks:
        parser.error("--share-gpu needs real ranks, not --project-ranks")
    return options, extra


def main() -> int:
    options, extra = parse_arguments()
    headings = ["Ranks", "Tokens", "Kind", "Step ms", "Tokens/s per GPU", "Tokens/s", "MFU"]
    headings += ["Peak GiB per rank", "Optimizer state", "Recompute"]
    points: list[Point] = []
    rows, failed = [], False
    try:
        for ranks in options.project_ranks or options.ranks:
            for seq_len in options.seq_len:
                print(f"Ranks: {ranks}, tokens: {seq_len:,}", file=sys.stderr)
                cells = [str(ranks), f"{seq_len:,}", kind_of(options, ranks)]
                try:
                    points.append(measure(options, extra, ranks, seq_len))
                    cells += speed_cells(options, points[-1])
                except RunError as error:
                    sys.stderr.write(error.stderr)
                    failed |= not error.out_of_memory
                    cells.append("out of memory" if error.out_of_memory else str(error))
                rows.append(cells + [""] * (len(headings) - len(cells)))
    finally:  # An interrupted sweep still shows what it measured.
        print(table(headings, rows))
    print_notes(options, points)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
