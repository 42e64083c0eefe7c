"""Draws the step's throughput and memory against sequence length."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from peers.plan import Row
from peers.results import OUT_OF_MEMORY
from peers.run_file import STEP_LABELS, RunFile, contenders
from peers.setups import INT8_STATE, PATCHED, QUANTIZED_PATCHES, QUANTIZED_TRAINERS, TRAINER
from trainer_run import GIB

LONGEST_LABEL_IN_FOUR_COLUMNS = 28
TRAINER_COLOR, PATCHED_COLOR = "#0053a0", "#56b4e9"
PRECISION_STYLES: dict[str, dict[str, Any]] = {
    "fp8": {"marker": "*", "markersize": 11, "linestyle": ":"},
    "int8": {"marker": "P", "markersize": 8, "linestyle": "--"},
    "int8-backward": {"marker": "<", "linestyle": "-."},
}
STYLES: dict[str, dict[str, Any]] = {
    TRAINER: {"color": TRAINER_COLOR, "marker": "o", "linewidth": 2.6, "zorder": 4},
    **{n: {"color": TRAINER_COLOR, **PRECISION_STYLES[p]} for n, p in QUANTIZED_TRAINERS.items()},
    INT8_STATE: {"color": TRAINER_COLOR, "marker": "o", "fillstyle": "none", "linewidth": 1},
    PATCHED: {"color": PATCHED_COLOR, "marker": "o", "linewidth": 2, "zorder": 3},
    **{n: {"color": PATCHED_COLOR, **PRECISION_STYLES[p]} for n, p in QUANTIZED_PATCHES.items()},
    "eager": {"color": "#8c8c8c", "marker": "v"},
    "compile": {"color": "#d55e00", "marker": "s"},
    "liger": {"color": "#009e73", "marker": "^"},
    "liger-checkpoint": {"color": "#cc79a7", "marker": "D"},
    "floor": {"color": "black", "linestyle": "--", "linewidth": 1, "marker": "_"},
}


def _draw_lines(axes: Axes, run: RunFile, key: str, height: Callable[[Row], float]) -> None:
    for name in contenders(run.steps):
        rows = [run.step(name, tokens) for tokens in run.lengths]
        heights = [height(row) if key in row else math.nan for row in rows]
        if any(key in row for row in rows) or any(r["status"] == OUT_OF_MEMORY for r in rows):
            axes.plot(run.lengths, heights, label=STEP_LABELS[name], **STYLES[name])
    axes.set_xscale("log", base=2)
    axes.set_xticks(run.lengths, [f"{tokens:,}" for tokens in run.lengths])
    axes.minorticks_off()
    axes.set_xlabel("Sequence length")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_out_of_memory(axes: Axes, run: RunFile, height: float) -> None:
    """`height` is a share of the axes'. Crosses at one length stand side by side."""
    for tokens in run.lengths:
        names = [n for n in STYLES if run.step(n, tokens)["status"] == OUT_OF_MEMORY]
        for place, name in enumerate(names):
            axes.plot(
                tokens * 1.07 ** (place - (len(names) - 1) / 2),
                height,
                marker="X",
                markersize=8,
                color=STYLES[name]["color"],
                transform=axes.get_xaxis_transform(),
                clip_on=False,
            )


def draw(run: RunFile, path: Path) -> None:
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    speed, memory = figure.add_subplot(121), figure.add_subplot(122)
    _draw_lines(speed, run, "ms", lambda row: row["tokens"] / row["ms"] * 1e3)
    _draw_lines(memory, run, "peak_bytes", lambda row: row["peak_bytes"] / GIB)
    speed.set_title("Tokens a second per GPU (higher is better)")
    speed.yaxis.set_major_formatter("{x:,.0f}")
    speed.set_ylim(0, speed.get_ylim()[1] * 1.03)
    memory.set_title("Peak allocated GiB per GPU (lower is better)")
    memory.set_ylim(0, memory.get_ylim()[1] * 1.12)
    _draw_out_of_memory(speed, run, 0.04)
    _draw_out_of_memory(memory, run, 0.97)
    if any(row["status"] == OUT_OF_MEMORY for row in run.steps):
        speed.plot([], [], "kX", markersize=8, label="Out of memory")

    ranks = run.options["ranks"]
    where = run.card if ranks == 1 else f"{ranks} x {run.card}"
    title = f"One training step of {run.options['model']} on {where}, in bf16 unless marked"
    limits = {row["tokens"]: row["memory_limit_gib"] for row in run.steps}
    for limit in sorted({limit for limit in limits.values() if limit}):
        lengths = ", ".join(f"{n:,}" for n in run.lengths if limits[n] == limit)
        title += f"\n(limited to {limit:g} GiB at {lengths} tokens)"
    figure.suptitle(title)
    handles, labels = speed.get_legend_handles_labels()
    columns = 4 if max(map(len, labels), default=0) <= LONGEST_LABEL_IN_FOUR_COLUMNS else 3
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
