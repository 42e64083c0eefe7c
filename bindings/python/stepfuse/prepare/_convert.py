"""The pipeline: input files to rows, to documents, to a token file and a report."""

import os
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from tempfile import TemporaryFile

from tqdm import tqdm

from stepfuse._command_line import InputError, replacing
from stepfuse.prepare._batches import Outcome, batched, outcomes
from stepfuse.prepare._columns import Columns
from stepfuse.prepare._documents import DocumentMaker
from stepfuse.prepare._errors import located
from stepfuse.prepare._files import input_files
from stepfuse.prepare._inputs import read_rows
from stepfuse.prepare._model_files import load_tokenizer
from stepfuse.prepare._options import DEFAULT_MAX_JOBS, Options
from stepfuse.prepare._records import Text
from stepfuse.prepare._report import Event, Report
from stepfuse.prepare._result import Result
from stepfuse.prepare._row import Row
from stepfuse.prepare._split import Splitter
from stepfuse.prepare._token_file import is_token_file, write_token_file
from stepfuse.prepare._tokenizer import Tokenizer
from stepfuse.prepare._workers import ordered_map


def convert(options: Options, held_out: set[bytes], seen: set[bytes] | None = None) -> Result:
    """Trains no record whose digest is in `held_out`, and adds each record's to `seen`."""
    # Before the slow part, so that a mistake is found at once.
    paths = input_files(options.inputs, options.format)
    with (
        replacing(options.output, paths, "a token file", is_token_file) as unfinished,
        # Beside the output, since the system's temporary folder may be in memory.
        TemporaryFile(dir=unfinished.parent) as tokens,
        TemporaryFile(dir=unfinished.parent) as index,
    ):
        pretrained, identity = load_tokenizer(options.model)
        with located(f"--model {options.model}"):
            tokenizer = Tokenizer(pretrained)
        splitter = Splitter(tokens, index, options.validation_fraction, options.seed)
        report = _Reading(options, tokenizer, splitter).read(paths)
        report.counts[Event.COPY] = splitter.split(held_out)
        if seen is not None:
            seen |= splitter.digests()
        splits = splitter.documents(validation=False), splitter.documents(validation=True)
        training, validation = write_token_file(unfinished, *splits, identity)
        if not training.documents:
            names = ", ".join(map(str, options.inputs))
            raise InputError(f"{names}: nothing to train on: every record is in --validation-data")
    return Result(options.output, training, validation, report, tokenizer)


class _Reading:
    """Gives the splitter the documents of all input files, in order."""

    def __init__(self, options: Options, tokenizer: Tokenizer, splitter: Splitter) -> None:
        self._options, self._splitter = options, splitter
        self._maker = DocumentMaker(tokenizer, options)
        self._columns = Columns(options.columns, options.ignore_keys)
        self._report = Report()

    def read(self, paths: list[Path]) -> Report:
        input_bytes = sum(path.stat().st_size for path in paths)
        # With disable=None there is a bar only on a terminal.
        with tqdm(total=input_bytes, unit="B", unit_scale=True, leave=False, disable=None) as bar:
            rows = chain.from_iterable(
                read_rows(path, self._options, self._columns, self._report, bar.update)
                for path in paths
            )
            for are_files, run in groupby(rows, key=lambda row: isinstance(row.value, Text)):
                if are_files:
                    self._add_text_files(run)
                else:
                    self._add_records(run)
        if self._splitter.is_empty:
            names = ", ".join(map(str, self._options.inputs))
            reasons = self._report.rows() if self._report.counts else []
            raise InputError("\n".join([f"{names}: nothing to train on", *reasons]))
        return self._report

    def _add_text_files(self, rows: Iterable[Row]) -> None:
        """Such a file may be larger than memory, so it is streamed by this process."""
        for row in rows:
            events: list[Event] = []
            with located(row.location):
                self._splitter.add_record(self._maker.documents(row.value, events), is_file=True)
            self._report.add_record(row.location, events, ())

    def _add_records(self, rows: Iterable[Row]) -> None:
        jobs = self._options.jobs or min(len(os.sched_getaffinity(0)), DEFAULT_MAX_JOBS)
        work = partial(outcomes, self._maker, self._columns)
        with closing(ordered_map(work, batched(rows), jobs)) as results:
            for outcome in chain.from_iterable(results):
                self._add(outcome)

    def _add(self, outcome: Outcome) -> None:
        if outcome.error is None:
            self._report.add_record(outcome.location, outcome.events, outcome.skipped_keys)
            self._splitter.add_record(([each] for each in outcome.documents), is_file=False)
        elif self._options.skip_unsuitable:
            self._report.add_unsuitable(outcome.location, outcome.error)
        elif "--ignore-keys" in outcome.error:  # Skipping would lose every record with that key.
            raise InputError(f"{outcome.location}: {outcome.error}")
        else:
            hint = "To skip and count such records, give --skip-unsuitable."
            raise InputError(f"{outcome.location}: {outcome.error}\n{hint}")
