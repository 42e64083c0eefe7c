"""Runs stepfuse-train as a user would, and reads what it writes."""

import json
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from reference.models import Tensors

REPOSITORY = Path(__file__).resolve().parents[2]
FIXTURES = Path(__file__).parent / "fixtures"
# Written by the first release, on two ranks. It must never be regenerated.
VERSION_1 = FIXTURES / "checkpoint-v1"
# With int8 optimizer state, on two ranks. Nor must this.
VERSION_2 = FIXTURES / "checkpoint-v2"
# With LoRA, on two ranks, from VERSION_2's model and text. Nor must this.
VERSION_2_LORA = FIXTURES / "checkpoint-v2-lora"
BINARY = Path(os.environ.get("STEPFUSE_TRAIN", REPOSITORY / "build/bin/stepfuse-train")).absolute()

MODEL_FILE = "model/model.safetensors"
ADAPTER_FILE = "adapter/adapter_model.safetensors"

# The models are tiny, so more threads only spin, and starve tests that run side by side.
THREADS = {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}

SMALL = {"model": "tiny", "device": "cpu", "seq_len": 8, "batch_size": 1}

# Each precision's flag, and its name in the log.
PRECISIONS = {"fp8": "FP8", "int8": "INT8", "int8_backward": "INT8 in the backward pass"}

Flags = dict[str, object]


def placed(device: str, ranks: int) -> Flags:
    if ranks == 1:
        return {"device": device}
    return {"device": device, "ranks": ranks} | ({"share_gpu": True} if device == "cuda" else {})


def divided(sequences: int, device: str, ranks: int = 1, grad_accum: int = 1) -> Flags:
    """Divides a step of that many sequences among ranks and micro-batches."""
    batch_size = sequences // (ranks * grad_accum)
    return placed(device, ranks) | {"batch_size": batch_size, "grad_accum": grad_accum}


def command_line(*words: str, **flags: object) -> list[str]:
    """seq_len=8 becomes `--seq-len 8`, and dry_run=True becomes `--dry-run`."""
    command = [str(BINARY), *words]
    for name, value in flags.items():
        command += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
    return command


def execute(command: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, env=os.environ | THREADS, capture_output=True, text=True, timeout=300, check=False
    )


def invoke(*words: str, **flags: object) -> subprocess.CompletedProcess[str]:
    return execute(command_line(*words, **flags))


def succeed(**flags: object) -> str:
    result = invoke(**flags)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def refusal(*words: str, **flags: object) -> str:
    """The message of a run that must fail, and not by crashing."""
    result = invoke(*words, **flags)
    assert result.returncode in (1, 2), result.stdout + result.stderr
    assert result.stderr.startswith("stepfuse-train: ")
    return result.stderr


def summary_row(log: str, label: str) -> str:
    match = re.search(rf"^{label} +(.*)$", log, re.MULTILINE)
    assert match, log
    return match[1]


def sequences_per_epoch(log: str) -> int:
    return int(re.findall(r"(\d+) sequences? an epoch", summary_row(log, "data"))[0])


def planned_bytes(**flags: object) -> int:
    memory = summary_row(succeed(dry_run=True, **flags), "memory")
    return int(re.findall(r"\((\d+) bytes\)", memory)[0])


@dataclass
class Trajectory:
    losses: list[float]
    grad_norms: list[float]
    weights: Tensors


@dataclass
class Run(Trajectory):
    log: str
    metrics: list[dict[str, Any]]
    model_folder: Path

    @property
    def adapter_folder(self) -> Path:
        return self.model_folder.with_name("adapter")

    @property
    def step_tokens(self) -> list[int]:
        """The tokens that each step's speed counts."""
        return [round(step["tokens_per_s"] * step["step_ms"] / 1000) for step in self.metrics]

    @property
    def validation_losses(self) -> dict[int, float]:
        return {step["step"]: step["val_loss"] for step in self.metrics if "val_loss" in step}


def read_metrics(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text("utf-8-sig").splitlines() if line.strip()]


def train(output: Path | None = None, **flags: object) -> Run:
    """With no `output`, it saves to a new folder inside the working one.

    With LoRA, the run's weights are its adapters.
    """
    output = output or Path(tempfile.mkdtemp(dir=Path.cwd()))
    metrics_path = output / "metrics.jsonl"
    log = succeed(output=output, metrics=metrics_path, **flags)
    metrics = read_metrics(metrics_path)
    lora = "; LoRA: " in summary_row(log, "model")
    return Run(
        losses=[step["loss"] for step in metrics],
        grad_norms=[step["grad_norm"] for step in metrics],
        weights=load_file(output / (ADAPTER_FILE if lora else MODEL_FILE)),
        log=log,
        metrics=metrics,
        model_folder=output / "model",
    )


def train_in_two_parts(stop_after: int, **flags: object) -> Run:
    output = Path(tempfile.mkdtemp(dir=Path.cwd()))
    succeed(output=output, metrics=output / "metrics.jsonl", stop_after=stop_after, **flags)
    return train(output, resume=True, **flags)
