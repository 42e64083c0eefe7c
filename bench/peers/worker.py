"""A contender's process: it compiles, says that it is ready, then measures what it is sent."""

import argparse
import contextlib
import gc
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any, Protocol

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from peers.cases import Case
from peers.clock import synchronize
from peers.floor import Floor
from peers.kernels import Kernels
from peers.plan import Job, Row
from peers.results import FAILED, OUT_OF_MEMORY, fault
from peers.setups import engine_of
from trainer_run import GIB


class Bench(Protocol):
    def prepare(self, case: Case) -> None: ...
    def measure(self, case: Case) -> Row: ...


def _bench(job: Job, options: argparse.Namespace) -> Bench:
    if job.part == "kernels":
        return Kernels(job.contender, options)
    if job.contender == "floor":
        return Floor(options)
    # The others are spared the import of transformers.
    from peers.step import Step

    return Step(job.contender, options)


def _machine(device: str) -> dict[str, Any]:
    if device == "cpu":
        return {"card": "CPU"}
    card = torch.cuda.get_device_properties()
    cudnn = None
    # It raises if the cuDNN that was loaded is older than the one PyTorch was built with.
    with contextlib.suppress(RuntimeError):
        cudnn = torch.backends.cudnn.version()  # type: ignore[no-untyped-call]
    return {
        "card": card.name,
        "card_bytes": card.total_memory,
        "uuid": f"GPU-{card.uuid}",
        "cuda": torch.version.cuda,
        "cudnn": cudnn,
    }


def _release(device: str) -> None:
    gc.collect()
    if device == "cuda":
        # A workspace would keep alive the whole of the block that it was cut from.
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()


def _measure(bench: Bench, case: Case, device: str) -> Row:
    if device == "cuda":
        total = torch.cuda.get_device_properties().total_memory
        limit = case.memory_limit_gib * GIB if case.memory_limit_gib else total
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total))
        torch.cuda.reset_peak_memory_stats()
    try:
        return bench.measure(case)
    except torch.OutOfMemoryError as error:
        return fault(OUT_OF_MEMORY, str(error).partition(" GPU ")[0])
    except Exception as error:
        traceback.print_exc()
        return fault(FAILED, f"{type(error).__name__}: {error}")


def _usable(device: str) -> bool:
    """After some faults, every CUDA call in the process fails."""
    try:
        synchronize(device)
    except RuntimeError:
        return False
    return True


def serve(pipe: Connection, job: Job, options: argparse.Namespace, rank: int, store: str) -> None:
    """Prepares the job's cases. Each reply after the first is a row, and whether more can come."""
    device = options.device
    if device == "cuda":
        torch.cuda.set_device(rank)
    if job.ranks > 1:
        backend = "nccl" if device == "cuda" else "gloo"
        torch.distributed.init_process_group(backend, store, rank=rank, world_size=job.ranks)
    if engine_of(job.contender) == "compile":
        # Each shape is compiled apart, and past the limit PyTorch would run eagerly.
        torch._dynamo.config.recompile_limit = 256
    bench = _bench(job, options)

    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if device == "cuda" else contextlib.nullcontext():
        for case in job.cases:
            try:
                bench.prepare(case)
            except Exception as error:
                # A fault that is the contender's own recurs, and is recorded, in the measurement.
                print(f"{job.contender} will retry {case.name}: {error!s:.200}", file=sys.stderr)
            _release(device)
        synchronize(device)
        pipe.send(_machine(device))

        with contextlib.suppress(EOFError):
            while True:
                case = pipe.recv()
                _release(device)
                pipe.send((_measure(bench, case, device), _usable(device)))
