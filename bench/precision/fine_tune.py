"""Fine-tunes a pretrained model in each precision, and compares the exported weights.

Every run makes one pass over the start of a text, in an order that its seed sets. The text that
follows is held out, and unpatched transformers scores each export on it in fp32. With
--lora-rank the export is an adapter, which PEFT puts on the original weights.
"""

import argparse
import hashlib
import json
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import Linear as LoraLinear
from safetensors import safe_open
from torch import Tensor
from torch.nn.functional import cross_entropy

from precision import UNQUANTISED
from precision.common import (
    DTYPES,
    SMALL_MODEL,
    first_tokens,
    load_model,
    model_folder,
    new_parser,
    relative_distance,
    run_command,
    run_trainer,
    write_json,
)
from report import table
from trainer_run import count, rate

# In place of the defaults of full training. The learning rate is the trainer's own for LoRA.
LORA_DEFAULTS = {"precisions": (UNQUANTISED, "int8"), "lr": 2e-4}


class Experiment:
    """Keeps each run in a folder of its own, and does not repeat one that has finished."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.runs: Path = options.runs
        self.lora_rank: int | None = options.lora_rank
        self.start = model_folder(options.model)
        cut = options.steps * options.seq_len
        tokens = first_tokens(
            options.text, self.start, cut + options.held_out * options.seq_len + 1
        )
        self.training, self.held_out = tokens[: cut + 1], tokens[cut:]

        shared = ("model", "device", "dtype", "steps", "seq_len", "lr", "held_out")
        self.settings = {name: getattr(options, name) for name in shared} | {
            "text": options.text.name,
            "text_sha256": hashlib.sha256(options.text.read_bytes()).hexdigest(),
        }
        if self.lora_rank:
            self.settings["lora_rank"] = self.lora_rank
        path = self.runs / "settings.json"
        if path.exists() and json.loads(path.read_text()) != self.settings:
            raise ValueError(f"{path} holds other settings; give another --runs, or delete it")
        write_json(path, self.settings)

    def export(self, precision: str, seed: int) -> Path:
        options, output = self.options, self.runs / f"{precision}-seed{seed}"
        export = output / ("adapter" if self.lora_rank else "model")
        if not export.exists():
            flags = {"--dtype": options.dtype, "--lr": options.lr, "--seed": seed}
            flags |= {"--output": output, "--keep-checkpoints": 0, "--export-dtype": options.dtype}
            if self.lora_rank:
                flags["--lora-rank"] = self.lora_rank
            run_trainer(options, self.start, precision, self.training, flags, options.steps)
        return export

    def load(self, folder: Path, device: str) -> torch.nn.Module:
        if not self.lora_rank or folder == self.start:
            return load_model(folder, "fp32", device)
        return PeftModel.from_pretrained(load_model(self.start, "fp32", device), folder)

    @torch.no_grad()
    def held_out_losses(self, folder: Path) -> list[float]:
        """One for each sequence."""
        saved = (self.runs if folder == self.start else folder.parent) / "held-out-losses.json"
        if not saved.exists():
            model = self.load(folder, self.options.device)
            tokens, shape = self.held_out.to(self.options.device), (-1, self.options.seq_len)
            scores = [
                cross_entropy(model(inputs[None], use_cache=False).logits[0], targets).item()
                for inputs, targets in zip(
                    tokens[:-1].view(shape), tokens[1:].view(shape), strict=True
                )
            ]
            write_json(saved, scores)
        losses: list[float] = json.loads(saved.read_text())
        return losses

    def update(self, export: Path) -> Iterator[Tensor]:
        if self.lora_rank:
            layers = self.load(export, "cpu").modules()
            yield from (x.get_delta_weight("default") for x in layers if isinstance(x, LoraLinear))
            return
        start = load_model(self.start, self.options.dtype, "cpu")
        with safe_open(export / "model.safetensors", "pt") as weights:
            for name, weight in start.named_parameters():
                yield weights.get_tensor(name).float() - weight.detach().float()

    def compare(self, precision: str, seed: int, reference_seed: int) -> dict[str, Any]:
        """Sets a run beside the unquantised one of `reference_seed`."""
        ours, theirs = self.export(precision, seed), self.export(UNQUANTISED, reference_seed)
        losses, reference = self.held_out_losses(ours), self.held_out_losses(theirs)
        scale = statistics.fmean(reference)
        gaps = [(a - b) / scale for a, b in zip(losses, reference, strict=True)]
        return {
            "precision": precision,
            "seed": seed,
            "reference_seed": reference_seed,
            "held_out_loss": statistics.fmean(losses),
            "reference_loss": scale,
            "gap": statistics.fmean(gaps),
            "gap_standard_error": statistics.pstdev(gaps) / math.sqrt(len(gaps)),
            "update_distance": relative_distance(self.update(ours), self.update(theirs)),
        }


def run(options: argparse.Namespace) -> dict[str, Any]:
    experiment = Experiment(options)
    first, *other_seeds = options.seeds
    rows = []
    for precision in options.precisions:
        if precision == UNQUANTISED:
            # The yardstick: what a seed alone changes, by the data's order and the adapters' start.
            rows += [experiment.compare(precision, seed, first) for seed in other_seeds]
        else:
            rows += [experiment.compare(precision, seed, seed) for seed in options.seeds]
    starting_loss = statistics.fmean(experiment.held_out_losses(experiment.start))
    return experiment.settings | {"starting_loss": starting_loss, "rows": rows}


def report(results: dict[str, Any]) -> Iterator[str]:
    tokens = results["held_out"] * results["seq_len"]
    yield f"The loss on {tokens:,} held-out tokens starts at {results['starting_loss']:.4f}."
    yield "A ± is the standard error over the held-out sequences.\n"
    headings = ["Run", "Held-out loss", "Fall from the start", "Against", "Its loss", "Gap"]
    headings.append("Distance between the updates")
    yield table(
        headings,
        (
            [
                f"{row['precision']}, seed {row['seed']}",
                f"{row['held_out_loss']:.4f}",
                f"{1 - row['held_out_loss'] / results['starting_loss']:.2%}",
                f"{UNQUANTISED}, seed {row['reference_seed']}",
                f"{row['reference_loss']:.4f}",
                f"{row['gap']:+.3%} ± {row['gap_standard_error']:.3%}",
                f"{row['update_distance']:.1%}",
            ]
            for row in results["rows"]
        ),
    )


def main() -> None:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--model", default=SMALL_MODEL, help="a Hugging Face name or folder")
    add("--text", type=Path, required=True, help="a UTF-8 file")
    add("--seeds", nargs="+", type=int, default=[0, 1], help="each precision runs with each")
    add("--steps", type=count, default=50, help="of one sequence each")
    add("--seq-len", type=count, default=256, help="tokens in a sequence")
    add("--held-out", type=count, default=64, help="sequences to score")
    add("--lr", type=rate, default=1e-4, help=f"the peak; with LoRA, {LORA_DEFAULTS['lr']}")
    add("--lora-rank", type=count, help="train adapters, on an unquantised base and an INT8 one")
    add("--dtype", choices=DTYPES, default="fp32", help="of the whole model")
    add("--runs", type=Path, required=True, help="a folder; finished runs in it are reused")
    add("--output", type=Path, required=True, help="the JSON to write")
    if parser.parse_args().lora_rank:
        parser.set_defaults(**LORA_DEFAULTS)
    options = parser.parse_args()
    results = run(options)
    write_json(options.output, results)
    print(*report(results), sep="\n")


if __name__ == "__main__":
    run_command(main)
