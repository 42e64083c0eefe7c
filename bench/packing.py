"""Reports training speed on packed documents beside unbroken sequences, and what masking saves.

Flags that are not listed here go to stepfuse-train.
"""

import argparse
import itertools
import random
import re
import struct
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from report import table
from trainer_run import Run, RunError, count, parse_with_trainer_flags, train

MASKED_SHARE = 0.75
UNTIMED_STEPS = 2
SEQUENCES = 64  # enough that they pack about as tightly as a real file's
TRAINED_BIT = 1 << 31


def operator_ms(run: Run, prefix: str) -> float:
    rows = re.findall(rf"^{prefix}.*? \d+ +([\d.]+) +[\d.]+%", run.summary, re.MULTILINE)
    return sum(map(float, rows))


def loss_ms(run: Run) -> float:
    return operator_ms(run, "linear_cross_entropy_")


def cells(run: Run) -> list[str]:
    return [
        f"{run.median('step_ms'):,.1f}",
        f"{run.median('tokens_per_s'):,.0f}",
        f"{run.peak_gib:.2f}",
        f"{operator_ms(run, 'sdpa_'):,.1f}",
        f"{loss_ms(run):,.3f}",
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


def measure(options: argparse.Namespace, extra: Sequence[str]) -> Run:
    timed = range(UNTIMED_STEPS, UNTIMED_STEPS + options.steps)
    flags = {"--optimizer-state": options.optimizer_state, "--seq-len": options.seq_len}
    # One more step is profiled. It is not timed, since its events slow it down.
    flags["--steps"] = timed.stop + 1
    return train(options, flags, ["--profile", "--no-save", *extra], timed)


def measure_all(options: argparse.Namespace, extra: Sequence[str]) -> list[Run]:
    with tempfile.TemporaryDirectory() as folder:
        # With no --data, the trainer draws unbroken sequences of the same uniform tokens.
        measurements = [measure(options, extra)]
        vocab = int(measurements[0].read(r"vocabulary (\d+)"))
        data = Path(folder) / "tokens.bin"
        for masked in (0, MASKED_SHARE):
            write_documents(data, options, vocab, masked)
            measurements.append(measure(options, [*extra, "--data", str(data)]))
    return measurements


def print_report(options: argparse.Namespace, measurements: Sequence[Run]) -> None:
    unbroken, packed, masked = measurements
    names = ["Unbroken", "Packed", f"Packed, {MASKED_SHARE:.0%} masked"]
    headings = ["Data", "Step ms", "Tokens/s", "Peak GiB", "Attention ms", "Loss ms"]
    rows = ([name, *cells(run)] for name, run in zip(names, measurements, strict=True))
    print(table(headings, rows))

    device = unbroken.line("device")
    print(
        f"\n{options.model} on {device}: medians of {options.steps} steps, and operators from one "
        f"more. Sequences have {options.seq_len:,} tokens and documents about "
        f"{options.document_tokens:,}. Tokens/s leaves out padding.\n"
    )
    speed = packed.median("tokens_per_s") / unbroken.median("tokens_per_s")
    time = loss_ms(masked) / loss_ms(packed)
    print(f"- Packed documents train at {speed:.1%} of the unbroken speed.")
    print(f"- The masked loss takes {time:.1%} of its unmasked time.")


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--model", default="qwen3-8b", help="a preset or a Hugging Face folder")
    add("--optimizer-state", choices=["fp32", "bf16"], default="bf16")
    add("--seq-len", type=count, default=4096)
    add("--document-tokens", type=count, default=500, help="the mean; lengths vary by half of it")
    add("--steps", type=count, default=8, help="steps to time")
    return parse_with_trainer_flags(parser)


def main() -> None:
    options, extra = parse_arguments()
    try:
        print_report(options, measure_all(options, extra))
    except RunError as error:
        sys.exit(error.stderr.strip() or str(error))


if __name__ == "__main__":
    main()
