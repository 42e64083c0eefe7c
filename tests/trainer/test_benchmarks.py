"""bench/memory.py, bench/packing.py and bench/scaling.py, on the CPU."""

import json
import re
import sys

import pytest

from trainer_cli import BINARY, REPOSITORY, execute

PACKING = ["packing.py", "--seq-len", "128", "--document-tokens", "20"]


def benchmark(script, *flags):
    command = [sys.executable, str(REPOSITORY / "bench" / script), "--trainer", str(BINARY)]
    command += ["--model", "tiny", "--device", "cpu"]
    if script != "memory.py":
        command += ["--batch-size", "1", "--steps", "1"]
    return execute([*command, *flags])


def table_rows(result):
    assert result.returncode == 0, result.stderr
    return [line[2:-2].split(" | ") for line in result.stdout.splitlines() if line.startswith("| ")]


def test_packing_measures_three_cases_and_compares_them():
    result = benchmark(*PACKING)
    _, *rows = table_rows(result)
    assert [row[0] for row in rows] == ["Unbroken", "Packed", "Packed, 75% masked"]
    speeds, loss_ms = ([float(row[column].replace(",", "")) for row in rows] for column in (2, 5))

    speed, loss = re.findall(r"^- .* ([\d.]+)% of ", result.stdout, re.MULTILINE)
    assert float(speed) == pytest.approx(100 * speeds[1] / speeds[0], rel=0.01, abs=0.1)
    assert float(loss) == pytest.approx(100 * loss_ms[2] / loss_ms[1], rel=0.05, abs=0.1)


def test_packing_passes_on_the_trainers_refusal():
    result = benchmark(*PACKING, "--memory-budget", "1MiB")
    assert result.returncode == 1
    assert "does not fit" in result.stderr
    assert "Traceback" not in result.stderr


def test_memory_times_long_steps_less_often_and_goes_past_a_case_that_does_not_fit(tmp_path):
    cases = ["16 1 --optimizer-state int8", "16 0.001", "128 1 --lora-rank 4"]
    output = tmp_path / "memory.json"
    flags = ["--timed-tokens", "64", "--output", str(output), *(f"--case={c}" for c in cases)]
    result = benchmark("memory.py", *flags)
    assert result.returncode == 1
    assert "does not fit" in result.stderr

    short, unfit, long = json.loads(output.read_text())["rows"]
    assert "optimizer state int8" in short["output"]
    assert f"({long['peak_bytes']} bytes), of 1.00 GiB" in long["output"]
    assert unfit["status"] == "out of memory"
    assert f"| 16 | --optimizer-state int8 | 1 | {short['ms']:,.1f} | 4 after 2 |" in result.stdout
    assert f"| 128 | --lora-rank 4 | 1 | {long['ms']:,.1f} | 1 after 0 |" in result.stdout


def test_scaling_labels_projections_and_goes_past_out_of_memory():
    flags = ["--project-ranks", "1,4", "--seq-len", "8192,8", "--memory-budget", "64MiB"]
    rows = table_rows(benchmark("scaling.py", *flags))
    assert rows[1][:4] == ["1", "8,192", "measured", "out of memory"]
    assert rows[2][:3] == ["1", "8", "measured"]
    assert all(row[2] == "projection" for row in rows if row[0] == "4")
    per_rank, total = (float(cell.replace(",", "")) for cell in rows[4][4:6])
    assert total == pytest.approx(4 * per_rank, abs=3)
    # Three quarters of a block's 196,992 parameters, gathered twice and reduced once in fp32.
    assert rows[7][3:5] == ["each of 4 blocks", f"{196_992 * 0.75 * 12 / 1e6:.2f}"]
