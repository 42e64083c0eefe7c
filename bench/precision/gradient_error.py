"""Measures how far each precision moves a pretrained model's gradient from fp32's.

The error is the relative L2 distance of the weight gradients of all the blocks' linear layers, on
the start of a text. The reference is unpatched transformers in fp32. With --dtypes fp32 the error
is the quantised GEMMs' alone; with bf16 it is that of a whole step as a GPU runs it.
"""

import argparse
import itertools
import json
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.overrides import TorchFunctionMode

import stepfuse.hf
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
from stepfuse.torch import FP8Linear
from trainer_run import count

ENGINES = ("pytorch", "trainer")
REFERENCE = ("pytorch", "fp32", UNQUANTISED)

# The engine, the model's dtype, and the precision of its blocks' GEMMs.
Method = tuple[str, str, str]
Row = dict[str, Any]


class WidenedLinear(TorchFunctionMode):
    """Runs a bf16 linear layer through an fp32 GEMM, which rounds in the same places.

    PyTorch's own is over ten times slower on a CPU that has no bf16 instructions.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and args[0].dtype == torch.bfloat16:
            x, weight, bias = args
            return func(
                x.float(), weight.float(), None if bias is None else bias.float()
            ).bfloat16()
        return func(*args, **kwargs or {})


def pytorch_gradients(
    folder: Path, tokens: Tensor, dtype: str, precision: str, device: str
) -> dict[str, Tensor]:
    model = load_model(folder, dtype, device).train()
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and name.startswith("model.layers.")
    }
    if precision == "fp8":
        for name, layer in layers.items():
            quantised = FP8Linear(layer.in_features, layer.out_features, device="meta")
            quantised.weight, quantised.bias = layer.weight, layer.bias
            model.set_submodule(name, quantised)
    elif precision != UNQUANTISED:
        stepfuse.hf.patch(model, linear=precision)  # type: ignore[arg-type]

    inputs, targets = tokens[None, :-1].to(device), tokens[None, 1:].to(device)
    with WidenedLinear() if (device, dtype) == ("cpu", "bf16") else nullcontext():
        loss = model(input_ids=inputs, labels=inputs, shift_labels=targets, use_cache=False).loss
    weights = {f"{name}.weight": model.get_parameter(f"{name}.weight") for name in layers}
    gradients = torch.autograd.grad(loss, list(weights.values()))
    return {name: g.flatten().cpu() for name, g in zip(weights, gradients, strict=True)}


def trainer_gradients(
    folder: Path, tokens: Tensor, dtype: str, precision: str, options: argparse.Namespace
) -> dict[str, Tensor]:
    """With no clipping and a beta1 of 0, the first moment in a checkpoint is the gradient."""
    flags = {"--dtype": dtype, "--max-grad-norm": 0, "--beta1": 0, "--steps": 2, "--stop-after": 1}
    with tempfile.TemporaryDirectory() as output:
        run_trainer(options, folder, precision, tokens, flags | {"--output": output}, steps=1)
        (shard,) = Path(output).glob("checkpoints/*/*.safetensors")
        with safe_open(shard, "pt") as state:
            return {
                key.removeprefix("exp_avg/").removesuffix("@0"): state.get_tensor(key)
                for key in state.offset_keys()
                if key.startswith("exp_avg/")
            }


def read_rows(path: Path) -> list[Row]:
    rows: list[Row] = json.loads(path.read_text()) if path.exists() else []
    return rows


def record(path: Path, case: Row, error: float) -> None:
    others = [row for row in read_rows(path) if not case.items() <= row.items()]
    write_json(path, [*others, case | {"error": round(error, 6)}])


def measure(options: argparse.Namespace, model: str, text: Path, methods: list[Method]) -> None:
    folder = model_folder(model)
    tokens = first_tokens(text, folder, options.tokens + 1)
    exact = pytorch_gradients(folder, tokens, "fp32", UNQUANTISED, options.device)
    for engine, dtype, precision in methods:
        if engine == "trainer":
            gradients = trainer_gradients(folder, tokens, dtype, precision, options)
        else:
            gradients = pytorch_gradients(folder, tokens, dtype, precision, options.device)
        case = {"model": model, "text": text.name, "tokens": options.tokens}
        case |= {"device": options.device, "engine": engine, "dtype": dtype, "precision": precision}
        error = relative_distance((gradients.pop(name) for name in exact), exact.values())
        record(options.output, case, error)


def error_table(rows: list[Row]) -> str:
    """A line for each method, and a column for each input."""
    cells: dict[tuple[str, ...], dict[str, str]] = {}
    for row in rows:
        method = tuple(row[key] for key in ("device", "engine", "dtype", "precision"))
        column = f"{Path(row['model']).name}, {row['tokens']:,} tokens of {row['text']}"
        cells.setdefault(method, {})[column] = f"{row['error']:.1%}"
    columns = sorted({column for line in cells.values() for column in line})
    return table(
        ["Device", "Engine", "Dtype", "Blocks' GEMMs", *columns],
        ([*method, *(cells[method].get(c, "") for c in columns)] for method in sorted(cells)),
    )


def main() -> None:
    parser = new_parser(__doc__)
    add = parser.add_argument
    models = [SMALL_MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct"]
    texts = [Path("/usr/share/common-licenses/GPL-3")]
    add("--models", nargs="+", default=models, help="Hugging Face names or folders")
    add("--texts", nargs="+", type=Path, default=texts, help="UTF-8 files, known by their names")
    add("--tokens", type=count, default=1024, help="from the start of each text")
    add("--engines", nargs="+", choices=ENGINES, default=ENGINES, help="what runs the model")
    add("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES), help="of the whole model")
    add("--output", type=Path, required=True, help="JSON; its rows for other cases are kept")
    options = parser.parse_args()
    chosen = itertools.product(options.engines, options.dtypes, options.precisions)
    methods = [method for method in chosen if method != REFERENCE]
    for model, text in itertools.product(options.models, options.texts):
        measure(options, model, text, methods)
    print(error_table(read_rows(options.output)))


if __name__ == "__main__":
    run_command(main)
