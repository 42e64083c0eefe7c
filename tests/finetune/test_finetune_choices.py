"""What stepfuse-finetune chooses, for data of many sizes."""

from pathlib import Path

import numpy as np
import pytest

from stepfuse.finetune._choices import Data, choose
from stepfuse.finetune._model import Model


def choices(lengths, given=None, *, width=576, has_chats=True, full=False):
    data = Data(np.array(lengths), sum(lengths), has_chats)
    chosen = choose(data, Model(Path(), None, width, 8192), given or {}, 8193, full)
    return {name[2:]: float(value) for name, value in chosen.items()}


@pytest.mark.parametrize("length", [20, 56, 700, 6000])
@pytest.mark.parametrize("chats", [1, 50, 5000, 500_000])
def test_a_run_is_neither_too_short_to_learn_nor_needlessly_long(chats, length):
    chosen = choices([length] * chats)
    assert chosen["seq-len"] >= length - 1
    micro_batch = chosen["seq-len"] * chosen["batch-size"]
    assert micro_batch <= max(4096, chosen["seq-len"])
    steps = chosen["epochs"] * max(chats * length / (micro_batch * chosen["grad-accum"]), 1)
    assert steps >= 90 or chosen["epochs"] == 20
    assert steps <= 1500 or chosen["epochs"] == 1
    assert 1 <= chosen["warmup-steps"] <= min(steps / 8, 100)


@pytest.mark.parametrize(
    "given", [{}, {"--batch-size": 1}, {"--grad-accum": 8}, {"--ranks": 4}, {"--seq-len": 512}]
)
def test_a_step_keeps_its_size_around_a_given_flag(given):
    chosen = choices([56] * 500_000, {name: str(value) for name, value in given.items()})
    assert not {name[2:] for name in given} & chosen.keys()
    sizes = {"ranks": 1} | chosen | {name[2:]: value for name, value in given.items()}
    assert sizes["seq-len"] * sizes["batch-size"] * sizes["grad-accum"] * sizes["ranks"] == 16384


def test_a_long_text_does_not_set_the_length():
    assert choices([10_000], has_chats=False)["seq-len"] == 512


def test_the_rate_is_lower_for_a_wide_model_and_for_every_weight():
    assert choices([50], width=4096)["lr"] == 2.5e-4
    assert choices([50], width=4096, full=True)["lr"] == 2.5e-5
