"""stepfuse-plot: draws the metrics files of stepfuse-train, or hands them to TensorBoard."""

import argparse
import math
import time
from array import array
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from stepfuse._command_line import InputError, replacing, reporting_errors, require_packages
from stepfuse._metrics import MetricsReader, Step, read_steps
from stepfuse._tensorboard import EventFile

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# For each key, its steps and its values.
Run = dict[str, tuple["array[float]", "array[float]"]]

_COMMAND = "stepfuse-plot"
_PANELS = {
    "loss": "Loss",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tokens_per_s": "Tokens a second",
}
_KEYS = (*_PANELS, "val_loss")
_MAX_MARKED_POINTS = 50
_FOLLOW_SECONDS = 1
# The trainer's metrics are fp32. Values near the fp64 limit would overflow inside matplotlib.
_LARGEST = float(np.finfo(np.float32).max)

# Identifies our own plots. A PDF has its metadata near its end, a PNG or SVG near its start.
_CREATOR = "Drawn by stepfuse-plot"
_CREATOR_KEYS = {"png": "Software", "svg": "Creator", "pdf": "Creator"}
_METADATA_BYTES = 1 << 14


def _add_step(run: Run, step: Step) -> None:
    if "initial_val_loss" in step:
        _add_step(run, {"step": 0, "val_loss": step["initial_val_loss"]})
    for key in run.keys() & step.keys():
        steps, values = run[key]
        steps.append(step["step"])
        # NaN leaves a gap in the line.
        value = step[key]
        values.append(value if value is not None and abs(value) <= _LARGEST else math.nan)


def read_run(path: Path) -> Run:
    run: Run = {key: (array("d"), array("d")) for key in _KEYS}
    for step in read_steps(path):
        _add_step(run, step)
    if not run["loss"][0]:
        raise InputError(f"{path}: holds no step with a loss")
    return run


def _marked_points(values: Sequence[float]) -> list[int]:
    """The points that get a marker: all of a short run, and any that has a gap on both sides."""
    shown = np.pad(np.isfinite(values), 1)
    is_alone = ~shown[:-2] & ~shown[2:]
    marked = shown[1:-1] & (is_alone | (len(values) <= _MAX_MARKED_POINTS))
    return list(np.flatnonzero(marked).tolist())


def _is_plot(path: Path) -> bool:
    with path.open("rb") as file:
        if file.peek(4).startswith(b"%PDF"):
            file.seek(max(path.stat().st_size - _METADATA_BYTES, 0))
        return _CREATOR.encode() in file.read(_METADATA_BYTES)


def draw(runs: dict[str, Run]) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(11, 7), dpi=120, layout="constrained")
    small = [key for key in _PANELS if key != "loss"]
    layout: Any = [["loss"] * len(small), small]
    panels = figure.subplot_mosaic(layout, height_ratios=[2, 1], sharex=True)
    for index, (name, run) in enumerate(runs.items()):
        color = f"C{index}"
        for key, axes in panels.items():
            style: Any = {"linewidth": 1, "marker": ".", "markevery": _marked_points(run[key][1])}
            axes.plot(*run[key], color=color, label=f"{name}: {key}", **style)
        if run["val_loss"][0]:
            panels["loss"].plot(*run["val_loss"], "o--", color=color, label=f"{name}: val_loss")
    for key, axes in panels.items():
        axes.set(title=_PANELS[key], xlabel="Step")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        axes.tick_params(labelbottom=True)
        axes.grid(alpha=0.3)
    # Without explicit handles, matplotlib would leave out a label that starts with an underscore.
    legend = panels["loss"].legend(handles=list(panels["loss"].lines), loc="upper right")
    for text in legend.get_texts():
        text.set_parse_math(False)  # A file's name may hold dollar signs.
    return figure


def _save(figure: "Figure", path: Path, kind: str) -> None:
    from matplotlib import rc_context

    # Rasterised in one piece, a long run's lines take gigabytes.
    with rc_context({"agg.path.chunksize": 10_000}):
        figure.savefig(path, format=kind, metadata={_CREATOR_KEYS[kind]: _CREATOR})


def write_plot(metrics: Sequence[Path], output: Path) -> None:
    with replacing(output, metrics, f"a plot of {_COMMAND}", _is_plot) as partial:
        figure = draw({str(path): read_run(path) for path in metrics})
        _save(figure, partial, output.suffix[1:].lower())


def _write_events(metrics: Path, folder: Path, follow: bool) -> None:
    if not follow:
        read_run(metrics)  # It explains a file that is missing or holds no metrics.
    reader = MetricsReader(metrics)
    with closing(EventFile(folder)) as events:
        events.write(reader.new_steps())
        while follow:
            time.sleep(_FOLLOW_SECONDS)
            events.write(reader.new_steps())


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog=_COMMAND, description=__doc__)
    add = parser.add_argument
    add("metrics", nargs="+", type=Path, help="one file for each run")
    add("-o", "--output", type=Path, metavar="FILE", help="a .png, .svg or .pdf")
    add("--tensorboard", type=Path, metavar="DIR", help="write one run as a TensorBoard event file")
    add("--follow", action="store_true", help="go on adding steps to the event file, until Ctrl-C")
    options = parser.parse_args(arguments)
    if not options.output and not options.tensorboard:
        parser.error("--output or --tensorboard is required")
    if options.output and options.output.suffix[1:].lower() not in _CREATOR_KEYS:
        parser.error(f"--output {options.output} must end in .png, .svg or .pdf")
    if options.tensorboard and len(options.metrics) > 1:
        parser.error("--tensorboard takes one metrics file; give each run a folder of its own")
    if options.follow and (options.output or not options.tensorboard):
        parser.error("--follow goes with --tensorboard alone")
    with reporting_errors(_COMMAND):
        if options.output:
            require_packages("matplotlib", "webencodings", extra="plot")
            write_plot(options.metrics, options.output)
            print(f"wrote {options.output}")
        if options.tensorboard:
            require_packages("tensorboardX", "webencodings", extra="plot")
            _write_events(options.metrics[0], options.tensorboard, options.follow)
            print(f"wrote {options.tensorboard}")


if __name__ == "__main__":
    main()
