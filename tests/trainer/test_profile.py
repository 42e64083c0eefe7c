"""The table that --profile prints."""

import re

import pytest

from trainer_cli import train


def test_the_profile_covers_the_last_step_and_changes_no_result(device):
    flags = {"model": "tiny", "device": device, "dtype": "fp32", "seq_len": 24, "steps": 3}
    plain, profiled = train(**flags), train(profile=True, **flags)
    assert profiled.losses == plain.losses
    assert "TFLOP/s" not in plain.log

    rows = re.findall(r"^(\w+(?: \[.*\])?) +(\d+) +([\d.]+) +[\d.]+%", profiled.log, re.MULTILINE)
    calls = {label: int(count) for label, count, _ in rows}
    times = [float(milliseconds) for _, _, milliseconds in rows]
    assert calls["swiglu_backward"] == 4  # one step's, a block each
    assert calls["linear_cross_entropy_forward"] == 1
    assert any(label.startswith("matmul [192, 128, ") for label in calls)
    assert times == sorted(times, reverse=True)
    total = float(re.search(r"^total +([\d.]+)$", profiled.log, re.MULTILINE)[1])
    assert total == pytest.approx(sum(times), abs=0.001 * len(times))
