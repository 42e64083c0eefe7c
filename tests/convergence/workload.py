"""What all runs of an experiment share: the recipe, the starting weights and the batches."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from source_corpus import VOCAB, Corpus, draw_sequences


@dataclass(frozen=True)
class Shape:
    """Qwen3Config's arguments."""

    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int


@dataclass(frozen=True)
class Recipe:
    """The trainer's flags."""

    steps: int
    batch_size: int
    seq_len: int
    lr: float
    warmup_steps: int
    min_lr_ratio: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.95
    adam_eps: float = 1e-8
    weight_decay: float = 0.1
    max_grad_norm: float = 1.0
    seed: int = 0

    def learning_rate(self, step: int) -> float:
        """A linear warm-up, then a cosine decay. Steps count from 1."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        progress = (step - self.warmup_steps - 1) / (self.steps - self.warmup_steps - 1)
        floor = self.lr * self.min_lr_ratio
        return floor + (self.lr - floor) * math.cos(progress * math.pi / 2) ** 2


SMALL_SHAPE = Shape(2, 64, 128, num_attention_heads=2, num_key_value_heads=1, head_dim=32)
LARGE_SHAPE = Shape(4, 512, 3072, num_attention_heads=4, num_key_value_heads=2, head_dim=128)
SHORT_RECIPE = Recipe(steps=60, batch_size=4, seq_len=32, lr=1e-3, warmup_steps=10)


@dataclass(frozen=True)
class Workload:
    """Its weights and text are files in `folder`, so that any process can take it up."""

    folder: Path
    shape: Shape
    recipe: Recipe
    device: str

    HELD_OUT_BATCHES = 16

    @property
    def start(self) -> Path:
        return self.folder / "start"

    @property
    def training_text(self) -> Path:
        return self.folder / "training.txt"

    @property
    def held_out_text(self) -> Path:
        return self.folder / "held-out.txt"

    def write(self, corpus: Corpus) -> None:
        recipe = self.recipe
        torch.manual_seed(recipe.seed)
        config = Qwen3Config(vocab_size=VOCAB, tie_word_embeddings=False, **vars(self.shape))
        # In bf16, so that runs of every precision start from exactly the same values.
        Qwen3ForCausalLM(config).bfloat16().save_pretrained(self.start)

        # Every seed gets the same held-out text, so that their losses can be compared.
        for path, files, batches, seed in (
            (self.training_text, corpus.training_files, recipe.steps, recipe.seed),
            (self.held_out_text, corpus.held_out_files, self.HELD_OUT_BATCHES, 0),
        ):
            count = batches * recipe.batch_size
            path.write_bytes(draw_sequences(files, count, recipe.seq_len, seed))

    def starting_model(self, dtype: torch.dtype) -> Qwen3ForCausalLM:
        return Qwen3ForCausalLM.from_pretrained(self.start, dtype=dtype).to(self.device)

    def batches(self, text: Path) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Inputs and targets, as the trainer reads them with --no-shuffle."""
        tokens = torch.from_numpy(np.fromfile(text, np.uint8)).to(self.device, torch.long)
        shape = (-1, self.recipe.batch_size, self.recipe.seq_len)
        return list(zip(tokens[:-1].view(shape), tokens[1:].view(shape), strict=True))
