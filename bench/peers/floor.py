"""The floor: a step's bare GEMMs, attention and AdamW's traffic, run in the step's order."""

import argparse
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from peers.cases import Case
from peers.clock import Mark, intervals_ms, sustained_ms, synchronize
from peers.plan import Model, Row, model_of, step_counts
from peers.results import OK, summary

# AdamW reads a weight, its gradient and two moments, and writes all but the gradient.
ADAMW_BYTES = 14
# Far larger than any cache.
MAX_COPY_BYTES = 2**31
PARTS = ("gemm", "attention", "adamw")

# A part's name, and some of its work.
Phase = tuple[str, Callable[[], object]]


def normal(device: str, *shape: int, deviation: float = 1.0) -> Tensor:
    """Random, since a GPU draws less power on zeros, and so runs faster."""
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=deviation)


def projection_shapes(sizes: Model) -> list[tuple[int, int]]:
    """Outputs and inputs of a block's QKV, attention-output, gate/up and down projections."""
    return [
        ((sizes.heads + 2 * sizes.kv_heads) * sizes.head_dim, sizes.hidden),
        (sizes.hidden, sizes.heads * sizes.head_dim),
        (2 * sizes.intermediate, sizes.hidden),
        (sizes.hidden, sizes.intermediate),
    ]


def parameter_count(sizes: Model) -> int:
    matrices = sum(outputs * inputs for outputs, inputs in projection_shapes(sizes))
    block = matrices + 2 * sizes.hidden + 2 * sizes.head_dim
    return sizes.layers * block + 2 * sizes.vocab * sizes.hidden + sizes.hidden


class Projection:
    """Each layer has a weight of its own. All share their activations and gradients."""

    def __init__(self, shape: tuple[int, int], layers: int, tokens: int, device: str) -> None:
        self.weights = [normal(device, *shape, deviation=0.02) for _ in range(layers)]
        self.dy, self.x = (normal(device, tokens, width) for width in shape)
        self.y, self.dx, self.dw = map(torch.empty_like, (self.dy, self.x, self.weights[0]))

    def forward(self, layer: int) -> Phase:
        return "gemm", lambda: torch.mm(self.x, self.weights[layer].T, out=self.y)

    def backward(self, layer: int) -> Phase:
        def run() -> None:
            torch.mm(self.dy, self.weights[layer], out=self.dx)
            torch.mm(self.dy.T, self.x, out=self.dw)

        return "gemm", run


class Attention:
    def __init__(self, sizes: Model, tokens: int, device: str) -> None:
        self.dy, self.q, self.k, self.v = (
            normal(device, 1, tokens, heads, sizes.head_dim).transpose(1, 2)
            for heads in (sizes.heads, sizes.heads, sizes.kv_heads, sizes.kv_heads)
        )
        self.inputs = [x.requires_grad_() for x in (self.q, self.k, self.v)]
        self.outputs: list[Tensor] = []

    def forward(self) -> None:
        y = F.scaled_dot_product_attention(self.q, self.k, self.v, is_causal=True, enable_gqa=True)
        self.outputs.append(y)

    def backward(self) -> None:
        torch.autograd.grad(self.outputs.pop(), self.inputs, self.dy)


def adamw_traffic(parameters: int, device: str) -> Phase:
    elements = parameters * ADAMW_BYTES // 4  # A copy moves four bytes for each bf16 element.
    source = normal(device, min(elements, MAX_COPY_BYTES // 2))
    target = torch.empty_like(source)

    def run() -> None:
        for done in range(0, elements, len(source)):
            target[: elements - done].copy_(source[: elements - done])

    return "adamw", run


def phases_of(sizes: Model, tokens: int, ranks: int, device: str) -> list[Phase]:
    qkv, *rest = (Projection(s, sizes.layers, tokens, device) for s in projection_shapes(sizes))
    head = Projection((sizes.vocab, sizes.hidden), 1, tokens, device)
    attention = Attention(sizes, tokens, device)
    phases: list[Phase] = []
    for layer in range(sizes.layers):
        phases += [qkv.forward(layer), ("attention", attention.forward)]
        phases += [projection.forward(layer) for projection in rest]
    phases += [head.forward(0), head.backward(0)]
    for layer in reversed(range(sizes.layers)):
        phases += [projection.backward(layer) for projection in reversed(rest)]
        phases += [("attention", attention.backward), qkv.backward(layer)]
    return [*phases, adamw_traffic(parameter_count(sizes) // ranks, device)]


class Floor:
    """With several ranks, this is one rank's work, with nothing for communication."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.device: str = options.device
        self.sizes = model_of(options)

    def prepare(self, case: Case) -> None:
        attention = Attention(self.sizes, case.shape[0], self.device)
        attention.forward()
        attention.backward()

    def measure(self, case: Case) -> Row:
        phases = phases_of(self.sizes, case.shape[0], self.options.ranks, self.device)

        def step() -> None:
            for _, run in phases:
                run()

        row: Row = {"status": OK, "layers": self.sizes.layers}
        row |= summary("ms", sustained_ms(step, self.device, *step_counts(self.options, case)))

        # The host's time to queue a step shows whether the device can have waited for it.
        synchronize(self.device)
        start = time.perf_counter()
        step()
        row["host_ms"] = (time.perf_counter() - start) * 1e3

        # The parts come from a further step, so that their marks add nothing to the floor.
        marks = [Mark(self.device)]
        for _, run in phases:
            run()
            marks.append(Mark(self.device))
        timed = list(zip(phases, intervals_ms(marks), strict=True))
        return row | {f"{p}_ms": sum(ms for (part, _), ms in timed if part == p) for p in PARTS}
