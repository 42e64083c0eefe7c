"""Starts jobs of several ranks in the background, and finds their processes."""

import fcntl
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from trainer_cli import command_line

SETTINGS = {
    "OMP_NUM_THREADS": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
}
TIMEOUT_SECONDS = 90
ENDLESS = 10**6

Process = subprocess.Popen[bytes]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)


def pause(process: Process) -> None:
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


def mpirun(*arguments: str) -> list[str]:
    if not shutil.which("mpirun"):
        pytest.skip("there is no mpirun")
    return ["mpirun", *arguments]


def torchrun(ranks: int) -> list[str]:
    """The ranks meet at the port after torchrun's, so that one must be free too."""
    while True:
        port = free_port()
        with suppress(OSError), socket.create_server(("127.0.0.1", port + 1)):
            break
    flags = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", *flags, "--no-python"]


class Job:
    """Its processes are known by a variable that they all inherit."""

    def __init__(self, folder: Path, device: str = "cpu") -> None:
        self.folder = folder
        self.output = folder / "run"
        self.device = device
        self.port = free_port()
        self.mark = uuid.uuid4().hex
        self.metrics = folder / f"{self.mark}.jsonl"
        self.logs: dict[Process, Path] = {}

    def kill(self) -> None:
        for member in self.processes():
            with suppress(psutil.NoSuchProcess):
                member.kill()
        for process, log in self.logs.items():
            process.wait()
            print(log.read_text()[-3000:])

    def start(
        self, launcher: Sequence[str] = (), variables: dict[str, str] | None = None, **flags: object
    ) -> Process:
        defaults = {"model": "tiny", "device": self.device, "dtype": "fp32", "seq_len": 8}
        defaults |= {"batch_size": 1, "steps": 3, "metrics": self.metrics}
        defaults |= {"share_gpu": True} if self.device == "cuda" else {}
        command = [*launcher, *command_line(**defaults | flags)]
        environment = os.environ | SETTINGS | {"TEST_JOB": self.mark} | (variables or {})
        log = self.folder / f"{self.mark}-{len(self.logs)}.log"
        with log.open("w") as file:
            # A session of its own has no terminal, wherever the tests run.
            process = subprocess.Popen(
                command, env=environment, stdout=file, stderr=file, start_new_session=True
            )
        self.logs[process] = log
        return process

    def start_training(self, steps_taken: int = 1, **flags: object) -> Process:
        """A run that has taken that many steps, and does not end by itself."""
        process = self.start(steps=ENDLESS, **flags)
        self.await_steps(steps_taken)
        return process

    def start_rank(self, rank: int, of: int, **flags: object) -> Process:
        """With no launcher, so that nothing but the rank itself can end it."""
        variables = {"RANK": str(rank), "WORLD_SIZE": str(of)}
        return self.start(variables=variables, rendezvous=f"127.0.0.1:{self.port}", **flags)

    def start_ranks(self, count: int, **flags: object) -> list[Process]:
        return [self.start_rank(rank, of=count, **flags) for rank in range(count)]

    @contextmanager
    def held_in_training(self, **flags: object) -> Iterator[Process]:
        """A run that has taken a step and goes on after the block: its metrics find a full pipe."""
        os.mkfifo(self.metrics)
        pipe = os.open(self.metrics, os.O_RDWR)
        capacity = fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)
        os.write(pipe, bytes(capacity))
        process = self.start(**flags)
        wait_until(lambda: "\nstep " in self.logs[process].read_text(), "a step")
        yield process
        os.read(pipe, capacity)
        process.wait(TIMEOUT_SECONDS)
        os.close(pipe)

    def outcome(self, process: Process, *statuses: int) -> str:
        """What the process printed, once it has exited with one of the statuses."""
        status = process.wait(TIMEOUT_SECONDS)
        log = self.logs[process].read_text()
        assert status in statuses, log
        return log

    def assert_all_fail(self, processes: Sequence[Process], pattern: str) -> None:
        for process in processes:
            assert re.search(pattern, self.outcome(process, 1))

    def losses(self) -> list[float]:
        whole_lines = self.metrics.read_text().split("\n")[:-1] if self.metrics.exists() else []
        return [json.loads(line)["loss"] for line in whole_lines]

    def await_steps(self, count: int) -> None:
        """Waits for that many more steps."""
        step = len(self.losses()) + count

        def reached() -> bool:
            assert all(process.poll() is None for process in self.logs), "the job ended early"
            return len(self.losses()) >= step

        wait_until(reached, f"step {step}")

    def processes(self) -> list[psutil.Process]:
        """The live ones, each with its variables in `info`."""
        everything = psutil.process_iter(["environ"], ad_value={})
        return [each for each in everything if each.info["environ"].get("TEST_JOB") == self.mark]

    def listening_hosts(self) -> set[str]:
        """Where the job's processes accept TCP connections."""
        sockets = [each for process in self.processes() for each in process.net_connections("tcp")]
        return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}

    def signal_rank(self, rank: int, number: signal.Signals) -> None:
        ranks = {process.info["environ"].get("RANK"): process for process in self.processes()}
        ranks[str(rank)].send_signal(number)
