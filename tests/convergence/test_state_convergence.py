"""With 8-bit moments the trainer learns real text as well as it does with fp32 state."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import runners
from workload import LARGE_SHAPE, SHORT_RECIPE, SMALL_SHAPE, Recipe, Workload

SETTINGS = {
    "cpu": (SMALL_SHAPE, SHORT_RECIPE),
    "cuda": (LARGE_SHAPE, Recipe(steps=500, batch_size=16, seq_len=256, lr=1e-4, warmup_steps=100)),
}


# The trainer's default, and PyTorch's, at which the second moment moves by far less than a code.
@pytest.mark.parametrize("beta2", [0.95, 0.999])
def test_held_out_loss_is_within_half_a_percent_of_fp32_state(beta2, device, corpus, tmp_path):
    shape, recipe = SETTINGS[device]
    workload = Workload(tmp_path, shape, dataclasses.replace(recipe, beta2=beta2), device)
    workload.write(corpus)

    def train(state):
        return runners.train_with_trainer(workload, dtype="bf16", optimizer_state=state)

    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(train, ("fp32", "int8")))
    fp32, int8 = (np.mean(runners.held_out_losses(workload, run.weights)) for run in runs)
    print(f"beta2 {beta2}: fp32 state {fp32:.4f}, int8 state {int8:.4f} ({int8 / fp32 - 1:+.2%})")
    assert 0 < abs(int8 / fp32 - 1) <= 0.005
    assert int8 < runs[1].losses[0] - 1, "the run learnt too little"
