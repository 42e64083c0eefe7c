"""Runs stepfuse-train, and shows its progress."""

import ctypes
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from threading import Thread
from typing import IO, Any, TextIO

from tqdm import tqdm

from stepfuse._command_line import InputError
from stepfuse._commands import PACKAGED_TRAINER, trainer_environment
from stepfuse._metrics import MetricsReader, Step
from stepfuse._tensorboard import EventFile
from stepfuse.finetune._flags import Flags, as_words
from stepfuse.finetune._run_folder import RunFolder

# Those on which the trainer saves and stops.
_STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.25
_PROGRESS_LINE = re.compile(r"step +\d+/\d+  loss ")
_RESUME_ADVICE = re.compile(r"; to go on, run the same command .*")


def _program() -> str:
    found = str(PACKAGED_TRAINER) if PACKAGED_TRAINER.exists() else shutil.which("stepfuse-train")
    if found is None:
        raise InputError("stepfuse-train is neither in this package nor on the PATH")
    return found


def trainer_help() -> str:
    command, environment = [_program(), "--help"], trainer_environment()
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise InputError(f"cannot run {command[0]}: {result.stderr.strip()}")
    return result.stdout


def run_trainer(flags: Flags, run: RunFolder) -> int | None:
    """Returns the signal that was passed on to it, if any. Exits if it fails."""
    sys.stdout.flush()
    with closing(_Watcher(run)) as watcher:
        process = subprocess.Popen(
            [_program(), *as_words(flags)],
            env=trainer_environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="backslashreplace",
            pass_fds=[run.lock_descriptor],
            # If this process is killed, the trainer saves and stops.
            preexec_fn=partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGTERM)),
        )
        with _passing_signals(process) as signals, _relaying(process):
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
                watcher.poll()
    if process.returncode < 0 and not signals:
        name = signal.Signals(-process.returncode).name
        raise InputError(f"the trainer was ended by {name}; the same command goes on with the run")
    if process.returncode > 0:
        sys.exit(process.returncode)
    return signals[0] if signals else None


@contextmanager
def _passing_signals(process: "subprocess.Popen[str]") -> Iterator[list[int]]:
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        process.send_signal(number)

    caught = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, pass_on) for number in caught}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def _relaying(process: "subprocess.Popen[str]") -> Iterator[None]:
    """Prints the trainer's lines above the bar. On an error here, lets the trainer save first."""
    pipes = [(process.stdout, sys.stdout), (process.stderr, sys.stderr)]
    threads = [Thread(target=_relay, args=pipe) for pipe in pipes]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        process.terminate()
        process.wait()
        for thread in threads:
            thread.join()


def _relay(pipe: IO[str], stream: TextIO) -> None:
    has_bar = stream.isatty() and sys.stderr.isatty()
    with pipe:
        for line in pipe:
            if has_bar and _PROGRESS_LINE.match(line):
                continue
            with suppress(OSError):  # Ctrl-C also ends a `tee`, and the trainer has yet to save.
                tqdm.write(_RESUME_ADVICE.sub("", line), file=stream, end="")
                stream.flush()


class _Watcher:
    """Follows the metrics, for TensorBoard and for a bar on a terminal."""

    def __init__(self, run: RunFolder) -> None:
        self._metrics, self._events = MetricsReader(run.metrics), EventFile(run.tensorboard)
        self._events.write(self._metrics.new_steps())
        self._latest: Step | None = None
        self._bar: Any = None

    def poll(self) -> None:
        self._events.write(self._new_steps())
        if self._latest is not None:
            self._show(self._latest)

    def close(self) -> None:
        self._events.close()
        if self._bar is not None:
            self._bar.close()

    def _new_steps(self) -> Iterator[Step]:
        for step in self._metrics.new_steps():
            self._latest = step
            yield step

    def _show(self, step: Step) -> None:
        if self._bar is None:
            total, done = step["total_steps"], step["step"]
            # With disable=None there is a bar only on a terminal.
            self._bar = tqdm(total=total, initial=done, unit="step", leave=False, disable=None)
        loss = "none" if step["loss"] is None else f"{step['loss']:.3f}"
        self._bar.set_postfix_str(f"epoch {step['epoch']:.1f}, loss {loss}", refresh=False)
        if step["step"] > self._bar.n:
            self._bar.update(step["step"] - self._bar.n)
