"""Turns stepfuse-bench's JSON into Markdown tables, each with its target."""

import argparse
import json
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Result:
    group: str
    operator: str
    direction: str
    dtype: str
    shape: str
    counters: dict[str, Any]

    @property
    def share(self) -> float:
        return float(self.counters["share_of_copy"])

    @property
    def width(self) -> int:
        return int(self.shape.split("x")[-1])

    @property
    def aligned(self) -> bool:
        return self.width * (4 if self.dtype == "fp32" else 2) % 16 == 0

    def cells(self) -> list[str]:
        microseconds = f"{self.counters['median_us']:,.1f}"
        return [self.operator, self.direction, self.dtype, self.shape, microseconds]


CASE_HEADINGS = ["Operator", "Pass", "Dtype", "Shape", "Median µs"]


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    yield "| " + " | ".join(headings) + " |"
    yield "|" + "---|" * len(headings)
    for row in rows:
        yield "| " + " | ".join(row) + " |"


def marked(text: str, *, met: bool) -> str:
    return text if met else f"**{text}**"


def speed_table(results: list[Result], target: Callable[[Result], float]) -> Iterator[str]:
    yield from table(
        [*CASE_HEADINGS, "Spread", "GB/s", "Of copy"],
        (
            [
                *result.cells(),
                f"{result.counters['spread']:.1%}",
                f"{result.counters['gb_per_s']:,.0f}",
                marked(f"{result.share:.1%}", met=result.share >= target(result)),
            ]
            for result in results
        ),
    )


def speeds(results: list[Result], target: float) -> Iterator[str]:
    if target:
        yield f"Target: {target:.0%} of copy speed.\n"
    yield from speed_table(results, lambda _: target)


def streaming(results: list[Result]) -> Iterator[str]:
    yield "Target: 85% of copy speed, or 60% for sparsemax.\n"
    yield from speed_table(results, lambda r: 0.60 if r.operator == "sparsemax" else 0.85)


def arithmetic(results: list[Result]) -> Iterator[str]:
    yield "No target. Attention's bytes leave out what lies above the diagonal of its inputs.\n"
    yield from speeds(results, 0)


def headline(results: list[Result]) -> Iterator[str]:
    yield from speeds(results, 0.90)
    mean = statistics.geometric_mean(result.share for result in results)
    verdict = marked(f"{mean:.1%}", met=mean >= 0.95)
    yield f"\nGeometric mean of these {len(results)}: {verdict} (target 95%)."


def sweep(results: list[Result]) -> Iterator[str]:
    yield "Percent of copy speed, bf16 / fp32. Target: 75, or 50 on unaligned rows (*).\n"
    columns = list(dict.fromkeys((result.operator, result.direction) for result in results))

    def row(width: int) -> list[str]:
        at_width = [result for result in results if result.width == width]
        cells = (
            " / ".join(
                marked(f"{100 * r.share:.0f}", met=r.share >= (0.75 if r.aligned else 0.50))
                for r in at_width
                if (r.operator, r.direction) == column
            )
            for column in columns
        )
        return [f"{width}{'' if at_width[0].aligned else '*'}", *cells]

    yield from table(
        ["Width", *(" ".join(column) for column in columns)],
        map(row, sorted({result.width for result in results})),
    )


def ratios(
    results: list[Result],
    baseline: str,
    target: Callable[[Result], float | None],
    most_workspace_mib: int = 640,
) -> Iterator[str]:
    """A case with no target for its time has none for its workspace."""

    def row(result: Result) -> list[str]:
        ratio, workspace = result.counters["times_baseline"], result.counters["workspace_mib"]
        bound = target(result)
        return [
            *result.cells(),
            f"{result.counters['baseline_us']:,.1f}",
            marked(f"{ratio:.3f}", met=bound is None or ratio <= bound),
            "" if bound is None else f"{bound:.2f}",
            marked(f"{workspace:,.0f}", met=bound is None or workspace <= most_workspace_mib),
        ]

    headings = [*CASE_HEADINGS, f"{baseline} µs", "Ratio", "Target", "Workspace MiB"]
    yield from table(headings, map(row, results))


def chunked(results: list[Result]) -> Iterator[str]:
    most_mib = 1536
    yield f"The distillation loss may take {most_mib:,} MiB of workspace.\n"
    yield from ratios(
        results, "GEMMs", lambda r: 1.2 if r.operator == "linear_jsd" else None, most_mib
    )


def flash_norm(results: list[Result]) -> Iterator[str]:
    found = {(result.shape, result.direction): result.counters for result in results}

    def cells(shape: str, direction: str) -> list[str]:
        if not (counters := found.get((shape, direction))):
            return [""] * 3
        times = (f"{counters[key]:,.1f}" for key in ("median_us", "baseline_us"))
        return [*times, f"{1 - counters['times_baseline']:+.1%}"]

    yield "The gain is the share of RMSNorm and matmul's time that is saved, with folding left out."
    yield "Shapes are rows x inputs x outputs.\n"
    beside = ["Norm and matmul µs", "Gain"]
    yield from table(
        ["Shape", "Forward µs", *beside, "Backward µs", *beside],
        (
            [shape, *cells(shape, "forward"), *cells(shape, "backward")]
            for shape in dict.fromkeys(result.shape for result in results)
        ),
    )


def host_times(results: list[Result]) -> Iterator[str]:
    yield "Target: under 10 µs a call.\n"
    yield from table(
        ["Operator", "Pass", "Median µs"],
        (
            [r.operator, r.direction, marked(r.cells()[-1], met=r.counters["median_us"] < 10)]
            for r in results
        ),
    )


def linear_target(result: Result) -> float:
    return 1.6 if result.direction == "small_workspace" else 1.1


SECTIONS: dict[str, tuple[str, Callable[[list[Result]], Iterator[str]]]] = {
    "headline": ("Headline cases", headline),
    "fused": ("Fused operators", lambda results: speeds(results, 0.90)),
    "linear": ("Linear cross-entropy", lambda results: ratios(results, "GEMMs", linear_target)),
    "fp8": ("FP8 factors", lambda results: speeds(results, 0)),
    "streaming": ("Further operators that are bound by memory", streaming),
    "arithmetic": ("Multi-token attention and batched matmul", arithmetic),
    "chunked": ("The tiled MLP and the distillation loss", chunked),
    "flash": ("FlashNorm", flash_norm),
    "sweep": ("Every width", sweep),
    "small": ("Small inputs", lambda results: ratios(results, "Copy", lambda _: 1.3)),
    "host": ("Host time", host_times),
    "other": ("Other operators and layouts", lambda results: speeds(results, 0)),
}


def report(run: dict[str, Any]) -> Iterator[str]:
    context = run["context"]
    yield f"{context['device']}; copy speed {float(context['copy_gb_per_s']):,.0f} GB/s."
    yield "Targets are for a Hopper GPU, and figures in bold miss theirs."
    results = []
    for entry in run["benchmarks"]:
        group, operator, direction, dtype, shape, *_ = entry["name"].split("/")
        if entry.get("error_occurred"):
            yield f"\nFailed: {operator} {direction} {dtype} {shape}: {entry['error_message']}"
        else:
            results.append(Result(group, operator, direction, dtype, shape, entry))
    for group, (title, section) in SECTIONS.items():
        if chosen := [result for result in results if result.group == group]:
            yield f"\n### {title}\n"
            yield from section(chosen)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="written by stepfuse-bench --benchmark_out")
    path = parser.parse_args().json
    try:
        print("\n".join(report(json.loads(path.read_text()))))
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"cannot read {path} as stepfuse-bench's output: {error!r}")


if __name__ == "__main__":
    main()
