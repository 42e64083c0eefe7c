"""The command line of stepfuse-prepare."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stepfuse._command_line import reporting_errors, require_packages
from stepfuse.prepare._forms import FORMS_IN_WORDS
from stepfuse.prepare._split import DEFAULT_FRACTION, DEFAULT_MAX_RECORDS

_COMMAND = "stepfuse-prepare"
# The trainer's default --seq-len plus one: a document's last token is only a target.
DEFAULT_MAX_LENGTH = 2048 + 1


def _template_variable(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    try:
        # Left as a string, Python's False would be true to a template.
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except (RecursionError, ValueError):
        return name, value


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=_COMMAND, description="Turns text and chats into a token file for stepfuse-train."
    )
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        type=Path,
        metavar="FILE",
        help=f"plain text, or JSON records with {FORMS_IN_WORDS}",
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
    add("--truncate-text", action="store_true", help="truncate texts too")
    add(
        "--validation-fraction",
        type=float,
        metavar="X",
        help=f"the share to hold out (default: {DEFAULT_FRACTION}, "
        f"up to {DEFAULT_MAX_RECORDS} records)",
    )
    add("--seed", type=int, default=0, metavar="N", help="picks the held-out records (default: 0)")
    add("--show", type=int, default=0, metavar="N", help="print N documents, trained tokens marked")
    add(
        "--template-variable",
        type=_template_variable,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="for the chat template, as in enable_thinking=false; may be repeated",
    )
    add(
        "--raw-completions",
        action="store_true",
        help='join "prompt" and "completion" strings with no chat template',
    )
    add(
        "--ignore-keys",
        type=_names,
        action="extend",
        default=[],
        metavar="KEY,...",
        help="pass over these keys of records and messages; may be repeated",
    )
    add(
        "--special-tokens",
        choices=["text", "tokens"],
        help="what a special token's text in the data stands for "
        "(default: text in a chat, and refused elsewhere)",
    )
    add(
        "--format",
        choices=["auto", "json", "text"],
        default="auto",
        help="of the input files (default: by each one's name and start)",
    )
    options = parser.parse_args(arguments)
    if options.max_length < 2:
        parser.error("--max-length must be at least 2")
    if not 0 <= (options.validation_fraction or 0) < 1:
        parser.error("--validation-fraction must be at least 0 and less than 1")
    if options.show < 0:
        parser.error("--show must be at least 0")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse_options(arguments)
    with reporting_errors(_COMMAND):
        require_packages(
            "transformers", "jinja2", "pydantic", "tqdm", "webencodings", extra="prepare"
        )
        from stepfuse.prepare._convert import convert  # It imports those optional packages.

        convert(options)
