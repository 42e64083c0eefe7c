"""Times stepfuse-train."""

import argparse
import subprocess

from peers.cases import Case
from peers.plan import MODELS, Row, step_counts
from peers.results import (
    FAILED,
    LEARNING_RATE,
    LORA_ALPHA,
    OK,
    OUT_OF_MEMORY,
    TIMED_OUT,
    UNAVAILABLE,
    fault,
    summary,
)
from peers.setups import LORA_SETUPS, SETUPS
from trainer_run import RunError, train


def measure(options: argparse.Namespace, contender: str, case: Case) -> Row:
    setup = SETUPS[contender]
    flags = {
        "--ranks": options.ranks,
        "--seq-len": case.shape[0],
        "--batch-size": 1,
        "--dtype": "bf16",
        "--lr": LEARNING_RATE,
    }
    if contender in LORA_SETUPS:
        flags |= {"--lora-rank": options.lora_rank, "--lora-alpha": LORA_ALPHA}
    else:
        flags["--optimizer-state"] = setup.optimizer_state
    if case.memory_limit_gib:
        flags["--memory-budget"] = f"{int(case.memory_limit_gib * 1024)}MiB"
    precision = [f"--{setup.precision}"] if setup.precision else []
    extra = options.trainer_flags + precision
    warm_up, repeats = step_counts(options, case)
    try:
        run = train(options, flags, extra, range(warm_up, warm_up + repeats), options.timeout)
        recompute = run.line("recompute")
    except subprocess.TimeoutExpired:
        return fault(TIMED_OUT, "it needs a longer --timeout")
    except OSError as error:
        return fault(FAILED, str(error))
    except RunError as error:
        if precision and f"{precision[0]} needs a GPU" in error.stderr:
            return fault(UNAVAILABLE, error.stderr)
        return fault(OUT_OF_MEMORY if error.out_of_memory else FAILED, error.stderr or str(error))
    return {
        "status": OK,
        "layers": MODELS[options.model].layers,
        "recompute": recompute,
        **{key: run.steps[-1][key] for key in ("loss", "peak_bytes", "device_bytes")},
        **summary("ms", [step["step_ms"] for step in run.steps]),
        "command": run.command,
        "output": run.summary,
    }
