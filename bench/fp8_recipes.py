"""Compares ways to scale FP8 factors, in plain PyTorch.

`speed` times the twelve GEMMs of a Qwen3-8B block on a GPU. `accuracy` rounds the factors of a
pretrained model's blocks as each recipe would, and compares its gradient with fp32's.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from peers.clock import hot_ms
from report import table

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
WHOLE = 0
# Inputs and outputs of a Qwen3-8B block's layers.
LAYERS = ((4096, 6144), (4096, 4096), (4096, 24576), (12288, 4096))
PASSES = ("Forward", "Input gradient", "Weight gradient")


@dataclass(frozen=True)
class Recipe:
    """A scale covers so many rows, and so many of the columns along which a GEMM sums."""

    name: str
    activations: tuple[int, int]
    weights: tuple[int, int]
    gradient_format: torch.dtype
    value_format: torch.dtype = E4M3


BF16 = Recipe("bf16", (WHOLE, WHOLE), (WHOLE, WHOLE), torch.bfloat16, torch.bfloat16)
PER_TENSOR = Recipe("Per tensor", (WHOLE, WHOLE), (WHOLE, WHOLE), E5M2)
PER_TENSOR_E4M3 = Recipe("Per tensor, E4M3 gradients", (WHOLE, WHOLE), (WHOLE, WHOLE), E4M3)
PER_ROW = Recipe("Per row", (1, WHOLE), (1, WHOLE), E4M3)
PER_BLOCK = Recipe("Per block", (1, 128), (128, 128), E4M3)


def scale_for(amax: Tensor, dtype: torch.dtype) -> Tensor:
    """The library's rule, which fp8.h states."""
    least = amax / torch.finfo(dtype).max
    octaves = 4 if dtype == E5M2 else 1
    return ((least.log2() / octaves).ceil() * octaves).clamp(min=-100).exp2()


def quantized(x: Tensor, dtype: torch.dtype, covered: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Returns x in FP8, as [rows of scales, rows, columns of scales, columns], and the scales."""
    rows, columns = (size or whole for size, whole in zip(covered, x.shape, strict=True))
    x = functional.pad(x.float(), (0, -x.shape[1] % columns, 0, -x.shape[0] % rows))
    parts = x.contiguous().view(-1, rows, x.shape[1] // columns, columns)
    scales = scale_for(parts.abs().amax((1, 3), keepdim=True), dtype)
    return (parts / scales).to(dtype), scales


def rounded(x: Tensor, dtype: torch.dtype, covered: tuple[int, int]) -> Tensor:
    parts, scales = quantized(x, dtype, covered)
    return (parts.float() * scales).flatten(2).flatten(0, 1)[: x.shape[0], : x.shape[1]]


Factor = tuple[Tensor, torch.dtype, tuple[int, int]]


def factors(recipe: Recipe, x: Tensor, weight: Tensor, dy: Tensor) -> list[tuple[Factor, Factor]]:
    """The a and b of each pass's a b^T."""
    values, gradients = recipe.value_format, recipe.gradient_format
    return [
        ((x, values, recipe.activations), (weight, values, recipe.weights)),
        ((dy, gradients, recipe.activations), (weight.T, values, recipe.weights)),
        ((dy.T, gradients, recipe.activations), (x.T, values, recipe.activations)),
    ]


def gemm_operand(factor: Factor, is_b: bool) -> tuple[Tensor, Tensor, Any]:
    """In the layouts that `scaled_mm` takes."""
    parts, scales = quantized(*factor)
    values, scales = parts.view(factor[0].shape), scales[:, 0, :, 0]
    kinds = functional.ScalingType
    kind, scales = {
        (WHOLE, WHOLE): (kinds.TensorWise, scales),
        (1, WHOLE): (kinds.RowWise, scales.T if is_b else scales),
        (1, 128): (kinds.BlockWise1x128, scales.T.contiguous().T),
        (128, 128): (kinds.BlockWise128x128, scales.T),
    }[factor[2]]
    return values.T if is_b else values, scales, kind


def gemm(a: Factor, b: Factor, fast_sums: bool) -> Callable[[], Tensor]:
    if a[1] == torch.bfloat16:
        return partial(torch.mm, a[0], b[0].T)
    (a8, a_scales, a_kind), (b8, b_scales, b_kind) = gemm_operand(a, False), gemm_operand(b, True)
    return partial(
        functional.scaled_mm, a8, b8, a_scales, a_kind, b_scales, b_kind, use_fast_accum=fast_sums
    )


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def run_all(calls: list[Callable[[], Tensor]]) -> None:
    for call in calls:
        call()


def speed_cells(recipe: Recipe, fast_sums: bool, tokens: int) -> Iterator[str]:
    """Each pass's milliseconds, and the worst error that its sums and their rounding add."""
    draw = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    layers = [factors(recipe, draw(tokens, k), draw(n, k), draw(tokens, n)) for k, n in LAYERS]
    total = 0.0
    for pairs in zip(*layers, strict=True):
        calls = [gemm(a, b, fast_sums) for a, b in pairs]
        error = max(
            relative_error(call()[:256].float(), rounded(*a)[:256] @ rounded(*b).T)
            for call, (a, b) in zip(calls, pairs, strict=True)
        )
        ms = statistics.mean(hot_ms(partial(run_all, calls), "cuda", warm_up=100, repeats=100))
        total += ms
        yield f"{ms:.2f}, {error:.2%}"
    yield f"{total:.2f}"


def speed(options: argparse.Namespace) -> Iterator[str]:
    rows = []
    for recipe, fast_sums in (
        (BF16, False),
        (PER_TENSOR, False),
        (PER_TENSOR, True),
        (PER_ROW, False),
        (PER_ROW, True),
        (PER_BLOCK, False),
    ):
        name = recipe.name + (", fast sums" if fast_sums else "")
        try:
            rows.append([name, *speed_cells(recipe, fast_sums, options.tokens)])
        except (RuntimeError, ValueError) as error:
            rows.append([name, "", "", "", f"refused: {str(error).splitlines()[0]}"])
    yield f"{torch.cuda.get_device_name()}: milliseconds, and the error of the sums.\n"
    yield from table(["Recipe", *PASSES, "All"], rows)


class RoundedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, recipe: Recipe) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.recipe = recipe
        a, b = factors(recipe, x, weight, dy=x)[0]
        return rounded(*a) @ rounded(*b).T

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        dx, dweight = (
            rounded(*a) @ rounded(*b).T for a, b in factors(ctx.recipe, x, weight, dy)[1:]
        )
        return dx, dweight, None


def rounded_forward(layer: torch.nn.Linear, recipe: Recipe, x: Tensor) -> Tensor:
    y: Tensor = RoundedLinear.apply(x[0], layer.weight, recipe)[None]  # type: ignore[no-untyped-call]
    return y if layer.bias is None else y + layer.bias


def accuracy(options: argparse.Namespace) -> Iterator[str]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.to(device)
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    ids = torch.tensor(
        [tokenizer.encode(options.text.read_text())[: options.tokens]], device=device
    )
    layers = [layer for layer in model.model.modules() if isinstance(layer, torch.nn.Linear)]

    def loss_and_gradient() -> tuple[float, Tensor]:
        loss = model(input_ids=ids, labels=ids).loss
        gradients = torch.autograd.grad(loss, [layer.weight for layer in layers])
        return loss.item(), torch.cat([gradient.flatten() for gradient in gradients]).double()

    loss, exact = loss_and_gradient()
    rows = [["fp32", f"{loss:.4f}", ""]]
    for recipe in (BF16, PER_TENSOR, PER_TENSOR_E4M3, PER_ROW, PER_BLOCK):
        for layer in layers:
            layer.forward = partial(rounded_forward, layer, recipe)  # type: ignore[method-assign]
        loss, gradient = loss_and_gradient()
        rows.append([recipe.name, f"{loss:.4f}", f"{relative_error(gradient, exact):.1%}"])
    yield f"{options.model} on {ids.shape[1]:,} tokens.\n"
    yield from table(["Recipe", "Loss", "Error of the blocks' gradient"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    timing = commands.add_parser("speed")
    timing.add_argument("--tokens", type=int, default=4096, help="a multiple of 512")
    timing.set_defaults(run=speed)
    rounding = commands.add_parser("accuracy")
    rounding.add_argument("model", help="a Hugging Face name or folder")
    rounding.add_argument("text", type=Path)
    rounding.add_argument("--tokens", type=int, default=1024, help="from the start of the text")
    rounding.set_defaults(run=accuracy)
    options = parser.parse_args()
    if options.run is speed and not torch.cuda.is_available():
        parser.error("speed needs a GPU")
    print(*options.run(options), sep="\n")


if __name__ == "__main__":
    main()
