"""The pipeline: input files to records, to documents, to a token file and a report."""

import sys
from argparse import Namespace
from tempfile import TemporaryFile

from tqdm import tqdm

from stepfuse._command_line import InputError, replacing
from stepfuse.prepare._documents import DocumentMaker
from stepfuse.prepare._errors import located
from stepfuse.prepare._model_files import load_tokenizer
from stepfuse.prepare._records import Text, check_readable, read_records
from stepfuse.prepare._report import Report, row, samples, totals_row
from stepfuse.prepare._split import Splitter
from stepfuse.prepare._token_file import is_token_file, write_token_file
from stepfuse.prepare._tokenizer import Tokenizer


def convert(options: Namespace) -> None:
    for path in options.inputs:  # Before the slow part, so that a mistake is found at once.
        check_readable(path, options.format)
    report = Report()
    with (
        replacing(options.output, options.inputs, "a token file", is_token_file) as partial,
        # Beside the output, since the system's temporary folder may be in memory.
        TemporaryFile(dir=partial.parent) as tokens,
        TemporaryFile(dir=partial.parent) as index,
    ):
        pretrained, identity = load_tokenizer(options.model)
        with located(f"--model {options.model}"):
            tokenizer = Tokenizer(pretrained)
        splitter = Splitter(tokens, index, options.validation_fraction, options.seed)
        _tokenize(options, DocumentMaker(tokenizer, report, options), splitter, report)
        splits = splitter.documents(validation=False), splitter.documents(validation=True)
        training, validation = write_token_file(partial, *splits, identity)

    for sample in samples(options.output, options.show, tokenizer, sys.stdout.isatty()):
        print(sample)
    print(*report.rows(), sep="\n")
    print(totals_row("training", training))
    print(totals_row("validation", validation))
    print(row("wrote", str(options.output)))


def _tokenize(options: Namespace, maker: DocumentMaker, splitter: Splitter, report: Report) -> None:
    input_bytes = sum(path.stat().st_size for path in options.inputs)
    ignored = frozenset(options.ignore_keys)
    # With disable=None there is a bar only on a terminal.
    with tqdm(total=input_bytes, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        for path in options.inputs:
            for location, record, skipped in read_records(
                path, options.format, ignored, bar.update
            ):
                report.start_record(location, skipped)
                is_file = isinstance(record, Text) and record.is_file
                with located(location):
                    splitter.add_record(maker.documents(record), is_file)
    if splitter.is_empty:
        names = ", ".join(map(str, options.inputs))
        reasons = report.rows() if report.counts else []
        raise InputError("\n".join([f"{names}: nothing to train on", *reasons]))
