"""With --fp8 the trainer learns real text as well as it does in bf16."""

import json
import os
from pathlib import Path

from fp8_experiment import SEEDS, draw, fp8_gap, run_experiment, run_of, table
from workload import Recipe, Shape

SETTINGS = {
    "cpu": (
        Shape(2, 64, 128, num_attention_heads=2, num_key_value_heads=1, head_dim=32),
        Recipe(steps=60, batch_size=4, seq_len=32, lr=1e-3, warmup_steps=10),
    ),
    "cuda": (
        Shape(4, 512, 3072, num_attention_heads=4, num_key_value_heads=2, head_dim=128),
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
