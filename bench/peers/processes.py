"""Starts a contender's processes, and survives whatever becomes of them."""

import argparse
import multiprocessing
import tempfile
import time
from multiprocessing.connection import wait
from typing import Any

from peers.cases import Case
from peers.plan import Job, Row
from peers.results import FAILED, TIMED_OUT, fault
from peers.worker import serve


class WorkerError(Exception):
    def __init__(self, status: str, reason: str) -> None:
        super().__init__(reason)
        self.row = fault(status, reason)


class Worker:
    """One process for each rank. Rank 0's figures are the ones reported."""

    def __init__(self, job: Job, options: argparse.Namespace) -> None:
        context = multiprocessing.get_context("spawn")
        self.options = options
        self.started = time.monotonic()
        self.running = True
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(job.ranks):
            ours, theirs = context.Pipe()
            arguments = (theirs, job, options, rank, f"file://{self.folder.name}/store")
            process = context.Process(target=serve, args=arguments)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def await_ready(self) -> dict[str, Any]:
        """Returns a description of the device."""
        machine: dict[str, Any] = self._reply(self.started + self.options.prepare_timeout)
        return machine

    def measure(self, case: Case) -> Row:
        reply: tuple[Row, bool] = self._reply(time.monotonic() + self.options.timeout, case)
        row, usable = reply
        if not usable:
            self.stop()
        return row

    def stop(self) -> None:
        self.running = False
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        self.folder.cleanup()

    def _reply(self, deadline: float, request: Case | None = None) -> Any:
        replies: dict[object, Any] = {}
        try:
            for pipe in self.pipes if request else []:
                pipe.send(request)
            while waiting := [pipe for pipe in self.pipes if pipe not in replies]:
                ready = wait(waiting, max(0, deadline - time.monotonic()))
                if not ready:
                    self.stop()
                    flag = "--timeout" if request else "--prepare-timeout"
                    raise WorkerError(TIMED_OUT, f"it needs a longer {flag}")
                replies |= {pipe: pipe.recv() for pipe in waiting if pipe in ready}
        except (EOFError, OSError):
            for process in self.processes:
                process.join(1)
            statuses = [process.exitcode for process in self.processes if process.exitcode]
            self.stop()
            raise WorkerError(FAILED, f"its process ended with status {statuses}") from None
        return replies[self.pipes[0]]
