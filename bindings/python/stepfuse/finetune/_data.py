"""Makes a run's token files, and the choices that follow from them."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from stepfuse._command_line import row
from stepfuse.finetune._choices import Data, choose, longest_allowed, longest_usual
from stepfuse.finetune._flags import Flags
from stepfuse.finetune._model import Model
from stepfuse.finetune._run_folder import RunFolder
from stepfuse.prepare import Event, Options, Result, prepare, prepare_apart


@dataclass(frozen=True)
class Request:
    """What the command line asks for."""

    model: Model
    data: Options  # Its output and max_length are yet to be set.
    validation_data: Path | None
    max_length: int | None
    full: bool
    flags: Flags  # The trainer's.


def prepare_run(request: Request, run: RunFolder, in_color: bool) -> None:
    """Prints the report, and records the choices."""
    max_length = request.max_length or longest_allowed(request.model, request.flags) + 1
    results = _prepare(request, run, max_length)
    data = _survey(results)
    if data.has_chats and not request.max_length and "--seq-len" not in request.flags:
        usual = longest_usual(data) + 1
        if usual < min(data.lengths.max(), max_length):
            max_length = usual
            results = _prepare(request, run, max_length)
            data = _survey(results)

    print(*results[0].samples(1, in_color))
    print(*results[0].rows(), sep="\n")
    if request.validation_data:
        print(f"\nTo validate on, from {request.validation_data}:")
        print(*(line for line in results[1].rows() if not line.startswith("validation")), sep="\n")
    if any(each.report.counts[e] for each in results for e in (Event.TRUNCATED, Event.NO_ROOM)):
        print(row("limit", f"--max-length is {max_length}; a larger one keeps more"))
    run.update(
        choices=choose(data, request.model, request.flags, max_length, request.full),
        validates=bool(request.validation_data or results[0].validation.documents),
    )


def _prepare(request: Request, run: RunFolder, max_length: int) -> list[Result]:
    options = replace(request.data, output=run.tokens, max_length=max_length)
    if not request.validation_data:
        return [prepare(options)]
    held_out = replace(options, inputs=[request.validation_data], output=run.validation_tokens)
    return list(prepare_apart(options, held_out))


def _survey(results: list[Result]) -> Data:
    kinds = (Event.CHAT, Event.RAW_COMPLETION)
    return Data(
        lengths=np.concatenate([each.document_lengths() for each in results]),
        training_tokens=results[0].training.tokens,
        has_chats=any(each.report.counts[kind] for each in results for kind in kinds),
    )
