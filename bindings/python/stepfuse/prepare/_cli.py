"""The command from start to end."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryFile

from stepfuse._command_line import InputError, replacing, reporting_errors, require_packages
from stepfuse.prepare._documents import DocumentMaker
from stepfuse.prepare._errors import located
from stepfuse.prepare._model_files import load_tokenizer
from stepfuse.prepare._options import COMMAND, parse_options
from stepfuse.prepare._records import Text, check_readable, read_records
from stepfuse.prepare._report import Report, row, samples, totals_row
from stepfuse.prepare._split import Splitter
from stepfuse.prepare._template import ChatTemplate
from stepfuse.prepare._token_file import TokenizerIdentity, Totals, is_token_file, write_token_file
from stepfuse.prepare._tokenizer import Tokenizer


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_options(arguments)
    with reporting_errors(COMMAND):
        require_packages("transformers", "jinja2", "tqdm", extra="prepare")
        for path in options.inputs:  # Before the slow part, so that a mistake is found at once.
            check_readable(path, options.format)
        with replacing(options.output, options.inputs, "a token file", is_token_file) as partial:
            pretrained, identity = load_tokenizer(options.model)
            with located(f"--model {options.model}"):
                tokenizer = Tokenizer(pretrained)
            report = Report()
            maker = DocumentMaker(
                tokenizer,
                ChatTemplate(tokenizer, dict(options.template_variable)),
                report,
                max_length=options.max_length,
                truncate_text=options.truncate_text,
                raw_completions=options.raw_completions,
                special_tokens=options.special_tokens,
            )
            training, validation = _convert(options, maker, report, identity, partial)

        for sample in samples(options.output, options.show, tokenizer, sys.stdout.isatty()):
            print(sample)
        print(*report.rows(), sep="\n")
        print(totals_row("training", training))
        print(totals_row("validation", validation))
        print(row("wrote", str(options.output)))


def _convert(
    options: Namespace,
    maker: DocumentMaker,
    report: Report,
    identity: TokenizerIdentity,
    output: Path,
) -> tuple[Totals, Totals]:
    from tqdm import tqdm

    input_bytes = sum(path.stat().st_size for path in options.inputs)
    ignored = frozenset(options.ignore_keys)
    # Beside the output, since the system's temporary folder may be in memory.
    with TemporaryFile(dir=output.parent) as tokens, TemporaryFile(dir=output.parent) as index:
        splitter = Splitter(tokens, index, options.validation_fraction, options.seed)
        # With disable=None there is a bar only on a terminal.
        with tqdm(total=input_bytes, unit="B", unit_scale=True, leave=False, disable=None) as bar:
            for path in options.inputs:
                for place, record, keys in read_records(path, options.format, ignored, bar.update):
                    report.count_passed_over(keys.passed_over)
                    is_file = isinstance(record, Text) and record.is_file
                    with located(place):
                        splitter.add_record(maker.documents(place, record), is_file)
        if splitter.is_empty:
            names = ", ".join(map(str, options.inputs))
            reasons = report.rows() if report.counts else []
            raise InputError("\n".join([f"{names}: nothing to train on", *reasons]))
        return write_token_file(
            output,
            splitter.documents(validation=False),
            splitter.documents(validation=True),
            identity,
        )
