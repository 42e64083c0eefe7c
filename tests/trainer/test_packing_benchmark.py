"""bench/packing.py, on the CPU."""

import os
import re
import subprocess
import sys

import pytest

from trainer_cli import BINARY, REPOSITORY, THREADS


def benchmark(*flags: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, str(REPOSITORY / "bench/packing.py"), "--trainer", str(BINARY)]
    command += ["--model", "tiny", "--device", "cpu", "--batch-size", "1", "--steps", "1"]
    command += ["--seq-len", "128", "--document-tokens", "20", *flags]
    return subprocess.run(
        command, env=os.environ | THREADS, capture_output=True, text=True, check=False
    )


def test_it_measures_three_cases_and_compares_them() -> None:
    result = benchmark()
    assert result.returncode == 0, result.stderr
    lines = result.stdout.splitlines()
    _, *rows = (line[2:-2].split(" | ") for line in lines if line.startswith("| "))
    assert [row[0] for row in rows] == ["Unbroken", "Packed", "Packed, 75% masked"]
    speeds, loss_ms = ([float(row[column].replace(",", "")) for row in rows] for column in (2, 5))

    speed, loss = re.findall(r"^- .* ([\d.]+)% of ", result.stdout, re.MULTILINE)
    assert float(speed) == pytest.approx(100 * speeds[1] / speeds[0], rel=0.01, abs=0.1)
    assert float(loss) == pytest.approx(100 * loss_ms[2] / loss_ms[1], rel=0.05, abs=0.1)


def test_it_passes_on_the_trainers_refusal() -> None:
    result = benchmark("--memory-budget", "1MiB")
    assert result.returncode == 1
    assert "does not fit" in result.stderr
    assert "Traceback" not in result.stderr
