"""The trainer's flags that follow from the data and the model, as docs/fine-tuning.md lists."""

import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from stepfuse.finetune._flags import Flags, number
from stepfuse.finetune._model import Model

_USUAL_SEQ_LEN = 2048
_LONGEST_SEQ_LEN = 32768
_SEQ_LEN_MULTIPLE = 64
# A chat of this many times the 99th percentile would set the size of every step on its own.
_OUTLIER_RATIO = 4
_STEP_TOKENS = (128, 16384)
_MICRO_BATCH_TOKENS = 4096
# SmolLM2-135M learns the replies of 50 chats in 100 steps at this rate.
_FEWEST_STEPS = 100
_LORA_RATE = 1e-3
_WIDEST_AT_THAT_RATE = 1024
_MOST_EPOCHS = 20
_USUAL_EPOCHS = 3
_ENOUGH_STEPS = 1000
_MOST_WARMUP_STEPS = 100


@dataclass(frozen=True)
class Data:
    lengths: npt.NDArray[np.int64]  # Of all documents, those held out too.
    training_tokens: int
    has_chats: bool  # The trainer may cut a text, but not a chat.


def longest_allowed(model: Model, given: Flags) -> int:
    """In positions, which are one fewer than a document's tokens."""
    return max(int(number(given, "--seq-len") or min(model.context, _LONGEST_SEQ_LEN)), 1)


def longest_usual(data: Data) -> int:
    """The most positions that a chat may have without being an outlier."""
    percentile = int(np.quantile(data.lengths, 0.99, method="lower"))
    return max(_USUAL_SEQ_LEN, _round_up(_OUTLIER_RATIO * percentile))


def choose(data: Data, model: Model, given: Flags, max_length: int, full: bool) -> Flags:
    """Only flags that are not given. They suit those that are, and are the same on any device."""
    # The batch that pays grows with about the square root of the data.
    step_tokens = 2 ** round(math.log2(5 * math.sqrt(data.training_tokens)))
    step_tokens = _within(step_tokens, *_STEP_TOKENS)
    longest_chat = min(int(data.lengths.max()), max_length) - 1 if data.has_chats else 1
    preferred = min(step_tokens, _USUAL_SEQ_LEN, model.context)
    seq_len = _count(given, "--seq-len") or _round_up(max(longest_chat, preferred))

    ranks = _count(given, "--ranks") or 1
    sequences = max(round(step_tokens / (seq_len * ranks)), 1)
    batch_size = _count(given, "--batch-size") or _within(
        sequences // (_count(given, "--grad-accum") or 1), 1, max(_MICRO_BATCH_TOKENS // seq_len, 1)
    )
    grad_accum = _count(given, "--grad-accum") or max(round(sequences / batch_size), 1)

    epoch_steps = math.ceil(data.training_tokens / seq_len) / (batch_size * grad_accum * ranks)
    epochs = number(given, "--epochs") or max(
        min(math.ceil(_FEWEST_STEPS / epoch_steps), _MOST_EPOCHS),
        _within(round(_ENOUGH_STEPS / epoch_steps), 1, _USUAL_EPOCHS),
    )
    steps = number(given, "--steps") or epochs * epoch_steps
    # The best rate falls as models widen, and is about ten times higher for LoRA.
    rate = _LORA_RATE * min(_WIDEST_AT_THAT_RATE / model.width, 1) / (10 if full else 1)

    chosen = {
        "--seq-len": seq_len,
        "--batch-size": batch_size,
        "--grad-accum": grad_accum,
        **({} if "--steps" in given else {"--epochs": epochs}),
        "--warmup-steps": min(int(steps / 10), _MOST_WARMUP_STEPS),
        "--lr": f"{rate:.2g}",
        **({} if full else {"--lora-rank": 16}),
    }
    return {name: str(value) for name, value in chosen.items() if name not in given}


def _count(flags: Flags, name: str) -> int:
    return int(number(flags, name) or 0)


def _within(value: int, least: int, most: int) -> int:
    return min(max(value, least), most)


def _round_up(length: int) -> int:
    return math.ceil(length / _SEQ_LEN_MULTIPLE) * _SEQ_LEN_MULTIPLE
