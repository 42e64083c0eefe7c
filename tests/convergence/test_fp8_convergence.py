"""With --fp8 the trainer learns real text as well as it does in bf16."""

import json
import os
from pathlib import Path

from fp8_experiment import SEEDS, draw, fp8_gap, run_experiment, run_of, table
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
    (folder / f"{device}-fp8.json").write_text(json.dumps(record))
    draw(record, folder / f"{device}-fp8.png")

    for seed in SEEDS:
        assert 0 < abs(fp8_gap(record, seed)) <= 0.01, table(record)
        run = run_of(record, seed, "FP8")
        assert run["held_out_loss"] < run["losses"][0] - 1, "it learnt too little"
