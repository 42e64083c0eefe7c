"""Makes a run's token files, and the choices that follow from them."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from stepfuse._command_line import InputError, row
from stepfuse.finetune._choices import Data, choose, longest_allowed, longest_usual
from stepfuse.finetune._flags import Flags, is_on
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

    @property
    def needs_checkpoint(self) -> bool:
        return "--export" in self.flags or is_on(self.flags, "--resume")


def prepare_run(request: Request, run: RunFolder, in_color: bool) -> None:
    """Prints the report, and records the choices."""
    max_length = request.max_length or longest_allowed(request.model, request.flags) + 1
    follows_seq_len = "--seq-len" in request.flags and not request.max_length
    limit = "--seq-len, which sets --max-length," if follows_seq_len else "--max-length"
    try:
        results = _prepare(request, run, max_length)
    except InputError as error:
        if follows_seq_len and "--max-length" in str(error):
            raise InputError(f"{error}\n{row('limit', f'{limit} is too small')}") from error
        raise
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
        print(*results[1].rows(as_validation=True), sep="\n")
    if any(each.report.counts[e] for each in results for e in (Event.TRUNCATED, Event.NO_ROOM)):
        size = request.flags["--seq-len"] if follows_seq_len else max_length
        print(row("limit", f"{limit} is {size}; a larger one keeps more"))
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
