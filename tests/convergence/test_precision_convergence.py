"""In each 8-bit precision the trainer learns real text as well as it does in bf16."""

import itertools
import json
import os
from pathlib import Path

from precision_experiment import QUANTISED, SEEDS, draw, gap_to_bf16, run_experiment, run_of, table
from workload import LARGE_SHAPE, SHORT_RECIPE, SMALL_SHAPE, Recipe

SETTINGS = {
    "cpu": (SMALL_SHAPE, SHORT_RECIPE),
    "cuda": (
        LARGE_SHAPE,
        Recipe(steps=1000, batch_size=16, seq_len=256, lr=3e-4, warmup_steps=100),
    ),
}


def test_held_out_loss_is_within_a_hundredth_of_bf16(device, corpus, tmp_path):
    record = run_experiment(tmp_path, *SETTINGS[device], device, corpus)
    folder = Path(os.environ.get("STEPFUSE_CONVERGENCE_RECORDS", tmp_path))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{device}-precision.json").write_text(json.dumps(record))
    draw(record, folder / f"{device}-precision.png")

    for seed, precision in itertools.product(SEEDS, QUANTISED):
        assert 0 < abs(gap_to_bf16(record, seed, precision)) <= 0.01, table(record)
        run = run_of(record, seed, precision)
        assert run["held_out_loss"] < run["losses"][0] - 1, f"{precision} learnt too little"
