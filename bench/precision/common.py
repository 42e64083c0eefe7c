"""What the experiments share: their options, their inputs, and a run of the trainer."""

import argparse
import json
import math
import os
import struct
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from precision import PRECISIONS, UNQUANTISED
from trainer_run import BUILT_TRAINER, RunError, train

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    trainer = os.environ.get("STEPFUSE_TRAIN", BUILT_TRAINER)
    add("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS, help="of the blocks")
    add("--trainer", type=Path, default=trainer, help="also set by STEPFUSE_TRAIN")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="where everything runs")
    return parser


def run_command(main: Callable[[], None]) -> None:
    disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        main()
    except RunError as error:
        sys.exit(error.stderr.strip() or str(error))
    except (OSError, ValueError) as error:
        sys.exit(str(error))


def model_folder(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


def load_model(folder: Path, dtype: str, device: str) -> torch.nn.Module:
    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPES[dtype])
    return model.to(device)


def first_tokens(text: Path, folder: Path, count: int) -> Tensor:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer.encode(text.read_text("utf-8"), add_special_tokens=False, verbose=False)
    if len(tokens) < count:
        raise ValueError(f"{text} has {len(tokens):,} tokens, and {count:,} are needed")
    return torch.tensor(tokens[:count])


def run_trainer(
    options: argparse.Namespace,
    folder: Path,
    precision: str,
    tokens: Tensor,
    flags: Mapping[str, object],
    steps: int,
) -> None:
    """Trains for `steps` steps that cover `tokens` once. The last token is only a target."""
    with tempfile.NamedTemporaryFile() as data:
        # An llm.c token file, as in docs/training.md.
        data.write(struct.pack("<3i1012x", 20240801, 7, len(tokens)))
        data.write(tokens.numpy().astype("<u4").tobytes())
        data.flush()
        flags = {"--data": data.name, "--seq-len": (len(tokens) - 1) // steps, **flags}
        extra = ["--overwrite", "--optimizer-state=fp32"]
        if precision != UNQUANTISED:
            extra.append(f"--{precision}")
        train(argparse.Namespace(**vars(options) | {"model": folder}), flags, extra, range(steps))


def relative_distance(actual: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    """In the L2 norm, with each side's tensors taken as one vector."""
    difference = size = 0.0
    for ours, exact in zip(actual, expected, strict=True):
        difference += (ours.double() - exact.double()).square().sum().item()
        size += exact.double().square().sum().item()
    return math.sqrt(difference / size)


def write_json(path: Path, value: Any) -> None:
    """Replaces the file in one move, so that an experiment can be stopped at any time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    partial.write_text(json.dumps(value, indent=1) + "\n")
    partial.replace(path)
