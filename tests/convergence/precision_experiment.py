"""Trains in bf16 and in each 8-bit precision from two seeds, and reports their held-out losses.

As a program, it prints a record's table in Markdown and draws its loss curves.
"""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

import runners
from reporting import markdown_table, report, save_chart
from source_corpus import Corpus
from workload import Recipe, Shape, Workload

SEEDS = (0, 1)
QUANTISED = {"FP8": {"fp8": True}, "INT8": {"int8": True}, "INT8 backward": {"int8_backward": True}}
PRECISIONS = {"bf16": {}} | QUANTISED
COLOURS = dict(zip(PRECISIONS, ("black", "#d55e00", "#0072b2", "#009e73"), strict=True))
SMOOTHED_STEPS = 25


def run_experiment(folder: Path, shape: Shape, recipe: Recipe, device: str, corpus: Corpus) -> dict:
    """A seed sets the starting weights and the batches, which its runs share."""
    record = {
        "device": torch.cuda.get_device_name() if device == "cuda" else "CPU",
        "recipe": dataclasses.asdict(recipe),
        "runs": [],
    }
    with ThreadPoolExecutor(len(SEEDS) * len(PRECISIONS)) as pool:
        started = []
        for seed in SEEDS:
            seeded = dataclasses.replace(recipe, seed=seed)
            workload = Workload(folder / str(seed), shape, seeded, device)
            workload.write(corpus)
            for precision, flags in PRECISIONS.items():
                flags = flags | {"dtype": "bf16", "optimizer_state": "fp32"}
                future = pool.submit(runners.train_with_trainer, workload, **flags)
                started.append(({"seed": seed, "precision": precision}, workload, future))
    for run, workload, future in started:
        result = future.result()
        held_out = np.mean(runners.held_out_losses(workload, result.weights))
        record["runs"].append(run | {"losses": result.losses, "held_out_loss": held_out})
        record["parameters"] = sum(weight.numel() for weight in result.weights.values())
    return record


def run_of(record: dict, seed: int, precision: str) -> dict:
    (run,) = (r for r in record["runs"] if (r["seed"], r["precision"]) == (seed, precision))
    return run


def held_out_gap(run: dict, reference: dict) -> float:
    return run["held_out_loss"] / reference["held_out_loss"] - 1


def gap_to_bf16(record: dict, seed: int, precision: str) -> float:
    return held_out_gap(run_of(record, seed, precision), run_of(record, seed, "bf16"))


def title(record: dict) -> str:
    recipe = record["recipe"]
    return (
        f"Qwen3 of {record['parameters']:,} parameters, {recipe['steps']:,} steps of "
        f"{recipe['batch_size'] * recipe['seq_len']:,} bytes; {record['device']}"
    )


def table(record: dict) -> str:
    header = ["Seed", "bf16", *QUANTISED, "bf16 against the other seed's"]
    rows = []
    for seed, other in zip(SEEDS, reversed(SEEDS), strict=True):
        bf16 = run_of(record, seed, "bf16")
        between_seeds = held_out_gap(bf16, run_of(record, other, "bf16"))
        quantised = (
            f"{run_of(record, seed, name)['held_out_loss']:.4f} "
            f"({gap_to_bf16(record, seed, name):+.2%})"
            for name in QUANTISED
        )
        rows.append([seed, f"{bf16['held_out_loss']:.4f}", *quantised, f"{between_seeds:+.2%}"])
    return markdown_table(header, rows)


def draw(record: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    def smoothed(seed: int, precision: str) -> np.ndarray:
        window = np.full(SMOOTHED_STEPS, 1 / SMOOTHED_STEPS)
        return np.convolve(run_of(record, seed, precision)["losses"], window, "valid")

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    steps = np.arange(SMOOTHED_STEPS, record["recipe"]["steps"] + 1)
    for seed, dashes in zip(SEEDS, ("-", ":"), strict=True):
        for precision, colour in COLOURS.items():
            curve = smoothed(seed, precision)
            style = {"color": colour, "linestyle": dashes, "linewidth": 1}
            losses.plot(steps, curve, label=f"{precision}, seed {seed}", **style)
            if precision in QUANTISED:
                gaps.plot(steps, 100 * (curve / smoothed(seed, "bf16") - 1), **style)
    gaps.axhline(0, color="black", linewidth=0.6)
    losses.set(xlabel="step", ylabel=f"training loss, mean of {SMOOTHED_STEPS} steps")
    gaps.set(xlabel="step", ylabel="against the same seed in bf16, %")
    losses.legend(ncols=len(SEEDS), fontsize="small")
    save_chart(figure, title(record), path)


def load(path: Path) -> dict:
    return json.loads(path.read_text())


if __name__ == "__main__":
    report(__doc__, "a record of each precision's convergence", load, title, table, draw)
