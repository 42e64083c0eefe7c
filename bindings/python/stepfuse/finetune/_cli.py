"""The command line of stepfuse-finetune, and the run that it stands for."""

import argparse
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

from stepfuse._command_line import InputError
from stepfuse.finetune._data import Request
from stepfuse.finetune._flags import Flags, is_on, split_flags
from stepfuse.finetune._model import Model
from stepfuse.finetune._run import finetune
from stepfuse.finetune._run_folder import Recipe, RunFolder, checksum
from stepfuse.finetune._trainer import trainer_help
from stepfuse.prepare import Options, add_data_flags, format_of, input_files

# The trainer has these too.
_OWN_FLAGS = ("--help", "--model", "--output", "--seed", "--validation-data")
_REFUSED_FLAGS = ("--data", "--metrics", "--no-save", "--project-ranks", "--version")
# These say where a run takes place and what it writes, and not what it learns.
_OUTSIDE_THE_RECIPE = (
    *("--device", "--memory-budget", "--recompute", "--deterministic", "--check-attention"),
    *("--rendezvous", "--share-gpu", "--timeout", "--keep-gathered", "--profile", "--dry-run"),
    *("--save-every", "--save-minutes", "--keep-checkpoints", "--keep-best", "--stop-after"),
    *("--merge", "--base-name", "--export", "--export-dtype", "--resume", "--overwrite"),
    *("--inputs", "--model", "--output", "--jobs"),
    *("--validate-every", "--poison-memory", "--debug-delay"),
)


def _parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=command,
        description="Tunes a Hugging Face model on a file of chats or text. Run again, it resumes.",
        epilog="Other flags go to the trainer, in place of what this command would choose: "
        "--epochs, --lr, --seq-len, --lora-rank and the rest of `stepfuse-train --help`. "
        "--dry-run prints the choices and stops. --overwrite starts again, and keeps the earlier "
        "run. --merge=false writes the adapter alone. --export best, added to a run's command, "
        "exports its best step; with --full, train with --keep-best for that.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "inputs", nargs="+", type=Path, metavar="FILE", help="JSON, Parquet, CSV, TSV or plain text"
    )
    add("--model", required=True, metavar="NAME|DIR", help="a Hugging Face hub name or folder")
    add("-o", "--output", type=Path, metavar="DIR", help="default: runs/FILE-MODEL")
    add("--full", action="store_true", help="train every weight, in place of LoRA adapters")
    add("--validation-data", type=Path, metavar="FILE", help="validate on this, and hold out none")
    add("--max-length", type=int, metavar="N", help="truncate chats (default: only outliers)")
    add("--seed", type=int, default=0, metavar="N", help="of the held-out records and the trainer")
    add_data_flags(parser.add_argument_group("reading the data"))
    return parser


def run_command(command: str, arguments: Sequence[str]) -> None:
    parser = _parser(command)
    given, rest = split_flags(arguments, trainer_help(), _OWN_FLAGS)
    own = parser.parse_intermixed_args(rest)
    try:
        _check(own, given)
        data = Options.from_flags(own, output=Path(), max_length=own.max_length or 2)
    except ValueError as error:
        parser.error(str(error))

    # Before the download, so that a mistake is found at once.
    checksums = _identity("the data", own.inputs, own.format)
    if own.validation_data:
        checksums |= _identity("--validation-data", [own.validation_data], own.format)
    model = Model.open(own.model)
    checksums["the model"] = checksum(model.files())
    changed = {
        "--" + name.replace("_", "-"): str(value)
        for name, value in vars(own).items()
        if value != parser.get_default(name)
    }
    recipe = {
        k: v for k, v in (changed | given).items() if k not in _OUTSIDE_THE_RECIPE
    } | checksums
    request = Request(
        model=model,
        data=replace(data, model=str(model.folder)),
        validation_data=own.validation_data,
        max_length=own.max_length,
        full=own.full,
        flags=given | {"--seed": str(own.seed)},
    )

    if is_on(given, "--dry-run"):
        _dry_run(request)
        return
    run = RunFolder(own.output) if own.output else _default_folder(request, recipe)
    if any(model.folder.resolve() == (run.path / name).resolve() for name in ("", "model")):
        raise InputError(f"--model {own.model} is in this run's way; choose another --output")
    if request.needs_checkpoint and not run.has_checkpoint:
        raise InputError(f"{run.path} has no checkpoint of a run with this data, model and flags")
    if is_on(given, "--overwrite") and run.has_results:
        with redirect_stdout(StringIO()):  # A mistake must not move the earlier run.
            _dry_run(request)
    try:
        run.claim(recipe, is_on(given, "--overwrite"))
        finetune(request, run)
    finally:
        run.release()


def _dry_run(request: Request) -> None:
    with TemporaryDirectory() as folder:
        run = RunFolder(Path(folder))
        try:
            run.claim({}, overwrite=False)
            finetune(replace(request, flags=request.flags | {"--dry-run": "true"}), run)
        finally:
            run.release()


def _check(own: argparse.Namespace, given: Flags) -> None:
    for name in given:
        if name in _REFUSED_FLAGS:
            raise ValueError(f"{name} is for stepfuse-train alone")
        if own.full and name.startswith("--lora-"):
            raise ValueError(f"--full excludes {name}")
    for name in ("--overwrite", "--dry-run"):
        if is_on(given, name) and (is_on(given, "--resume") or "--export" in given):
            raise ValueError(f"{name} excludes --resume and --export")
    if own.validation_data and own.validation_fraction:
        raise ValueError("--validation-data excludes --validation-fraction")
    if own.max_length == 0:
        raise ValueError("--max-length must be at least 2")


def _identity(name: str, inputs: Sequence[Path], file_format: str) -> Recipe:
    paths = input_files(inputs, file_format)
    for path in paths:
        if not path.is_file():
            raise InputError(f"{path} cannot be read twice; save it as a file")
    formats = " ".join(format_of(path, file_format) for path in paths)
    return {name: checksum(paths), f"the format of {name}": formats}


def _default_folder(request: Request, recipe: Recipe) -> RunFolder:
    stem = request.data.inputs[0].absolute().name.lstrip(".").partition(".")[0]
    usual = RunFolder(Path("runs", f"{stem[:100]}-{request.model.name[:100]}"))
    if run := RunFolder.with_recipe(usual.path, recipe):
        return run
    if request.needs_checkpoint and usual.has_checkpoint and usual.record:
        raise InputError(
            f"{usual.path} differs in {usual.differences(recipe)}; give the command that trained it"
        )
    if request.needs_checkpoint or is_on(request.flags, "--overwrite"):
        return usual
    run = RunFolder.first_free(usual.path)
    if run.path != usual.path and usual.record:
        print(f"{usual.path} differs in {usual.differences(recipe)}, so this run is {run.path}\n")
    return run
