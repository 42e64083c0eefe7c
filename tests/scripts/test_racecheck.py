"""scripts/racecheck.sh, on a stand-in for compute-sanitizer."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/racecheck.sh"
SUMMARY = "RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)"


def race(kernel):
    return [
        f"Error: Race reported between Write access at {kernel}+0x10",
        f"    and Read access at {kernel}+0x80 [4 hazards]",
        "",
    ]


@pytest.mark.parametrize(
    ("lines", "status", "passes"),
    [
        (["RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)"], 0, True),
        ([*race("nvjet_tst_64x8"), SUMMARY], 0, True),
        ([*race("cudnn_generated_fort_native_sdpa_sm90_flash"), SUMMARY], 0, True),
        ([*race("void stepfuse::sdpa::cudnn_scratch_kernel"), SUMMARY], 0, False),
        ([*race("nvjet_tst_64x8"), *race("void stepfuse::cuda::row_kernel"), SUMMARY], 0, False),
        (["Internal Sanitizer Error: it failed", SUMMARY], 0, False),
        ([SUMMARY], 1, False),
        ([], 0, False),
    ],
)
def test_only_hazards_within_nvidias_kernels_are_let_pass(tmp_path, lines, status, passes):
    report = "".join(f"========= {line}\n" for line in ["COMPUTE-SANITIZER", *lines])
    tool = tmp_path / "compute-sanitizer"
    tool.write_text(f"#!/bin/sh\ncat <<'END'\n{report}END\nexit {status}\n")
    tool.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = subprocess.run(
        [SCRIPT, "program"], env=environment, capture_output=True, text=True, check=False
    )
    assert (result.returncode == 0, result.stdout) == (passes, report)
