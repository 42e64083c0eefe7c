"""What a run of stepfuse-prepare wrote."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from stepfuse._command_line import row
from stepfuse.prepare._report import Report, totals_row
from stepfuse.prepare._token_file import ID_MASK, TRAINED, Totals, document_lengths, first_documents

if TYPE_CHECKING:
    from stepfuse.prepare._tokenizer import Tokenizer

_MAX_SHOWN_TOKENS = 4096


@dataclass(frozen=True)
class Result:
    path: Path
    training: Totals
    validation: Totals
    report: Report
    tokenizer: "Tokenizer"

    def document_lengths(self) -> npt.NDArray[np.int64]:
        """In tokens: the training documents, then the validation documents."""
        return document_lengths(self.path)

    def rows(self, as_validation: bool = False) -> Iterator[str]:
        """The lines of the command's report, or of a file that is only to validate on."""
        yield from self.report.rows()
        if not as_validation:
            yield totals_row("training", self.training)
        yield totals_row("validation", self.training if as_validation else self.validation)
        yield row("wrote", str(self.path))

    def samples(self, count: int, in_color: bool = False) -> Iterator[str]:
        """Read back from the file, so that they show what the trainer will get."""
        opening, closing = ("\x1b[32m⟦", "⟧\x1b[0m") if in_color else ("⟦", "⟧")
        documents = first_documents(self.path, count, _MAX_SHOWN_TOKENS)
        for number, (tokens, length) in enumerate(documents, 1):
            text = f"--- document {number}: {length:,} tokens, the trained ones in ⟦ ⟧\n"
            for is_trained, run in groupby(map(int, tokens), key=lambda token: token >= TRAINED):
                piece = self.tokenizer.decode([token & ID_MASK for token in run])
                text += opening + piece + closing if is_trained else piece
            yield text + (" ...\n" if length > len(tokens) else "\n")
