"""stepfuse-prepare as a function and as a command. Importing them needs no optional package."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from stepfuse._command_line import reporting_errors, require_packages
from stepfuse.prepare._options import DEFAULT_MAX_LENGTH, Options, add_data_flags
from stepfuse.prepare._result import Result

_COMMAND = "stepfuse-prepare"


def prepare(options: Options) -> Result:
    """Writes the token file and prints nothing but progress. Raises InputError for bad input."""
    return _convert(options, held_out=set())


def prepare_apart(training: Options, validation: Options) -> tuple[Result, Result]:
    """Writes two token files, neither of them split. The first has no record of the second."""
    digests: set[bytes] = set()
    second = _convert(replace(validation, validation_fraction=0), held_out=set(), seen=digests)
    return _convert(replace(training, validation_fraction=0), held_out=digests), second


def _convert(options: Options, held_out: set[bytes], seen: set[bytes] | None = None) -> Result:
    require_packages("transformers", "jinja2", "pydantic", "tqdm", "webencodings", extra="prepare")
    from stepfuse.prepare._convert import convert  # It imports those optional packages.

    return convert(options, held_out, seen)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=_COMMAND, description="Turns text and chats into a token file for stepfuse-train."
    )
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="JSON, Parquet, CSV, TSV or plain text, or a folder of Parquet shards",
    )
    add("--model", required=True, metavar="DIR|NAME", help="a Hugging Face folder or hub name")
    add("-o", "--output", required=True, type=Path, metavar="FILE", help="the token file to write")
    add(
        "--max-length",
        type=int,
        default=DEFAULT_MAX_LENGTH,
        metavar="N",
        help="truncate chats to N tokens (default: %(default)s, which fits --seq-len 2048)",
    )
    add("--seed", type=int, default=0, metavar="N", help="picks the held-out records (default: 0)")
    add("--show", type=int, default=0, metavar="N", help="print N documents, trained tokens marked")
    add_data_flags(parser)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    flags = parser.parse_args(arguments)
    if flags.show < 0:
        parser.error("--show must be at least 0")
    try:
        options = Options.from_flags(flags)
    except ValueError as error:
        parser.error(str(error))
    with reporting_errors(_COMMAND):
        result = prepare(options)
        for sample in result.samples(flags.show, in_color=sys.stdout.isatty()):
            print(sample)
        print(*result.rows(), sep="\n")
