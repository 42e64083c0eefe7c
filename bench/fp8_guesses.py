"""Counts how often the last step's FP8 scale is a wrong guess, while fine-tuning on real text.

The steps run in plain PyTorch, in fp32. Factors are grouped as in stepfuse-train, where Q, K and V
are one layer, and so are gate and up.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp8_recipes import E4M3, E5M2, scale_for
from report import table

LAYER_OF = {
    "q_proj": "qkv",
    "k_proj": "qkv",
    "v_proj": "qkv",
    "o_proj": "attention_out",
    "gate_proj": "gate_up",
    "up_proj": "gate_up",
    "down_proj": "down",
}
FINE_TUNING_RATE = 2e-5


@dataclass(frozen=True)
class Kind:
    name: str
    dtype: torch.dtype


WEIGHTS = Kind("Weights", E4M3)
GRADIENTS = Kind("Gradients", E5M2)
# The other layers' inputs come from RMSNorm, with their maximum.
GUESSED_INPUTS = {
    "attention_out": Kind("Attention's results", E4M3),
    "down": Kind("SwiGLU's results", E4M3),
}

# A block's index and a layer's name.
Place = tuple[int, str]


class Watcher:
    """Notes the largest magnitude of each guessed factor in a model's blocks."""

    def __init__(self, blocks: torch.nn.ModuleList) -> None:
        self._maxima: dict[Kind, dict[Place, float]] = defaultdict(dict)
        for index, block in enumerate(blocks):
            for path, module in block.named_modules():
                if layer := LAYER_OF.get(path.rpartition(".")[2]):
                    module.register_forward_hook(partial(self._after_forward, (index, layer)))

    def take_scales(self) -> dict[Kind, Tensor]:
        maxima, self._maxima = self._maxima, defaultdict(dict)
        return {
            kind: scale_for(torch.tensor([amax for _, amax in sorted(seen.items())]), kind.dtype)
            for kind, seen in maxima.items()
        }

    def _after_forward(self, place: Place, module: Any, inputs: tuple[Tensor], y: Any) -> None:
        self._note(WEIGHTS, place, module.weight)
        if kind := GUESSED_INPUTS.get(place[1]):
            self._note(kind, place, inputs[0])
        y.register_hook(partial(self._note, GRADIENTS, place))

    def _note(self, kind: Kind, place: Place, part: Tensor) -> None:
        seen = self._maxima[kind]
        seen[place] = max(seen.get(place, 0.0), float(part.detach().abs().max()))


def scales_of_steps(model: Any, sequences: Tensor) -> Iterator[dict[Kind, Tensor]]:
    watcher = Watcher(model.model.layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=FINE_TUNING_RATE)
    for ids in sequences[:, None]:
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield watcher.take_scales()


def wrong_guesses(steps: list[dict[Kind, Tensor]]) -> Iterator[list[str]]:
    for kind in steps[0]:
        scales = torch.stack([step[kind] for step in steps])
        wrong = scales[1:] != scales[:-1]
        yield [kind.name, f"{wrong.numel():,}", f"{wrong.float().mean():.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Qwen3, Qwen2 or Llama, by Hugging Face name or folder")
    parser.add_argument("texts", type=Path, nargs="+", help="joined, cut up and shuffled")
    parser.add_argument("--tokens", type=int, default=1024, help="in a step")
    parser.add_argument("--steps", type=int, default=32)
    options = parser.parse_args()
    if options.tokens < 2 or options.steps < 2:
        parser.error("--tokens and --steps must be at least 2")

    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer.encode("".join(text.read_text() for text in options.texts), verbose=False)
    count = len(ids) // options.tokens
    if count < options.steps:
        parser.error(f"the texts have {len(ids):,} tokens, which is enough for {count} steps")
    sequences = torch.tensor(ids[: count * options.tokens]).view(count, options.tokens)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    steps = scales_of_steps(model.to(device), sequences[order[: options.steps]].to(device))
    print(*table(["Factors", "Guesses", "Wrong"], wrong_guesses(list(steps))), sep="\n")


if __name__ == "__main__":
    main()
