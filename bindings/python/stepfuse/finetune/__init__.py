"""stepfuse-finetune: a data file to a tuned model, over stepfuse-prepare and stepfuse-train."""

import sys
from collections.abc import Sequence

from stepfuse._command_line import reporting_errors, require_packages

__all__ = ["main"]

_COMMAND = "stepfuse-finetune"
_PACKAGES = (
    *("transformers", "jinja2", "pydantic", "tqdm", "webencodings", "matplotlib", "tensorboardX"),
    *(["tomli"] if sys.version_info < (3, 11) else []),
)


def main(arguments: Sequence[str] | None = None) -> None:
    with reporting_errors(_COMMAND):
        require_packages(*_PACKAGES, extra="finetune")
        from stepfuse.finetune._cli import run_command  # It imports those optional packages.

        run_command(_COMMAND, sys.argv[1:] if arguments is None else arguments)
