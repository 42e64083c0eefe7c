"""What to prepare and how, and the flags that say so."""

import argparse
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from stepfuse.prepare._forms import KEYS
from stepfuse.prepare._split import DEFAULT_FRACTION, DEFAULT_MAX_RECORDS

# The trainer's default --seq-len plus one: a document's last token is only a target.
DEFAULT_MAX_LENGTH = 2048 + 1
# One process reads the input and writes the tokens, and it cannot keep more workers busy.
DEFAULT_MAX_JOBS = 16


@dataclass(frozen=True)
class Options:
    """Each field is the flag of its name, which docs/data.md describes."""

    inputs: Sequence[Path]
    model: str
    output: Path
    max_length: int = DEFAULT_MAX_LENGTH
    seed: int = 0
    format: str = "auto"
    quotes: str | None = None
    columns: Sequence[tuple[str, str]] = ()  # A key, and the column that holds it.
    ignore_keys: Sequence[str] = ()
    skip_unsuitable: bool = False
    validation_fraction: float | None = None
    truncate_text: bool = False
    template_variable: Sequence[tuple[str, Any]] = ()
    raw_completions: bool = False
    special_tokens: str | None = None
    jobs: int | None = None

    def __post_init__(self) -> None:
        if self.max_length < 2:
            raise ValueError("--max-length must be at least 2")
        if not 0 <= (self.validation_fraction or 0) < 1:
            raise ValueError("--validation-fraction must be at least 0 and less than 1")
        if self.jobs is not None and self.jobs < 1:
            raise ValueError("--jobs must be at least 1")
        for key, _ in self.columns:
            if key not in KEYS:
                raise ValueError(
                    f"--columns must have one of {', '.join(KEYS)} before =, not {key}"
                )
        if any(len(set(side)) < len(side) for side in zip(*self.columns, strict=True)):
            raise ValueError("--columns must name each key and each column once")

    @classmethod
    def from_flags(cls, flags: argparse.Namespace, **changes: Any) -> "Options":
        """Takes the flags that are options, and then `changes`. Raises ValueError for a bad one."""
        names = {field.name for field in fields(cls)}
        return cls(**{k: v for k, v in vars(flags).items() if k in names} | changes)


def add_data_flags(parser: "argparse._ActionsContainer") -> None:
    """The flags that say how to read the data, for any command that prepares it."""
    add = parser.add_argument
    add(
        "--format",
        choices=["auto", "json", "parquet", "csv", "text"],
        default="auto",
        help="of the input files; csv includes TSV (default: by each one's name and start)",
    )
    add(
        "--quotes",
        choices=["csv", "text"],
        help="whether a quote that starts a cell encloses it, or is text "
        "(default: csv, but a TSV that could be either is refused)",
    )
    add(
        "--columns",
        type=_columns,
        action="extend",
        default=[],
        metavar="KEY=COLUMN,...",
        help="read columns of other names, as in prompt=title,completion=body; may be repeated",
    )
    add(
        "--ignore-keys",
        type=_names,
        action="extend",
        default=[],
        metavar="KEY,...",
        help="pass over these columns, or keys of records and messages; may be repeated",
    )
    add(
        "--skip-unsuitable",
        action="store_true",
        help="skip and count the records that would stop the command",
    )
    add(
        "--validation-fraction",
        type=float,
        metavar="X",
        help=f"the share to hold out (default: {DEFAULT_FRACTION}, "
        f"up to {DEFAULT_MAX_RECORDS} records)",
    )
    add("--truncate-text", action="store_true", help="truncate texts as well as chats")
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
        "--special-tokens",
        choices=["text", "tokens"],
        help="what a special token's text in the data stands for "
        "(default: text in a chat, and refused elsewhere)",
    )
    add(
        "--jobs",
        type=int,
        metavar="N",
        help=f"processes that tokenize (default: one for each core, up to {DEFAULT_MAX_JOBS})",
    )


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


def _columns(text: str) -> list[tuple[str, str]]:
    # A column's name may itself hold a comma.
    pairs = [each.partition("=") for each in re.split(r",(?=\s*\w+\s*=)", text)]
    if not all(column.strip() for _, _, column in pairs):
        raise argparse.ArgumentTypeError(f"expected KEY=COLUMN, not {text!r}")
    return [(key.strip(), column.strip()) for key, _, column in pairs]
