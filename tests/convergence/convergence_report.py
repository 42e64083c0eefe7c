"""Judges a convergence record again, prints its table in Markdown and draws its loss curves.

Exits with 1 if the record does not pass.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from contenders import EXACT, Contender, Engine, Fault
from reporting import markdown_table, report, save_chart
from verdicts import (
    LATE_STEPS,
    LOSS_MEASURES,
    WORST_STEP,
    Record,
    checks,
    failures,
    gaps,
    judged_runs,
    loss_differences,
)

COLOURS = {
    Engine.TRANSFORMERS: "#999999",
    Engine.PATCHED: "#0072b2",
    Engine.TRAINER: "#009e73",
    Fault.WRONG_GRADIENT: "#d55e00",
    Fault.NO_UPDATE: "#cc79a7",
}


def title(record: Record) -> str:
    setting, recipe = record.setting, record.setting["recipe"]
    return (
        f"Qwen3 of {setting['parameters']:,} parameters, {recipe['steps']} steps of "
        f"{recipe['batch_size'] * recipe['seq_len']:,} bytes; {setting['device']}, "
        f"PyTorch {setting['torch']}, transformers {setting['transformers']}"
    )


def table_row(record: Record, run: Contender) -> list[str]:
    cells = [run.name, f"{np.mean(record.outcomes[run].held_out_losses):.4f}"]
    if run == EXACT:
        return cells + [""] * 6
    measured = gaps(record, run)
    changes = record.outcomes[run].change_gaps
    # Qwen3's only vectors are its norms' weights.
    groups = [[measure] for measure in LOSS_MEASURES] + [
        [name for name in changes if ("norm" in name) == is_norm] for is_norm in (False, True)
    ]
    if run not in judged_runs(record):
        return cells + [f"{max(measured[name] for name in group):.2g}" for group in groups] + [""]

    by_measure = {check.measure: check for check in checks(record, run)}
    for group in groups:
        worst = max(
            (by_measure[name] for name in group),
            key=lambda check: (not check.passed, check.gap / check.bound),
        )
        cell = f"{worst.gap:.2g} / {worst.bound:.2g}"
        cells.append(cell if worst.passed else f"**{cell}**")
    passed = sum(check.passed for check in by_measure.values())
    return [*cells, f"{passed} of {len(by_measure)}"]


def table(record: Record) -> str:
    header = ["Run", "Held-out loss", "Worst step", "After warm-up", "Held out"]
    header += ["Matrices", "Norms", "Checks passed"]
    rows = [table_row(record, run) for run in record.outcomes]
    return markdown_table(header, rows)


def plot(axes: Axes, run: Contender, values: np.ndarray, label: str, **style: object) -> None:
    style = {"color": COLOURS[run.fault or run.engine], "linewidth": 0.8} | style
    axes.plot(np.arange(1, len(values) + 1), values, label=label, **style)


def draw_precision(record: Record, runs: list[Contender], above: Axes, below: Axes) -> None:
    """Runs of one precision: their losses above, and their gaps to the reference below."""
    reference, noise_baselines = runs[0].reference, runs[0].noise_baselines
    losses = record.outcomes[reference].losses
    plot(above, reference, losses, reference.name, color="black", linewidth=1.8)
    if noise_baselines:
        noise = np.abs([loss_differences(record, run) for run in noise_baselines]).max(0)
        plot(below, noise_baselines[0], noise, "PyTorch's own bf16 against fp32")
    for run in reversed(runs):  # sound runs come first, and go on top
        label = ", ".join(part.value for part in (run.engine, run.fault) if part)
        plot(above, run, record.outcomes[run].losses, label)
        plot(below, run, np.abs(loss_differences(record, run)), "", alpha=0.8)
    bounds = {check.measure: check.bound for check in checks(record, runs[0])}
    for measure, first_step, dashes, label in (
        (WORST_STEP, 1, "--", "bound on any step"),
        (LATE_STEPS, record.setting["recipe"]["warmup_steps"] + 1, ":", "bound on their RMS"),
    ):
        below.hlines(bounds[measure], first_step, len(losses), "black", dashes, label=label)

    above.set_title(runs[0].precision.value)
    below.set(xlabel="step", yscale="log", ylim=(1e-6 if noise_baselines else 1e-8, 10))
    above.legend(fontsize="small", loc="upper right", bbox_to_anchor=(1, 0.9))
    below.legend(fontsize="small", loc="lower right")


def draw(record: Record, path: Path) -> None:
    columns = {}
    for run in judged_runs(record):
        columns.setdefault(run.precision, []).append(run)
    if not columns:
        return
    figure = Figure(figsize=(max(4 * len(columns), 9), 6.5), layout="constrained")
    grid = figure.subplots(2, len(columns), sharex=True, sharey="row", squeeze=False)
    for runs, (above, below) in zip(columns.values(), grid.T, strict=True):
        draw_precision(record, runs, above, below)
    grid[0, 0].set_ylabel("training loss, nats a byte")
    grid[1, 0].set_ylabel("gap to the black curve")
    save_chart(figure, title(record), path)


def main() -> int:
    found = failures(report(__doc__, "a convergence record", Record.load, title, table, draw))
    for failure in found:
        print(failure, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
