"""Draws each precision's speed against its gradient error. Needs no GPU."""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from peers.chart import STYLES
from peers.plan import Row
from peers.run_file import LABELS, PRECISION_LABELS, RunFile
from peers.setups import QUANTIZED_TRAINERS, TRAINER
from precision import UNQUANTISED
from trainer_run import count

BASE = "compile"
# For each contender that is timed, the engine and the precision whose error stands for it.
METHODS = {BASE: ("pytorch", UNQUANTISED), TRAINER: ("trainer", UNQUANTISED)} | {
    contender: ("trainer", precision) for contender, precision in QUANTIZED_TRAINERS.items()
}


@dataclass(frozen=True)
class Point:
    contender: str
    speedup: float
    # By model, text, length and device.
    errors: dict[tuple[str, ...], float]


def points(run: RunFile, rows: list[Row], tokens: int) -> Iterator[Point]:
    """The timed steps keep all else in bf16, so the errors are those measured that way too."""
    errors: dict[tuple[str, str], dict[tuple[str, ...], float]] = defaultdict(dict)
    for row in rows:
        if row["dtype"] == "bf16":
            inputs = tuple(row[key] for key in ("model", "text", "tokens", "device"))
            errors[row["engine"], row["precision"]][inputs] = row["error"]
    shared = set.intersection(*(set(errors[method]) for method in METHODS.values()))
    if not shared:
        raise ValueError("no model and text were measured in bf16 with every precision")

    for contender, method in METHODS.items():
        speedup = run.step_ratio("ms", BASE, contender, tokens)
        if speedup is None:
            raise ValueError(f"{contender} was not timed beside {BASE} at {tokens:,} tokens")
        yield Point(contender, speedup, {key: errors[method][key] for key in shared})


def draw(run: RunFile, rows: list[Row], tokens: int, path: Path) -> None:
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.add_subplot()
    drawn = list(points(run, rows, tokens))
    for point in drawn:
        style, errors = STYLES[point.contender], point.errors.values()
        ends = min(errors), max(errors)
        axes.hlines(point.speedup, *ends, color=style["color"], linewidth=2.6, alpha=0.35)
        centre = statistics.fmean(errors), point.speedup
        axes.plot(*centre, marker=style["marker"], markersize=10, color=style["color"])
        engine, precision = METHODS[point.contender]
        name = LABELS[TRAINER if engine == "trainer" else BASE]
        label = PRECISION_LABELS.get(precision, f"{name}, bf16")
        axes.annotate(label, centre, (0, 9), textcoords="offset points", ha="center")
    axes.margins(0.12)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter("{x:.0%}")
    axes.set_xlabel("Gradient error against fp32 (lower is better)")
    axes.set_ylabel(f"Speed over {LABELS[BASE]} (higher is better)")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)

    models = sorted({Path(model).name for model, *_ in drawn[0].errors})
    figure.suptitle(
        f"Speed: one training step of {run.options['model']} at {tokens:,} tokens on {run.card}\n"
        f"Error: mean and range over texts, for {' and '.join(models)}",
        fontsize="medium",
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("speeds", type=Path, help="the JSON that `make bench-peers` wrote")
    add("errors", type=Path, help="the JSON that `make bench-gradient-error` wrote")
    add("chart", type=Path, help="a .png or .svg file to draw to")
    add("--tokens", type=count, default=4096, help="the length of the timed step")
    options = parser.parse_args()
    try:
        rows = json.loads(options.errors.read_text())
        draw(RunFile(options.speeds), rows, options.tokens, options.chart)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot draw {options.speeds} against {options.errors}: {error!r}")


if __name__ == "__main__":
    main()
