"""Writes token files from docs/token-files.md, and gives transformers each document alone."""

import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import PreTrainedModel

from reference_model import VOCAB, Problem

TRAINED_BIT = 1 << 31
HEADER_BYTES = 64

# They need four sequences of 128, and leave a sixth of those as padding.
TRAINING_LENGTHS = (40, 2, 129, 17, 64, 3, 90, 2, 31, 50, 9)
# They need five, which fill no batch of two, three or four.
VALIDATION_LENGTHS = (70, 129, 2, 100, 11, 80, 67, 25)


@dataclass(frozen=True)
class Document:
    ids: list[int]
    trained: list[bool]

    def __getitem__(self, part: slice) -> "Document":
        return Document(self.ids[part], self.trained[part])

    def trained_at(self, *positions: int) -> "Document":
        return Document(self.ids, [index in positions for index in range(len(self.ids))])

    def encoded(self) -> bytes:
        words = [id_ | TRAINED_BIT * bit for id_, bit in zip(self.ids, self.trained, strict=True)]
        return struct.pack(f"<{len(words)}I", *words)


def random_documents(
    lengths: Sequence[int], seed: int = 0, trained_share: float = 0.6, vocab: int = VOCAB
) -> list[Document]:
    """Each trains its last token at least. Low ids are likelier, so there is something to learn."""
    generator = torch.Generator().manual_seed(seed)
    documents = []
    for length in lengths:
        ids, draws = torch.rand(2, length, generator=generator)
        trained = (draws < trained_share).tolist()
        documents.append(Document((ids**3 * vocab).long().tolist(), [*trained[:-1], True]))
    return documents


def input_tokens(documents: Sequence[Document]) -> int:
    """A document's last token is only a target, so it is not an input."""
    return sum(len(document.ids) - 1 for document in documents)


def header(largest_id: int, training: int, validation: int, tokens: int) -> bytes:
    return struct.pack("<8s2I3Q24x", b"SFTOKENS", 1, largest_id, training, validation, tokens)


def starts(lengths: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(lengths) + 1}Q", 0, *itertools.accumulate(lengths))


def write_documents(
    path: Path, training: Sequence[Document], validation: Sequence[Document] = ()
) -> Path:
    documents = [*training, *validation]
    lengths = [len(document.ids) for document in documents]
    largest_id = max((max(document.ids) for document in documents), default=0)
    path.write_bytes(
        header(largest_id, len(training), len(validation), sum(lengths))
        + b"".join(document.encoded() for document in documents)
        + starts(lengths)
    )
    return path


def token_losses(model: PreTrainedModel, document: Document) -> torch.Tensor:
    """Of the trained tokens."""
    ids = torch.tensor(document.ids)
    logits = model(ids[None, :-1], use_cache=False).logits[0]
    losses = torch.nn.functional.cross_entropy(logits.float(), ids[1:], reduction="none")
    return losses[torch.tensor(document.trained[1:])]


def mean_loss(model: PreTrainedModel, documents: Sequence[Document]) -> torch.Tensor:
    return torch.cat([token_losses(model, document) for document in documents]).mean()


class PackedProblem(Problem):
    """A step is an epoch, so that the reference need not know which documents share a sequence."""

    def __init__(
        self, folder: Path, model: PreTrainedModel, lengths: Sequence[int] = TRAINING_LENGTHS
    ) -> None:
        super().__init__(folder, model)
        self.documents = random_documents(lengths)
        self.validation = random_documents(VALIDATION_LENGTHS, seed=1)
        data = write_documents(folder / "documents.bin", self.documents, self.validation)
        self.flags["data"] = data
        del self.flags["no_shuffle"]

    def loss(self, model: PreTrainedModel, step: int) -> torch.Tensor:
        return mean_loss(model, self.documents)
