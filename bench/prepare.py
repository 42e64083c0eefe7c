"""Reports the time and memory that stepfuse-prepare takes for short chats, no two alike.

Flags that are not listed here go to stepfuse-prepare.
"""

import argparse
import csv
import json
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from report import table

WORDS = re.findall(r"\b[a-z]+\b", (Path(__file__).parents[1] / "README.md").read_text("utf-8"))

Chat = list[dict[str, str]]


def chats(count: int) -> Iterator[Chat]:
    """Every fifth has a system prompt and a second turn."""
    generator = random.Random(0)
    for number in range(count):
        roles = ["user", "assistant"] if number % 5 else ["system", *["user", "assistant"] * 2]
        texts = (" ".join(generator.choices(WORDS, k=generator.randint(4, 12))) for _ in roles)
        yield [
            {"role": role, "content": f"{text}."} for role, text in zip(roles, texts, strict=True)
        ]


def write(path: Path, count: int) -> None:
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"messages": list(chats(count))}), path)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([["messages"], *([json.dumps(c)] for c in chats(count))])
        else:
            file.writelines(json.dumps({"messages": chat}) + "\n" for chat in chats(count))


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(arguments: list[str]) -> list[str]:
    """Memory is the proportional set size of all processes, so shared pages count once."""
    start, cpu_before, peak = time.perf_counter(), children_cpu_seconds(), 0
    command = [sys.executable, "-m", "stepfuse.prepare", *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        parent = psutil.Process(process.pid)
        while process.returncode is None:
            with suppress(psutil.Error):
                processes = [parent, *parent.children()]
                peak = max(peak, sum(each.memory_full_info().pss for each in processes))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
    if process.returncode:
        sys.exit(process.returncode)
    seconds = time.perf_counter() - start, children_cpu_seconds() - cpu_before
    return [*(f"{each:.1f}" for each in seconds), f"{peak / 2**20:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chats", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument(
        "--kinds", nargs="+", choices=["jsonl", "parquet", "csv"], default=["jsonl"]
    )
    options, flags = parser.parse_known_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for kind in options.kinds:
            for count in options.chats:
                write(path := Path(folder, f"chats.{kind}"), count)
                files = [str(path), f"--model={options.model}", f"--output={folder}/out.tokens"]
                rows.append([kind, f"{count:,}", *measure([*files, *flags])])
    print(table(["File", "Chats", "Wall time (s)", "CPU time (s)", "Peak memory (MiB)"], rows))


if __name__ == "__main__":
    main()
