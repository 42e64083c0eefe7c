"""Timing by the device's clock."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


class Mark:
    """The moment at which the device has done all that was queued before."""

    def __init__(self, device: str) -> None:
        self.seconds = time.perf_counter()
        self.event: Any = None
        if device == "cuda":
            self.event = torch.cuda.current_stream().record_event(
                torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
            )

    def reached(self) -> bool:
        return self.event is None or bool(self.event.query())

    def ms_until(self, later: "Mark") -> float:
        if self.event is None:
            return (later.seconds - self.seconds) * 1e3
        later.event.synchronize()
        return float(self.event.elapsed_time(later.event))


def intervals_ms(marks: Sequence[Mark]) -> list[float]:
    return [start.ms_until(end) for start, end in itertools.pairwise(marks)]


def sustained_ms(
    call: Callable[[], object], device: str, warm_up: int, repeats: int
) -> list[float]:
    """Times calls that follow each other with no pause, as in training."""
    for _ in range(warm_up):
        call()
    marks = [Mark(device)]
    for _ in range(repeats):
        call()
        marks.append(Mark(device))
    return intervals_ms(marks)


def queued_ms(
    phases: Sequence[Callable[[], object]], device: str, head_start_cycles: int
) -> tuple[list[float], bool]:
    """Times phases that are queued while the GPU spins, so that it never waits for the host.

    Also says whether that held. It does not if the spin is too short, or a phase synchronises.
    """
    if device == "cuda":
        torch.cuda._sleep(head_start_cycles)  # type: ignore[no-untyped-call]
    marks = [Mark(device)]
    for phase in phases:
        phase()
        marks.append(Mark(device))
    host_hidden = not marks[0].reached()
    return intervals_ms(marks), host_hidden
