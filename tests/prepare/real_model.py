"""Runs a page's blocks of code, as they are written, on a model from the Hugging Face hub."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import get_hf_file_metadata, hf_hub_url

from preparing import REPOSITORY, install_commands

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINER = Path(os.environ.get("STEPFUSE_TRAIN", REPOSITORY / "build/bin/stepfuse-train"))


def available_model(names):
    reasons = []
    for name in names:
        try:
            get_hf_file_metadata(hf_hub_url(name, "model.safetensors"))
        except Exception as error:  # Refused, offline, or any of the HTTP client's own errors.
            reasons.append(f"{name} ({type(error).__name__})")
        else:
            return name
    give_up = pytest.fail if os.environ.get("STEPFUSE_REQUIRE_HUB") == "1" else pytest.skip
    return give_up(f"cannot download {' or '.join(reasons)}")


def run_blocks(blocks, folder):
    """What each block prints."""
    environment = install_commands(folder / "bin") | {"CUDA_VISIBLE_DEVICES": ""}
    environment["OMP_WAIT_POLICY"] = "passive"  # Spinning would starve tests that run beside it.
    (folder / "bin/stepfuse-train").symlink_to(TRAINER.resolve())
    printed = []
    for language, code in blocks:
        interpreter = {"sh": ["bash", "-e"], "python": [sys.executable]}[language]
        command = [*interpreter, "-c", code]
        result = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, timeout=1800
        )
        assert result.returncode == 0, code + result.stdout + result.stderr
        printed.append(result.stdout)
    return printed
