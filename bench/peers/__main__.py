"""Gives the device to one contender after another."""

import argparse
import contextlib
import datetime
import importlib.metadata
import importlib.util
import os
import platform
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from peers import trainer
from peers.cases import Case
from peers.plan import ROOT, STEP_CONTENDERS, Job, Row, jobs, parse_arguments
from peers.processes import Worker, WorkerError
from peers.results import FAILED, INACCURATE, TIMED_OUT, UNAVAILABLE, Results, fault
from peers.setups import TRAINERS, engine_of

PACKAGES = ("torch", "triton", "transformers", "peft", "liger-kernel", "quack-kernels")
PEER_MODULES = {"liger": "liger_kernel", "quack": "quack"}


def output_of(*command: str) -> str | None:
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.strip()


def ask_driver(uuid: str | None, field: str) -> str | None:
    query = (f"--id={uuid}", f"--query-gpu={field}", "--format=csv,noheader,nounits")
    return output_of("nvidia-smi", *query) if uuid else None


def versions(options: argparse.Namespace) -> dict[str, str | None]:
    found: dict[str, str | None] = {
        "stepfuse": output_of(str(options.trainer.resolve()), "--version"),
        "commit": output_of("git", "-C", str(ROOT), "describe", "--always", "--dirty"),
        "python": platform.python_version(),
    }
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def library_path() -> str:
    """Has PyTorch's CUDA libraries first, so that all contenders use the same cuDNN and cuBLAS."""
    nvidia = importlib.util.find_spec("nvidia")
    roots = (nvidia and nvidia.submodule_search_locations) or []
    folders = [str(folder) for root in roots for folder in sorted(Path(root).glob("*/lib"))]
    return ":".join(filter(None, [*folders, os.environ.get("LD_LIBRARY_PATH")]))


def why_unavailable(job: Job, options: argparse.Namespace) -> str | None:
    if (
        job.part == "lora"
        and job.contender not in TRAINERS
        and not importlib.util.find_spec("peft")
    ):
        return "peft is not installed"
    module = PEER_MODULES.get(engine_of(job.contender))
    if module and not importlib.util.find_spec(module):
        return f"{module} is not installed"
    return "it needs a GPU" if module and options.device == "cpu" else None


class Run:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.started = time.monotonic()
        self.workers: dict[Job, Worker] = {}
        self.machine: Row = {}
        description = {
            "date": datetime.date.today(),
            "command": shlex.join(["python", "-m", "peers", *sys.argv[1:]]),
            "options": vars(options),
            "versions": versions(options),
            "machine": self.machine,
            "complete": False,
        }
        self.results = Results(options.output, description)

    def say(self, text: str) -> None:
        print(f"{time.monotonic() - self.started:4.0f} s  {text}", file=sys.stderr, flush=True)

    def record(self, job: Job, case: Case, figures: Row) -> Row:
        keys = ("forward_us", "backward_us", "ms")
        times = " ".join(f"{key} {figures[key]:,.1f}" for key in keys if key in figures)
        self.say(
            f"{job.contender}, {case.name}: {figures['status']}  {figures.get('reason', times)}"
        )
        return self.results.add(job, case, figures)

    def prepare(self, planned: list[Job]) -> None:
        """Waits for everyone, since a step's time depends on the load on the host."""
        self.workers = {job: Worker(job, self.options) for job in planned}
        for job, worker in self.workers.items():
            try:
                self.machine |= worker.await_ready()
                self.say(f"{job.contender} is ready for the {job.part} part")
            except WorkerError as error:
                self.say(f"{job.contender} could not prepare the {job.part} part: {error}")
        self.machine["driver"] = ask_driver(self.machine.get("uuid"), "driver_version")
        self.machine["power_limit_w"] = ask_driver(self.machine.get("uuid"), "power.limit")

    def take_turn(self, job: Job) -> None:
        rows: list[Row] = []
        lasting_fault = None
        for case in job.cases:
            if not lasting_fault and not self.workers[job].running:
                self.workers[job] = Worker(replace(job, cases=()), self.options)
                try:
                    self.machine |= self.workers[job].await_ready()
                except WorkerError as error:
                    lasting_fault = error.row
            try:
                figures = lasting_fault or self.workers[job].measure(case)
            except WorkerError as error:
                figures = error.row
                # A longer step would time out too, but kernels have nothing in common.
                if figures["status"] == TIMED_OUT and job.part in STEP_CONTENDERS:
                    lasting_fault = fault(TIMED_OUT, "it was not tried, after an earlier time-out")
            rows.append(self.record(job, case, figures))
        self.workers.pop(job).stop()
        self.discount_others([row for row in rows if "card_bytes" in row])

    def discount_others(self, rows: list[Row]) -> None:
        """What stays on the card when a contender has left belongs to those that still wait."""
        others_mib = ask_driver(self.machine.get("uuid"), "memory.used") if rows else None
        if others_mib and others_mib.isdigit():
            for row in rows:
                row["device_bytes"] = row["card_bytes"] - int(others_mib) * 2**20
            self.results.save()

    def measure_all(self) -> None:
        absent = {job: why_unavailable(job, self.options) for job in jobs(self.options)}
        self.prepare(
            [job for job, why in absent.items() if not why and job.contender not in TRAINERS]
        )
        for job, why in absent.items():
            if why:
                self.say(f"{job.contender} is left out of the {job.part} part: {why}")
                for case in job.cases:
                    self.results.add(job, case, fault(UNAVAILABLE, why))
            elif job.contender in TRAINERS:
                for case in job.cases:
                    self.record(job, case, trainer.measure(self.options, job.contender, case))
            else:
                self.take_turn(job)
        self.results.run |= {"complete": True, "seconds": round(time.monotonic() - self.started)}
        self.results.save()


def main() -> int:
    """Fails where stepfuse did. A peer's failure is a result."""
    options = parse_arguments(sys.argv[1:])
    if options.device == "cuda" and not output_of("nvidia-smi", "--list-gpus"):
        sys.exit("nvidia-smi finds no GPU. To try this without one, give --device cpu --model tiny")
    os.environ["LD_LIBRARY_PATH"] = library_path()
    # Several processes compile at once, and each would otherwise start a helper for every core.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(1, (os.cpu_count() or 1) // 4)))
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    run = Run(options)
    try:
        run.measure_all()
    finally:
        for worker in run.workers.values():
            worker.stop()
    run.say(f"wrote {options.output}")
    ours = (row for row in run.results.rows if row["contender"].startswith("stepfuse"))
    return int(any(row["status"] in (FAILED, TIMED_OUT, INACCURATE) for row in ours))


if __name__ == "__main__":
    sys.exit(main())
