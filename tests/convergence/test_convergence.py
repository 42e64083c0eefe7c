"""The patched model and the trainer learn real text as transformers and PyTorch do.

An experiment is one test, so that its runs are made once however tests are spread over workers.
"""

import os
from pathlib import Path

import numpy as np
import pytest

from contenders import EXACT, Contender, Engine, Fault, Precision
from experiment import Experiment, run_experiment
from verdicts import Record, failures, judged_runs
from workload import LARGE_SHAPE, SHORT_RECIPE, SMALL_SHAPE, Recipe, Shape

FP32_RUNS = (
    Contender(Engine.PATCHED, Precision.FP32),
    Contender(Engine.TRAINER, Precision.FP32),
    Contender(Engine.PATCHED, Precision.FP32, Fault.WRONG_GRADIENT),
    Contender(Engine.TRAINER, Precision.FP32, Fault.NO_UPDATE),
)
BF16_RUNS = (
    Contender(Engine.PATCHED, Precision.FP32_STATE),
    Contender(Engine.TRAINER, Precision.FP32_STATE),
    Contender(Engine.PATCHED, Precision.NEAREST),
    Contender(Engine.TRAINER, Precision.STOCHASTIC),
    Contender(Engine.PATCHED, Precision.FP32_STATE, Fault.WRONG_GRADIENT),
    Contender(Engine.PATCHED, Precision.NEAREST, Fault.WRONG_GRADIENT),
    Contender(Engine.TRAINER, Precision.FP32_STATE, Fault.NO_UPDATE),
    Contender(Engine.TRAINER, Precision.STOCHASTIC, Fault.NO_UPDATE),
)

# The rates are low on purpose. At higher ones training is chaotic: any rounding grows until two
# sound runs are nearly as far apart as a sound and a faulty one.
EXPERIMENTS = (
    Experiment(
        "cpu-fp32",
        "cpu",
        Shape(2, 128, 384, num_attention_heads=4, num_key_value_heads=2, head_dim=32),
        Recipe(steps=60, batch_size=4, seq_len=128, lr=5e-4, warmup_steps=10),
        FP32_RUNS,
    ),
    Experiment("cpu-bf16", "cpu", SMALL_SHAPE, SHORT_RECIPE, BF16_RUNS),
    Experiment(
        "cuda-bf16",
        "cuda",
        LARGE_SHAPE,
        Recipe(steps=500, batch_size=16, seq_len=256, lr=1e-4, warmup_steps=100),
        BF16_RUNS,
    ),
)


@pytest.mark.parametrize("experiment", EXPERIMENTS, ids=lambda experiment: experiment.name)
def test_sound_runs_follow_pytorch_and_faulty_ones_are_caught(
    experiment, corpus, request, tmp_path
):
    if experiment.device == "cuda":
        request.getfixturevalue("cuda")
    path = Path(os.environ.get("STEPFUSE_CONVERGENCE_RECORDS", tmp_path), f"{experiment.name}.json")
    run_experiment(experiment, corpus).save(path)

    record = Record.load(path)
    found = failures(record)
    assert not found, "\n".join([f"from {path}:", *found])
    assert judged_runs(record) == list(experiment.judged)
    exact = record.outcomes[EXACT]
    assert len(exact.losses) == experiment.recipe.steps
    assert np.mean(exact.held_out_losses) < exact.losses[0] - 1, "the reference learnt too little"
