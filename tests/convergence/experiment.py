"""Makes an experiment's runs side by side, and gathers what they measured in one record."""

import dataclasses
import multiprocessing
import os
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

import runners
from contenders import EXACT, Contender
from reference.models import Tensors
from source_corpus import Corpus
from verdicts import Outcome, Record
from workload import Recipe, Shape, Workload


@dataclass(frozen=True)
class Experiment:
    name: str
    device: str
    shape: Shape
    recipe: Recipe
    judged: tuple[Contender, ...]

    @property
    def runs(self) -> list[Contender]:
        """The judged runs, after the PyTorch runs that they are compared with."""
        baselines = (baseline for run in self.judged for baseline in run.baselines)
        return list(dict.fromkeys((*baselines, *self.judged)))


def run_experiment(experiment: Experiment, corpus: Corpus) -> Record:
    """A run that raises is recorded as an error, and the others are kept."""
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload(Path(folder), experiment.shape, experiment.recipe, experiment.device)
        workload.write(corpus)
        # Eager PyTorch waits on the host, so runs that share a GPU end sooner than runs in turn.
        workers = min(len(experiment.runs), len(os.sched_getaffinity(0)))
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            futures = {run: pool.submit(train_and_score, workload, run) for run in experiment.runs}

        start = load_file(workload.start / "model.safetensors")
        record = Record(describe(experiment, corpus, start), {}, {})
        for run, future in futures.items():
            try:
                curves = future.result()
                record.outcomes[run] = Outcome(*curves, compare_changes(workload, run, start))
            except Exception:
                record.errors[run] = traceback.format_exc()
        return record


def final_weights(workload: Workload, run: Contender) -> Path:
    return workload.folder / f"{run.name}.safetensors"


def train_and_score(workload: Workload, run: Contender) -> tuple[list[float], ...]:
    transformers.logging.disable_progress_bar()
    torch.set_float32_matmul_precision("highest")
    result = runners.run(workload, run)
    save_file(result.weights, final_weights(workload, run))
    return result.losses, result.grad_norms, runners.held_out_losses(workload, result.weights)


def compare_changes(workload: Workload, run: Contender, start: Tensors) -> dict[str, float]:
    """All runs start alike, so two changes differ by what the final weights do."""
    actual, reference, exact = (
        load_file(final_weights(workload, other)) for other in (run, run.reference, EXACT)
    )
    return {
        name: float((actual[name].float() - reference[name]).norm() / (exact[name] - weight).norm())
        for name, weight in start.items()
    }


def describe(experiment: Experiment, corpus: Corpus, start: Tensors) -> dict:
    return {
        "device": torch.cuda.get_device_name() if experiment.device == "cuda" else "CPU",
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "parameters": sum(weight.numel() for weight in start.values()),
        "training_bytes": sum(map(len, corpus.training_files)),
        "shape": dataclasses.asdict(experiment.shape),
        "recipe": dataclasses.asdict(experiment.recipe),
    }
