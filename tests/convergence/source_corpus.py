"""Real text that is already installed: PyTorch's Python sources, a byte to a token."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

VOCAB = 256
FILES_PER_HELD_OUT_FILE = 20


@dataclass(frozen=True)
class Corpus:
    training_files: list[bytes]
    held_out_files: list[bytes]


def installed_corpus() -> Corpus:
    """Ordered by a hash of each file's text, so the same on every machine, and free of copies."""
    texts = (path.read_bytes() for path in Path(torch.__file__).parent.rglob("*.py"))
    by_hash = {int(hashlib.sha256(text).hexdigest(), 16): text for text in texts}
    corpus = Corpus([], [])
    for digest, text in sorted(by_hash.items()):
        held_out = digest % FILES_PER_HELD_OUT_FILE == 0
        (corpus.held_out_files if held_out else corpus.training_files).append(text)
    return corpus


def draw_sequences(files: list[bytes], count: int, length: int, seed: int) -> bytes:
    """`count` pieces of the files that share no byte, in random order, and one byte more.

    That byte is the last piece's last target. The others' is the first byte of the next piece, as
    the trainer reads a file.
    """
    text = np.frombuffer(b"".join(files), np.uint8)
    available = len(text) // length
    if count >= available:
        raise ValueError(f"{len(text)} bytes of text are too few for {count} sequences of {length}")
    # Unlike Generator's, RandomState's stream is the same in every version of NumPy.
    chosen = np.random.RandomState(seed).permutation(available)[: count + 1]
    pieces = text[: available * length].reshape(available, length)[chosen]
    return pieces.tobytes()[: count * length + 1]
