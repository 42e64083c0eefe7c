"""Turns stepfuse-bench's JSON into Markdown tables."""

import argparse
import json
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tabulate import tabulate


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


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """In Markdown, with cells neither padded nor reformatted."""
    return tabulate(list(rows), headings, "github", stralign=None, disable_numparse=True)


def speeds(results: list[Result]) -> Iterator[str]:
    yield table(
        [*CASE_HEADINGS, "Spread", "GB/s", "Share of copy speed"],
        (
            [
                *result.cells(),
                f"{result.counters['spread']:.1%}",
                f"{result.counters['gb_per_s']:,.0f}",
                f"{result.share:.1%}",
            ]
            for result in results
        ),
    )


def arithmetic(results: list[Result]) -> Iterator[str]:
    yield "Attention's byte counts leave out the masked upper triangle of its inputs.\n"
    yield from speeds(results)


def headline(results: list[Result]) -> Iterator[str]:
    yield from speeds(results)
    mean = statistics.geometric_mean(result.share for result in results)
    yield f"\nGeometric mean of these {len(results)}: {mean:.1%}."


def sweep(results: list[Result]) -> Iterator[str]:
    yield "Percent of copy speed, bf16 / fp32. A * marks unaligned rows.\n"
    columns = list(dict.fromkeys((result.operator, result.direction) for result in results))

    def row(width: int) -> list[str]:
        at_width = [result for result in results if result.width == width]
        cells = (
            " / ".join(
                f"{100 * r.share:.0f}" for r in at_width if (r.operator, r.direction) == column
            )
            for column in columns
        )
        return [f"{width}{'' if at_width[0].aligned else '*'}", *cells]

    yield table(
        ["Width", *(" ".join(column) for column in columns)],
        map(row, sorted({result.width for result in results})),
    )


def ratios(results: list[Result], baseline: str) -> Iterator[str]:
    yield table(
        [*CASE_HEADINGS, f"{baseline} µs", f"Time / {baseline} time", "Workspace MiB"],
        (
            [
                *result.cells(),
                f"{result.counters['baseline_us']:,.1f}",
                f"{result.counters['times_baseline']:.3f}",
                f"{result.counters['workspace_mib']:,.0f}",
            ]
            for result in results
        ),
    )


def int8(results: list[Result]) -> Iterator[str]:
    products = [result for result in results if "tera_ops_per_s" in result.counters]
    if operands := [result for result in results if result not in products]:
        yield "Byte counts take each tensor once, though a call that balances reads it twice.\n"
        yield from speeds(operands)
    if products:
        yield "\nShapes are m x n x k for a product, and rows x outputs x inputs for a layer."
        yield "A layer's time includes quantising its weight, but not its x or dy.\n"
        yield table(
            [*CASE_HEADINGS, "TOP/s", "bf16 µs", "Speed-up"],
            (
                [
                    *result.cells(),
                    f"{result.counters['tera_ops_per_s']:,.0f}",
                    f"{result.counters['baseline_us']:,.1f}",
                    f"{1 / result.counters['times_baseline']:.2f}",
                ]
                for result in products
            ),
        )


def lora(results: list[Result]) -> Iterator[str]:
    yield "Shapes are rows x outputs x inputs x rank. The GEMM is the frozen weight's, in bf16."
    yield "An INT8 layer's time includes no quantising.\n"
    yield from ratios(results, "GEMM")


def flash_norm(results: list[Result]) -> Iterator[str]:
    found = {(result.shape, result.direction): result.counters for result in results}

    def cells(shape: str, direction: str) -> list[str]:
        if not (counters := found.get((shape, direction))):
            return [""] * 3
        times = (f"{counters[key]:,.1f}" for key in ("median_us", "baseline_us"))
        return [*times, f"{1 - counters['times_baseline']:+.1%}"]

    yield "Time saved is relative to a separate RMSNorm and matmul. Folding is not timed."
    yield "Shapes are rows x inputs x outputs.\n"
    beside = ["RMSNorm + matmul µs", "Time saved"]
    yield table(
        ["Shape", "Forward µs", *beside, "Backward µs", *beside],
        (
            [shape, *cells(shape, "forward"), *cells(shape, "backward")]
            for shape in dict.fromkeys(result.shape for result in results)
        ),
    )


def host_times(results: list[Result]) -> Iterator[str]:
    rows = ([result.operator, result.direction, result.cells()[-1]] for result in results)
    yield table(["Operator", "Pass", "Median µs"], rows)


SECTIONS: dict[str, tuple[str, Callable[[list[Result]], Iterator[str]]]] = {
    "headline": ("Headline cases", headline),
    "models": ("Shapes from real models", headline),
    "fused": ("Fused operators", speeds),
    "linear": ("Linear cross-entropy", partial(ratios, baseline="GEMMs")),
    "fp8": ("FP8 operands", speeds),
    "int8": ("INT8 operands and products", int8),
    "lora": ("LoRA layers", lora),
    "streaming": ("Further memory-bound operators", speeds),
    "arithmetic": ("Multi-token attention and batched matmul", arithmetic),
    "chunked": (
        "The tiled MLP, distillation and log-probabilities",
        partial(ratios, baseline="GEMMs"),
    ),
    "flash": ("FlashNorm", flash_norm),
    "sweep": ("Every width", sweep),
    "small": ("Small inputs", partial(ratios, baseline="Copy")),
    "host": ("Host time", host_times),
    "other": ("Other operators and layouts", speeds),
}


def report(run: dict[str, Any]) -> Iterator[str]:
    context = run["context"]
    yield f"{context['device']}; copy speed {float(context['copy_gb_per_s']):,.0f} GB/s."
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
