"""A small random model, trained by transformers and PyTorch as the outside reference."""

import copy
import json
import shutil
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, PreTrainedModel

from reference.models import Tensors, decay_groups, seeded_model
from trainer_cli import Flags, Run, Trajectory

# More threads make a model this small slower, especially with several test workers.
torch.set_num_threads(1)

VOCAB = 264
PAD_TOKEN = 5
SEQ_LEN = 128
SEQUENCES_PER_STEP = 4
STEPS = 6
LEARNING_RATES = [5e-4, 1e-3, 1e-3, 7.75e-4, 3.25e-4, 1e-4]
BETAS = (0.9, 0.95)
WEIGHT_DECAY = 0.5  # large enough that a wrong set of decayed weights shows in six steps
MAX_GRAD_NORM = 0.5  # small enough that clipping acts


# Models whose layers differ. Each window is shorter than the documents, and is no whole tile.
VARIED: dict[str, dict[str, Any]] = {
    "mistral": {"tied": False, "sliding_window": 9},
    "gemma3_text": {
        "tied": True,
        "sliding_window": 21,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 96,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e4},
            "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        },
    },
    "smollm3": {"tied": True, "no_rope_layer_interval": 2}
    | {"use_sliding_window": True, "sliding_window": 12},
    "qwen2": {"tied": False, "max_window_layers": 1, "use_sliding_window": True}
    | {"sliding_window": 5},
    "qwen3": {"tied": True, "layer_types": ["sliding_attention", "full_attention"]}
    | {"use_sliding_window": True, "sliding_window": 33},
}


def write_token_file(path: Path, tokens: Sequence[int]) -> Path:
    header = struct.pack("<3i", 20240801, 7, len(tokens)).ljust(1024, b"\0")
    path.write_bytes(header + struct.pack(f"<{len(tokens)}I", *tokens))
    return path


def random_model(tied: bool, model_type: str = "qwen3", **changes: object) -> PreTrainedModel:
    """Its head size is not hidden / heads, no norm's gain is 1, and no bias is 0."""
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 96,
        "intermediate_size": 160,
        "head_dim": 64,
        "tie_word_embeddings": tied,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e4},
        "pad_token_id": PAD_TOKEN,
    }
    model = seeded_model(model_type, **settings | changes)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(".bias"):
                # Larger ones cancel in attention, and leave PyTorch's own gradients inexact.
                parameter.normal_(0, 0.25)
            elif parameter.dim() == 1:
                # Gemma's gain is 1 + weight.
                parameter.uniform_(0.5, 1.5).sub_(float(model_type == "gemma3_text"))
            else:
                parameter.normal_(0, 0.05)
    return model


def trained_parameters(model: torch.nn.Module) -> Tensors:
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def weights_of(model: torch.nn.Module) -> Tensors:
    return {name: parameter.detach() for name, parameter in trained_parameters(model).items()}


@dataclass
class Reference(Trajectory):
    first_gradients: Tensors


class Problem:
    """A model and its data on disk, with the flags that train it as `reference` does."""

    def __init__(self, folder: Path, model: PreTrainedModel) -> None:
        self.model = model
        self.model.save_pretrained(folder / "model")
        # Skewed towards low ids, so that there is something to learn.
        self.tokens = (torch.rand(STEPS * SEQUENCES_PER_STEP * SEQ_LEN + 1) ** 3 * VOCAB).long()
        self.flags: Flags = {
            "model": folder / "model",
            "data": write_token_file(folder / "tokens.bin", self.tokens.tolist()),
            "no_shuffle": True,
            "dtype": "fp32",
            "seq_len": SEQ_LEN,
            "batch_size": SEQUENCES_PER_STEP,
            "steps": STEPS,
            "lr": max(LEARNING_RATES),
            "warmup_steps": 2,
            "min_lr_ratio": 0.1,
            "beta1": BETAS[0],
            "beta2": BETAS[1],
            "weight_decay": WEIGHT_DECAY,
            "max_grad_norm": MAX_GRAD_NORM,
        }

    @cached_property
    def reference(self) -> Reference:
        return self.train_in_pytorch(torch.float32)

    @cached_property
    def first_bf16_gradients(self) -> Tensors:
        return self.train_in_pytorch(torch.bfloat16, steps=1).first_gradients

    def model_with(self, weights: Tensors) -> PreTrainedModel:
        model = copy.deepcopy(self.model)
        for name, parameter in model.named_parameters():
            parameter.data = weights[name]
        return model

    def loss(self, model: PreTrainedModel, step: int) -> torch.Tensor:
        inputs = self.tokens[:-1].view(STEPS, SEQUENCES_PER_STEP, SEQ_LEN)[step]
        targets = self.tokens[1:].view(STEPS, -1)[step]
        logits = model(inputs, use_cache=False).logits.flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits.float(), targets)

    def train_in_pytorch(self, dtype: torch.dtype, steps: int = STEPS) -> Reference:
        """Computes in `dtype`, with fp32 master weights."""
        master = copy.deepcopy(self.model)
        working = copy.deepcopy(self.model)
        for parameter in working.parameters():
            parameter.data = parameter.data.to(dtype)
        trained = list(trained_parameters(master).values())
        groups = decay_groups(trained, WEIGHT_DECAY)
        optimizer = torch.optim.AdamW(groups, betas=BETAS, eps=1e-8)

        result = Reference([], [], weights_of(master), {})
        for step, learning_rate in enumerate(LEARNING_RATES[:steps]):
            working.load_state_dict(master.state_dict())
            loss = self.loss(working, step)
            gradients = torch.autograd.grad(loss, list(trained_parameters(working).values()))
            if step == 0:
                result.first_gradients = dict(zip(result.weights, gradients, strict=True))
            for parameter, gradient in zip(trained, gradients, strict=True):
                parameter.grad = gradient.to(torch.float32, copy=True)
            norm = torch.nn.utils.clip_grad_norm_(trained, MAX_GRAD_NORM)
            for group in optimizer.param_groups:
                group["lr"] = learning_rate
            optimizer.step()
            result.losses.append(loss.item())
            result.grad_norms.append(norm.item())
        return result


def edit_config(folder: Path, *removed: str, **changes: object) -> Path:
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: config[key] for key in config if key not in removed}))
    return folder


def altered_copy(problem: Problem, folder: Path, **config_changes: object) -> Path:
    return edit_config(shutil.copytree(str(problem.flags["model"]), folder), **config_changes)


def add_tensors(folder: Path, tensors: Tensors) -> None:
    path = folder / "model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(stored | tensors, path)


def load_export(run: Run) -> PreTrainedModel:
    """transformers must find every weight that it expects, and no other."""
    model, report = AutoModelForCausalLM.from_pretrained(run.model_folder, output_loading_info=True)
    assert not any(report.values())
    return model
