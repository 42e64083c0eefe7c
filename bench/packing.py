"""Reports training speed on packed documents beside unbroken sequences, and what masking saves.

Flags that are not listed here go to stepfuse-train.
"""

import argparse
import itertools
import json
import random
import re
import statistics
import struct
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from report import table
from scaling import GIB, RunError, count

MASKED_SHARE = 0.75
UNTIMED_STEPS = 2
SEQUENCES = 64  # enough that they pack about as tightly as a real file's
TRAINED_BIT = 1 << 31


@dataclass(frozen=True)
class Measurement:
    log: str
    step_ms: float
    tokens_per_s: float
    peak_bytes: int

    def read(self, pattern: str) -> str:
        match = re.search(pattern, self.log, re.MULTILINE)
        if not match:
            raise RunError(f"the trainer's summary has nothing like {pattern!r}")
        return match[1]

    def operator_ms(self, prefix: str) -> float:
        rows = re.findall(rf"^{prefix}.*? \d+ +([\d.]+) +[\d.]+%", self.log, re.MULTILINE)
        return sum(map(float, rows))

    @property
    def loss_ms(self) -> float:
        return self.operator_ms("linear_cross_entropy_")

    def cells(self) -> list[str]:
        # The plain attention is made of other operators, so it has no row in the profile.
        attention_ms = self.operator_ms("attention_")
        return [
            f"{self.step_ms:,.1f}",
            f"{self.tokens_per_s:,.0f}",
            f"{self.peak_bytes / GIB:.2f}",
            f"{attention_ms:,.1f}" if attention_ms else "not fused",
            f"{self.loss_ms:,.3f}",
        ]


def write_documents(path: Path, options: argparse.Namespace, vocab: int, masked: float) -> None:
    """A token file, as in docs/token-files.md. Each document's start is masked, like a prompt."""
    generator = random.Random(0)
    mean = options.document_tokens
    lengths = [
        max(2, generator.randint(mean // 2, mean + mean // 2))
        for _ in range(1 + SEQUENCES * options.seq_len // mean)
    ]
    tokens = [
        generator.randrange(vocab) | (TRAINED_BIT if position > masked * (length - 1) else 0)
        for length in lengths
        for position in range(length)
    ]
    path.write_bytes(
        struct.pack("<8s2I3Q24x", b"SFTOKENS", 1, vocab - 1, len(lengths), 0, len(tokens))
        + struct.pack(f"<{len(tokens)}I", *tokens)
        + struct.pack(f"<{len(lengths) + 1}Q", 0, *itertools.accumulate(lengths))
    )


def measure(options: argparse.Namespace, extra: Sequence[str], folder: Path) -> Measurement:
    metrics = folder / "metrics.jsonl"
    flags = {
        "--model": options.model,
        "--device": options.device,
        "--optimizer-state": options.optimizer_state,
        "--seq-len": options.seq_len,
        "--steps": UNTIMED_STEPS + options.steps + 1,
        "--metrics": metrics,
    }
    words = [str(word) for flag in flags.items() for word in flag]
    command = [options.trainer, *words, "--profile", "--no-save", *extra]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RunError(result.stderr.strip() or f"failed with status {result.returncode}")
    # The last step is the profiled one, which its events slow down.
    timed = [json.loads(line) for line in metrics.read_text().splitlines()][UNTIMED_STEPS:-1]
    if len(timed) < options.steps:
        raise RunError("stopped early")
    if any(step["skipped"] for step in timed):
        raise RunError("updates were skipped, so the steps are not whole")
    return Measurement(
        result.stdout,
        step_ms=statistics.median(step["step_ms"] for step in timed),
        tokens_per_s=statistics.median(step["tokens_per_s"] for step in timed),
        peak_bytes=timed[-1]["peak_bytes"],
    )


def measure_all(options: argparse.Namespace, extra: Sequence[str]) -> list[Measurement]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # With no --data, the trainer draws unbroken sequences of the same uniform tokens.
        measurements = [measure(options, extra, folder)]
        vocab = int(measurements[0].read(r"vocabulary (\d+)"))
        data = folder / "tokens.bin"
        for masked in (0, MASKED_SHARE):
            write_documents(data, options, vocab, masked)
            measurements.append(measure(options, [*extra, "--data", str(data)], folder))
    return measurements


def print_report(options: argparse.Namespace, measurements: Sequence[Measurement]) -> None:
    unbroken, packed, masked = measurements
    names = ["Unbroken", "Packed", f"Packed, {MASKED_SHARE:.0%} masked"]
    headings = ["Data", "Step ms", "Tokens/s", "Peak GiB", "Attention ms", "Loss ms"]
    rows = ([name, *run.cells()] for name, run in zip(names, measurements, strict=True))
    print(*table(headings, rows), sep="\n")

    device = unbroken.read(r"^device +(.*)$")
    print(
        f"\n{options.model} on {device}: medians of {options.steps} steps, and operators from one "
        f"more. Sequences have {options.seq_len:,} tokens and documents about "
        f"{options.document_tokens:,}. Tokens/s leaves out padding.\n"
    )
    speed, time = packed.tokens_per_s / unbroken.tokens_per_s, masked.loss_ms / packed.loss_ms
    print(f"- Packed documents train at {speed:.1%} of the unbroken speed.")
    print(f"- The masked loss takes {time:.1%} of its unmasked time.")


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--trainer", default=str(Path(__file__).resolve().parents[1] / "build/bin/stepfuse-train"))
    add("--model", default="qwen3-8b", help="a preset or a Hugging Face folder")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--optimizer-state", choices=["fp32", "bf16"], default="bf16")
    add("--seq-len", type=count, default=4096)
    add("--document-tokens", type=count, default=500, help="the mean; lengths vary by half of it")
    add("--steps", type=count, default=8, help="steps to time")
    options, extra = parser.parse_known_args()
    if not Path(options.trainer).is_file():
        parser.error(f"there is no {options.trainer}; run `make`, or give --trainer")
    return options, extra


def main() -> None:
    options, extra = parse_arguments()
    try:
        print_report(options, measure_all(options, extra))
    except RunError as fault:
        sys.exit(str(fault))


if __name__ == "__main__":
    main()
