"""Starts, resumes or reports a run, by what its folder holds."""

import shlex
import sys
from collections import deque

from stepfuse._command_line import InputError, row
from stepfuse._metrics import MetricsReader
from stepfuse.finetune._data import Request, prepare_run
from stepfuse.finetune._ending import print_ending, print_export
from stepfuse.finetune._flags import Flags, is_on, number
from stepfuse.finetune._run_folder import RunFolder
from stepfuse.finetune._trainer import run_trainer

# An adapter's checkpoints are small, so a killed run need lose little.
_LORA_SAVE_MINUTES = "2"


def finetune(request: Request, run: RunFolder) -> None:
    """The folder must be claimed."""
    given = request.flags
    exports = "--export" in given
    if given.get("--export") == "best" and run.best_step is None:
        raise InputError(f"--export best: {run.path} {_why_no_best(run)}")
    merges = not request.full and is_on({"--merge": "true"} | given, "--merge")
    result = run.path / ("model" if request.full or merges else "adapter")
    written = {"result": result.name, "dtype": given.get("--export-dtype", "auto")}
    if run.record.get("written") == written and result.exists() and not exports:
        print(f"This run has finished, in {run.path}. To train it again, add --overwrite.")
        print_ending(run, result)
        return
    if run.has_export and not run.has_checkpoint:
        raise InputError(
            f"{run.path} has a finished run, and no checkpoint from which to export it again. Give "
            "the same --export-dtype and --merge as before, or pass --overwrite to train it again"
        )

    held_out = [run.validation_tokens] if request.validation_data else []
    if not (run.has_checkpoint and all(path.exists() for path in [run.tokens, *held_out])):
        prepare_run(request, run, in_color=sys.stdout.isatty())
    choices = " ".join(f"{name} {value}" for name, value in run.record["choices"].items())
    print(row("chose", choices or "nothing"), end="\n\n")
    flags = _trainer_flags(request, run)
    if exports or is_on(given, "--dry-run"):
        if stop_signal := run_trainer(flags, run):
            sys.exit(128 + stop_signal)
        if exports:
            step = run.best_step if given["--export"] == "best" else int(given["--export"])
            print_export(run, run.path / f"exports/step-{step:08}" / result.name)
        return

    run.update(written=None)
    print(row("watch", f"tensorboard --logdir {shlex.quote(str(run.tensorboard))}"), end="\n\n")
    stop_signal = run_trainer(flags, run)
    if not _has_ended(run, flags):
        spent = " or ".join(name for name in ("--overwrite", "--stop-after") if name in given)
        print(f"To go on, run the command again{f', with no {spent}' if spent else ''}.")
        sys.exit(128 + stop_signal if stop_signal else 0)
    if stop_signal:  # It may have come before the export was whole.
        sys.exit(128 + stop_signal)
    run.update(written=written)
    print_ending(run, result)


def _why_no_best(run: RunFolder) -> str:
    if not run.record["validates"]:
        return "held nothing out; train with --validation-fraction or --validation-data"
    return "has kept no best step; to keep one, train it again with --keep-best --overwrite"


def _trainer_flags(request: Request, run: RunFolder) -> Flags:
    given, record = request.flags, run.record
    flags: Flags = {
        "--model": str(request.model.folder),
        "--data": str(run.tokens),
        "--output": str(run.path),
        "--metrics": str(run.metrics),
        "--export-dtype": "auto",  # Or else a resume would take the checkpoint's.
        **record["choices"],
    }
    if request.validation_data:
        flags["--validation-data"] = str(run.validation_tokens)
    if run.has_checkpoint:
        flags["--resume"] = "true"
    if not request.full:
        validates = record["validates"] and number(given, "--validate-every") != 0
        keeps_best = validates and number(given, "--keep-checkpoints") != 0
        flags |= {"--merge": "true", "--keep-best": str(keeps_best).lower()}
        if "--save-every" not in given:
            flags["--save-minutes"] = _LORA_SAVE_MINUTES
        if request.model.hub_name:
            flags["--base-name"] = request.model.hub_name
    return flags | {k: v for k, v in given.items() if k not in ("--resume", "--overwrite")}


def _has_ended(run: RunFolder, flags: Flags) -> bool:
    last = deque(MetricsReader(run.metrics).new_steps(), maxlen=1)
    return last[0]["step"] == last[0]["total_steps"] if last else number(flags, "--steps") == 0
